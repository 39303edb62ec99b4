"""Which method, and from which start, the batched route uses for a tile."""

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
from jaxreg.solvers.methods.portnoy_koenker import solve_by_preprocessing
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
    objective: Objective, prepared: Preconditioned, null: NullModel, ordinary: Array, free: Array
) -> Outcome:
    """Only the `ordinary` members (B,) are tried. `free` (k, B) marks the unpenalised columns that hold any data."""
    problem, datafit = objective.problem, objective.datafit
    datafit32 = None if prepared.design32 is None else datafit.in_float32(prepared.design32)
    smooth = not (problem.interior or problem.proximal)
    if xp.eager and smooth and datafit32 is None and plan.starts_in_float32(problem):
        datafit32 = datafit.replace()  # Passes that find slopes alone are the cheaper in float64 too.
    plain = problem.family.steady and not (problem.proximal or problem.firth)
    max_steps = xp.minimum(problem.max_steps.min(), MAX_STEADY_STEPS if plain else MAX_OTHER_STEPS)
    dtype = (datafit if datafit32 is None or problem.interior else datafit32).y.dtype
    power = exponents.MAX_INDEFINITE_CONDITION if datafit.family.indefinite else exponents.MAX_CONDITION
    limits = Limits(problem.tolerance, max_steps, float(xp.finfo(dtype).eps) ** power)
    if datafit.family.quadratic and not problem.proximal:
        return solve_least_squares(objective, null, limits)

    start = datafit.normalised(warm_start(problem, prepared.scaling, null))
    start = start if prepared.rotation is None else matmul(prepared.rotation.from_standard, start)
    start = xp.broadcast_to(xp.where(ordinary[None], start, xp.nan), (problem.n_coef, problem.size))
    if not problem.proximal and (guess := datafit.family.first_guess(datafit.y)) is not None:
        cold = xp.isnan(problem.start[:, -1]) & ordinary
        start = xp.where(cold[None], xp.cond(cold.any(), lambda: _nearest(objective, guess), lambda: start), start)
    if datafit32 is not None and (size := plan.preprocessed_size(problem)):
        return solve_by_preprocessing(objective, datafit32, start, null, limits, size)
    if problem.interior:
        return solve_by_interior_point(objective, start, null, limits)

    if isinstance(datafit.design, StandardisedDesign):
        return _after_a_preview(objective, prepared, start, null, limits)

    stepper = _stepper(objective, prepared, datafit32 or datafit, null)
    outcome = minimise(objective, stepper, start, null, limits, datafit32)
    if problem.proximal and problem.has_unpenalised and plan.takes_own_hessians(problem):
        condition = _condition(objective, (datafit32 or datafit).given(outcome.nuisance), outcome.coef, free)
        return outcome._replace(converged=outcome.converged & (condition <= limits.max_condition))
    return outcome


def _nearest(objective: Objective, eta: Array) -> Array:
    """Return the coefficients whose linear predictor is nearest to this one."""
    problem, datafit = objective.problem, objective.datafit.replace(family=Gaussian(), y=eta)
    zero = xp.zeros((problem.n_coef, problem.size), eta.dtype)
    return -apply(objective.invert_hessian(datafit, zero)[0], datafit.gradient(zero))


def _after_a_preview(
    objective: Objective, prepared: Preconditioned, start: Array, null: NullModel, limits: Limits
) -> Outcome:
    """Start from the fit to a sample of the blocks of rows. As two turns of a loop, the two fits compile once."""
    problem = objective.problem
    null = null._replace(skew=0 * null.skew)
    stride = problem.n_rows // (PREVIEW_ROWS * problem.n_coef)

    def fit(whole: Array, start: Array) -> Outcome:
        datafit = objective.datafit.replace(stride=xp.where(whole, 1, stride).astype(xp.int32))
        own = dataclasses.replace(objective, datafit=datafit, row_length=xp.where(whole, prepared.row_length, 0))
        tol = xp.where(whole, limits.tol, 1e-2)
        max_steps = xp.where(whole, limits.max_steps, PREVIEW_STEPS)
        stepper = _stepper(own, prepared, datafit, null)
        slopes_only = datafit.replace() if xp.eager and problem.family.tame else None
        return minimise(own, stepper, start, null, Limits(tol, max_steps, limits.max_condition), slopes_only)

    def turn(index: Array, last: Outcome) -> Outcome:
        return fit(index == 1, xp.where(last.converged[None], last.coef, start))

    nothing = Outcome(start, start, start[0], xp.full(1, False), xp.zeros(1, xp.int32), start[0], None)
    return xp.fori_loop(0 if stride >= 3 else 1, 2, turn, nothing)


def _stepper(objective: Objective, prepared: Preconditioned, datafit: Datafit, null: NullModel) -> Stepper:
    problem = objective.problem
    if problem.proximal:
        pooled = datafit.design.row_axis == 0 and plan.pools_hessians(problem)
        return ProximalStepper(objective, datafit, problem.matrix_free, pooled)
    if problem.firth or not datafit.family.steady:
        return NewtonStepper(objective, datafit, thrifty=True)
    cold = xp.isnan(problem.start[:, -1]) & problem.intercept
    level = prepared.rotation and prepared.rotation.curvature
    guess = None if level is None else xp.where(level > 0, level, null.curvature)
    return NewtonStepper(objective, datafit, Reuse(prepared.row_length, guess, xp.where(cold, null.skew, 0)))


def _condition(objective: Objective, datafit: Datafit, coef: Array, free: Array) -> Array:
    """Return the unpenalised columns' condition number, which is large if they are collinear or separate the data."""
    hessian = datafit.hessian(coef, xp.full(1, True) if datafit.family.indefinite else None)
    level = diagonal(hessian).max(0)
    inverse = invert(xp.where(free[:, None] & free[None], hessian, identity_like(hessian) * level[None, None]))
    return objective.condition(hessian, inverse).astype(coef.dtype)
