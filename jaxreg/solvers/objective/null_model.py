"""The null model, which says where to start and on what scale to judge a step."""

import math
from typing import NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float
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
    """What the fit with an intercept alone says about each member."""

    level: Float[Array, "#B"]  # taken out of y beforehand, so that a large mean costs a residual no digits
    eta: Float[Array, "#B"]  # of the mean response
    intercept: Float[Array, "*classes #B"]  # a feasible start; not finite if the mean response is on its range's edge
    curvature: Float[Array, "#B"]  # the mean weight of a row in the Hessian
    skew: Float[Array, "#B"]  # its derivative in eta, over its square
    spread: Float[Array, "#B"]  # of the working response
    magnitude: Float[Array, "#B"]  # its root mean square

    @classmethod
    def plain(cls, level: Array, start: Array, spread: Array, magnitude: Array) -> "NullModel":
        return cls(level, start, start, xp.ones_like(spread), xp.zeros_like(spread), spread, magnitude)


def summarise(datafit: Datafit, norm_weights: Array, intercept: bool, size: int) -> tuple[Datafit, NullModel]:
    """Fit the null model of `size` members, whose weights are typically `norm_weights`, and make the datafit ready."""
    family = datafit.family
    if family.quadratic or family.robust:
        datafit = datafit.replace(y=datafit.y - datafit.offset, offset=xp.zeros((1, 1), datafit.y.dtype))
        datafit, null = (_squares if family.quadratic else _deviations)(datafit, norm_weights, intercept)
        return datafit.given(xp.broadcast_to(null.spread, size) if family.estimates else None), null
    datafit = datafit.given(xp.zeros(size, datafit.y.dtype) if family.estimates else None)
    describe = _classes if family.n_predictors > 1 else _custom if isinstance(family, Custom) else _linked
    return datafit, describe(datafit)


def _squares(datafit: Datafit, norm_weights: Array, intercept: bool) -> tuple[Datafit, NullModel]:
    axis = datafit.design.row_axis
    level = inner(norm_weights, datafit.y, axis) if intercept else xp.zeros(1, datafit.y.dtype)
    datafit = datafit.replace(y=datafit.y - xp.expand_dims(level, axis))
    mean, square = datafit.averages(datafit.y, xp.square(datafit.y))
    return datafit, NullModel.plain(level, mean, _root(square - mean * mean), _root(square))


def _deviations(datafit: Datafit, norm_weights: Array, intercept: bool) -> tuple[Datafit, NullModel]:
    """Use medians, which no outlier moves. Sorting is slow, so they are of a few rows evenly spaced in weight."""
    axis, middle = datafit.design.row_axis, SAMPLE_SIZE // 2
    y, norm_weights = (xp.moveaxis(part, axis, 1) for part in (datafit.y, norm_weights))
    marks = (xp.arange(SAMPLE_SIZE, dtype=y.dtype) + 0.5) / SAMPLE_SIZE
    chosen = xp.vmap(lambda own: xp.searchsorted(xp.cumsum(own), marks))(norm_weights)
    sample = xp.take_along_axis(y, chosen, 1, mode="clip")
    level = xp.sort(sample)[:, middle] if intercept else xp.zeros(1, y.dtype)
    deviations = xp.sort(xp.abs(sample - level[:, None]))
    datafit = datafit.replace(y=datafit.y - xp.expand_dims(level, axis))
    (mean_deviation,) = datafit.averages(xp.abs(datafit.y))
    spread = xp.where(deviations[:, middle] > 0, deviations[:, middle], mean_deviation)
    spread = xp.where(spread == 0, xp.where(level == 0, 1, xp.abs(level)), spread) + 0 * mean_deviation
    return datafit, NullModel.plain(level, xp.zeros_like(spread), spread, spread)


def _linked(datafit: Datafit) -> NullModel:
    family, axis = datafit.family, datafit.design.row_axis
    shifts = datafit.offset
    counted = datafit.weights > 0 if datafit.weights.shape == datafit.offset.shape else True
    if family.link == "log":
        top = xp.where(counted, datafit.offset, -xp.inf).max(axis, keepdims=True)
        shifts = xp.exp(xp.minimum(datafit.offset - top, 0))
    mean, square, shift = datafit.averages(datafit.y, xp.square(datafit.y), shifts)
    if family.functions.asymptotes[1] == 1:
        mean = xp.where(1 - mean < float(xp.finfo(mean.dtype).eps) ** exponents.MEAN_OF_ONES, 1, mean)
    if family.eta_range != ANY:  # start inside the range on every row
        inward = 1 if family.eta_range[0] == 0 else -1
        shift = inward * xp.where(datafit.weights > 0, inward * datafit.offset, xp.inf).min(axis)
    elif family.link == "log":
        shift = xp.log(shift) + top.squeeze(axis)
    eta = family.functions.eta(mean)
    stretch = xp.abs(xp.derivative(family.functions.eta, mean))
    widest = MAX_LINK_SPREAD if math.isfinite(family.functions.asymptotes[0]) else math.inf
    spread, magnitude = (xp.minimum(stretch * _root(each), widest) for each in (square - mean * mean, square))
    curvature, rise = evaluate(family, "null_curvature", eta)
    return NullModel(xp.zeros_like(mean), eta, eta - shift, curvature, rise / curvature / curvature, spread, magnitude)


def _classes(datafit: Datafit) -> NullModel:
    axis = datafit.design.row_axis
    observed = indicators(datafit.y, datafit.family.n_predictors).astype(datafit.y.dtype)
    proportions = xp.vmap(lambda own: inner(datafit.weights, own, axis))(observed)
    start = xp.log(proportions) - xp.vmap(lambda own: datafit.averages(own)[0])(datafit.offset)
    ones = xp.ones_like(start[0])
    return NullModel.plain(0 * ones, 0 * ones, ones, ones)._replace(intercept=start - start.mean(0, keepdims=True))


def _custom(datafit: Datafit) -> NullModel:
    """The link is unknown, so start from the best of the usual ones, and judge steps on the finer of their scales."""
    axis = datafit.design.row_axis
    mean, square, shift = xp.broadcast_arrays(*datafit.averages(datafit.y, xp.square(datafit.y), datafit.offset))
    starts = xp.stack([0 * mean, mean, xp.log(mean), 1 / mean, -1 / mean]) - shift[None]

    def value(start: Array) -> Array:
        losses = datafit.each("loss", xp.expand_dims(start, axis) + datafit.offset + 0 * datafit.y)
        return xp.where(datafit.weights == 0, 0, datafit.weights * losses).sum(axis)

    values = xp.map(value, starts)
    best = xp.argmin(xp.where(xp.isfinite(values + starts), values, xp.inf), 0)
    start = xp.take_along_axis(xp.broadcast_to(starts, values.shape), best[None], 0)[0]
    unit = xp.where(best < 3, 1, 1 / square)
    spread, magnitude = (unit * _root(each) for each in (square - mean * mean, square))
    return NullModel.plain(0 * start, start, xp.minimum(spread, 1), xp.minimum(magnitude, 1))


def _root(values: Array) -> Array:
    return xp.sqrt(xp.maximum(values, 0))
