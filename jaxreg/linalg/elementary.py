"""Elementary functions that the solvers' inner loops need faster, or truer in the tails, than JAX has them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxreg.array_api import custom_derivative, following, xp
from jaxreg.arrays import Array

_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)


@custom_derivative(lambda tangent, _, x: tangent / x)
def log(x: Array) -> Array:
    """Return `xp.log(x)`, to within two units in the last place.

    JAX 0.10 takes float64 logarithms one at a time on a CPU, which also keeps the rest of the loop around them
    from being vectorised. Reporting a fit's objective would then cost a third as much as finding the fit.
    """
    if xp.eager or x.dtype != xp.float64:
        return xp.log(x)
    bits = lax.bitcast_convert_type(x, xp.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), x.dtype)  # from sqrt(1/2) to sqrt(2)
    value = _log_ratio((mantissa - 1) / (mantissa + 1), terms=10)
    value = value + exponent.astype(xp.int32).astype(x.dtype) * math.log(2)
    return xp.where(x > 0, xp.where(x < xp.inf, value, x), xp.where(x == 0, -xp.inf, x * xp.nan))


def stirling_remainder(x: Any) -> Any:
    """Return `log(x!) - (x + 1 / 2) * log(x) + x - log(2 pi) / 2` for `x > 0`. Large terms never cancel."""

    def series(x: Any) -> Any:
        return polynomial(_STIRLING_SERIES, 1 / (x * x)) / x

    def exact(small: Any) -> Any:
        if xp.eager:  # SciPy's gamma function takes longer to import than most fits take.
            moved, pair = small + 16, small * (small + 17)
            rising = math.prod(pair + j * (17 - j) for j in range(1, 9))
            whole = series(moved) + (moved + 0.5) * xp.log(moved) - 16 - xp.log(rising)
        else:
            whole = lax.lgamma(small + 1) + small - math.log(2 * math.pi) / 2
        return whole - (small + 0.5) * xp.log(small)

    with following(x):
        if xp.eager and np.size(x) > 256 and (x == (whole := np.minimum(x, 256).astype(np.intp))).all():
            return stirling_remainder(np.arange(256.0) + 1).astype(x.dtype)[whole - 1]  # Counts have few values.
        if xp.surely(large := xp.asarray(x >= 16)):
            return series(x)
        if type(x) is np.ndarray:
            return xp.patch(series(x), ~large, exact, x)
        return xp.where(large, series(xp.where(large, x, 16)), exact(xp.where(large, 1, x)))


def polynomial(coefficients: Sequence[Any], x: Array) -> Array:
    """The constant term comes first. This is Estrin's scheme, whose short chains of dependence suit a pipeline."""
    while len(coefficients) > 1:
        pairs = itertools.zip_longest(coefficients[::2], coefficients[1::2])
        x, coefficients = x * x, [low if high is None else low + high * x for low, high in pairs]
    return coefficients[0]


def softplus_tail(x: Array) -> Array:
    """Return `log(1 + exp(-|x|))`, which is what softplus adds to `max(x, 0)`."""
    if xp.eager:
        return xp.log1p(xp.exp(-xp.abs(x)))
    tail = _tail(x)
    return _log_ratio(tail / (2 - tail), terms=16 if x.dtype == xp.float64 else 8)


@custom_derivative(lambda tangent, _, logit, y: logistic_curvature(logit) * tangent, lambda tangent, *_: -tangent)
def logistic_slope(logit: Array, y: Array) -> Array:
    """Return `sigmoid(logit) - y`, without the cancellation in either tail."""
    if xp.eager:  # NumPy selects slowly, and divides quickly.
        odds = xp.exp(xp.minimum(logit, math.log(xp.finfo(logit.dtype).max) - 1))
        return ((1 - y) * odds - y) / (1 + odds)
    return xp.where(logit > 0, 1 - y, -y) + xp.where(logit > 0, -1, 1).astype(y.dtype) * _tail(logit)


@custom_derivative(lambda tangent, value, logit: -xp.tanh(logit / 2) * value * tangent)
def logistic_curvature(logit: Array) -> Array:
    """Return `sigmoid(logit) * sigmoid(-logit)`."""
    tail = _tail(logit)
    return tail * (1 - tail)


def _tail(logit: Array) -> Array:
    return 1 / (1 + xp.exp(xp.abs(logit)))


def _log_ratio(s: Array, terms: int) -> Array:
    """Return `log((1 + s) / (1 - s))` by its power series."""
    return s * polynomial([2 / (2 * term + 1) for term in range(terms)], s * s)
