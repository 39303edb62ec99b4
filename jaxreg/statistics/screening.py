"""The second stage of a scan: the candidates whose normal tail is in doubt get a better one, as in SAIGE.

Counts have a known distribution, so their score gets a saddlepoint approximation. For any other response, the
residuals of the fit without a candidate stand in for the distribution.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array, Float, is_traced, masked, namespace
from jaxreg.fitting.layouts import Stack
from jaxreg.inputs.candidates import Candidates
from jaxreg.inputs.mode import Mode
from jaxreg.models.families.base import GLM
from jaxreg.solvers.problem import Status
from jaxreg.statistics.effects import Effects
from jaxreg.statistics.linearised import Linearised
from jaxreg.statistics.saddlepoint import Residuals, are_normal, resampled_deviate
from jaxreg.statistics.scores import NOTABLE, CountScore, Rows, is_count, where_needed
from jaxreg.statistics.terms import Terms
from jaxreg.statistics.uncertainty import Method

MAX_ERROR = 0.02  # in z, relative to z. That is a tenth of a p-value of 0.05, and a factor of 2 at 5e-8.
MAX_OVERSTATEMENT = 0.05  # the same for a likelihood ratio, which is kept unless it claims too much
MIN_CARRIERS = 25  # effective rows of a candidate, below which a sandwich error is too noisy to trust


class _Tile(NamedTuple):
    column: Float[Array, "B n"]  # the candidates, with NaN for their gaps
    statistic: Float[Array, " B"]  # from the first stage
    rows: Rows
    counts: Array
    eta: Array
    terms: Terms
    residuals: Residuals


def corrected(effects: Effects, near: Linearised, candidates: Candidates, method: Method, mode: Mode) -> Array:
    """Return a normal deviate for each candidate whose own test is doubtful or missing, and NaN for the others."""
    xp, sample, family = mode.xp, near.sample, near.family
    counted = is_count(family) and not (method.estimated or method.quasi)
    rows = Rows(family, sample.columns, sample.y, sample.weights, sample.offset)
    residuals = Residuals.of(_exchangeable(rows, near.terms, sample.counts)[0], sample.counts)
    trusted = are_normal(sample.size, *residuals.cumulants()) & (isinstance(family, GLM) and not counted)

    statistics = effects.statistics
    explained = (effects.ok & xp.isnan(effects.coef)) | (effects.status == Status.INVALID_INPUT.value)
    untested = xp.isnan(statistics) & ~explained & (effects.n_rows > near.rank + 1)
    notable = untested | ((xp.abs(statistics) > NOTABLE) & ~trusted)
    if not counted:  # an exact fit leaves no residuals to doubt
        notable &= ~xp.isinf(statistics)
    shared = jax.tree.map(lambda leaf: xp.asarray(leaf)[None], (rows, sample.counts, near.eta, near.terms, residuals))

    def retest(tile: _Tile) -> Array:
        tile = _on_its_own_rows(tile, intercept=sample.scaling.intercept)
        found = _by_counts(tile) if counted else _by_residuals(tile)
        if effects.signed_root is None:
            return found
        overstated = ~(namespace(found).abs(tile.statistic) <= (1 + MAX_OVERSTATEMENT) * namespace(found).abs(found))
        return masked(overstated, found)

    members = xp.arange(len(effects), dtype=np.int32) if mode.traced else np.flatnonzero(np.asarray(notable))
    if not len(members):
        return xp.full(len(effects), np.nan, mode.dtype)

    whole = not mode.traced and len(sample.places) == candidates.source.shape[0]

    def work(places: Array) -> Array:
        chosen = members[places]
        own = candidates.take(chosen)
        column = mode.cast((own if whole else own[sample.places]).T.copy())
        return where_needed(notable[chosen], retest, _Tile(column, statistics[chosen], *shared))

    found = Stack(len(members), mode).walk(work, 2 * max(len(sample.y), 4096))
    if mode.traced:
        return found
    deviates = np.full(len(effects), np.nan, mode.dtype)
    deviates[members] = found
    return xp.asarray(deviates)


def _on_its_own_rows(tile: _Tile, *, intercept: bool) -> _Tile:
    """Leave out each candidate's gaps, and refit without them."""
    xp, rows, column = namespace(tile.column), tile.rows, tile.column
    seen = xp.isfinite(column) & (rows.weights > 0)
    if is_traced(seen) or not seen.all():
        column, rows = xp.where(seen, column, 0), rows._replace(weights=rows.weights * seen)
        tile = tile._replace(rows=rows, counts=tile.counts * seen)
        if isinstance(rows.family, GLM):  # any other loss makes do with the adjustment of its column
            eta = rows.refit(xp.broadcast_to(tile.eta, column.shape))
            tile = tile._replace(terms=rows.terms(xp.where(xp.isnan(eta), tile.eta, eta)))
    if intercept:  # so that a constant is all zeros, and a large mean cancels exactly
        column = xp.where(seen, column - xp.take_along_axis(column, seen.argmax(1)[:, None], 1), 0)
    return tile._replace(column=column)


def _by_counts(tile: _Tile) -> Array:
    test = CountScore.of(tile.rows, tile.terms, tile.column)
    doubtful = _in_doubt(test.score, tile.statistic, *test.cumulants())
    return _settled(test.deviate(doubtful), test.score, tile.statistic)


def _by_residuals(tile: _Tile) -> Array:
    xp, rows, counts = namespace(tile.column), tile.rows, tile.counts
    is_glm = isinstance(rows.family, GLM)
    residuals, factors = _exchangeable(rows, tile.terms, counts)
    multipliers = rows.adjusted(tile.column, rows.weights * (tile.terms.information if is_glm else 1)) * factors
    multipliers = multipliers / xp.sqrt((counts * multipliers * multipliers).sum(1, keepdims=True))
    df = xp.maximum(counts.sum(1) - rows.columns.any(1).sum(1), 1)
    score = (counts * multipliers * residuals).sum(1) / xp.sqrt((counts * residuals * residuals).sum(1) / df)
    cubes = counts * multipliers * multipliers * multipliers
    third, fourth = cubes.sum(1), (cubes * multipliers).sum(1)
    pool = Residuals(*(part[0] for part in tile.residuals))
    if is_glm:  # for least squares, t differs from the score only in being exact for normal residuals
        skewness, kurtosis = pool.cumulants()
        rival = xp.where(xp.isnan(tile.statistic), np.nan, score) if rows.family.quadratic else tile.statistic
        doubtful = _in_doubt(score, rival, skewness * third, kurtosis * fourth)
    else:  # a sandwich allows for any distribution, given rows enough
        doubtful = (fourth > 1 / MIN_CARRIERS) | (xp.isnan(tile.statistic) & (xp.abs(score) > NOTABLE))
    found = where_needed(doubtful, functools.partial(resampled_deviate, residuals=pool), score, multipliers, counts)
    return _settled(found, score, tile.statistic)


def _exchangeable(rows: Rows, terms: Terms, counts: Array) -> tuple[Array, Array]:
    """Split each observation's score into a residual that is alike for all the rows, and the factor on it."""
    xp = namespace(counts)
    weights = rows.weights / xp.where(counts > 0, counts, 1)
    if not isinstance(rows.family, GLM):
        return -terms.slope, weights
    working = weights * terms.information
    factors = xp.where(working > 0, xp.sqrt(xp.where(working > 0, working, 1)), 0)
    return terms.residuals * factors, factors


def _in_doubt(score: Array, statistic: Array, skewness: Array, kurtosis: Array) -> Array:
    """Tell whether `statistic` may be too far from the true deviate, by Cornish and Fisher's expansion of the score."""
    xp = namespace(score)
    z = xp.fmax(xp.abs(score), xp.abs(statistic))
    error = xp.abs(statistic - score) + xp.abs(skewness) * z**2 / 6 + xp.abs(kurtosis) * z**3 / 24
    return ~(error <= MAX_ERROR * z) & (z > NOTABLE) & xp.isfinite(score)


def _settled(found: Array, score: Array, statistic: Array) -> Array:
    """Keep a statistic that proved accurate, and give the plain score to a candidate that has nothing else."""
    xp = namespace(found)
    found = masked(~(xp.abs(found - statistic) <= MAX_ERROR * xp.abs(found)), found)
    return xp.where(xp.isnan(found), masked(xp.isnan(statistic), score), found)
