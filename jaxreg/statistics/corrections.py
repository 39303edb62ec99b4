"""What every table does about tests that were redone, and about members that have none.

Whether a fit fails depends on its response. To count only the fits that succeed would select the tests, and make the
false discovery rates too small.
"""

from collections.abc import Callable

import numpy as np

from jaxreg.arrays import Array, masked, namespace
from jaxreg.distributions import critical, false_discovery_rates, log_tail
from jaxreg.linalg.roots import held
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
    """Return intervals (..., 2). One whose `corrected` test accepts 0 is widened to the error that this implies.

    That is Miettinen's interval. It grows with the estimate, so it would be absurd for a clear effect.
    """
    xp = namespace(se, df)
    reach = critical(level, df) * se
    if corrected is not None:
        bar = critical(level, None)
        accepting = masked(xp.abs(corrected) <= bar, corrected)
        with np.errstate(divide="ignore", invalid="ignore"):
            reach = xp.maximum(reach, overruled(0 * reach, accepting, lambda z: bar * xp.abs(coef / z)))
    return xp.stack([coef - reach, coef + reach], axis=-1)


def against(value: Array, coef: Array, corrected: Array, chi2: Array, df: Array | None) -> Array:
    """Return the deviates that overrule Wald's `chi2` against a `value`, so that it agrees with `wald_intervals`."""
    xp = namespace(coef, corrected)
    stretch = xp.maximum(xp.abs(1 - value / xp.where(coef == 0, 1, coef)), 1)
    deviates = overruled(corrected, corrected, lambda z: z * stretch)
    milder = log_tail(held(deviates) ** 2, 1, None) > log_tail(held(chi2), 1, df)
    return masked((value == 0) | milder, deviates)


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
