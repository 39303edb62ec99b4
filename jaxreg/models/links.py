"""Links between a mean and its linear predictor, `eta`."""

import math
from collections.abc import Callable
from typing import NamedTuple

from jaxreg.array_api import custom_derivative, following, xp
from jaxreg.arrays import Array, namespace
from jaxreg.linalg.elementary import polynomial

Function = Callable[[Array], Array]


class Link(NamedTuple):
    eta: Function
    mean: Function
    """This takes NumPy arrays too, so that predicting compiles nothing."""
    log_mean: Function
    log_complement: Function  # log(1 - mean)
    asymptotes: tuple[float, float] = (-math.inf, math.inf)
    """The means that `eta` nears as it runs down and up without end. Responses out there can separate."""

    def eta_of(self, mean: Array) -> Array:
        """Apply `eta` in the namespace of the `mean`."""
        with following(mean):
            return self.eta(mean)


def _sigmoid(eta: Array) -> Array:
    with following(eta):
        return xp.sigmoid(eta)


def _normal_cdf(eta: Array) -> Array:
    with following(eta):
        return xp.ndtr(eta)


def _mills_ratio(eta: Array, log_cdf: Array) -> Array:
    """Far down the tail the density and the distribution cancel, so their ratio comes from its asymptotic series."""
    edge = -20.0 if eta.dtype == xp.float64 else -7.0
    beyond = eta < edge
    near, far = xp.where(beyond, edge, eta), xp.where(beyond, eta, edge)
    quotient = xp.exp(-near * near / 2 - xp.where(beyond, 0, log_cdf)) / math.sqrt(2 * math.pi)
    if xp.surely(~beyond):
        return quotient
    series = -far / polynomial([1, -1, 3, -15, 105, -945, 10395, -135135, 2027025], xp.square(1 / far))
    return xp.where(beyond, series, quotient)


@custom_derivative(lambda tangent, value, eta: _mills_ratio(eta, value) * tangent)
def _log_normal_cdf(eta: Array) -> Array:
    return xp.log_ndtr(eta)


def _cloglog_mean(eta: Array) -> Array:
    xp = namespace(eta)
    return -xp.expm1(-xp.exp(xp.minimum(eta, 5)))


def _cloglog_log_mean(eta: Array) -> Array:
    # Outside these limits the result is eta or 0 to within rounding, and the derivatives would overflow.
    low = math.log(xp.finfo(eta.dtype).eps)
    high = math.log(math.log(xp.finfo(eta.dtype).max) / 3)
    return xp.where(eta < low, eta, xp.log1mexp(xp.exp(xp.clip(eta, low - 1, high))))


def _plain(eta: Function, mean: Function) -> Link:
    return Link(eta, mean, lambda eta: xp.log(mean(eta)), lambda eta: xp.log1p(-mean(eta)))


# Each function looks `xp` up when it is called.
LINKS = {
    "identity": _plain(lambda mean: mean, lambda eta: eta),
    "inverse": _plain(lambda mean: 1 / mean, lambda eta: 1 / eta)._replace(log_mean=lambda eta: -xp.log(eta)),
    # The logarithm is undefined for a negative eta, which keeps a fit off the mirror image.
    "sqrt": _plain(lambda mean: xp.sqrt(mean), lambda eta: eta * eta)._replace(log_mean=lambda eta: 2 * xp.log(eta)),
    "log": Link(
        lambda mean: xp.log(mean),
        lambda eta: namespace(eta).exp(eta),
        lambda eta: eta,
        lambda eta: xp.log1mexp(-eta),
        (0, math.inf),
    ),
    "logit": Link(
        lambda mean: xp.logit(mean), _sigmoid, lambda eta: xp.log_sigmoid(eta), lambda eta: xp.log_sigmoid(-eta), (0, 1)
    ),
    "probit": Link(
        lambda mean: xp.ndtri(mean), _normal_cdf, _log_normal_cdf, lambda eta: _log_normal_cdf(-eta), (0, 1)
    ),
    "cloglog": Link(
        lambda mean: xp.log(-xp.log1p(-mean)), _cloglog_mean, _cloglog_log_mean, lambda eta: -xp.exp(eta), (0, 1)
    ),
}
