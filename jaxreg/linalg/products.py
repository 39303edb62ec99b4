"""Products of design matrices with a tile of members.

Shapes: `n` rows, `k` columns, `B` members; an axis of length 1 in place of `B` is shared by all. Coefficients are
(k, B). Arrays with a value for each row are laid out as their design multiplies them fastest.
"""

from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Without this, GPUs and TPUs round float32 operands to TF32 or bfloat16.
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)

MAX_PAIR_BYTES = 2**28
MAX_UNROLLED = 32


class SharedDesign(NamedTuple):
    """One design for all members. Values for the rows are (n, B)."""

    rows: Array  # (n, k)
    columns: Array | None = None  # (k, n): the transpose, made once
    pairs: Array | None = None  # (k (k + 1) / 2, n): the products of every two columns

    @classmethod
    def for_many(cls, rows: Array, *, pairs: bool) -> "SharedDesign":
        """With `pairs`, and room for them, the Gram matrices of a whole tile are one matrix product."""
        first, second = np.triu_indices(rows.shape[1])
        if not pairs or len(first) * len(rows) * rows.dtype.itemsize > MAX_PAIR_BYTES:
            return cls(rows, rows.T)
        return cls(rows, rows.T, rows.T[first] * rows.T[second])

    @property
    def row_axis(self) -> int:
        return 0

    @property
    def n_columns(self) -> int:
        return self.rows.shape[1]

    def times(self, coef: Array) -> Array:
        return matmul(self.rows, coef)

    def transposed_times(self, values: Array) -> Array:
        return einsum("nk,nb->kb", self.rows, values) if self.columns is None else matmul(self.columns, values)

    def gram(self, weights: Array) -> Array:
        """`X.T @ diag(weights) @ X`, as (k, k, B)."""
        if self.pairs is not None:
            k = self.rows.shape[1]
            first, second = np.triu_indices(k)
            slot = np.zeros((k, k), np.int32)
            slot[first, second] = slot[second, first] = np.arange(len(first))
            return matmul(self.pairs, weights)[slot]
        if weights.shape[1] > 1:  # one at a time, since a weighted copy of the design for each would not fit
            return jnp.moveaxis(lax.map(lambda own: self.gram(own[:, None])[..., 0], weights.T), 0, -1)
        return self.transposed_times(self.rows * weights)[..., None]


class OwnDesigns(NamedTuple):
    """A design for each member. Values for the rows are (B, n)."""

    columns: Array  # (B, k, n)

    @property
    def row_axis(self) -> int:
        return 1

    @property
    def n_columns(self) -> int:
        return self.columns.shape[1]

    def times(self, coef: Array) -> Array:
        return einsum("bk,bkn->bn", coef.T, self.columns)

    def transposed_times(self, values: Array) -> Array:
        return einsum("bkn,bn->bk", self.columns, jnp.broadcast_to(values, self.columns.shape[::2])).T

    def gram(self, weights: Array) -> Array:
        return einsum("bin,bjn->ijb", self.columns * weights[:, None], self.columns)


Design = SharedDesign | OwnDesigns


def inner(first: Array, second: Array, axis: int) -> Array:
    """`(first * second).sum(axis)` for matrices. Where one is shared, a matrix product is much the faster."""
    if first.shape == second.shape:
        return (first * second).sum(axis)
    return (matmul(first.T, second) if axis == 0 else matmul(first, second.T)).ravel()


def apply(matrix: Array, vector: Array) -> Array:
    """A symmetric `matrix` (k, k, B) times `vector` (k, B)."""
    if matrix.shape[-1] == 1:
        return matmul(matrix[..., 0].astype(vector.dtype), vector)
    if len(matrix) > MAX_UNROLLED:
        return (matrix.astype(vector.dtype) * vector[:, None]).sum(0)
    # XLA's reductions over a leading axis are ten times slower than this.
    terms = zip(lax.split(matrix.astype(vector.dtype), [1] * len(matrix)), lax.split(vector, [1] * len(matrix)), strict=True)
    return reduce(lax.add, (lax.mul(row, entry[None]) for row, entry in terms))[0]
