"""Hessians on the columns of a working set, which are kept from step to step."""

import functools

import numpy as np

from jaxreg.linalg.blocks import sum_over_rows
from jaxreg.solvers.host.path_problem import Standard

MIN_ROUGH = 100  # columns
LEAST_ROUGH_CURVATURE = 1e-4  # of the greatest on the diagonal
DRIFT_PER_COLUMN, MAX_DRIFT = 0.01, 0.4  # in eta. The more a Hessian costs, the longer it is kept


class KeptGram:
    """What the paths on one design share: least squares' Hessian, on the columns that have been asked for so far."""

    def __init__(self, rows: Standard) -> None:
        self.rows, self.slots, self.count = rows, np.full(len(rows.columns), -1), 0
        self.weighted, self.matrix = np.empty((0, len(rows.share))), np.empty((0, 0))

    @functools.cached_property
    def rough(self) -> np.ndarray:
        """The columns in float32, which is enough to show that most are far from entering."""
        return self.rows.columns.astype(np.float32)

    @functools.cached_property
    def reach(self) -> float:
        """The largest standard value."""
        return max(self.rows.columns.max(), -self.rows.columns.min())

    def block(self, chosen: np.ndarray) -> np.ndarray:
        new = chosen[self.slots[chosen] < 0]
        old, end = self.count, self.count + len(new)
        if end > len(self.matrix):
            more = min(2 * end, len(self.slots)) - len(self.matrix)
            self.weighted, self.matrix = np.pad(self.weighted, ((0, more), (0, 0))), np.pad(self.matrix, (0, more))
        columns = self.rows.columns[new]
        self.slots[new] = np.arange(old, end)
        self.count = end
        self.weighted[old:end] = columns * self.rows.share
        self.matrix[old:end, :end] = columns @ self.weighted[:end].T
        self.matrix[:old, old:end] = self.matrix[old:end, :old].T
        return self.matrix[:, :end][self.slots[chosen]].take(self.slots[chosen], 1)


class KeptHessian:
    """A GLM's. Only a `steady` family's is kept, since its curvature then changes no faster than eta."""

    def __init__(self, rows: Standard, *, steady: bool) -> None:
        self.rows, self.steady = rows, steady
        self.slots = np.full(len(rows.columns), -1)
        self.matrix, self.eta = np.empty((0, 0)), np.full(1, np.nan)

    def serves(self, chosen: np.ndarray, eta: np.ndarray) -> bool:
        near = self.steady and np.abs(eta - self.eta).max() <= min(DRIFT_PER_COLUMN * len(chosen), MAX_DRIFT)
        return bool(near and (self.slots[chosen] >= 0).all())

    def block(self, chosen: np.ndarray, eta: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        if not self.serves(chosen, eta):
            self.matrix, self.eta = self._gram(chosen, np.sqrt(self.rows.share * curvature)), eta
            self.slots[:] = -1
            self.slots[chosen] = np.arange(len(chosen))
        return self.matrix[self.slots[chosen]].take(self.slots[chosen], 1)

    def _gram(self, chosen: np.ndarray, roots: np.ndarray) -> np.ndarray:
        """A large one is taken in float32, and again only if its least curvature is near that rounding."""
        from scipy.linalg import lapack  # slow to import

        if len(chosen) > MIN_ROUGH:
            rough = self._summed(chosen, roots, np.float32)
            factor, failed = lapack.dpotrf(rough, 1, clean=False)
            if not failed and lapack.dpocon(factor, rough.diagonal().max(), "L")[0] > LEAST_ROUGH_CURVATURE:
                return rough
        return self._summed(chosen, roots, np.float64)

    def _summed(self, chosen: np.ndarray, roots: np.ndarray, dtype: type) -> np.ndarray:
        own = slice(None) if np.array_equal(chosen, np.arange(len(self.slots))) else chosen

        def block(rows: slice) -> np.ndarray:
            weighted = np.multiply(self.rows.columns[own, rows], roots[rows], dtype=dtype)
            return weighted @ weighted.T

        return sum_over_rows(block, len(roots), len(chosen)).astype(float)
