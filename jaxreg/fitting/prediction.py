"""The arithmetic of predicting from coefficients that have any batch shape.

Here a multinomial's classes lie on the leading axis, as its family wants them, and the rows on the last.
"""

from typing import Any

import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float, is_traced, namespace, with_rank
from jaxreg.execution.executors import elementwise
from jaxreg.inputs.schema import Schema
from jaxreg.linalg.products import dot
from jaxreg.models.families.base import Family


def linear(
    params: Float[Array, "*batch k"], features: Float[Array, "... m p"], intercept: bool
) -> Float[Array, "*batch m"]:
    """Return the linear predictor. The features are shared, or have some last axes of the batch shape."""
    coef = params[..., intercept:]
    if features.ndim == 2:
        eta = dot(coef.reshape(-1, coef.shape[-1]) if coef.size else coef, features.T)
        eta = eta.reshape(*coef.shape[:-1], len(features))
    else:
        eta = dot(with_rank(features, params.ndim + 1), coef[..., None])[..., 0]
    if intercept:
        eta += params[..., :1]
    return eta


def features_from(schema: Schema, X: Array, origin: Array | None) -> Array:
    """Expand the features of X, measured from each member's `origin` (..., p)."""
    if origin is None:
        return schema.expand(X)
    first = origin.reshape(-1, origin.shape[-1])[:1]
    if not is_traced(origin) and (origin == with_rank(first[0], origin.ndim)).all():
        return schema.expand(X - with_rank(first, X.ndim))
    return schema.expand(with_rank(X, origin.ndim + 1) - origin[..., None, :])


@elementwise(passes=60)
def mean_loss(family: Family, eta: Array, y: Array, weights: Array) -> Array:
    """Average the loss over the last axis. A row of weight 0 counts for nothing, and leaves gradients finite."""
    y = xp.broadcast_to(y, eta.shape[-y.ndim :])
    if xp.surely(family.in_support(y) & (weights >= 0)):
        return xp.weighted(weights, family.score(eta, y)).sum(-1) / weights.sum(-1)
    ignored = (weights == 0) & ~xp.isfinite(xp.stop_gradient(family.loss(eta, y)))
    eta = xp.where(with_rank(ignored, eta.ndim), family.typical_eta(eta.dtype), eta)
    loss = family.score(eta, xp.where(ignored, family.typical_mean, y))
    loss = xp.where((family.in_support(y) | (weights == 0)) & (weights >= 0), loss, xp.nan)
    return (weights * loss).sum(-1) / weights.sum(-1)


def cheapest(probabilities: Float[Array, "... classes"], threshold: Any, costs: Any) -> Array:
    """Return the class of least expected cost."""
    xp = namespace(probabilities, threshold, costs)
    n_classes = probabilities.shape[-1]
    if threshold is not None:
        if costs is not None or n_classes != 2:
            raise ValueError("a threshold needs two classes, and takes the place of costs")
        if np.ndim(threshold) or not (is_traced(threshold) or 0 <= threshold <= 1):
            raise ValueError(f"threshold must be one number between 0 and 1, got {threshold!r}")
        return (probabilities[..., 1] > threshold).astype(np.int32)
    costs = xp.asarray(1 - np.eye(n_classes) if costs is None else costs, probabilities.dtype)
    if n_classes == 2 and costs.shape == (2,):
        costs = costs[:, None] * xp.asarray([[0, 1], [1, 0]], costs.dtype)
    if costs.shape != (n_classes, n_classes) or not (is_traced(costs) or xp.isfinite(costs).all()):
        pair = ", or the pair (false positive, false negative)" * (n_classes == 2)
        raise ValueError(f"costs must be a finite matrix of shape {(n_classes,) * 2}, as costs[true, predicted]{pair}")
    return dot(probabilities, costs).argmin(-1)
