"""Inverses of a tile of small symmetric positive definite matrices."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxreg import backend

MAX_SWEEP_SIZE = 40


def invert(matrix: Array) -> Array:
    """The inverses of `matrix` (k, k, B). One that is not positive definite comes back as NaN.

    A CPU's LAPACK is never handed a batch: on JAX 0.10, two such calls at once can deadlock.
    """
    if len(matrix) <= MAX_SWEEP_SIZE:
        return _sweep(matrix)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)

    return _each(lambda own: cho_solve((_cholesky(own), True), identity), matrix)


def inverse_factor(matrix: Array) -> Array:
    """Triangular `F` (k, k, B) such that `F' F` inverts `matrix`. To apply it twice loses half as many digits."""
    k, identity = len(matrix), identity_like(matrix)
    if k > MAX_SWEEP_SIZE:
        return _each(lambda own: solve_triangular(_cholesky(own), identity[..., 0], lower=True), matrix)
    index = jnp.arange(k, dtype=jnp.uint32)[:, None]

    def eliminate(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # Gaussian elimination in place: left of the pivot, the identity's columns take over from the finished ones.
        work, column, row = carry
        emptied = (index[:, None] >= j) & (index[None] + 1 == j)
        work = jnp.where(emptied, 0, work) - column[:, None] * row[None]
        row = lax.dynamic_index_in_dim(work, j, keepdims=False)
        return work, jnp.where(index > j, row / lax.dynamic_index_in_dim(row, j), 0), jnp.where(index == j, 1, row)

    zero = jnp.zeros_like(matrix[0])
    work, *_ = lax.fori_loop(np.uint32(0), np.uint32(k), eliminate, (matrix, zero, zero))
    lower = jnp.where(index[:, None] > index[None], work, identity)
    return lower * lax.rsqrt(diagonal(work))[:, None]


def log_determinant(matrix: Array) -> Array:
    """Of positive definite `matrix` (k, k, B)."""
    return -2 * jnp.log(diagonal(inverse_factor(matrix))).sum(0)


def diagonal(matrix: Array) -> Array:
    """From (k, k, B) to (k, B)."""
    k = len(matrix)
    return matrix.reshape(k * k, -1)[:: k + 1]


def identity_like(matrix: Array) -> Array:
    return jnp.eye(len(matrix), dtype=matrix.dtype)[..., None]


def with_unit_diagonal(matrix: Array) -> Array:
    """With 1 on the diagonal for a column of zeros, which stands for one that has been dropped."""
    return matrix + jnp.where(diagonal(matrix)[None] == 0, identity_like(matrix), 0)


def _cholesky(matrix: Array) -> Array:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def _each(function: Callable[[Array], Array], matrix: Array) -> Array:
    if backend.current().accelerated:
        return jax.vmap(function, -1, -1)(matrix)
    return jnp.moveaxis(lax.map(function, jnp.moveaxis(matrix, -1, 0)), 0, -1)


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
    swept, _ = lax.fori_loop(np.uint32(0), np.uint32(k + 1), eliminate, (matrix * units, jnp.zeros_like(unit)))
    return (2 * identity_like(matrix) - swept) * units
