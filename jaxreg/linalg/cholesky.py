"""Cholesky's factorisation of one NumPy matrix, for the routes whose shapes change as they go."""

import importlib
from typing import Any, NamedTuple, Self

import numpy as np

MAX_SMALL_SIDE = 96  # NumPy's own routines serve up to this. SciPy's are faster, but slower to import than most fits.


class Cholesky(NamedTuple):
    matrix: np.ndarray
    lower: np.ndarray  # What lies above its diagonal is arbitrary.

    @classmethod
    def of(cls, matrix: np.ndarray) -> Self | None:
        """Factorise a symmetric matrix, or return None if it is not positive definite."""
        if len(matrix) > MAX_SMALL_SIDE:
            lower, failed = _lapack().dpotrf(matrix.T, 1, clean=False)
            return None if failed else cls(matrix, lower)
        try:
            return cls(matrix, np.linalg.cholesky(matrix))
        except np.linalg.LinAlgError:
            return None

    def solve(self, right: np.ndarray) -> np.ndarray:
        if len(self.matrix) > MAX_SMALL_SIDE:
            return _lapack().dpotrs(self.lower, right, 1)[0]
        try:
            return np.linalg.solve(self.matrix, right)
        except np.linalg.LinAlgError:  # Rounding can leave a pivot of 0 in one elimination and not in another.
            return np.full(right.shape, np.nan)

    def least_curvature(self) -> float:
        """Return one over the inverse's 1-norm, which is within a small factor of the least eigenvalue."""
        if len(self.matrix) > MAX_SMALL_SIDE:
            return _lapack().dpocon(self.lower, 1, "L")[0]
        return 1 / np.abs(self.solve(np.eye(len(self.matrix)))).sum(0).max()


def _lapack() -> Any:
    return importlib.import_module("scipy.linalg.lapack")
