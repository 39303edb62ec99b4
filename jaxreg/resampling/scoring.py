"""A user's metric, applied to many fits' predictions."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg import metrics
from jaxreg.arrays import Array, Float, is_traced, namespace
from jaxreg.models.families.multinomial import indicators
from jaxreg.resampling.rows import NewRows

Metric = str | Callable[..., Any]
"""`f(y_true, y_pred, *, weights=None)`, or the name of one in `jaxreg.metrics`."""

NAMES = ("mse", "rmse", "mae", "r2", "log_loss", "roc_auc")


def read_metric(scoring: Metric) -> Callable[..., Any]:
    if isinstance(scoring, str) and scoring in NAMES:
        return getattr(metrics, scoring)
    if not callable(scoring) or hasattr(scoring, "get_metadata_routing"):  # a scorer takes an estimator
        raise ValueError(f"scoring must be a function f(y_true, y_pred), or one of {list(NAMES)}, got {scoring!r}")
    return scoring


def apply_metric(
    scoring: Metric, y: Float[Array, "... m"], predictions: Float[Array, "B m ..."], weights: Array
) -> Float[Array, " B"]:
    """Score each member's predictions. One that has a NaN among them gets NaN."""
    metric, xp = read_metric(scoring), namespace(predictions)
    y = xp.broadcast_to(y, predictions.shape[:2])
    if not is_traced(weights) and not weights.all():
        y = y[:, weights != 0]
        predictions = predictions[:, weights != 0]
        weights = weights[weights != 0]
    takes = inspect.signature(metric).parameters
    options: dict[str, object] = {}
    if is_traced(weights) or (weights != weights[:1]).any():
        if not (is_traced(weights) or {"sample_weight", "weights", "kwargs"} & takes.keys()):
            raise ValueError("the rows have unequal weights, so scoring must take them: f(y_true, y_pred, *, weights)")
        options = {"sample_weight" if "sample_weight" in takes else "weights": weights}
    if metric is metrics.log_loss and predictions.ndim > 2:
        options["classes"] = range(predictions.shape[2])
    if is_traced((y, predictions, weights)):
        scores = jax.vmap(lambda y, own: metric(y, own, **options))(y, predictions)
    else:
        pairs = zip(y, predictions, strict=True)
        scores = [np.nan if xp.isnan(own).any() else metric(y, own, **options) for y, own in pairs]
    if (scores := xp.asarray(scores, predictions.dtype)).ndim != 1:
        raise ValueError(f"scoring must give one number, but gave shape {scores.shape[1:]}")
    return scores


def finds_higher_better(scoring: Metric, rows: NewRows, n_classes: int) -> Array | bool:
    """Tell whether nearly perfect predictions score higher than the same in the opposite order."""
    xp, weights, votes = namespace(rows.weights), rows.weights, 0
    for y in xp.where(weights[None] > 0, xp.atleast_2d(rows.y)[:8], 0):
        perfect = y if n_classes == 1 else xp.asarray(indicators(y, n_classes).T, y.dtype)
        mean = xp.broadcast_to(xp.average(perfect, 0, weights), perfect.shape)
        order = xp.argsort(xp.where(weights > 0, y, np.inf))
        mirror = order[xp.maximum((weights > 0).sum() - 1 - xp.argsort(order), 0)]
        tried = 0.99 * xp.stack([perfect, perfect[mirror]]) + 0.01 * mean[None]
        good, poor = apply_metric(scoring, y, tried, weights)
        votes += xp.nan_to_num(xp.sign(good - poor) * (abs(good - poor) > 1e-6 * abs(poor)))
    if not is_traced(votes) and votes == 0:
        raise ValueError("the metric scores perfect predictions no differently from poor ones; pass higher_is_better=")
    return votes > 0
