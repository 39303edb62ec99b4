"""The fast path: a whole tile at once, mostly in float32. It never explains a failure, and never hides one.

Whatever is out of the ordinary, from a NaN to a collinear column, comes back as `NOT_CONVERGED`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.arrays import Array
from jaxreg.linalg.designs import LongDesign
from jaxreg.linalg.inverse import diagonal, identity_like, invert
from jaxreg.linalg.products import MAX_UNROLLED, apply, generic_vector, matmul
from jaxreg.models.families.base import ANY
from jaxreg.models.families.classical import Gaussian
from jaxreg.solvers.frames import Frame, own_frame
from jaxreg.solvers.geometry.basis import by_class
from jaxreg.solvers.methods.interior import solve_by_interior_point
from jaxreg.solvers.methods.least_squares import solve_least_squares
from jaxreg.solvers.methods.newton import Limits, Outcome, Stepper, minimise
from jaxreg.solvers.methods.proximal import ProximalStepper
from jaxreg.solvers.methods.shortlist import shortlist_size, solve_by_shortlist
from jaxreg.solvers.methods.smooth import NewtonStepper, Reuse
from jaxreg.solvers.objective.loading import load_rows
from jaxreg.solvers.objective.penalised import (
    Objective,
    intercepts,
    onto_bounds,
    standard_bounds,
    standard_penalties,
    unpenalised,
    warm_start,
    with_level,
)
from jaxreg.solvers.objective.response import Response, summarise
from jaxreg.solvers.objective.rows import Rows
from jaxreg.solvers.precision import is_resolved
from jaxreg.solvers.problem import Problem, Solution, Status

MAX_STEADY_STEPS = 25
MAX_OTHER_STEPS = 100
PREVIEW_ROWS = 1000  # for each coefficient
PREVIEW_STEPS = 12
MIN_SCALE = 1e-4  # of the response's. As Huber's scale nears zero its loss gets a kink, at which Newton steps can jam


class _Columns(NamedTuple):
    """The columns as each member's own rows hold them. All are (k, B)."""

    spread: Array
    sound: Array  # whether the spread survived being taken from shared moments
    lost: Array  # zero on every row that the member weights


def solve_quickly(problem: Problem, frame: Frame | None) -> Solution:
    """Solve a tile, in the frame of its shared X or, given None, in one for each member."""
    frame = frame or own_frame(problem)
    rows = load_rows(problem, frame.design, frame.blanked)
    rows, response = summarise(rows, frame.share, problem.intercept, problem.size)
    columns = _own_columns(problem, frame, rows)
    l1, l2 = standard_penalties(problem, frame.scaling, columns.spread)
    free, lost = unpenalised(problem, l1, l2), problem.per_class(columns.lost)

    inert = problem.per_class(frame.scaling.constant) | lost | intercepts(problem)
    ordinary = (problem.per_class(columns.sound) | inert) & problem.per_class(jnp.isfinite(frame.scaling.scale))
    for strength in (l1, l2):
        ordinary &= True if strength is None else strength >= 0
    ordinary &= True if problem.bounds is None else (problem.bounds[0] <= problem.bounds[1]).T
    if problem.proximal and not (problem.spares and problem.own_hessians):  # none would notice them being collinear
        ordinary &= ~free | inert
    ordinary = ordinary.all(0) & jnp.isfinite(jnp.atleast_2d(response.intercept).sum(0) + response.magnitude)
    ordinary &= problem.family.has_valid_numbers()

    # A lost column has no spread and so no penalty. Any penalty holds it at 0, and changes nothing else.
    l1 = None if l1 is None else jnp.where(lost, (response.curvature * response.magnitude)[None], l1)
    l2 = None if l2 is None else jnp.where(lost, 1, l2)
    objective = _objective(problem, frame, rows, l1, l2)
    outcome = _minimise(objective, frame, response, ordinary, free & ~(inert & ~intercepts(problem)))
    coef, null_vector = _to_user(problem, frame, columns, objective.standard(outcome.coef), free)
    coef = with_level(problem, onto_bounds(problem, frame.scaling, rows.normalised(coef)), response.level)

    settled = ordinary & outcome.converged & is_resolved(objective.amplification, outcome.condition)
    settled &= jnp.isfinite(coef.sum(0))
    if problem.family.eta_range != ANY:
        settled &= ~rows.given(outcome.nuisance).reaches_edge(outcome.coef)
    if problem.family.box and outcome.nuisance is not None and not problem.interior:
        settled &= outcome.nuisance > MIN_SCALE * response.spread
    status = jnp.where(settled, Status.OK.value, Status.NOT_CONVERGED.value).astype(jnp.int32)
    solution = Solution(coef.T, outcome.objective, status, outcome.n_steps, null_vector.T, outcome.nuisance)
    return jax.tree.map(lambda part: jnp.broadcast_to(part, (problem.size, *part.shape[1:])), solution)


def _own_columns(problem: Problem, frame: Frame, rows: Rows) -> _Columns:
    if frame.powers is None or frame.sparse is None:
        return _Columns(frame.scaling.spread, np.ones((1, 1), bool), np.zeros((1, 1), bool))
    mean, square = jnp.split(matmul(frame.powers, rows.weights), 2)
    variance = square - mean * mean
    sound = variance > jnp.finfo(problem.dtype).eps ** 0.25 * square
    lost = (square == 0) & frame.sparse & (frame.aliases is None and problem.bounds is None)
    return _Columns(frame.scaling.scale * jnp.sqrt(jnp.maximum(variance, 0)), sound, lost)


def _objective(problem: Problem, frame: Frame, rows: Rows, l1: Array | None, l2: Array | None) -> Objective:
    pinned = frame.scaling.constant if frame.aliases is None else frame.scaling.constant | frame.aliases.dropped
    objective = Objective(
        problem, rows, l1, l2, standard_bounds(problem, frame.scaling), pinned=problem.per_class(pinned)
    )
    if frame.rotation is None:
        return objective
    return dataclasses.replace(
        objective, rotation=frame.rotation.to_standard, amplification=frame.rotation.amplification
    )


def _minimise(objective: Objective, frame: Frame, response: Response, ordinary: Array, free: Array) -> Outcome:
    problem, rows = objective.problem, objective.rows
    rough = None if frame.rough is None else rows.in_float32(frame.rough)
    plain = problem.family.steady and not (problem.proximal or problem.firth)
    max_steps = jnp.minimum(problem.max_steps.min(), MAX_STEADY_STEPS if plain else MAX_OTHER_STEPS)
    dtype = (rows if rough is None or problem.interior else rough).y.dtype
    limits = Limits(problem.tol, max_steps, float(jnp.finfo(dtype).eps) ** -0.65)
    if rows.family.quadratic and not problem.proximal:
        return solve_least_squares(objective, response, limits)

    start = rows.normalised(warm_start(problem, frame.scaling, response))
    start = start if frame.rotation is None else matmul(frame.rotation.from_standard, start)
    start = jnp.broadcast_to(jnp.where(ordinary[None], start, jnp.nan), (problem.n_coef, problem.size))
    if not problem.proximal and (guess := rows.family.first_guess(rows.y)) is not None:
        cold = jnp.isnan(problem.start[:, -1]) & ordinary
        start = jnp.where(cold[None], lax.cond(cold.any(), lambda: _nearest(objective, guess), lambda: start), start)
    if rough is not None and (size := shortlist_size(problem)):
        return solve_by_shortlist(objective, rough, start, response, limits, size)
    if problem.interior:
        return solve_by_interior_point(objective, start, response, limits)

    if isinstance(rows.design, LongDesign):
        return _after_a_preview(objective, frame, start, response, limits)

    outcome = minimise(objective, _stepper(objective, frame, rough or rows, response), start, response, limits, rough)
    if problem.proximal and problem.spares and problem.own_hessians:
        condition = _condition((rough or rows).given(outcome.nuisance), outcome.coef, free)
        return outcome._replace(converged=outcome.converged & (condition <= limits.max_condition))
    return outcome


def _nearest(objective: Objective, eta: Array) -> Array:
    """The coefficients whose linear predictor is nearest to this one."""
    rows, zero = (
        objective.rows.replace(family=Gaussian(), y=eta),
        jnp.zeros((objective.problem.n_coef, objective.problem.size), eta.dtype),
    )
    return -apply(objective.invert_hessian(rows, zero)[0], rows.gradient(zero))


def _after_a_preview(objective: Objective, frame: Frame, start: Array, response: Response, limits: Limits) -> Outcome:
    """Start from the fit to a sample of the blocks of rows. As two turns of a loop, the two fits compile once."""
    problem, response = objective.problem, response._replace(skew=0 * response.skew)
    stride = problem.n_rows // (PREVIEW_ROWS * problem.n_coef)

    def fit(whole: Array, start: Array) -> Outcome:
        rows = objective.rows.replace(stride=jnp.where(whole, 1, stride).astype(jnp.int32))
        own = dataclasses.replace(objective, rows=rows)
        tol, max_steps = jnp.where(whole, limits.tol, 1e-2), jnp.where(whole, limits.max_steps, PREVIEW_STEPS)
        return minimise(
            own, _stepper(own, frame, rows, response), start, response, limits._replace(tol=tol, max_steps=max_steps)
        )

    def turn(index: Array, last: Outcome) -> Outcome:
        return fit(index == 1, jnp.where(last.converged[None], last.coef, start))

    return lax.fori_loop(
        0 if stride >= 3 else 1, 2, turn, jax.tree.map(jnp.zeros_like, jax.eval_shape(fit, True, start))
    )


def _stepper(objective: Objective, frame: Frame, rows: Rows, response: Response) -> Stepper:
    problem = objective.problem
    if problem.proximal:
        # A Hessian for each member is better while it is small, unless they would all be the same.
        same = rows.family.quadratic and len(problem.weights) == 1
        pooled = rows.design.row_axis == 0 and not problem.matrix_free and (same or problem.n_coef > MAX_UNROLLED)
        return ProximalStepper(objective, rows, problem.matrix_free, pooled)
    if problem.firth or not rows.family.steady:
        return NewtonStepper(objective, rows, thrifty=True)
    cold = jnp.isnan(problem.start[:, -1]) & problem.intercept
    level = frame.rotation and frame.rotation.curvature
    guess = None if level is None else jnp.where(level > 0, level, response.curvature)
    return NewtonStepper(objective, rows, Reuse(frame.row_length, guess, jnp.where(cold, response.skew, 0)))


def _condition(rows: Rows, coef: Array, free: Array) -> Array:
    """Of the unpenalised columns, which is large if they are collinear or separate the data."""
    hessian = rows.hessian(coef, jnp.full(1, True) if rows.family.indefinite else None)
    level = diagonal(hessian).max(0)
    inverse = invert(jnp.where(free[:, None] & free[None], hessian, identity_like(hessian) * level[None, None]))
    return (level * jnp.abs(diagonal(inverse)).max(0)).astype(coef.dtype)


def _to_user(problem: Problem, frame: Frame, columns: _Columns, standard: Array, free: Array) -> tuple[Array, Array]:
    """The coefficients of least norm, and a generic direction that the data leave open."""
    scaling, generic, aliases = frame.scaling, generic_vector(problem.n_coef, problem.dtype), frame.aliases
    if aliases is not None:
        unit = (columns.spread if problem.standardize else 1) / scaling.scale
        standard = by_class(lambda own: aliases.shortest(own, unit), standard, problem.n_columns)
        return scaling.to_user(standard), problem.per_class(aliases.null_vector)
    lost, constant = problem.per_class(columns.lost), problem.per_class(scaling.constant)
    null_vector = scaling.to_user(jnp.where(free & constant, generic, 0))
    return jnp.where(lost, 0, scaling.to_user(standard)), jnp.where(lost, generic, null_vector)
