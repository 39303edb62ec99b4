"""One dense design that all the members of a tile share."""

from typing import NamedTuple

from jaxreg import backend
from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float, Int
from jaxreg.design.pairs import column_pairs, triangle, unpack
from jaxreg.design.per_member import OwnDesigns
from jaxreg.linalg.blocks import Block
from jaxreg.linalg.products import einsum, inner, matmul

MAX_PAIRED = 128  # Beyond so many columns, their pairwise products no longer give a tile's Gram matrices faster.


class SharedDesign(NamedTuple):
    """One design for all members. Values for the rows are (n, B)."""

    rows: Float[Array, "n k"]
    columns: Float[Array, "k n"] | None = None  # the transpose, made once
    pairs: Float[Array, "pairs n"] | None = None  # the products of every two columns

    @classmethod
    def for_many(cls, rows: Array, *, pairs: bool) -> "SharedDesign":
        """With `pairs`, and room for them, the Gram matrices of a whole tile are one matrix product."""
        pairs = pairs & (rows.size * rows.shape[1] // 2 * rows.dtype.itemsize <= backend.current().pair_bytes)
        return cls(rows, rows.T, column_pairs(rows.T) if pairs else None)

    def block(self, block: Block) -> "SharedDesign":
        """XLA would copy these rows' pairs, and makes them again as quickly."""
        parts = (self.columns, self.pairs if xp.eager else None)
        return SharedDesign(block.of(self.rows, 0), *(None if part is None else block.of(part, 1) for part in parts))

    def take_rows(self, chosen: Int[Array, "B m"]) -> "OwnDesigns":
        rows = self.rows[chosen] if xp.eager else xp.asarray(self.rows).at[chosen].get(mode="promise_in_bounds")
        return OwnDesigns(rows.mT)

    def with_identity(self) -> "SharedDesign":
        rows = xp.concatenate([self.rows, xp.eye(self.n_columns, dtype=self.rows.dtype)])
        return SharedDesign(rows, None if self.columns is None else rows.T)

    def with_pairs(self) -> "SharedDesign":
        return self if self.columns is None or self.pairs is not None else self.for_many(self.rows, pairs=True)

    def row_lengths(self) -> Array:
        return xp.sqrt(xp.square(self.rows).sum(1, keepdims=True))

    @property
    def row_axis(self) -> int:
        return 0

    @property
    def n_columns(self) -> int:
        return self.rows.shape[1]

    def matvec(self, coef: Float[Array, "k B"]) -> Float[Array, "n B"]:
        return matmul(self.rows, coef)

    def rmatvec(self, values: Float[Array, "n B"]) -> Float[Array, "k B"]:
        return einsum("nk,nb->kb", self.rows, values) if self.columns is None else matmul(self.columns, values)

    def moments(self, weights: Array, values: Array) -> Array:
        """A factor that all members share goes on the design, which is the smaller of the two."""
        own, other = (weights, values) if values.shape[1] == 1 else (values, weights)
        if self.columns is None or other.shape[1] > 1:
            return self.rmatvec(weights * values)
        return matmul(self.columns * other.T, own)

    def quad_diag(self, matrix: Float[Array, "k k B"]) -> Float[Array, "n B"]:
        if (pairs := self._pairs_for(matrix.shape[-1])) is not None:
            first, second, _ = triangle(self.n_columns)
            entries = matrix[first, second] * (1 + (first != second)).astype(matrix.dtype)[:, None]
            return matmul(pairs.T, entries)
        return xp.map(lambda own: inner(matmul(self.rows, own), self.rows, 1), xp.moveaxis(matrix, -1, 0)).T

    def makes_pairs(self, members: int) -> bool:
        """Tell whether `gram` will make the pairs for itself."""
        return self.pairs is None and self.columns is not None and members >= 8 and self.n_columns <= MAX_PAIRED

    def gram(self, weights: Float[Array, "n B"]) -> Float[Array, "k k B"]:
        if (pairs := self._pairs_for(weights.shape[1])) is not None:
            return unpack(matmul(pairs, weights), self.n_columns)
        if weights.shape[1] > 1:  # one at a time, since a weighted copy of the design for each would not fit
            return xp.moveaxis(xp.map(lambda own: self.gram(own[:, None])[..., 0], weights.T), 0, -1)
        if xp.surely(weights >= 0):  # BLAS then sees that the product is symmetric, and does half the work.
            return ((scaled := self.rows * xp.sqrt(weights)).T @ scaled)[..., None]
        return self.rmatvec(self.rows * weights)[..., None]

    def _pairs_for(self, members: int) -> Array | None:
        return column_pairs(self.columns) if self.columns is not None and self.makes_pairs(members) else self.pairs
