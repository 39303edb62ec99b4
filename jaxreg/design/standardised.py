"""One long design, standardised without being copied."""

from typing import NamedTuple

import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array
from jaxreg.design.dense import SharedDesign
from jaxreg.design.scaling import Scaling, scaling_of
from jaxreg.linalg.blocks import Block, count_blocks, sum_blocks
from jaxreg.linalg.products import matmul

MAX_IMPLICIT_CENTRE = (
    30  # standard deviations. A product loses that factor of its precision, and a Gram matrix its square.
)


class StandardisedDesign(NamedTuple):
    """Values for the rows are (n, 1). A row that holds anything absurd must have weight 0.

    XLA standardises each block as it reads it. NumPy, where that keeps the digits, multiplies by X as it is and
    transforms the small side instead.
    """

    X: Array  # (n, p)
    centre: Array  # (1, k); one longer than X's rows if there is a column of ones
    factor: Array
    implicit: Array  # whether X is finite throughout, and no column lies far from 0

    @classmethod
    def of(cls, X: Array, share: Array, intercept: bool) -> tuple["StandardisedDesign", Scaling, Array]:
        """Standardise by `share` (n, 1) in one pass. Also return the scaling, and a bound on the rows' lengths."""
        limits, anchor = xp.finfo(X.dtype), X[xp.argmax(share)][None]

        def term(block: Block) -> tuple[Array, ...]:
            weights, moved = block.once(block.of(share, 0)), block.of(X, 0) - anchor
            absurd = xp.zeros(1, X.dtype)
            if not xp.surely(weights != 0):
                absurd, moved = xp.abs(moved).max()[None] if xp.eager else absurd, xp.where(weights == 0, 0, moved)
            return matmul(weights.T, moved), matmul(weights.T, moved * moved), _largest(moved), absurd

        def add(totals: tuple[Array, ...], own: tuple[Array, ...]) -> tuple[Array, ...]:
            return totals[0] + own[0], totals[1] + own[1], *map(xp.maximum, totals[2:], own[2:])

        *totals, absurd = sum_blocks(term, len(X), count_blocks(*X.shape), add=add)
        anchor = xp.pad(anchor.T, ((int(intercept), 0), (0, 0)), constant_values=1)
        mean, square, reach = (xp.pad(each.T, ((int(intercept), 0), (0, 0))) for each in totals)
        variance = square - mean * mean
        sound = (reach == 0) | (variance > xp.maximum(limits.eps**0.3 * square, limits.tiny / limits.eps**2))
        scaling = scaling_of(anchor + mean, xp.where(sound, xp.sqrt(variance), xp.nan), intercept)
        factor = xp.where(scaling.constant, 0, 1 / scaling.scale)
        implicit = (xp.abs(scaling.centre * factor) < MAX_IMPLICIT_CENTRE).all() & (
            absurd[0] + scaling.scale.max() < 1e100
        )
        longest = xp.linalg.norm((reach + xp.abs(anchor - scaling.centre)) / scaling.scale, axis=0)
        return cls(X, scaling.centre.T, factor.T, implicit), scaling, longest

    def block(self, block: Block) -> "SharedDesign | StandardisedDesign":
        some = self._replace(X=block.of(self.X, 0))
        return some if xp.surely(self.implicit) else some._explicit()

    @property
    def row_axis(self) -> int:
        return 0

    @property
    def n_columns(self) -> int:
        return self.centre.shape[1]

    def matvec(self, coef: Array) -> Array:
        if not xp.surely(self.implicit):
            return self._explicit().matvec(coef)
        raw, first = coef * self.factor.T, self.n_columns - self.X.shape[1]
        return matmul(self.X, raw[first:]) + (raw[:first].sum(0) - self.centre @ raw)

    def rmatvec(self, values: Array) -> Array:
        if xp.surely(self.implicit):
            return self._standard(values.sum(0, keepdims=True), self.X.T @ values)

        def term(block: Block) -> Array:
            return self.block(block).rmatvec(block.once(block.of(values, 0)))

        return sum_blocks(term, len(values), count_blocks(len(values), self.n_columns))

    def moments(self, weights: Array, values: Array) -> Array:
        return self.rmatvec(weights * values)

    def gram(self, weights: Array) -> Array:
        if not xp.surely(self.implicit):
            return self._explicit().gram(weights)
        edge, inner = weights.T @ self.X, SharedDesign(self.X).gram(weights)[..., 0]
        return self._standard(self._standard(weights.sum(0, keepdims=True), edge.T).T, self._standard(edge, inner).T)[
            ..., None
        ]

    def quad_diag(self, matrix: Array) -> Array:
        return self._explicit().quad_diag(matrix)

    def _explicit(self) -> SharedDesign:
        rows = xp.pad(self.X, ((0, 0), (self.n_columns - self.X.shape[1], 0)), constant_values=1)
        rows = (rows - self.centre) * self.factor
        return SharedDesign(xp.where(xp.abs(rows) < xp.inf, rows, 0))

    def _standard(self, with_ones: Array, with_columns: Array) -> Array:
        """From the products (1, m) and (p, m) of some values with ones and with X, to those with the design."""
        raw = np.concatenate([with_ones[: self.n_columns - len(with_columns)], with_columns])
        return (raw - self.centre.T * with_ones) * self.factor.T


def _largest(rows: Array) -> Array:
    """Return each column's greatest magnitude (1, p). NumPy is slow to reduce short rows, so it folds them first."""
    sizes, whole = xp.abs(rows), len(rows) // 32 * 32
    if xp.eager and whole and sizes.flags.c_contiguous:
        sizes = np.concatenate([sizes[:whole].reshape(whole // 32, -1).max(0).reshape(32, -1), sizes[whole:]])
    return sizes.max(0, keepdims=True)
