"""Inverses of a tile of small symmetric positive definite matrices."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

MAX_SWEEP_SIZE = 40


def invert(matrix: Array) -> Array:
    """The inverses of `matrix` (k, k, B). One that is not positive definite comes back as NaN.

    LAPACK is never handed a batch: on JAX 0.10, two such calls at once can deadlock.
    """
    if len(matrix) <= MAX_SWEEP_SIZE:
        return _sweep(matrix)[0]
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    inverses = lax.map(lambda own: solve_positive(own, identity), jnp.moveaxis(matrix, -1, 0))
    return jnp.moveaxis(inverses, 0, -1)


def solve_positive(matrix: Array, right: Array) -> Array:
    """Solve one positive definite system by Cholesky's factorisation."""
    return cho_solve((lax.linalg.cholesky(matrix, symmetrize_input=False), True), right)


def diagonal(matrix: Array) -> Array:
    """From (k, k, B) to (k, B)."""
    k = len(matrix)
    return matrix.reshape(k * k, -1)[:: k + 1]


def identity_like(matrix: Array) -> Array:
    return jnp.eye(len(matrix), dtype=matrix.dtype)[..., None]


def cholesky_pair(matrix: Array) -> tuple[Array, Array]:
    """For one matrix (k, k), the upper triangular R with `R.T @ R == matrix`, and its inverse."""
    _, unit, updates, roots = _sweep(matrix[..., None])
    updates, roots = updates[..., 0], roots[:, 0, 0]
    # Beyond its pivot, an update is a row of R. Before it, it holds the pivot column's regression on the rest.
    return (jnp.triu(updates, 1) + jnp.diag(1 / roots)) / unit.T, (jnp.diag(roots) - jnp.tril(updates, -1).T) * unit


def _sweep(matrix: Array) -> tuple[Array, Array, Array, Array]:
    """The sweep operator, as one symmetric rank-one update for each pivot, across all members at once.

    Returns the inverse; and the diagonal scaling, the updates and the pivots' inverse roots that led to it.
    """
    k = len(matrix)
    index = jnp.arange(k + 1, dtype=jnp.uint32)

    def eliminate(carry: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        # The update is carried to the next turn. Computed where it is used, XLA would not vectorise it.
        swept, update = carry
        swept -= update[:, None] * update[None]
        row = lax.dynamic_index_in_dim(swept, j, keepdims=False)
        root = lax.rsqrt(lax.dynamic_index_in_dim(row, j))
        update = jnp.where(index[:k, None] == j, row - 1, row) * root
        return (swept, update), (update, root)

    # This form of the update cancels unless the pivots are near 1, so the diagonal is scaled to that first.
    unit = lax.rsqrt(diagonal(matrix))
    units = unit[:, None] * unit[None]
    (swept, _), (updates, roots) = lax.scan(eliminate, (matrix * units, jnp.zeros_like(unit)), index)
    return (2 * identity_like(matrix) - swept) * units, unit, updates[:k], roots[:k]
