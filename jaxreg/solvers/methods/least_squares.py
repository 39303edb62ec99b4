"""Least squares, with or without a ridge term: the normal equations, refined for as long as that helps.

Refinement takes its residuals from the rows themselves, so the result is as accurate as one by QR.
"""

from jaxreg.array_api import xp
from jaxreg.arrays import Array
from jaxreg.linalg.products import apply
from jaxreg.solvers.methods.newton import Limits, Outcome
from jaxreg.solvers.objective.null_model import NullModel
from jaxreg.solvers.objective.penalised import Objective
from jaxreg.solvers.precision import REFINEMENT_SAFETY

MAX_REFINEMENTS = 4


def solve_least_squares(objective: Objective, null: NullModel, limits: Limits) -> Outcome:
    datafit = objective.datafit
    gradient = -datafit.design.moments(datafit.weights, datafit.y)
    inverse, condition = objective.invert_hessian(datafit, xp.zeros_like(gradient))
    contraction = 16 * xp.finfo(inverse.dtype).eps * condition
    reliable = condition <= limits.max_condition

    def improve(coef: Array, gradient: Array, value: Array) -> tuple[Array, Array, Array]:
        """Return the minimum and its objective from any point, and their error as a multiple of the tolerance."""
        step = -apply(inverse, gradient)
        least = xp.maximum(value + (gradient * step).sum(0) / 2, 0)
        size, rounding = objective.measure(coef + step, step, null)
        cancelled = xp.where(size > 4 * xp.finfo(size.dtype).eps * rounding, xp.fmax(value / least, 1), 0)
        return coef + step, least, contraction * xp.maximum(size, xp.minimum(size, 1) ** 2 * cancelled) / limits.tol

    def refine(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        coef, _, _, count = state
        standard = objective.standard(coef)
        value, gradient = datafit.value_and_gradient(coef)
        gradient = gradient + objective.ridge_gradient(standard)
        return *improve(coef, gradient, value + objective.penalty(standard)), count + 1

    def unfinished(state: tuple[Array, Array, Array, Array]) -> Array:
        _, _, error, count = state
        return (reliable & (error > 1 / REFINEMENT_SAFETY)).any() & (count <= MAX_REFINEMENTS)

    gradient = xp.broadcast_to(gradient, (len(gradient), max(gradient.shape[1], len(condition))))
    first = improve(xp.zeros_like(gradient), gradient, xp.square(null.magnitude) / 2)
    coef, value, error, count = xp.while_loop(unfinished, refine, (*first, xp.int32(1)))
    converged = reliable & (error <= 1) | (reliable & (count > MAX_REFINEMENTS) & xp.isfinite(coef).all(0))
    return Outcome(coef, xp.zeros_like(coef), value, converged, xp.full(len(value), count), condition, None)
