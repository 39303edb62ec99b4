"""Families: how a response is distributed about its mean."""

import abc
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxreg import losses
from jaxreg.arrays import Array, pytree, static
from jaxreg.linalg.elementary import log, logistic_slope
from jaxreg.models.links import LINKS, Function, Link

ANY = (-math.inf, math.inf)
POSITIVE = (0, math.inf)


class Family(abc.ABC):
    """A loss on the link scale. Methods work elementwise on `eta` and `y` of one shape.

    Where a link can take the mean out of its range, the loss continues past that edge wherever its formula
    does. The solver minimises that convex extension; if it ends outside, the true optimum is on the edge.
    """

    link: str
    links: ClassVar[dict[str, tuple[float, float]]]
    """The links on offer, the canonical one first, each with the range of `eta` that gives a valid mean."""
    support: ClassVar[str]
    """`in_support`, in words."""
    typical_mean: ClassVar[float]
    """A valid mean and response, to stand in where a row's own are not."""

    def __post_init__(self) -> None:
        if self.link not in self.links:
            raise ValueError(f"{type(self).__name__}: link must be one of {list(self.links)}, got {self.link!r}")

    @abc.abstractmethod
    def in_support(self, y: Array) -> Array:
        """Whether each response is one that the family can produce. NaN is not."""

    @abc.abstractmethod
    def loss(self, eta: Array, y: Array) -> Array:
        """Half the unit deviance."""

    def slope(self, eta: Array, y: Array) -> Array:
        return derivative(lambda eta: self.loss(eta, y), eta)

    def curvature(self, eta: Array, y: Array) -> Array:
        """The weights of a Newton step: the second derivative, or a positive stand-in for it."""
        curvature = derivative(lambda eta: self.slope(eta, y), eta)
        if self.eta_range == ANY:
            return curvature
        # The loss is linear on rows whose response lies on the edge, and these alone may hold up a column.
        return jnp.maximum(curvature, 1e-6 * jnp.square(self.slope(eta, y)) / (1 + jnp.abs(self.loss(eta, y))))

    def typical_eta(self, dtype: DTypeLike) -> Array:
        return self.functions.eta(jnp.asarray(self.typical_mean, dtype))

    @property
    def functions(self) -> Link:
        return LINKS[self.link]

    @property
    def eta_range(self) -> tuple[float, float]:
        return self.links[self.link]

    @property
    def canonical(self) -> bool:
        return self.link == next(iter(self.links))

    @property
    def quadratic(self) -> bool:
        """Whether this is least squares."""
        return False


@pytree
class Gaussian(Family):
    """Least squares, for a continuous response of constant variance."""

    link: str = static(default="identity")
    links: ClassVar = {"identity": ANY, "log": ANY, "inverse": ANY, "sqrt": POSITIVE}
    support: ClassVar = "finite"
    typical_mean: ClassVar = 1.0

    def in_support(self, y: Array) -> Array:
        return abs(y) < math.inf

    def loss(self, eta: Array, y: Array) -> Array:
        return losses.squared(self.functions.mean(eta), y)

    def slope(self, eta: Array, y: Array) -> Array:
        return eta - y if self.canonical else Family.slope(self, eta, y)

    def curvature(self, eta: Array, y: Array) -> Array:
        # Gauss-Newton weights: under a curved link the true second derivative can be negative.
        return jnp.square(derivative(self.functions.mean, eta))

    @property
    def quadratic(self) -> bool:
        return self.canonical


@pytree
class Binomial(Family):
    """For a response of 0 or 1, or a proportion whose weight is its number of trials."""

    link: str = static(default="logit")
    links: ClassVar = {"logit": ANY, "probit": ANY, "cloglog": ANY, "log": (-math.inf, 0), "identity": (0, 1)}
    support: ClassVar = "between 0 and 1"
    typical_mean: ClassVar = 0.5

    def in_support(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)

    def loss(self, eta: Array, y: Array) -> Array:
        saturated = _x_log_x(y) + _x_log_x(1 - y)
        if self.canonical:
            return losses.cross_entropy(eta, y) + saturated
        successes = _weighted(self, y, self.functions.log_mean, eta)
        return saturated - successes - _weighted(self, 1 - y, self.functions.log_complement, eta)

    def slope(self, eta: Array, y: Array) -> Array:
        return logistic_slope(eta, y) if self.canonical else Family.slope(self, eta, y)


@pytree
class Poisson(Family):
    """For counts, or any non-negative response whose variance grows like its mean."""

    link: str = static(default="log")
    links: ClassVar = {"log": ANY, "identity": POSITIVE, "sqrt": POSITIVE}
    support: ClassVar = "finite and non-negative"
    typical_mean: ClassVar = 1.0

    def in_support(self, y: Array) -> Array:
        return (y >= 0) & (y < math.inf)

    def loss(self, eta: Array, y: Array) -> Array:
        if self.canonical:
            return losses.poisson_deviance(eta, y) / 2
        return _x_log_x(y) - _weighted(self, y, self.functions.log_mean, eta) + self.functions.mean(eta) - y

    def slope(self, eta: Array, y: Array) -> Array:
        return jnp.exp(eta) - y if self.canonical else Family.slope(self, eta, y)


def derivative(function: Function, x: Array) -> Array:
    """The derivative of an elementwise function."""
    return jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def _x_log_x(x: Array) -> Array:
    return x * log(jnp.where(x == 0, 1, x))


def _weighted(family: Family, weight: Array, function: Function, eta: Array) -> Array:
    """`weight * function(eta)`, and 0 with finite derivatives where the weight is 0 and the function undefined."""
    absent = (weight == 0) & ~jnp.isfinite(function(lax.stop_gradient(eta)))
    return weight * function(jnp.where(absent, family.typical_eta(eta.dtype), eta))
