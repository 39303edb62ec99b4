"""Products of a design matrix with a tile of members.

Shapes: `n` rows, `k` columns, `B` members. An axis of length 1 in place of `B` is shared by all members.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Without this, GPUs and TPUs round float32 operands to TF32 or bfloat16.
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)

MAX_PAIR_BYTES = 2**28


class Design(NamedTuple):
    """One design matrix for each member, or one for all."""

    rows: Array  # (B, n, k)
    columns: Array | None = None  # (k, n): a shared design, transposed once
    pairs: Array | None = None  # (k (k + 1) / 2, n): the products of every two of its columns

    @classmethod
    def shared(cls, rows: Array, *, pairs: bool) -> "Design":
        """A design `(1, n, k)` laid out for many members. With `pairs`, all their Gram matrices are one product."""
        columns = rows[0].T
        first, second = np.triu_indices(len(columns))
        if not pairs or len(first) * columns[0].size * columns.dtype.itemsize > MAX_PAIR_BYTES:
            return cls(rows, columns)
        return cls(rows, columns, columns[first] * columns[second])

    def times(self, coef: Array) -> Array:
        """`X @ coef`, from (k, B) to (n, B)."""
        if len(self.rows) == 1:
            return matmul(self.rows[0], coef)
        return einsum("bnk,kb->nb", self.rows, coef)

    def transposed_times(self, values: Array) -> Array:
        """`X.T @ values`, from (n, B) to (k, B)."""
        if self.columns is not None:
            return matmul(self.columns, values)
        if len(self.rows) == 1:
            return einsum("nk,nb->kb", self.rows[0], values)
        return einsum("bnk,nb->kb", self.rows, values)

    def gram(self, weights: Array) -> Array:
        """`X.T @ diag(weights) @ X`, from (n, B) to (k, k, B)."""
        members, _, k = self.rows.shape
        if self.pairs is not None:
            first, second = np.triu_indices(k)
            slot = np.zeros((k, k), np.int32)
            slot[first, second] = slot[second, first] = np.arange(len(first))
            return matmul(self.pairs, weights)[slot]
        if members < weights.shape[1]:
            # One member at a time, since a weighted copy of the design for each would not fit.
            return jnp.moveaxis(lax.map(lambda own: self.gram(own[:, None])[..., 0], weights.T), 0, -1)
        return einsum("bni,bnj->ijb", self.rows * weights.T[..., None], self.rows)


def apply(matrix: Array, vector: Array) -> Array:
    """A symmetric `matrix` (k, k, B) times `vector` (k, B)."""
    if matrix.shape[-1] == 1:
        return matmul(matrix[..., 0], vector)
    return (matrix * vector[:, None]).sum(0)
