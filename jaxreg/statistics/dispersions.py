"""What many responses say of their negative binomial dispersions, `1 / theta`, by empirical Bayes.

Each response's likelihood has Cox and Reid's adjustment for its coefficients. The prior of the log dispersion is
Student's, about a trend in the mean count, and is fitted by marginal likelihood.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxreg.array_api import iterate, xp
from jaxreg.arrays import Array, Float, fresh, masked, namespace
from jaxreg.design import OwnDesigns, SharedDesign
from jaxreg.execution.executors import Executor
from jaxreg.linalg.inverse import diagonal, identity_like, inverse_factor
from jaxreg.linalg.products import apply, dot, einsum, total
from jaxreg.models.families.negative_binomial import NegativeBinomial
from jaxreg.solvers.objective import datafit
from jaxreg.statistics.scores import Rows

GRID = np.linspace(-14.4, 4.0, 24)  # of the log dispersion; a spline fills in between
KNOTS = np.arange(-2.0, 13.0, 1.0)  # of the trend, in the log of the mean count
TAIL_DF = 8  # of the prior, so that a response unlike the rest keeps its own dispersion
# These are assumed before any response is seen, and so they decide the prior of a handful.
USUAL_LEVEL, LEVEL_SPREAD, KNOT_SPREAD = math.log(0.1), 3.0, 0.5
USUAL_SPREAD, SCALE_SPREAD = 1.5, 0.4  # the second is of the first's logarithm
MAX_TRAINING = 4096  # responses that the prior is fitted to
MAX_STEPS = 60
CACHED_CELLS = 2**15  # of an array that NumPy works on in cache


class Evidence(NamedTuple):
    loglik: Float[Array, "B grid"]  # at each point of `GRID`; the greatest is 0
    mean: Float[Array, " B"]  # of the counts; 0 for a response that says nothing
    noise: Float[Array, " B"]  # Poisson's part of the variance of a typical count's logarithm

    @classmethod
    def of(cls, rows: Rows, eta: Array, fitted: Array, executor: Executor) -> "Evidence":
        xp = namespace(eta)
        parts = fresh((rows.columns, eta, *(xp.broadcast_to(part, eta.shape) for part in (rows.y, rows.weights))))
        loglik = xp.asarray(executor.call(_adjusted_likelihoods, NegativeBinomial(link=rows.family.link), *parts))
        mean = (rows.weights * rows.y).sum(1) / rows.weights.sum(1)
        usable = fitted & xp.isfinite(loglik).all(1) & (mean > 0)
        floored = xp.maximum(rows.family.mean(eta), mean[:, None] / 4)  # or an arm without counts would be all noise
        noise = xp.exp(-(rows.weights * xp.log(floored)).sum(1) / rows.weights.sum(1))
        return cls(
            masked(usable, loglik - loglik.max(1, keepdims=True), 0), masked(usable, mean, 0), masked(usable, noise, 1)
        )


class Prior(NamedTuple):
    params: Float[Array, " knots+1"]  # the trend at its knots, and the log of the scale
    grid: Float[Array, " G"]  # of the log dispersion
    spline: Float[Array, "grid G"]  # from `GRID` to that

    @classmethod
    def of(cls, evidence: Evidence, n_rows: int, start: Array | None = None) -> "Prior":
        xp, size = namespace(evidence.mean), len(evidence.mean)
        # Fine enough for the narrowest posterior that so many rows can give.
        grid = np.linspace(GRID[0], GRID[-1], min(max(round(n_rows**0.5 / 2), 5), 64) * (len(GRID) - 1) + 1)
        grid, spline = (xp.asarray(part, evidence.mean.dtype) for part in (grid, _cubic(grid)))
        chosen = xp.argsort(-evidence.mean, stable=True)
        reach = xp.maximum((evidence.mean > 0).sum(), count := min(size, MAX_TRAINING))
        chosen = chosen[(xp.arange(count) * (reach / count)).astype(np.int32)]
        likelihoods = _likelihoods(evidence.loglik[chosen], spline)
        return cls(_fit_prior(likelihoods, evidence.mean[chosen], grid, start), grid, spline)

    def trend(self, mean: Array) -> Array:
        return namespace(mean).exp(dot(_hats(mean), self.params[:-1]))

    def posterior(self, evidence: Evidence) -> Array:
        weights = _likelihoods(evidence.loglik, self.spline) * _prior(self.params, _hats(evidence.mean), self.grid)[0]
        return weights / weights.sum(1, keepdims=True)


def _adjusted_likelihoods(family: NegativeBinomial, columns: Array, eta: Array, y: Array, weights: Array) -> Array:
    """Evaluate them at each point of the grid. One Newton step from `eta` stands in for the fit at each."""
    if len(columns) == 1:
        design: SharedDesign | OwnDesigns = SharedDesign.for_many(columns[0], pairs=True)
        eta, y, weights = eta.T, y.T, weights.T
    else:
        design = OwnDesigns(columns.mT).with_pairs()
    y, axis = xp.broadcast_to(y, eta.shape), design.row_axis
    # It stands for directions that the data leave open, as where every count of one arm is 0.
    ridge = xp.finfo(eta.dtype).eps ** 0.6 * weights.sum(axis)
    single = eta.astype(np.float32), y.astype(np.float32)  # The slope is most of the work, and its terms do not cancel.

    def evaluate(dispersion: Array) -> tuple[Array, Array]:
        rows = datafit.Datafit(family.given(dispersion[None]), design, y, weights, eta)
        information = design.gram(weights * family.given(dispersion).information(eta))
        factor = inverse_factor(information + identity_like(information) * ridge[None, None])
        step = apply(factor.swapaxes(0, 1), design.rmatvec(weights * rows.each("slope", eta)))
        slopes = family.given(dispersion.astype(np.float32)).nuisance_slope(*single)
        slope = -dispersion * total(weights * slopes, axis)
        return slope, (xp.square(step) / 2 + xp.log(diagonal(factor))).sum(0)

    # The likelihood is the integral of its slope, which is far quicker to evaluate.
    slopes, adjustments = xp.map(evaluate, xp.exp(xp.asarray(GRID, eta.dtype)))
    return dot(slopes.T, xp.asarray(_cubic(GRID, integral=True), eta.dtype)) + adjustments.T


def _cubic(points: np.ndarray, *, integral: bool = False) -> np.ndarray:
    """Weigh the values on the grid, (len(GRID), points), to give their not-a-knot cubic spline, or its `integral`.

    SciPy's splines take over half a second to import.
    """
    knots, powers = np.r_[[GRID[0]] * 4, GRID[2:-2]][:, None], np.minimum(np.arange(len(GRID)), 3)[:, None]
    reach = np.maximum(points - knots, 0)
    values = reach ** (powers + 1) / (powers + 1) if integral else reach**powers
    return np.linalg.solve(np.maximum(GRID - knots, 0) ** powers, values)


def _likelihoods(loglik: Array, spline: Array) -> Array:
    fine = dot(loglik, spline)
    return namespace(fine).exp(fine - fine.max(1, keepdims=True))


def _hats(mean: Float[Array, " B"]) -> Float[Array, "B knots"]:
    """Return the weights that interpolate the trend linearly between its knots."""
    xp = namespace(mean)
    place = xp.clip(xp.log(xp.maximum(mean, 1e-9)), KNOTS[0], KNOTS[-1])
    return xp.maximum(1 - abs(place[:, None] - xp.asarray(KNOTS, mean.dtype)[None]) / float(KNOTS[1] - KNOTS[0]), 0)


def _prior(params: Array, hats: Array, grid: Array) -> tuple[Array, Array, Array]:
    """Return the unnormalised density (B, G), the grid in standard units, and each point's weight in a t fit."""
    xp = namespace(params)
    precision = xp.exp(-params[-1])
    z = (grid * precision)[None] - (dot(hats, params[:-1]) * precision)[:, None]
    shrink = TAIL_DF / (TAIL_DF + z * z)
    return xp.square(xp.square(shrink)) * xp.sqrt(shrink), z, shrink  # The power is (TAIL_DF + 1) / 2.


def _prior_scores(params: Array, grid: Array, hats: Array, likelihoods: Array) -> Float[Array, "B knots+1"]:
    """Return the gradient of each response's marginal log-likelihood: the posterior's mean score less the prior's."""
    xp, (density, z, shrink) = namespace(params), _prior(params, hats, grid)
    first = density * shrink * z
    moments = (density, first, first * z)
    before, after = [own.sum(1) for own in moments], [einsum("bg,bg->b", own, likelihoods) for own in moments]
    by_centre, by_scale = ((after[j] / after[0] - before[j] / before[0])[:, None] * (1 + 1 / TAIL_DF) for j in (1, 2))
    return xp.hstack([by_centre * xp.exp(-params[-1]) * hats, by_scale])


def _fit_prior(likelihoods: Array, mean: Array, grid: Array, start: Array | None) -> Array:
    """Maximise the marginal likelihood, with the outer products of the responses' scores for the information."""
    xp, hats, k = namespace(mean), _hats(mean), len(KNOTS)
    rises = np.diff(np.eye(k), axis=0) / KNOT_SPREAD
    penalty = np.pad(rises.T @ rises + 1 / (k * LEVEL_SPREAD) ** 2, (0, 1)) + np.diag([0] * k + [SCALE_SPREAD**-2])
    penalty = xp.asarray(penalty, mean.dtype)
    width = max(CACHED_CELLS // len(grid), 1) if xp is np else len(mean)
    blocks = [slice(begin, begin + width) for begin in range(0, len(mean), width)]
    usual = xp.asarray([USUAL_LEVEL] * k + [math.log(USUAL_SPREAD)], mean.dtype)
    least = xp.asarray([-np.inf] * k + [-2 * SCALE_SPREAD], mean.dtype)  # so that many responses can all be alike

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        params, _, count = state
        scores = xp.concatenate([_prior_scores(params, grid, hats[own], likelihoods[own]) for own in blocks])
        slope = scores.sum(0) - dot(penalty, xp.maximum(params - usual, least))
        information = dot(scores.T, scores) + penalty + 0.5 * xp.eye(k + 1, dtype=mean.dtype)
        step = xp.linalg.solve(information, slope) / (1 + count / 20)
        size = xp.abs(step).max()
        return params + step / xp.maximum(size, 1), size, count + 1

    state = (usual if start is None else start, xp.ones((), mean.dtype), xp.zeros((), mean.dtype))
    return iterate(lambda state: (state[1] > 1e-3) & (state[2] < MAX_STEPS), advance, state)[0]
