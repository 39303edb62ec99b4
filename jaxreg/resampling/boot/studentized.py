"""Bootstrap-t intervals, and the Student's interval that they never fall short of when units are few."""

import numpy as np

from jaxreg.arrays import Array, is_traced, namespace
from jaxreg.resampling.boot.intervals import percentile
from jaxreg.resampling.boot.linear import FEW, Linear, fetched
from jaxreg.resampling.boot.schemes import shrinks_twice
from jaxreg.resampling.boot.statistics import Values
from jaxreg.resampling.boot.summaries import mean_and_spread, quantile
from jaxreg.tails import critical

MAX_CONTRARY = 0.05  # of the refits, in which a statistic may move against its linear part


@np.errstate(all="ignore")
def studentized(linear: Linear, refits: Values, level: float) -> Array:
    """The bootstrap-t interval, with its two ends on a last axis."""
    limits, used, ok = (part.reshape(len(part), -1) for part in fetched(refits))
    xp, resampler, tail = namespace(limits, linear.contrasts), linear.experiment.resampler, (1 - level) / 2
    estimate, changes = fetched(linear.estimate).reshape(1, -1), linear.changes(limits)
    actual = limits - estimate
    if shrinks_twice(resampler.scheme, linear.experiment.problem):
        changes, actual = (own - mean_and_spread(own, used & ok)[0][None] for own in (changes, actual))
    se, df = linear.se, linear.freedom[0]

    # A resample that keeps just one treated cluster sees none of its variance, and would have an enormous t. Hence the
    # bound on its error, which is far below any that arises with many units.
    errors = xp.maximum(linear.refit_se, (se / xp.sqrt(df + 1))[None])
    finite = xp.isfinite(changes) & xp.isfinite(errors)
    scaled = xp.where(finite, changes, 0) * (se[None] / xp.where(finite & (errors > 0), errors, 1))
    scaled = xp.where(finite, scaled, np.nan)  # as in the basic interval, an infinite refit counts against both tails
    reaches = xp.stack([quantile(way * scaled, used, 1 - tail, upper=True) for way in (1, -1)])
    reaches = xp.where(_too_thin(linear)[None], xp.maximum(reaches, _students(linear, level)[None]), reaches)
    ends = linear.ends(reaches)

    # What a gradient does not explain, such as a scale or a coefficient that a lasso holds at 0, gets percentiles too.
    contrary = (used & ok & (xp.sign(actual) != xp.sign(changes))).sum(0) > MAX_CONTRARY * (used & ok).sum(0)
    if is_traced(ends) or (contrary | (se == 0)).any():
        factor = critical(level, df) / critical(level, None) * xp.sqrt(1 + 1 / df)
        spread = percentile(Values(actual, used, ok), level).T
        ends = xp.where((contrary | (se == 0))[None], _hull(ends, estimate + factor[None] * spread), ends)
    return namespace(refits.limits).asarray(ends.T).reshape(*linear.estimate.shape, 2)


@np.errstate(all="ignore")
def at_least_students(ends: Array, linear: Linear, level: float) -> Array:
    """Widen an interval to Student's, for each element whose resamples have tails that are too thin."""
    if not is_traced(few := _too_thin(linear)) and not few.any():
        return ends
    xp, reach = namespace(ends), _students(linear, level)
    own, students = ends.reshape(-1, 2).T, xp.asarray(linear.ends(namespace(reach).stack([reach, reach])))
    return xp.where(few[None], _hull(own, students), own).T.reshape(ends.shape)


def _too_thin(linear: Linear) -> Array:
    """For each element, whether its interval must reach as far as Student's.

    A few units have too few resamples to show the tails of a t statistic. Bayesian weights never leave a unit out, and
    a second shrinkage piles refits up on 0.
    """
    resampler, problem = linear.experiment.resampler, linear.experiment.problem
    always = resampler.clusters is not None or resampler.scheme in ("block", "bayesian")
    return (linear.freedom[0] < FEW) | (always or shrinks_twice(resampler.scheme, problem))


def _students(linear: Linear, level: float) -> Array:
    df, factor = linear.freedom
    return critical(level, df) * factor * linear.se


def _hull(first: Array, second: Array) -> Array:
    """The least intervals (2, m) that hold both."""
    xp = namespace(first, second)
    return xp.stack([xp.minimum(first[0], second[0]), xp.maximum(first[1], second[1])])
