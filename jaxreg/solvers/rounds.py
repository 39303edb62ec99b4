"""Newton steps for one hard problem, in rounds.

As a fit moves, the rows that carry its curvature change, and a basis that was orthogonal stops being so. Each
round makes a new one, takes some steps in it, and then looks for proof that the data are separated.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg.linalg.products import SharedDesign, matmul
from jaxreg.solvers.basis import Scaling, standardise_exactly
from jaxreg.solvers.least_squares import solve_least_squares
from jaxreg.solvers.newton import Limits, Outcome, minimise
from jaxreg.solvers.objective import Objective, Response, cold_start, standard_penalties, warm_start
from jaxreg.solvers.precision import is_resolved
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.proximal import ProximalStepper
from jaxreg.solvers.rank import outward, separating_direction
from jaxreg.solvers.rows import Rows
from jaxreg.solvers.smooth import NewtonStepper
from jaxreg.solvers.whitening import Whitening, whiten, whiten_wide

STEPS_PER_ROUND = 20


class Round(NamedTuple):
    """How things stand at the end of a round."""

    coef: Array  # (k, 1), in the user's units
    objective: Array
    converged: Array
    resolved: Array  # within the dtype's precision
    stuck: Array  # another round would not help
    n_steps: Array
    direction: Array  # along which the data are separated, or zero
    first_basis: Whitening | None  # made for the prior weights, which decide the rank; None under an L1 term


class Rounds(NamedTuple):
    problem: Problem
    design: Array  # (n, k), in the user's units
    rows: Rows
    response: Response
    scaling: Scaling  # by the prior weights
    free: Array  # (k, 1): the unpenalised coefficients

    def run(self) -> Round:
        def unfinished(last: Round) -> Array:
            return ~(last.converged | last.stuck | last.direction.any()) & (self._steps_left(last) > 0)

        if self.problem.family.quadratic:
            return self._advance(self._beginning())
        return lax.while_loop(unfinished, self._advance, self._beginning())

    def _beginning(self) -> Round:
        problem, dtype, k = self.problem, self.design.dtype, self.problem.n_coef
        starts = cold_start(problem, self.response), warm_start(problem, self.scaling, self.response)
        both = self.scaling.to_user(jnp.hstack(starts))
        cold, warm = self.rows.value_and_gradient(both)[0]
        start = jnp.where(warm < cold, both[:, 1:], both[:, :1])

        basis = None
        if not problem.proximal:
            ridge = None if problem.l2 is None else problem.l2.T
            shapes = jax.eval_shape(self._whiten, self.design, self.rows.weights, self.scaling, ridge)
            basis = jax.tree.map(jnp.zeros_like, shapes)
        no = jnp.asarray(False)
        return Round(start, jnp.zeros((), dtype), no, no, no, jnp.int32(0), jnp.zeros((k, 1), dtype), basis)

    def _advance(self, last: Round) -> Round:
        first, limits = last.n_steps == 0, self._limits(last)
        if last.first_basis is None:
            scaling, objective, outcome = self._proximal_steps(last, limits)
            first_basis, lost = None, jnp.asarray(False)
        else:
            scaling, objective, outcome, basis = self._newton_steps(last, limits)
            first_basis = jax.tree.map(lambda new, old: jnp.where(first, new, old), basis, last.first_basis)
            # A direction that the working weights lost was not solved for. A wide basis has spare ones.
            lost = (basis.kept.sum() < first_basis.kept.sum()) & (not self.problem.wide)
        coef = jnp.where(lost, last.coef, scaling.to_user(objective.standard(outcome.coef)))
        step, converged = scaling.to_user(objective.standard(outcome.step)), outcome.converged[0]

        unsound = ~(outcome.condition[0] <= limits.max_condition)
        at_once = ~first & ~converged & (outcome.n_steps[0] == 1) & (limits.max_steps > 1)
        stuck = lost | (unsound if self.problem.family.quadratic else at_once)
        resolved = ~stuck & is_resolved(objective.amplification, jnp.where(converged, outcome.condition[0], 1))

        # A later basis hardly sees rows that have run off into a tail. The step must be small for them too.
        size, scale = (jnp.abs(each * self.scaling.spread).max() for each in (step, coef))
        converged &= first | (size <= 1e-3 * scale + 1e-6 * self.response.spread[0])
        direction = last.direction
        if math.isfinite(self.problem.family.functions.asymptotes[0]):
            direction = lax.cond(converged & first, lambda: last.direction, lambda: self._separation(coef, step))
        n_steps = last.n_steps + outcome.n_steps[0]
        return Round(coef, outcome.objective[0], converged, resolved, stuck, n_steps, direction, first_basis)

    def _proximal_steps(self, last: Round, limits: Limits) -> tuple[Scaling, Objective, Outcome]:
        """An L1 term must stay separable, so these columns are only standardised."""
        problem, scaling = self.problem, self.scaling
        l1, l2 = standard_penalties(problem, scaling, scaling.spread)
        l1 = jnp.where(scaling.constant, 1, 0 * scaling.scale if l1 is None else l1)  # which keeps them inactive
        rows = self.rows._replace(design=SharedDesign(self._columns(scaling)))
        objective = Objective(rows, l1, l2, problem.intercept)
        stepper = ProximalStepper(objective, rows, problem.matrix_free, exact=True)
        return scaling, objective, minimise(objective, stepper, scaling.from_user(last.coef), self.response, limits)

    def _newton_steps(self, last: Round, limits: Limits) -> tuple[Scaling, Objective, Outcome, Whitening]:
        problem, first = self.problem, last.n_steps == 0
        scaling, share, level = self.scaling, self.rows.weights, jnp.ones((), self.design.dtype)
        if not problem.family.quadratic:
            working = self.rows.curvatures(last.coef)
            level = jnp.where(jnp.isfinite(working.sum()) & (working.sum() > 0), working.sum(), 1)
            share = jnp.where(first, share, working / level + jnp.finfo(level.dtype).eps ** 2 * share)
            scaling = standardise_exactly(self.design, share, problem.intercept)

        columns, (_, l2) = self._columns(scaling), standard_penalties(problem, scaling, self.scaling.spread)
        basis = self._whiten(columns, share, scaling, None if l2 is None else l2 / level)
        rows = self.rows._replace(design=SharedDesign(matmul(columns, basis.to_standard)))
        rotation, pinned = SharedDesign(basis.to_standard), ~basis.kept[:, None]
        objective = Objective(rows, None, l2, problem.intercept, rotation, basis.amplification, pinned)
        if problem.family.quadratic:
            return scaling, objective, solve_least_squares(objective, self.response, limits), basis

        start = matmul(basis.from_standard, scaling.from_user(last.coef))
        # The columns may absorb an offset, or stand in for the intercept: try the nearest to a constant eta.
        level_start = rows.design.transposed_times(share * (self.response.eta[None] - rows.offset))
        start = jnp.where(first, objective.better(start, level_start), start)
        outcome = minimise(objective, NewtonStepper(objective, rows), start, self.response, limits)
        return scaling, objective, outcome, basis

    def _whiten(self, columns: Array, share: Array, scaling: Scaling, ridge: Array | None) -> Whitening:
        if ridge is not None and self.problem.wide:
            return whiten_wide(columns, share, ridge)
        return whiten(columns, share, scaling, ridge)

    def _separation(self, coef: Array, step: Array) -> Array:
        rows = self.rows
        pull = outward(rows.family, rows.y, rows.weights)
        # If the fit itself has every row on its own side, it is a better witness than the last step.
        complete = self.free.all() & ((pull * matmul(self.design, coef) > 1e-3) | (rows.weights == 0)).all()
        witness = jnp.where(complete, coef, step)
        return separating_direction(self.design, rows.weights, pull, witness, self.free, self.problem.intercept)

    def _columns(self, scaling: Scaling) -> Array:
        return jnp.where(self.rows.weights > 0, scaling.rows(self.design), 0)

    def _steps_left(self, last: Round) -> Array:
        return self.problem.max_steps[0] - last.n_steps.astype(self.design.dtype)

    def _limits(self, last: Round) -> Limits:
        problem, left = self.problem, self._steps_left(last)
        max_condition = float(jnp.finfo(self.design.dtype).eps) ** -0.5
        if problem.proximal:  # only float64 can tell collinear columns, which are allowed, from nearly collinear ones
            max_condition = math.inf if self.design.dtype == jnp.float64 else max_condition / 4
        return Limits(
            problem.tol, left if problem.family.quadratic else jnp.minimum(left, STEPS_PER_ROUND), max_condition
        )
