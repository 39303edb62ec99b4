"""Features computed from the columns of X."""

import collections
import copy
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from jaxreg.arrays import Array, Bool, Float, namespace
from jaxreg.models.fingerprints import fingerprint
from jaxreg.models.quoting import split_sides

MAX_LOSS_EXPONENT = 0.25  # A column is recentred if its highest power would lose this fraction of the digits.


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
        """Name the features after the `columns`, as in `age^2 income`."""
        terms = (collections.Counter(term) for term in self._terms(len(columns)))
        return tuple(
            " ".join(columns[column] + (f"^{power}" if power > 1 else "") for column, power in term.items())
            for term in terms
        )

    def expand(self, X: Float[Array, "... n p"]) -> Float[Array, "... n features"]:
        xp, n_columns = namespace(X), X.shape[-1]
        # Short terms are filled up with a column of ones, so that every term has `degree` factors.
        filled = [term + (n_columns,) * (self.degree - len(term)) for term in self._terms(n_columns)]
        with_ones = xp.concatenate([X, xp.ones((*X.shape[:-1], 1), X.dtype)], axis=-1)
        features = xp.ones((*X.shape[:-1], len(filled)), X.dtype)
        for factors in np.array(filled, np.int32).T:
            features = features * with_ones[..., factors]
        return features

    def origin(self, X: Float[Array, "... n p"], counted: Bool[Array, "... n"]) -> Float[Array, "... p"]:
        """Choose where to measure each column of `X` from, given the rows that are `counted`.

        That is the middle of a column so far from 0, like a year, that its powers would be collinear; otherwise 0.
        It goes by the inner deciles, which a stray value does not move.
        """
        xp = namespace(X, counted)
        seen = counted[..., None] & xp.isfinite(X)
        ordered = xp.sort(xp.where(seen, X, xp.inf), axis=-2)
        last = xp.maximum(seen.sum(-2, keepdims=True) - 1, 0)
        low, high = (xp.take_along_axis(ordered, place, -2)[..., 0, :] for place in (last // 10, last - last // 10))
        low, high = (xp.where(xp.isfinite(end), end, 0) for end in (low, high))
        limit = float(xp.finfo(X.dtype).eps) ** (-MAX_LOSS_EXPONENT / self.degree)
        far = (xp.maximum(-low, high) > limit * (high - low) / 2) & (high > low) & ((low > 0) | (high < 0))
        return xp.where(far, (low + high) / 2, 0)

    def shift(self, params: Float[Array, "... k"], origin: Float[Array, "... p"]) -> Float[Array, "... k"]:
        """Convert the `params` of a polynomial in `x - origin` to those of the same one in x."""
        xp, n_columns = namespace(params, origin), origin.shape[-1]
        terms = [(), *self._terms(n_columns)]
        place = {term: index for index, term in enumerate(terms)}
        for column in range(n_columns):  # by Taylor's series in each column in turn
            raised = [tuple(sorted((*term, column))) for term in terms]
            source = np.array([place.get(term, 0) for term in raised], np.int32)
            power = np.array([term.count(column) * (term in place) for term in raised], params.dtype)
            change = params
            for order in range(1, self.degree + 1):
                change = change[..., source] * xp.broadcast_to(power, params.shape) * -origin[..., column, None] / order
                params = params + change
        return params

    def _terms(self, n_columns: int) -> list[tuple[int, ...]]:
        degrees = range(1, self.degree + 1)
        return [term for d in degrees for term in itertools.combinations_with_replacement(range(n_columns), d)]


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """Terms in formulaic's language, such as `"visits ~ log(income) + C(region) * age"`. The response is optional.

    It needs the `formula` extra. A formula is Python code, so use none that you would not run.

    Attributes:
        context: Your own functions and constants, by the names that the text uses for them, as in
            `Formula("y ~ ihs(x)", context={"ihs": np.arcsinh})`.
    """

    text: str
    context: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise ValueError(f"Formula: text must be like 'y ~ age + C(region)', got {self.text!r}")
        split_sides(self.text)
        context = {} if self.context is None else self.context
        if not isinstance(context, Mapping) or not all(isinstance(name, str) for name in context):
            raise ValueError(f"Formula: context must be a dict from names to functions and constants, got {context!r}")
        # Constants are copied, so that a later change to the caller's list cannot change a fit's predictions.
        mutable = list | dict | set | np.ndarray
        used = {name: context[name] for name in sorted(context) if name in self.text}
        used = {name: copy.copy(value) if isinstance(value, mutable) else value for name, value in used.items()}
        object.__setattr__(self, "context", used)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and fingerprint(self) == fingerprint(other)

    def __hash__(self) -> int:
        return hash(self.text)
