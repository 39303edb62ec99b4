"""A verb's data: converted, and checked for shape."""

from typing import Any, Literal, NamedTuple

import numpy as np

from jaxreg.arrays import Array, Float, is_traced, namespace, replaced, with_rank
from jaxreg.inputs.convert import check_same_index, column_names, in_order, is_frame, to_array
from jaxreg.inputs.frames import column, counted_rows, is_missing, named
from jaxreg.inputs.keys import Labels
from jaxreg.inputs.labels import Classes, encode, find_classes, is_classifier, to_labels
from jaxreg.inputs.mode import Mode
from jaxreg.inputs.schema import Schema, log_exposure
from jaxreg.inputs.trials import Trials
from jaxreg.models.families.base import Family
from jaxreg.models.families.multinomial import Multinomial

Missing = Literal["raise", "drop"]
WeightKind = Literal["prior", "frequency"]


class Data(NamedTuple):
    """Each of a verb's numeric arrays has a leading batch axis, which has length 1 if it is shared."""

    X: Float[Array, "#B n p"]
    y: Float[Array, "#B n"]
    weights: Float[Array, "#B n"] | None
    offset: Float[Array, "#B n *classes"] | None
    exposure: Float[Array, "#B n"] | None


def drops(missing: Missing) -> bool:
    if missing not in ("raise", "drop"):
        raise ValueError(f"missing must be 'raise' or 'drop', got {missing!r}")
    return missing == "drop"


def without_gaps(data: Data) -> Data:
    """Give weight 0 to the new rows that lack a value."""
    parts = [with_rank(data.X, 3), data.y, data.offset, data.exposure]
    return data._replace(weights=drop_missing(data.weights, parts, [], data.X.shape[-2], batch=True))


def with_responses(schema: Schema, X: Any, y: Any, size: int) -> Schema:
    """Name a batch's members, if they are the columns of a dataframe y or a formula's responses."""
    response: Any = dict(schema.sources).get("y")
    if isinstance(response, str | None):
        names = Labels.of_columns("response", column(X, y))
    else:
        several = len(response.names) > 1 and not response.is_trials
        names = Labels(("response",), (np.array(response.names, object),)) if several else None
    if not names or len(names.values) != size:
        return schema
    return replaced(schema, members=names, members_are_columns=bool(named(X, y)))


def weighted_by_trials(y: Any, weights: Any, *, batch: bool) -> tuple[Any, Any]:
    """Successes and failures become proportions, whose weights count their trials."""
    if not isinstance(y, Trials):
        return y, weights
    if (given := read_rows("weights", weights, len(y.trials), batch=batch)) is None:
        return y.proportions, y.trials
    weights = given * y.trials[None]
    return y.proportions, weights if batch else weights[0]


def drop_missing(weights: Any, parts: list[Array | None], labels: list[Any], n: int, *, batch: bool) -> Array:
    """Set the weights (B, n) to 0 wherever they, one of the `parts` (B, n, ...) or a label is missing."""
    weights = read_rows("weights", np.ones(n, bool) if weights is None else weights, n, batch=batch)
    gaps = [(part != part).reshape(len(part), n, -1).any(2) for part in (weights, *parts) if part is not None]
    gaps += [is_missing(own).reshape(1, n) for own in labels if not is_traced(own) and np.shape(own) == (n,)]
    for gap in gaps:
        if is_traced(gap) or gap.any():  # so that members go on sharing their weights where they can
            weights = namespace(weights, gap).where(gap, False, weights)
    return weights if batch else weights[0]


def read_new(
    schema: Schema,
    family: Family,
    X: Any,
    y: Any,
    weights: Any,
    offset: Any,
    exposure: Any,
    batch: tuple[int, ...],
    *,
    drop: bool = False,
) -> Data:
    """Read new rows for fits of this `batch` shape. X has no batch axis unless it was given one."""
    sources, present = dict(schema.sources), column_names(X) or ()
    offset, exposure = (
        sources[name] if value is None and sources.get(name) in present else value
        for name, value in (("offset", offset), ("exposure", exposure))
    )
    lacking = {"offset", "exposure"} <= sources.keys() and (offset is None or exposure is None)
    y, weights, offset, exposure = (column(X, value) for value in (y, weights, offset, exposure))
    if lacking or (schema.has_offset and offset is None and exposure is None):
        raise ValueError(
            "this model was fitted with an offset or exposure, so it needs one for new rows too; "
            "pass exposure=1.0 or offset=0.0 for rates"
        )
    check_same_index({"X": X, "y": y, "weights": weights, "offset": offset, "exposure": exposure})
    y, weights = weighted_by_trials(y, weights, batch=bool(batch))
    rows = {"y": y, "weights": weights, "offset": offset, "exposure": exposure}
    scored = schema.terms is not None and y is not None and hasattr(X, "__len__")
    X = schema.read(X, counted_rows(X, len(X), rows, drop=drop) if scored else None)
    if schema.members is not None:
        y, weights, offset, exposure = (in_order(value, schema.members.values) for value in rows.values())
    if X.ndim > 2 and X.shape[:-2] != batch:
        raise ValueError(f"X has shape {X.shape}, but the fit has batch shape {batch}")
    return read_beside(X, family, schema.classes, y, weights, offset, exposure, batch=bool(batch))[0]


def read_beside(
    X: Array, family: Family, classes: Classes | None, y: Any, weights: Any, offset: Any, exposure: Any, *, batch: bool
) -> tuple[Data, Classes | None]:
    """Read what goes with the rows of X. A classifier's classes are found in y, unless they are given."""
    n = X.shape[-2]
    if responses := column_names(y):
        weights, offset, exposure = (in_order(value, responses) for value in (weights, offset, exposure))
    weights = read_rows("weights", weights, n, batch=batch)
    exposure = read_rows("exposure", exposure, n, batch=batch)
    if y is not None and is_classifier(family):
        labels = _by_row("y", to_labels(y), n, batch=batch, frame=is_frame(y))
        classes = classes or find_classes(family, labels, weights, given=y)
        y = encode(labels, classes)
    else:
        y = read_rows("y", y, n, batch=batch)
    width = len(classes) if classes and isinstance(family, Multinomial) else None
    offset = in_order(offset, classes) if width else offset
    return Data(X, y, weights, read_rows("offset", offset, n, batch=batch, width=width), exposure), classes


def read_rows(name: str, value: Any, n: int, *, batch: bool, width: int | None = None) -> Array | None:
    """Read one number for each row, as (B, n) or (1, n); or with `width`, that many, on a further axis."""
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


def are_repeats(weights: Array, weight_kind: WeightKind) -> bool:
    if weight_kind not in ("prior", "frequency"):
        raise ValueError(f"weight_kind must be 'prior' or 'frequency', got {weight_kind!r}")
    if weight_kind == "frequency" and not is_traced(weights) and (broken := 1.0 * weights % 1 > 0).any():
        raise ValueError(
            f"frequency weights must be whole numbers, but row {broken.argmax() % broken.shape[-1]} is not"
        )
    return weight_kind == "frequency"


def effective_rows(family: Family, data: Data, mode: Mode) -> tuple[Array, Array]:
    """Return the weights and the offset, with defaults filled in and the exposure folded into them."""
    xp, shape = mode.xp, (1, data.X.shape[-2])
    weights = xp.ones(shape, mode.dtype) if data.weights is None else mode.lazily(data.weights)
    offset = xp.zeros(shape + family.class_shape, mode.dtype) if data.offset is None else mode.lazily(data.offset)
    if data.exposure is not None:
        exposure = mode.cast(data.exposure)
        offset = offset + log_exposure(exposure, family.link)
        if data.y is not None and (mode.traced or (exposure == 0).any()):  # no exposure and no events says nothing
            weights = xp.where((exposure == 0) & (mode.cast(data.y) == 0), 0, weights)
    return weights, offset


def _by_row(name: str, array: Array, n: int, *, batch: bool, frame: bool) -> Array:
    if batch and frame:  # each column is a member
        if len(array) != n:
            raise ValueError(f"X has {n} rows, and so must the dataframe {name}, but it has shape {array.shape}")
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
