"""Bootstrap-t intervals, and the Student's interval that they never fall short of when units are few."""

import numpy as np

from jaxreg.arrays import Array, Float, is_traced, namespace
from jaxreg.distributions import critical
from jaxreg.linalg.products import dot
from jaxreg.resampling.boot.delta_method import FEW, DeltaMethod, fetched
from jaxreg.resampling.boot.intervals import percentile
from jaxreg.resampling.boot.schemes import feels_skew, shrinks_twice
from jaxreg.resampling.boot.statistics import Values
from jaxreg.resampling.boot.summaries import mean_and_spread, quantile

MAX_CONTRARY = 0.05  # of the refits, in which a statistic may move against its linear part
# On `df` degrees of freedom, the errors' skewness is taken to be up to `(SKEW_FACTOR * skewness + SKEW_MARGIN) / df`
# beyond that of the residuals. Simulations chose these, for lognormal errors to keep 92% coverage from `MIN_DF` on.
SKEW_FACTOR, SKEW_MARGIN, MIN_DF = 20, 6, 6


@np.errstate(all="ignore")
def studentized(delta: DeltaMethod, refits: Values, level: float) -> Array:
    """Return the bootstrap-t interval, with its two ends on a last axis."""
    limits, used, ok = (part.reshape(len(part), -1) for part in fetched(refits))
    xp, resampler, tail = namespace(limits, delta.contrasts), delta.experiment.resampler, (1 - level) / 2
    estimate, changes = fetched(delta.estimate).reshape(1, -1), delta.changes(limits)
    actual = limits - estimate
    if shrinks_twice(resampler.scheme, delta.experiment.problem):
        changes, actual = (own - mean_and_spread(own, used & ok)[0][None] for own in (changes, actual))
    se, df = delta.se, delta.freedom[0]

    # A resample that keeps just one treated cluster sees none of its variance, and would have an enormous t. Hence the
    # bound on its error, which is far below any that arises with many units.
    errors = xp.maximum(delta.refit_se, (se / xp.sqrt(df + 1))[None])
    finite = xp.isfinite(changes) & xp.isfinite(errors)
    scaled = xp.where(finite, changes, 0) * (se[None] / xp.where(finite & (errors > 0), errors, 1))
    scaled = xp.where(finite, scaled, np.nan)  # as in the basic interval, an infinite refit counts against both tails
    reaches = xp.stack([quantile(way * scaled, used, 1 - tail, upper=True) for way in (1, -1)])
    least = _students(delta, level)[None]
    if feels_skew(resampler.scheme, delta.experiment.problem):
        least = least * _for_skew(delta, level)
    reaches = xp.where(_too_thin(delta)[None], xp.maximum(reaches, least), reaches)
    ends = delta.ends(reaches)

    # What a gradient does not explain, such as a scale or a coefficient that a lasso holds at 0, gets percentiles too.
    contrary = (used & ok & (xp.sign(actual) != xp.sign(changes))).sum(0) > MAX_CONTRARY * (used & ok).sum(0)
    if is_traced(ends) or (contrary | (se == 0)).any():
        factor = critical(level, df) / critical(level, None) * xp.sqrt(1 + 1 / df)
        spread = percentile(Values(actual, used, ok), level).T
        ends = xp.where((contrary | (se == 0))[None], _hull(ends, estimate + factor[None] * spread), ends)
    return namespace(refits.limits).asarray(ends.T).reshape(*delta.estimate.shape, 2)


@np.errstate(all="ignore")
def at_least_students(ends: Array, delta: DeltaMethod, level: float) -> Array:
    """Widen an interval to Student's, for each element whose resamples have tails that are too thin."""
    if not is_traced(few := _too_thin(delta)) and not few.any():
        return ends
    xp, reach = namespace(ends), _students(delta, level)
    own, students = ends.reshape(-1, 2).T, xp.asarray(delta.ends(namespace(reach).stack([reach, reach])))
    return xp.where(few[None], _hull(own, students), own).T.reshape(ends.shape)


def _too_thin(delta: DeltaMethod) -> Array:
    """Mark the elements whose intervals must reach as far as Student's.

    A few units have too few resamples to show the tails of a t statistic. Bayesian weights never leave a unit out,
    residuals understate the skew of the errors, and a second shrinkage piles refits up on 0.
    """
    resampler, problem = delta.experiment.resampler, delta.experiment.problem
    always = resampler.clusters is not None or resampler.scheme in ("block", "bayesian", "residual")
    return (delta.freedom[0] < FEW) | (always or shrinks_twice(resampler.scheme, problem))


def _students(delta: DeltaMethod, level: float) -> Array:
    df, factor = delta.freedom
    return critical(level, df) * factor * delta.se


def _for_skew(delta: DeltaMethod, level: float) -> Float[Array, "2 m"]:
    """Return Johnson's factors on Student's reaches, for an estimate that moves with its own error.

    That is so of an intercept or a mean, but not of a slope. A few residuals show little of the skew that causes it.
    """
    noise, columns = fetched(delta.experiment.noise), delta.influence.near.whitened[0]
    assert noise is not None
    xp, size, z = namespace(columns, delta.contrasts), noise.counts.sum(), critical(level, None)
    standard = noise.residuals / xp.maximum(xp.abs(noise.residuals * noise.counts).max(), np.finfo(size.dtype).tiny)
    second, third = ((noise.counts * standard**power).sum() / size for power in (2, 3))
    lengths = xp.sqrt(xp.maximum(xp.square(delta.contrasts).sum(0), np.finfo(size.dtype).tiny))
    coupling = dot(columns.sum(0), delta.contrasts) / (size * lengths) * ((2 * z * z + 1) / (6 * z))
    df, skewness = xp.maximum(delta.freedom[0], MIN_DF), third / xp.where(second > 0, second, 1) ** 1.5
    shift, margin = coupling * skewness * (1 + SKEW_FACTOR / df), xp.abs(coupling) * SKEW_MARGIN / df
    return xp.maximum(1 + xp.stack([margin - shift, margin + shift]), 1)


def _hull(first: Array, second: Array) -> Float[Array, "2 m"]:
    """Return the least intervals that hold both."""
    xp = namespace(first, second)
    return xp.stack([xp.minimum(first[0], second[0]), xp.maximum(first[1], second[1])])
