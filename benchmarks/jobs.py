"""What a contender is asked to fit, and the ways to walk over it one member at a time."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np

Kind = Literal[
    "bootstrap",
    "jackknife",
    "responses",
    "datasets",
    "single",
    "gradient",
    "sweep",
    "path",
    "cv",
    "infer",
    "diagnose",
    "groups",
    "genes",
    "scan",
]
WHOLE = ("single", "path", "cv", "infer", "diagnose")  # timed as one call, whose rows the variants scale
Run = Callable[[], np.ndarray]  # coefficients, intercept first: (members, 1 + p), or (members, classes, 1 + p)
Weights = np.ndarray | None

TAU = 0.9
EPSILON = 1.35  # Huber's threshold, in units of the scale
CLASSES = 3
POWERS = {"poisson": 1.0, "tweedie": 1.5, "gamma": 2.0, "inverse-gaussian": 3.0}  # variance = mean ** power; log link


@dataclasses.dataclass(frozen=True)
class Job:
    model: str
    kind: Kind
    X: np.ndarray  # (n, p), or (B, n, p) for datasets
    y: np.ndarray  # (n,) for a bootstrap or a single fit, or (B, n)
    size: int
    alpha: float = 0.0  # of the penalty, on standardised columns
    extra: np.ndarray | None = None  # the rows' groups, the sizes of the samples' libraries, or the candidates

    @property
    def shape(self) -> str:
        return f"{self.size:,} of {self.X.shape[-2]:,} x {self.X.shape[-1]}"

    @property
    def checked(self) -> int:
        """How many members a loop fits and the reference checks. Linear programs are slow."""
        return min(
            16 if self.model == "quantile" else 64, max(2**23 // self.X.shape[-2] // self.X.shape[-1], 2), self.size
        )

    @property
    def groups(self) -> np.ndarray:
        return five_groups(self.X.shape[-1])

    @functools.cached_property
    def design(self) -> np.ndarray:
        """X with a column of ones, made once so that no peer is charged for the copy."""
        return with_ones(self.X[: self.checked] if self.kind == "datasets" else self.X)

    def members(
        self, weights: Weights, *, ones: bool = False, repeat: bool = False
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Weights]]:
        """The checked members' X, y and weights. A resample is its drawn rows alone, weighted or else repeated."""
        X = self.design if ones else self.X
        for i in range(self.checked):
            if weights is None:
                yield X[i] if X.ndim == 3 else X, self.y[i] if self.y.ndim == 2 else self.y, None
            else:
                rows = repeated(weights[i]) if repeat else np.flatnonzero(weights[i])
                yield X[rows], self.y[rows], None if repeat else weights[i, rows]

    def loop(self, fit: Callable[[np.ndarray, np.ndarray, Weights], np.ndarray], weights: Weights, **how: bool) -> Run:
        return lambda: np.array([fit(*member) for member in self.members(weights, **how)])


def five_groups(columns: int) -> np.ndarray:
    return np.arange(columns) * min(columns, 5) // columns


def repeated(counts: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(counts)), counts.astype(int))


def with_ones(X: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones((*X.shape[:-1], 1)), X], axis=-1)


def standardised(X: np.ndarray, w: Weights) -> tuple[np.ndarray, Callable[[np.ndarray, np.ndarray], np.ndarray]]:
    """X centred and scaled, and the map from an intercept and slopes on it to coefficients in X's units."""
    share = np.full(len(X), 1 / len(X)) if w is None else w / w.sum()
    centre = share @ X
    X = X - centre
    scale = np.sqrt(share @ (X * X))
    X /= scale
    return X, lambda intercept, slopes: joined(intercept - (slopes / scale) @ centre, slopes / scale)


def joined(intercept: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    return np.concatenate([np.reshape(intercept, (*slopes.shape[:-1], 1)), slopes], axis=-1)


def summing_to_zero(contrasts: np.ndarray) -> np.ndarray:
    """Every class's coefficients, from those of the later classes against the first."""
    coef = np.vstack([np.zeros(contrasts.shape[1]), contrasts])
    return coef - coef.mean(0)
