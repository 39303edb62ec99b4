"""The KKT conditions at a tile's optimum, as a function that JAX can differentiate in every number."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg.arrays import Array, Float, pytree
from jaxreg.design import OwnDesigns, SharedDesign
from jaxreg.linalg.inverse import diagonal, identity_like, invert
from jaxreg.linalg.products import apply
from jaxreg.models.families.base import ANY, Family
from jaxreg.solvers import exponents, plan
from jaxreg.solvers.least_norm import Point, null_move
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.penalised import intercepts, unpenalised
from jaxreg.solvers.objective.traceable import Strengths, Traceable
from jaxreg.solvers.problem import Problem, Solution, Status


class Optimum:
    """A solved tile. What this decides, such as the basis and the active set, is held fixed under differentiation.

    Its unknowns (k, B) are standard coefficients, followed by the nuisance if the family estimates one.
    """

    def __init__(self, problem: Problem, solution: Solution, *, shortest: bool) -> None:
        """With `shortest`, a fit that is not unique stays the one of least norm."""
        self.problem, self.shortest = problem, shortest
        self.ok = ok = solution.status == Status.OK.value
        coef = jnp.where(ok[None], solution.coef.T, 0)
        nuisance = None if solution.nuisance is None else jnp.where(ok, solution.nuisance, 1)
        self.objective = Traceable(problem, coef, nuisance, ok)
        self.scaling, self.springs = self.objective.scaling, None
        problem, fixed_coef, fixed_nuisance = lax.stop_gradient((problem, coef, nuisance))
        datafit = self.objective.datafit(problem, fixed_nuisance)
        if datafit.family.box:
            ridge = self.objective.strengths(problem, datafit).l2
            self.springs = _springs(datafit, self.scaling.from_user(fixed_coef), ridge)

        self.at_bounds = [fixed_coef == bound.T for bound in problem.bounds or ()]
        ridged = problem.l2 is not None and not problem.standardize and problem.l2.T > 0
        self.moving = ok[None] & (~problem.per_class(self.objective.constant) | ridged)
        if problem.l1 is not None:
            self.moving &= (fixed_coef != 0) | (problem.l1.T == 0)
        for mask in self.at_bounds:
            self.moving &= ~mask
        self.k, self.unknowns = len(coef), self.scaling.from_user(coef)
        if nuisance is not None:
            self.unknowns = jnp.vstack([self.unknowns, nuisance[None]])
            self.moving = jnp.vstack([self.moving, (ok & (nuisance > 0))[None]])
        self.deficient = (solution.null_vector != 0).any(1)
        free = unpenalised(problem, *(None if part is None else part.T for part in (problem.l1, problem.l2)))
        free &= self.deficient[None] & self.moving[: self.k] & ~intercepts(problem)
        self.free = jnp.all(free.reshape(-1, problem.n_columns, len(ok)), 0).T

    def condition(self, problem: Problem, unknowns: Array) -> Array:
        """Return the KKT residual, which is zero at the optimum. Its Jacobian in the moving unknowns is symmetric."""
        datafit, standard, strengths = self._at(problem, unknowns)
        gradient = datafit.gradient(standard) + strengths.gradient(standard)
        if len(unknowns) > self.k:
            gradient = jnp.vstack([gradient, datafit.nuisance_gradient(standard)[None]])
        return jnp.where(self.moving, gradient, 0)

    def results(self, problem: Problem, unknowns: Array) -> tuple[Array, Array, Array | None]:
        """Return the user's coefficients, the objective and the nuisance of a `Solution`, for their derivatives.

        Those are zero for a failed member.
        """
        datafit, standard, strengths = self._at(problem, unknowns)
        value = jnp.where(self.ok, datafit.value(standard) + strengths.penalty(standard), 0)
        if self.shortest:
            at = _point(self.objective.datafit(self.problem, None), self.unknowns[: self.k])
            moved = _point(datafit, standard)
            standard += null_move(at, moved, self.free, self.scaling, standardize=problem.standardize).T
        coef = jnp.where(self.ok[None], datafit.normalised(self.scaling.to_user(standard)), 0)
        return coef.T, value, unknowns[self.k] if len(unknowns) > self.k else None

    def preconditioner(self, problem: Problem) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
        """Return an approximate inverse of the Jacobian, and a term to add to it where it is singular."""
        problem, unknowns = lax.stop_gradient((problem, self.unknowns))
        datafit, standard, strengths = self._at(problem, unknowns)
        eps, k = jnp.finfo(standard.dtype).eps, self.k
        clipped = jnp.full(1, True) if datafit.family.indefinite else None
        moving, ones = self.moving[:k], jnp.ones_like(standard)
        ridge = jnp.abs(jax.jvp(strengths.gradient, (standard,), (ones,))[1])
        if plan.is_wide(problem) or problem.matrix_free:
            level = datafit.per_row(datafit.curvatures(standard)).sum(datafit.design.row_axis)
            inverse: Array = 1 / jnp.where(moving, level[None] + ridge, 1)
            flat = self.deficient
        else:
            hessian = datafit.hessian(standard, clipped)
            level, identity = diagonal(hessian).max(0), identity_like(hessian)
            hessian += identity * (ridge + (16 * eps * level)[None])[None]
            inverse = invert(jnp.where(moving[:, None] & moving[None], hessian, identity))
            condition = level * jnp.where(moving, diagonal(inverse), 0).max(0)
            flat = self.deficient | ~(condition < eps**exponents.SINGULAR_JACOBIAN)
            inverse = jnp.where(jnp.isfinite(inverse).all((0, 1), keepdims=True), inverse, identity)
        # An exact wide fit is pushed along its null space only by rounding, which `null_move` then takes out.
        exact = self.shortest and problem.n_columns > problem.n_rows and problem.l1 is None and self.springs is None
        damping = jnp.where(flat, eps**exponents.JACOBIAN_DAMPING * level, 0)
        damping = jnp.where(self.deficient & exact, eps / 4 * level, damping)
        extra = jnp.ones_like(unknowns[k:])
        if len(extra):
            way = jnp.vstack([0 * ones, extra])
            curvature = jax.jvp(lambda each: self.condition(problem, each), (unknowns,), (way,))[1][k:]
            extra = 1 / jnp.where(curvature > 0, curvature, 1)

        def precondition(vector: Array) -> Array:
            solved = inverse * vector[:k] if inverse.ndim == 2 else apply(inverse, vector[:k])
            return jnp.vstack([solved, extra * vector[k:]])

        def regularise(vector: Array) -> Array:
            own = jnp.where(moving, vector[:k], 0)
            added = damping[None] * own + level[None] * (own - datafit.normalised(own))
            return jnp.where(self.moving, jnp.vstack([added, 0 * vector[k:]]), vector)

        return precondition, regularise

    def _at(self, problem: Problem, unknowns: Array) -> tuple[Datafit, Array, Strengths]:
        unknowns = jnp.where(self.moving, unknowns, lax.stop_gradient(self.unknowns))
        standard = unknowns[: self.k]
        for mask, bound in zip(self.at_bounds, problem.bounds or (), strict=True):
            standard = jnp.where(mask, jnp.where(mask, bound.T, 0) * problem.per_class(self.scaling.scale), standard)
        datafit = self.objective.datafit(problem, unknowns[self.k] if len(unknowns) > self.k else None)
        if self.springs is not None:
            datafit = datafit.replace(family=_Sprung(datafit.family, *self.springs))
        return datafit, standard, self.objective.strengths(problem, datafit)


@pytree
class _Sprung(Family):
    """A loss with a kink, where the rows that the fit passes through hold it by very stiff springs.

    The others hold it by very weak ones. So where the optimum is not unique, the fit still moves with the data.
    """

    family: Family
    reach: Float[Array, " B"]  # of a residual that counts as zero; negative for a member whose loss has no kink
    give: Float[Array, " B"]  # the residual at which a spring's force is 1
    weak: Float[Array, " B"]  # the others' stiffness
    link = "identity"
    links: ClassVar = {"identity": ANY}

    def loss(self, eta: Array, y: Array) -> Array:
        # As the fit follows these rows, their loss stays zero.
        return jnp.where(jnp.abs(eta - y) <= self.reach, 0, self.family.loss(eta, y))

    def slope(self, eta: Array, y: Array) -> Array:
        residual = eta - y
        loose = self.family.slope(eta, y) + self.weak * (residual - lax.stop_gradient(residual))
        return jnp.where(jnp.abs(residual) <= self.reach, residual / self.give, loose)

    def nuisance_slope(self, eta: Array, y: Array) -> Array:
        return self.family.nuisance_slope(eta, y)


def _point(datafit: Datafit, standard: Array) -> Point:
    if isinstance(datafit.design, OwnDesigns):
        return Point(datafit.design.columns, datafit.weights, standard.T)
    assert isinstance(datafit.design, SharedDesign)
    return Point(datafit.design.rows.T[None], datafit.weights.T, standard.T)


def _springs(datafit: Datafit, standard: Array, ridge: Array | None) -> tuple[Array, Array, Array]:
    """Return the numbers of `_Sprung`."""
    axis, eps = datafit.design.row_axis, float(jnp.finfo(standard.dtype).eps)
    eta = datafit.eta(standard)
    assert datafit.family.box is not None
    assert datafit.usable is not None
    # The typical residual is a geometric mean of those above rounding, which an outlier hardly sways.
    size, counted = jnp.abs(eta - datafit.y), datafit.usable & (datafit.weights > 0)
    largest = jnp.where(counted, jnp.abs(eta), 0).max(axis, keepdims=True)
    rounding = 64 * eps * largest + jnp.finfo(eta.dtype).tiny ** 0.25
    weights = jnp.where(counted & (size > rounding), datafit.weights, 0)
    logs = jnp.where(weights > 0, weights * jnp.log(size), 0).sum(axis) / weights.sum(axis)
    typical = jnp.fmax(jnp.exp(logs), rounding.squeeze(axis) / eps**exponents.RESIDUAL_ROUNDING)
    give = eps ** (1 if ridge is None else exponents.RIDGE_SPRING_GIVE) * typical
    reach = jnp.maximum(eps**exponents.ON_THE_FIT * typical / 4, rounding.squeeze(axis))
    held = jnp.where(counted & (size <= jnp.expand_dims(reach, axis)), datafit.weights, 0).sum(axis)
    stiffness = jnp.maximum(held, 1 / size.shape[axis]) / give
    if (softness := datafit.family.box.softness) is not None:
        reach = jnp.where(softness > 0, -1, reach)
        stiffness = jnp.where(softness > 0, 1 / softness, stiffness)
    if ridge is not None:
        weakest = jnp.where(ridge > 0, ridge, jnp.inf).min(0)
        stiffness = jnp.minimum(stiffness, weakest * eps**exponents.MAX_SPRING_OVER_RIDGE)
    return reach, give, eps**exponents.WEAK_SPRING * stiffness
