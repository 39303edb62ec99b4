"""What every table of models does about tests that were redone, and about members that have none.

Whether a fit fails depends on its response. To count only the fits that succeed would select the tests, and make the
false discovery rates too small.
"""

from collections.abc import Callable

import numpy as np

from jaxreg.arrays import Array, namespace
from jaxreg.distributions import critical, false_discovery_rates
from jaxreg.solvers.problem import Status


def overruled(plain: Array, corrected: Array | None, function: Callable[[Array], Array]) -> Array:
    """Put a function of the `corrected` deviates, where they are not NaN, in place of the `plain` figures."""
    if corrected is None:
        return plain
    xp = namespace(plain, corrected)
    kept = xp.isnan(corrected)
    return xp.where(kept, plain, function(xp.where(kept, 1, corrected)))[()]


def widened(intervals: Array, corrected: Array | None, level: float) -> Array:
    """Widen intervals (..., 2) to the error that their `corrected` deviates imply, as Miettinen's are made."""
    if corrected is None:
        return intervals
    xp = namespace(intervals)
    low, high = intervals[..., 0], intervals[..., 1]
    with np.errstate(divide="ignore", invalid="ignore"):
        implied = overruled(0 * low, corrected, lambda z: critical(level, None) * abs((low + high) / (2 * z)))
    extra = xp.fmax(implied - (high - low) / 2, 0)
    return xp.stack([low - extra, high + extra], axis=-1)


def has_failed(status: Array) -> Array:
    """Tell which fits had valid data, but gave no estimate."""
    return (status != Status.OK.value) & (status != Status.INVALID_INPUT.value)


def counted_rates(pvalues: Array, counted: Array | None) -> Array:
    """Find the false discovery rates, for which a member that is `counted` and has no p-value has one of 1."""
    if counted is None:
        return false_discovery_rates(pvalues)
    xp = namespace(pvalues)
    lacking = xp.isnan(pvalues)
    counted = counted.reshape(counted.shape + (1,) * (pvalues.ndim - counted.ndim))
    return xp.where(lacking, np.nan, false_discovery_rates(xp.where(lacking & counted, 1, pvalues)))[()]


def counted_discoveries(pvalues: Array, counted: Array | None) -> str:
    found, untested = int((counted_rates(pvalues, counted) < 0.05).sum()), np.isnan(pvalues).sum()
    return f"{found:,} at a false discovery rate of 5%" + f", {untested:,} without a p-value" * bool(untested)
