"""A verb's data: converted, and checked for shape."""

from typing import Any, NamedTuple

from jaxreg.arrays import Array, namespace
from jaxreg.inputs.convert import check_same_index, column_names, is_frame, to_array
from jaxreg.inputs.labels import Classes, encode, find_classes, is_classifier, to_labels
from jaxreg.inputs.route import Route
from jaxreg.inputs.schema import Schema, log_exposure
from jaxreg.models.families.base import Family
from jaxreg.models.families.multinomial import Multinomial
from jaxreg.models.model import Model


class Data(NamedTuple):
    """A verb's data as numeric arrays, each with a leading batch axis, which has length 1 if it is shared."""

    X: Array  # (B, n, p)
    y: Array  # (B, n)
    weights: Array | None
    offset: Array | None  # (B, n, classes) for a multinomial
    exposure: Array | None


def read_data(
    model: Model, X: Any, y: Any, weights: Any, offset: Any, exposure: Any, *, batch: bool
) -> tuple[Data, Schema]:
    """Convert the data and check their shapes. Only with `batch` may they have a batch axis."""
    if not isinstance(model, Model):
        raise ValueError(f"the first argument must be a jaxreg.Model, got {type(model).__name__}")
    check_same_index({"X": X, "y": y, "weights": weights, "offset": offset, "exposure": exposure})
    columns, X = column_names(X), to_array("X", X)
    if X is None or y is None:
        raise ValueError("X and y are both required")
    if not 1 <= X.ndim <= 2 + batch:
        raise ValueError(f"X must have shape {'(n, p) or (B, n, p)' if batch else '(n, p)'}, but has shape {X.shape}")
    X = X[None, :, None] if X.ndim == 1 else X[None] if X.ndim == 2 else X
    if X.shape[1] == 0:
        raise ValueError("X has no rows")
    data, classes = read_beside(X, model.family, None, y, weights, offset, exposure, batch=batch)
    has_offset = offset is not None or exposure is not None
    return data, Schema(X.shape[2], columns, model.features, bool(model.intercept), has_offset, classes)


def read_new(
    schema: Schema, family: Family, X: Any, y: Any, weights: Any, offset: Any, exposure: Any, batch: tuple[int, ...]
) -> Data:
    """New rows for fits of this `batch` shape. X has no batch axis unless it was given one."""
    if schema.has_offset and offset is None and exposure is None:
        raise ValueError(
            "this model was fitted with an offset or exposure, so it needs one for new rows too; "
            "pass exposure=1.0 or offset=0.0 for rates"
        )
    check_same_index({"X": X, "y": y, "weights": weights, "offset": offset, "exposure": exposure})
    X = schema.read(X)
    if X.ndim > 2 and X.shape[:-2] != batch:
        raise ValueError(f"X has shape {X.shape}, but the fit has batch shape {batch}")
    return read_beside(X, family, schema.classes, y, weights, offset, exposure, batch=bool(batch))[0]


def read_beside(
    X: Array, family: Family, classes: Classes | None, y: Any, weights: Any, offset: Any, exposure: Any, *, batch: bool
) -> tuple[Data, Classes | None]:
    """Read what goes with the rows of X. A classifier's classes are found in y, unless they are given."""
    n = X.shape[-2]
    weights, exposure = read_rows("weights", weights, n, batch=batch), read_rows("exposure", exposure, n, batch=batch)
    if y is not None and is_classifier(family):
        labels = _by_row("y", to_labels(y), n, batch=batch, frame=is_frame(y))
        classes = classes or find_classes(family, labels, weights)
        y = encode(labels, classes)
    else:
        y = read_rows("y", y, n, batch=batch)
    width = len(classes) if classes and isinstance(family, Multinomial) else None
    return Data(X, y, weights, read_rows("offset", offset, n, batch=batch, width=width), exposure), classes


def read_rows(name: str, value: Any, n: int, *, batch: bool, width: int | None = None) -> Array | None:
    """One number for each row, as (B, n) or (1, n); or with `width`, that many, on a further axis."""
    array = to_array(name, value)
    if array is None:
        return None
    if width is None:
        return _by_row(name, array, n, batch=batch, frame=is_frame(value))
    if array.shape[-2:] == (n, width) and array.ndim <= 2 + batch:
        return array.reshape(-1, n, width)
    if array.ndim > 1 and array.shape not in ((n, 1), (len(array) * batch, n)):
        raise ValueError(f"{name} must have shape ({n}, {width}), a column for each class, but has shape {array.shape}")
    return namespace(array).repeat(_by_row(name, array, n, batch=batch, frame=False)[..., None], width, axis=2)


def effective_rows(family: Family, data: Data, route: Route) -> tuple[Array, Array]:
    """The weights and the offset, with defaults filled in and the exposure folded into them."""
    xp, shape = route.xp, (1, data.X.shape[-2])
    classes = (family.n_predictors,) * (family.n_predictors > 1)
    weights = xp.ones(shape, route.dtype) if data.weights is None else route.lazily(data.weights)
    offset = xp.zeros(shape + classes, route.dtype) if data.offset is None else route.lazily(data.offset)
    if data.exposure is not None:
        exposure = route.cast(data.exposure)
        offset = offset + log_exposure(exposure, family.link)
        if data.y is not None and (route.traced or (exposure == 0).any()):  # no exposure and no events says nothing
            weights = xp.where((exposure == 0) & (route.cast(data.y) == 0), 0, weights)
    return weights, offset


def _by_row(name: str, array: Array, n: int, *, batch: bool, frame: bool) -> Array:
    if batch and frame:  # each column is a member
        array = array.T
    if array.ndim == 0 and name != "y":
        return array.reshape(1, 1).repeat(n, axis=1)
    if array.shape == (n,) or (array.shape == (n, 1) and (n > 1 or not batch)):
        return array.reshape(1, n)
    if batch and array.ndim == 2 and array.shape[1] == n:
        return array
    hint = ""
    if array.ndim == 2 and n in array.shape:
        hint = "; the batch axis comes first, so transpose it" if batch else "; use fit_many for a batch"
    wanted = f"({n},) or (B, {n})" if batch else f"({n},)"
    raise ValueError(f"X has {n} rows, so {name} must have shape {wanted}, but it has shape {array.shape}{hint}")
