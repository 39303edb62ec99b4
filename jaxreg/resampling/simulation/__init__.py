"""Bias and variance in a simulated world, whose truth is known."""
