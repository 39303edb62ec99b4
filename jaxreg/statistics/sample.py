"""The rows of one fit, in standard columns."""

from typing import NamedTuple

import numpy as np

from jaxreg.arrays import Array, is_traced, namespace
from jaxreg.inputs.route import Route
from jaxreg.linalg.products import dot
from jaxreg.solvers.geometry.basis import Scaling, scaling_of
from jaxreg.solvers.problem import Problem


class Sample(NamedTuple):
    """The rows that count, in their order. If which those are is traced, the others follow, with harmless values."""

    places: Array  # of these rows among all
    columns: Array  # (n, k), centred and scaled
    scaling: Scaling
    y: Array
    weights: Array
    counts: Array  # how many observations each row stands for
    size: Array  # their total
    offset: Array  # (n,), or (classes, n)

    @classmethod
    def of(cls, problem: Problem, route: Route, *, repeats: bool) -> "Sample":
        xp, places = route.xp, route.xp.arange(problem.n_rows)
        weights, *parts = (route.cast(part[0]) for part in (problem.weights, problem.X, problem.y, problem.offset))
        if is_traced(weights) or not weights.all():
            places = xp.argsort(weights == 0, stable=True) if is_traced(weights) else xp.flatnonzero(weights)
            weights = weights[places]
            parts = [part[xp.where(weights == 0, places[0], places)] for part in parts]
        X, y, offset = parts
        X = X if problem.origin is None else X - problem.origin
        features = X if problem.features is None else problem.features.expand(X)
        columns, scaling = _standardise(features, weights / weights.sum(), problem.intercept)
        counts = weights if repeats else (weights > 0).astype(weights.dtype)
        return cls(places, columns.T, scaling, y, weights, counts, counts.sum(), offset.T)

    def spread_over(self, values: Array, n_rows: int) -> Array:
        """To all the rows, with NaN for those that do not count."""
        xp = namespace(values)
        if xp is np:
            spread = np.full(n_rows, np.nan)
            spread[self.places] = values
            return spread
        return xp.full(n_rows, np.nan, values.dtype).at[self.places].set(xp.where(self.weights > 0, values, np.nan))


def _standardise(features: Array, share: Array, intercept: bool) -> tuple[Array, Scaling]:
    """The transposed design (k, n). NumPy works in place, since new memory costs it more than the arithmetic."""
    xp = namespace(features)
    columns = xp.concatenate([xp.ones((int(intercept), len(share)), share.dtype), features.T])
    columns = np.ascontiguousarray(columns) if xp is np else columns
    slopes = (np.arange(len(columns))[:, None] >= intercept).astype(share.dtype)
    anchor = columns[:, :1] * slopes
    columns -= anchor
    mean = dot(columns, share[:, None]) * slopes
    columns -= mean
    reach = xp.maximum(columns.max(1), -columns.min(1))[:, None]  # in units of which no square overflows
    reach = xp.where(reach > 0, reach, 1)
    columns *= 1 / reach
    spread = reach * root(xp.einsum("n,kn,kn->k", share, columns, columns))[:, None]
    scaling = scaling_of(anchor + mean, spread, intercept)
    if not intercept:
        columns += (anchor + mean) / reach
    columns *= xp.where(scaling.constant, 0, reach / scaling.scale)
    return columns, scaling


def root(values: Array) -> Array:
    """With a finite gradient at 0."""
    xp = namespace(values)
    return (
        np.sqrt(np.maximum(values, 0))
        if xp is np
        else xp.where(values > 0, xp.sqrt(xp.where(values > 0, values, 1)), 0)
    )
