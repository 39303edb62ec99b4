"""A statistic's value on each refit: the coefficients, predictions, or a user's function."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array, is_traced, namespace, replaced
from jaxreg.fitting.prediction import linear
from jaxreg.fitting.result import Fit
from jaxreg.resampling.rows import NewRows
from jaxreg.solvers.problem import Status

Statistic = Callable[[Fit], Any]


class Values(NamedTuple):
    """All have one shape, and lead with the refits."""

    limits: Array  # what a separated refit tends to, and NaN where that is unknown or it failed otherwise
    determined: Array
    ok: Array

    @classmethod
    def of(cls, limits: Array, determined: Array, ok: Array) -> "Values":
        xp = namespace(limits)
        masks = (mask.reshape(mask.shape + (1,) * (limits.ndim - mask.ndim)) for mask in (determined, ok))
        return cls(limits, *(xp.broadcast_to(mask, limits.shape) for mask in masks))


Evaluate = Callable[[Fit], Values]


def coefficients(fits: Fit) -> Values:
    values = Values.of(fits.limit, fits.null_vector == 0, fits.ok)
    return Values(*(namespace(part).moveaxis(part, fits.status.ndim - 1, 0) for part in values))  # past a caller's vmap


def predictions(rows: NewRows, scale: Literal["mean", "link"], fits: Fit) -> Values:
    limits, separated = rows.predict(fits, scale), fits.status == Status.SEPARATED.value
    if is_traced(fits) or separated.any():
        xp = namespace(limits)
        with np.errstate(all="ignore"):
            limits = xp.where(separated.reshape(-1, *(1,) * (limits.ndim - 1)), _at_infinity(rows, scale, fits), limits)
    return Values.of(limits, rows.determined(fits), fits.ok)


def of_function(statistic: Statistic, vectorized: bool, fits: Fit) -> Values:
    """It is undetermined where it changes along a direction that changes no fitted value."""
    xp = namespace(fits.coef)

    def apply(fits: Fit) -> Array:
        if vectorized:
            return xp.asarray(statistic(fits), fits.coef.dtype)
        if xp is not np:
            return jax.vmap(lambda fit: xp.asarray(statistic(fit), fit.coef.dtype))(fits)
        leaves, structure = jax.tree.flatten(fits)
        return np.array([statistic(jax.tree.unflatten(structure, own)) for own in zip(*leaves, strict=True)], float)

    separated = fits.status == Status.SEPARATED.value
    limiting = _with_params(fits, fits.limit)
    with np.errstate(all="ignore"):
        limits = apply(fits)
        if limits.shape[:1] != fits.status.shape:
            raise ValueError(f"a vectorized statistic must keep the batch axis, but gave shape {limits.shape}")
        determined, ok = Values.of(limits, xp.full(len(fits), True), fits.ok)[1:]
        limits = xp.where(ok, limits, np.nan)
        if is_traced(fits) or separated.any():
            limits = xp.where(Values.of(limits, separated, separated).ok, apply(limiting), limits)
        if is_traced(fits) or fits.null_vector.any():
            here, there = apply(limiting), apply(_with_params(fits, fits.limit + fits.null_vector))
            determined = ~(abs(there - here) > float(np.finfo(here.dtype).eps) ** 0.5 * (abs(there) + abs(here)))
    return Values(limits, determined, ok & xp.isfinite(limits))


def _at_infinity(rows: NewRows, scale: Literal["mean", "link"], fits: Fit) -> Array:
    """The predictions that separated fits tend to. Infinite terms of both signs leave one unknown."""
    xp, family = namespace(fits.limit), fits.filled(0.0).family
    endless = xp.isinf(fits.limit)
    eta = rows.predict(_with_params(fits, xp.where(xp.isfinite(fits.limit), fits.limit, 0)), "link")
    signs, features = xp.where(endless, xp.sign(fits.limit), 0), xp.sign(fits.schema.expand(rows.X))
    way, reach = (linear(*pair, fits.schema.intercept) for pair in ((signs, features), (abs(signs), abs(features))))
    way, reach = (xp.moveaxis(each, 1, -1) for each in (way, reach))
    eta = xp.where(reach == 0, eta, xp.where(abs(way) == reach, xp.where(way > 0, np.inf, -np.inf), np.nan))
    if scale == "link":
        return eta
    if family.n_predictors > 1:
        return xp.moveaxis(family.mean(xp.moveaxis(eta, -1, 0)), 0, -1)
    return xp.asarray(family.along(1).mean(eta))


def _with_params(fits: Fit, params: Array) -> Fit:
    """As though each had ended well, there."""
    first = fits.schema.intercept
    intercept = params[..., 0] if first else namespace(params).zeros_like(params[..., 0])
    return replaced(fits, coef=params[..., first:], intercept=intercept, status=0 * fits.status, centred=None)
