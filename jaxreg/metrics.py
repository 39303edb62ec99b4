"""How good predictions are. Each metric is `f(y_true, y_pred, *, weights=None)`, and works under jit and vmap.

`y_true` is (n,). `y_pred` is (n,), or (B, n) for a batch's predictions, which gives B scores. A row of weight 0 counts
for nothing, whatever it holds; any other NaN gives NaN. NumPy arrays, lists and series are scored in float64.
Labels are ordered as a fit orders them: by the levels of a categorical or an enum, and otherwise sorted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreg.array_api import following
from jaxreg.arrays import Array, is_traced, namespace
from jaxreg.inputs.convert import check_same_index, column_names, in_order, is_frame, to_array
from jaxreg.inputs.labels import Classes, encode, find_classes, to_labels
from jaxreg.inputs.mode import Mode, entry_point
from jaxreg.models.families.base import GLM, Family
from jaxreg.models.families.classical import Binomial, Gaussian
from jaxreg.models.families.evaluation import evaluate
from jaxreg.models.families.multinomial import Multinomial

__all__ = [
    "adjusted_r2",
    "deviance_explained",
    "log_loss",
    "mae",
    "mse",
    "precision_recall",
    "r2",
    "rmse",
    "roc_auc",
]


@entry_point
def mse(y_true: Any, y_pred: Any, *, weights: Any = None) -> Array:
    """Return the mean squared error."""
    rows = _Rows.read(y_true, y_pred, weights)
    return rows.mean((rows.y - rows.predicted) ** 2)


@entry_point
def rmse(y_true: Any, y_pred: Any, *, weights: Any = None) -> Array:
    """Return the root of the mean squared error."""
    return mse(y_true, y_pred, weights=weights) ** 0.5


@entry_point
def mae(y_true: Any, y_pred: Any, *, weights: Any = None) -> Array:
    """Return the mean absolute error."""
    rows = _Rows.read(y_true, y_pred, weights)
    return rows.mean(namespace(rows.y).abs(rows.y - rows.predicted))


@entry_point
def r2(y_true: Any, y_pred: Any, *, weights: Any = None) -> Array:
    """Return the share of y's variance that is explained. NaN if y is constant."""
    rows = _Rows.read(y_true, y_pred, weights)
    return rows.explained((rows.y - rows.predicted) ** 2, (rows.y - rows.mean(rows.y)[..., None]) ** 2)


@entry_point
def adjusted_r2(y_true: Any, y_pred: Any, n_features: int, *, weights: Any = None) -> Array:
    """Return `r2`, less what an intercept and `n_features` columns explain by chance; NaN if no freedom is left."""
    rows = _Rows.read(y_true, y_pred, weights)
    n = (rows.weights > 0).sum(-1).astype(rows.y.dtype)
    return 1 - (1 - r2(y_true, y_pred, weights=weights)) * _ratio(n - 1, n - 1 - n_features)


@entry_point
def deviance_explained(y_true: Any, y_pred: Any, family: Family | None = None, *, weights: Any = None) -> Array:
    """Return the share of the deviance about y's mean that is explained. The default family is Gaussian."""
    family = Gaussian() if family is None else family
    if not isinstance(family, GLM) or (family.estimates and family.nuisance is None):
        raise ValueError(f"family must be a distribution with known numbers, such as fit.family, got {family!r}")
    if isinstance(family, Multinomial):
        rows, chances = _chances(y_true, y_pred, weights)
        xp = namespace(chances)
        shares = (rows.weights[..., None] * rows.y).sum(-2, keepdims=True) / rows.weights.sum(-1)[..., None, None]
        return rows._replace(y=rows.y.argmax(-1)).explained(
            *(_surprise(rows.y, each, xp) for each in (chances, shares))
        )
    rows = _Rows.read(y_true, y_pred, weights, binary=isinstance(family, Binomial), filler=family.typical_mean)
    xp, mode = namespace(rows.y), Mode.of([rows.y])
    with mode.entered():
        means = (rows.predicted, xp.broadcast_to(rows.mean(rows.y)[..., None], rows.y.shape))
        with following(rows.y):
            own, null = (evaluate(family, "loss", family.eta_of(mean), rows.y) for mean in means)
    return rows.explained(xp.where(family.in_support(rows.y), own, np.nan), null)


@entry_point
def log_loss(y_true: Any, y_pred: Any, *, weights: Any = None, classes: Any = None) -> Array:
    """Return the mean cross-entropy of probabilities: (n,) of the second of two classes, or (n, classes).

    `classes` lists the labels in order, as `fit.classes` does. It is needed if `y_true` lacks some, or has lost the
    order that the fit's response had.
    """
    rows, chances = _chances(y_true, y_pred, weights, classes)
    return rows.mean(_surprise(rows.y, chances, namespace(chances)))


@entry_point
def roc_auc(y_true: Any, y_pred: Any, *, weights: Any = None, classes: Any = None) -> Array:
    """Return the chance that a positive row scores above a negative one, with ties as half; NaN without both.

    The positive class is the second of `classes`, which is as in `log_loss`.
    """
    rows = _Rows.read(y_true, y_pred, weights, binary=True, classes=_listed(classes))
    xp = namespace(rows.y)
    order = xp.argsort(rows.predicted, axis=-1)
    scores, y, weights = (xp.take_along_axis(part, order, -1) for part in (rows.predicted, rows.y, rows.weights))
    positive, negative = weights * y, weights * (1 - y)
    # The negative weight before each run of tied scores, and up to its end.
    first = xp.concatenate([xp.full_like(scores[..., :1], True, bool), scores[..., 1:] != scores[..., :-1]], axis=-1)
    through = xp.cumsum(negative, -1)
    before = xp.maximum.accumulate(xp.where(first, through - negative, 0), axis=-1)
    through = xp.minimum.accumulate(xp.where(xp.roll(first, -1, -1), through, np.inf)[..., ::-1], axis=-1)[..., ::-1]
    area = _ratio((positive * (before + through)).sum(-1) / 2, positive.sum(-1) * negative.sum(-1))
    return xp.where(xp.isnan(scores).any(-1), np.nan, area)[()]


@entry_point
def precision_recall(
    y_true: Any, y_pred: Any, *, threshold: Any = 0.5, weights: Any = None, classes: Any = None
) -> tuple[Array, Array]:
    """Score calling a row positive if its `y_pred` is above the threshold. Precision is NaN if no row is.

    An array of thresholds (T,) gives the two curves, on a last axis. `classes` is as in `roc_auc`.
    """
    rows = _Rows.read(y_true, y_pred, weights, binary=True, classes=_listed(classes))
    xp = namespace(rows.y, threshold)
    order = namespace(rows.y).argsort(-rows.predicted, axis=-1)
    thresholds = xp.asarray(threshold, rows.y.dtype)
    positive = rows.weights * rows.y
    count = xp.vectorize(xp.searchsorted, signature="(n),(t)->(t)")(
        xp.take_along_axis(-rows.predicted, order, -1),
        -xp.broadcast_to(thresholds, (*order.shape[:-1], thresholds.size)),
    )
    spoilt = xp.isnan(rows.predicted + rows.y).any(-1, keepdims=True)

    def called(values: Array) -> Array:
        totals = xp.cumulative_sum(xp.take_along_axis(values, order, -1), axis=-1, include_initial=True)
        return xp.where(spoilt, np.nan, xp.take_along_axis(totals, count, -1))

    hits, shape = called(positive), (*order.shape[:-1], *thresholds.shape)
    precision = _ratio(hits, called(rows.weights))
    recall = _ratio(hits, positive.sum(-1, keepdims=True))
    return precision.reshape(shape)[()], recall.reshape(shape)[()]


class _Rows(NamedTuple):
    """The arrays have one shape, (..., n), and harmless values where the weight is 0."""

    y: Array
    predicted: Array
    weights: Array

    @classmethod
    def read(
        cls,
        y_true: Any,
        y_pred: Any,
        weights: Any,
        *,
        binary: bool = False,
        classes: Classes | None = None,
        filler: float = 0.0,
    ) -> "_Rows":
        check_same_index({"y_true": y_true, "y_pred": y_pred, "weights": weights})
        y = to_labels(y_true) if binary else to_array("y_true", y_true)
        given: dict[str, Array] = {
            "y_true": y,
            "y_pred": to_array("y_pred", in_order(y_pred, column_names(y_true))),
            "weights": to_array("weights", weights),
        }
        frames = {"y_true": y_true, "y_pred": y_pred}  # each of whose columns is a member
        given |= {name: given[name].T for name, own in frames.items() if is_frame(own) and given[name].shape[1] > 1}
        given = {
            name: part[:, 0] if part.shape[1:] == (1,) and len(part) > 1 else part
            for name, part in given.items()
            if part is not None
        }
        shape = max((part.shape for part in given.values()), key=len)
        if len(given) < 2 or 0 in shape or any(not p.ndim or p.shape != shape[-p.ndim :] for p in given.values()):
            shapes = ", ".join(f"{name} has shape {part.shape}" for name, part in given.items())
            raise ValueError(f"the arguments must have the same rows, at least one, on their last axis, but {shapes}")
        y, predicted, weights = given["y_true"], given["y_pred"], given.get("weights", np.ones(shape[-1]))
        if _anywhere(lambda own: ~((own >= 0) & np.isfinite(own) & own.any()), weights):
            raise ValueError("weights must be finite and non-negative, and not all zero")
        if binary:
            y = _outcomes(y, weights, y_true, classes)
        mode = Mode.of([predicted, y, given.get("weights")])
        y, predicted, weights = (mode.xp.broadcast_to(mode.cast(part), shape) for part in (y, predicted, weights))
        y, predicted = (mode.xp.where(weights == 0, filler, part) for part in (y, predicted))
        return cls(y, predicted, weights)

    def mean(self, values: Array) -> Array:
        return (self.weights * values).sum(-1) / self.weights.sum(-1)

    def explained(self, loss: Array, null_loss: Array) -> Array:
        xp = namespace(loss)
        counted = xp.take_along_axis(self.y, self.weights.argmax(-1, keepdims=True), -1)
        varies = ((self.y != counted) & (self.weights != 0)).any(-1)  # the mean of a constant may not equal it
        return 1 - _ratio(self.mean(loss), xp.where(varies, self.mean(null_loss), 0))


def _outcomes(y: Array, weights: Array, given: Any, classes: Classes | None) -> Array:
    """Convert two labels, or proportions, to the share of the second."""
    if classes is not None and len(classes) != 2:
        raise ValueError(f"y_pred holds the chances of one of two classes, but classes lists {len(classes)}")
    rows = y.reshape(-1, y.shape[-1])
    y = encode(y, classes or find_classes(Binomial(), rows, weights.reshape(-1, y.shape[-1]), given))
    if _anywhere(lambda y, weights: ((y < 0) | (y > 1)) & (weights != 0), y, weights):
        raise ValueError("y_true must hold two labels, or proportions between 0 and 1")
    return y


def _chances(y_true: Any, y_pred: Any, weights: Any, classes: Any = None) -> tuple[_Rows, Array]:
    """Return the rows, whose y is each class's share, and the predicted chances, with the classes on a last axis."""
    chances, labels = to_array("y_pred", y_pred), to_labels(y_true)
    classes = _listed(classes)
    if chances is not None and chances.ndim > 1 and chances.shape[-1] > 1 and chances.shape[-2] == labels.size:
        xp, n_classes = namespace(chances, labels), chances.shape[-1]
        if classes is None:
            counted = None if weights is None else xp.reshape(to_array("weights", weights), (1, -1))
            classes = find_classes(
                Multinomial(n_classes if is_traced(labels) else None), labels.reshape(1, -1), counted, y_true
            )
        if len(classes) != n_classes:
            raise ValueError(f"y_pred has {n_classes} columns, but there are {len(classes)} labels; pass classes=")
        if _anywhere(lambda own: abs(own.sum(-1) - 1) > 1e-3, chances):
            raise ValueError("each row of y_pred must hold probabilities that sum to 1")
        chances = np.asarray(to_array("y_pred", in_order(y_pred, classes))) if is_frame(y_pred) else chances
        rows = _Rows.read(encode(labels, classes), chances[..., 0], weights)
        y = rows.y[..., None] == xp.arange(n_classes, dtype=rows.y.dtype).reshape(*(1,) * rows.y.ndim, -1)
        y = xp.where(y.any(-1, keepdims=True), y.astype(rows.y.dtype), np.nan)
    else:
        rows = _Rows.read(y_true, y_pred, weights, binary=True, classes=classes)
        xp = namespace(rows.y)
        y, chances = (xp.stack([1 - each, each], axis=-1) for each in (rows.y, rows.predicted))
    chances = xp.where(rows.weights[..., None] == 0, 0.5, xp.asarray(chances, y.dtype))
    if _anywhere(lambda own: (own < 0) | (own > 1), chances):
        raise ValueError("y_pred must hold probabilities between 0 and 1")
    return rows._replace(y=y), chances


def _listed(classes: Any) -> Classes | None:
    return None if classes is None else tuple(np.asarray(classes, object).tolist())


def _anywhere(fault: Callable[..., Array], *arrays: Array) -> bool:
    """Look for a fault in concrete arrays. Under a caller's `jit`, only NumPy can do so without tracing them."""
    return not is_traced(arrays) and bool(fault(*map(np.asarray, arrays)).any())


def _surprise(shares: Array, chances: Array, xp: Any) -> Array:
    with np.errstate(divide="ignore"):
        return -(shares * xp.log(xp.where(shares == 0, 1, chances))).sum(-1)


def _ratio(top: Array, bottom: Array) -> Array:
    xp = namespace(top, bottom)
    return xp.where(bottom > 0, top / xp.where(bottom > 0, bottom, 1), np.nan)[()]
