"""One dense design that all the members of a tile share."""

from typing import NamedTuple

from jaxreg import backend
from jaxreg.array_api import xp
from jaxreg.arrays import Array
from jaxreg.design.pairs import column_pairs, triangle, unpack
from jaxreg.design.per_member import OwnDesigns
from jaxreg.linalg.blocks import Block
from jaxreg.linalg.products import einsum, inner, matmul

MAX_PAIRED = 128  # Beyond so many columns, their pairwise products no longer give a tile's Gram matrices faster.


class SharedDesign(NamedTuple):
    """One design for all members. Values for the rows are (n, B)."""

    rows: Array  # (n, k)
    columns: Array | None = None  # (k, n): the transpose, made once
    pairs: Array | None = None  # (k (k + 1) / 2, n): the products of every two columns

    @classmethod
    def for_many(cls, rows: Array, *, pairs: bool) -> "SharedDesign":
        """With `pairs`, and room for them, the Gram matrices of a whole tile are one matrix product."""
        pairs = pairs & (rows.size * rows.shape[1] // 2 * rows.dtype.itemsize <= backend.current().pair_bytes)
        return cls(rows, rows.T, column_pairs(rows.T) if pairs else None)

    def block(self, block: Block) -> "SharedDesign":
        """Return some of the rows. XLA would copy their pairs, and makes them again as quickly."""
        parts = (self.columns, self.pairs if xp.eager else None)
        return SharedDesign(block.of(self.rows, 0), *(None if part is None else block.of(part, 1) for part in parts))

    def take_rows(self, chosen: Array) -> "OwnDesigns":
        """Each member's own choice (B, m) of the rows."""
        rows = self.rows[chosen] if xp.eager else xp.asarray(self.rows).at[chosen].get(mode="promise_in_bounds")
        return OwnDesigns(rows.mT)

    def with_identity(self) -> "SharedDesign":
        """With one more row for each column."""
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

    def matvec(self, coef: Array) -> Array:
        return matmul(self.rows, coef)

    def rmatvec(self, values: Array) -> Array:
        return einsum("nk,nb->kb", self.rows, values) if self.columns is None else matmul(self.columns, values)

    def moments(self, weights: Array, values: Array) -> Array:
        """`rmatvec(weights * values)`. A factor that is shared goes on the design, the smaller of the two."""
        own, other = (weights, values) if values.shape[1] == 1 else (values, weights)
        if self.columns is None or other.shape[1] > 1:
            return self.rmatvec(weights * values)
        return matmul(self.columns * other.T, own)

    def quad_diag(self, matrix: Array) -> Array:
        """`x @ matrix @ x` for each row, and each member's symmetric `matrix` (k, k, B)."""
        if self.pairs is not None or self.makes_pairs(matrix.shape[-1]):
            first, second, _ = triangle(self.n_columns)
            entries = matrix[first, second] * (1 + (first != second)).astype(matrix.dtype)[:, None]
            return matmul((column_pairs(self.columns) if self.pairs is None else self.pairs).T, entries)
        return xp.map(lambda own: inner(matmul(self.rows, own), self.rows, 1), xp.moveaxis(matrix, -1, 0)).T

    def makes_pairs(self, members: int) -> bool:
        """Whether `gram` will make the pairs for itself."""
        return self.pairs is None and self.columns is not None and members >= 8 and self.n_columns <= MAX_PAIRED

    def gram(self, weights: Array) -> Array:
        """`X.T @ diag(weights) @ X`, as (k, k, B)."""
        if self.pairs is not None or self.makes_pairs(weights.shape[1]):
            pairs = column_pairs(self.columns) if self.pairs is None else self.pairs
            return unpack(matmul(pairs, weights), self.n_columns)
        if weights.shape[1] > 1:  # one at a time, since a weighted copy of the design for each would not fit
            return xp.moveaxis(xp.map(lambda own: self.gram(own[:, None])[..., 0], weights.T), 0, -1)
        if xp.surely(weights >= 0):  # BLAS then sees that the product is symmetric, and does half the work.
            return ((scaled := self.rows * xp.sqrt(weights)).T @ scaled)[..., None]
        return self.rmatvec(self.rows * weights)[..., None]
