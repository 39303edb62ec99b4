"""One long design, standardised without being copied."""

from typing import NamedTuple, Self

import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float
from jaxreg.design.dense import SharedDesign
from jaxreg.design.scaling import Scaling, scaling_of
from jaxreg.linalg.blocks import Block, count_blocks, sum_blocks
from jaxreg.linalg.products import matmul

MIN_VARIANCE_EXPONENT = 0.3  # A one-pass variance below this power of epsilon times the mean square has cancelled.
MAX_IMPLICIT_CENTRE = 30  # standard deviations. A product loses that factor of its precision.


class StandardisedDesign(NamedTuple):
    """Values for the rows are (n, 1). A row that holds anything absurd must have weight 0.

    XLA standardises each block as it reads it. NumPy, where that keeps the digits, multiplies by X as it is and
    transforms the small side instead.
    """

    X: Float[Array, "n p"]
    centre: Float[Array, "1 k"]  # one longer than X's rows if there is a column of ones
    factor: Float[Array, "1 k"]
    implicit: Bool[Array, ""]  # whether X is finite throughout, and no column lies far from 0

    @classmethod
    def of(cls, X: Array, norm_weights: Array, intercept: bool) -> tuple[Self, Scaling, Array]:
        """Standardise by weights (n, 1) in one pass. Also return the scaling, and a bound on the rows' lengths."""
        limits, anchor = xp.finfo(X.dtype), X[xp.argmax(norm_weights)][None]

        def term(block: Block) -> tuple[Array, ...]:
            weights, moved = block.once(block.of(norm_weights, 0)), _less(block.of(X, 0), anchor)
            reach = everywhere = xp.abs(moved).max(0, keepdims=True)
            if not xp.surely(weights != 0):
                counted = weights != 0
                moved = moved * counted if xp.surely(everywhere < xp.inf) else xp.where(counted, moved, 0)
                reach = xp.abs(moved).max(0, keepdims=True)
            return matmul(weights.T, moved), matmul(weights.T, moved * moved), reach, everywhere if xp.eager else reach

        def add(totals: tuple[Array, ...], own: tuple[Array, ...]) -> tuple[Array, ...]:
            return totals[0] + own[0], totals[1] + own[1], *map(xp.maximum, totals[2:], own[2:])

        n_blocks = count_blocks(len(X), max(X.shape[1] // (1 + xp.eager), 1))
        *totals, everywhere = sum_blocks(term, len(X), n_blocks, add=add)
        anchor = xp.pad(anchor.T, ((int(intercept), 0), (0, 0)), constant_values=1)
        mean, square, reach = (xp.pad(each.T, ((int(intercept), 0), (0, 0))) for each in totals)
        variance = square - mean * mean
        least = xp.maximum(limits.eps**MIN_VARIANCE_EXPONENT * square, limits.tiny / limits.eps**2)
        reliable = (reach == 0) | (variance > least)
        scaling = scaling_of(anchor + mean, xp.where(reliable, xp.sqrt(variance), xp.nan), intercept)
        factor = xp.where(scaling.constant, 0, 1 / scaling.scale)
        implicit = (xp.abs(scaling.centre * factor) < MAX_IMPLICIT_CENTRE).all() & (everywhere.max() < 1e100)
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
            ones = values.sum(0, keepdims=True)
            raw = np.concatenate([ones[: self.n_columns - self.X.shape[1]], self.X.T @ values])
            return (raw - self.centre.T * ones) * self.factor.T

        def term(block: Block) -> Array:
            return self.block(block).rmatvec(block.once(block.of(values, 0)))

        return sum_blocks(term, len(values), count_blocks(len(values), self.n_columns))

    def moments(self, weights: Array, values: Array) -> Array:
        return self.rmatvec(weights * values)

    def gram(self, weights: Array) -> Array:
        return self._explicit().gram(weights)

    def quad_diag(self, matrix: Array) -> Array:
        return self._explicit().quad_diag(matrix)

    def _explicit(self) -> SharedDesign:
        first = self.n_columns - self.X.shape[1]
        rows = _less(self.X, self.centre[:, first:], first) * self.factor
        return SharedDesign(rows if xp.surely(self.implicit) else xp.where(xp.abs(rows) < xp.inf, rows, 0))


def _less(rows: Array, centre: Array, n_ones: int = 0) -> Array:
    """Subtract a centre, and put columns of ones in front. NumPy stores the result by columns, for long inner loops."""
    if not xp.eager:
        return xp.pad(rows - centre, ((0, 0), (n_ones, 0)), constant_values=1)
    columns = np.empty((n_ones + rows.shape[1], len(rows)), rows.dtype)
    columns[:n_ones] = 1
    np.subtract(rows.T, centre.T, out=columns[n_ones:])
    return columns.T
