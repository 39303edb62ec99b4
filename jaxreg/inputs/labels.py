"""A classifier's response: from labels to the numbers of their classes, and back."""

import contextlib
from numbers import Real
from typing import Any

import numpy as np

from jaxreg.arrays import Array, is_traced, namespace
from jaxreg.inputs.convert import to_array
from jaxreg.inputs.frames import is_present
from jaxreg.models.families.base import Family
from jaxreg.models.families.classical import Binomial
from jaxreg.models.families.multinomial import MAX_CLASSES, Multinomial

Classes = tuple[Any, ...]


def is_classifier(family: Family) -> bool:
    return isinstance(family, Binomial | Multinomial)


def to_labels(y: Any) -> Array:
    """Numbers if y holds numbers, and otherwise an array of its objects."""
    with contextlib.suppress(ValueError):
        return to_array("y", y)
    return np.asarray(y, object)


def find_classes(family: Family, y: Array, weights: Array | None, given: Any = None) -> Classes:
    """The sorted labels of y (B, n), on the rows that count. A binomial's success is the second."""
    count = family.n_classes if isinstance(family, Multinomial) else 2
    numbered, numeric = tuple(range(count or 0)), y.dtype != object
    if is_traced(y) and count is None:
        raise ValueError("the classes of a traced or simulated y cannot be counted; use Multinomial(n_classes)")
    if is_traced(y) or (numeric and count and isinstance(family, Multinomial)):
        return numbered
    if y.dtype == bool:
        return False, True
    if numeric and count and y.min() >= 0 and y.max() <= 1:
        return numbered

    seen = np.asarray(y)
    if weights is not None and not is_traced(weights):
        counted = np.asarray(weights) != 0
        seen = seen[np.broadcast_to(counted if len(counted) == len(y) else counted.any(0), y.shape)]
    labels = _distinct(seen)
    if numeric and isinstance(family, Binomial):
        return labels if len(labels) == 2 and not 0 <= labels[0] <= labels[1] <= 1 else numbered
    if not 2 <= len(labels) <= MAX_CLASSES or count not in (None, len(labels)):
        wanted = count or f"from 2 to {MAX_CLASSES}"
        shown = ", ".join(map(repr, labels[:5])) + ", ..." * (len(labels) > 5)
        raise ValueError(f"{type(family).__name__} needs {wanted} classes, but y has {len(labels):,}: {shown}")
    return labels


def encode(y: Array, classes: Classes) -> Array:
    """Each label's place among the classes, and NaN for one that is missing or unknown."""
    if y.dtype == object:
        places = {label: float(place) for place, label in enumerate(classes)}
        return np.reshape([places.get(label, np.nan) for label in y.flat], y.shape)
    if classes == tuple(range(len(classes))):
        return y
    if not all(isinstance(label, Real) for label in classes):
        raise ValueError(f"y holds numbers, but the classes are {list(classes)}")
    xp = namespace(y)
    labels = xp.asarray(classes)
    place = xp.minimum(xp.searchsorted(labels, y), len(labels) - 1)
    return xp.where(labels[place] == y, place.astype(np.float32), np.nan)


def decode(places: Array, classes: Classes, known: Array) -> Array:
    """The labels at these places; NaN, or None for text, where they are not `known`."""
    labels, xp = np.array(classes), namespace(places)
    if labels.dtype.kind not in "biuf":
        if is_traced(places):
            raise ValueError("labels that are not numbers cannot be traced; use predict, and choose from its result")
        labels = labels.astype(object)
        places = np.asarray(places)
        known = np.asarray(known)
        return np.where(known, labels[places], np.array(None))
    chosen = xp.asarray(labels)[places]
    return chosen if not is_traced(known) and known.all() else xp.where(known, chosen.astype(float), np.nan)


def _distinct(values: np.ndarray) -> Classes:
    if values.dtype != object:
        labels = np.unique(values[np.isfinite(values)])
        whole = (labels % 1 == 0).all() and (abs(labels) < 2**53).all()
        return tuple((labels.astype(np.int64) if whole else labels).tolist())
    try:
        return tuple(
            sorted(
                str(label) if isinstance(label, np.str_) else label for label in set(values.flat) if is_present(label)
            )
        )
    except TypeError as error:
        raise ValueError(f"y must hold labels of one kind: {error}") from None
