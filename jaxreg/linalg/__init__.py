"""Numerical kernels. A tile of problems keeps its members on the last axis, where they vectorise."""
