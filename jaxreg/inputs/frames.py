"""Arguments that name a column of X, and the columns that are left to be features."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxreg.arrays import Array, is_traced
from jaxreg.inputs.convert import column_names, is_frame, select_columns, select_series, to_array, unmasked
from jaxreg.models.features import Formula
from jaxreg.models.quoting import split_sides


def named(X: Any, value: Any) -> tuple[str, ...]:
    """Return the columns of X that an argument names: one, or a list of them. Labels in a list are not names."""
    if isinstance(value, str):
        return (value,)
    given = isinstance(value, list) and value and isinstance(value[0], str) and column_names(X)
    if not given or not all(isinstance(name, str) for name in value) or len(set(value)) < len(value):
        return ()
    return tuple(value) if len(value) != len(X) or set(value) <= set(given) else ()


def column(X: Any, value: Any) -> Any:
    """Return the series, or the dataframe, that `value` names; or else `value` itself."""
    if not (names := named(X, value)):
        return value
    if column_names(X) is None:
        raise ValueError(f"{value!r} names a column, so X must be a dataframe")
    return select_series(X, value) if isinstance(value, str) else select_columns(X, names)


def ways_of(labels: Any) -> tuple[Any, ...]:
    """Split labels into their ways: the columns of a dataframe or a matrix, or the arrays in a list."""
    if is_frame(labels):
        return tuple(own.to_native() for own in nw.from_native(labels).iter_columns())
    if getattr(labels, "ndim", 1) == 2 and labels.shape[0] > labels.shape[1] > 1:
        return tuple(labels.T)
    listed = isinstance(labels, list | tuple) and len(labels) > 0
    several = listed and all((isinstance(own, list) or getattr(own, "shape", ())) and len(own) > 1 for own in labels)
    return tuple(labels) if several else (labels,)


class Features(NamedTuple):
    X: Array
    columns: tuple[str, ...] | None
    terms: Any = None  # A formula's `Terms`.
    response: tuple[Any, Any] | None = None  # A formula's `Response` or the name of its column, and its values.


def read_features(
    X: Any, features: Any, arguments: Mapping[str, Any], *, intercept: bool, drop: bool, **response: bool
) -> Features:
    """Return X without the columns that the other `arguments` name, or a formula's columns.

    The options `binomial` and `batch` decide what a formula's `a + b ~` means.
    """
    taken = {name for value in arguments.values() if value is not None for name in named(X, value)}
    if not isinstance(features, Formula):
        columns = column_names(X)
        if taken and columns is not None:
            columns = tuple(name for name in columns if name not in taken)
            X = select_columns(X, columns) if columns else np.empty((len(X), 0))
        return Features(to_array("X", X), columns)

    from jaxreg.inputs.formulas.reading import read_formula  # This needs the formula extra.
    from jaxreg.inputs.formulas.variables import Table

    sides = split_sides(features.text)
    if sides.response and arguments.get("y") is not None:
        raise ValueError("the formula names the response, so y must not be given too")
    table = Table(X)
    counted = counted_rows(X, table.n_rows, arguments, drop=drop)
    design, terms, y = read_formula(
        sides, features.context, table, counted, taken, intercept=intercept, drop=drop, **response
    )
    return Features(design, terms.names, terms, y)


def response_of(X: Any, response: Any) -> Any:
    """Read a fit's response, by name or by formula, from these rows."""
    return column(X, response) if isinstance(response, str | None) else response.read(X)


def is_missing(values: Any) -> np.ndarray:
    """Mark the missing values among labels or numbers of any kind."""
    values = np.asarray(unmasked(values))
    if values.dtype != object:
        return values != values
    return np.reshape([not is_present(value) for value in values.flat], values.shape).astype(bool)


def is_present(label: Any) -> bool:
    # NaN is unequal to itself, and pandas' NA gives NA.
    return label is not None and isinstance(same := label == label, bool | np.bool_) and bool(same)


def counted_rows(X: Any, n: int, arguments: Mapping[str, Any], *, drop: bool) -> np.ndarray:
    """Return the rows that count for some member, which a formula reads. A wrong shape is left for later to refuse."""
    counted = np.ones(n, bool)
    for name, given in arguments.items():
        if given is None or is_traced(given) or not (drop or name == "weights"):
            continue
        values = column(X, given)
        if name == "weights":
            weights = np.asarray(to_array(name, values))
            counts = (weights != 0) & ~(drop & (weights != weights))
        else:
            counts = ~is_missing(values)
        counts = counts.T if is_frame(values) or counts.shape == (n, 1) else counts
        if counts.ndim in (1, 2) and counts.shape[-1] == n:
            by_member = counts.reshape(-1, n)
            labels = name in ("groups", "clusters")  # of which a row needs all
            counted &= by_member.all(0) if labels else by_member.any(0)
    return counted
