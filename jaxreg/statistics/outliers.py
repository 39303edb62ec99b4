"""Wild counts among many negative binomial responses.

A count is a suspect if it lies far from a log-linear fit to the others of its response. It is an outlier if a wild
count explains it better than that response's distribution does, at any dispersion that the others leave plausible.
How common wild counts are is learned from all the responses, so that clean data lose next to none.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.array_api import following, iterate
from jaxreg.arrays import Array, Bool, Float, namespace
from jaxreg.fitting.layouts import Layout
from jaxreg.models.families.negative_binomial import NegativeBinomial
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.solvers.weighted_design import WeightedDesign
from jaxreg.statistics.scores import Rows, picked
from jaxreg.statistics.terms import losses_at

MIN_DEVIANCE = 4.0  # of a suspect, beyond the `2 * log(n)` that the worst of n ordinary counts reaches
MIN_FURTHER_DEVIANCE = 16.0  # of a further suspect, which shares the verdict on the worst
TREND_DF = 8  # the weight of the trend against a response's own robust spread
MAX_LEVERAGE = 0.95  # Beyond it, the other rows say too little of a count to judge it.
MEDIAN_SQUARE = 0.455  # of a normal variate
# A wild count is 0 with this chance, and otherwise has this density in its logarithm.
WILD_ZERO, WILD_DENSITY = 0.25, 0.06
USUAL_RATE, USUAL_COUNTS = 1e-3, 500  # what is assumed of wild counts before any response is seen
RATE_STEPS = 20
LEAST_MEAN = 1e-6  # A smaller one is on its way to 0, in a fit that is separated.


class Suspect(NamedTuple):
    """The most extreme of each response's suspects, beside the fit without them."""

    y: Float[Array, " B"]
    mean: Float[Array, " B"]
    support: Float[Array, " B"]  # how many such counts the mean is as good as


def worst_count(rows: Rows, dispersion: Float[Array, " B"], least: Array | float = MIN_DEVIANCE) -> Bool[Array, "B n"]:
    """Mark each response's worst count, if it is a suspect.

    `dispersion` is what the trend expects. Logarithms keep a wild count from dragging its neighbours' fits far.
    """
    xp, seen = namespace(rows.y), rows.weights > 0
    logs = xp.log(rows.y + 0.5) - rows.offset
    fitted = rows.fitted(logs, rows.weights)
    leverage = rows.weights * rows.variances(rows.weights)
    residuals, spare = logs - fitted, xp.maximum(1 - leverage, 1 - MAX_LEVERAGE)
    squares, noise = residuals * residuals / spare, xp.exp(-fitted - rows.offset)

    # Where the design cannot tell which of two counts is wild, as in an arm of two, it is the one far from the rest.
    n = seen.sum(1).astype(logs.dtype)
    apart = xp.square(logs - ((logs * seen).sum(1) / n)[:, None])
    badness = xp.where(seen & (leverage < MAX_LEVERAGE), (squares + apart / 10) / (noise + dispersion[:, None]), -1)
    places = badness.argmax(1)[:, None]

    def worst(values: Array) -> Array:
        return xp.take_along_axis(xp.broadcast_to(values, badness.shape), places, 1)[:, 0]

    df = n - leverage.sum(1)
    own_df = xp.maximum(df - 4, 0) / 2  # In a smaller design, one count spoils half of the residuals.
    own = xp.maximum(_median(squares, seen) / MEDIAN_SQUARE - (noise * seen).sum(1) / n, 0)
    dispersion = (TREND_DF * dispersion + own_df * own) / (TREND_DF + own_df)
    count, spare = worst(rows.y), worst(spare)
    mean = xp.maximum((count + 0.5) * xp.exp(-worst(residuals) / spare) - 0.5, 0.25)
    deviance = 2 * _count_loss(dispersion, mean, count) * spare
    suspected = (deviance > 2 * xp.log(n) + least) & (worst(badness) > 0) & (df > 1.5)
    return suspected[:, None] & (xp.arange(logs.shape[1])[None] == places)


def set_aside(rows: Rows, dispersion: Array) -> tuple[Array, Rows, Array, Suspect]:
    """Take out suspects one by one, so that none hides another, and refit the rest.

    Returns the suspects (B, n), the rows without them, their linear predictor, and what `log_odds` needs.
    """
    xp = namespace(rows.y)
    most = xp.maximum(((rows.weights > 0).sum(1) - rows.columns.any(1).sum(1)) // 4, 1)

    def without(rows: Rows, suspects: Array) -> Rows:
        return rows._replace(weights=xp.where(suspects, 0, rows.weights))

    def next_suspect(rows: Rows, dispersion: Array, most: Array, suspects: Array) -> Array:
        least = xp.where(suspects.any(1), MIN_FURTHER_DEVIANCE, MIN_DEVIANCE)
        return worst_count(without(rows, suspects), dispersion, least) & (suspects.sum(1) < most)[:, None]

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        suspects, searching = state
        if xp is np:  # Few responses have a second suspect.
            new, members = np.zeros_like(suspects), np.flatnonzero(searching)
            new[members] = next_suspect(*picked((rows, dispersion, most, suspects), members))
            return suspects | new, xp.any(new, 1)
        found = next_suspect(rows, dispersion, most, suspects)
        return suspects | found, xp.any(found, 1)

    shape = (len(dispersion), rows.y.shape[1])
    suspects = iterate(lambda state: state[1].any(), advance, (xp.zeros(shape, bool), xp.ones(shape[0], bool)))[0]
    rest = without(rows, suspects)
    eta = rest.refit(rest.guess())
    terms = rest.terms(eta)
    places = xp.where(suspects, losses_at(rest.family, eta, rows.y), -1).argmax(1)[:, None]
    variances = terms.information * rest.variances(rest.weights * terms.information)
    count, mean, variance = (
        xp.take_along_axis(xp.broadcast_to(part, shape), places, 1)[:, 0] for part in (rows.y, terms.mean, variances)
    )
    return suspects, rest, eta, Suspect(count, mean, 1 / xp.clip(variance, 1e-6, 1e6))


def log_odds(suspect: Suspect, dispersions: Float[Array, " G"]) -> Float[Array, "B G"]:
    """Compare each suspect's chance as a wild count with that as an ordinary one, at each of the `dispersions`.

    The second allows for the error of the mean, by Laplace's method: the count and the others are pooled.
    """
    xp = namespace(suspect.y)
    count, mean, support = (part[:, None] for part in suspect)
    mean = mean + 0.5 / xp.maximum(support, 1)  # Others that are all 0 do not prove a mean of 0.
    pooled = (count + support * mean) / (1 + support)
    dispersions = xp.broadcast_to(dispersions[None], (len(count), len(dispersions)))
    ordinary = NegativeBinomial().given(dispersions).saturated(count, xp.ones_like(count)) - xp.log1p(1 / support) / 2
    ordinary -= _count_loss(dispersions, pooled, count) + support * _count_loss(dispersions, pooled, mean)
    return xp.log(xp.where(count == 0, WILD_ZERO, WILD_DENSITY / (count + 0.5))) - ordinary


def are_wild(odds: Array, posterior: Float[Array, "B G"], n_counts: Array) -> Bool[Array, " B"]:
    """Judge the suspects, given their `log_odds` and the `posterior` of the dispersion without them."""
    xp = namespace(odds)
    ratio = (posterior * xp.exp(xp.minimum(-odds, 30))).sum(1)
    ratio = xp.where(xp.isnan(ratio), np.inf, ratio)
    rate = xp.asarray(USUAL_RATE, odds.dtype)
    for _ in range(RATE_STEPS):  # of expectation-maximisation
        chances = rate / (rate + ratio)
        rate = (chances.sum() + USUAL_RATE * USUAL_COUNTS) / (n_counts + USUAL_COUNTS)
    return chances > 0.5


def solve_without(problem: Problem, outliers: Array, layout: Layout, solve: Callable[[Problem], Solution]) -> Solution:
    """Fit the members without their `outliers` (B, n), by the program that was compiled for shared weights.

    A count that equals the mean which the others give it has no effect on the fit, so such counts stand in.
    """

    def imputed(tile: Problem, members: Array) -> Array:
        sample = WeightedDesign.of(tile, tile=True)
        places = np.broadcast_to(sample.places, (len(members), tile.n_rows))
        wild = np.take_along_axis(outliers[members], places, 1)
        rows = Rows(tile.family, sample.columns, sample.y, np.where(wild, 0, sample.weights), sample.offset)
        guess = rows.guess()
        eta = rows.refit(guess)
        mean = rows.family.mean(np.where(np.isnan(eta), guess, eta))
        mean = np.where(mean > LEAST_MEAN, mean, 0)
        return np.where(outliers[members], np.take_along_axis(mean, places.argsort(1), 1), tile.y)

    solution = solve(problem.replace(y=layout.map(imputed, problem)))
    weights = np.broadcast_to(problem.weights, outliers.shape)
    return solution._replace(objective=solution.objective * weights.sum(1) / np.where(outliers, 0, weights).sum(1))


def _count_loss(dispersion: Array, mean: Array, count: Array) -> Array:
    with following(dispersion, mean, count):
        return NegativeBinomial().given(dispersion).loss(namespace(mean).log(mean), count)


def _median(values: Array, seen: Array) -> Array:
    xp = namespace(values)
    middle = xp.broadcast_to(seen.sum(1, keepdims=True) // 2, (len(values), 1))
    return xp.take_along_axis(xp.sort(xp.where(seen, values, np.inf), axis=1), middle, 1)[:, 0]
