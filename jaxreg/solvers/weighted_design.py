"""The rows of a fit, in standard columns. A tile's arrays lead with its members, or with 1 if they are shared."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array, Float, Int, is_traced, masked, namespace
from jaxreg.design.scaling import Scaling, standardise
from jaxreg.solvers.problem import Problem


class WeightedDesign(NamedTuple):
    """The rows that count, in their order. In a tile or under a trace, the others follow, with harmless values."""

    places: Int[Array, "... n"]  # of these rows among all
    columns: Float[Array, "... n k"]  # centred and scaled
    scaling: Scaling
    y: Float[Array, "... n"]
    weights: Float[Array, "... n"]
    counts: Float[Array, "... n"]  # how many observations each row stands for
    size: Float[Array, "..."]  # their total
    offset: Array  # (n,), or (classes, n) with the classes before any members

    @classmethod
    def of(cls, problem: Problem, *, repeats: bool = False, tile: bool = False, tidy: bool = False) -> "WeightedDesign":
        """`tidy` rows are in that order already, and harmless."""
        xp = namespace(problem.start)
        weights, X, y, offset = (
            xp.asarray(part, problem.dtype) for part in (problem.weights, problem.X, problem.y, problem.offset)
        )
        places = xp.arange(problem.n_rows)[None]
        if not tidy and (is_traced(weights) or not weights.all()):
            if tile or is_traced(weights):
                places = xp.argsort(weights == 0, axis=1, stable=True)
            else:
                places = xp.flatnonzero(weights)[None]
            weights = _rows(weights, places)
            X, y, offset = (_rows(part, xp.where(weights == 0, places[:, :1], places)) for part in (X, y, offset))
        columns, scaling = standardise(
            problem.replace(X=X).expanded(), weights / weights.sum(1, keepdims=True), problem.intercept
        )
        counts = weights if repeats else (weights > 0).astype(weights.dtype)
        parts = (places, columns.mT, y, weights, counts, counts.sum(1), offset)
        places, columns, y, weights, counts, size, offset = parts if tile else (part[0] for part in parts)
        offset = xp.moveaxis(offset, -1, 0) if offset.ndim > y.ndim else offset
        return cls(places, columns, scaling, y, weights, counts, size, offset)

    def to_user(self, standard: Float[Array, "... k r"]) -> Float[Array, "... k r"]:
        return self._convert(Scaling.to_user, standard)

    def from_user(self, coef: Array) -> Array:
        return self._convert(Scaling.from_user, coef)

    @property
    def magnitude(self) -> Float[Array, "... k 1"]:
        """Each column's mean over its spread magnifies the rounding in the data."""
        xp, scaling = namespace(self.y), self.scaling
        ratio = xp.where(scaling.constant, 0, xp.abs(scaling.centre) / scaling.scale)
        return ratio.T[..., None] if self.y.ndim > 1 else ratio

    def spread_over(self, values: Array, n_rows: int, fill: float = np.nan) -> Array:
        """Scatter the values of the rows that count to all the rows of one fit, with `fill` for the others."""
        xp, shape = namespace(values), (n_rows, *values.shape[1:])
        if xp is np:
            spread = np.full(shape, fill, self.y.dtype)
            spread[self.places] = values
            return spread
        return xp.full(shape, fill, values.dtype).at[self.places].set(masked(self.weights > 0, values, fill))

    def _convert(self, method: Callable[[Scaling, Array], Array], values: Array) -> Array:
        if values.ndim == 2:
            return method(self.scaling, values)
        members, k, r = values.shape
        scaling = jax.tree.map(lambda part: part.repeat(r, 1) if part.shape[1] > 1 else part, self.scaling)
        return method(scaling, values.swapaxes(0, 1).reshape(k, -1)).reshape(k, members, r).swapaxes(0, 1)


def _rows(part: Array, places: Int[Array, "B m"]) -> Array:
    members, n = part.shape[:2]
    flat = places + n * namespace(places).arange(members)[:, None]
    return part.reshape(members * n, *part.shape[2:]).take(flat, axis=0)
