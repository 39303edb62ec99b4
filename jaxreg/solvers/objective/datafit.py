"""Sums over the rows of a tile: its loss, gradient and Hessian."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float, T, replaced
from jaxreg.design import Design, SharedDesign
from jaxreg.linalg.blocks import Block, count_blocks, sum_blocks
from jaxreg.linalg.products import inner, matmul
from jaxreg.models.families.base import LINEAR_CURVATURE, Family
from jaxreg.models.families.evaluation import evaluate
from jaxreg.solvers import exponents

LEAST_CURVATURE = 0.02  # of its mean over y, where a row's curvature is clipped
TAIL_LEEWAY = 0.01  # A row far down a tail may move by this fraction of its distance, and stay as far down.


@dataclasses.dataclass(frozen=True)
class Datafit:
    """The data, laid out as the design likes them. A row of weight 0 counts for nothing, whatever its loss."""

    family: Family  # its numbers are (B,) or (1,)
    design: Design
    y: Array
    weights: Array  # each member's sum to 1
    offset: Array
    stride: Array | None = dataclasses.field(default=None, kw_only=True)  # sums take one block of rows in so many
    usable: Array | None = dataclasses.field(default=None, kw_only=True)
    """Given this mask, the rows outside it count for nothing instead, and a weight of 0 has its true derivative."""
    floored: bool = dataclasses.field(default=False, kw_only=True)
    """Whether a row on a straight stretch of its loss has some curvature all the same, so that a step exists."""

    def replace(self, **changes: Any) -> Self:
        return replaced(self, **changes)

    def in_float32(self, design: Design) -> Self:
        parts = {name: getattr(self, name) for name in ("family", "y", "weights", "offset")}
        return self.replace(design=design, **jax.tree.map(lambda leaf: leaf.astype(xp.float32), parts))

    def given(self, nuisance: Array | None) -> Self:
        return self if nuisance is None else self.replace(family=self.family.given(nuisance.astype(self.y.dtype)))

    def profiled(self, coef: Array) -> Self:
        """Put the family's own number at its best for these coefficients."""
        if not self.family.estimates:
            return self
        axis, eta = self.design.row_axis, self.eta(coef)

        def average(function: Callable[[Array, Array], Array]) -> Array:
            def term(block: Block) -> Array:
                own, y, weights = (block.of(part, axis) for part in (eta, self.y, self.weights))
                return xp.weighted(weights, function(own, y)).sum(axis, keepdims=True)

            if xp.eager and self.usable is None:  # Only NumPy's temporaries would leave the cache.
                return sum_blocks(term, eta.shape[axis], count_blocks(eta.shape[axis], 2 * eta.shape[1 - axis]))
            return self._weighted(function(eta, self.y)).sum(axis, keepdims=True)

        return self.given(self.family.along(axis).estimate(average).squeeze(axis))

    def eta(self, coef: Array) -> Array:
        eta = self._matvec(coef.astype(self.y.dtype))
        eta = eta if self.offset.size == 1 and xp.surely(self.offset == 0) else eta + self.offset
        if self.usable is None:
            return eta
        return xp.where(xp.broadcast_to_rank(self.usable, eta.ndim), eta, self.family.typical_eta(eta.dtype))

    def gradient(self, coef: Float[Array, "k B"]) -> Float[Array, "k B"]:
        return self._sum(coef, lambda datafit, eta: datafit._gradient(eta))

    def nuisance_gradient(self, coef: Array) -> Array:
        return self._weighted(self.each("nuisance_slope", self.eta(coef))).sum(self.design.row_axis)

    def nuisance_hessian(self, coef: Array) -> tuple[Array, Array]:
        """Differentiate `gradient` and `nuisance_gradient` in the nuisance."""
        eta = self.eta(coef)
        coupling, curvature = (self._weighted(self.each(name, eta)) for name in ("coupling", "nuisance_curvature"))
        return self._rmatvec(coupling), curvature.sum(self.design.row_axis)

    def value(self, coef: Float[Array, "k B"]) -> Float[Array, " B"]:
        return self._sum(coef, lambda datafit, eta: datafit._value(eta))

    def value_and_gradient(self, coef: Array) -> tuple[Array, Array]:
        return self._sum(coef, lambda datafit, eta: (datafit._value(eta), datafit._gradient(eta)))

    def hessian(self, coef: Float[Array, "k B"], clipped: Bool[Array, "#B"] | None = None) -> Float[Array, "k k #B"]:
        """Return the loss's Hessian. For least squares, members that have the same design and weights share one.

        For the members marked `clipped`, no row's curvature is negative.
        """

        def gram(datafit: Datafit, eta: Array) -> Array:
            return datafit._gram(datafit.weights if datafit.family.quadratic else datafit._curvatures(eta, clipped))

        (k, members), design = coef.shape, self.design
        pairs = k * k // 16 if isinstance(design, SharedDesign) and design.makes_pairs(members) else 0
        return self._sum(coef, gram, pairs)

    def curvatures(self, coef: Array) -> Array:
        """Return the rows' IRLS weights, clipped so that the Hessian is not indefinite."""
        return self._curvatures(self.eta(coef), xp.full(1, True) if self.family.indefinite else None)

    def per_row(self, curvatures: Array) -> Array:
        """Reduce the curvatures to one weight for each row."""
        return curvatures

    def gram(self, curvatures: Array) -> Float[Array, "k k B"]:
        """Return the Hessian that has these weights."""
        return self._gram(curvatures)

    def gram_matvec(self, curvatures: Array, vector: Array) -> Array:
        return self.design.rmatvec(curvatures * self.design.matvec(vector))

    def gram_block(self, curvatures: Array, columns: Array) -> Array:
        """Return that Hessian on some columns, for one member."""
        assert isinstance(self.design, SharedDesign)
        return SharedDesign(self.design.rows[:, columns]).gram(curvatures)[..., 0]

    def normalised(self, coef: Array) -> Array:
        """Choose one among the coefficients that the family cannot tell apart."""
        return coef

    def averages(self, *values: Array) -> list[Float[Array, " B"]]:
        """Return the weighted means of values that are finite on every row."""
        axis = self.design.row_axis
        if axis == 0 and self.weights.shape[1] > 1 and all(each.shape == (len(self.y), 1) for each in values):
            return list(matmul(xp.hstack(values).T, self.weights))
        return [
            each[0] * self.weights.sum(axis) if each.shape[axis] == 1 else inner(self.weights, each, axis)
            for each in values
        ]

    def shift(self, coef: Float[Array, "k B"], step: Float[Array, "k B"], unit: Array) -> Float[Array, " B"]:
        """Return the most that a `step` from `coef` moves a row that counts, over a `unit` or the room that it has."""
        axis = self.design.row_axis
        eta, move = self._contrasts(self.eta(coef), self._matvec(step.astype(self.y.dtype)))
        if edges := self.family.edges:
            room = functools.reduce(xp.minimum, (xp.abs(eta - edge) for edge in edges))
        else:
            distance = xp.abs(eta - self.y if self.family.robust else eta)
            room = xp.broadcast_to_rank(xp.expand_dims(unit, axis), eta.ndim) + TAIL_LEEWAY * distance
        shifts = xp.where(xp.broadcast_to_rank(self.weights, eta.ndim) == 0, 0, xp.abs(move) / room)
        return shifts.reshape(-1, *shifts.shape[-2:]).max((0, 1 + axis)).astype(coef.dtype)

    def longest(self, coef: Array, step: Array) -> Float[Array, " B"]:
        """Return the greatest multiple of a `step` that is safe to take."""
        return xp.full_like(step[0], xp.inf)

    def reaches_edge(self, coef: Array) -> Array:
        """Tell whether any row's mean is on or beyond the edge of its range. An infinite loss keeps a row off it."""
        (low, high), axis = self.family.eta_range, self.design.row_axis
        eta = xp.where(self.weights == 0, xp.nan, self.eta(coef))
        distance = max(8 * float(xp.finfo(eta.dtype).eps) ** exponents.EDGE_DISTANCE, 1e-7)
        margin = distance * xp.nanmax(xp.abs(eta), axis, keepdims=True)
        below, above = eta <= low + margin, eta >= high - margin
        unbarred = xp.isfinite(self.each("loss", xp.where(below, xp.full_like(eta, low), high)))
        return ((below | above) & unbarred).any(axis)

    def each(self, method: str, eta: Array) -> Array:
        """Apply an elementwise method of the family to every row."""
        axis, family = self.design.row_axis, self.family
        if xp.eager:
            return evaluate(family.along(axis), method, eta, self.y)
        if self.y.shape == eta.shape or any(len(leaf) > 1 for leaf in jax.tree.leaves(family)):
            return getattr(family.along(axis), method)(*xp.broadcast_arrays(eta, self.y))
        # Unlike broadcasting, this computes what depends on y alone only once.
        function = getattr(jax.tree.map(lambda leaf: leaf[0], family), method)
        return jax.vmap(function, (1 - axis, None), 1 - axis)(eta, self.y.squeeze(1 - axis))

    def _contrasts(self, eta: Array, move: Array) -> tuple[Array, Array]:
        """Return the parts of eta, and of a change in it, that the loss depends on."""
        return eta, move

    def _matvec(self, coef: Array) -> Array:
        return self.design.matvec(coef)

    def _rmatvec(self, values: Array) -> Array:
        return self.design.rmatvec(values)

    def _value(self, eta: Array) -> Array:
        return self._weighted(self.each("loss", eta)).sum(self.design.row_axis)

    def _gradient(self, eta: Array) -> Array:
        return self._rmatvec(self._weighted(self.each("slope", eta)))

    def _curvatures(self, eta: Array, clipped: Array | None) -> Array:
        curvatures = self.each("curvature", eta)
        if self.floored and not self.family.indefinite:
            curvatures = xp.fmax(curvatures, LINEAR_CURVATURE * self.each("secant_curvature", eta))
        if clipped is not None:
            mean = evaluate(self.family.along(self.design.row_axis), "mean", eta)
            least = LEAST_CURVATURE * self.replace(y=mean).each("curvature", eta)
            curvatures = xp.maximum(curvatures, xp.where(xp.expand_dims(clipped, self.design.row_axis), least, -xp.inf))
        return self._weighted(curvatures)

    def _gram(self, curvatures: Array) -> Array:
        return self.design.gram(curvatures)

    def _weighted(self, values: Array) -> Array:
        weights = xp.broadcast_to_rank(self.weights, values.ndim)
        if self.usable is None:
            return xp.weighted(weights, values)
        return weights * xp.where(xp.broadcast_to_rank(self.usable, values.ndim), values, 0)

    def _sum(self, coef: Array, function: Callable[[Self, Array], T], width: int = 0) -> T:
        """Add up `function(datafit, eta)` over the rows, on long data in blocks."""
        axis, n = self.design.row_axis, self.y.shape[self.design.row_axis]
        cells = coef.size if axis else len(coef)
        # NumPy's threads share the interpreter well only if each operation has tens of thousands of elements.
        cells = cells // (3 * self.family.n_predictors) if xp.eager else cells
        width = max(width, cells, coef.shape[1] * self.family.n_predictors)
        # To add up Hessians of fewer rows would take as long as to make them.
        if (n_blocks := min(count_blocks(n, width), n // (2 * len(coef)))) <= 2:
            return function(self, self.eta(coef))

        def term(block: Block) -> T:
            whole = {name: getattr(self, name) for name in ("y", "weights", "offset", "usable")}
            parts = {name: block.of(part, axis - 2) for name, part in whole.items() if part is not None}
            weights = parts["weights"] if self.stride is None else parts["weights"] * self.stride.astype(self.y.dtype)
            parts["weights"] = block.once(weights, axis)
            datafit = self.replace(design=self.design.block(block), **parts)
            return function(datafit, datafit.eta(coef))

        return sum_blocks(term, n, n_blocks, self.stride)
