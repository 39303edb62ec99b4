"""Proximal Newton steps: FISTA, with restarts, on a quadratic model of the loss."""

from collections.abc import Callable
from typing import NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float
from jaxreg.linalg.inverse import diagonal
from jaxreg.linalg.products import apply, generic_vector
from jaxreg.solvers import exponents
from jaxreg.solvers.methods.newton import Point, Proposal, Verdict
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.penalised import Objective, intercepts
from jaxreg.solvers.objective.separable import Prox
from jaxreg.solvers.precision import PROXIMAL_SAFETY

POWER_STEPS = 20
STEPS_PER_CHECK = 4
MAX_CHECKS = 250
TWIN_ROUNDING = 16  # Among copies of a column, a residual of so many rounding errors counts as none.


class Quadratic(NamedTuple):
    hessian: Array  # (k, k, B); or, if matrix-free, the rows' weights in it
    norm: Float[Array, "#B"]  # its largest eigenvalue
    stiffness: Float[Array, " B"]  # a multiplier on it, which fits a pooled Hessian to each member
    curvature: Float[Array, " B"]  # what the model predicted for the last step
    gain: Float[Array, " B"]  # the greatest ratio of a step to its KKT residual: one over the least curvature met
    doubt: Float[Array, " B"]  # the error that may be left, as a multiple of the step
    condition: Float[Array, " B"]  # of the active columns, where that is known
    twins: Bool[Array, " k #B"]  # the columns that may be near copies of others


class ProximalStepper(NamedTuple):
    """A `Stepper` for a penalty that has a proximal map.

    Attributes:
        rows: The data that the model is made from and solved in, which may be the float32 copy.
        pooled: Whether all members use their mean Hessian, which makes each gradient step one matrix product.
        exact: Whether to finish each step exactly. For a tile of one.
    """

    objective: Objective
    datafit: Datafit
    matrix_free: bool
    pooled: bool = False
    exact: bool = False

    def first_model(self, start: Array) -> tuple[Quadratic, bool]:
        k, members = start.shape
        dtype = self.datafit.y.dtype
        width = 1 if self.pooled else members
        hessian = xp.zeros_like(self.datafit.curvatures(start)) if self.matrix_free else xp.zeros((k, k, width), dtype)
        zero = xp.zeros(members, start.dtype)
        twins = xp.full((k, width), self.matrix_free and self._minds_twins(start))
        return Quadratic(hessian, xp.zeros(width, dtype), zero, zero, zero, zero, zero + 1, twins), True

    def build(self, model: Quadratic, point: Point) -> Quadratic:
        datafit = self.datafit.given(point.nuisance)
        axis, k = self.datafit.design.row_axis, len(point.coef)
        weights = datafit.curvatures(point.coef)
        totals = datafit.per_row(weights).sum(axis)
        used, divisor = (
            xp.broadcast_to_rank(xp.expand_dims(part, axis), weights.ndim)
            for part in (point.wanted & (totals > 0), totals)
        )
        weights = xp.where(used, weights / divisor, 0)
        if self.pooled:
            weights = weights.sum(-1, keepdims=True) / point.wanted.sum(dtype=weights.dtype)
        hessian = weights if self.matrix_free else datafit.gram(weights)

        def power_step(_: Array, vector: Array) -> Array:
            return self._matvec(hessian, vector / xp.sqrt(xp.square(vector).sum(0, keepdims=True)))

        generic = generic_vector(k, weights.dtype)
        vector = xp.fori_loop(0, POWER_STEPS, power_step, xp.broadcast_to(generic, (k, len(model.norm))))
        stiffness = totals.astype(model.stiffness.dtype)
        norm = 1.1 * xp.sqrt(xp.square(vector).sum(0))
        if self._minds_twins(point.coef) and not self.matrix_free:
            model = model._replace(twins=_twins(hessian))
        return model._replace(hessian=hessian, norm=norm, stiffness=stiffness, curvature=xp.zeros_like(stiffness))

    def propose(self, model: Quadratic, point: Point) -> Proposal:
        if self.pooled:  # Barzilai and Borwein's rule: match the curvature seen along the last step
            curvature = (point.change * point.step).sum(0)
            seen = point.wanted & (model.curvature > 0) & (curvature > 0)
            ratio = xp.where(seen, xp.clip(curvature / model.curvature, 0.5, 2), 1)
            model = model._replace(stiffness=model.stiffness * ratio)
        before = self._residual(point.coef, point.gradient)
        eps = xp.finfo(before.dtype).eps
        lipschitz = model.stiffness * model.norm.astype(before.dtype)
        rounding = 4 * eps * (lipschitz[None] * xp.abs(point.coef) + xp.abs(point.gradient)).max(0)
        # Among collinear columns the optimum is not unique, and to chase rounding errors would be to drift.
        noisy = model.condition > (eps**exponents.COLLINEAR_GROUPS if self.objective.problem.groups else 1 / eps)
        # Between near copies the objective is so flat that a long way to go leaves only a trace in the residual.
        flat = (model.twins & (point.coef != 0)).any(0)
        floor = xp.where(flat, TWIN_ROUNDING * rounding, xp.where(noisy, rounding, 0))
        wanted = point.wanted & (before > floor)

        step = self._descend(model, point, xp.where(wanted, before, 0), lipschitz)
        condition = model.condition
        if self.exact:
            step, condition = xp.cond(wanted[0], lambda: self._finish(model, point, step), lambda: (step, condition))

        change, length = self._change(model, step), xp.abs(step).max(0)
        curvature, gain = (change * step).sum(0), xp.fmax(model.gain, length / before)
        gain = xp.where(flat, xp.fmax(gain, 1 / (self._least_ridge + eps * lipschitz)), gain)
        after = self._residual(point.coef + step, point.gradient + change)
        solved = after <= xp.maximum(before / 2, rounding if self.exact else 0)
        remaining = xp.ones_like(gain) if self.exact else gain * before / length
        doubt = xp.where(wanted, xp.where(solved, PROXIMAL_SAFETY * remaining, xp.inf), 1)
        model = model._replace(curvature=curvature, gain=gain, doubt=doubt, condition=condition)
        return Proposal(step, curvature + self.objective.ridge_curvature(step), model)

    def judge(self, model: Quadratic, size: Array, rate: Array, tol: Array) -> Verdict:
        family = self.datafit.family
        stale = (size > (0 if self.exact else 1e-2)) & (not family.quadratic)
        error = size * model.doubt
        if not (family.quadratic or family.steady):  # the model's Hessian may be only a stand-in
            error = error * xp.maximum(rate / (1 - xp.minimum(rate, 0.9)), 1)
        amplification = xp.sqrt(xp.where(model.condition < xp.inf, model.condition, 1))
        return Verdict(error, error * rate, stale, model.condition, amplification=amplification)

    def _minds_twins(self, coef: Array) -> bool:
        """An exact step needs no such care, and float32 leaves no residual too small to see."""
        return not self.exact and coef.dtype == xp.float64

    @property
    def _least_ridge(self) -> Array | float:
        l2 = self.objective.l2
        return 0.0 if l2 is None else xp.where(intercepts(self.objective.problem), xp.inf, l2).min(0)

    def _residual(self, coef: Array, gradient: Array) -> Array:
        return self.objective.term.residual(coef, gradient).max(0)

    def _descend(self, model: Quadratic, point: Point, residual: Array, lipschitz: Array) -> Array:
        """Find the step by FISTA, in units of the `residual` and the Hessian's norm so that float32 can hold it."""
        unit = xp.where(residual > 0, residual, xp.inf)[None]
        dtype = model.norm.dtype
        prox = self.objective.term.prox(point.coef, point.gradient, unit, lipschitz[None], dtype)
        goal, zero = 1e-3 if self.exact else 0.1, xp.zeros(point.coef.shape, dtype)
        found = fista(lambda step: self._matvec(model.hessian, step) / model.norm[None], prox, zero, goal)
        return xp.where(unit < xp.inf, prox.to_step(found), 0)

    def _finish(self, model: Quadratic, point: Point, step: Array) -> tuple[Array, Array]:
        def block(columns: Array) -> Array:
            if self.matrix_free:
                return model.stiffness[0] * self.datafit.gram_block(model.hessian, columns)
            return model.stiffness[0] * model.hessian[columns[:, None], columns[None], 0]

        gradient = point.gradient + self._change(model, step)
        n_equations = len(self.datafit.y) * self.datafit.family.n_predictors
        coef, condition = self.objective.term.finish(block, point.coef + step, gradient, n_equations)
        return coef - point.coef, condition

    def _change(self, model: Quadratic, step: Array) -> Array:
        """Return the change in the model's gradient over `step`."""
        return model.stiffness[None] * self._matvec(model.hessian, step.astype(model.norm.dtype)).astype(step.dtype)

    def _matvec(self, hessian: Array, vector: Array) -> Array:
        return self.datafit.gram_matvec(hessian, vector) if self.matrix_free else apply(hessian, vector)


def _twins(hessian: Float[Array, "k k B"]) -> Bool[Array, "k B"]:
    """Mark the columns that a float32 `hessian` can hardly tell from some other."""
    lengths = xp.sqrt(diagonal(hessian))
    return (xp.abs(hessian) > (1 - 1e-5) * lengths[:, None] * lengths[None]).sum(0) > 1


def fista(hessian_matvec: Callable[[Array], Array], prox: Prox, zero: Array, goal: Array | float) -> Array:
    """Run FISTA from a step of zero, for a Hessian of norm 1, until the KKT residual has fallen to `goal`."""

    def advance(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step, lead, age = state
        new = prox.apply(lead - hessian_matvec(lead), lead)
        return new, new + (age / (age + 3))[None] * (new - step), age + 1

    def check(state: tuple[Array, ...]) -> tuple[Array, ...]:
        step, lead, age = xp.fori_loop(0, STEPS_PER_CHECK - 1, advance, state[:3])
        new = prox.apply(lead - hessian_matvec(lead), lead)
        age = xp.where(((new - lead) * (new - step)).sum(0) < 0, 0, age)  # restart if momentum leads uphill
        unfinished = (xp.abs((new - lead) * prox.stiffness) > goal).any()
        return new, new + (age / (age + 3))[None] * (new - step), age + 1, unfinished, state[4] + 1

    state: tuple[Array, ...] = (zero, zero, zero[0], xp.asarray(True), xp.int32(0))
    return xp.while_loop(lambda state: state[3] & (state[4] < MAX_CHECKS), check, state)[0]
