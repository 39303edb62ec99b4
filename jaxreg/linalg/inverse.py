"""Inverses of a tile of small symmetric positive definite matrices."""

from collections.abc import Callable

import jax
import numpy as np

from jaxreg import backend
from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float
from jaxreg.linalg.products import matmul

MAX_SWEEP_SIZE = 40


def invert(matrix: Float[Array, "k k B"]) -> Float[Array, "k k B"]:
    """A matrix that is not positive definite comes back as NaN."""
    if _across_members(matrix):
        return _sweep(matrix)
    return _each(lambda factor: matmul(factor.T, factor), matrix)


def inverse_factor(matrix: Float[Array, "k k B"]) -> Float[Array, "k k B"]:
    """Return a triangular `F` such that `F' F` inverts `matrix`. To apply it twice loses half as many digits."""
    if not _across_members(matrix):
        return _each(lambda factor: factor, matrix)
    k, identity = len(matrix), identity_like(matrix)
    index = xp.arange(k, dtype=xp.uint32)[:, None]

    def eliminate(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # Gaussian elimination in place: left of the pivot, the identity's columns take over from the finished ones.
        work, column, row = carry
        emptied = (index[:, None] >= j) & (index[None] + 1 == j)
        work = xp.where(emptied, 0, work) - column[:, None] * row[None]
        row = xp.dynamic_index_in_dim(work, j, keepdims=False)
        return work, xp.where(index > j, row / xp.dynamic_index_in_dim(row, j), 0), xp.where(index == j, 1, row)

    zero = xp.zeros_like(matrix[0])
    work, *_ = xp.fori_loop(np.uint32(0), np.uint32(k), eliminate, (matrix, zero, zero))
    lower = xp.where(index[:, None] > index[None], work, identity)
    return lower * xp.rsqrt(diagonal(work))[:, None]


def log_determinant(matrix: Float[Array, "k k B"]) -> Float[Array, " B"]:
    return -2 * xp.log(diagonal(inverse_factor(matrix))).sum(0)


def diagonal(matrix: Float[Array, "k k B"]) -> Float[Array, "k B"]:
    k = len(matrix)
    return matrix.diagonal().T if xp.eager else matrix.reshape(k * k, -1)[:: k + 1]


def identity_like(matrix: Array) -> Array:
    return xp.eye(len(matrix), dtype=matrix.dtype)[..., None]


def with_unit_diagonal(matrix: Array) -> Array:
    """Put 1 on the diagonal for a column of zeros, which stands for one that has been dropped."""
    return matrix + xp.where(diagonal(matrix)[None] == 0, identity_like(matrix), 0)


def _across_members(matrix: Array) -> bool:
    """Tell whether to eliminate one pivot at a time in all members at once. A few calls of LAPACK cost NumPy less."""
    k, _, members = matrix.shape
    return k <= MAX_SWEEP_SIZE and (2 * members > k or not xp.eager)


def _each(finish: Callable[[Array], Array], matrix: Array) -> Array:
    """Apply `finish` to the inverse of each member's Cholesky factor.

    A CPU's LAPACK is never handed a batch: on JAX 0.10, two such calls at once can deadlock.
    """

    def of_member(own: Array) -> Array:
        return finish(xp.invert_lower(xp.cholesky(own)))

    if matrix.shape[-1] == 1:
        return of_member(matrix[..., 0])[..., None]
    if not xp.eager and backend.current().accelerated:
        return jax.vmap(of_member, -1, -1)(matrix)
    return xp.moveaxis(xp.map(of_member, xp.moveaxis(matrix, -1, 0)), 0, -1)


def _sweep(matrix: Array) -> Array:
    """Apply the sweep operator, written as one symmetric rank-one update for each pivot."""
    k = len(matrix)
    index = xp.arange(k, dtype=xp.uint32)[:, None]

    def eliminate(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # The update is carried to the next turn. Computed where it is used, XLA would not vectorise it.
        swept, update = carry
        swept = swept - update[:, None] * update[None]
        row = xp.dynamic_index_in_dim(swept, j, keepdims=False)
        return swept, xp.where(index == j, row - 1, row) * xp.rsqrt(xp.dynamic_index_in_dim(row, j))

    # This form of the update cancels unless the pivots are near 1, so the diagonal is scaled to that first.
    unit = xp.rsqrt(diagonal(matrix))
    units = unit[:, None] * unit[None]
    swept, _ = xp.fori_loop(np.uint32(0), np.uint32(k + 1), eliminate, (matrix * units, xp.zeros_like(unit)))
    return (2 * identity_like(matrix) - swept) * units
