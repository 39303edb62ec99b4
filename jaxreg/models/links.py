"""Links between a mean and its linear predictor, `eta`."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from jaxreg import arrays
from jaxreg.arrays import Array, namespace
from jaxreg.linalg.chunks import in_chunks
from jaxreg.linalg.elementary import polynomial

Function = Callable[[Array], Array]


class Link(NamedTuple):
    eta: Function
    mean: Function
    """Takes NumPy arrays too, so that predicting compiles nothing."""
    log_mean: Function
    log_complement: Function
    """`log(1 - mean)`."""
    asymptotes: tuple[float, float] = (-math.inf, math.inf)
    """The means that `eta` nears as it runs down and up without end. Responses out there can separate."""

    def eta_of(self, mean: Array) -> Array:
        """`eta`, in the namespace of the `mean`."""
        flat = namespace(mean).ravel(mean)
        return in_chunks(lambda own: [_compiled(self.eta, own)], flat)[0].reshape(np.shape(mean))


@functools.partial(jax.jit, static_argnums=0)
def _compiled(function: Function, values: Array) -> Array:
    return function(values)


def _sigmoid(eta: Array) -> Array:
    if namespace(eta) is jnp:
        return jax.nn.sigmoid(eta)
    small = np.exp(-np.abs(eta))
    return np.where(eta > 0, 1, small) / (1 + small)


def _normal_cdf(eta: Array) -> Array:
    return arrays.special(namespace(eta)).ndtr(eta)


@jax.custom_jvp
def _log_normal_cdf(eta: Array) -> Array:
    return special.log_ndtr(eta)


@_log_normal_cdf.defjvp
def _log_normal_cdf_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Far down the tail the density and the distribution cancel, so Mills's ratio comes from its asymptotic series.
    (eta,), edge = primals, -20.0 if primals[0].dtype == jnp.float64 else -7.0
    near, far = jnp.where(eta < edge, edge, eta), jnp.where(eta < edge, eta, edge)
    quotient = jnp.exp(-near * near / 2 - _log_normal_cdf(near)) / math.sqrt(2 * math.pi)
    series = -far / polynomial([1, -1, 3, -15, 105, -945, 10395, -135135, 2027025], jnp.square(1 / far))
    return _log_normal_cdf(eta), jnp.where(eta < edge, series, quotient) * tangents[0]


def _cloglog_mean(eta: Array) -> Array:
    xp = namespace(eta)
    return -xp.expm1(-xp.exp(xp.minimum(eta, 5)))


def _cloglog_log_mean(eta: Array) -> Array:
    # Outside these limits the result is eta or 0 to within rounding, and the derivatives would overflow.
    low = math.log(jnp.finfo(eta.dtype).eps)
    high = math.log(math.log(jnp.finfo(eta.dtype).max) / 3)
    return jnp.where(eta < low, eta, jax.nn.log1mexp(jnp.exp(jnp.clip(eta, low - 1, high))))


def _plain(eta: Function, mean: Function) -> Link:
    return Link(eta, mean, lambda eta: jnp.log(mean(eta)), lambda eta: jnp.log1p(-mean(eta)))


LINKS = {
    "identity": _plain(lambda mean: mean, lambda eta: eta),
    "inverse": _plain(lambda mean: 1 / mean, lambda eta: 1 / eta)._replace(log_mean=lambda eta: -jnp.log(eta)),
    # The logarithm is undefined for a negative eta, which keeps a fit off the mirror image.
    "sqrt": _plain(jnp.sqrt, lambda eta: eta * eta)._replace(log_mean=lambda eta: 2 * jnp.log(eta)),
    "log": Link(
        jnp.log,
        lambda eta: namespace(eta).exp(eta),
        lambda eta: eta,
        lambda eta: jax.nn.log1mexp(-eta),
        (0, math.inf),
    ),
    "logit": Link(special.logit, _sigmoid, jax.nn.log_sigmoid, lambda eta: jax.nn.log_sigmoid(-eta), (0, 1)),
    "probit": Link(special.ndtri, _normal_cdf, _log_normal_cdf, lambda eta: _log_normal_cdf(-eta), (0, 1)),
    "cloglog": Link(
        lambda mean: jnp.log(-jnp.log1p(-mean)),
        _cloglog_mean,
        _cloglog_log_mean,
        lambda eta: -jnp.exp(eta),
        (0, 1),
    ),
}
