"""The families of the classical generalised linear models."""

import math
from typing import ClassVar

import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array, namespace, pytree, static
from jaxreg.linalg import deviances, variates
from jaxreg.linalg.elementary import logistic_curvature, logistic_slope, stirling_remainder
from jaxreg.models.families.base import ANY, GLM, POSITIVE, Family
from jaxreg.models.links import LINKS, Function
from jaxreg.models.numbers import Number, Rule

POSITIVE_LINKS = {"log": ANY, "inverse": POSITIVE, "identity": POSITIVE, "sqrt": POSITIVE}


@pytree
class Gaussian(GLM):
    """Least squares, for a response of constant variance. `link` is "identity", "log", "inverse" or "sqrt"."""

    link: str = static(default="identity")
    links: ClassVar = {"identity": ANY, "log": ANY, "inverse": ANY, "sqrt": POSITIVE}
    dispersed: ClassVar = True

    def loss(self, eta: Array, y: Array) -> Array:
        return xp.square(self.mean(eta) - y) / 2

    def slope(self, eta: Array, y: Array) -> Array:
        return eta - y if self.quadratic else Family.slope(self, eta, y)

    def unit_variance(self, mean: Array) -> Array:
        return 1 + 0 * mean

    def draw(self, key: Array, mean: Array, precision: Array) -> Array:
        return mean + variates.normal(key, mean) * xp.rsqrt(precision)

    def saturated(self, y: Array, precision: Array) -> Array:
        return namespace(precision).log(precision / (2 * math.pi)) / 2

    @property
    def natural(self) -> tuple[Function, Function]:
        return LINKS["identity"][:2]

    @property
    def quadratic(self) -> bool:
        return self.link == "identity"

    @property
    def indefinite(self) -> bool:
        return not self.quadratic

    @property
    def tame(self) -> bool:
        return self.quadratic


@pytree
class Binomial(GLM):
    """For a response of 0 or 1, any two labels, or a proportion whose weight is its number of trials."""

    link: str = static(default="logit")
    links: ClassVar = {"logit": ANY, "probit": ANY, "cloglog": ANY, "log": (-math.inf, 0), "identity": (0, 1)}
    support: ClassVar = "between 0 and 1, or one of two labels,"
    typical_mean: ClassVar = 0.5

    def in_support(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)

    def loss(self, eta: Array, y: Array) -> Array:
        if self.link == "logit":
            return deviances.logistic(eta, y)
        log_mean, log_complement = self._log_chances(eta, y)
        entropy = -y * log_mean - (1 - y) * log_complement
        return deviances.binomial(log_mean, log_complement, xp.exp(log_mean) - y, y, entropy)

    def slope(self, eta: Array, y: Array) -> Array:
        if self.link == "logit":
            return logistic_slope(eta, y)
        success, failure = xp.derivative(lambda eta: self._log_chances(eta, y), eta)
        return -y * success - (1 - y) * failure

    def second_derivative(self, eta: Array, y: Array) -> Array:
        return logistic_curvature(eta) if self.link == "logit" else Family.second_derivative(self, eta, y)

    def information(self, eta: Array) -> Array:
        return logistic_curvature(eta) if self.link == "logit" else GLM.information(self, eta)

    def unit_variance(self, mean: Array) -> Array:
        return mean * (1 - mean)

    def draw(self, key: Array, mean: Array, precision: Array) -> Array:
        def in_many_trials() -> Array:
            trials = xp.maximum(xp.round(precision), xp.sign(precision))  # A dispersion can leave a fraction of one.
            return variates.binomial(key, trials, mean) / trials

        once = (variates.uniform(key, mean) < mean).astype(mean.dtype)
        return xp.cond((precision == 1).all(), lambda: once, in_many_trials)

    def saturated(self, y: Array, precision: Array) -> Array:
        return _poisson(precision * y) + _poisson(precision * (1 - y)) - _poisson(precision)

    def check_drawable(self, weights: Array) -> None:
        if np.any(weights % 1):
            raise ValueError("to simulate a Binomial response, weights must be whole numbers of trials")

    @property
    def natural(self) -> tuple[Function, Function]:
        return LINKS["logit"][:2]

    @property
    def steady(self) -> bool:
        return self.link == "logit"

    def _log_chances(self, eta: Array, y: Array) -> tuple[Array, Array]:
        functions = self.functions
        return _if_needed(self, y, functions.log_mean, eta), _if_needed(self, 1 - y, functions.log_complement, eta)


@pytree
class Poisson(GLM):
    """For counts, or any response whose variance grows like its mean. `link` is "log", "identity" or "sqrt"."""

    link: str = static(default="log")
    links: ClassVar = {"log": ANY, "identity": POSITIVE, "sqrt": POSITIVE}
    support: ClassVar = "finite and non-negative"

    def in_support(self, y: Array) -> Array:
        return (y >= 0) & (y < math.inf)

    def loss(self, eta: Array, y: Array) -> Array:
        if self.link == "log":
            return deviances.poisson(eta, xp.exp(eta), y)
        return deviances.poisson(_if_needed(self, y, self.functions.log_mean, eta), self.mean(eta), y)

    def slope(self, eta: Array, y: Array) -> Array:
        if self.link == "log":
            return xp.exp(eta) - y
        return xp.derivative(lambda eta: self.mean(eta) - y * _if_needed(self, y, self.functions.log_mean, eta), eta)

    def second_derivative(self, eta: Array, y: Array) -> Array:
        return xp.exp(eta) if self.link == "log" else Family.second_derivative(self, eta, y)

    def information(self, eta: Array) -> Array:
        return xp.exp(eta) if self.link == "log" else GLM.information(self, eta)

    def unit_variance(self, mean: Array) -> Array:
        return mean

    def draw(self, key: Array, mean: Array, precision: Array) -> Array:
        return variates.poisson(key, mean * precision) / precision

    def saturated(self, y: Array, precision: Array) -> Array:
        return _poisson(precision * y)

    @property
    def natural(self) -> tuple[Function, Function]:
        return LINKS["log"][:2]

    @property
    def steady(self) -> bool:
        return self.link == "log"


class _PowerVariance(GLM):
    """A family whose variance is proportional to `mean**power`."""

    power: Number
    links: ClassVar = POSITIVE_LINKS
    support: ClassVar = "finite and positive"
    dispersed: ClassVar = True

    def in_support(self, y: Array) -> Array:
        return ((y > 0) | ((y == 0) & (self.power < 2))) & (y < math.inf)

    def loss(self, eta: Array, y: Array) -> Array:
        log_mean, y, power = xp.broadcast_arrays(self.functions.log_mean(eta), y, xp.asarray(self.power))
        return deviances.tweedie(log_mean, y, power.astype(log_mean.dtype))

    def slope(self, eta: Array, y: Array) -> Array:
        log_mean = self.functions.log_mean(eta)
        # A zero far down the tail would overflow its second term, which is 0.
        exponent = (1 - self.power) * log_mean
        exponent = xp.where(y == 0, xp.minimum(exponent, 30), exponent)
        in_log_mean = xp.exp((2 - self.power) * log_mean) - y * xp.exp(exponent)
        return in_log_mean * xp.derivative(self.functions.log_mean, eta)

    def unit_variance(self, mean: Array) -> Array:
        return mean**self.power

    @property
    def natural(self) -> tuple[Function, Function]:
        poisson = xp.abs(self.power - 1) < 1e-4
        exponent = xp.where(poisson, 1, 1 - self.power)
        return (
            lambda mean: xp.where(poisson, xp.log(mean), mean**exponent),
            lambda natural: xp.where(poisson, xp.exp(natural), natural ** (1 / exponent)),
        )


@pytree
class Gamma(_PowerVariance):
    """For a positive response whose standard deviation is proportional to its mean, such as a cost or a duration."""

    link: str = static(default="log")
    power = 2

    def loss(self, eta: Array, y: Array) -> Array:
        return deviances.gamma(self.functions.log_mean(eta), y)

    def slope(self, eta: Array, y: Array) -> Array:
        return 1 - y * xp.exp(-eta) if self.link == "log" else _PowerVariance.slope(self, eta, y)

    def second_derivative(self, eta: Array, y: Array) -> Array:
        return y * xp.exp(-eta) if self.link == "log" else Family.second_derivative(self, eta, y)

    def draw(self, key: Array, mean: Array, precision: Array) -> Array:
        return mean * variates.gamma(key, precision) / precision

    def saturated(self, y: Array, precision: Array) -> Array:
        return _poisson(precision) + namespace(y).log(precision / y)

    def outward(self, y: Array) -> None:
        return None

    @property
    def steady(self) -> bool:
        return self.link == "log"

    @property
    def indefinite(self) -> bool:
        return self.link in ("identity", "sqrt")


@pytree
class InverseGaussian(_PowerVariance):
    """For a positive, very skewed response whose variance grows like the cube of its mean."""

    link: str = static(default="log")
    power = 3

    def loss(self, eta: Array, y: Array) -> Array:
        return xp.square(y * self._reciprocal(eta) - 1) / (2 * y)

    def slope(self, eta: Array, y: Array) -> Array:
        return (y * self._reciprocal(eta) - 1) * xp.derivative(self._reciprocal, eta)

    def outward(self, y: Array) -> None:
        return None

    def draw(self, key: Array, mean: Array, precision: Array) -> Array:
        """Draw by Michael, Schucany and Haas's method (1976)."""
        first, second = variates.split(key)
        half = xp.square(variates.normal(first, mean)) * mean / (2 * precision)
        root = 1 + half + xp.sqrt(half * (half + 2))
        return mean * xp.where(variates.uniform(second, mean) * (1 + root) < 1, root, 1 / root)

    def saturated(self, y: Array, precision: Array) -> Array:
        return namespace(y).log(precision / (2 * math.pi * y**3)) / 2

    def first_guess(self, y: Array) -> Array | None:
        return xp.log(y) if self.link == "log" else None

    @property
    def indefinite(self) -> bool:
        return self.link != "inverse"

    def _reciprocal(self, eta: Array) -> Array:
        """Return one over the mean."""
        return eta if self.link == "inverse" else xp.exp(-self.functions.log_mean(eta))


@pytree
class Tweedie(_PowerVariance):
    """For a variance proportional to `mean**power`. Between 1 and 2 it suits amounts that are often exactly zero."""

    power: Number = 1.5
    link: str = static(default="log")
    support: ClassVar = "finite and positive, or zero if power < 2,"
    rules: ClassVar = {"power": Rule("finite and at least 1", lambda power: (power >= 1) & (power < math.inf))}

    def curvature(self, eta: Array, y: Array) -> Array:
        # The expected curvature grows as a mean nears zero, and so keeps steps from jamming against that edge.
        return self.second_derivative(eta, y if self.link == "log" else self.mean(eta))

    def draw(self, key: Array, mean: Array, precision: Array) -> Array:
        """Draw the sum of a Poisson number of gamma amounts."""
        first, second = variates.split(key)
        below, above = 2 - self.power, self.power - 1
        count = variates.poisson(first, precision * mean**below / below)
        total = variates.gamma(second, xp.maximum(count, 1) * below / above) * above * mean**above / precision
        return xp.where((below > 0) & (above > 0), xp.where(count > 0, total, 0), xp.nan)

    def check_drawable(self, weights: Array) -> None:
        if not 1 < self.power < 2:
            raise ValueError("a Tweedie response can be simulated only for a power strictly between 1 and 2")

    @property
    def indefinite(self) -> bool:
        return self.link == "log"  # for a power above 2


def _if_needed(family: Family, factor: Array, function: Function, eta: Array) -> Array:
    """Return `function(eta)`, or a finite stand-in where it is undefined and the `factor` beside it is 0."""
    if xp.surely(xp.isfinite(value := function(eta))):
        return value
    absent = (factor == 0) & ~xp.isfinite(value)
    return function(xp.where(absent, family.typical_eta(eta.dtype), eta))


def _poisson(count: Array) -> Array:
    """Return the log of the Poisson chance of a count, at that mean."""
    xp = namespace(count)
    positive = xp.where(count == 0, 1, count)
    return xp.where(count == 0, 0, -xp.log(2 * math.pi * positive) / 2 - stirling_remainder(positive))
