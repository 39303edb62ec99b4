"""The fast path: a whole tile at once, mostly in float32. It never explains a failure, and never hides one.

Whatever is out of the ordinary, from a NaN to a collinear column, comes back as `NOT_CONVERGED`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array
from jaxreg.linalg.products import MAX_UNROLLED, generic_vector, matmul
from jaxreg.models.families import ANY
from jaxreg.solvers.basis import is_intercept, shift_intercept
from jaxreg.solvers.frames import Frame, own_frame
from jaxreg.solvers.least_squares import solve_least_squares
from jaxreg.solvers.newton import Limits, Outcome, Stepper, minimise
from jaxreg.solvers.objective import Objective, Response, standard_penalties, summarise, unpenalised, warm_start
from jaxreg.solvers.precision import is_resolved
from jaxreg.solvers.problem import Problem, Solution, Status
from jaxreg.solvers.proximal import ProximalStepper
from jaxreg.solvers.rows import Rows
from jaxreg.solvers.smooth import NewtonStepper, Reuse

MAX_NEWTON_STEPS = 25
MAX_PROXIMAL_STEPS = 100


class _Columns(NamedTuple):
    """The columns as each member's own rows hold them. All are (k, B)."""

    spread: Array
    sound: Array  # whether the spread survived being taken from shared moments
    lost: Array  # zero on every row that the member weights


def solve_quickly(problem: Problem, frame: Frame | None) -> Solution:
    """Solve a tile, in the frame of its shared X or, given None, in one for each member."""
    frame = frame or own_frame(problem)
    rows, response = summarise(_checked_rows(problem, frame), frame.share, problem.intercept)
    columns = _own_columns(problem, frame, rows)
    l1, l2 = standard_penalties(problem, frame.scaling, columns.spread)
    free = unpenalised(frame.scaling, l1, l2)

    inert = frame.scaling.constant | columns.lost | is_intercept(problem.n_coef, problem.intercept)
    ordinary = (columns.sound | inert) & jnp.isfinite(frame.scaling.scale)
    for strength in (l1, l2):
        ordinary &= True if strength is None else strength >= 0
    if problem.proximal:  # which would not notice if unpenalised columns were collinear
        ordinary &= ~free | inert
    ordinary = ordinary.all(0) & jnp.isfinite(response.intercept + response.magnitude)

    # A lost column has no spread and so no penalty. Any penalty holds it at 0, and changes nothing else.
    l1 = None if l1 is None else jnp.where(columns.lost, (response.curvature * response.magnitude)[None], l1)
    l2 = None if l2 is None else jnp.where(columns.lost, 1, l2)
    objective = _objective(problem, frame, rows, l1, l2)
    outcome = _minimise(problem, frame, objective, response, ordinary)
    coef, null_vector = _to_user(problem, frame, columns, objective.standard(outcome.coef), free)
    coef = shift_intercept(coef, response.level) if problem.intercept else coef

    settled = ordinary & outcome.converged & is_resolved(objective.amplification, outcome.condition)
    settled &= jnp.isfinite(coef.sum(0))
    if problem.family.eta_range != ANY:
        settled &= ~rows.reaches_edge(outcome.coef)
    status = jnp.where(settled, Status.OK.value, Status.NOT_CONVERGED.value).astype(jnp.int32)
    solution = Solution(coef.T, outcome.objective, status, outcome.n_steps, null_vector.T)
    return Solution(*(jnp.broadcast_to(part, (problem.size, *part.shape[1:])) for part in solution))


def _checked_rows(problem: Problem, frame: Frame) -> Rows:
    """The rows, where a bad value is NaN for the members that weight it and harmless for the others."""
    family, axis = problem.family, frame.design.row_axis
    shares = problem.weights * (1 / jnp.abs(problem.weights.sum(1, keepdims=True)))
    y, weights, offset = (part.T if axis == 0 else part for part in (problem.y, shares, problem.offset))
    usable = family.in_support(y) & jnp.isfinite(offset) & (True if frame.blanked is None else ~frame.blanked)
    y, offset = jnp.where(family.in_support(y), y, family.typical_mean), jnp.where(jnp.isfinite(offset), offset, 0)
    spoilt = (weights < 0) | (~usable & (weights != 0))
    # The NaN goes in whichever array is the members' own already.
    if weights.shape == spoilt.shape:
        weights = jnp.where(spoilt, jnp.nan, weights)
    else:
        y = jnp.where(spoilt, jnp.nan, y)
    return Rows(family, frame.design, y, weights, offset)


def _own_columns(problem: Problem, frame: Frame, rows: Rows) -> _Columns:
    if frame.powers is None or frame.sparse is None:
        return _Columns(frame.scaling.spread, np.ones((1, 1), bool), np.zeros((1, 1), bool))
    mean, square = jnp.split(matmul(frame.powers, rows.weights), 2)
    variance = square - mean * mean
    sound = variance > jnp.finfo(problem.dtype).eps ** 0.25 * square
    lost = (square == 0) & frame.sparse & (frame.aliases is None)
    return _Columns(frame.scaling.scale * jnp.sqrt(jnp.maximum(variance, 0)), sound, lost)


def _objective(problem: Problem, frame: Frame, rows: Rows, l1: Array | None, l2: Array | None) -> Objective:
    pinned = frame.scaling.constant if frame.aliases is None else frame.scaling.constant | frame.aliases.dropped
    if frame.rotation is None:
        return Objective(rows, l1, l2, problem.intercept, pinned=pinned)
    return Objective(rows, l1, l2, problem.intercept, frame.rotation.to_standard, frame.rotation.amplification, pinned)


def _minimise(problem: Problem, frame: Frame, objective: Objective, response: Response, ordinary: Array) -> Outcome:
    rows, rough = objective.rows, None
    if frame.rough is not None:
        rough = Rows(rows.family, frame.rough, *(part.astype(jnp.float32) for part in rows[2:]))
    dtype = (rough or rows).y.dtype
    max_steps = jnp.minimum(problem.max_steps.min(), MAX_PROXIMAL_STEPS if problem.proximal else MAX_NEWTON_STEPS)
    limits = Limits(problem.tol, max_steps, float(jnp.finfo(dtype).eps) ** -0.65)

    stepper: Stepper
    if problem.proximal:
        # A Hessian for each member is better while it is small, unless they would all be the same.
        same = rows.family.quadratic and len(problem.weights) == 1
        pooled = rows.design.row_axis == 0 and not problem.matrix_free and (same or problem.n_coef > MAX_UNROLLED)
        stepper = ProximalStepper(objective, rough or rows, problem.matrix_free, pooled)
    elif rows.family.quadratic:
        return solve_least_squares(objective, response, limits)
    elif rough is None:
        stepper = NewtonStepper(objective, rows)
    else:
        cold = jnp.isnan(problem.start[:, -1]) & problem.intercept
        level = frame.rotation and frame.rotation.curvature
        guess = None if level is None else jnp.where(level > 0, level, response.curvature)
        stepper = NewtonStepper(objective, rough, Reuse(frame.row_length, guess, jnp.where(cold, response.skew, 0)))

    start = warm_start(problem, frame.scaling, response)
    start = start if frame.rotation is None else matmul(frame.rotation.from_standard, start)
    start = jnp.broadcast_to(jnp.where(ordinary[None], start, jnp.nan), (problem.n_coef, problem.size))
    return minimise(objective, stepper, start, response, limits, rough)


def _to_user(problem: Problem, frame: Frame, columns: _Columns, standard: Array, free: Array) -> tuple[Array, Array]:
    """The coefficients of least norm, and a generic direction that the data leave open."""
    scaling, generic = frame.scaling, generic_vector(problem.n_coef, problem.dtype)
    if frame.aliases is not None:
        unit = (columns.spread if problem.standardize else 1) / scaling.scale
        return scaling.to_user(frame.aliases.shortest(standard, unit)), frame.aliases.null_vector
    null_vector = scaling.to_user(jnp.where(free & scaling.constant, generic, 0))
    return jnp.where(columns.lost, 0, scaling.to_user(standard)), jnp.where(columns.lost, generic, null_vector)
