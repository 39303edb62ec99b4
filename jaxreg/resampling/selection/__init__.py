"""Paths over the strength of a penalty, and cross-validation."""
