"""Values of any dtype, from any dataframe library, reduced to the few kinds that a formula tells apart."""

import dataclasses
import datetime
import decimal
import numbers
from typing import Any, Literal, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.materializers.types.factor_values import FactorValuesMetadata

Kind = Literal["real", "integer", "boolean", "text", "category", "date", "duration", "matrix", "dict"]
NUMBERS, LABELS, TIMES = ("real", "integer", "boolean"), ("text", "category"), ("date", "duration")
_PLAIN = FactorValuesMetadata()


@dataclasses.dataclass(frozen=True)
class Values:
    """A column, or the result of an expression, on some rows.

    Gaps are kept beside the data and not in them, so that integers and booleans have the same dtype with gaps as
    without. Text and categories are a `pd.Categorical`. A "matrix" or a "dict" of columns is a 2-D array.
    """

    kind: Kind
    data: Any
    present: np.ndarray
    metadata: FactorValuesMetadata = dataclasses.field(default_factory=lambda: _PLAIN)

    @classmethod
    def absent(cls, n: int) -> Self:
        return cls("real", np.zeros(n), np.zeros(n, bool))

    def take(self, rows: np.ndarray) -> "Values":
        """Return the rows at these places, or under this mask."""
        if rows.dtype == bool and rows.all():
            return self
        return Values(self.kind, self.data[rows], self.present[rows], self.metadata)

    def spread(self, mask: np.ndarray) -> "Values":
        """Put these rows where the mask is true, and gaps elsewhere."""
        if mask.all():
            return self
        if not mask.any():
            return Values.absent(len(mask))
        spread = self.take(np.maximum(mask.cumsum() - 1, 0))
        return dataclasses.replace(spread, present=spread.present & mask)

    def distinct(self) -> tuple[np.ndarray, list[Any]]:
        """Return each row's place among the distinct values, or -1 at a gap; and those values, in their order."""
        codes = np.full(len(self.present), -1)
        data = self.take(self.present).data
        if self.kind not in LABELS:
            codes[self.present], found = pd.factorize(data, sort=True)
            return codes, found.tolist()
        used = np.bincount(data.codes, minlength=len(data.categories)) > 0
        codes[self.present] = (used.cumsum() - 1)[data.codes]
        return codes, data.categories[used].tolist()

    def for_code(self, *, gaps: bool = False) -> Any:
        """Return what a formula's Python code sees, as in formulaic. With `gaps`, its dtype can show them."""
        if self.kind == "dict":
            return dict(zip(self.metadata.column_names, self.data.T.copy(), strict=True))
        if self.kind == "matrix":
            return self.data.copy()
        series = pd.Series(np.asarray(self.data) if self.kind == "text" else self.data, copy=True)
        if gaps and self.kind in NUMBERS:
            series = series.astype("boolean" if self.kind == "boolean" else float)
        return series.where(self.present) if gaps else series


def read_result(result: Any) -> Values:
    """Read what a formula's code returned, which may be several columns."""
    metadata = _PLAIN
    if isinstance(result, FactorValues):
        result, metadata = result.__wrapped__, result.__formulaic_metadata__
    if isinstance(result, dict | pd.DataFrame):
        names, columns = zip(*result.items(), strict=True)
        matrix = np.stack([np.asarray(column, float) for column in columns]).T
        return Values("dict", matrix, ~np.isnan(matrix).any(1), metadata.replace(column_names=names))
    if np.ndim(result) == 2:
        matrix = np.asarray(result, float)
        names = metadata.column_names or tuple(range(matrix.shape[1]))
        return Values("matrix", matrix, ~np.isnan(matrix).any(1), metadata.replace(column_names=names))
    if np.ndim(result) != 1:
        raise ValueError("it must give a value for each row")
    if not isinstance(result, pd.Series | pd.api.extensions.ExtensionArray):
        result = pd.Series(result if isinstance(result, list | np.ndarray) else np.asarray(result))
    return dataclasses.replace(read_array(result), metadata=metadata)


def read_series(column: nw.Series) -> Values:
    """Read a column of polars or Arrow. Their own `to_pandas` would need pyarrow."""
    dtype, present = column.dtype, ~column.is_null().to_numpy()
    if not present.any():
        return Values.absent(len(present))
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        text, ordered = column.drop_nulls().cast(nw.String), isinstance(dtype, nw.Enum)
        levels = dtype.categories if isinstance(dtype, nw.Enum) else sorted(text.unique().to_list())
        codes = np.full(len(present), -1)
        codes[present] = text.replace_strict(levels, range(len(levels)), return_dtype=nw.Int32).to_numpy()
        return Values("category" if ordered else "text", categorical(codes, levels, ordered=ordered), present)
    if dtype in (nw.Decimal, nw.Int128, nw.UInt128) or dtype.is_nested():
        return read_array(np.fromiter(column.to_list(), object))
    if dtype.is_integer() or dtype == nw.Boolean:
        return read_array((column if present.all() else column.drop_nulls()).to_numpy()).spread(present)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        instants = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return read_array(pd.DatetimeIndex(instants, tz="UTC").tz_convert(dtype.time_zone).array)
    return read_array(column.to_numpy())


def read_array(array: Any) -> Values:
    """Read one column, given as a NumPy array, a pandas array or a series."""
    if isinstance(array, pd.Series):
        array = array.to_numpy() if isinstance(array.dtype, np.dtype) else array.array
    if isinstance(array, pd.Categorical):
        return Values("category", array, array.codes >= 0)
    if isinstance(array.dtype, pd.PeriodDtype):
        array = array.to_timestamp()
    kind, plain = array.dtype.kind, isinstance(array, np.ndarray)
    if kind == "c":
        raise ValueError("it holds complex numbers")
    if kind == "f":
        data = np.asarray(array, float) if plain else array.to_numpy(float, na_value=np.nan)
        return Values("real", data, ~np.isnan(data))
    if kind in "iub":
        present = np.ones(len(array), bool) if plain else ~np.asarray(array.isna())
        dtype = bool if kind == "b" else np.uint64 if kind == "u" else np.int64
        data = np.asarray(array, dtype) if plain else array.to_numpy(dtype, na_value=dtype(0))
        data = data.astype(np.int64) if kind == "u" and data.max(initial=0) < 2**63 else data
        return Values("boolean" if kind == "b" else "integer", data, present)
    if kind in "Mm" and not isinstance(array.dtype, pd.ArrowDtype):
        times = (pd.DatetimeIndex if kind == "M" else pd.TimedeltaIndex)(array).array
        return Values("date" if kind == "M" else "duration", times, ~times.isna())
    return _read_objects(array)


def categorical(codes: np.ndarray, levels: Any, *, ordered: bool = False) -> pd.Categorical:
    """Make a categorical from each row's place among the levels, which may be objects of any type."""
    is_text = len(levels) and isinstance(levels[0], str)  # pandas takes far longer over its own dtype for text.
    index = pd.Index(levels, dtype=object if is_text else None, tupleize_cols=False)
    return pd.Categorical.from_codes(codes, index, ordered, validate=False)


def _read_objects(array: Any) -> Values:
    """Objects are told apart by their types: numbers, dates and durations are not labels."""
    try:
        codes, found = pd.factorize(array.to_numpy(object) if isinstance(array.dtype, pd.ArrowDtype) else array)
    except TypeError as error:
        raise ValueError(f"it must hold numbers or labels ({error})") from None
    distinct, present = list(found), codes >= 0
    types = set(map(type, distinct))

    def all_are(kinds: Any) -> bool:
        return all(issubclass(own, kinds) for own in types)

    if not distinct:
        return Values.absent(len(codes))
    if all_are(bool | np.bool_):
        return Values("boolean", np.array(distinct)[codes], present)
    if all_are(numbers.Real | decimal.Decimal):
        if all_are(numbers.Integral | decimal.Decimal) and all(abs(own) < 1e38 and own == int(own) for own in distinct):
            return Values("integer", pd.Index(list(map(int, distinct))).to_numpy()[codes], present)
        return Values("real", np.array(distinct, float)[codes], present)
    if all_are(datetime.date | np.datetime64):
        several_zones = len({getattr(own, "tzinfo", None) for own in distinct}) > 1
        return Values("date", pd.to_datetime(distinct, utc=several_zones).array[codes], present)
    if all_are(datetime.time):
        return Values("duration", pd.to_timedelta(list(map(str, distinct))).array[codes], present)
    if all_are(datetime.timedelta | np.timedelta64):
        return Values("duration", pd.to_timedelta(distinct).array[codes], present)
    try:
        order = pd.factorize(found, sort=True)[0]
    except TypeError:  # Some objects, such as the members of an enum, have no order.
        order = np.argsort(np.argsort(list(map(str, distinct)), kind="stable"))
    levels = [distinct[place] for place in np.argsort(order)]
    return Values("text", categorical(np.where(present, order[codes], -1), levels), present)
