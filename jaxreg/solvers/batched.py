"""The batched route: a whole tile at once, mostly in float32. It never explains a failure, and never hides one.

Whatever is out of the ordinary, from a NaN to a collinear column, comes back as `NOT_CONVERGED`.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float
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
from jaxreg.solvers.preconditioning import Preconditioned, precondition_each
from jaxreg.solvers.problem import Problem, Solution, Status

MIN_SCALE = 1e-4  # of the response's. As Huber's scale nears zero its loss gets a kink, at which Newton steps can jam


class _Columns(NamedTuple):
    """The columns as each member's own rows hold them."""

    spread: Float[Array, " k #B"]
    reliable: Bool[Array, "#k #B"]  # whether the spread survived being taken from shared moments
    all_zero: Bool[Array, "#k #B"]  # zero on every row that the member weights


def solve_batched(problem: Problem, prepared: Preconditioned | None) -> Solution:
    """Solve a tile on its preconditioned shared design or, given None, on one for each member."""
    prepared = prepared or precondition_each(problem)
    datafit = load_datafit(problem, prepared.design, prepared.blanked)
    datafit, null = summarise(datafit, prepared.norm_weights, problem.intercept, problem.size)
    columns = _own_columns(problem, prepared, datafit)
    l1, l2 = standard_penalties(problem, prepared.scaling, columns.spread)
    free, all_zero = unpenalised(problem, l1, l2), problem.per_class(columns.all_zero)

    inert = problem.per_class(prepared.scaling.constant) | all_zero | intercepts(problem)
    ordinary = (problem.per_class(columns.reliable) | inert) & problem.per_class(xp.isfinite(prepared.scaling.scale))
    for strength in (l1, l2):
        ordinary = ordinary & (True if strength is None else strength >= 0)
    ordinary = ordinary & (True if problem.bounds is None else (problem.bounds[0] <= problem.bounds[1]).T)
    if problem.proximal and not (
        problem.has_unpenalised and plan.takes_own_hessians(problem)
    ):  # Collinearity would go unseen.
        ordinary = ordinary & (~free | inert)
    ordinary = ordinary.all(0) & xp.isfinite(xp.atleast_2d(null.intercept).sum(0) + null.magnitude)
    ordinary = ordinary & problem.family.has_valid_numbers()

    # An all-zero column has no spread and so no penalty. Any penalty holds it at 0, and changes nothing else.
    l1 = None if l1 is None else xp.where(all_zero, (null.curvature * null.magnitude)[None], l1)
    l2 = None if l2 is None else xp.where(all_zero, 1, l2)
    objective = _objective(problem, prepared, datafit, l1, l2)
    outcome = minimise_tile(objective, prepared, null, ordinary, free & ~(inert & ~intercepts(problem)))
    coef, null_vector = _to_user(problem, prepared, columns, objective.standard(outcome.coef), free)
    coef = with_level(problem, onto_bounds(problem, prepared.scaling, datafit.normalised(coef)), null.level)

    settled = ordinary & outcome.converged & is_resolved(objective.amplification, outcome.condition)
    settled = settled & xp.isfinite(coef.sum(0))
    if problem.family.eta_range != ANY:
        settled = settled & ~datafit.given(outcome.nuisance).reaches_edge(outcome.coef)
    if problem.family.box and outcome.nuisance is not None and not problem.interior:
        settled = settled & (outcome.nuisance > MIN_SCALE * null.spread)
    status = xp.where(settled, Status.OK.value, Status.NOT_CONVERGED.value).astype(xp.int32)
    solution = Solution(
        coef.T, outcome.objective, status, outcome.n_steps, null_vector.T, xp.zeros_like(coef.T), outcome.nuisance
    )
    size = problem.size
    return Solution._make(part if part is None else xp.broadcast_to(part, (size, *part.shape[1:])) for part in solution)


def _own_columns(problem: Problem, prepared: Preconditioned, datafit: Datafit) -> _Columns:
    if prepared.powers is None or prepared.sparse is None:
        return _Columns(prepared.scaling.spread, np.ones((1, 1), bool), np.zeros((1, 1), bool))
    mean, square = xp.split(matmul(prepared.powers, datafit.weights), 2)
    variance = square - mean * mean
    reliable = variance > xp.finfo(problem.dtype).eps ** exponents.MIN_SHARED_VARIANCE * square
    all_zero = (square == 0) & prepared.sparse & (prepared.aliases is None and problem.bounds is None)
    return _Columns(prepared.scaling.scale * xp.sqrt(xp.maximum(variance, 0)), reliable, all_zero)


def _objective(
    problem: Problem, prepared: Preconditioned, datafit: Datafit, l1: Array | None, l2: Array | None
) -> Objective:
    scaling, aliases, rotation = prepared.scaling, prepared.aliases, prepared.rotation
    pinned = problem.per_class(scaling.constant if aliases is None else scaling.constant | aliases.dropped)
    bounds = standard_bounds(problem, scaling)
    objective = Objective(problem, datafit, l1, l2, bounds, pinned=pinned, row_length=prepared.row_length)
    if rotation is None:
        return objective
    return dataclasses.replace(objective, rotation=rotation.to_standard, amplification=rotation.amplification)


def _to_user(
    problem: Problem, prepared: Preconditioned, columns: _Columns, standard: Array, free: Array
) -> tuple[Array, Array]:
    """Return the coefficients of least norm, and a generic direction that the data leave open."""
    scaling, aliases = prepared.scaling, prepared.aliases
    if aliases is not None:
        unit = (columns.spread if problem.standardize else 1) / scaling.scale
        standard = by_class(lambda own: aliases.shortest(own, unit), standard, problem.n_columns)
        return scaling.to_user(standard), problem.per_class(aliases.null_vector)
    all_zero, constant = problem.per_class(columns.all_zero), problem.per_class(scaling.constant)
    generic = generic_vector(problem.n_coef, problem.dtype)
    null_vector = scaling.to_user(xp.where(free & constant, generic, 0))
    return xp.where(all_zero, 0, scaling.to_user(standard)), xp.where(all_zero, generic, null_vector)
