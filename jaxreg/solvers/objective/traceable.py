"""A tile's objective as a function that JAX can differentiate in every number of the problem."""

import dataclasses

import jax

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float, masked
from jaxreg.design import OwnDesigns, SharedDesign
from jaxreg.design.scaling import Scaling, column_stats, standardise
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.loading import harmless_datafit
from jaxreg.solvers.objective.null_model import summarise
from jaxreg.solvers.objective.penalised import penalty_value, standard_penalties
from jaxreg.solvers.problem import Problem


class Traceable:
    """The objective near the user's `coef` (k, B), in standard coefficients. Only the members that are `ok` count.

    The scaling and the choice of rows are held fixed: any scaling gives the same derivatives. A row of weight 0
    still has a derivative in that weight, unless its loss is not finite.
    """

    def __init__(self, problem: Problem, coef: Array, nuisance: Array | None, ok: Array) -> None:
        self.ok = ok
        self.usable: Array | None = None
        problem, coef, nuisance = xp.stop_gradient((self._tamed(problem), coef, nuisance))
        self.finite = xp.isfinite(xp.square(problem.design()).sum(1))
        scaling = self._scaling(problem)
        self.constant = scaling.constant
        self.scaling = dataclasses.replace(scaling, constant=xp.zeros_like(scaling.constant))

        datafit, valid = self._datafit(problem, nuisance)
        axis, eta = datafit.design.row_axis, datafit.eta(self.scaling.from_user(coef))
        # The probe is finite only where the loss and every slope are.
        probe = datafit.each("loss", eta) + (0 * datafit.each("slope", eta)).reshape(-1, *eta.shape[-2:]).sum(0)
        valid = valid & xp.moveaxis(self.finite, 1, axis)
        # Outside a conditional, XLA would work the mask out again inside every kernel that reads it.
        self.usable = xp.cond(
            ok.any(),
            lambda: xp.isfinite(probe) & valid & xp.expand_dims(ok, axis),
            lambda: xp.zeros(probe.shape, bool),
        )

    def datafit(self, problem: Problem, nuisance: Array | None) -> Datafit:
        return self._datafit(self._tamed(problem), nuisance)[0]

    def strengths(self, problem: Problem, datafit: Datafit) -> "Strengths":
        penalised = problem.l1 is not None or problem.l2 is not None
        spread = self._spread(datafit) if problem.standardize and penalised else self.scaling.spread
        return Strengths(*standard_penalties(self._tamed(problem), self.scaling, spread), problem.groups)

    def _tamed(self, problem: Problem) -> Problem:
        """Put ones in place of a failed member's numbers, which may be what made it fail."""

        def tame(leaf: Array) -> Array:
            ok = self.ok if len(leaf) > 1 else xp.any(self.ok, keepdims=True)
            return masked(ok, leaf, 1)

        names = ("weights", "l1", "l2", "family")
        return problem.replace(**jax.tree.map(tame, {name: getattr(problem, name) for name in names}))

    def _columns(self, problem: Problem) -> Array:
        stand_in = 0 if problem.origin is None else problem.origin[:, None]
        return problem.replace(X=xp.where(self.finite[..., None], problem.X, stand_in)).design()

    def _scaling(self, problem: Problem) -> Scaling:
        columns = self._columns(problem)
        norm_weights = problem.weights / problem.weights.sum(1, keepdims=True)
        if len(columns) == 1:
            norm_weights = xp.where(self.ok[:, None] | ~self.ok.any(), norm_weights, 0).sum(0)
            return column_stats(columns[0].T, (norm_weights / norm_weights.sum())[:, None], problem.intercept)
        _, scaling = standardise(columns[:, int(problem.intercept) :].mT, norm_weights, problem.intercept)
        return jax.tree.map(lambda leaf: xp.where(self.ok[None], leaf, xp.ones_like(leaf)), scaling)

    def _datafit(self, problem: Problem, nuisance: Array | None) -> tuple[Datafit, Array]:
        columns = self.scaling.columns(self._columns(problem))
        design = OwnDesigns(columns) if len(columns) > 1 else SharedDesign(columns[0].T, columns[0])
        counted = None if self.usable is None else self.usable | xp.expand_dims(~self.ok, design.row_axis)
        datafit, valid = harmless_datafit(problem, design, counted)
        return datafit.given(nuisance).replace(usable=self.usable), valid

    def _spread(self, datafit: Datafit) -> Float[Array, "k B"]:
        """Return each member's own standard deviations."""
        design, weights = datafit.design, datafit.weights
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
    l1: Float[Array, " k #B"] | None
    l2: Float[Array, " k #B"] | None
    groups: tuple[int, ...] | None

    def penalty(self, standard: Array) -> Array:
        return penalty_value(standard, self.l1, self.l2, self.groups)

    def gradient(self, standard: Array) -> Array:
        return jax.grad(lambda each: self.penalty(each).sum())(standard)


@jax.jit
def value_at_start(problem: Problem) -> Float[Array, "1"]:
    """Return the objective of a batch of one at its `start`."""
    nuisance = xp.ones(1, problem.dtype) if problem.family.estimates else None
    traceable = Traceable(problem, problem.start.T, nuisance, xp.full(1, True))
    standard = traceable.scaling.from_user(problem.start.T)
    if nuisance is not None:
        datafit = traceable.datafit(xp.stop_gradient(problem), nuisance)
        first = summarise(datafit, datafit.weights, problem.intercept, 1)[0].family.nuisance
        nuisance = datafit.given(first).profiled(xp.stop_gradient(standard)).family.nuisance
    datafit = traceable.datafit(problem, nuisance)
    valid = ((problem.weights.T == 0) | xp.logical_and(traceable.usable, (problem.weights.T > 0))).all()
    return xp.where(valid, datafit.value(standard) + traceable.strengths(problem, datafit).penalty(standard), xp.nan)
