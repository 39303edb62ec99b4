"""Half unit deviances that keep their digits where the mean is near the response.

The textbook formulas subtract terms of the size of y, so that for a count of 1e14 only rounding is left. Near the
response, these use a power series instead.
"""

import math

from jaxreg.array_api import custom_derivative, xp
from jaxreg.arrays import Array
from jaxreg.linalg.elementary import log, logistic_slope, polynomial, softplus_tail

N_TERMS = 6  # of each series


def divergence(y: Array, gap: Array, log_ratio: Array) -> Array:
    """Return `y * log(y / mean) + mean - y`, given `gap = mean - y` and `log_ratio = log(y / mean)`."""

    def series(y: Array, gap: Array) -> Array:
        excess = xp.where(xp.abs(gap) < y, gap, 0) * (1 / _nonzero(y))
        return gap * excess * polynomial([(-1) ** term / (term + 2) for term in range(N_TERMS)], excess)

    return xp.patch(_times(y, log_ratio) + gap, xp.abs(gap) < _reach(y) * y, series, y, gap)


def log_or_zero(y: Array) -> Array:
    """Return the logarithm for use beside a factor of y, which is 0 where y is."""
    return log(_nonzero(y))


def poisson(log_mean: Array, mean: Array, y: Array) -> Array:
    gap, log_ratio = mean - y, log_or_zero(y) - log_mean
    value = divergence(*map(xp.stop_gradient, (y, gap, log_ratio)))
    return value if xp.eager else _with_value(_times(y, log_ratio) + gap, value)


def binomial(log_mean: Array, log_complement: Array, gap: Array, y: Array, entropy: Array) -> Array:
    """Add the successes' and the failures' divergences, given `gap = mean - y` and the cross-entropy."""
    log_y, log_rest = log_or_zero(y), log_or_zero(1 - y)
    successes = divergence(*xp.stop_gradient((y, gap, log_y - log_mean)))
    failures = divergence(*xp.stop_gradient((1 - y, -gap, log_rest - log_complement)))
    value = xp.where((y == 0) | (y == 1), entropy, successes + failures)
    return _with_value(entropy + y * log_y + (1 - y) * log_rest, value)


def logistic(logit: Array, y: Array) -> Array:
    if xp.surely((y == 0) | (y == 1)):
        return cross_entropy(logit, y)
    tail = softplus_tail(logit)
    log_mean, log_complement = xp.minimum(logit, 0) - tail, xp.minimum(-logit, 0) - tail
    return binomial(log_mean, log_complement, logistic_slope(logit, y), y, cross_entropy(logit, y))


def gamma(log_mean: Array, y: Array) -> Array:
    log_ratio = log(y) - log_mean
    plain, fixed = xp.exp(log_ratio) - 1 - log_ratio, xp.stop_gradient(log_ratio)

    def series(x: Array) -> Array:
        return x * x * polynomial([1 / math.factorial(term + 2) for term in range(N_TERMS)], x)

    return _with_value(plain, xp.patch(plain, xp.abs(fixed) < _reach(y), series, fixed))


def tweedie(log_mean: Array, y: Array, power: Array) -> Array:
    zero = (y == 0) & (power < 2)
    # Each branch sees harmless numbers where the other is chosen, so that neither leaks NaN into a gradient.
    log_y = log(xp.where(zero, 1, y))
    log_ratio = xp.where(zero, 0, log_mean) - log_y
    upper, lower = (_box_cox_excess(log_ratio, order - power) for order in (2, 1))
    exponent = xp.where(zero, 2 - power, 1)
    at_zero = xp.exp(exponent * xp.where(zero, log_mean, 0)) / exponent
    return xp.where(zero, at_zero, xp.exp((2 - power) * log_y) * (upper - lower))


@custom_derivative(
    lambda tangent, _, logit, y: logistic_slope(logit, y) * tangent, lambda tangent, _, logit, y: -logit * tangent
)
def cross_entropy(logit: Array, y: Array) -> Array:
    # optax's form loses its curvature beyond a logit of 36 (20 in float32), and is NaN at infinity.
    return _times((logit > 0).astype(y.dtype) - y, logit) + softplus_tail(logit)


def pinball(residual: Array, tau: Array | float) -> Array:
    """Its slope at the kink is 0, the least of the subgradients there."""
    return xp.where(residual > 0, tau, 1 - tau) * (xp.sign(residual) * residual)


@custom_derivative(lambda tangent, *_: tangent, None)
def _with_value(formula: Array, value: Array) -> Array:
    """Return a more accurate `value` of `formula`, with the derivatives of the formula."""
    return value


def _reach(like: Array) -> float:
    """Return the relative gap below which a series is used. There its truncation matches the formula's rounding."""
    return float(xp.finfo(like.dtype).eps) ** (1 / (N_TERMS + 2))


def _nonzero(y: Array) -> Array:
    return y + (y == 0).astype(y.dtype)


def _times(factor: Array, value: Array) -> Array:
    """Multiply, such that 0 times infinity is 0."""
    return factor * (value if xp.surely(xp.isfinite(value)) else xp.where((factor == 0) & xp.isinf(value), 0, value))


def _box_cox_excess(log_x: Array, power: Array) -> Array:
    """Return `(x**power - 1) / power`, smooth through `power = 0`, less its first term `log_x` where that is small.

    A deviance is the difference of two of these, in which that term would only cancel.
    """
    z = power * log_x
    small, first = xp.abs(z) < _reach(z), xp.where(xp.abs(log_x) < 1, 0, log_x)
    inner = xp.where(small, z, 0)
    series = log_x * inner * polynomial([1 / math.factorial(term + 2) for term in range(N_TERMS)], inner)
    return xp.where(small, series + first, (xp.exp(z) - 1) / xp.where(small, 1, power) - (log_x - first))
