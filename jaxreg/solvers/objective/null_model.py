"""What the response says on its own: where to start, and on what scale to judge a step."""

import math
from typing import NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array
from jaxreg.linalg.products import inner
from jaxreg.models.families.base import ANY
from jaxreg.models.families.custom import Custom
from jaxreg.models.families.evaluation import evaluate
from jaxreg.models.families.multinomial import indicators
from jaxreg.solvers import exponents
from jaxreg.solvers.objective.datafit import Datafit

SAMPLE_SIZE = 31
MAX_LINK_SPREAD = 100.0  # Under a link without units, a wider spread comes from a heavy row or a wild response.


class NullModel(NamedTuple):
    """What the fit with an intercept alone says about each member. All are (B,)."""

    level: Array  # taken out of y beforehand, so that a large mean costs a residual no digits
    eta: Array  # of the mean response
    intercept: Array  # a feasible start, (K, B) for classes; not finite if the mean response is on its range's edge
    curvature: Array  # the mean weight of a row in the Hessian
    skew: Array  # its derivative in eta, over its square
    spread: Array  # of the working response
    magnitude: Array  # its root mean square

    @classmethod
    def plain(cls, level: Array, start: Array, spread: Array, magnitude: Array) -> "NullModel":
        return cls(level, start, start, xp.ones_like(spread), xp.zeros_like(spread), spread, magnitude)


def summarise(rows: Datafit, share: Array, intercept: bool, size: int) -> tuple[Datafit, NullModel]:
    """Describe the response of `size` members, whose weights are typically `share`, and make the rows ready."""
    family = rows.family
    if family.quadratic or family.robust:
        rows = rows.replace(y=rows.y - rows.offset, offset=xp.zeros((1, 1), rows.y.dtype))
        rows, response = (_squares if family.quadratic else _deviations)(rows, share, intercept)
        return rows.given(xp.broadcast_to(response.spread, size) if family.estimates else None), response
    rows = rows.given(xp.zeros(size, rows.y.dtype) if family.estimates else None)
    return rows, (_classes if family.n_predictors > 1 else _custom if isinstance(family, Custom) else _linked)(rows)


def _squares(rows: Datafit, share: Array, intercept: bool) -> tuple[Datafit, NullModel]:
    axis = rows.design.row_axis
    level = inner(share, rows.y, axis) if intercept else xp.zeros(1, rows.y.dtype)
    rows = rows.replace(y=rows.y - xp.expand_dims(level, axis))
    mean, square = rows.averages(rows.y, xp.square(rows.y))
    return rows, NullModel.plain(level, mean, _root(square - mean * mean), _root(square))


def _deviations(rows: Datafit, share: Array, intercept: bool) -> tuple[Datafit, NullModel]:
    """By medians, which no outlier moves; of a few rows evenly spaced in weight, since sorting is slow."""
    axis, middle = rows.design.row_axis, SAMPLE_SIZE // 2
    y, share = (xp.moveaxis(part, axis, 1) for part in (rows.y, share))
    marks = (xp.arange(SAMPLE_SIZE, dtype=y.dtype) + 0.5) / SAMPLE_SIZE
    chosen = xp.vmap(lambda own: xp.searchsorted(xp.cumsum(own), marks))(share)
    sample = xp.take_along_axis(y, chosen, 1, mode="clip")
    level = xp.sort(sample)[:, middle] if intercept else xp.zeros(1, y.dtype)
    deviations = xp.sort(xp.abs(sample - level[:, None]))
    rows = rows.replace(y=rows.y - xp.expand_dims(level, axis))
    (mean_deviation,) = rows.averages(xp.abs(rows.y))
    spread = xp.where(deviations[:, middle] > 0, deviations[:, middle], mean_deviation)
    spread = xp.where(spread == 0, xp.where(level == 0, 1, xp.abs(level)), spread) + 0 * mean_deviation
    return rows, NullModel.plain(level, xp.zeros_like(spread), spread, spread)


def _linked(rows: Datafit) -> NullModel:
    family, axis = rows.family, rows.design.row_axis
    shifts = rows.offset
    counted = rows.weights > 0 if rows.weights.shape == rows.offset.shape else True
    if family.link == "log":
        top = xp.where(counted, rows.offset, -xp.inf).max(axis, keepdims=True)
        shifts = xp.exp(xp.minimum(rows.offset - top, 0))
    mean, square, shift = rows.averages(rows.y, xp.square(rows.y), shifts)
    if family.functions.asymptotes[1] == 1:
        mean = xp.where(1 - mean < float(xp.finfo(mean.dtype).eps) ** exponents.MEAN_OF_ONES, 1, mean)
    if family.eta_range != ANY:  # start inside the range on every row
        inward = 1 if family.eta_range[0] == 0 else -1
        shift = inward * xp.where(rows.weights > 0, inward * rows.offset, xp.inf).min(axis)
    elif family.link == "log":
        shift = xp.log(shift) + top.squeeze(axis)
    eta = family.functions.eta(mean)
    stretch = xp.abs(xp.derivative(family.functions.eta, mean))
    widest = MAX_LINK_SPREAD if math.isfinite(family.functions.asymptotes[0]) else math.inf
    spread, magnitude = (xp.minimum(stretch * _root(each), widest) for each in (square - mean * mean, square))
    curvature, rise = evaluate(family, "null_curvature", eta)
    return NullModel(xp.zeros_like(mean), eta, eta - shift, curvature, rise / curvature / curvature, spread, magnitude)


def _classes(rows: Datafit) -> NullModel:
    axis = rows.design.row_axis
    observed = indicators(rows.y, rows.family.n_predictors).astype(rows.y.dtype)
    shares = xp.vmap(lambda own: inner(rows.weights, own, axis))(observed)
    start = xp.log(shares) - xp.vmap(lambda own: rows.averages(own)[0])(rows.offset)
    ones = xp.ones_like(start[0])
    return NullModel.plain(0 * ones, 0 * ones, ones, ones)._replace(intercept=start - start.mean(0, keepdims=True))


def _custom(rows: Datafit) -> NullModel:
    """The link is unknown, so start from the best of the usual ones, and judge steps on the finer of their scales."""
    axis = rows.design.row_axis
    mean, square, shift = xp.broadcast_arrays(*rows.averages(rows.y, xp.square(rows.y), rows.offset))
    starts = xp.stack([0 * mean, mean, xp.log(mean), 1 / mean, -1 / mean]) - shift[None]

    def value(start: Array) -> Array:
        losses = rows.each("loss", xp.expand_dims(start, axis) + rows.offset + 0 * rows.y)
        return xp.where(rows.weights == 0, 0, rows.weights * losses).sum(axis)

    values = xp.map(value, starts)
    best = xp.argmin(xp.where(xp.isfinite(values + starts), values, xp.inf), 0)
    start = xp.take_along_axis(xp.broadcast_to(starts, values.shape), best[None], 0)[0]
    unit = xp.where(best < 3, 1, 1 / square)
    spread, magnitude = (unit * _root(each) for each in (square - mean * mean, square))
    return NullModel.plain(0 * start, start, xp.minimum(spread, 1), xp.minimum(magnitude, 1))


def _root(values: Array) -> Array:
    return xp.sqrt(xp.maximum(values, 0))
