"""Comparison by content, for the static fields of a pytree that hold arrays and a user's own objects."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np


def fingerprint(value: Any) -> Any:
    """Return nested tuples that are equal for values of the same content. Functions are compared by identity."""
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float):
        return value.hex()  # NaN would be unequal to itself.
    if isinstance(value, functools.partial):
        return fingerprint((value.func, value.args, value.keywords))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value), fingerprint([getattr(value, field.name) for field in dataclasses.fields(value)])
    if isinstance(value, list | tuple):
        return tuple(map(fingerprint, value))
    if isinstance(value, Mapping) or (hasattr(type(value), "__array__") and hasattr(value, "items")):
        return tuple(map(fingerprint, value.items()))
    if hasattr(type(value), "__array__"):
        array = np.asarray(value)
        return array.shape, array.dtype, fingerprint(array.tolist()) if array.dtype == object else array.tobytes()
    return value
