"""The coordinates that the solvers work in.

Coefficients come in three kinds: the user's; standard ones, for centred and scaled columns, in which penalties
and accuracy are stated; and the solver's own, which are the standard ones or a rotation that whitens the design.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array, namespace, pytree, static
from jaxreg.design import OwnDesigns
from jaxreg.linalg.blocks import Block, count_blocks, sum_blocks
from jaxreg.linalg.products import matmul


@pytree
class Scaling:
    """Each array is (k, B). The intercept's column has centre 0 and scale 1."""

    centre: Array
    scale: Array
    spread: Array  # the weighted standard deviation; it differs from `scale` if nothing is centred
    constant: Array  # columns that hold nothing beyond the intercept, and are zeroed
    intercept: bool = static()

    def columns(self, design: Array, absent: Array | bool = False) -> Array:
        """From the user's transposed design (B, k, n) to the standard one, with zeros where it is `absent`."""
        zeroed = self.constant.T[..., None] | absent
        columns = namespace(design).where(zeroed, 0, design - self.centre.T[..., None])
        columns /= self.scale.T[..., None]
        return columns

    def rows(self, design: Array) -> Array:
        """The same for one design (n, k)."""
        return self.columns(design.T[None])[0].T

    def to_user(self, standard: Array) -> Array:
        def convert(standard: Array) -> Array:
            coef = standard / self.scale
            return shift_intercept(coef, -(coef * self.centre).sum(0)) if self.intercept else coef

        return by_class(convert, standard, len(self.scale))

    def from_user(self, coef: Array) -> Array:
        def convert(coef: Array) -> Array:
            standard = coef * self.scale
            return shift_intercept(standard, (coef * self.centre).sum(0)) if self.intercept else standard

        return by_class(convert, coef, len(self.scale))


def by_class(function: Callable[[Array], Array], coef: Array, k: int) -> Array:
    """Apply a function of coefficients (k, B) to each class's, if several are stacked."""
    if len(coef) == k:
        return function(coef)
    classes = coef.reshape(-1, k, coef.shape[1])
    if namespace(coef) is np:
        each = [function(own) for own in classes]
        return namespace(*each).concatenate(each)
    results = jax.vmap(function)(classes)
    return results.reshape(-1, results.shape[2])


def repeat_for_classes(values: Array, length: int) -> Array:
    return values if len(values) in (1, length) else namespace(values).tile(values, (length // len(values), 1))


def for_each_class(matrix: Array, n_classes: int) -> Array:
    """The matrix that applies this one to each class's coefficients."""
    return matrix if n_classes == 1 else namespace(matrix).kron(np.eye(n_classes, dtype=matrix.dtype), matrix)


def is_intercept(k: int, intercept: bool) -> Array:
    """A mask (k, 1)."""
    return np.arange(k)[:, None] < int(intercept)


def shift_intercept(coef: Array, shift: Array) -> Array:
    return coef + namespace(coef, shift).where(is_intercept(len(coef), True), shift[None], 0)


def standardise(columns: Array, share: Array, intercept: bool) -> tuple[Scaling, Array]:
    """The scaling of finite `columns` (B, k, n), by row weights `share` (B, n) that sum to 1; and the result."""
    limits = xp.finfo(share.dtype)
    # Measured from one of its own values, a column loses nothing to a large mean, and a constant one is all zeros.
    anchor = xp.take_along_axis(columns, xp.argmax(share, 1)[:, None, None], 2)
    moved = columns - anchor
    mean = OwnDesigns(moved).rmatvec(share)
    floor = limits.tiny / limits.eps
    squares = xp.square(moved - mean.T[..., None])
    variance = OwnDesigns(xp.where(moved == 0, squares, xp.maximum(squares, floor))).rmatvec(share)
    # A spread that has lost bits to underflow is NaN: for the careful path to judge.
    spread = xp.where((variance == 0) | (variance > floor / limits.eps), xp.sqrt(variance), xp.nan)
    scaling = scaling_of(anchor[..., 0].T + mean, spread, intercept)
    if not intercept:
        return scaling, scaling.columns(columns, share[:, None] == 0)
    centre = xp.where(is_intercept(len(mean), True), -1, mean)
    return scaling, dataclasses.replace(scaling, centre=centre).columns(moved, share[:, None] == 0)


def standardise_in_blocks(X: Array, share: Array, intercept: bool) -> tuple[Scaling, Array]:
    """The scaling of a long X (n, p) by `share` (n, 1), in one pass; and each standard column's largest value."""
    limits, anchor = xp.finfo(X.dtype), X[xp.argmax(share)][None]

    def term(block: Block) -> tuple[Array, Array, Array]:
        weights, moved = block.once(block.of(share, 0)), block.of(X, 0) - anchor
        moved = moved if xp.surely(weights != 0) else xp.where(weights == 0, 0, moved)
        return matmul(weights.T, moved), matmul(weights.T, moved * moved), xp.abs(moved).max(0, keepdims=True)

    def add(totals: tuple[Array, ...], own: tuple[Array, ...]) -> tuple[Array, ...]:
        return totals[0] + own[0], totals[1] + own[1], xp.maximum(totals[2], own[2])

    totals = sum_blocks(term, len(X), count_blocks(*X.shape), add=add)
    anchor = xp.pad(anchor.T, ((int(intercept), 0), (0, 0)), constant_values=1)
    mean, square, reach = (xp.pad(each.T, ((int(intercept), 0), (0, 0))) for each in totals)
    variance = square - mean * mean
    sound = (reach == 0) | (variance > xp.maximum(limits.eps**0.3 * square, limits.tiny / limits.eps**2))
    scaling = scaling_of(anchor + mean, xp.where(sound, xp.sqrt(variance), xp.nan), intercept)
    return scaling, (reach + xp.abs(anchor - scaling.centre)) / scaling.scale


def standardise_exactly(rows: Array, share: Array, intercept: bool) -> Scaling:
    """`standardise` for `rows` (n, k) and `share` (n, 1), in which no square overflows and no constant varies."""
    xp = namespace(rows)
    anchor = rows[xp.argmax(share)][:, None]
    moved = rows - anchor.T
    moved = moved if xp is np and share.all() else xp.where(share > 0, moved, 0)
    reach = xp.maximum(moved.max(0), -moved.min(0))[:, None]
    moved /= xp.where(reach > 0, reach, 1).T
    mean = matmul(moved.T, share)
    moved -= mean.T  # in place, since new memory costs NumPy more than the arithmetic
    moved *= moved
    spread = xp.sqrt(matmul(moved.T, share))
    return scaling_of(anchor + reach * mean, reach * spread, intercept)


def scaling_of(mean: Array, spread: Array, intercept: bool) -> Scaling:
    xp = namespace(mean)
    # Differences in the last bit are rounding, not data.
    spread = xp.where(spread <= xp.finfo(mean.dtype).eps * xp.abs(mean), 0, spread)
    ones = is_intercept(len(mean), intercept)
    scale = spread if intercept else xp.hypot(spread, mean)
    constant = ~ones & (scale == 0)
    centre = xp.where(ones | (not intercept), 0, mean)
    return Scaling(centre, xp.where(ones | constant, 1, scale), spread, constant, intercept)
