"""Confidence intervals from a statistic's values on the refits. None of them just drops a failed refit."""

from collections.abc import Callable
from typing import Literal, get_args

import numpy as np

from jaxreg.arrays import Array, namespace, special
from jaxreg.distributions import check_level
from jaxreg.resampling.boot.statistics import Values
from jaxreg.resampling.boot.summaries import mean_and_spread, quantile

Method = Literal["percentile", "basic", "normal", "bca", "studentized"]

TIE = 1e-4  # of the spread: a refit this near the estimate may differ from it only by the solver's tolerance


def check_interval(level: float, method: Method | None) -> None:
    if method is not None and method not in get_args(Method):
        raise ValueError(f"method must be one of {list(get_args(Method))}, got {method!r}")
    check_level(level)


def interval(whole: Values, refits: Values, level: float, method: Method, left_out: Callable[[], Values]) -> Array:
    """Return the ends on a last axis. `whole` is the fit as a batch of one, and `left_out` gives the jackknife."""
    xp = namespace(refits.limits)
    estimate = whole.limits[0]
    tail = (1 - level) / 2
    limits, used = refits.limits, refits.determined
    if method == "normal":
        ends = _normal(estimate, refits, tail)
    else:
        levels = _corrected(estimate, refits, left_out(), tail) if method == "bca" else (tail, 1 - tail)
        if method == "basic":  # which side an infinite refit belongs on is then in doubt, so it counts against both
            limits = xp.where(xp.isinf(limits), np.nan, 2 * estimate[None] - limits)
        ends = [quantile(limits, used, levels[upper], upper=upper) for upper in (False, True)]
    return xp.stack(ends, axis=-1)


def percentile(refits: Values, level: float) -> Array:
    """Return the percentile interval, with the two ends on a last axis."""
    ends = [quantile(refits.limits, refits.determined, (1 + way * level) / 2, upper=way > 0) for way in (-1, 1)]
    return namespace(refits.limits).stack(ends, axis=-1)


def moments(refits: Values) -> tuple[Array, Array]:
    """Return the mean and the standard deviation of the refits that succeeded and determine the statistic."""
    return mean_and_spread(refits.limits, refits.determined & refits.ok)[:2]


def _share(mask: Array, among: Array, like: Array) -> Array:
    return (mask & among).sum(0).astype(like.dtype) / namespace(like).maximum(among.sum(0), 1).astype(like.dtype)


def _normal(estimate: Array, refits: Values, tail: float) -> list[Array]:
    """The infinite and the failed refits use up their share of a tail, and the normal curve gets what is left."""
    xp = namespace(estimate)
    limits, used, _ = refits
    finite = xp.isfinite(limits)
    se = mean_and_spread(limits, used & finite)[1]
    body = _share(finite, used, estimate)
    ends = []
    for way in (-1, 1):
        left = tail - _share(~finite & ~(way * limits < 0), used, estimate)
        z = -special(xp).ndtri(xp.where(left > 0, xp.minimum(left / xp.maximum(body, tail), 0.5), 0.5))
        ends.append(xp.where(left > 0, estimate + way * z * se, way * np.inf))
    return ends


def _corrected(estimate: Array, refits: Values, left_out: Values, tail: float) -> list[Array]:
    """Return the levels of Efron's bias-corrected and accelerated interval (1987)."""
    xp = namespace(estimate)
    limits, used, _ = refits
    functions, known = special(xp), used & ~xp.isnan(limits)
    # Refits that pile up on the estimate, as a lasso's do on 0, count half on each side.
    tie = TIE * xp.nan_to_num(moments(refits)[1])[None]
    below = sum(
        _share(side, known, estimate) for side in (limits < estimate[None] - tie, limits <= estimate[None] + tie)
    )
    bias = functions.ndtri(xp.clip(below / 2, 0.5 / (len(limits) + 1), 1 - 0.5 / (len(limits) + 1)))

    sound = left_out.determined & left_out.ok
    mean, spread, count = mean_and_spread(left_out.limits, sound)
    usable = sound & (spread > 0)[None]
    influence = xp.where(usable, mean[None] - left_out.limits, 0) / xp.where(spread > 0, spread, 1)[None]
    acceleration = (influence**3).sum(0) / (6 * xp.maximum(count - 1, 1) ** 1.5)

    z = float(special(np).ndtri(tail))
    return [functions.ndtr(bias + each / xp.maximum(1 - acceleration * each, 1e-3)) for each in (bias + z, bias - z)]
