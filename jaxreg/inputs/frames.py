"""Arguments that name a column of X, and the columns that are left to be features."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxreg.arrays import Array, is_traced
from jaxreg.inputs.convert import column_names, select_columns, to_array
from jaxreg.models.features import Formula


def named(X: Any, value: Any) -> tuple[str, ...]:
    """The columns of X that an argument names: one, or a list of them. Labels in a list are not names."""
    if isinstance(value, str):
        return (value,)
    given = isinstance(value, list) and value and isinstance(value[0], str) and column_names(X)
    if not given or not all(isinstance(name, str) for name in value) or len(set(value)) < len(value):
        return ()
    return tuple(value) if len(value) != len(X) or set(value) <= set(given) else ()


def column(X: Any, value: Any) -> Any:
    """The series, or the dataframe, that `value` names; or else `value` itself."""
    if not (names := named(X, value)):
        return value
    if column_names(X) is None:
        raise ValueError(f"{value!r} names a column, so X must be a dataframe")
    chosen = select_columns(X, names)
    return next(nw.from_native(chosen).iter_columns()).to_native() if isinstance(value, str) else chosen


class Features(NamedTuple):
    X: Array
    columns: tuple[str, ...] | None
    terms: Any = None  # of a formula
    response: Any = None  # the name of a formula's, or the terms that make it


def read_features(X: Any, features: Any, arguments: Mapping[str, Any], *, intercept: bool, drop: bool) -> Features:
    """X without the columns that the other `arguments` name, or a formula's columns."""
    taken = {name for value in arguments.values() for name in named(X, value)}
    columns = column_names(X)
    if not isinstance(features, Formula):
        if taken and columns is not None:
            columns = tuple(name for name in columns if name not in taken)
            X = select_columns(X, columns) if columns else np.empty((len(X), 0))
        return Features(to_array("X", X), columns)

    from jaxreg.inputs.formulas import Terms, as_frame, sides  # which needs the formula extra

    if is_traced(X):
        raise ValueError("a Formula is evaluated on the host, so X cannot be traced")
    X = as_frame(X)
    columns, counted = column_names(X) or (), _counted(X, arguments, drop=drop)
    response: Any
    response, text = sides(features.text, [name for name in columns if name not in taken])
    if response is not None and arguments.get("y") is not None:
        raise ValueError("the formula names the response, so y must not be given too")
    if response is not None and response.strip("`") in columns:
        response = response.strip("`")
        counted &= _counted(X, {"y": response}, drop=drop)
    elif response is not None:
        response = Terms.learn(f"I({response}) - 1", X, counted, drop=drop)
    terms = Terms.learn(text if intercept else f"{text} - 1", X, counted, drop=drop)
    return Features(terms.expand(X, counted), terms.names, terms, response)


def response_of(X: Any, response: Any) -> Any:
    """What a fit's response was, by name or by formula, in these rows."""
    return column(X, response) if isinstance(response, str | None) else response.expand(X)[:, 0]


def is_missing(values: Any) -> np.ndarray:
    """For labels or numbers of any kind."""
    values = np.asarray(values)
    if values.dtype != object:
        return values != values
    return np.reshape([not is_present(value) for value in values.flat], values.shape).astype(bool)


def is_present(label: Any) -> bool:
    # NaN is unequal to itself, and pandas' NA gives NA.
    return label is not None and isinstance(same := label == label, bool | np.bool_) and bool(same)


def _counted(X: Any, arguments: Mapping[str, Any], *, drop: bool) -> np.ndarray:
    """The rows that a formula learns from. An argument of the wrong shape is left for later to refuse."""
    counted = np.ones(len(X), bool)
    for name, given in arguments.items():
        if given is not None and not is_traced(given) and np.shape(values := column(X, given)) == counted.shape:
            counted &= ~is_missing(values) if drop else True
            counted &= np.asarray(to_array(name, values)) != 0 if name == "weights" else True
    return counted
