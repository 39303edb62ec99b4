"""Penalties on the coefficients. The intercept is never penalised."""

import abc
import dataclasses

from jaxreg.arrays import Array, pytree
from jaxreg.models.numbers import check_number


class Penalty(abc.ABC):
    """`sum(factor * (l1 * |b| + l2 * b**2 / 2))`. A number such as `alpha` may be (B,) in `fit_many`."""

    alpha: Array
    factor: Array | None
    """One multiplier for each column; 0 leaves a column unpenalised."""

    def __post_init__(self) -> None:
        check_number(self, "alpha", "finite and non-negative", lambda alpha: alpha >= 0)
        if self.factor is not None:
            check_number(self, "factor", "finite and non-negative", lambda factor: factor >= 0)

    @abc.abstractmethod
    def strengths(self) -> tuple[Array | None, Array | None]:
        """`l1` and `l2`, with None for a term that is absent."""


@pytree
class L1(Penalty):
    """The lasso, `alpha * |b|_1`, which sets coefficients to exactly zero."""

    alpha: Array
    factor: Array | None = dataclasses.field(default=None, kw_only=True)

    def strengths(self) -> tuple[Array, None]:
        return self.alpha, None


@pytree
class L2(Penalty):
    """Ridge, `alpha / 2 * |b|_2**2`."""

    alpha: Array
    factor: Array | None = dataclasses.field(default=None, kw_only=True)

    def strengths(self) -> tuple[None, Array]:
        return None, self.alpha


@pytree
class ElasticNet(Penalty):
    """`alpha * (l1_ratio * |b|_1 + (1 - l1_ratio) / 2 * |b|_2**2)`."""

    alpha: Array
    l1_ratio: Array = 0.5
    factor: Array | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        Penalty.__post_init__(self)
        check_number(self, "l1_ratio", "between 0 and 1", lambda ratio: (ratio >= 0) & (ratio <= 1))

    def strengths(self) -> tuple[Array, Array]:
        return self.alpha * self.l1_ratio, self.alpha * (1 - self.l1_ratio)
