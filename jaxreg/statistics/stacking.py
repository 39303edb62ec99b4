"""The general way to scan: a few candidates at a time are joined to copies of the design, and are an ordinary batch."""

import dataclasses

import numpy as np

from jaxreg.arrays import Array, joined, masked
from jaxreg.execution.tiles import power_of_two
from jaxreg.fitting.layouts import Stack
from jaxreg.inputs.candidates import Candidates
from jaxreg.inputs.mode import Mode
from jaxreg.inputs.schema import Schema
from jaxreg.linalg.products import dot
from jaxreg.models.families.classical import Gaussian
from jaxreg.solvers.problem import Problem
from jaxreg.statistics.effects import Effects
from jaxreg.statistics.inference import Inference
from jaxreg.statistics.nested import likelihood_ratio
from jaxreg.statistics.tabulation import tabulate
from jaxreg.statistics.terms import terms_at
from jaxreg.statistics.uncertainty import Method

STACKED_CELLS = 2**23


def scan_stacked(
    problem: Problem, candidates: Candidates, members: np.ndarray, method: Method, test: str, mode: Mode
) -> Effects:
    """Test these `members` of the candidates. The problem's X must be finite and hold its features already."""
    xp, (_, n, p) = mode.xp, problem.X.shape
    problem = problem.replace(start=xp.full((1, problem.n_columns + 1), np.nan, problem.dtype))
    schema = Schema(p + 1, None, None, problem.intercept, False, None)
    width = power_of_two(STACKED_CELLS // (n * problem.n_coef), len(members))

    def infer(own: Array, method: Method, **fields: Array | Gaussian) -> Inference:
        X = xp.concatenate([xp.broadcast_to(problem.X, (len(own), n, p)), own[..., None]], axis=2)
        return tabulate(problem.replace(X=X, **fields), schema, Stack(len(own), mode, width), method, null=False)

    def score(own: Array, null: Inference, weights: Array) -> Effects:
        """Regress the null fit's working residuals on each candidate."""
        fit = null.fit.filled(0.0)
        eta = dot(fit.coef[:, :-1], problem.X[0].T) + fit.intercept[:, None] + mode.cast(problem.offset)
        terms = terms_at(fit.family, eta, mode.cast(problem.y))
        linear = method._replace(dispersion=method.dispersion or (None if method.estimated else 1), repeats=False)
        working = xp.where(weights == 0, 0, weights * terms.information)
        step = infer(
            own, linear, family=Gaussian(), y=terms.residuals, weights=working, offset=xp.zeros((1, n), eta.dtype)
        )
        effects, df = step.contrast(schema.names[-1]), null.df_resid - 1  # which counts any repeats
        se = effects.se * (xp.sqrt(step.df_resid / df) if method.estimated else 1)
        coef, se = (masked(null.fit.ok, part) for part in (effects.coef, se))
        status = xp.where(null.fit.ok, effects.status, null.fit.status)
        return Effects(coef, se, None, df if method.estimated else None, null.n_rows, status, None)

    def work(chosen: Array) -> Effects:
        own = mode.cast(candidates.take(chosen)).T
        weights = xp.where(xp.isnan(own), 0, mode.cast(problem.weights))
        if test == "score":
            return score(own, infer(xp.zeros_like(own), method, weights=weights), weights)
        full = infer(own, method, weights=weights)
        effects = dataclasses.replace(full.contrast(schema.names[-1]), counted=None)  # as the shared route's are
        if test == "wald":
            return effects
        ratio = likelihood_ratio(infer(xp.zeros_like(own), method, weights=weights), full)
        signed_root = xp.sign(full.fit.limit[:, -1]) * xp.sqrt(ratio.statistic)
        return dataclasses.replace(effects, signed_root=signed_root, df=ratio.df_resid)

    if mode.traced:
        return Stack(len(members), mode).walk(work, 0, width=width)
    return joined(work(members[begin : begin + width]) for begin in range(0, len(members), width))
