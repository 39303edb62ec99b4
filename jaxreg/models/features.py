"""Features computed from the columns of X."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np

from jaxreg.arrays import Array, namespace


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """Every product of up to `degree` columns, in scikit-learn's order. The constant is left to the intercept."""

    degree: int

    def __post_init__(self) -> None:
        if isinstance(self.degree, bool) or not isinstance(self.degree, Integral) or self.degree < 0:
            raise ValueError(f"Polynomial: degree must be a non-negative integer, got {self.degree!r}")

    def count(self, n_columns: int) -> int:
        return math.comb(n_columns + self.degree, self.degree) - 1

    def names(self, columns: Sequence[str]) -> tuple[str, ...]:
        """Such as `age^2 income`."""
        terms = (collections.Counter(term) for term in self._terms(len(columns)))
        return tuple(
            " ".join(columns[column] + (f"^{power}" if power > 1 else "") for column, power in term.items())
            for term in terms
        )

    def expand(self, X: Array) -> Array:
        """From (..., n, columns) to (..., n, features)."""
        xp, n_columns = namespace(X), X.shape[-1]
        # Short terms are filled up with a column of ones, so that every term has `degree` factors.
        filled = [term + (n_columns,) * (self.degree - len(term)) for term in self._terms(n_columns)]
        with_ones = xp.concatenate([X, xp.ones((*X.shape[:-1], 1), X.dtype)], axis=-1)
        features = xp.ones((*X.shape[:-1], len(filled)), X.dtype)
        for factors in np.array(filled, np.int32).T:
            features = features * with_ones[..., factors]
        return features

    def _terms(self, n_columns: int) -> list[tuple[int, ...]]:
        degrees = range(1, self.degree + 1)
        return [term for d in degrees for term in itertools.combinations_with_replacement(range(n_columns), d)]
