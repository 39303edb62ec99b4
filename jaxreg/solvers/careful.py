"""The thorough path: one problem, at full precision, in its own orthogonal basis, with a cause for any failure."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg.linalg.products import SharedDesign, matmul
from jaxreg.models.families import ANY
from jaxreg.solvers.basis import Whitening, is_intercept, shift_intercept, standardise_exactly, whiten
from jaxreg.solvers.least_squares import solve_least_squares
from jaxreg.solvers.newton import Limits, Stepper, minimise
from jaxreg.solvers.objective import Objective, Response, Rows, cold_start, standard_penalties, summarise, warm_start
from jaxreg.solvers.precision import is_resolved
from jaxreg.solvers.problem import Problem, Solution, Status
from jaxreg.solvers.proximal import ProximalStepper
from jaxreg.solvers.rank import NullSpace, outward, separating_direction
from jaxreg.solvers.smooth import NewtonStepper

STEPS_PER_ROUND = 20


def solve_carefully(problem: Problem) -> Solution:
    """Solve a batch of one."""
    family, weights = problem.family, problem.weights.T
    counted = weights != 0
    design = jnp.where(counted, problem.design()[0].T, 0)
    y, offset = jnp.where(counted, problem.y.T, family.typical_mean), jnp.where(counted, problem.offset.T, 0)
    valid = family.in_support(y).all() & jnp.isfinite(offset).all() & jnp.isfinite(design).all() & counted.any()
    for numbers in (weights, problem.l1, problem.l2):
        if numbers is not None:
            valid &= (jnp.isfinite(numbers) & (numbers >= 0)).all()

    weights /= weights.max()
    rows = Rows(family, SharedDesign(design), y, weights / weights.sum(), offset, jnp.ones(1, y.dtype))
    return lax.cond(valid, lambda: _solve(problem, rows), lambda: Solution.failed(problem, Status.INVALID_INPUT))


class _Round(NamedTuple):
    """The end of some Newton steps in one basis."""

    coef: Array  # (k, 1), in the user's units
    objective: Array
    converged: Array
    resolved: Array
    stuck: Array  # another round would not help
    n_steps: Array
    direction: Array  # along which the data are separated, or zero
    first_basis: Whitening | None


def _solve(problem: Problem, rows: Rows) -> Solution:
    family, intercept, design = problem.family, problem.intercept, rows.design.rows
    rows, response = summarise(rows, rows.weights, intercept)
    at_edge = ~jnp.isfinite(response.intercept + response.magnitude)
    typical = family.functions.eta(jnp.full(1, family.typical_mean, design.dtype))
    fallback = Response(response.level, typical, *[jnp.ones_like(typical)] * 4)
    response = jax.tree.map(lambda usual, other: jnp.where(at_edge, other, usual), response, fallback)

    scaling = standardise_exactly(design, rows.weights, intercept)
    penalties = [part for part in standard_penalties(problem, scaling, scaling.spread) if part is not None]
    free = sum(penalties, jnp.zeros_like(scaling.scale)) == 0

    def advance(last: _Round) -> _Round:
        return _round(problem, rows, response, scaling.spread, free, last)

    def unfinished(last: _Round) -> Array:
        return ~last.converged & ~last.stuck & ~last.direction.any() & (last.n_steps.astype(design.dtype) < problem.max_steps[0])

    k, zero, no = problem.n_coef, jnp.zeros((), design.dtype), jnp.asarray(False)
    r = k if problem.l2 is not None else min(problem.n_rows, k)
    blank = Whitening(*(jnp.zeros(shape, design.dtype) for shape in [(k, r), (r, k), (k, r)]), jnp.zeros(r, bool))
    starts = jnp.hstack([cold_start(problem, response), warm_start(problem, scaling, response)])
    values = rows.value(rows.design.times(scaling.to_user(starts)))
    start = scaling.to_user(jnp.where(values[1] < values[0], starts[:, 1:], starts[:, :1]))
    end = _Round(start, zero, no, no, no, jnp.int32(0), jnp.zeros_like(start), None if problem.proximal else blank)
    end = advance(end) if family.quadratic else lax.while_loop(unfinished, advance, end)

    def without_null_space(space: NullSpace) -> tuple[Array, Array]:
        deficient = space.whitening.kept.sum() < space.free.sum()
        return lax.cond(
            deficient,
            lambda: (space.shortest(end.coef, problem.standardize), space.generic_direction()),
            lambda: (end.coef, jnp.zeros_like(end.coef)),
        )

    if end.first_basis is not None:
        coef, null_vector = without_null_space(NullSpace(scaling, end.first_basis, jnp.ones_like(free)))
    else:
        coef, null_vector = lax.cond(
            (free & ~is_intercept(k, intercept)).any(),
            lambda: without_null_space(NullSpace.of(design, rows.weights, free, intercept)),
            lambda: (end.coef, jnp.zeros_like(end.coef)),
        )

    on_edge = rows.reaches_edge(rows.design.times(end.coef))[0] if family.eta_range != ANY else no
    coef = shift_intercept(coef, response.level) if intercept else coef
    causes = {
        Status.BOUNDARY: on_edge,
        Status.SEPARATED: end.direction.any(),
        Status.ILL_CONDITIONED: ~end.resolved | ~jnp.isfinite(coef).all(),
        Status.NOT_CONVERGED: ~end.converged,
    }
    status = jnp.select(list(causes.values()), [jnp.int32(cause.value) for cause in causes], jnp.int32(Status.OK.value))
    coef = jnp.where(end.direction == 0, coef, end.direction * jnp.inf)
    return Solution(coef.T, end.objective[None], status[None], end.n_steps[None], null_vector.T)


def _round(problem: Problem, rows: Rows, response: Response, spread: Array, free: Array, last: _Round) -> _Round:
    """Take Newton steps in a basis made for the rows that carry the curvature now, then look for separation."""
    family, intercept, design, first = problem.family, problem.intercept, rows.design.rows, last.n_steps == 0
    share, level = rows.weights, jnp.ones((), design.dtype)
    if not family.quadratic:
        working = rows.curvatures(rows.design.times(last.coef))
        level = jnp.where(jnp.isfinite(working.sum()) & (working.sum() > 0), working.sum(), 1)
        # The first basis is made for the prior weights, since those decide the rank.
        share = jnp.where(first | problem.proximal, share, working / level + jnp.finfo(level.dtype).eps ** 2 * share)
    scaling = standardise_exactly(design, share, intercept)
    columns = jnp.where(rows.weights > 0, scaling.rows(design), 0)
    l1, l2 = standard_penalties(problem, scaling, spread)
    start, first_basis = scaling.from_user(last.coef), last.first_basis

    stepper: Stepper
    if first_basis is None:
        l1 = jnp.where(scaling.constant, 1, 0 * scaling.scale if l1 is None else l1)  # which keeps them inactive
        objective = Objective(rows._replace(design=SharedDesign(columns)), l1, l2, intercept)
        stepper = ProximalStepper(objective, objective.rows, problem.matrix_free, exact=True)
    else:
        whitening = whiten(columns, share, scaling, None if l2 is None else l2 / level)
        first_basis = jax.tree.map(lambda new, old: jnp.where(first, new, old), whitening, first_basis)
        rotated = rows._replace(design=SharedDesign(matmul(columns, whitening.to_standard)))
        objective = Objective(rotated, l1, l2, intercept, SharedDesign(whitening.to_standard), whitening.amplification, ~whitening.kept[:, None])
        start = matmul(whitening.from_standard, start)
        if not intercept:  # get as near to a constant eta as the columns allow
            start = jnp.where(first, rotated.design.transposed_times(share * response.intercept[None]), start)
        stepper = NewtonStepper(objective, design.dtype)

    left = problem.max_steps[0] - last.n_steps.astype(design.dtype)
    max_condition = float(jnp.finfo(design.dtype).eps) ** -0.5
    if problem.proximal:  # only float64 can tell collinear columns, which are allowed, from nearly collinear ones
        max_condition = math.inf if design.dtype == jnp.float64 else max_condition / 4
    limits = Limits(problem.tol, left if family.quadratic else jnp.minimum(left, STEPS_PER_ROUND), max_condition)
    if family.quadratic and not problem.proximal:
        outcome = solve_least_squares(objective, response, limits)
    else:
        outcome = minimise(objective, stepper, start, response, limits)
    coef, converged = scaling.to_user(objective.standard(outcome.coef)), outcome.converged[0]
    step = scaling.to_user(objective.standard(outcome.step))
    resolved = is_resolved(objective.amplification, jnp.where(converged, outcome.condition[0], 1))
    stuck = ~first & ~converged & (outcome.n_steps[0] == 1) & (left > 1)
    if family.quadratic:
        stuck = ~(outcome.condition[0] <= max_condition)
    if first_basis is not None:  # a direction that the working weights lost was not solved for
        lost = whitening.kept.sum() < first_basis.kept.sum()
        coef, stuck = jnp.where(lost, last.coef, coef), stuck | lost

    # A basis for the working weights hardly sees rows that have run off into a tail. A step must be small for them too.
    converged &= first | (jnp.abs(step * spread).max() <= 1e-3 * jnp.abs(coef * spread).max() + 1e-6 * response.spread[0])
    direction = jnp.zeros_like(coef)
    if math.isfinite(family.functions.asymptotes[0]):
        pull = outward(family, rows.y, rows.weights)
        # If the fit itself has every row on its own side, it is a better witness than the last step.
        complete = free.all() & ((pull * rows.design.times(coef) > 1e-3) | (rows.weights == 0)).all()
        witness = jnp.where(complete, coef, step)
        direction = lax.cond(
            converged & first,
            lambda: direction,
            lambda: separating_direction(design, rows.weights, pull, witness, free, intercept),
        )
    n_steps = last.n_steps + outcome.n_steps[0]
    return _Round(coef, outcome.objective[0], converged, resolved & ~stuck, stuck, n_steps, direction, first_basis)
