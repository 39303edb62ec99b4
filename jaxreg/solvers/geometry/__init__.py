"""The coordinates that the solvers work in, and what a design leaves undetermined."""
