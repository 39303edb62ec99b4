"""Restarted Newton steps for one hard problem.

As a fit moves, the rows that carry its curvature change, and a basis that was orthogonal stops being so. Each
restart makes a new one, takes some steps in it, and then looks for proof that the data are separated.
"""

import dataclasses
import math
from typing import NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float, Int
from jaxreg.design import SharedDesign
from jaxreg.design.scaling import Scaling, column_stats, for_each_class
from jaxreg.linalg.products import matmul
from jaxreg.models.families.base import ANY
from jaxreg.solvers import exponents, plan
from jaxreg.solvers.geometry.whitening import Whitening, whiten, whiten_wide
from jaxreg.solvers.methods.gradient_descent import descend
from jaxreg.solvers.methods.interior_point import solve_by_interior_point
from jaxreg.solvers.methods.least_squares import solve_least_squares
from jaxreg.solvers.methods.newton import Limits, Outcome, minimise
from jaxreg.solvers.methods.newton_step import NewtonStepper
from jaxreg.solvers.methods.proximal_newton import ProximalStepper
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.null_model import NullModel
from jaxreg.solvers.objective.penalised import (
    Objective,
    cold_start,
    intercepts,
    standard_bounds,
    standard_penalties,
    warm_start,
)
from jaxreg.solvers.precision import WORST_ERROR, is_resolved
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.separation import Margins, Separation, find_separation, margins_of

STEPS_PER_RESTART = 20
MAX_PROJECTIONS = 2000
MAX_LOG_STEP = 2.0  # the root mean square change in eta


class Run(NamedTuple):
    """How things stand at the end of a run of steps."""

    coef: Float[Array, "k 1"]  # in the user's units
    objective: Float[Array, ""]
    converged: Bool[Array, ""]
    resolved: Bool[Array, ""]  # within the dtype's precision
    finished: Bool[Array, ""]  # no further restart is needed, or would help
    n_steps: Int[Array, ""]
    direction: Float[Array, "k 1"]  # along which the data are separated, or zero
    nuisance: Float[Array, "1"] | None
    first_basis: Whitening | None  # made for the prior weights, which decide the rank; None under an L1 term


class Restarts(NamedTuple):
    problem: Problem
    design: Float[Array, "n k"]  # in the user's units
    datafit: Datafit
    null: NullModel
    scaling: Scaling  # by the prior weights
    free: Bool[Array, "k 1"]  # the unpenalised coefficients

    def run(self) -> Run:
        def unfinished(last: Run) -> Array:
            return ~last.finished & (self._steps_left(last) > 0)

        if self._one_run:
            return self._advance(self._beginning())
        return xp.while_loop(unfinished, self._advance, self._beginning())

    def held(self, end: Run) -> Bool[Array, "k 1"]:
        """Mark the coefficients that press against a bound."""
        if self.problem.bounds is None:
            return xp.full_like(self.free, False)
        datafit = self.datafit.given(end.nuisance).replace(design=SharedDesign(self._columns(self.scaling)))
        unit = self.null.curvature * self.null.magnitude
        return xp.abs(datafit.gradient(self.scaling.from_user(end.coef))) > (self.problem.tolerance * unit)[None]

    @property
    def _one_run(self) -> bool:
        return self.problem.family.quadratic or self.problem.family.box is not None or bool(self.problem.descent)

    def _beginning(self) -> Run:
        problem, dtype, k = self.problem, self.design.dtype, self.problem.n_coef
        starts = (start(problem, self.scaling, self.null) for start in (cold_start, warm_start))
        both = self.scaling.to_user(self.datafit.normalised(xp.hstack(list(starts))))
        cold, warm = self.datafit.value(both)
        start = xp.where((warm < cold) | (xp.isfinite(warm) & ~xp.isfinite(cold)), both[:, 1:], both[:, :1])
        if problem.family.eta_range != ANY and not problem.intercept and problem.bounds is None:
            start = self._into_range(start)

        basis = None
        if not problem.proximal:
            ridge = None if problem.l2 is None else problem.l2.T[: problem.n_columns]
            basis = xp.placeholder(lambda: self._whiten(self.design, self.datafit.weights, self.scaling, ridge))
        no, nowhere, nuisance = xp.asarray(False), xp.zeros((k, 1), dtype), self.datafit.family.nuisance
        return Run(start, xp.zeros((), dtype), no, no, no, xp.int32(0), nowhere, nuisance, basis)

    def _into_range(self, coef: Array) -> Array:
        """Find a start with a finite loss, where no intercept offers one, by alternating projections."""
        datafit, level = self.datafit, self.null.eta[0]
        low, high = self.problem.family.eta_range
        columns = self._columns(self.scaling)
        basis = whiten(columns, datafit.weights, self.scaling).to_standard
        inverse = self.scaling.to_user(matmul(basis, matmul(columns * datafit.weights, basis).T))

        def project(state: tuple[Array, Array]) -> tuple[Array, Array]:
            eta = datafit.eta(state[0])
            inside = xp.clip(eta, xp.where(low == 0, level, low), xp.where(high < xp.inf, level, high))
            return state[0] + 1.9 * matmul(inverse, inside - eta), state[1] + 1

        def outside(state: tuple[Array, Array]) -> Array:
            return ~xp.isfinite(datafit.value(state[0])[0]) & (state[1] < MAX_PROJECTIONS)

        return xp.while_loop(outside, project, (coef, xp.int32(0)))[0]

    def _advance(self, last: Run) -> Run:
        first, limits = last.n_steps == 0, self._limits(last)
        if last.first_basis is None:
            scaling, objective, outcome = self._proximal_steps(last, limits)
            first_basis, rank_lost = None, xp.asarray(False)
        else:
            scaling, objective, outcome, basis = self._newton_steps(last, limits)
            first_basis = xp.pick(first, basis, last.first_basis)
            # A direction that the working weights lost was not solved for. A wide basis has spare ones.
            rank_lost = (basis.kept.sum() < first_basis.kept.sum()) & (not plan.is_wide(self.problem))
        coef = xp.where(rank_lost, last.coef, scaling.to_user(objective.standard(outcome.coef)))
        step = scaling.to_user(objective.standard(outcome.step))
        condition = outcome.condition[0]
        converged = outcome.converged[0] & (condition <= self._greatest_condition)

        unreliable = ~(condition <= limits.max_condition)
        at_once = ~first & ~converged & (outcome.n_steps[0] == 1) & (limits.max_steps > 1)
        disagrees = last.converged & ~self._agree(coef, last.coef, limits)
        stuck = rank_lost | (unreliable if self._one_run else at_once) | disagrees
        resolved = ~stuck & is_resolved(*self._sensitivity(objective, outcome.coef, xp.where(converged, condition, 1)))

        direction = last.direction
        if not self.problem.firth and (margins := margins_of(self.design, self.datafit, self.problem.intercept)):
            none = Separation(direction, xp.asarray(False))
            at_ease = converged & first & (condition <= self._fair_condition)
            found = xp.cond(at_ease, lambda: none, lambda: self._separation(margins, coef, step))
            # After a proof, one more restart may bring the finite coefficients nearer to their limits.
            stuck = stuck | (direction.any() | (found.direction.any() & found.settled))
            direction = xp.where(found.direction.any(), found.direction, direction)
        # In float32, rounding can matter where no condition number shows it. So a second run must agree.
        finished = stuck | (converged & (last.converged | (coef.dtype == xp.float64)))
        n_steps, value = last.n_steps + outcome.n_steps[0], outcome.objective[0]
        return Run(coef, value, converged, resolved, finished, n_steps, direction, outcome.nuisance, first_basis)

    @property
    def _fair_condition(self) -> float:
        return float(xp.finfo(self.design.dtype).eps) ** exponents.TRUSTED_CONDITION

    @property
    def _greatest_condition(self) -> float:
        """Beyond this condition number of the Hessian, a fresh basis must confirm a converged fit."""
        if self._one_run or self.problem.proximal:
            return math.inf
        if self.problem.family.n_predictors > 1:  # No basis may be good, but rounding must not be what holds the fit.
            return 1 / (16 * self.problem.n_coef * float(xp.finfo(self.design.dtype).eps))
        return self._fair_condition

    def _agree(self, coef: Array, other: Array, limits: Limits) -> Array:
        """Tell whether two fits have the same standard slopes, to within the worst error that is allowed."""
        slopes, others = (xp.where(intercepts(self.problem), 0, self.scaling.from_user(own)) for own in (coef, other))
        scale = xp.maximum(xp.abs(slopes).max(), 1e-3 * self.null.spread[0])
        return xp.abs(slopes - others).max() <= xp.maximum(WORST_ERROR / 2, 2 * limits.tol[0]) * scale

    def _sensitivity(self, objective: Objective, coef: Array, condition: Array) -> tuple[Array, Array]:
        """Return the factor by which the basis amplifies rounding, and the Hessian's condition number.

        A penalty's active columns may be collinear. If they are only nearly so, their coefficients are huge.
        """
        collinear, size = xp.isinf(condition), xp.abs(coef).max() / self.null.magnitude[0]
        greatest = 1 / (64 * xp.finfo(coef.dtype).eps)
        return objective.amplification * xp.where(collinear, xp.fmax(size, 1), 1), xp.minimum(condition, greatest)

    def _reweighted(self, last: Run) -> tuple[Scaling, Array, Array]:
        """Return a run's scaling, normalised IRLS weights and mean curvature. The first uses the prior weights."""
        datafit = self.datafit.given(last.nuisance)
        if self._one_run:
            level = 1 / self.null.spread[0] if datafit.family.box else xp.ones((), self.design.dtype)
            return self.scaling, datafit.weights, level
        working = datafit.per_row(datafit.curvatures(last.coef))
        level = xp.where(xp.isfinite(working.sum()) & (working.sum() > 0), working.sum(), 1)
        norm_weights = working / level + xp.finfo(level.dtype).eps ** exponents.MIN_WORKING_WEIGHT * datafit.weights
        norm_weights = xp.where(last.n_steps == 0, datafit.weights, norm_weights)
        return column_stats(self.design, norm_weights, self.problem.intercept), norm_weights, level

    def _proximal_steps(self, last: Run, limits: Limits) -> tuple[Scaling, Objective, Outcome]:
        """An L1 term must stay separable, so these columns are only standardised."""
        problem, (scaling, _, _) = self.problem, self._reweighted(last)
        l1, l2 = standard_penalties(problem, scaling, self.scaling.spread)
        bounds = standard_bounds(problem, scaling)
        constant = problem.per_class(scaling.constant)
        if bounds is None:  # a penalty keeps a constant column inactive
            l1 = xp.where(constant, 1, xp.zeros_like(last.coef) if l1 is None else l1)
        datafit = self.datafit.given(last.nuisance).replace(design=SharedDesign(self._columns(scaling)))
        objective = Objective(problem, datafit, l1, l2, bounds)
        start = scaling.from_user(last.coef)
        start = start if bounds is None else xp.clip(start, *bounds)
        if problem.descent:
            return scaling, objective, descend(objective, problem.descent, start, self.null, limits)
        if problem.family.box:
            return scaling, objective, solve_by_interior_point(objective, start, self.null, limits, exact=True)
        stepper = ProximalStepper(objective, datafit, problem.matrix_free, exact=True)
        start = self._sharpened(objective, start, last.n_steps == 0)
        outcome = minimise(objective, stepper, start, self.null, limits, searching=not problem.family.quadratic)
        return scaling, objective, outcome

    def _newton_steps(self, last: Run, limits: Limits) -> tuple[Scaling, Objective, Outcome, Whitening]:
        problem, first = self.problem, last.n_steps == 0
        datafit = self.datafit.given(last.nuisance)
        scaling, norm_weights, level = self._reweighted(last)
        columns = self._columns(scaling)
        _, l2 = standard_penalties(problem, scaling, self.scaling.spread)
        basis = self._whiten(columns, norm_weights, scaling, None if l2 is None else l2[: problem.n_columns] / level)
        datafit = datafit.replace(design=SharedDesign(matmul(columns, basis.to_standard)))
        n_classes = problem.family.n_predictors
        rotation = SharedDesign(for_each_class(basis.to_standard, n_classes))
        pinned = xp.tile(~basis.kept[:, None], (n_classes, 1))
        objective = Objective(problem, datafit, None, l2, None, rotation, basis.amplification, pinned)
        if problem.family.quadratic:
            return scaling, objective, solve_least_squares(objective, self.null, limits), basis

        start = matmul(for_each_class(basis.from_standard, n_classes), scaling.from_user(last.coef))
        if problem.family.box:
            outcome = solve_by_interior_point(objective, start, self.null, limits, exact=True)
            return scaling, objective, outcome, basis
        if n_classes == 1:
            # The columns may absorb an offset, or stand in for the intercept: try the nearest to a constant eta.
            guess = datafit.family.first_guess(datafit.y)
            eta = self.null.eta[None] if guess is None else guess
            other = datafit.design.rmatvec(norm_weights * (eta - datafit.offset))
            if guess is None:
                other = objective.better(start, other)
            else:
                other = xp.where(xp.isfinite(datafit.value(other))[None], other, start)
            start = xp.where(first, other, start)
        # Under a log link, a long step can lower the loss and yet land where it has no curvature left to steer by.
        family = datafit.family
        reach = MAX_LOG_STEP if family.link == "log" and (family.indefinite or family.estimates) else None
        stepper = NewtonStepper(objective, datafit, reach=reach, joint=family.estimates)
        start = self._sharpened(objective, start, first)
        outcome = minimise(objective, stepper, start, self.null, limits, searching=True)
        return scaling, objective, outcome, basis

    def _sharpened(self, objective: Objective, start: Array, first: Array) -> Array:
        """A barely smoothed kink is too hard for Newton's method to find, so start from the fit to the sharp one."""
        problem, sharp = self.problem, objective.datafit.family.sharpened()
        if sharp is None or problem.bounds is not None or problem.groups is not None or problem.matrix_free:
            return start
        kinked = dataclasses.replace(objective, datafit=objective.datafit.replace(family=sharp))
        limits = Limits(problem.tolerance, problem.max_steps[0], math.inf)

        def better() -> Array:
            sharp_fit = solve_by_interior_point(kinked, start, self.null, limits, exact=True)
            return objective.better(start, sharp_fit.coef)

        return xp.cond(first, better, lambda: start)

    def _whiten(self, columns: Array, norm_weights: Array, scaling: Scaling, ridge: Array | None) -> Whitening:
        if ridge is not None and plan.is_wide(self.problem):
            return whiten_wide(columns, norm_weights, ridge)
        return whiten(columns, norm_weights, scaling, ridge)

    def _separation(self, margins: Margins, coef: Array, step: Array) -> Separation:
        low, high = (-math.inf, math.inf) if self.problem.bounds is None else (own.T for own in self.problem.bounds)
        free = self.free & (coef > low) & (coef < high)
        return find_separation(margins, coef, step, free & (high == math.inf), free & (low == -math.inf))

    def _columns(self, scaling: Scaling) -> Array:
        return xp.where(self.datafit.weights > 0, scaling.rows(self.design), 0)

    def _steps_left(self, last: Run) -> Array:
        return self.problem.max_steps[0] - last.n_steps.astype(self.design.dtype)

    def _limits(self, last: Run) -> Limits:
        problem, left = self.problem, self._steps_left(last)
        max_condition = float(xp.finfo(self.design.dtype).eps) ** exponents.RESTART_CONDITION
        if problem.family.n_predictors > 1 or problem.family.box:
            # No weighting of the rows can whiten every pair of classes at once, or an interior point's every step.
            max_condition = math.inf
        if problem.proximal:  # only float64 can tell collinear columns, which are allowed, from nearly collinear ones
            max_condition = math.inf if self.design.dtype == xp.float64 else max_condition / 4
        return Limits(problem.tolerance, left if self._one_run else xp.minimum(left, STEPS_PER_RESTART), max_condition)
