"""A fit, or a batch of them, at new rows. A failed member is evaluated at zeros, and gets its NaN last."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxreg.arrays import Array, masked, namespace, with_rank
from jaxreg.fitting.prediction import cheapest, features_from, linear, mean_loss
from jaxreg.inputs.convert import column_names, in_order, is_frame, select_columns, to_array
from jaxreg.inputs.data import Data, Missing, drops, effective_rows, read_new, without_gaps
from jaxreg.inputs.frames import response_of
from jaxreg.inputs.keys import Labels
from jaxreg.inputs.labels import Classes, decode
from jaxreg.inputs.mode import Mode
from jaxreg.inputs.rounding import null_tolerance
from jaxreg.inputs.values import check_values
from jaxreg.models.families.base import ANY, POSITIVE, Family
from jaxreg.models.families.custom import Custom

if TYPE_CHECKING:
    from jaxreg.fitting.result import Fit


def read(fit: "Fit", X: Any, y: Any, weights: Any, offset: Any, exposure: Any, *, batch: bool = True) -> Data:
    """Read new rows for a fit. With `batch`, each member may have rows of its own."""
    return read_new(fit.schema, fit.family, X, y, weights, offset, exposure, fit.status.shape if batch else ())


def read_scored(
    fit: "Fit", X: Any, y: Any, weights: Any, offset: Any, exposure: Any, missing: Missing, *, batch: bool = True
) -> Data:
    if y is None and fit.schema.members is not None and fit.schema.members_are_columns:
        y = select_columns(X, list(map(str, fit.schema.members.values))) if is_frame(X) else None
    y = response_of(X, dict(fit.schema.sources).get("y")) if y is None else y
    shape, drop = fit.status.shape if batch else (), drops(missing)
    data = read_new(fit.schema, fit.family, X, y, weights, offset, exposure, shape, drop=drop)
    if data.y is None or data.y.size == 0:
        raise ValueError("score needs y, and at least one row")
    data = without_gaps(data) if drop else data
    shared = data.X.ndim == 2 and all(part is None or len(part) == 1 for part in data[1:])
    if shared and not (mode := mode_of(fit, data)).traced:
        with mode.entered():
            family = jax.tree.map(lambda leaf: leaf.min(), fit.family)
            check_values(family, data._replace(X=data.X[None]), fit.schema)
    return data


def mode_of(fit: "Fit", data: Data) -> Mode:
    return Mode.of([*data, fit.coef])


def predict(fit: "Fit", data: Data, scale: str) -> Array:
    if scale not in ("mean", "link"):
        raise ValueError(f"scale must be 'mean' or 'link', got {scale!r}")
    mode = mode_of(fit, data)
    with mode.entered(numpy_only=not isinstance(fit.family, Custom)):
        eta, _ = _eta(fit, data, mode)
        result = eta if scale == "link" else mode.xp.asarray(_family(fit, mode).mean(eta))
        result = mode.xp.moveaxis(result, 0, -1) if fit.family.class_shape else result
        finished = isinstance(result, np.ndarray) and result.flags.writeable and fit.ok.all()
        return result if finished else _blanked(fit, result)


def labels(fit: "Fit", chances: Array, threshold: Any, costs: Any) -> Array:
    if fit.schema.classes is None:
        raise ValueError(f"only Binomial and Multinomial fits have labels, and this one is {fit.family.label}")
    xp, classes = namespace(chances), fit.schema.classes
    costs = _by_class(costs, classes) if is_frame(costs) else costs
    chances = chances if fit.family.class_shape else xp.stack([1 - chances, chances], axis=-1)
    return decode(cheapest(chances, threshold, costs), classes, ~xp.isnan(chances[..., 0]))


def score(fit: "Fit", data: Data) -> Array:
    mode = mode_of(fit, data)
    with mode.entered():
        xp = mode.xp
        finite = xp.isfinite(data.X)  # a NaN in a row that does not count would reach the gradient
        clean = mode.on_host and finite.all()
        eta, weights = _eta(fit, data if clean else data._replace(X=xp.where(finite, data.X, 0)), mode)
        eta = eta if clean else xp.where(with_rank(finite.all(-1), eta.ndim), eta, xp.nan)
        rows = (_per_member(fit, mode.cast(part)) for part in (data.y, weights))
        return _blanked(fit, xp.asarray(mean_loss(_family(fit, mode), eta, *rows)))[()]


def estimable(fit: "Fit", X: Array) -> Array:
    mode = Mode.of([X, fit.coef])
    features = _features(fit, X, mode)
    null_vector = classes_first(fit, mode.cast((fit.centred or fit).null_vector))
    change = linear(null_vector, features, fit.schema.intercept)
    magnitude = linear(mode.xp.abs(null_vector), mode.xp.abs(features), fit.schema.intercept)
    determined = mode.xp.abs(change) <= null_tolerance(X, mode.dtype) * magnitude
    return masked(fit.ok, determined.all(0) if fit.family.class_shape else determined, False)


def classes_first(fit: "Fit", params: Array) -> Array:
    return namespace(params).moveaxis(params, -2, 0) if fit.family.class_shape else params


def _by_class(costs: Any, classes: Classes) -> Array:
    """Put a dataframe's columns, and then its rows, in the order of the classes. Unlabelled rows follow the columns."""
    given, rows = column_names(costs) or (), Labels.of_rows(costs)
    names = tuple(map(str, classes))
    matrix = np.asarray(to_array("costs", in_order(costs, classes)))
    for labels in (() if rows is None else tuple(map(str, rows.values)), given):
        if sorted(labels) == sorted(names) and len(matrix) == len(names):
            return matrix[[labels.index(name) for name in names]]
    return matrix


def _eta(fit: "Fit", data: Data, mode: Mode) -> tuple[Array, Array]:
    """Return the linear predictor, and the rows' weights."""
    weights, offset = effective_rows(fit.family, data, mode)
    filled = fit if fit.is_filled else fit.filled(0.0)
    params = classes_first(fit, mode.cast((filled.centred or filled).params))
    eta = linear(params, _features(fit, data.X, mode), fit.schema.intercept)
    if data.offset is not None or data.exposure is not None:
        offset = _per_member(fit, mode.cast(offset))
        eta = eta + (mode.xp.moveaxis(offset, -1, 0) if fit.family.class_shape else offset)
    return _within_range(fit, eta), weights


def _within_range(fit: "Fit", eta: Array) -> Array:
    """Move a failed member's linear predictor into the link's domain, so that its values and gradients are finite."""
    low, high = POSITIVE if fit.family.link == "inverse" else fit.family.eta_range
    if (low, high) == ANY:
        return eta
    outside = masked(~fit.ok, (eta <= low) | (eta >= high), False)
    return namespace(eta).where(outside, (max(low, -2) + min(high, 2)) / 2, eta)


def _blanked(fit: "Fit", values: Array) -> Array:
    """Give each failed member NaN, unless the fit was filled."""
    return masked(fit.ok | fit.is_filled, values)


def _features(fit: "Fit", X: Array, mode: Mode) -> Array:
    return features_from(fit.schema, mode.cast(X), fit.centred and mode.cast(fit.centred.origin))


def _family(fit: "Fit", mode: Mode) -> Family:
    """Ready the family for values of eta that have the rows on their last axis. A failed member's scale is 1."""
    return jax.tree.map(mode.cast, fit.filled(1.0).family).along(fit.status.ndim)


def _per_member(fit: "Fit", rows: Array) -> Array:
    """Give an array (B, m, ...) or (1, m, ...) as many batch axes as the fit has."""
    if len(rows) > 1 and len(rows) != fit.status.shape[-1]:
        raise ValueError(f"got values for {len(rows)} members, but the batch has {fit.status.shape[-1]}")
    return with_rank(rows, rows.ndim + fit.status.ndim - 1) if fit.status.ndim else rows[0]
