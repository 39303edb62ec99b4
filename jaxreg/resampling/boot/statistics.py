"""A statistic's value on each refit: the coefficients, predictions, or a user's function."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array, T, is_traced, masked, namespace, replaced
from jaxreg.fitting.evaluation import classes_first
from jaxreg.fitting.prediction import features_from, linear
from jaxreg.fitting.result import Fit
from jaxreg.resampling.rows import NewRows
from jaxreg.solvers.problem import Status

Statistic = Callable[[Fit], Any]


class Values(NamedTuple):
    """All the arrays have one shape, and lead with the refits."""

    limits: Array  # what a separated refit tends to, and NaN where that is unknown or it failed otherwise
    determined: Array
    ok: Array

    @classmethod
    def of(cls, limits: Array, determined: Array, ok: Array) -> "Values":
        xp = namespace(limits)
        masks = (mask.reshape(mask.shape + (1,) * (limits.ndim - mask.ndim)) for mask in (determined, ok))
        return cls(limits, *(xp.broadcast_to(mask, limits.shape) for mask in masks))


Evaluate = Callable[[Fit], Values]


def as_batch(fit: Fit) -> Fit:
    """Make a fit a batch of one."""
    return jax.tree.map(lambda leaf: leaf[None], fit)


def over_a_stack(function: Callable[[Any], T], results: Any) -> T:
    """Apply `function` to each of some results that a caller has stacked, as `vmap` does."""
    if namespace(results.fit.status) is not np:
        return jax.vmap(function)(results)
    each = [function(jax.tree.map(lambda leaf, i=i: leaf[i], results)) for i in range(len(results.fit))]
    return jax.tree.map(lambda *parts: np.stack(parts), *each)


def coefficients(fits: Fit) -> Values:
    values = Values.of(fits.limit, fits.null_vector == 0, fits.ok)
    return Values(*(namespace(part).moveaxis(part, fits.status.ndim - 1, 0) for part in values))  # past a caller's vmap


def predictions(rows: NewRows, scale: Literal["mean", "link"], fits: Fit) -> Values:
    limits = rows.predict(fits, scale)
    separated = fits.status == Status.SEPARATED.value
    if is_traced(fits) or separated.any():
        with np.errstate(all="ignore"):
            limits = masked(separated, _at_infinity(rows, scale, fits), limits)
    return Values.of(limits, rows.determined(fits), fits.ok)


def of_function(statistic: Statistic, vectorized: bool, fits: Fit) -> Values:
    """Evaluate a statistic. It is undetermined where it changes along a direction that changes no fitted value."""
    xp = namespace(fits.coef)

    def apply(fits: Fit) -> Array:
        if vectorized:
            return xp.asarray(statistic(fits), fits.coef.dtype)
        if xp is not np:
            return jax.vmap(lambda fit: xp.asarray(statistic(fit), fit.coef.dtype))(fits)
        leaves, structure = jax.tree.flatten(fits)
        return _numbers([statistic(jax.tree.unflatten(structure, own)) for own in zip(*leaves, strict=True)])

    separated = fits.status == Status.SEPARATED.value
    with np.errstate(all="ignore"):
        limits = apply(fits)
        if limits.shape[:1] != fits.status.shape:
            raise ValueError(f"a vectorized statistic must keep the batch axis, but gave shape {limits.shape}")
        determined, ok = Values.of(limits, xp.full(len(fits), True), fits.ok)[1:]
        limits = xp.where(ok, limits, np.nan)
        if is_traced(fits) or separated.any():
            limits = masked(separated, apply(_at(fits, fits.limit)), limits)
        if is_traced(fits) or fits.null_vector.any():
            here, there = (apply(_moved(fits, lambda at, null, _, t=t: at + t * null)) for t in (0, 1))
            determined = ~(
                xp.abs(there - here) > float(np.finfo(here.dtype).eps) ** 0.65 * (xp.abs(there) + xp.abs(here))
            )
    return Values(limits, determined, ok & xp.isfinite(limits))


def _numbers(values: list[Any]) -> np.ndarray:
    if (array := np.array(values)).dtype.kind not in "biuf":
        raise ValueError(f"a statistic must give a number or an array of them, but gave {values[0]!r}")
    return array.astype(float)


def _at_infinity(rows: NewRows, scale: Literal["mean", "link"], fits: Fit) -> Array:
    """Return the predictions that separated fits tend to."""
    xp = namespace(fits.last)
    family = fits.filled(0.0).family
    own = fits.centred or fits
    eta = rows.predict(_moved(fits, lambda at, *_: at), "link")
    features = features_from(fits.schema, rows.X, fits.centred and fits.centred.origin)
    direction = classes_first(fits, own.direction)
    way = linear(direction, features, fits.schema.intercept)
    size = linear(xp.abs(direction), xp.abs(features), fits.schema.intercept)
    rounding = float(np.finfo(way.dtype).eps) ** 0.4 * size
    if family.n_predictors > 1 and scale == "mean":  # the classes that run off fastest share all the chance
        behind = way < way.max(0, keepdims=True) - rounding.max(0, keepdims=True)
        return xp.moveaxis(family.mean(xp.where(behind, -np.inf, xp.moveaxis(eta, -1, 0))), 0, -1)
    way = xp.where(xp.abs(way) > rounding, way, 0)
    way = xp.moveaxis(way, 0, -1) if family.n_predictors > 1 else way
    eta = xp.where(way == 0, eta, xp.where(way > 0, np.inf, -np.inf))
    return eta if scale == "link" else xp.asarray(family.along(1).mean(eta))


def _moved(fits: Fit, move: Callable[..., Array]) -> Fit:
    """Move the fits to `move(last, null_vector, direction)`."""
    centred = fits.centred and fits.centred._replace(params=move(*fits.centred[1:]))
    return replaced(_at(fits, move(fits.last, fits.null_vector, fits.direction)), centred=centred)


def _at(fits: Fit, params: Array) -> Fit:
    """Return the fits as though each had ended well, at these coefficients."""
    first = fits.schema.intercept
    intercept = params[..., 0] if first else namespace(params).zeros_like(params[..., 0])
    return replaced(fits, coef=params[..., first:], intercept=intercept, status=0 * fits.status, centred=None)
