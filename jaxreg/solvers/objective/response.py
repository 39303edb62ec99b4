"""What the response says on its own: where to start, and on what scale to judge a step."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.arrays import Array
from jaxreg.linalg.products import inner
from jaxreg.models.families.base import ANY, derivative
from jaxreg.models.families.custom import Custom
from jaxreg.models.families.multinomial import indicators
from jaxreg.solvers.objective.rows import Rows

SAMPLE_SIZE = 31
MAX_LINK_SPREAD = 100.0  # Under a link without units, a wider spread comes from a heavy row or a wild response.


class Response(NamedTuple):
    """What the fit with an intercept alone says about each member. All are (B,)."""

    level: Array  # taken out of y beforehand, so that a large mean costs a residual no digits
    eta: Array  # of the mean response
    intercept: Array  # a feasible start, (K, B) for classes; not finite if the mean response is on its range's edge
    curvature: Array  # the mean weight of a row in the Hessian
    skew: Array  # its derivative in eta, over its square
    spread: Array  # of the working response
    magnitude: Array  # its root mean square

    @classmethod
    def plain(cls, level: Array, start: Array, spread: Array, magnitude: Array) -> "Response":
        return cls(level, start, start, jnp.ones_like(spread), jnp.zeros_like(spread), spread, magnitude)


def summarise(rows: Rows, share: Array, intercept: bool, size: int) -> tuple[Rows, Response]:
    """Describe the response of `size` members, whose weights are typically `share`, and make the rows ready."""
    family = rows.family
    if family.quadratic or family.robust:
        rows = rows.replace(y=rows.y - rows.offset, offset=jnp.zeros((1, 1), rows.y.dtype))
        rows, response = (_squares if family.quadratic else _deviations)(rows, share, intercept)
        return rows.given(jnp.broadcast_to(response.spread, size) if family.estimates else None), response
    rows = rows.given(jnp.zeros(size, rows.y.dtype) if family.estimates else None)
    return rows, (_classes if family.n_predictors > 1 else _custom if isinstance(family, Custom) else _linked)(rows)


def _squares(rows: Rows, share: Array, intercept: bool) -> tuple[Rows, Response]:
    axis = rows.design.row_axis
    level = inner(share, rows.y, axis) if intercept else jnp.zeros(1, rows.y.dtype)
    rows = rows.replace(y=rows.y - jnp.expand_dims(level, axis))
    mean, square = rows.averages(rows.y, jnp.square(rows.y))
    return rows, Response.plain(level, mean, _root(square - mean * mean), _root(square))


def _deviations(rows: Rows, share: Array, intercept: bool) -> tuple[Rows, Response]:
    """By medians, which no outlier moves; of a few rows evenly spaced in weight, since sorting is slow."""
    axis, middle = rows.design.row_axis, SAMPLE_SIZE // 2
    y, share = (jnp.moveaxis(part, axis, 1) for part in (rows.y, share))
    marks = (jnp.arange(SAMPLE_SIZE, dtype=y.dtype) + 0.5) / SAMPLE_SIZE
    chosen = jax.vmap(lambda own: jnp.searchsorted(jnp.cumsum(own), marks))(share)
    sample = jnp.take_along_axis(y, chosen, 1, mode="clip")
    level = jnp.sort(sample)[:, middle] if intercept else jnp.zeros(1, y.dtype)
    deviations = jnp.sort(jnp.abs(sample - level[:, None]))
    rows = rows.replace(y=rows.y - jnp.expand_dims(level, axis))
    (mean_deviation,) = rows.averages(jnp.abs(rows.y))
    spread = jnp.where(deviations[:, middle] > 0, deviations[:, middle], mean_deviation)
    spread = jnp.where(spread == 0, jnp.where(level == 0, 1, jnp.abs(level)), spread) + 0 * mean_deviation
    return rows, Response.plain(level, jnp.zeros_like(spread), spread, spread)


def _linked(rows: Rows) -> Response:
    family, axis = rows.family, rows.design.row_axis
    shifts = rows.offset
    counted = rows.weights > 0 if rows.weights.shape == rows.offset.shape else True
    if family.link == "log":
        top = jnp.where(counted, rows.offset, -jnp.inf).max(axis, keepdims=True)
        shifts = jnp.exp(jnp.minimum(rows.offset - top, 0))
    mean, square, shift = rows.averages(rows.y, jnp.square(rows.y), shifts)
    if family.functions.asymptotes[1] == 1:  # a mean of ones must not round to a fit that looks finite
        mean = jnp.where(1 - mean < float(jnp.finfo(mean.dtype).eps) ** 0.6, 1, mean)
    if family.eta_range != ANY:  # start inside the range on every row
        inward = 1 if family.eta_range[0] == 0 else -1
        shift = inward * jnp.where(rows.weights > 0, inward * rows.offset, jnp.inf).min(axis)
    elif family.link == "log":
        shift = jnp.log(shift) + top.squeeze(axis)
    eta = family.functions.eta(mean)
    stretch = jnp.abs(derivative(family.functions.eta, mean))
    widest = MAX_LINK_SPREAD if math.isfinite(family.functions.asymptotes[0]) else math.inf
    spread, magnitude = (jnp.minimum(stretch * _root(each), widest) for each in (square - mean * mean, square))
    curvature, rise = jax.jvp(lambda eta: family.curvature(eta, family.mean(eta)), (eta,), (jnp.ones_like(eta),))
    return Response(jnp.zeros_like(mean), eta, eta - shift, curvature, rise / curvature / curvature, spread, magnitude)


def _classes(rows: Rows) -> Response:
    axis = rows.design.row_axis
    shares = jax.vmap(lambda own: inner(rows.weights, own, axis))(
        indicators(rows.y, rows.family.n_predictors).astype(rows.y.dtype)
    )
    start = jnp.log(shares) - jax.vmap(lambda own: inner(rows.weights, own, axis))(rows.offset)
    ones = jnp.ones_like(start[0])
    return Response.plain(0 * ones, 0 * ones, ones, ones)._replace(intercept=start - start.mean(0, keepdims=True))


def _custom(rows: Rows) -> Response:
    """The link is unknown, so start from the best of the usual ones, and judge steps on the finer of their scales."""
    axis = rows.design.row_axis
    mean, square, shift = jnp.broadcast_arrays(*rows.averages(rows.y, jnp.square(rows.y), rows.offset))
    starts = jnp.stack([0 * mean, mean, jnp.log(mean), 1 / mean, -1 / mean]) - shift[None]

    def value(start: Array) -> Array:
        losses = rows.each("loss", jnp.expand_dims(start, axis) + rows.offset + 0 * rows.y)
        return jnp.where(rows.weights == 0, 0, rows.weights * losses).sum(axis)

    values = jax.lax.map(value, starts)
    best = jnp.argmin(jnp.where(jnp.isfinite(values + starts), values, jnp.inf), 0)
    start = jnp.take_along_axis(jnp.broadcast_to(starts, values.shape), best[None], 0)[0]
    unit = jnp.where(best < 3, 1, 1 / square)
    spread, magnitude = (unit * _root(each) for each in (square - mean * mean, square))
    return Response.plain(0 * start, start, jnp.minimum(spread, 1), jnp.minimum(magnitude, 1))


def _root(values: Array) -> Array:
    return jnp.sqrt(jnp.maximum(values, 0))
