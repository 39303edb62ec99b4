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
        return _sweep(matrix)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)

    def invert_one(own: Array) -> Array:
        return cho_solve((lax.linalg.cholesky(own, symmetrize_input=False), True), identity)

    return jnp.moveaxis(lax.map(invert_one, jnp.moveaxis(matrix, -1, 0)), 0, -1)


def log_determinant(matrix: Array) -> Array:
    """Of positive definite `matrix` (k, k, B), by elimination across all members at once."""

    def eliminate(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, total = carry
        row = lax.dynamic_index_in_dim(rest, j, keepdims=False)
        pivot = lax.dynamic_index_in_dim(row, j)
        return rest - row[:, None] * (row / pivot)[None], total + jnp.log(pivot[0])

    return lax.fori_loop(0, len(matrix), eliminate, (matrix, jnp.zeros_like(matrix[0, 0])))[1]


def diagonal(matrix: Array) -> Array:
    """From (k, k, B) to (k, B)."""
    k = len(matrix)
    return matrix.reshape(k * k, -1)[:: k + 1]


def identity_like(matrix: Array) -> Array:
    return jnp.eye(len(matrix), dtype=matrix.dtype)[..., None]


def _sweep(matrix: Array) -> Array:
    """The sweep operator, written as one symmetric rank-one update for each pivot, across all members at once."""
    k = len(matrix)
    index = jnp.arange(k, dtype=jnp.uint32)[:, None]

    def eliminate(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # The update is carried to the next turn. Computed where it is used, XLA would not vectorise it.
        swept, update = carry
        swept -= update[:, None] * update[None]
        row = lax.dynamic_index_in_dim(swept, j, keepdims=False)
        return swept, jnp.where(index == j, row - 1, row) * lax.rsqrt(lax.dynamic_index_in_dim(row, j))

    # This form of the update cancels unless the pivots are near 1, so the diagonal is scaled to that first.
    unit = lax.rsqrt(diagonal(matrix))
    units = unit[:, None] * unit[None]
    swept, _ = lax.fori_loop(jnp.uint32(0), jnp.uint32(k + 1), eliminate, (matrix * units, jnp.zeros_like(unit)))
    return (2 * identity_like(matrix) - swept) * units
