"""What every table does about tests that were redone, and about members that have none.

Whether a fit fails depends on its response. To count only the fits that succeed would select the tests, and make the
false discovery rates too small.
"""

from collections.abc import Callable

import numpy as np

from jaxreg.arrays import Array, namespace
from jaxreg.distributions import critical, false_discovery_rates
from jaxreg.solvers.problem import Status


def overruled(plain: Array, corrected: Array | None, function: Callable[[Array], Array | float]) -> Array:
    """Put a function of the `corrected` deviates, where they are not NaN, in place of the `plain` figures."""
    if corrected is None:
        return plain
    xp = namespace(plain, corrected)
    kept = xp.isnan(corrected)
    return xp.where(kept, plain, function(xp.where(kept, 1, corrected)))[()]


def two_sided(tail: Callable[..., Array], statistics: Array, df: Array | None, corrected: Array | None) -> Array:
    """Take the `tail` of t or z statistics, of which the `corrected` ones are always z."""
    return overruled(tail(statistics**2, 1, df), corrected, lambda z: tail(z * z, 1, None))


def statistic_name(df: Array | None, corrected: Array | None) -> str:
    kept = np.isnan(np.nan if corrected is None else corrected)
    return "z" if df is None or not kept.any() else "t" if kept.all() else "t or z"


def wald_intervals(coef: Array, se: Array, df: Array | None, corrected: Array | None, level: float) -> Array:
    """Return intervals (..., 2), widened to the error that their `corrected` deviates imply, as Miettinen's are."""
    xp = namespace(se, df)
    reach = critical(level, df) * se
    if corrected is not None:
        with np.errstate(divide="ignore", invalid="ignore"):
            reach = xp.maximum(
                reach, overruled(0 * reach, corrected, lambda z: critical(level, None) * xp.abs(coef / z))
            )
    return xp.stack([coef - reach, coef + reach], axis=-1)


def has_failed(status: Array) -> Array:
    """Tell which fits had valid data, but gave no estimate."""
    return (status != Status.OK.value) & (status != Status.INVALID_INPUT.value)


def counted_rates(pvalues: Array, counted: Array | None, weights: Array | None) -> Array:
    """Find the false discovery rates, for which a member that is `counted` and has no p-value has one of 1.

    The members share the rate in proportion to their `weights`, as in Genovese, Roeder and Wasserman's method (2006).
    """
    if counted is None:
        return false_discovery_rates(pvalues)
    xp, shape = namespace(pvalues), counted.shape + (1,) * (pvalues.ndim - counted.ndim)
    lacking = xp.isnan(pvalues)
    pvalues = xp.where(lacking & counted.reshape(shape), 1, pvalues)
    if weights is not None and counted.ndim:
        weights, tested = weights.reshape(shape), pvalues == pvalues
        usual = (weights * tested).sum(0) / xp.maximum(tested.sum(0, dtype=weights.dtype), 1)
        pvalues = pvalues * usual[None] / weights
    return xp.where(lacking, np.nan, false_discovery_rates(pvalues))[()]
