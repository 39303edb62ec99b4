"""A line search that ends near the minimum along a step, for one problem.

Backtracking is not enough on hostile data. A far-out row is a wall, whose curvature shows only very close to it, so
shortened steps jam in front of it; and down the tail of a loss, whole steps creep.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float, Int

FLAT = 0.05  # The search ends where the slope is this fraction of the first: Wolfe's strong condition.
TO_EDGE = 0.99  # It goes this far towards an edge of the domain, since right beside one rounding could cross it.
MAX_TRIALS = 80


class _Bracket(NamedTuple):
    length: Float[Array, ""]  # to be tried next
    low: Float[Array, ""]  # the longest known to lead downhill all the way
    high: Float[Array, ""]  # the shortest known to overshoot
    undefined: Bool[Array, ""]  # whether the objective is so there
    done: Bool[Array, ""]
    n_trials: Int[Array, ""]


def search(slope: Callable[[Array], Array], first_slope: Array, longest: Array) -> Array:
    """Find the multiple of a step, up to `longest`, at which the objective's `slope` along it has nearly vanished.

    The slope is NaN where the objective is undefined. Only slopes are compared, since values differ by less than
    their rounding when light rows are all that is left to fit.
    """

    def advance(last: _Bracket) -> _Bracket:
        found = slope(last.length)
        low, high = xp.where(found < 0, last.length, last.low), xp.where(found < 0, last.high, last.length)
        flat = (xp.abs(found) <= -FLAT * first_slope) | (low >= longest)
        # A step may be too long by any number of orders of magnitude, so those are found first.
        between = xp.where(high > 4 * low, xp.sqrt(low) * xp.sqrt(high), (low + high) / 2)
        length = xp.where(low == 0, high * xp.minimum(high, 0.5), between)
        length = xp.where(high == xp.inf, xp.minimum(2 * low, longest), length)
        undefined = xp.where(found < 0, last.undefined, xp.isnan(found))
        at_edge = undefined & (low > TO_EDGE * high)
        spent = (last.n_trials >= MAX_TRIALS) | (length <= low) | (length >= high) | at_edge
        length = xp.where(flat, last.length, xp.where(spent, low, length))
        return _Bracket(length, low, high, undefined, flat | spent, last.n_trials + 1)

    one, no = xp.ones_like(first_slope), xp.asarray(False)
    start = _Bracket(xp.minimum(one, longest), 0 * one, xp.inf * one, no, ~(first_slope < 0), xp.int32(0))
    return xp.while_loop(lambda last: ~last.done, advance, start).length
