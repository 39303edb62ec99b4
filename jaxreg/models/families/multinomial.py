"""The multinomial family. Its values of eta, one for each class, lie along the leading axis."""

from numbers import Integral
from typing import ClassVar

import numpy as np
from jax.typing import DTypeLike

from jaxreg.array_api import xp
from jaxreg.arrays import Array, namespace, pytree, static
from jaxreg.linalg import variates
from jaxreg.linalg.elementary import log
from jaxreg.linalg.products import fold
from jaxreg.models.families.base import ANY, GLM, Family
from jaxreg.models.links import LINKS, Function

MAX_CLASSES = 200


@pytree
class Multinomial(GLM):
    """Softmax regression, for a response that is one of several labels. Each class has its own coefficients.

    Attributes:
        n_classes: None finds the classes in y. If it is given, numeric labels are 0 to `n_classes - 1`.
    """

    n_classes: int | None = static(default=None)
    link: str = static(default="logit", repr=False)
    links: ClassVar = {"logit": ANY}
    support: ClassVar = "the label of a class (from 0 to n_classes - 1, if that is given)"

    def __post_init__(self) -> None:
        Family.__post_init__(self)
        if not (
            self.n_classes is None or (isinstance(self.n_classes, Integral) and 2 <= self.n_classes <= MAX_CLASSES)
        ):
            raise ValueError(f"Multinomial: n_classes must be from 2 to {MAX_CLASSES}, got {self.n_classes!r}")

    @property
    def n_predictors(self) -> int:
        assert self.n_classes is not None, "reading the data settles this"
        return int(self.n_classes)

    def in_support(self, y: Array) -> Array:
        return (y >= 0) & (y < self.n_predictors) & (y == namespace(y).floor(y))

    def typical_eta(self, dtype: DTypeLike) -> Array:
        return xp.zeros((), dtype)

    def mean(self, eta: Array) -> Array:
        xp = namespace(eta)
        odds = xp.exp(eta - fold("maximum", eta))
        return odds * (1 / fold("add", odds))

    def eta_of(self, mean: Array) -> Array:
        return LINKS["log"].eta_of(mean)

    def loss(self, eta: Array, y: Array) -> Array:
        eta = eta - xp.stop_gradient(fold("maximum", eta))
        return (log(fold("add", xp.exp(eta))) - fold("add", xp.where(indicators(y, len(eta)), eta, 0)))[0] + 0 * y

    def slope(self, eta: Array, y: Array) -> Array:
        # The observed class's slope is minus the sum of the others', which does not cancel as `1 - mean` would.
        observed = indicators(y, len(eta))
        others = xp.where(observed, 0, self.mean(eta))
        return xp.where(observed, -fold("add", others), others) + 0 * y[None]

    def unit_variance(self, mean: Array) -> Array:
        return mean * (1 - mean)

    def draw(self, key: Array, mean: Array, precision: Array) -> Array:
        """Draw one label for each row, whatever its weight."""
        return (xp.cumsum(mean[:-1], 0) < variates.uniform(key, mean[0])[None]).sum(0).astype(mean.dtype)

    def saturated(self, y: Array, precision: Array) -> Array:
        return 0 * y

    @property
    def natural(self) -> tuple[Function, Function]:
        return LINKS["log"].eta, self.mean


def indicators(y: Array, n_classes: int) -> Array:
    return y[None] == np.arange(n_classes, dtype=y.dtype).reshape(-1, *(1,) * y.ndim)
