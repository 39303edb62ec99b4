"""Hessians on the columns of a working set, which are kept from step to step."""

import functools

import numpy as np

from jaxreg.arrays import Array
from jaxreg.linalg.blocks import sum_over_rows
from jaxreg.solvers.host.path_problem import StandardData

MIN_FLOAT32_COLUMNS = 100  # columns
LEAST_FLOAT32_CURVATURE = 1e-4  # of the greatest on the diagonal
DRIFT_PER_COLUMN, MAX_DRIFT = 0.01, 0.4  # in eta. The more a Hessian costs, the longer it is kept


class KeptGram:
    """The Hessian of least squares, which all paths on one design share, on the columns asked for so far."""

    def __init__(self, data: StandardData) -> None:
        self.data, self.slots, self.count = data, np.full(len(data.columns), -1), 0
        self.weighted, self.matrix = np.empty((0, len(data.norm_weights))), np.empty((0, 0))

    @functools.cached_property
    def columns32(self) -> Array:
        """Columns in float32 are enough to show that most are far from entering the active set."""
        return self.data.columns.astype(np.float32)

    @functools.cached_property
    def reach(self) -> float:
        """This is the largest standard value."""
        return max(float(self.data.columns.max()), -float(self.data.columns.min()))

    def block(self, chosen: np.ndarray) -> np.ndarray:
        new = chosen[self.slots[chosen] < 0]
        old, end = self.count, self.count + len(new)
        if end > len(self.matrix):
            more = min(2 * end, len(self.slots)) - len(self.matrix)
            self.weighted, self.matrix = np.pad(self.weighted, ((0, more), (0, 0))), np.pad(self.matrix, (0, more))
        columns = self.data.columns[new]
        self.slots[new] = np.arange(old, end)
        self.count = end
        self.weighted[old:end] = columns * self.data.norm_weights
        self.matrix[old:end, :end] = columns @ self.weighted[:end].T
        self.matrix[:old, old:end] = self.matrix[old:end, :old].T
        return self.matrix[:, :end][self.slots[chosen]].take(self.slots[chosen], 1)


class KeptHessian:
    """A GLM's Hessian. Only a `steady` family's is kept, since its curvature then changes no faster than eta."""

    def __init__(self, data: StandardData, *, steady: bool) -> None:
        self.data, self.steady = data, steady
        self.slots = np.full(len(data.columns), -1)
        self.matrix = np.empty((0, 0))
        self.eta: Array = np.full(1, np.nan)

    def serves(self, chosen: np.ndarray, eta: Array) -> bool:
        near = self.steady and np.abs(eta - self.eta).max() <= min(DRIFT_PER_COLUMN * len(chosen), MAX_DRIFT)
        return bool(near and (self.slots[chosen] >= 0).all())

    def block(self, chosen: np.ndarray, eta: Array, curvature: np.ndarray) -> np.ndarray:
        if not self.serves(chosen, eta):
            self.matrix, self.eta = self._gram(chosen, np.sqrt(self.data.norm_weights * curvature)), eta
            self.slots[:] = -1
            self.slots[chosen] = np.arange(len(chosen))
        return self.matrix[self.slots[chosen]].take(self.slots[chosen], 1)

    def _gram(self, chosen: np.ndarray, roots: np.ndarray) -> np.ndarray:
        """A large one is taken in float32, and again only if its least curvature is near that rounding."""
        from scipy.linalg import lapack  # slow to import

        if len(chosen) > MIN_FLOAT32_COLUMNS:
            gram32 = self._summed(chosen, roots, np.float32)
            factor, failed = lapack.dpotrf(gram32, 1, clean=False)
            if not failed and lapack.dpocon(factor, gram32.diagonal().max(), "L")[0] > LEAST_FLOAT32_CURVATURE:
                return gram32
        return self._summed(chosen, roots, np.float64)

    def _summed(self, chosen: np.ndarray, roots: np.ndarray, dtype: type) -> np.ndarray:
        own = slice(None) if np.array_equal(chosen, np.arange(len(self.slots))) else chosen

        def block(some: slice) -> np.ndarray:
            weighted = np.multiply(self.data.columns[own, some], roots[some], dtype=dtype)
            return weighted @ weighted.T

        return sum_over_rows(block, len(roots), len(chosen)).astype(float)
