"""Tests of many negative binomial responses, which estimate their dispersions together and leave out wild counts.

A response's posterior is summed up as the dispersion that gives the mean precision of an estimate, and the t that has
the same tail. For a normal response with a conjugate prior, this would be Smyth's moderated t (2004).
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, Bool, Float, T, masked, namespace, put, replaced
from jaxreg.distributions import log_tail
from jaxreg.execution.executors import choose
from jaxreg.execution.tiles import power_of_two
from jaxreg.fitting.layouts import HOST_CELLS, Stack
from jaxreg.fitting.result import Fit
from jaxreg.inputs.schema import Schema
from jaxreg.solvers.plan import elementwise_work
from jaxreg.solvers.problem import Problem, Status
from jaxreg.solvers.weighted_design import WeightedDesign
from jaxreg.statistics.dispersions import GRID, Evidence, Prior
from jaxreg.statistics.inference import Inference
from jaxreg.statistics.linearised import eta_of
from jaxreg.statistics.outliers import are_wild, log_odds, set_aside, worst_count
from jaxreg.statistics.saddlepoint import normal_deviate
from jaxreg.statistics.scores import Rows
from jaxreg.statistics.tables import Tables

FIRST_THETA = 10.0  # for the fit about which the likelihoods are expanded
MAX_WIDE = 512  # coefficients, if they outnumber the rows, since each response takes their information matrix
DECISIVE_Z = 2.8  # about where discoveries are decided
MAX_HOST_TILE = 1024  # so that the few responses with a suspect count are not padded much
MAX_DF = 1e6
ENOUGH_COUNTS = 60  # in all. A response with far fewer can hardly be a discovery, and would only dilute the others.


class Moderated(NamedTuple):
    theta: Float[Array, " B"]
    variance: Float[Array, " B"]  # of an estimate, relative to that at this theta
    df: Float[Array, " B"]
    skew: Float[Array, " B"]  # the dispersion, times the share of the variance that it accounts for
    outliers: Bool[Array, "B n"]  # the counts that are left out
    q_weights: Float[Array, " B"]  # from the total count, which says next to nothing about the p-value of a true null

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


def at(problem: Problem, theta: Array) -> Problem:
    return problem.replace(family=replaced(problem.family, theta=theta))


def moderate(problem: Problem, schema: Schema, layout: Stack) -> Moderated:
    mode, xp = layout.mode, layout.mode.xp
    problem = at(problem, xp.full(layout.size, FIRST_THETA, problem.dtype))
    problem = jax.lax.stop_gradient(problem) if mode.traced else problem
    first = Fit.from_solution(layout.solve(problem), problem, replaced(schema, members=None))
    # Every pass has tiles of one width, and so one program serves them all.
    cells = problem.n_rows * problem.n_coef + problem.n_coef**2
    width = power_of_two(
        min(HOST_CELLS // cells, MAX_HOST_TILE) if mode.on_host else 16 * HOST_CELLS // cells, layout.size
    )

    work = elementwise_work(layout.size * problem.n_rows, 60 * len(GRID))._replace(compiling=1.0)
    executor = choose(problem, work, program=(Evidence, width))

    def each(work: Callable[[WeightedDesign, Rows, Array], T], members: Array) -> T:
        def tile(places: Array) -> T:
            own = problem.select(members[places])
            sample = WeightedDesign.of(own, tile=True)
            y = xp.broadcast_to(sample.y, (len(places), problem.n_rows))
            return work(sample, Rows(own.family, sample.columns, y, sample.weights, sample.offset), members[places])

        return Stack(len(members), mode).walk(tile, cells, width)

    def weigh(sample: WeightedDesign, rows: Rows, members: Array) -> Evidence:
        fit = first[members]
        return Evidence.of(rows, eta_of(fit, sample), fit.ok | (fit.status == Status.SEPARATED.value), executor)

    everyone = xp.arange(layout.size, dtype=np.int32)
    evidence = each(weigh, everyone)
    prior = Prior.of(evidence, problem.n_rows)
    usual = prior.trend(evidence.mean)

    def weigh_the_rest(sample: WeightedDesign, rows: Rows, members: Array) -> tuple[Array, Evidence, Array]:
        suspects, rest, eta, worst = set_aside(rows, usual[members])
        own = Evidence.of(rest, eta, evidence.mean[members] > 0, executor)
        suspects &= (evidence.mean[members] > 0)[:, None]
        odds = masked(xp.any(suspects, 1), log_odds(worst, xp.exp(prior.grid)))
        in_place = xp.broadcast_to(xp.argsort(sample.places, axis=1), suspects.shape)
        return xp.take_along_axis(suspects, in_place, 1), own, odds

    members, outliers = everyone, xp.zeros((layout.size, problem.n_rows), bool)
    if not mode.traced:
        suspected = each(lambda _, rows, members: worst_count(rows, usual[members]).any(1), everyone)
        members = xp.flatnonzero(suspected & (evidence.mean > 0))
    if len(members):
        suspects, rest, odds = each(weigh_the_rest, members)
        n_counts = xp.broadcast_to(problem.weights > 0, outliers.shape).sum(1) @ (evidence.mean > 0).astype(odds.dtype)
        raw, first_params = evidence, prior.params
        for _ in range(2):  # The wild counts widened the first prior, and so some of them passed for ordinary.
            wild = are_wild(odds, prior.posterior(rest), n_counts)
            evidence = Evidence(*(_updated(whole, members, own, wild) for whole, own in zip(raw, rest, strict=True)))
            outliers = _updated(xp.zeros_like(outliers), members, suspects, wild)
            params = Prior.of(evidence, problem.n_rows, prior.params).params if mode.traced or wild.any() else 0
            prior = prior._replace(params=xp.where(wild.any(), params, first_params))

    def conclude(members: Array) -> tuple[Array, ...]:
        own, dispersions = Evidence(*(part[members] for part in evidence)), xp.exp(prior.grid)[None]
        posterior, precision = prior.posterior(own), 1 / (own.noise[:, None] + dispersions)
        expected = (posterior * precision).sum(1, keepdims=True)
        dispersion = (posterior * precision * dispersions).sum(1) / expected[:, 0]
        return 1 / dispersion, *_as_student(precision / expected, posterior), dispersion * dispersion * expected[:, 0]

    theta, variance, df, skew = layout.walk(conclude, 4 * len(prior.grid))
    totals = evidence.mean * xp.where(outliers, 0, problem.weights).sum(1)
    return Moderated(theta, variance, df, skew, outliers, xp.square(xp.clip(totals, 1, ENOUGH_COUNTS) / ENOUGH_COUNTS))


def _as_student(precision: Array, posterior: Array) -> tuple[Array, Array]:
    """Find the variance and the degrees of freedom of the t whose tail is that of a normal of uncertain `precision`.

    A t is a normal whose precision has a gamma law. Its tail at z rests on that law's Laplace transform near z**2 / 2,
    so the transform and its slope are matched there. Moments would also count high precisions, which add no tail.
    """
    xp = namespace(precision)
    spread = xp.minimum((posterior * xp.square(precision - 1)).sum(1), 0.5)  # which is about 2 / df
    point = xp.square(DECISIVE_Z * (1 + spread * (DECISIVE_Z**2 + 1) / 8)) / 2  # from that z to a t as far out
    tilted = posterior * xp.exp(point[:, None] * (1 - precision))
    height, slope = 1 - xp.log(tilted.sum(1)) / point, (tilted * precision).sum(1) / tilted.sum(1)
    # For a gamma law of scale `x / point`, their ratio is `(1 + x) * log(1 + x) / x`.
    ratio = xp.maximum(height / slope, 1 + point / MAX_DF)
    log_growth = ratio
    for _ in range(8):  # Newton's steps in `log(1 + x)`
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
    put(whole := np.array(whole), np.asarray(members), values)
    return whole
