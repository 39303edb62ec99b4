"""Sums over the rows of a tile: its loss, gradient and Hessian."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg.arrays import T
from jaxreg.linalg.products import Design, SharedDesign, cut, inner, matmul
from jaxreg.models.families import Family, Gaussian

BLOCK_CELLS = 2**17
MIN_BLOCK = 256


class Rows(NamedTuple):
    """The data, laid out as the design likes them. A row of weight 0 counts for nothing, whatever its loss."""

    family: Family
    design: Design
    y: Array
    weights: Array  # each member's sum to 1
    offset: Array

    def gradient(self, coef: Array) -> Array:
        return self._sum(coef, lambda rows, eta: rows._gradient(eta))

    def value_and_gradient(self, coef: Array) -> tuple[Array, Array]:
        def both(rows: Rows, eta: Array) -> tuple[Array, Array]:
            return rows._weigh(rows.family.loss, eta).sum(rows.design.row_axis), rows._gradient(eta)

        return self._sum(coef, both)

    def hessian(self, coef: Array) -> Array:
        """(k, k, B). For least squares, members that have the same design and weights share one."""

        def gram(rows: Rows, eta: Array) -> Array:
            return rows.design.gram(rows.weights if rows.family.quadratic else rows._weigh(rows.family.curvature, eta))

        (k, members), design = coef.shape, self.design
        pairs = k * k // 16 if isinstance(design, SharedDesign) and design.makes_pairs(members) else 0
        return self._sum(coef, gram, pairs)

    def gram(self, weights: Array) -> Array:
        """The design's Gram matrices (k, k, B) under other weights."""
        members = weights.shape[1 - self.design.row_axis]
        zero = jnp.zeros((self.design.n_columns, members), weights.dtype)
        return self._replace(family=Gaussian(), weights=weights).hessian(zero)

    def curvatures(self, coef: Array) -> Array:
        """The rows' weights in the Hessian."""
        return self._weigh(self.family.curvature, self._eta(coef))

    def averages(self, *values: Array) -> list[Array]:
        """Weighted means (B,) of values that are finite on every row."""
        axis = self.design.row_axis
        if axis == 0 and all(each.shape[1] == 1 for each in values):
            return list(matmul(jnp.hstack(values).T, self.weights))
        return [inner(self.weights, each, axis) for each in values]

    def reaches_edge(self, coef: Array) -> Array:
        """Whether any row's mean is on or beyond the edge of its range."""
        (low, high), axis = self.family.eta_range, self.design.row_axis
        eta = jnp.where(self.weights == 0, jnp.nan, self._eta(coef))
        margin = 8 * jnp.finfo(eta.dtype).eps ** 0.65 * jnp.nanmax(jnp.abs(eta), axis, keepdims=True)
        return ((eta <= low + margin) | (eta >= high - margin)).any(axis)

    def _eta(self, coef: Array) -> Array:
        return self.design.times(coef.astype(self.y.dtype)) + self.offset

    def _gradient(self, eta: Array) -> Array:
        return self.design.transposed_times(self._weigh(self.family.slope, eta))

    def _weigh(self, function: Callable[[Array, Array], Array], eta: Array) -> Array:
        if self.y.shape == eta.shape:
            values = function(eta, self.y)
        else:  # unlike broadcasting, this computes what depends on y alone only once
            members = 1 - self.design.row_axis
            values = jax.vmap(function, (members, None), members)(eta, self.y.squeeze(members))
        return jnp.where(self.weights == 0, 0, self.weights * values)

    def _sum(self, coef: Array, function: Callable[["Rows", Array], T], width: int = 0) -> T:
        """Add up `function(rows, eta)` over blocks of rows, so that on long data its temporaries stay in cache."""
        axis, n = self.design.row_axis, self.y.shape[self.design.row_axis]
        width = max(width, coef.size if axis else max(coef.shape))
        n_blocks = n // max(BLOCK_CELLS // width, MIN_BLOCK)
        if n_blocks <= 2:
            return function(self, self._eta(coef))
        size = -(-n // n_blocks)

        def term(index: Array) -> T:
            start = jnp.minimum(index * size, n - size)
            y, weights, offset = (
                cut(part, start, size, axis) if part.shape[axis] == n else part
                for part in (self.y, self.weights, self.offset)
            )
            # The last block overlaps the one before.
            fresh = jnp.expand_dims(start + jnp.arange(size, dtype=index.dtype) >= index * size, 1 - axis)
            rows = Rows(self.family, self.design.block(start, size), y, jnp.where(fresh, weights, 0), offset)
            return function(rows, rows._eta(coef))

        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, jnp.int32(0)))
        return lax.fori_loop(
            jnp.int32(0), jnp.int32(n_blocks), lambda i, total: jax.tree.map(jnp.add, total, term(i)), zero
        )
