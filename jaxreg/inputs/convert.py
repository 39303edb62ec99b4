"""From data as people hold them to numeric arrays."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np

from jaxreg.arrays import Array, is_traced

MAX_DENSIFIED = 2**28

_PLAIN = (type(None), np.ndarray, float, int, str, list, tuple, jax.Array)


def is_frame(value: object) -> bool:
    if isinstance(value, _PLAIN) or nw.dependencies.is_pandas_series(value):
        return False  # which narwhals takes far longer to tell
    return nw.dependencies.is_pandas_dataframe(value) or nw.dependencies.is_into_dataframe(value)


def is_series(value: object) -> bool:
    return not isinstance(value, _PLAIN) and nw.dependencies.is_into_series(value)


def column_names(value: Any) -> tuple[str, ...] | None:
    """Return a dataframe's names as text. Two that are the same are refused, since one would be read for both."""
    if not is_frame(value):
        return None
    given = value.columns.tolist() if nw.dependencies.is_pandas_dataframe(value) else nw.from_native(value).columns
    names = tuple(map(str, given))
    if len(set(names)) < len(names):
        repeated = next(name for name, count in collections.Counter(names).items() if count > 1)
        raise ValueError(f"a dataframe has several columns called {repeated!r}; give each a name of its own")
    return names


def select_columns(X: Any, names: Sequence[str]) -> Any:
    """Select these columns of a dataframe, in order. Anything else has no names, and is returned as it is."""
    if not is_frame(X):
        return X
    places = _places(X, names)
    if nw.dependencies.is_pandas_dataframe(X):  # narwhals would first import its whole pandas backend.
        return X.iloc[:, places]
    return nw.from_native(X, eager_only=True)[:, places].to_native()


def select_series(X: Any, name: str) -> Any:
    """Return one column of a dataframe, as a series of its own library."""
    (place,) = _places(X, [name])
    if nw.dependencies.is_pandas_dataframe(X):
        return X.iloc[:, place]
    return nw.from_native(X, eager_only=True)[:, place].to_native()


def _places(X: Any, names: Sequence[str]) -> list[int]:
    places = {name: place for place, name in enumerate(column_names(X) or ())}
    if missing := [name for name in names if name not in places]:
        raise ValueError(f"X lacks the columns {missing}")
    return [places[name] for name in names]


def in_order(value: Any, labels: Iterable[Any] | None) -> Any:
    """Put a dataframe's columns in the order of these labels. Anything else is left to be matched by position."""
    if labels is None or not is_frame(value):
        return value
    given, names = [str(name) for name in nw.from_native(value).columns], [str(label) for label in labels]
    return select_columns(value, names) if given != names and sorted(given) == sorted(names) else value


@overload
def to_array(name: str, value: None) -> None: ...
@overload
def to_array(name: str, value: Any) -> Array: ...
def to_array(name: str, value: Any) -> Array | None:
    """Convert to a NumPy array of numbers, with NaN where a value is missing. A JAX array is left as it is."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        raise ValueError(f"{name} is a dict; make it a pandas or polars dataframe first")
    if isinstance(value, list | tuple) and is_traced(value):
        value = jnp.asarray(value)
    elif not isinstance(value := unmasked(value), np.ndarray | jax.Array):
        value = _to_numpy(name, value)
    if value.dtype == object and not any(isinstance(item, str | bytes) for item in value.flat):
        try:
            value = _objects_as_floats(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold numbers, so convert it first: {error}") from None
    if not (value.dtype.kind in "fiub" or jnp.issubdtype(value.dtype, jnp.floating)):
        raise ValueError(f"{name} must hold real numbers, but has dtype {value.dtype}")
    return np.asarray(value) if isinstance(value, np.matrix) else value


def unmasked(value: Any) -> Any:
    """Put NaN or None for the hidden values of a masked array, or of a list of them. Leave anything else as it is."""
    rows = isinstance(value, list | tuple) and value and isinstance(value[0], np.ndarray) and value[0].ndim
    if rows and any(isinstance(row, np.ma.MaskedArray) for row in value):
        value = np.ma.stack(value)
    if not isinstance(value, np.ma.MaskedArray):
        return value
    hidden, shown = np.ma.getmaskarray(value), np.asarray(value.data)
    if shown.dtype.kind in "fiub":
        return np.where(hidden, np.nan, shown.astype(float))
    return np.where(hidden, np.array(None), shown.astype(object))


def check_same_index(arguments: Mapping[str, Any]) -> None:
    """Rows are matched by position, so pandas objects that would match differently by label are refused."""
    pandas = nw.dependencies.is_pandas_like_dataframe, nw.dependencies.is_pandas_like_series
    others = {name: value for name, value in arguments.items() if not isinstance(value, np.ndarray | None)}
    labelled = [(name, value.index) for name, value in others.items() if any(test(value) for test in pandas)]
    for name, index in labelled[1:]:
        if len(index) == len(labelled[0][1]) and not index.equals(labelled[0][1]):
            raise ValueError(
                f"{labelled[0][0]} and {name} have different pandas indexes; align them, or pass "
                f"{name}.to_numpy() to match rows by position"
            )


def _to_numpy(name: str, value: Any) -> np.ndarray:
    """Plain numbers are far quicker to convert whole than a column at a time."""
    if nw.dependencies.is_pandas_dataframe(value) and all(_is_plain(dtype) for dtype in set(value.dtypes)):
        return np.ascontiguousarray(value.to_numpy(float))
    if nw.dependencies.is_pandas_series(value) and _is_plain(value.dtype):
        return value.to_numpy(float)
    if nw.dependencies.is_polars_dataframe(value) and all(own.is_float() or own.is_integer() for own in value.dtypes):
        return value.cast(nw.dependencies.get_polars().Float64).to_numpy(order="c").reshape(value.shape)
    if is_frame(value):
        frame = nw.from_native(value, eager_only=True)
        columns = [_numbers(f"{name} column {column.name!r}", column) for column in frame.iter_columns()]
        return np.stack(columns, axis=1) if columns else np.empty((len(frame), 0))
    if is_series(value):
        return _numbers(name, nw.from_native(value, series_only=True))
    if nw.dependencies.is_polars_lazyframe(value):
        raise ValueError(f"{name} is a lazy frame; call its collect() first")
    if hasattr(value, "toarray"):
        if math.prod(value.shape) > MAX_DENSIFIED:
            raise ValueError(
                f"{name} is sparse with shape {value.shape}; at most {MAX_DENSIFIED:,} cells are densified"
            )
        return value.toarray()
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular: {error}") from None


def _objects_as_floats(objects: np.ndarray) -> np.ndarray:
    """NumPy takes None for NaN, but not pandas' NA."""
    missing = getattr(nw.dependencies.get_pandas(), "NA", None)
    return np.array([None if item is missing else item for item in objects.flat], float).reshape(objects.shape)


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiub"


def _numbers(name: str, column: Any) -> np.ndarray:
    if (dtype := column.dtype) == nw.Object:
        return np.asarray(to_array(name, column.to_numpy()))
    if not (dtype.is_numeric() or dtype == nw.Boolean):
        remedy = "convert it to a unit such as days" if dtype.is_temporal() else "encode it"
        if name.startswith("X"):
            remedy += ", or use Model(features=Formula(...))"
        elif not dtype.is_temporal():
            remedy = "convert it, and make any code for a gap, such as 'NA', a missing value"
            remedy += "; labels need Binomial() or Multinomial()" * (name == "y")
        raise ValueError(f"{name} must hold numbers, but has type {dtype}; {remedy}")
    return (column if dtype == nw.Float64 and not column.null_count() else column.cast(nw.Float64)).to_numpy()
