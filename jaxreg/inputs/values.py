"""Errors that name the first bad value of one concrete problem. In a batch, the solver gives a status instead."""

import numpy as np

from jaxreg.arrays import Array, is_traced
from jaxreg.inputs.data import Data
from jaxreg.inputs.schema import Schema
from jaxreg.models.families.base import Family
from jaxreg.solvers.precision import WORST_ERROR

FORGOTTEN_WEIGHTS = "this model was fitted with weights, so a prediction band needs the new rows' weights too"


def is_weighted(weights: Array) -> bool:
    """Tell whether the weights are known to do more than leave out rows."""
    return not is_traced(weights) and bool(((weights != 0) & (weights != 1)).any())


def check_values(family: Family, data: Data, schema: Schema) -> None:
    X, y = np.asarray(data.X[0]), np.asarray(data.y[0])
    weights, offset, exposure = (None if array is None else np.asarray(array[0]) for array in data[2:])
    counted = np.ones(len(y), bool)
    names = {name: f"{name} column {source!r}" for name, source in schema.sources if isinstance(source, str)}

    def require(name: str, values: np.ndarray, valid: np.ndarray, wanted: str) -> None:
        if not valid.all():
            value = values[row := np.argmin(valid)]
            hint = "; to leave out such rows, pass missing='drop' or give them weight 0" * bool(np.isnan(value).any())
            raise ValueError(f"{names.get(name, name)} must be {wanted}, but row {row} is {value}{hint}")

    if weights is not None:
        require("weights", weights, np.isfinite(weights) & (weights >= 0), "finite and non-negative")
        counted = weights > 0
    if exposure is not None:
        counted &= (exposure != 0) | (y != 0)
        positive = np.isfinite(exposure) & (exposure > 0)
        require("exposure", exposure, positive | ~counted, "finite and positive, or 0 on a row with no events")
    if not counted.any():
        raise ValueError("weights are all zero" if exposure is None else "every row has zero weight or zero exposure")
    if schema.classes not in (None, tuple(range(len(schema.classes or ())))) and (np.isnan(y) & counted).any():
        row = np.argmax(np.isnan(y) & counted)
        raise ValueError(
            f"y must be one of the labels {list(schema.classes or ())}, but row {row} is missing or is not"
        )
    require(
        "y", y, np.asarray(family.in_support(y)) | ~counted, f"{family.support} for the {type(family).__name__} family"
    )
    if offset is not None:
        require("offset", offset, np.isfinite(offset).reshape(len(y), -1).all(1) | ~counted, "finite")
    if not (finite := np.isfinite(X)).all() and (bad := ~finite & counted[:, None]).any():
        column = np.argwhere(bad)[0, 1]
        label = column if schema.columns is None else repr(schema.columns[column])
        require(f"X column {label}", X[:, column], ~bad[:, column], "finite")


def check_rounding(data: Data, schema: Schema, family: Family) -> None:
    """Refuse host data whose differences would not survive float32, for a device that has nothing wider."""
    names = [f"X column {name!r}" for name in schema.columns or range(schema.n_columns)]
    parts = [(data.X, names), *([(data.y[..., None], ["y"])] if family.link == "identity" else [])]
    for values, titles in parts:
        shared = data.weights is not None and len(data.weights) in (1, len(values))
        counted = data.weights[..., None] > 0 if shared and data.weights is not None else True
        low, high = (end.reduce(values, 1, float, initial=np.nan, where=counted) for end in (np.fmin, np.fmax))
        allowed = WORST_ERROR * (high - low) / 4
        for member, place in np.argwhere((np.maximum(-low, high) * 2**-24 > allowed) & (high > low)):
            own = values[member, :, place].astype(float)
            with np.errstate(all="ignore"):
                errors = abs(own - own.astype(np.float32))[(own >= low[member, place]) & (own <= high[member, place])]
            if errors.max() > allowed[member, place]:
                raise ValueError(
                    f"{titles[place]} varies too little beside its size for float32, the widest that this device has; "
                    "subtract its mean first"
                )
