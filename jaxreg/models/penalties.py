"""Penalties on the coefficients. The intercept is never penalised."""

import abc
import dataclasses
from typing import Any

import numpy as np

from jaxreg.arrays import Array, pytree, static
from jaxreg.models.named import Named, as_named
from jaxreg.models.numbers import NON_NEGATIVE_NUMBER, Number, Rule, check_number


class Penalty(abc.ABC):
    """`sum(factor * (l1 * |b| + l2 * b**2 / 2))`. A number such as `alpha` may be (B,) in `fit_many`."""

    alpha: Number
    factor: Array | None
    """One multiplier for each column, in order or by name in a dict or a pandas series. 0 leaves it unpenalised."""

    def __post_init__(self) -> None:
        check_number(self, "alpha", NON_NEGATIVE_NUMBER)
        if self.factor is not None:
            object.__setattr__(self, "factor", as_named(self.factor))
            check_number(self, "factor", NON_NEGATIVE_NUMBER)

    @abc.abstractmethod
    def strengths(self) -> tuple[Number | None, Number | None]:
        """Return `l1` and `l2`, with None for a term that is absent."""


@pytree
class L1(Penalty):
    """The lasso, `alpha * |b|_1`, which sets coefficients to exactly zero."""

    alpha: Number
    factor: Array | None = dataclasses.field(default=None, kw_only=True)

    def strengths(self) -> tuple[Number, None]:
        return self.alpha, None


@pytree
class L2(Penalty):
    """Ridge, `alpha / 2 * |b|_2**2`."""

    alpha: Number
    factor: Array | None = dataclasses.field(default=None, kw_only=True)

    def strengths(self) -> tuple[None, Number]:
        return None, self.alpha


@pytree
class ElasticNet(Penalty):
    """`alpha * (l1_ratio * |b|_1 + (1 - l1_ratio) / 2 * |b|_2**2)`."""

    alpha: Number
    l1_ratio: Number = 0.5
    factor: Array | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        Penalty.__post_init__(self)
        check_number(self, "l1_ratio", Rule("between 0 and 1", lambda ratio: (ratio >= 0) & (ratio <= 1)))

    def strengths(self) -> tuple[Number, Number]:
        return self.alpha * self.l1_ratio, self.alpha * (1 - self.l1_ratio)


@pytree
class GroupLasso(Penalty):
    """`alpha * sum(sqrt(size) * |b|_2)` over groups of columns, which enter or leave the model together.

    Attributes:
        groups: A label for each column, such as `[0, 0, 1, 1, 1]`; or by name, in a dict or a pandas series.
    """

    alpha: Number
    groups: Any = static()
    factor: Array | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        Penalty.__post_init__(self)
        given = as_named(self.groups)
        labels = np.asarray(given.values if isinstance(given, Named) else given, object)
        if labels.ndim != 1 or np.ma.is_masked(given) or any(np.ndim(label) for label in labels):
            raise ValueError(f"GroupLasso: groups must hold one label for each column, got {self.groups!r}")
        groups = tuple(labels.tolist())
        object.__setattr__(self, "groups", Named(groups, given.names) if isinstance(given, Named) else groups)

    def strengths(self) -> tuple[Number, None]:
        return self.alpha, None


@pytree
class Firth:
    """Firth's correction for logistic regression: Jeffreys' prior. It lessens bias, and is finite on separated data.

    Its strength is fixed by the total weight, so weights must be numbers of trials or of repeats.
    """
