"""A dense design for each member of a tile."""

from typing import NamedTuple

import jax
import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float
from jaxreg.design.pairs import column_pairs, unpack
from jaxreg.linalg.blocks import Block
from jaxreg.linalg.products import einsum

MAX_OWN_PAIRED = 16


class OwnDesigns(NamedTuple):
    """A design for each member. Values for the rows are (B, n)."""

    columns: Float[Array, "B k n"]
    pairs: Float[Array, "B pairs n"] | None = None

    def with_pairs(self) -> "OwnDesigns":
        """XLA takes a narrow design's Gram matrix faster as one product with its pairs of columns."""
        members, k, _ = self.columns.shape
        paired = members > 1 and k <= MAX_OWN_PAIRED and not xp.eager
        return OwnDesigns(self.columns, column_pairs(self.columns) if paired else None)

    def take_rows(self, chosen: Array) -> "OwnDesigns":
        return OwnDesigns(xp.take_along_axis(self.columns, chosen[:, None], 2, mode="promise_in_bounds"))

    def with_identity(self) -> "OwnDesigns":
        members, k, _ = self.columns.shape
        identity = xp.broadcast_to(xp.eye(k, dtype=self.columns.dtype), (members, k, k))
        return OwnDesigns(xp.concatenate([self.columns, identity], 2))

    def row_lengths(self) -> Array:
        if xp.eager:
            return np.sqrt(np.einsum("bkn,bkn->bn", self.columns, self.columns))
        return xp.sqrt(OwnDesigns(xp.square(self.columns)).matvec(xp.ones_like(self.columns[..., 0].T)))

    def block(self, block: Block) -> "OwnDesigns":
        return jax.tree.map(lambda part: block.of(part, 2), self)

    @property
    def row_axis(self) -> int:
        return 1

    @property
    def n_columns(self) -> int:
        return self.columns.shape[1]

    def matvec(self, coef: Array) -> Array:
        return einsum("bk,bkn->bn", coef.T, self.columns)

    def rmatvec(self, values: Array) -> Array:
        return einsum("bkn,bn->bk", self.columns, xp.broadcast_to(values, self.columns.shape[::2])).T

    def moments(self, weights: Array, values: Array) -> Array:
        return self.rmatvec(weights * values)

    def quad_diag(self, matrix: Array) -> Array:
        products = einsum("ijb,bjn->bin", matrix, self.columns) * self.columns
        return OwnDesigns(products).matvec(xp.ones_like(matrix[0]))

    def gram(self, weights: Array) -> Array:
        if self.pairs is not None:
            return unpack(OwnDesigns(self.pairs).rmatvec(weights), self.n_columns)
        return einsum("bin,bjn->ijb", self.columns * weights[:, None], self.columns)
