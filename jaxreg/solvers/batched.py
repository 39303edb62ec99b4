"""The fast path: a whole tile at once, mostly in float32. It never explains a failure, and never hides one.

Whatever is out of the ordinary, from a NaN to a collinear column, comes back as `NOT_CONVERGED`.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array
from jaxreg.design.scaling import by_class
from jaxreg.linalg.products import generic_vector, matmul
from jaxreg.models.families.base import ANY
from jaxreg.solvers import exponents, plan
from jaxreg.solvers.minimiser import minimise_tile
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.loading import load_datafit
from jaxreg.solvers.objective.null_model import summarise
from jaxreg.solvers.objective.penalised import (
    Objective,
    intercepts,
    onto_bounds,
    standard_bounds,
    standard_penalties,
    unpenalised,
    with_level,
)
from jaxreg.solvers.precision import is_resolved
from jaxreg.solvers.preconditioning import Preconditioned, own_frame
from jaxreg.solvers.problem import Problem, Solution, Status

MIN_SCALE = 1e-4  # of the response's. As Huber's scale nears zero its loss gets a kink, at which Newton steps can jam


class _Columns(NamedTuple):
    """The columns as each member's own rows hold them. All are (k, B)."""

    spread: Array
    sound: Array  # whether the spread survived being taken from shared moments
    lost: Array  # zero on every row that the member weights


def solve_batched(problem: Problem, frame: Preconditioned | None) -> Solution:
    """Solve a tile, in the frame of its shared X or, given None, in one for each member."""
    frame = frame or own_frame(problem)
    rows = load_datafit(problem, frame.design, frame.blanked)
    rows, response = summarise(rows, frame.share, problem.intercept, problem.size)
    columns = _own_columns(problem, frame, rows)
    l1, l2 = standard_penalties(problem, frame.scaling, columns.spread)
    free, lost = unpenalised(problem, l1, l2), problem.per_class(columns.lost)

    inert = problem.per_class(frame.scaling.constant) | lost | intercepts(problem)
    ordinary = (problem.per_class(columns.sound) | inert) & problem.per_class(xp.isfinite(frame.scaling.scale))
    for strength in (l1, l2):
        ordinary = ordinary & (True if strength is None else strength >= 0)
    ordinary = ordinary & (True if problem.bounds is None else (problem.bounds[0] <= problem.bounds[1]).T)
    if problem.proximal and not (problem.spares and plan.takes_own_hessians(problem)):  # Collinearity would go unseen.
        ordinary = ordinary & (~free | inert)
    ordinary = ordinary.all(0) & xp.isfinite(xp.atleast_2d(response.intercept).sum(0) + response.magnitude)
    ordinary = ordinary & problem.family.has_valid_numbers()

    # A lost column has no spread and so no penalty. Any penalty holds it at 0, and changes nothing else.
    l1 = None if l1 is None else xp.where(lost, (response.curvature * response.magnitude)[None], l1)
    l2 = None if l2 is None else xp.where(lost, 1, l2)
    objective = _objective(problem, frame, rows, l1, l2)
    outcome = minimise_tile(objective, frame, response, ordinary, free & ~(inert & ~intercepts(problem)))
    coef, null_vector = _to_user(problem, frame, columns, objective.standard(outcome.coef), free)
    coef = with_level(problem, onto_bounds(problem, frame.scaling, rows.normalised(coef)), response.level)

    settled = ordinary & outcome.converged & is_resolved(objective.amplification, outcome.condition)
    settled = settled & xp.isfinite(coef.sum(0))
    if problem.family.eta_range != ANY:
        settled = settled & ~rows.given(outcome.nuisance).reaches_edge(outcome.coef)
    if problem.family.box and outcome.nuisance is not None and not problem.interior:
        settled = settled & (outcome.nuisance > MIN_SCALE * response.spread)
    status = xp.where(settled, Status.OK.value, Status.NOT_CONVERGED.value).astype(xp.int32)
    solution = Solution(
        coef.T, outcome.objective, status, outcome.n_steps, null_vector.T, xp.zeros_like(coef.T), outcome.nuisance
    )
    size = problem.size
    return Solution(*(part if part is None else xp.broadcast_to(part, (size, *part.shape[1:])) for part in solution))


def _own_columns(problem: Problem, frame: Preconditioned, rows: Datafit) -> _Columns:
    if frame.powers is None or frame.sparse is None:
        return _Columns(frame.scaling.spread, np.ones((1, 1), bool), np.zeros((1, 1), bool))
    mean, square = xp.split(matmul(frame.powers, rows.weights), 2)
    variance = square - mean * mean
    sound = variance > xp.finfo(problem.dtype).eps ** exponents.MIN_SHARED_VARIANCE * square
    lost = (square == 0) & frame.sparse & (frame.aliases is None and problem.bounds is None)
    return _Columns(frame.scaling.scale * xp.sqrt(xp.maximum(variance, 0)), sound, lost)


def _objective(problem: Problem, frame: Preconditioned, rows: Datafit, l1: Array | None, l2: Array | None) -> Objective:
    pinned = frame.scaling.constant if frame.aliases is None else frame.scaling.constant | frame.aliases.dropped
    bounds = standard_bounds(problem, frame.scaling)
    objective = Objective(problem, rows, l1, l2, bounds, pinned=problem.per_class(pinned), row_length=frame.row_length)
    if frame.rotation is None:
        return objective
    return dataclasses.replace(
        objective, rotation=frame.rotation.to_standard, amplification=frame.rotation.amplification
    )


def _to_user(
    problem: Problem, frame: Preconditioned, columns: _Columns, standard: Array, free: Array
) -> tuple[Array, Array]:
    """The coefficients of least norm, and a generic direction that the data leave open."""
    scaling = frame.scaling
    generic = generic_vector(problem.n_coef, problem.dtype)
    aliases = frame.aliases
    if aliases is not None:
        unit = (columns.spread if problem.standardize else 1) / scaling.scale
        standard = by_class(lambda own: aliases.shortest(own, unit), standard, problem.n_columns)
        return scaling.to_user(standard), problem.per_class(aliases.null_vector)
    lost = problem.per_class(columns.lost)
    constant = problem.per_class(scaling.constant)
    null_vector = scaling.to_user(xp.where(free & constant, generic, 0))
    return xp.where(lost, 0, scaling.to_user(standard)), xp.where(lost, generic, null_vector)
