"""The negative binomial family. Its formulas are in the dispersion, `1 / theta`, and are smooth through 0: Poisson."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array, namespace, pytree, static
from jaxreg.linalg import deviances, variates
from jaxreg.linalg.elementary import log, polynomial, stirling_remainder
from jaxreg.models.families.base import ANY, GLM, POSITIVE, Average
from jaxreg.models.families.classical import Poisson
from jaxreg.models.links import Function
from jaxreg.models.numbers import Rule

MAX_ESTIMATION_STEPS = 60
SECANT_EXPONENT = 0.5  # A secant must span this power of epsilon, or it would measure rounding and not curvature.
SECANT_STOP_EXPONENT = 0.45  # The secant method is superlinear, so a step this small leaves a far smaller error.
BISECTION_STOP_EXPONENT = 0.8  # Any other step may leave an error as large as itself.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)


@pytree
class NegativeBinomial(GLM):
    """For counts with variance `mean + mean**2 / theta`.

    With `theta=None`, each fit finds its own by maximum likelihood, as `fit.theta`. That is infinite, and the fit
    is Poisson's, if the counts vary no more than Poisson's do.
    """

    theta: Array | None = None
    link: str = static(default="log")
    nuisance: Array | None = dataclasses.field(default=None, init=False, repr=False)
    links: ClassVar = {"log": ANY, "identity": POSITIVE, "sqrt": POSITIVE}
    support: ClassVar = "finite and non-negative"
    rules: ClassVar = {"theta": Rule("positive, or None to estimate it", lambda theta: theta > 0)}

    def in_support(self, y: Array) -> Array:
        return (y >= 0) & (y < math.inf)

    def loss(self, eta: Array, y: Array) -> Array:
        # This is the divergence of y and that of theta, each from its share of their sum. Neither is negative.
        eta, beyond = self._capped(eta)
        mean, dispersion = self.mean(eta), self._dispersion
        gap = (mean - y) * (1 / (1 + dispersion * mean))
        log_ratio, remainder = _log_terms(dispersion, mean, y)
        log_mean = self.functions.log_mean(xp.where((y == 0) & (mean == 0), 1, eta))
        of_y = deviances.divergence(y, gap, deviances.log_or_zero(y) - log_mean - log_ratio)
        return of_y - dispersion * gap * (gap * remainder) + gap * beyond

    def score(self, eta: Array, y: Array) -> Array:
        # Any deviance shrinks with theta. This is the negative log-likelihood, less Poisson's at the mean y.
        ones = xp.ones_like(y)
        return self.loss(eta, y) + (Poisson().saturated(y, ones) - self.saturated(y, ones) if self.estimates else 0)

    def slope(self, eta: Array, y: Array) -> Array:
        mean = self.mean(self._capped(eta)[0])
        return (mean - y) / (1 + self._dispersion * mean) * self._stretch(eta)

    def curvature(self, eta: Array, y: Array) -> Array:
        # Under a link with an edge this is the expected curvature, which keeps steps from jamming against it.
        mean = self.mean(self._capped(eta)[0])
        inflation = 1 + self._dispersion * mean
        expected = mean / inflation * xp.square(self._stretch(eta))
        return expected * (1 + self._dispersion * y) / inflation if self.link == "log" else expected

    def unit_variance(self, mean: Array) -> Array:
        return mean * (1 + self._dispersion * mean)

    def draw(self, key: Array, mean: Array, precision: Array) -> Array:
        first, second = variates.split(key)
        shape = precision / xp.maximum(self._dispersion, 1e-12)
        return variates.poisson(second, precision * mean * variates.gamma(first, shape) / shape) / precision

    def saturated(self, y: Array, precision: Array) -> Array:
        xp = namespace(y)
        size = precision / xp.maximum(self._dispersion, 1e-14)
        remainders = stirling_remainder(precision * y + size) - stirling_remainder(size)
        return Poisson().saturated(y, precision) + remainders - xp.log1p(y * self._dispersion) / 2

    @property
    def natural(self) -> tuple[Function, Function]:
        return lambda mean: xp.log(1 / mean + self._dispersion), lambda own: 1 / (xp.exp(own) - self._dispersion)

    @property
    def steady(self) -> bool:
        return self.link == "log" and not self.estimates

    @property
    def estimates(self) -> bool:
        return self.theta is None

    def nuisance_slope(self, eta: Array, y: Array) -> Array:
        """Return the slope of the negative log-likelihood in the dispersion."""
        eta, beyond = self._capped(eta)
        dispersion, mean = self._dispersion, self.mean(eta)
        residual = (y - mean) / (1 + dispersion * mean)
        shrink = 1 / (1 + dispersion * y)
        tails = _digamma_tail(dispersion) - shrink * shrink * _digamma_tail(dispersion * shrink)
        tails = xp.where(y == 0, 0, tails)  # Their rounding would swamp all else in a heavy row of a tiny mean.
        return residual * residual * (_log_terms(dispersion, mean, y)[1] - beyond) + y * shrink / 2 + tails

    def estimate(self, average: Average) -> Array:
        """Use the secant method, kept inside a bracket."""
        unit = 1 / average(lambda eta, y: y)  # the dispersion that doubles a typical variance
        finest = 1 / (unit * average(lambda eta, y: y * y))  # and that of the rows that hold the counts, however few
        eps = float(xp.finfo(unit.dtype).eps)

        def advance(last: _Search) -> _Search:
            slope = average(self.given(last.point).nuisance_slope)
            first = last.n_steps == 0
            slope = slope * xp.square(last.point / unit + 1)  # which makes it nearly linear
            secant = (slope - last.slope) / (last.point - last.before)
            curvature = xp.where(first, 0.5 / xp.square(unit), secant)
            low = xp.where(slope < 0, last.point, last.low)
            high = xp.where(slope < 0, last.high, last.point)
            # A guess or a long secant says little of the curvature here, so the step is long enough to measure it.
            local = ~first & (xp.abs(last.point - last.before) <= last.point / 8 + 2 * eps**SECANT_EXPONENT * finest)
            least = xp.where(local, 0, eps**SECANT_EXPONENT * (last.point + finest))
            aimed = xp.maximum(last.point - xp.sign(slope) * xp.maximum(xp.abs(slope / curvature), least), 0)
            between = xp.where(low > 0, xp.sqrt(low * high), high / 8)
            trusted = (curvature > 0) & ((aimed > low) | (aimed == last.point)) & (aimed <= high)
            new = xp.where(trusted, aimed, xp.where(high < xp.inf, between, 8 * last.point + unit))
            new = xp.where(last.moving, new, last.point)
            cautious = xp.full_like(new, eps**BISECTION_STOP_EXPONENT)
            precision = xp.where(trusted & local, eps**SECANT_STOP_EXPONENT, cautious)
            moving = xp.abs(new - last.point) > precision * (new + finest)
            return _Search(new, last.point, slope, low, high, moving, last.n_steps + 1)

        start = self._dispersion
        search = _Search(start, start, start, 0 * start - 1, start + xp.inf, start + unit < xp.inf, xp.int32(0))
        end = xp.while_loop(lambda last: last.moving.any() & (last.n_steps < MAX_ESTIMATION_STEPS), advance, search)
        return xp.where(end.moving, xp.nan, end.point)

    @property
    def _dispersion(self) -> Array:
        dispersion = self.nuisance if self.theta is None else 1 / self.theta
        assert dispersion is not None, "a solver gives the dispersion first"
        return dispersion

    def _capped(self, eta: Array) -> tuple[Array, Array]:
        """Split eta where the mean's square nears overflow. Beyond there, the loss is a straight line."""
        cap = 0.45 * math.log(xp.finfo(eta.dtype).max) if self.link == "log" else math.inf
        if xp.surely(eta <= cap):
            return eta, xp.zeros((), eta.dtype)
        capped = xp.minimum(eta, cap)
        return capped, xp.where(eta > capped, eta - capped, 0)

    def _stretch(self, eta: Array) -> Array | int:
        """Return the slope of the mean's logarithm."""
        return 1 if self.link == "log" else (1 if self.link == "identity" else 2) / eta


class _Search(NamedTuple):
    point: Array
    before: Array
    slope: Array  # at the point before
    low: Array
    high: Array
    moving: Array
    n_steps: Array


def _log_terms(dispersion: Array, mean: Array, y: Array) -> tuple[Array, Array]:
    """Return `log(1 + z)` and `(log(1 + z) - z) / z**2`, where `1 + z` is `(y + theta) / (mean + theta)`."""
    shrink = 1 / (1 + dispersion * mean)
    z, ratio = dispersion * (y - mean) * shrink, (1 + dispersion * y) * shrink
    small = xp.abs(z) < 0.25
    half = 1 / (1 + ratio)
    odd_terms = [2 / (2 * term + 3) for term in range(9 if z.dtype == xp.float64 else 4)]
    series = z * (half * half * half) * polynomial(odd_terms, xp.square(z * half)) - half
    reciprocal = 1 / xp.where(small, 1, z)
    log_ratio = log(ratio)
    return log_ratio, xp.where(small, series, (log_ratio * reciprocal - 1) * reciprocal)


def _digamma_tail(reciprocal: Array) -> Array:
    """Return `x**2 * (log(x) - digamma(x)) - x / 2`, given `1 / x`. Below 8, x is first moved up by that much."""
    large = reciprocal < 1 / 8
    if xp.surely(large):
        return polynomial(_DIGAMMA_SERIES, reciprocal * reciprocal)
    x = 1 / xp.where(large, 1, reciprocal)
    moved = xp.where(large, reciprocal, 1 / (x + 8))
    series = polynomial(_DIGAMMA_SERIES, moved * moved)
    u = x * (x + 7)  # the eight reciprocals that the move adds, taken in pairs
    passed = (2 * x + 7) * ((2 * u + 6) / (u * (u + 6)) + (2 * u + 22) / ((u + 10) * (u + 12)))
    return xp.where(large, series, x * x * (log(x * moved) + moved * (0.5 + moved * series) + passed) - x / 2)
