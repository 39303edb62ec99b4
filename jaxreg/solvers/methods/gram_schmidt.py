"""Least squares on the first columns of a design, for every number of them at once, by modified Gram-Schmidt.

It never forms the Gram matrix, so it also holds up for polynomials of high degree.
"""

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float
from jaxreg.linalg.products import einsum
from jaxreg.solvers.precision import GRAM_SCHMIDT_SAFETY
from jaxreg.solvers.problem import Problem


def solve_nested(problem: Problem, tol: Array) -> tuple[Float[Array, "k B k"], Float[Array, "k B"], Bool[Array, "k B"]]:
    """Return the coefficients and objectives of the fits to 1 to k columns, and whether each is reliable."""
    size, n, k, dtype = problem.size, problem.n_rows, problem.n_coef, problem.dtype
    norm_weights = problem.weights / problem.weights.sum(1, keepdims=True)
    response = xp.broadcast_to((problem.y - problem.offset)[:, None], (size, 1, n))
    columns = xp.concatenate([xp.broadcast_to(problem.design(), (size, k, n)), response], axis=1)
    columns = xp.where(norm_weights[:, None] == 0, 0, columns * xp.sqrt(norm_weights)[:, None])
    lengths = einsum("bkn,bkn->bk", columns, columns)[:, :k]
    # Each column carries the coefficients that make it from the original ones. The response's end up as minus the fit.
    recipes = xp.broadcast_to(xp.eye(k + 1, k, dtype=dtype), (size, k + 1, k))

    def project(state: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], tuple[Array, Array, Array]]:
        column, recipe = (xp.dynamic_index_in_dim(part, j, 1) for part in state)
        products = einsum("bkn,bn->bk", state[0], column[:, 0])
        square = xp.dynamic_index_in_dim(products, j, 1)
        factors = (products / square)[..., None]
        columns, recipes = state[0] - factors * column, state[1] - factors * recipe
        amplification = xp.sqrt((xp.square(recipe[:, 0]) * lengths).sum(1) / square[:, 0])
        return (columns, recipes), (-recipes[:, k], xp.square(columns[:, k]).sum(1) / 2, amplification)

    _, (coef, objective, amplification) = xp.scan(project, (columns, recipes), xp.arange(k, dtype=xp.int32))
    reliable = (GRAM_SCHMIDT_SAFETY * xp.finfo(dtype).eps * amplification <= tol[None]) & xp.isfinite(objective)
    return coef, objective, xp.cumsum(~reliable, 0) == 0
