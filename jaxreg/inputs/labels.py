"""A classifier's response: from labels to the numbers of their classes, and back."""

import contextlib
from numbers import Real
from typing import Any

import jax
import numpy as np

from jaxreg.arrays import Array, is_traced, namespace
from jaxreg.inputs.convert import is_frame, to_array, unmasked
from jaxreg.inputs.frames import is_present
from jaxreg.inputs.keys import declared_levels
from jaxreg.models.families.base import Family
from jaxreg.models.families.classical import Binomial
from jaxreg.models.families.multinomial import MAX_CLASSES, Multinomial
from jaxreg.text import listed

Classes = tuple[Any, ...]


def is_classifier(family: Family) -> bool:
    return isinstance(family, Binomial | Multinomial)


def to_labels(y: Any) -> Array:
    """Return numbers if y holds numbers, and otherwise an array of its objects. A masked label is missing."""
    y = unmasked(y)
    with contextlib.suppress(ValueError):
        return to_array("y", y)
    return np.asarray(y, object)


def find_classes(family: Family, y: Array, weights: Array | None, given: Any = None) -> Classes:
    """Find the labels of y (B, n) on the rows that count. A binomial's success is the second.

    They are sorted, unless y was `given` as a categorical or an enum, which has an order of its own.
    """
    count = family.n_classes if isinstance(family, Multinomial) else 2
    numbered, orders = tuple(range(count or 0)), _declared_orders(given)
    if is_traced(y):
        if count is None:
            raise ValueError("the classes of a traced or simulated y cannot be counted; use Multinomial(n_classes)")
        return numbered
    numeric = y.dtype != object and not orders
    if numeric and count and isinstance(family, Multinomial):
        return numbered
    if numeric and y.dtype == bool:
        return False, True
    if numeric and count and y.min() >= 0 and y.max() <= 1:
        return numbered

    seen = np.asarray(y)
    if weights is not None and not is_traced(weights):
        counted = np.asarray(weights) != 0
        seen = seen[np.broadcast_to(counted if len(counted) == len(y) else counted.any(0), y.shape)]
    labels = _in_declared_order(seen, orders, count) if orders else _distinct(seen)
    if numeric and isinstance(family, Binomial):
        return labels if len(labels) == 2 and not 0 <= labels[0] <= labels[1] <= 1 else numbered
    if not 2 <= len(labels) <= MAX_CLASSES or count not in (None, len(labels)):
        wanted = count or f"from 2 to {MAX_CLASSES}"
        raise ValueError(f"{type(family).__name__} needs {wanted} classes, but y has {len(labels):,}: {listed(labels)}")
    return labels


def encode(y: Array, classes: Classes) -> Array:
    """Return each label's place among the classes, and NaN for one that is missing or unknown."""
    if y.dtype == object:
        places = {label: float(place) for place, label in enumerate(classes)}
        return np.reshape([places.get(label, np.nan) for label in y.ravel()], y.shape)
    if classes == tuple(range(len(classes))):
        return y
    if not all(isinstance(label, Real) for label in classes):
        raise ValueError(f"y holds numbers, but the classes are {list(classes)}")
    xp, order = namespace(y), np.argsort(classes)
    labels = xp.asarray(np.take(classes, order))
    rank = xp.minimum(xp.searchsorted(labels, y), len(labels) - 1)
    return xp.where(labels[rank] == y, xp.asarray(order, np.float32)[rank], np.nan)


def decode(places: Array, classes: Classes, known: Array) -> Array:
    """Return the labels at these places; NaN, or None for text, where they are not `known`."""
    labels, xp = as_array(classes), namespace(places)
    if labels.dtype.kind not in "biuf":
        if is_traced(places):
            raise ValueError("labels that are not numbers cannot be traced; use predict, and choose from its result")
        return np.where(np.asarray(known), labels.astype(object)[np.asarray(places)], np.array(None))
    chosen = xp.asarray(labels)[places]
    return chosen if not is_traced(known) and known.all() else xp.where(known, chosen.astype(float), np.nan)


def as_array(classes: Classes) -> np.ndarray:
    """Make an array of labels. A categorical may mix numbers with text, or hold tuples, which stay as they are."""
    alike = any(all(isinstance(label, kind) for label in classes) for kind in (Real, str))
    return np.array(classes) if alike else np.fromiter(classes, object)


def describe(family: Family, classes: Classes | None) -> str:
    """Name the family and, for a classifier, what it models: `Binomial (logit link) for P(y = 'case')`."""
    if not classes:
        return family.label
    if isinstance(family, Multinomial):
        return f"{family.label} over the classes {listed(classes)}"
    return f"{family.label} for P(y = {classes[1]!r})"


def _declared_orders(given: Any) -> list[Classes]:
    """Return the distinct orders of levels that a response declares, or those in a dataframe or a list of responses."""
    if isinstance(given, np.ndarray | jax.Array):
        return []
    members = given if isinstance(given, list | tuple) and given and hasattr(given[0], "dtype") else [given]
    dtypes = getattr(given, "dtypes", ()) if is_frame(given) else [getattr(own, "dtype", None) for own in members]
    return list(dict.fromkeys(levels for dtype in dtypes if (levels := declared_levels(dtype))))


def _in_declared_order(values: np.ndarray, orders: list[Classes], count: int | None) -> Classes:
    """Drop the levels that no row uses, unless the family needs exactly those that are declared."""
    used = set(filter(is_present, set(values.flat)))
    if len(orders[0]) == count and used <= set(orders[0]):
        used = set(orders[0])
    kept = [tuple(level for level in order if level in used) for order in orders]
    labels = max(kept, key=len)
    if not used <= set(labels) or any(own != tuple(label for label in labels if label in own) for own in kept):
        raise ValueError(f"the columns of y must share their levels and their order, but they have {orders}")
    return labels


def _distinct(values: np.ndarray) -> Classes:
    if values.dtype != object:
        labels = np.unique(values[np.isfinite(values)])
        whole = (labels % 1 == 0).all() and (abs(labels) < 2**53).all()
        return tuple((labels.astype(np.int64) if whole else labels).tolist())
    present = filter(is_present, set(values.flat))
    try:
        return tuple(sorted(str(label) if isinstance(label, np.str_) else label for label in present))
    except TypeError as error:
        raise ValueError(f"y must hold labels of one kind: {error}") from None
