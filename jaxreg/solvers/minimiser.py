"""Which method, and from which start, the quick path uses for a tile."""

import dataclasses

from jaxreg.array_api import xp
from jaxreg.arrays import Array
from jaxreg.design import StandardisedDesign
from jaxreg.linalg.inverse import diagonal, identity_like, invert
from jaxreg.linalg.products import apply, matmul
from jaxreg.models.families.classical import Gaussian
from jaxreg.solvers import exponents, plan
from jaxreg.solvers.methods.interior_point import solve_by_interior_point
from jaxreg.solvers.methods.least_squares import solve_least_squares
from jaxreg.solvers.methods.newton import Limits, Outcome, Stepper, minimise
from jaxreg.solvers.methods.newton_step import NewtonStepper, Reuse
from jaxreg.solvers.methods.portnoy_koenker import solve_by_shortlist
from jaxreg.solvers.methods.proximal_newton import ProximalStepper
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.null_model import NullModel
from jaxreg.solvers.objective.penalised import Objective, warm_start
from jaxreg.solvers.preconditioning import Preconditioned

MAX_STEADY_STEPS = 25
MAX_OTHER_STEPS = 100
PREVIEW_ROWS = 1000  # for each coefficient
PREVIEW_STEPS = 12


def minimise_tile(
    objective: Objective, frame: Preconditioned, response: NullModel, ordinary: Array, free: Array
) -> Outcome:
    """Only the `ordinary` members (B,) are tried. `free` (k, B) marks the unpenalised columns that hold any data."""
    problem, rows = objective.problem, objective.rows
    rough = None if frame.rough is None else rows.in_float32(frame.rough)
    if xp.eager and rough is None and plan.starts_in_float32(problem) and not (problem.interior or problem.proximal):
        rough = rows.replace()  # Passes that find slopes alone are the cheaper in float64 too.
    plain = problem.family.steady and not (problem.proximal or problem.firth)
    max_steps = xp.minimum(problem.max_steps.min(), MAX_STEADY_STEPS if plain else MAX_OTHER_STEPS)
    dtype = (rows if rough is None or problem.interior else rough).y.dtype
    power = exponents.MAX_INDEFINITE_CONDITION if rows.family.indefinite else exponents.MAX_CONDITION
    limits = Limits(problem.tol, max_steps, float(xp.finfo(dtype).eps) ** power)
    if rows.family.quadratic and not problem.proximal:
        return solve_least_squares(objective, response, limits)

    start = rows.normalised(warm_start(problem, frame.scaling, response))
    start = start if frame.rotation is None else matmul(frame.rotation.from_standard, start)
    start = xp.broadcast_to(xp.where(ordinary[None], start, xp.nan), (problem.n_coef, problem.size))
    if not problem.proximal and (guess := rows.family.first_guess(rows.y)) is not None:
        cold = xp.isnan(problem.start[:, -1]) & ordinary
        start = xp.where(cold[None], xp.cond(cold.any(), lambda: _nearest(objective, guess), lambda: start), start)
    if rough is not None and (size := plan.shortlist_size(problem)):
        return solve_by_shortlist(objective, rough, start, response, limits, size)
    if problem.interior:
        return solve_by_interior_point(objective, start, response, limits)

    if isinstance(rows.design, StandardisedDesign):
        return _after_a_preview(objective, frame, start, response, limits)

    outcome = minimise(objective, _stepper(objective, frame, rough or rows, response), start, response, limits, rough)
    if problem.proximal and problem.spares and plan.takes_own_hessians(problem):
        condition = _condition(objective, (rough or rows).given(outcome.nuisance), outcome.coef, free)
        return outcome._replace(converged=outcome.converged & (condition <= limits.max_condition))
    return outcome


def _nearest(objective: Objective, eta: Array) -> Array:
    """The coefficients whose linear predictor is nearest to this one."""
    rows = objective.rows.replace(family=Gaussian(), y=eta)
    problem = objective.problem
    zero = xp.zeros((problem.n_coef, problem.size), eta.dtype)
    return -apply(objective.invert_hessian(rows, zero)[0], rows.gradient(zero))


def _after_a_preview(
    objective: Objective, frame: Preconditioned, start: Array, response: NullModel, limits: Limits
) -> Outcome:
    """Start from the fit to a sample of the blocks of rows. As two turns of a loop, the two fits compile once."""
    problem = objective.problem
    response = response._replace(skew=0 * response.skew)
    stride = problem.n_rows // (PREVIEW_ROWS * problem.n_coef)

    def fit(whole: Array, start: Array) -> Outcome:
        rows = objective.rows.replace(stride=xp.where(whole, 1, stride).astype(xp.int32))
        own = dataclasses.replace(objective, rows=rows, row_length=xp.where(whole, frame.row_length, 0))
        tol = xp.where(whole, limits.tol, 1e-2)
        max_steps = xp.where(whole, limits.max_steps, PREVIEW_STEPS)
        stepper = _stepper(own, frame, rows, response)
        slopes_only = rows.replace() if xp.eager and problem.family.tame else None
        return minimise(own, stepper, start, response, Limits(tol, max_steps, limits.max_condition), slopes_only)

    def turn(index: Array, last: Outcome) -> Outcome:
        return fit(index == 1, xp.where(last.converged[None], last.coef, start))

    nothing = Outcome(start, start, start[0], xp.full(1, False), xp.zeros(1, xp.int32), start[0], None)
    return xp.fori_loop(0 if stride >= 3 else 1, 2, turn, nothing)


def _stepper(objective: Objective, frame: Preconditioned, rows: Datafit, response: NullModel) -> Stepper:
    problem = objective.problem
    if problem.proximal:
        pooled = rows.design.row_axis == 0 and plan.pools_hessians(problem)
        return ProximalStepper(objective, rows, problem.matrix_free, pooled)
    if problem.firth or not rows.family.steady:
        return NewtonStepper(objective, rows, thrifty=True)
    cold = xp.isnan(problem.start[:, -1]) & problem.intercept
    level = frame.rotation and frame.rotation.curvature
    guess = None if level is None else xp.where(level > 0, level, response.curvature)
    return NewtonStepper(objective, rows, Reuse(frame.row_length, guess, xp.where(cold, response.skew, 0)))


def _condition(objective: Objective, rows: Datafit, coef: Array, free: Array) -> Array:
    """Of the unpenalised columns, which is large if they are collinear or separate the data."""
    hessian = rows.hessian(coef, xp.full(1, True) if rows.family.indefinite else None)
    level = diagonal(hessian).max(0)
    inverse = invert(xp.where(free[:, None] & free[None], hessian, identity_like(hessian) * level[None, None]))
    return objective.condition(hessian, inverse).astype(coef.dtype)
