"""Losses and penalties as pure, unreduced functions.

Each loss is `f(prediction, target, ...)`, with the prediction on the link scale (logits, log-rates). The two
must have the same shape, and the result has the dtype that they promote to. Values, slopes and curvatures in the
prediction are right at zero and in the tails. A target that is not finite, or that a deviance or a class label does
not allow, gives NaN with a gradient of 0, so that `jnp.where` can mask its row.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreg import arrays
from jaxreg.guards import refuse_if_forked
from jaxreg.linalg import deviances

__all__ = [
    "cross_entropy",
    "gamma_deviance",
    "huber",
    "l1",
    "l2",
    "pinball",
    "poisson_deviance",
    "softmax_cross_entropy",
    "squared",
    "tweedie_deviance",
]


def squared(prediction: ArrayLike, target: ArrayLike) -> Array:
    """Return half the squared error, `(prediction - target)**2 / 2`."""
    return _elementwise(_optax().l2_loss, prediction, target)


def cross_entropy(prediction: ArrayLike, target: ArrayLike) -> Array:
    """Return the cross-entropy of logits, `log(1 + exp(prediction)) - target * prediction`, for targets in [0, 1]."""
    return _elementwise(deviances.cross_entropy, prediction, target)


def softmax_cross_entropy(prediction: ArrayLike, target: ArrayLike) -> Array:
    """Return each row's cross-entropy, for a `prediction` of logits `(..., classes)`. `-inf` rules a class out.

    The target is either class probabilities `(..., classes)` or integer labels `(...)`. A label that names
    no class gives NaN.
    """
    logits, target = _array(prediction), _array(target)
    if jnp.issubdtype(target.dtype, jnp.integer) and target.shape == logits.shape[:-1]:
        logits, chances, dtype = _pair(logits, jax.nn.one_hot(target, logits.shape[-1], dtype=bool))
        valid = chances.any(-1)
    else:
        logits, chances, dtype = _pair(logits, target)
        valid = jnp.isfinite(chances).all(-1)
    logits, chances = (jnp.where(valid[..., None], each, 0) for each in (logits, chances))
    return jnp.where(valid, _optax().safe_softmax_cross_entropy(logits, chances), jnp.nan).astype(dtype)


def poisson_deviance(prediction: ArrayLike, target: ArrayLike) -> Array:
    """Return `2 * (y * log(y / mean) - y + mean)`, for a `target` of `y >= 0` and `mean = exp(prediction)`."""

    def loss(log_mean: Array, y: Array) -> arrays.Array:
        return 2 * deviances.poisson(log_mean, jnp.exp(log_mean), y)

    return _elementwise(loss, prediction, target, allows=lambda y: y >= 0)


def gamma_deviance(prediction: ArrayLike, target: ArrayLike) -> Array:
    """Return `2 * (y / mean - 1 - log(y / mean))`, for a `target` of `y > 0` and `mean = exp(prediction)`."""
    return _elementwise(lambda log_mean, y: 2 * deviances.gamma(log_mean, y), prediction, target, lambda y: y > 0)


def tweedie_deviance(prediction: ArrayLike, target: ArrayLike, power: ArrayLike) -> Array:
    """Return the unit deviance of `target` for the variance `mean**power`, with `mean = exp(prediction)`.

    It is continuous in `power >= 1`: 1 is Poisson, 2 gamma and 3 inverse Gaussian. Targets are positive, or zero
    when `power < 2`.
    """
    power_like = functools.partial(_parameter, "power", power, low=-math.inf)

    def loss(log_mean: Array, y: Array) -> arrays.Array:
        return 2 * deviances.tweedie(log_mean, y, power_like(y))

    return _elementwise(loss, prediction, target, allows=lambda y: (y > 0) | ((y == 0) & (power_like(y) < 2)))


def pinball(prediction: ArrayLike, target: ArrayLike, tau: ArrayLike = 0.5) -> Array:
    """Return the `tau` quantile's loss: `tau * r` if `r = target - prediction > 0`, and otherwise `(tau - 1) * r`.

    Its slope at the kink is 0, the least of the subgradients there.
    """

    def loss(quantile: Array, y: Array) -> arrays.Array:
        return deviances.pinball(y - quantile, _parameter("tau", tau, y, 0, 1))

    return _elementwise(loss, prediction, target)


def huber(prediction: ArrayLike, target: ArrayLike, delta: ArrayLike = 1.0) -> Array:
    """Return `r**2 / 2` for `r = target - prediction` up to `delta`, and `delta * (|r| - delta / 2)` beyond."""

    def loss(centre: Array, y: Array) -> Array:
        return _optax().huber_loss(centre, y, delta=_parameter("delta", delta, y, 0))

    return _elementwise(loss, prediction, target)


def l1(coef: ArrayLike) -> Array:
    """Return `|coef|`, with slope 0 at 0 (where `jnp.abs` has slope 1)."""
    coef = _floating(coef)
    return jnp.sign(coef) * coef


def l2(coef: ArrayLike) -> Array:
    """Return `coef**2 / 2`."""
    return _optax().l2_loss(_floating(coef))


def _elementwise(
    loss: Callable[[Array, Array], arrays.Array],
    prediction: ArrayLike,
    target: ArrayLike,
    allows: Callable[[Array], Array] | None = None,
) -> Array:
    """Apply a loss, which sees harmless numbers in place of a row whose target is not valid."""
    prediction, target, dtype = _pair(prediction, target)
    valid = jnp.isfinite(target) if allows is None else jnp.isfinite(target) & allows(target)
    values = loss(jnp.where(valid, prediction, 0), jnp.where(valid, target, 1))
    return jnp.where(valid, values, jnp.nan).astype(dtype)


def _array(values: ArrayLike) -> Array:
    refuse_if_forked()
    return jnp.asarray(values)


def _floating(values: ArrayLike) -> Array:
    values = _array(values)
    return values if jnp.issubdtype(values.dtype, jnp.floating) else values.astype(float)


def _pair(prediction: ArrayLike, target: ArrayLike) -> tuple[Array, Array, np.dtype]:
    """Cast both to at least float32, since every loss subtracts. Also return the dtype that they promote to."""
    prediction, target = _array(prediction), _array(target)
    if prediction.shape != target.shape:  # broadcasting (n,) against (n, 1) would be a silent mistake
        raise ValueError(f"prediction has shape {prediction.shape} but target has shape {target.shape}")
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(prediction, target, float)
    working = dtype if dtype.itemsize >= 4 else jnp.float32
    return prediction.astype(working), target.astype(working), dtype


def _parameter(name: str, value: ArrayLike, prediction: Array, low: float, high: float = math.inf) -> Array:
    if not isinstance(value, Array) and not np.all((np.asarray(value) >= low) & (np.asarray(value) <= high)):
        raise ValueError(f"{name} must be between {low} and {high}, got {value}")
    value = jnp.asarray(value, prediction.dtype)
    if jnp.broadcast_shapes(value.shape, prediction.shape) != prediction.shape:
        raise ValueError(f"{name} has shape {value.shape}, which does not broadcast to {prediction.shape}")
    return jnp.broadcast_to(value, prediction.shape)


def _optax() -> Any:
    """Import optax's losses on use, since that is slow."""
    return importlib.import_module("optax.losses")
