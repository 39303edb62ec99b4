"""A user's metric, applied to many fits' predictions."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg import metrics
from jaxreg.arrays import Array, is_traced, namespace
from jaxreg.models.families.multinomial import indicators
from jaxreg.resampling.rows import NewRows

Metric = str | Callable[..., Any]
"""`f(y_true, y_pred, *, weights=None)`, or the name of one in `jaxreg.metrics`."""

NAMES = ("mse", "rmse", "mae", "r2", "log_loss", "roc_auc")


def read_metric(scoring: Metric) -> Callable[..., Any]:
    if isinstance(scoring, str) and scoring in NAMES:
        return getattr(metrics, scoring)
    if not callable(scoring):
        raise ValueError(f"scoring must be a function f(y_true, y_pred), or one of {list(NAMES)}, got {scoring!r}")
    return scoring


def apply_metric(scoring: Metric, y: Array, predictions: Array, weights: Array) -> Array:
    """To `predictions` (B, m, ...) of y (m,) or (B, m). A member that has a NaN among them gets NaN."""
    metric, xp = read_metric(scoring), namespace(predictions)
    y = xp.broadcast_to(y, predictions.shape[:2])
    if not is_traced(weights) and not weights.all():
        y, predictions, weights = y[:, weights != 0], predictions[:, weights != 0], weights[weights != 0]
    options = {}
    if is_traced(weights) or (weights != weights[:1]).any():
        options = {"sample_weight" if "sample_weight" in inspect.signature(metric).parameters else "weights": weights}
    if is_traced((y, predictions, weights)):
        scores = jax.vmap(lambda y, own: metric(y, own, **options))(y, predictions)
    else:
        pairs = zip(y, predictions, strict=True)
        scores = [np.nan if xp.isnan(own).any() else metric(y, own, **options) for y, own in pairs]
    if (scores := xp.asarray(scores, predictions.dtype)).ndim != 1:
        raise ValueError(f"scoring must give one number, but gave shape {scores.shape[1:]}")
    return scores


def higher_is_better(scoring: Metric, rows: NewRows, n_classes: int) -> Array:
    """Whether nearly perfect predictions get a higher score than the mean response does, for any of a few responses."""
    xp, weights, higher = namespace(rows.weights), rows.weights, False
    for y in xp.where(weights[None] > 0, xp.atleast_2d(rows.y)[:8], 0):
        perfect = y if n_classes == 1 else xp.asarray(indicators(y, n_classes).T, y.dtype)
        mean = xp.broadcast_to(xp.average(perfect, 0, weights), perfect.shape)
        good, poor = apply_metric(scoring, y, xp.stack([0.99 * perfect + 0.01 * mean, mean]), weights)
        higher |= good > poor
    return higher
