"""Families: how a response is distributed about its prediction."""
