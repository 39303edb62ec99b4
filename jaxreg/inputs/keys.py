"""Labels of any type, such as those of groups and clusters, and the numbers that stand for them."""

import dataclasses
import datetime
from typing import Any

import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np

from jaxreg.arrays import Array, is_traced
from jaxreg.inputs.convert import is_frame, is_series
from jaxreg.inputs.frames import is_missing, is_present
from jaxreg.inputs.levels import find_levels


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """What some members or rows are called: one column of labels or several, each with a title."""

    titles: tuple[Any, ...]
    columns: tuple[np.ndarray, ...]

    @classmethod
    def of_columns(cls, title: str, frame: Any) -> "Labels | None":
        """Return a dataframe's column names, and None for anything else."""
        return cls((title,), (np.fromiter(nw.from_native(frame).columns, object),)) if is_frame(frame) else None

    @classmethod
    def of_rows(cls, given: Any) -> "Labels | None":
        """Return the index of a pandas object; None for anything else."""
        if not (nw.dependencies.is_pandas_dataframe(given) or nw.dependencies.is_pandas_series(given)):
            return None
        levels = (given.index.get_level_values(level).to_numpy() for level in range(given.index.nlevels))
        return cls(tuple(given.index.names), tuple(levels))

    @property
    def values(self) -> np.ndarray:
        """Return the labels, which are tuples if there are several columns."""
        return self.columns[0] if len(self.columns) == 1 else np.fromiter(self._keys(), object)

    def places(self, others: "Labels") -> np.ndarray:
        """Find the `others` among these labels, even if a file has changed their type."""
        places, keys = {key: place for place, key in enumerate(self._keys())}, others._keys()
        if len(others.columns) == len(self.columns) and not all(map(places.__contains__, keys)):
            keys = Labels(self.titles, tuple(map(_retyped, others.columns, self.columns)))._keys()
        try:
            return np.array([places[key] for key in keys], np.int32)
        except KeyError as error:
            raise ValueError(f"the fit has no {' and '.join(self.titles)} {error.args[0]!r}") from None

    def place(self, label: Any) -> int:
        parts = label if len(self.columns) > 1 and isinstance(label, tuple) else (label,)
        return int(self.places(Labels(self.titles, tuple(np.fromiter([part], object) for part in parts)))[0])

    def __getitem__(self, members: Any) -> "Labels":
        return Labels(self.titles, tuple(column[members] for column in self.columns))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and self.titles == other.titles and self._keys() == other._keys()

    def __hash__(self) -> int:
        return hash((self.titles, self.columns[0].shape))

    def _keys(self) -> list[Any]:
        keys = [_comparable(column.ravel()) for column in self.columns]
        return keys[0] if len(keys) == 1 else list(zip(*keys, strict=True))


def read_groups(groups: Any, n: int) -> tuple[np.ndarray, Labels]:
    """Return each row's place among the sorted labels, or -1; and those labels. A dataframe's columns combine."""
    if is_traced(groups):
        raise ValueError("the groups' sizes decide the shapes of the fits, so groups cannot be traced")
    given = {"group" if not isinstance(name := getattr(groups, "name", None), str) or not name else name: groups}
    if is_frame(groups):
        given = {str(column.name): column.to_native() for column in nw.from_native(groups).iter_columns()}
    (codes, first), *others = (_factorise("groups", column, n) for column in given.values())
    columns = [first]
    for own, distinct in others:
        pairs = np.where((codes < 0) | (own < 0), -1, codes.astype(np.int64) * len(distinct) + own)
        found, codes = np.unique(np.pad(pairs, (0, 1), constant_values=-1), return_inverse=True)
        codes = codes[:-1] - 1
        before, after = np.divmod(found[1:], max(len(distinct), 1))
        columns = [*(column[before] for column in columns), distinct[after]]
    return codes.astype(np.int32), Labels(tuple(given), tuple(columns))


def read_codes(name: str, labels: Any, counted: Array) -> tuple[Array, int]:
    """Number the labels in sorted order, and give a bound on the numbers. Only an uncounted row may lack one."""
    n = len(counted)
    if is_traced(labels):
        return jnp.unique(_one_each(name, labels, n), size=n, return_inverse=True)[1].astype(np.int32), n
    codes, distinct = _factorise(name, labels, n)
    check_labelled(name, codes, counted)
    return np.maximum(codes, 0), max(len(distinct), 1)


def check_labelled(name: str, codes: np.ndarray, counted: Array) -> None:
    if not is_traced(counted) and (missing := (codes < 0) & np.asarray(counted)).any():
        raise ValueError(f"{name} must have a label for each row, but row {missing.argmax()} has none")


def declared_levels(dtype: Any) -> tuple[Any, ...]:
    """Return the levels of a pandas categorical or a polars enum, in their order. Any other dtype declares none."""
    pandas, polars = nw.dependencies.get_pandas(), nw.dependencies.get_polars()
    declares = (pandas and isinstance(dtype, pandas.CategoricalDtype)) or (polars and isinstance(dtype, polars.Enum))
    return tuple(dtype.categories.to_list()) if declares else ()


def _factorise(name: str, labels: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's place among the distinct labels, or -1 if it has none; and those, in order."""
    if isinstance(labels, np.ma.MaskedArray):
        present, codes = ~_one_each(name, np.ma.getmaskarray(labels), n), np.full(n, -1, np.int32)
        codes[present], distinct = _factorise(name, labels.compressed(), int(present.sum()))
        return codes, distinct
    held = getattr(labels, "array", labels)
    if getattr(held, "ordered", False):  # pandas' categories have an order of their own, and so do polars' enums
        codes, used = _factorise(name, np.where(held.codes < 0, np.nan, held.codes), n)
        return codes, np.asarray(held.categories)[used.astype(int)]
    if is_series(labels):
        series = nw.from_native(labels, series_only=True)
        if series.dtype == nw.Enum and held is labels:
            codes, used = _factorise(name, labels.to_physical(), n)
            return codes, np.array(declared_levels(labels.dtype), object)[used.astype(int)]
        if series.dtype.is_integer() and series.null_count():  # as floats, long ids would merge
            labels = series.to_list()
    listed = isinstance(labels, list | tuple) and not any(isinstance(label, list) for label in labels[:1])
    labels = _one_each(name, np.fromiter(labels, object) if listed else np.asarray(labels), n)
    if labels.dtype.kind in "OUST":
        return _by_hashing(name, labels.tolist())
    if labels.dtype.kind in "iu" and n and int(labels.max()) - int(low := labels.min()) < 2 * n:  # no need to sort
        steps = np.subtract(labels, low, dtype=np.intp, casting="unsafe")
        used = np.bincount(steps) > 0
        return (np.cumsum(used, dtype=np.int32) - 1)[steps], np.flatnonzero(used).astype(labels.dtype) + low
    codes, present = np.full(n, -1, np.int32), ~is_missing(labels)
    distinct, codes[present] = np.unique(labels[present], return_inverse=True)
    return codes, distinct


def _by_hashing(name: str, labels: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Sorting every row's object would take ten times as long."""
    try:
        places = dict.fromkeys(labels, -1)
        distinct = sorted(filter(is_present, places))
    except TypeError as error:
        raise ValueError(f"{name} must hold labels of one kind: {error}") from None
    places.update(zip(distinct, range(len(distinct)), strict=True))
    numeric = all(isinstance(label, int | float | np.number) for label in distinct)
    exact = numeric and np.array(distinct).tolist() == distinct
    values = np.array(distinct) if exact else np.fromiter(distinct, object)
    return np.fromiter(map(places.__getitem__, labels), np.int32, len(labels)), values


def _retyped(column: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Replace each label by the known one that it stands for, if there is one."""
    labels, levels = _comparable(column), list(dict.fromkeys(_comparable(known)))
    places = find_levels(labels, levels)
    return np.fromiter((own if at < 0 else levels[at] for own, at in zip(labels, places, strict=True)), object)


def _comparable(column: np.ndarray) -> list[Any]:
    """Convert labels to Python's objects, so that each is found whatever array it comes in."""
    first = column[0] if len(column) else None
    if isinstance(first, np.datetime64 | datetime.date) and not getattr(first, "tzinfo", None):
        return column.astype("datetime64[us]").tolist()
    return column.tolist()


def _one_each(name: str, labels: Array, n: int) -> Array:
    if labels.shape not in ((n,), (n, 1)):
        raise ValueError(f"X has {n} rows, so {name} must have shape ({n},), but it has shape {labels.shape}")
    return labels.reshape(n)
