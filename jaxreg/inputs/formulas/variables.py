"""The columns that a formula reads. Each keeps the kind, levels and order that it was fitted with."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from jaxreg.arrays import is_traced
from jaxreg.inputs.convert import column_names, is_frame, to_array
from jaxreg.inputs.formulas.values import LABELS, NUMBERS, TIMES, Kind, Values, categorical, read_array, read_series
from jaxreg.inputs.levels import MAX_EXACT, as_number, find_levels


@dataclasses.dataclass(frozen=True)
class Variable:
    """What a column was in the fit."""

    name: str
    kind: Kind
    levels: tuple[Any, ...] = ()  # Of text or a category.
    ordered: bool = False
    dtype: Any = None  # Of dates and durations, with their unit and zone; and of numbers that were float32.

    @classmethod
    def of(cls, name: str, values: Values, *, single: bool) -> "Variable":
        if values.kind in LABELS:
            return cls(name, values.kind, tuple(values.data.categories.tolist()), bool(values.data.ordered))
        if values.kind in TIMES:
            return cls(name, values.kind, dtype=values.data.dtype)
        return cls(name, values.kind, dtype="float32" if single else None)

    def impose(self, values: Values) -> Values:
        """Convert new values to this kind, whatever a file or another library has made of them."""
        if self.kind in LABELS:
            return self._as_labels(values)
        return self._as_times(values) if self.kind in TIMES else self._as_numbers(values)

    def _as_labels(self, values: Values) -> Values:
        """A new label is kept, since only the term that reads it knows whether it is an error."""
        codes, distinct = values.distinct()
        places = find_levels(distinct, self.levels)
        new = [label for label, place in zip(distinct, places, strict=True) if place < 0]
        if self.kind == "text" and not set(self.levels) & set(map(str, new)):
            new = list(map(str, new))
        places[places < 0] = len(self.levels) + np.arange(len(new))
        data = categorical(np.append(places, -1)[codes], [*self.levels, *new], ordered=self.ordered)
        return Values(self.kind, data, values.present)

    def _as_numbers(self, values: Values) -> Values:
        if values.kind not in NUMBERS:
            codes, distinct = values.distinct()
            numbers = [as_number(label) if isinstance(label, str) else label for label in distinct]
            found = read_array(np.fromiter(numbers, object))
            if distinct and found.kind not in NUMBERS:
                culprit = next((own for own in numbers if isinstance(own, str)), distinct[-1])
                raise ValueError(f"it held numbers in the fit, but now holds {culprit!r}")
            values = found.take(codes[values.present]).spread(values.present)
        if self.kind == "real":
            with np.errstate(over="ignore"):
                return Values("real", np.asarray(values.data, self.dtype).astype(float, copy=False), values.present)
        if values.kind == self.kind:
            return values
        # Other numbers stay as they are, such as an age of 30.5 after a fit to whole years.
        data = np.where(values.present, values.data, 0)
        with np.errstate(invalid="ignore"):
            narrow = data.astype(bool if self.kind == "boolean" else np.int64)
        exact = (narrow == data).all() and (abs(data) <= MAX_EXACT).all()
        return Values(self.kind, narrow, values.present) if exact else values

    def _as_times(self, values: Values) -> Values:
        zone, times = getattr(self.dtype, "tz", None), values.data
        if values.kind != self.kind:
            codes, distinct = values.distinct()
            if values.kind not in LABELS and distinct:
                raise ValueError(f"it held {self.kind}s in the fit, but now holds {distinct[0]!r}")
            parse = pd.to_timedelta if self.kind == "duration" else functools.partial(_parse_dates, zone=zone)
            times = parse([*distinct, None]).array[codes]
        if self.kind == "date" and (zone is None) != (times.tz is None):
            raise ValueError(f"its dates had {'no' if zone is None else 'a'} time zone in the fit, so these must too")
        return Values(self.kind, times.astype(self.dtype), values.present & ~times.isna())


class Table:
    """The columns of a dataframe, each read once. Their kinds are recorded, unless `variables` dictate them."""

    def __init__(self, X: Any, variables: Iterable[Variable] | None = None) -> None:
        self.frame = as_frame(X)
        self.is_named = self.frame is X
        self.n_rows = len(self.frame)
        self.places = {name: place for place, name in enumerate(column_names(self.frame) or ())}
        self.variables = {variable.name: variable for variable in variables or ()}
        self.learning = variables is None
        self._read: dict[str, Values] = {}
        if lacking := [name for name in self.variables if name not in self.places]:
            raise ValueError(f"X lacks the columns {lacking}" + "; pass a dataframe" * (not self.is_named))

    def __getitem__(self, name: str) -> Values:
        if name not in self._read:
            try:
                values, single = self._column(name)
                if self.learning:
                    self.variables[name] = Variable.of(name, values, single=single)
                self._read[name] = values if self.learning else self.variables[name].impose(values)
            except ValueError as error:
                raise ValueError(f"X column {name!r} cannot be read: {error}") from None
        return self._read[name]

    def _column(self, name: str) -> tuple[Values, bool]:
        """Return its values, and whether they were held in single precision."""
        if isinstance(self.frame, pd.DataFrame):
            series = self.frame.iloc[:, self.places[name]]
            return read_array(series), getattr(series.dtype, "numpy_dtype", series.dtype) == np.float32
        column = nw.from_native(self.frame, eager_only=True)[:, self.places[name]]
        return read_series(column), column.dtype == nw.Float32


def as_frame(X: Any) -> Any:
    """Return a dataframe as it is, and call an array's columns x0, x1 and so on."""
    if is_frame(X):
        return X
    if is_traced(X):
        raise ValueError("a Formula is evaluated on the host, so X cannot be traced")
    values = np.asarray(to_array("X", X))
    if values.ndim not in (1, 2):
        raise ValueError(f"a Formula needs X as a dataframe or of shape (rows, columns), not {values.shape}")
    return pd.DataFrame(values).add_prefix("x")


def _parse_dates(texts: list[Any], zone: Any) -> pd.DatetimeIndex:
    """Only ISO 8601 is read, since a guess at another format would depend on the other rows."""
    try:
        dates = [pd.to_datetime(texts[:1], format="ISO8601"), pd.to_datetime(texts, format="ISO8601", utc=True)]
    except ValueError:
        raise ValueError("it held dates in the fit; convert it to dates, or to text such as '2020-12-31'") from None
    has_zone = dates[0].tz is not None if texts[0] is not None else zone is not None
    return dates[1] if has_zone else dates[1].tz_localize(None)
