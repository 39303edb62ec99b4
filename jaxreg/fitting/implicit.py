"""The one derivative rule: differentiate the condition that holds at the optimum, not the steps that led there."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.arrays import Array
from jaxreg.fitting import staged, tiles
from jaxreg.linalg.inverse import identity_like, invert
from jaxreg.linalg.products import SharedDesign, matmul
from jaxreg.models.families.base import derivative
from jaxreg.solvers.basis import standardise_exactly
from jaxreg.solvers.problem import Problem, Solution, Status


@jax.custom_jvp
def solve(problem: Problem) -> Solution:
    """`staged.solve`, with derivatives of any order in every number of the problem."""
    return staged.solve(problem)


@solve.defjvp
def _solve_jvp(primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Solution, Solution]:
    (problem,), (change,) = primals, tangents
    solution = solve(problem)  # not a stopped gradient, or second derivatives would be silently wrong

    @jax.checkpoint
    def member_tangent(member: Array) -> tuple[Array, Array]:
        own = jax.tree.map(lambda leaf: leaf[member], solution)
        return _tangent(problem.select(member[None]), change.select(member[None]), own)

    width = tiles.tile_size(problem, problem.size, own_design=True)
    coef, objective = staged.map_members(jax.vmap(member_tangent), problem.size, width)
    discrete = np.zeros(problem.size, jax.dtypes.float0)
    return solution, Solution(coef, objective, discrete, discrete, jnp.zeros_like(coef), None)


def _tangent(problem: Problem, change: Problem, solution: Solution) -> tuple[Array, Array]:
    """How one member's coefficients and objective respond to a `change` in its problem. A failed one does not."""
    ok = solution.status == Status.OK.value
    coef = jnp.where(ok, solution.coef, 0)
    terms = _Terms(problem, coef, ok)
    _, (push, objective) = jax.jvp(lambda problem: _Terms(problem, coef, ok).optimality(), (problem,), (change,))

    # Solving in standard coefficients keeps the Hessian well scaled. Any fixed basis gives the same derivative.
    scaling = standardise_exactly(*lax.stop_gradient((terms.design, terms.share[:, None])), problem.intercept)
    to_user = scaling.to_user(jnp.eye(len(coef), dtype=coef.dtype))
    moving = ~scaling.constant[:, 0] & ((coef != 0) | (terms.l1 == 0))
    hessian = SharedDesign(scaling.rows(terms.design)).gram(terms.curvatures()[:, None])[..., 0]
    hessian += jnp.diag(terms.l2 / jnp.square(scaling.scale[:, 0]))
    # Collinear columns leave flat directions, in which nothing pushes. A trace of curvature keeps them still.
    flat = jnp.where(solution.null_vector.any(), jnp.finfo(coef.dtype).eps ** 0.6 * jnp.diagonal(hessian).max(), 0)
    identity = identity_like(hessian)[..., 0]
    hessian = jnp.where(ok & moving[:, None] & moving[None], hessian + lax.stop_gradient(flat) * identity, identity)

    right = jnp.where(ok & moving, matmul(to_user.T, push), 0)
    return -matmul(to_user, _solve_symmetric(hessian, right)), jnp.where(ok, objective, 0)


class _Terms:
    """One member's objective at `coef`, in the user's units, with harmless numbers wherever a row cannot count."""

    def __init__(self, problem: Problem, coef: Array, ok: Array) -> None:
        self.family = family = problem.family
        self.coef = coef
        X, y, weights, offset = problem.X[0], problem.y[0], problem.weights[0], problem.offset[0]

        # A row of weight 0 still has a derivative in that weight, unless its loss is not finite.
        design = lax.stop_gradient(problem.design()[0].T)
        eta, loose_y = lax.stop_gradient((matmul(design, coef) + offset, y))
        finite = jnp.isfinite(family.loss(eta, loose_y) + family.slope(eta, loose_y) + jnp.square(design).sum(1))
        usable = ok & family.in_support(y) & finite

        self.design = problem.replace(X=jnp.where(usable[:, None], X, 0)[None]).design()[0].T
        self.y = jnp.where(usable, y, family.typical_mean)
        typical = family.typical_eta(coef.dtype)
        self.eta = jnp.where(usable, matmul(self.design, coef) + jnp.where(usable, offset, 0), typical)
        weights = jnp.where(ok, jnp.where(usable, weights, 0), 1)
        self.share = weights / weights.sum()

        variance = jnp.ones_like(coef)
        if problem.standardize:
            variance = matmul(self.share, jnp.square(self.design - matmul(self.share, self.design)[None]))
        spread = jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)
        self.l1 = jnp.zeros_like(coef) if problem.l1 is None else jnp.where(ok, problem.l1[0], 0) * spread
        self.l2 = jnp.zeros_like(coef) if problem.l2 is None else jnp.where(ok, problem.l2[0], 0) * variance

    def optimality(self) -> tuple[Array, Array]:
        """The gradient, which is zero in the active coefficients at the optimum, and the objective."""
        lasso, ridge = self.l1 * jnp.sign(self.coef), self.l2 * self.coef
        gradient = matmul(self.share * self.family.slope(self.eta, self.y), self.design) + lasso + ridge
        return gradient, matmul(self.share, self.family.loss(self.eta, self.y)) + matmul(lasso + ridge / 2, self.coef)

    def curvatures(self) -> Array:
        """Observed, not expected: under a non-canonical link only these give the true derivative."""
        return self.share * derivative(lambda eta: self.family.slope(eta, self.y), self.eta)


def _solve_symmetric(matrix: Array, right: Array) -> Array:
    inverse = invert(lax.stop_gradient(matrix)[..., None])[..., 0]

    def refined(times: Callable[[Array], Any], right: Array) -> Array:
        guess = matmul(inverse, right)
        return guess + matmul(inverse, right - times(guess))

    return lax.custom_linear_solve(lambda vector: matmul(matrix, vector), right, refined, symmetric=True)
