"""Losses and penalties as pure, unreduced functions.

Each loss is `f(prediction, target, ...)`, with the prediction on the link scale (logits, log-rates). The two
must have the same shape. Values, slopes and curvatures in the prediction are right at zero and in the tails.
"""

import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreg.linalg.elementary import log, logistic_slope, softplus_tail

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
    """Half the squared error, `(prediction - target)**2 / 2`."""
    return _optax().l2_loss(*_pair(prediction, target))


def cross_entropy(prediction: ArrayLike, target: ArrayLike) -> Array:
    """Binary cross-entropy of logits, `log(1 + exp(prediction)) - target * prediction`, for targets in [0, 1]."""
    return _cross_entropy(*_pair(prediction, target))


def softmax_cross_entropy(prediction: ArrayLike, target: ArrayLike) -> Array:
    """Cross-entropy of logits `(..., classes)`, one value for each row. A logit of `-inf` rules its class out.

    The target is either class probabilities `(..., classes)` or integer labels `(...)`. A label that names
    no class gives NaN.
    """
    logits, target = _floating(prediction), jnp.asarray(target)
    if jnp.issubdtype(target.dtype, jnp.integer) and target.shape == logits.shape[:-1]:
        known = (target >= 0) & (target < logits.shape[-1])
        target = jnp.where(known[..., None], jax.nn.one_hot(target, logits.shape[-1], dtype=logits.dtype), jnp.nan)
    return _optax().safe_softmax_cross_entropy(*_pair(logits, target))


def poisson_deviance(prediction: ArrayLike, target: ArrayLike) -> Array:
    """Unit deviance `2 * (y * log(y / mean) - y + mean)` of counts `y >= 0`, with `mean = exp(prediction)`."""
    log_mean, y = _pair(prediction, target)
    log_ratio = log(jnp.where(y == 0, 1, y)) - log_mean
    return 2 * (_times(y, log_ratio) + (jnp.exp(log_mean) - y))


def gamma_deviance(prediction: ArrayLike, target: ArrayLike) -> Array:
    """Unit deviance `2 * (y / mean - 1 - log(y / mean))` of `y > 0`, with `mean = exp(prediction)`."""
    log_mean, y = _pair(prediction, target)
    log_ratio = log(y) - log_mean
    return 2 * (jnp.exp(log_ratio) - 1 - log_ratio)


def tweedie_deviance(prediction: ArrayLike, target: ArrayLike, power: ArrayLike) -> Array:
    """Unit deviance for the variance `mean**power`, with `mean = exp(prediction)` and `power >= 1`.

    It is continuous in `power`: 1 is Poisson, 2 gamma and 3 inverse Gaussian. Targets are positive, or zero
    when `power < 2`.
    """
    log_mean, y = _pair(prediction, target)
    power = _parameter("power", power, log_mean, -math.inf)
    zero = (y == 0) & (power < 2)
    # Each branch sees harmless numbers where the other is chosen, so that neither leaks NaN into a gradient.
    log_y = log(jnp.where(zero, 1, y))
    log_ratio = jnp.where(zero, 0, log_mean) - log_y
    positive = jnp.exp((2 - power) * log_y) * (_box_cox(log_ratio, 2 - power) - _box_cox(log_ratio, 1 - power))
    exponent = jnp.where(zero, 2 - power, 1)
    return 2 * jnp.where(zero, jnp.exp(exponent * jnp.where(zero, log_mean, 0)) / exponent, positive)


def pinball(prediction: ArrayLike, target: ArrayLike, tau: ArrayLike = 0.5) -> Array:
    """The loss that the `tau` quantile minimises: `tau * r` if `r = target - prediction > 0`, else `(tau - 1) * r`.

    Its slope at the kink is 0, the least of the subgradients there.
    """
    prediction, target = _pair(prediction, target)
    tau, residual = _parameter("tau", tau, prediction, 0, 1), target - prediction
    return jnp.where(residual > 0, tau, 1 - tau) * l1(residual)


def huber(prediction: ArrayLike, target: ArrayLike, delta: ArrayLike = 1.0) -> Array:
    """`r**2 / 2` for residuals up to `delta`, and `delta * (|r| - delta / 2)` beyond."""
    prediction, target = _pair(prediction, target)
    return _optax().huber_loss(prediction, target, delta=_parameter("delta", delta, prediction, 0))


def l1(coef: ArrayLike) -> Array:
    """`|coef|`, with slope 0 at 0 (where `jnp.abs` has slope 1)."""
    coef = _floating(coef)
    return jnp.sign(coef) * coef


def l2(coef: ArrayLike) -> Array:
    """`coef**2 / 2`."""
    return _optax().l2_loss(_floating(coef))


@jax.custom_jvp
def _cross_entropy(logit: Array, y: Array) -> Array:
    # optax's form loses its curvature beyond a logit of 36 (20 in float32), and is NaN at infinity.
    return _times(jnp.where(logit > 0, 1 - y, -y), logit) + softplus_tail(logit)


_cross_entropy.defjvps(
    lambda tangent, _, logit, y: logistic_slope(logit, y) * tangent,
    lambda tangent, _, logit, y: -logit * tangent,
)


def _times(factor: Array, value: Array) -> Array:
    """`factor * value`, with 0 times infinity equal to 0."""
    return factor * jnp.where((factor == 0) & jnp.isinf(value), 0, value)


def _box_cox(log_x: Array, power: Array) -> Array:
    """`(x**power - 1) / power`, smooth through `power = 0`."""
    z = power * log_x
    small = jnp.abs(z) < 1e-2
    series = log_x * (1 + z / 2 * (1 + z / 3 * (1 + z / 4 * (1 + z / 5 * (1 + z / 6 * (1 + z / 7))))))
    # The slope of expm1 rounds to 0 in the left tail, and that of exp does not.
    rise = jnp.where(jnp.abs(z) < 1, jnp.expm1(jnp.clip(z, -2, 2)), jnp.exp(z) - 1)
    return jnp.where(small, series, rise / jnp.where(small, 1, power))


def _floating(values: ArrayLike) -> Array:
    values = jnp.asarray(values)
    return values if jnp.issubdtype(values.dtype, jnp.floating) else values.astype(float)


def _pair(prediction: ArrayLike, target: ArrayLike) -> tuple[Array, Array]:
    """Both as arrays of the prediction's dtype. Broadcasting (n,) against (n, 1) would be a silent mistake."""
    prediction, target = _floating(prediction), jnp.asarray(target)
    if prediction.shape != target.shape:
        raise ValueError(f"prediction has shape {prediction.shape} but target has shape {target.shape}")
    return prediction, target.astype(prediction.dtype)


def _parameter(name: str, value: ArrayLike, prediction: Array, low: float, high: float = math.inf) -> Array:
    if not isinstance(value, Array) and not np.all((np.asarray(value) >= low) & (np.asarray(value) <= high)):
        raise ValueError(f"{name} must be between {low} and {high}, got {value}")
    value = jnp.asarray(value, prediction.dtype)
    if jnp.broadcast_shapes(value.shape, prediction.shape) != prediction.shape:
        raise ValueError(f"{name} has shape {value.shape}, which does not broadcast to {prediction.shape}")
    return jnp.broadcast_to(value, prediction.shape)


def _optax() -> Any:
    """Its losses, which are slow to import."""
    return importlib.import_module("optax.losses")
