"""How far an answer is from the reference, and the loosest tolerance that gets near enough."""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from benchmarks.contenders import tables
from benchmarks.jobs import Job, Kind, Weights, with_ones

ACCURACY = 1e-6


class Expected(NamedTuple):
    kind: Kind
    coef: np.ndarray
    centre: np.ndarray  # of the columns: kept, so that checking an answer adds nothing to a contender's memory
    scale: np.ndarray

    @classmethod
    def of(cls, job: Job, weights: Weights) -> Self:
        from benchmarks.references import reference  # A timed first call must find SciPy unloaded.

        return cls.near(job, reference(job, weights))

    @classmethod
    def near(cls, job: Job, coef: np.ndarray) -> Self:
        X = job.X[: job.checked] if job.kind == "datasets" else job.X[None]
        return cls(job.kind, coef, X.mean(1, keepdims=True), X.std(1, keepdims=True))

    def error(self, coef: np.ndarray) -> float:
        """The worst member's, relative to its largest standardised slope. A member that failed makes it infinite,
        unless none was expected.
        """
        absent = np.isnan(self.coef)
        if absent.any():
            return self._replace(coef=np.where(absent, 1, self.coef)).error(np.where(absent, 1, coef[: len(absent)]))
        if self.kind in ("sweep", "cv", "infer", "diagnose", *tables.KINDS):  # not coefficients
            coef = coef[: len(self.coef)]
            return float((np.abs(coef - self.coef).max(1) / np.abs(self.coef).max(1)).max())
        if self.kind == "gradient":  # a gradient in alpha, and then in each weight
            gap, size = np.abs(coef[: len(self.coef)] - self.coef), np.abs(self.coef)
            return float(max(gap[:, 0].max() / size[:, 0].max(), gap[:, 1:].max() / size[:, 1:].max()))
        by_class = len(self.coef), -1, self.coef.shape[-1]
        gap = (coef[: len(self.coef)] - self.coef).reshape(by_class)
        gap = np.dstack([(gap * with_ones(self.centre)).sum(2), gap[..., 1:] * self.scale])
        largest = np.abs(self.coef.reshape(by_class)[..., 1:] * self.scale).max((1, 2))
        largest = np.maximum(largest, 1e-3 * (largest.max() or 1))  # a path begins with none
        return float((np.abs(gap).max((1, 2)) / largest).max()) if np.isfinite(coef).all() else np.inf


def loosest(tolerances: Sequence[float], error: Callable[[float], float]) -> float:
    """By bisection, to spare slow fits. A contender that is never accurate need only come near its own best."""

    def first_within(goal: float) -> int:
        return bisect.bisect_left(tolerances, True, key=lambda tol: error(tol) <= goal)

    index = first_within(ACCURACY)
    return tolerances[index if index < len(tolerances) else first_within(2 * error(tolerances[-1]))]
