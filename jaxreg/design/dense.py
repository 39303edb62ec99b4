"""Products of design matrices with a tile of members.

Shapes: `n` rows, `k` columns, `B` members; an axis of length 1 in place of `B` is shared by all. Coefficients are
(k, B). Arrays with a value for each row are laid out as their design multiplies them fastest.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxreg import backend
from jaxreg.array_api import xp
from jaxreg.arrays import Array
from jaxreg.linalg.blocks import Block, count_blocks, sum_blocks
from jaxreg.linalg.products import einsum, matmul, total

MAX_PAIRED = 128  # Beyond so many columns, their pairwise products no longer give a tile's Gram matrices faster.
MAX_OWN_PAIRED = 16


class SharedDesign(NamedTuple):
    """One design for all members. Values for the rows are (n, B)."""

    rows: Array  # (n, k)
    columns: Array | None = None  # (k, n): the transpose, made once
    pairs: Array | None = None  # (k (k + 1) / 2, n): the products of every two columns

    @classmethod
    def for_many(cls, rows: Array, *, pairs: bool) -> "SharedDesign":
        """With `pairs`, and room for them, the Gram matrices of a whole tile are one matrix product."""
        pairs = pairs & (rows.size * rows.shape[1] // 2 * rows.dtype.itemsize <= backend.current().pair_bytes)
        return cls(rows, rows.T, _pairs(rows.T) if pairs else None)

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
        """`transposed_times(weights * values)`. A factor that is shared goes on the design, the smaller of the two."""
        own, other = (weights, values) if values.shape[1] == 1 else (values, weights)
        if self.columns is None or other.shape[1] > 1:
            return self.rmatvec(weights * values)
        return matmul(self.columns * other.T, own)

    def quad_diag(self, matrix: Array) -> Array:
        """`x @ matrix @ x` for each row, and each member's symmetric `matrix` (k, k, B)."""
        if self.pairs is not None or self.makes_pairs(matrix.shape[-1]):
            first, second, _ = _triangle(self.n_columns)
            entries = matrix[first, second] * (1 + (first != second)).astype(matrix.dtype)[:, None]
            return matmul((_pairs(self.columns) if self.pairs is None else self.pairs).T, entries)
        return xp.map(lambda own: total(matmul(self.rows, own) * self.rows, 1), xp.moveaxis(matrix, -1, 0)).T

    def makes_pairs(self, members: int) -> bool:
        """Whether `gram` will make the pairs for itself."""
        return self.pairs is None and self.columns is not None and members >= 8 and self.n_columns <= MAX_PAIRED

    def gram(self, weights: Array) -> Array:
        """`X.T @ diag(weights) @ X`, as (k, k, B)."""
        if self.pairs is not None or self.makes_pairs(weights.shape[1]):
            return _unpack(matmul(_pairs(self.columns) if self.pairs is None else self.pairs, weights), self.n_columns)
        if weights.shape[1] > 1:  # one at a time, since a weighted copy of the design for each would not fit
            return xp.moveaxis(xp.map(lambda own: self.gram(own[:, None])[..., 0], weights.T), 0, -1)
        return self.rmatvec(self.rows * weights)[..., None]


class OwnDesigns(NamedTuple):
    """A design for each member. Values for the rows are (B, n)."""

    columns: Array  # (B, k, n)
    pairs: Array | None = None  # (B, k (k + 1) / 2, n)

    def with_pairs(self) -> "OwnDesigns":
        """XLA takes a narrow design's Gram matrix faster as one product with its pairs of columns."""
        members, k, _ = self.columns.shape
        paired = members > 1 and k <= MAX_OWN_PAIRED and not xp.eager
        return OwnDesigns(self.columns, _pairs(self.columns) if paired else None)

    def take_rows(self, chosen: Array) -> "OwnDesigns":
        return OwnDesigns(xp.take_along_axis(self.columns, chosen[:, None], 2, mode="promise_in_bounds"))

    def with_identity(self) -> "OwnDesigns":
        members, k, _ = self.columns.shape
        identity = xp.broadcast_to(xp.eye(k, dtype=self.columns.dtype), (members, k, k))
        return OwnDesigns(xp.concatenate([self.columns, identity], 2))

    def row_lengths(self) -> Array:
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
            return _unpack(OwnDesigns(self.pairs).rmatvec(weights), self.n_columns)
        return einsum("bin,bjn->ijb", self.columns * weights[:, None], self.columns)


class LongDesign(NamedTuple):
    """One design, too long to copy: each block is standardised as it is read. Values for the rows are (n, 1)."""

    X: Array  # (n, p). A row that holds anything absurd must have weight 0
    centre: Array  # (1, k); one longer than X's rows if there is a column of ones
    factor: Array

    def block(self, block: Block | None = None) -> SharedDesign:
        rows = self.X if block is None else block.of(self.X, 0)
        rows = xp.pad(rows, ((0, 0), (self.n_columns - rows.shape[1], 0)), constant_values=1)
        rows = (rows - self.centre) * self.factor
        return SharedDesign(xp.where(xp.abs(rows) < xp.inf, rows, 0))

    @property
    def row_axis(self) -> int:
        return 0

    @property
    def n_columns(self) -> int:
        return self.centre.shape[1]

    def matvec(self, coef: Array) -> Array:
        return self.block().matvec(coef)

    def rmatvec(self, values: Array) -> Array:
        def term(block: Block) -> Array:
            return self.block(block).rmatvec(block.once(block.of(values, 0)))

        return sum_blocks(term, len(values), count_blocks(len(values), self.n_columns))

    def moments(self, weights: Array, values: Array) -> Array:
        return self.rmatvec(weights * values)

    def gram(self, weights: Array) -> Array:
        return self.block().gram(weights)

    def quad_diag(self, matrix: Array) -> Array:
        return self.block().quad_diag(matrix)


class ExtendedDesign(NamedTuple):
    """A shared design, and a last column that is each member's own. Values for the rows are (n, B)."""

    shared: SharedDesign
    own: Array  # (n, B)

    def block(self, block: Block) -> "ExtendedDesign":
        return ExtendedDesign(self.shared.block(block), block.of(self.own, 0))

    @property
    def row_axis(self) -> int:
        return 0

    @property
    def n_columns(self) -> int:
        return self.shared.n_columns + 1

    def matvec(self, coef: Array) -> Array:
        return self.shared.matvec(coef[:-1]) + self.own * coef[-1:]

    def rmatvec(self, values: Array) -> Array:
        values = xp.broadcast_to(values, self.own.shape)
        return xp.concatenate([self.shared.rmatvec(values), total(self.own * values, 0)[None]])

    def moments(self, weights: Array, values: Array) -> Array:
        return self.rmatvec(weights * values)

    def quad_diag(self, matrix: Array) -> Array:
        return self.shared.quad_diag(matrix[:-1, :-1]) + self.own * (
            2 * self.matvec(matrix[-1]) - self.own * matrix[-1, -1:]
        )

    def gram(self, weights: Array) -> Array:
        edge = self.rmatvec(weights * self.own)
        corner = self.shared.gram(weights)
        corner = xp.broadcast_to(corner, (*corner.shape[:2], edge.shape[1]))
        return xp.concatenate([xp.concatenate([corner, edge[:-1, None]], axis=1), edge[None]])


HeldDesign = SharedDesign | OwnDesigns
Design = HeldDesign | LongDesign | ExtendedDesign


def _pairs(columns: Array) -> Array:
    """From (..., k, n) to (..., k (k + 1) / 2, n). Gathering whole rows of a matrix is the one fast way."""
    *batch, k, n = columns.shape
    starts = np.arange(0, columns.size // n, k, dtype=np.int32)[:, None]
    flat = columns.reshape(-1, n)
    first, second = (flat[(starts + index).ravel()] for index in _triangle(k)[:2])
    return (first * second).reshape(*batch, -1, n)


def _unpack(triangle: Array, k: int) -> Array:
    """From (k (k + 1) / 2, B), in the order of `_pairs`, to (k, k, B)."""
    return triangle[_triangle(k)[2]]


@functools.lru_cache(maxsize=16)
def _triangle(k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the two columns of each pair, and the place (k, k) of the pair that two columns make."""
    first, second = (index.astype(np.int32) for index in np.triu_indices(k))
    places = np.zeros((k, k), np.int32)
    places[first, second] = places[second, first] = np.arange(len(first))
    return first, second, places
