"""A tile's objective as a function that JAX can differentiate in every number of the problem."""

import dataclasses

import jax
import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array, masked
from jaxreg.design import OwnDesigns, SharedDesign
from jaxreg.design.scaling import Scaling, column_stats, standardise
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.group_lasso import GroupPenalty
from jaxreg.solvers.objective.loading import harmless_datafit
from jaxreg.solvers.objective.null_model import summarise
from jaxreg.solvers.objective.penalised import standard_penalties
from jaxreg.solvers.problem import Problem


class Traceable:
    """The objective near the user's `coef` (k, B), in standard coefficients. Only the members that are `ok` count.

    The scaling and the choice of rows are held fixed: any scaling gives the same derivatives. A row of weight 0
    still has a derivative in that weight, unless its loss is not finite.
    """

    def __init__(self, problem: Problem, coef: Array, nuisance: Array | None, ok: Array) -> None:
        self.ok, self.usable = ok, None
        problem, coef, nuisance = xp.stop_gradient((self._tamed(problem), coef, nuisance))
        self.finite = xp.isfinite(xp.square(problem.design()).sum(1))
        scaling = self._scaling(problem)
        self.constant = scaling.constant
        self.scaling = dataclasses.replace(scaling, constant=xp.zeros_like(scaling.constant))

        rows, sound = self._rows(problem, nuisance)
        axis, eta = rows.design.row_axis, rows.eta(self.scaling.from_user(coef))
        # Finite only where the loss and every slope are.
        probe = rows.each("loss", eta) + (0 * rows.each("slope", eta)).reshape(-1, *eta.shape[-2:]).sum(0)
        sound = sound & xp.moveaxis(self.finite, 1, axis)
        # Outside a conditional, XLA would work the mask out again inside every kernel that reads it.
        self.usable = xp.cond(
            ok.any(),
            lambda: xp.isfinite(probe) & sound & xp.expand_dims(ok, axis),
            lambda: xp.zeros(probe.shape, bool),
        )

    def rows(self, problem: Problem, nuisance: Array | None) -> Datafit:
        return self._rows(self._tamed(problem), nuisance)[0]

    def strengths(self, problem: Problem, rows: Datafit) -> "Strengths":
        penalised = problem.l1 is not None or problem.l2 is not None
        spread = self._spread(rows) if problem.standardize and penalised else self.scaling.spread
        return Strengths(*standard_penalties(self._tamed(problem), self.scaling, spread), problem.groups)

    def _tamed(self, problem: Problem) -> Problem:
        """With ones for a failed member's numbers, which may be what made it fail."""

        def tame(leaf: Array) -> Array:
            ok = self.ok if len(leaf) > 1 else self.ok.any(keepdims=True)
            return masked(ok, leaf, 1)

        names = ("weights", "l1", "l2", "family")
        return problem.replace(**jax.tree.map(tame, {name: getattr(problem, name) for name in names}))

    def _columns(self, problem: Problem) -> Array:
        stand_in = 0 if problem.origin is None else problem.origin[:, None]
        return problem.replace(X=xp.where(self.finite[..., None], problem.X, stand_in)).design()

    def _scaling(self, problem: Problem) -> Scaling:
        columns = self._columns(problem)
        share = problem.weights / problem.weights.sum(1, keepdims=True)
        if len(columns) == 1:
            share = xp.where(self.ok[:, None] | ~self.ok.any(), share, 0).sum(0)
            return column_stats(columns[0].T, (share / share.sum())[:, None], problem.intercept)
        _, scaling = standardise(columns[:, int(problem.intercept) :].mT, share, problem.intercept)
        return jax.tree.map(lambda leaf: xp.where(self.ok[None], leaf, xp.ones_like(leaf)), scaling)

    def _rows(self, problem: Problem, nuisance: Array | None) -> tuple[Datafit, Array]:
        columns = self.scaling.columns(self._columns(problem))
        design = OwnDesigns(columns) if len(columns) > 1 else SharedDesign(columns[0].T, columns[0])
        counted = None if self.usable is None else self.usable | xp.expand_dims(~self.ok, design.row_axis)
        rows, sound = harmless_datafit(problem, design, counted)
        rows = rows.given(nuisance).replace(usable=self.usable)
        return rows, sound

    def _spread(self, rows: Datafit) -> Array:
        """Each member's own standard deviations (k, B)."""
        design, weights = rows.design, rows.weights
        assert isinstance(design, SharedDesign | OwnDesigns)
        mean = design.rmatvec(weights)
        if isinstance(design, SharedDesign):
            centre = xp.stop_gradient(xp.mean(mean, 1, keepdims=True, where=self.ok[None] | ~self.ok.any()))
            squares = SharedDesign(xp.square(design.rows - centre.T)).rmatvec(weights)
        else:
            centre = xp.stop_gradient(mean)
            squares = OwnDesigns(xp.square(design.columns - centre.T[..., None])).rmatvec(weights)
        variance = squares - xp.square(mean - centre)
        return self.scaling.scale * xp.where(variance > 0, xp.sqrt(xp.where(variance > 0, variance, 1)), 0)


@dataclasses.dataclass(frozen=True)
class Strengths:
    l1: Array | None
    l2: Array | None
    groups: tuple[int, ...] | None

    def penalty(self, standard: Array) -> Array:
        """(B,), with a slope of 0 at a kink."""
        terms = xp.zeros_like(standard) if self.l2 is None else self.l2 * standard * standard / 2
        if self.l1 is not None and self.groups is not None:
            terms = terms + GroupPenalty(self.l1, np.array(self.groups, np.int32)).shares(standard)
        elif self.l1 is not None:
            terms = terms + self.l1 * xp.sign(standard) * standard
        return terms.sum(0)

    def gradient(self, standard: Array) -> Array:
        return jax.grad(lambda each: self.penalty(each).sum())(standard)


def value_at_start(problem: Problem) -> Array:
    """The objective (1,) of a batch of one at its `start`."""
    nuisance = xp.ones(1, problem.dtype) if problem.family.estimates else None
    traceable = Traceable(problem, problem.start.T, nuisance, xp.full(1, True))
    standard = traceable.scaling.from_user(problem.start.T)
    if nuisance is not None:
        rows = traceable.rows(xp.stop_gradient(problem), nuisance)
        first = summarise(rows, rows.weights, problem.intercept, 1)[0].family.nuisance
        nuisance = rows.given(first).profiled(xp.stop_gradient(standard)).family.nuisance
    rows = traceable.rows(problem, nuisance)
    valid = ((problem.weights.T == 0) | (traceable.usable & (problem.weights.T > 0))).all()
    return xp.where(valid, rows.value(standard) + traceable.strengths(problem, rows).penalty(standard), xp.nan)
