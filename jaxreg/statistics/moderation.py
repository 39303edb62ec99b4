"""Negative binomial dispersions, `1 / theta`, that many responses estimate together, by empirical Bayes.

Each response's likelihood has Cox and Reid's adjustment for its coefficients. The prior of the log dispersion is
Student's, about a trend in the mean count, and is fitted by marginal likelihood. A posterior is then summed up as the
dispersion that gives the mean precision of an estimate, and the degrees of freedom that give that precision's
variance. For a normal response with a conjugate prior, this would be Smyth's moderated t (2004).
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, T, fresh, iterate, masked, namespace, put, replaced
from jaxreg.fitting.layouts import HOST_CELLS, Stack
from jaxreg.fitting.programs import limited_jit, run
from jaxreg.fitting.result import Fit
from jaxreg.fitting.tiles import power_of_two
from jaxreg.inputs.schema import Schema
from jaxreg.linalg.designs import OwnDesigns, SharedDesign
from jaxreg.linalg.inverse import diagonal, identity_like, inverse_factor
from jaxreg.linalg.products import apply, dot, total
from jaxreg.models.families.negative_binomial import NegativeBinomial
from jaxreg.solvers.objective import rows as objective
from jaxreg.solvers.problem import Problem, Status
from jaxreg.solvers.sample import Sample
from jaxreg.statistics.inference import Inference
from jaxreg.statistics.linearised import eta_of
from jaxreg.statistics.outliers import are_wild, log_odds, set_aside, worst_count
from jaxreg.statistics.saddlepoint import normal_deviate
from jaxreg.statistics.scores import Rows
from jaxreg.statistics.tables import Tables
from jaxreg.tails import log_tail

FIRST_THETA = 10.0  # for the fit about which the likelihoods are expanded
GRID = np.linspace(-14.4, 4.0, 24)  # of the log dispersion; a spline fills in between
KNOTS = np.arange(-2.0, 13.0, 1.0)  # of the trend, in the log of the mean count
TAIL_DF = 8  # of the prior, so that a response unlike the rest keeps its own dispersion
# What is assumed before any response is seen, and so decides the prior of a handful.
USUAL_LEVEL, LEVEL_SPREAD, KNOT_SPREAD = math.log(0.1), 3.0, 0.5
USUAL_SPREAD, SCALE_SPREAD = 1.5, 0.5  # the second is of the first's logarithm
MAX_TEACHERS = 4096  # responses that the prior is fitted to
MAX_WIDE = 512  # coefficients, if they outnumber the rows, since each response takes their information matrix
DECISIVE_Z = 2.8  # about where discoveries are decided
MAX_HOST_TILE = 1024  # so that the few responses with a suspect count are not padded much
MAX_STEPS, MAX_DF = 60, 1e6


class Moderated(NamedTuple):
    theta: Array
    variance: Array  # of an estimate, relative to that at this theta
    df: Array
    skew: Array  # the dispersion, times the share of the variance that it accounts for
    outliers: Array  # (B, n): the counts that are left out

    # A few skewed counts vary more than their information says. These are the first-order corrections for a balanced
    # design of gamma responses: to the variance of an estimate, and Bartlett's to the likelihood ratio.

    def for_wald(self, full: Tables) -> Tables:
        scale = self.variance * (1 + self.skew * (1 - full.df_resid / full.n_rows) / 2)
        roots = {name: getattr(full, name) * scale[:, None, None] ** 0.5 for name in ("root", "centred_root")}
        # The likelihood ratio of a sparse member took its theta for known, so its root is a t.
        corrected = full.corrected
        if corrected is not None:
            size = normal_deviate(log_tail(corrected * corrected / scale[:, None], 1, self.df[:, None]))
            corrected = namespace(size).sign(corrected) * size
        return dataclasses.replace(full, df=self.df, dispersion=scale * full.dispersion, corrected=corrected, **roots)

    def for_ratio(self, full: Inference, reduced: Inference) -> Inference:
        scale = self.variance * (1 + self.skew * (2 - (full.df_resid + reduced.df_resid) / full.n_rows) / 6)
        return dataclasses.replace(full, df=self.df, dispersion=scale * full.dispersion)


class _Evidence(NamedTuple):
    loglik: Array  # (B, len(GRID)), of which the greatest is 0
    mean: Array  # of the counts; 0 for a response that says nothing
    noise: Array  # Poisson's part of the variance of a typical count's logarithm

    @classmethod
    def of(cls, rows: Rows, eta: Array, fitted: Array) -> "_Evidence":
        xp = namespace(eta)
        parts = fresh((rows.columns, eta, *(xp.broadcast_to(part, eta.shape) for part in (rows.y, rows.weights))))
        loglik = xp.asarray(run(_adjusted_likelihoods, NegativeBinomial(link=rows.family.link), *parts))
        mean = (rows.weights * rows.y).sum(1) / rows.weights.sum(1)
        sound = fitted & xp.isfinite(loglik).all(1) & (mean > 0)
        floored = xp.maximum(rows.family.mean(eta), mean[:, None] / 4)  # or an arm without counts would be all noise
        noise = xp.exp(-(rows.weights * xp.log(floored)).sum(1) / rows.weights.sum(1))
        return cls(
            masked(sound, loglik - loglik.max(1, keepdims=True), 0), masked(sound, mean, 0), masked(sound, noise, 1)
        )


class _Prior(NamedTuple):
    params: Array  # the trend at its knots, and the log of the scale
    grid: Array  # of the log dispersion
    spline: Array  # from `GRID` to that

    @classmethod
    def of(cls, evidence: _Evidence, n_rows: int, start: Array | None = None) -> "_Prior":
        xp, size = namespace(evidence.mean), len(evidence.mean)
        # Fine enough for the narrowest posterior that so many rows can give.
        grid = np.linspace(GRID[0], GRID[-1], min(max(round(n_rows**0.5 / 2), 5), 64) * (len(GRID) - 1) + 1)
        grid, spline = (xp.asarray(part, evidence.mean.dtype) for part in (grid, _cubic()(grid).T))
        chosen = xp.argsort(-evidence.mean, stable=True)
        reach = xp.maximum((evidence.mean > 0).sum(), count := min(size, MAX_TEACHERS))
        chosen = chosen[(xp.arange(count) * (reach / count)).astype(np.int32)]
        likelihoods = _likelihoods(evidence.loglik[chosen], spline)
        return cls(_fit_prior(likelihoods, evidence.mean[chosen], grid, start), grid, spline)

    def trend(self, mean: Array) -> Array:
        return namespace(mean).exp(dot(_hats(mean), self.params[:-1]))

    def posterior(self, evidence: _Evidence) -> Array:
        prior = _prior(self.params, _hats(evidence.mean), self.grid)[0]
        return _normalised(_likelihoods(evidence.loglik, self.spline) * prior)


def at(problem: Problem, theta: Array) -> Problem:
    return problem.replace(family=replaced(problem.family, theta=theta))


def moderate(problem: Problem, schema: Schema, layout: Stack) -> Moderated:
    route, xp = layout.route, layout.route.xp
    problem = at(problem, xp.full(layout.size, FIRST_THETA, problem.dtype))
    problem = jax.lax.stop_gradient(problem) if route.traced else problem
    first = Fit.from_solution(layout.solve(problem), problem, replaced(schema, members=None))
    # Every pass has tiles of one width, and so one program serves them all.
    cells = problem.n_rows * problem.n_coef + problem.n_coef**2
    width = power_of_two(
        min(HOST_CELLS // cells, MAX_HOST_TILE) if route.on_host else 16 * HOST_CELLS // cells, layout.size
    )

    def each(work: Callable[[Sample, Rows, Array], T], members: Array) -> T:
        def tile(places: Array) -> T:
            own = problem.select(members[places])
            sample = Sample.of(own, tile=True)
            y = xp.broadcast_to(sample.y, (len(places), problem.n_rows))
            return work(sample, Rows(own.family, sample.columns, y, sample.weights, sample.offset), members[places])

        return Stack(len(members), route).walk(tile, cells, width)

    def weigh(sample: Sample, rows: Rows, members: Array) -> _Evidence:
        fit = first[members]
        return _Evidence.of(rows, eta_of(fit, sample), fit.ok | (fit.status == Status.SEPARATED.value))

    everyone = xp.arange(layout.size, dtype=np.int32)
    evidence = each(weigh, everyone)
    prior = _Prior.of(evidence, problem.n_rows)
    usual = prior.trend(evidence.mean)

    def weigh_the_rest(sample: Sample, rows: Rows, members: Array) -> tuple[Array, _Evidence, Array]:
        suspects, rest, eta, worst = set_aside(rows, usual[members])
        own = _Evidence.of(rest, eta, evidence.mean[members] > 0)
        suspects &= (evidence.mean[members] > 0)[:, None]
        odds = masked(suspects.any(1), log_odds(worst, xp.exp(prior.grid)))
        in_place = xp.broadcast_to(xp.argsort(sample.places, axis=1), suspects.shape)
        return xp.take_along_axis(suspects, in_place, 1), own, odds

    members, outliers = everyone, xp.zeros((layout.size, problem.n_rows), bool)
    if not route.traced:
        suspected = each(lambda _, rows, members: worst_count(rows, usual[members]).any(1), everyone)
        members = xp.flatnonzero(suspected & (evidence.mean > 0))
    if len(members):
        suspects, rest, odds = each(weigh_the_rest, members)
        n_counts = xp.broadcast_to(problem.weights > 0, outliers.shape).sum(1) @ (evidence.mean > 0).astype(odds.dtype)
        raw, first_params = evidence, prior.params
        for _ in range(2):  # The wild counts widened the first prior, and so some of them passed for ordinary.
            wild = are_wild(odds, prior.posterior(rest), n_counts)
            evidence = _Evidence(*(_updated(whole, members, own, wild) for whole, own in zip(raw, rest, strict=True)))
            outliers = _updated(xp.zeros_like(outliers), members, suspects, wild)
            params = _Prior.of(evidence, problem.n_rows, prior.params).params if route.traced or wild.any() else 0
            prior = prior._replace(params=xp.where(wild.any(), params, first_params))

    def conclude(members: Array) -> tuple[Array, ...]:
        own, dispersions = _Evidence(*(part[members] for part in evidence)), xp.exp(prior.grid)[None]
        posterior, precision = prior.posterior(own), 1 / (own.noise[:, None] + dispersions)
        expected = (posterior * precision).sum(1, keepdims=True)
        dispersion = (posterior * precision * dispersions).sum(1) / expected[:, 0]
        return 1 / dispersion, *_as_student(precision / expected, posterior), dispersion * dispersion * expected[:, 0]

    return Moderated(*layout.walk(conclude, 4 * len(prior.grid)), outliers)


def _as_student(precision: Array, posterior: Array) -> tuple[Array, Array]:
    """Find the variance and the degrees of freedom of the t whose tail is that of a normal of uncertain `precision`.

    A t is a normal whose precision has a gamma law. Its tail at z rests on that law's Laplace transform near z**2 / 2,
    so the transform and its slope are matched there. Moments would also count high precisions, which add no tail.
    """
    xp = namespace(precision)
    spread = xp.minimum((posterior * xp.square(precision - 1)).sum(1), 0.5)  # which is about 2 / df
    point = xp.square(DECISIVE_Z * (1 + spread * (DECISIVE_Z**2 + 1) / 8)) / 2  # from that z to a t as far out
    tilted = posterior * xp.exp(point[:, None] * (1 - precision))
    height, slope = 1 - xp.log(tilted.sum(1)) / point, (_normalised(tilted) * precision).sum(1)
    # For a gamma law of scale `x / point`, their ratio is `(1 + x) * log(1 + x) / x`.
    ratio = xp.maximum(height / slope, 1 + point / MAX_DF)
    log_growth = ratio
    for _ in range(8):
        rest = -xp.expm1(-log_growth)
        log_growth = xp.clip(
            log_growth - (log_growth - ratio * rest) / (1 - ratio * (1 - rest)), ratio - 1, 2 * (ratio - 1)
        )
    mean = slope * xp.exp(log_growth)
    return 1 / mean, 2 * point * mean / xp.expm1(log_growth)


def _updated(whole: Array, members: Array, own: Array, chosen: Array) -> Array:
    """Copy an array, with the `own` values of those of some `members` that are `chosen`."""
    values = masked(chosen, own, whole[members])
    if namespace(values) is jnp:
        return jnp.asarray(whole).at[members].set(values)
    put(whole := whole.copy(), members, values)
    return whole


@limited_jit
def _adjusted_likelihoods(family: NegativeBinomial, columns: Array, eta: Array, y: Array, weights: Array) -> Array:
    """At each point of the grid. One Newton step from `eta` stands in for the fit at that dispersion."""
    if len(columns) == 1:
        design: SharedDesign | OwnDesigns = SharedDesign.for_many(columns[0], pairs=True)
        eta, y, weights = eta.T, y.T, weights.T
    else:
        design = OwnDesigns(columns.mT).with_pairs()
    y, axis = jnp.broadcast_to(y, eta.shape), design.row_axis
    # It stands for directions that the data leave open, as where every count of one arm is 0.
    ridge = jnp.finfo(eta.dtype).eps ** 0.6 * weights.sum(axis)

    def evaluate(dispersion: Array) -> tuple[Array, Array]:
        rows = objective.Rows(family.given(dispersion[None]), design, y, weights, eta)
        information = design.gram(weights * family.given(dispersion).information(eta))
        factor = inverse_factor(information + identity_like(information) * ridge[None, None])
        step = apply(factor.swapaxes(0, 1), design.transposed_times(weights * rows.each("slope", eta)))
        slope = -dispersion * total(weights * rows.each("nuisance_slope", eta), axis)
        return slope, (jnp.square(step) / 2 + jnp.log(diagonal(factor))).sum(0)

    # The likelihood is the integral of its slope, which is far quicker to evaluate.
    slopes, adjustments = jax.lax.map(evaluate, jnp.exp(jnp.asarray(GRID, eta.dtype)))
    return dot(slopes.T, jnp.asarray(_cubic().antiderivative()(GRID).T, eta.dtype)) + adjustments.T


def _cubic() -> Any:
    """The weights by which a spline interpolates values on the grid."""
    from scipy.interpolate import CubicSpline  # slow to import

    return CubicSpline(GRID, np.eye(len(GRID)))


def _likelihoods(loglik: Array, spline: Array) -> Array:
    fine = dot(loglik, spline)
    return namespace(fine).exp(fine - fine.max(1, keepdims=True))


def _hats(mean: Array) -> Array:
    """The weights (B, knots) that interpolate the trend."""
    xp = namespace(mean)
    place = xp.clip(xp.log(xp.maximum(mean, 1e-9)), KNOTS[0], KNOTS[-1])
    return xp.maximum(1 - abs(place[:, None] - xp.asarray(KNOTS, mean.dtype)[None]) / float(KNOTS[1] - KNOTS[0]), 0)


def _prior(params: Array, hats: Array, grid: Array) -> tuple[Array, Array, Array]:
    """On the grid, and the slopes of its logarithm in its centre and in the last of `params`, the log of its scale."""
    xp = namespace(params)
    z = (grid[None] - dot(hats, params[:-1])[:, None]) * xp.exp(-params[-1])
    shrink = TAIL_DF / (TAIL_DF + z * z)
    pull = (1 + 1 / TAIL_DF) * shrink * z
    return _normalised(shrink ** ((TAIL_DF + 1) / 2)), pull * xp.exp(-params[-1]), pull * z


def _fit_prior(likelihoods: Array, mean: Array, grid: Array, start: Array | None) -> Array:
    """By scoring, with the outer products of the responses' scores for the information."""
    xp, hats, k = namespace(mean), _hats(mean), len(KNOTS)
    rises = np.diff(np.eye(k), axis=0) / KNOT_SPREAD
    penalty = np.pad(rises.T @ rises + 1 / (k * LEVEL_SPREAD) ** 2, (0, 1)) + np.diag([0] * k + [SCALE_SPREAD**-2])
    penalty = xp.asarray(penalty, mean.dtype)
    usual = xp.asarray([USUAL_LEVEL] * k + [math.log(USUAL_SPREAD)], mean.dtype)

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        params, _, count = state
        prior, by_centre, by_scale = _prior(params, hats, grid)
        change = _normalised(likelihoods * prior) - prior
        scores = xp.hstack([(change * by_centre).sum(1)[:, None] * hats, (change * by_scale).sum(1)[:, None]])
        slope = scores.sum(0) - dot(penalty, params - usual)
        information = dot(scores.T, scores) + penalty + 0.5 * xp.eye(k + 1, dtype=mean.dtype)
        step = xp.linalg.solve(information, slope) / (1 + count / 20)
        size = abs(step).max()
        return params + step / xp.maximum(size, 1), size, count + 1

    state = (usual if start is None else start, xp.ones((), mean.dtype), xp.zeros((), mean.dtype))
    return iterate(lambda state: (state[1] > 1e-3) & (state[2] < MAX_STEPS), advance, state)[0]


def _normalised(weights: Array) -> Array:
    return weights / weights.sum(1, keepdims=True)
