"""From a `Formula` and a dataframe to numeric columns, by formulaic; and from new rows to the same columns."""

import dataclasses
import pickle
import re
import warnings
from collections.abc import Collection
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from formulaic import Formula, errors
from formulaic.transforms import stateful_transform

from jaxreg.inputs.convert import column_names, is_frame, select_columns, to_array


@stateful_transform
def cut(values: Any, bins: Any, _state: Any = None) -> pd.Series:
    """Bins at these edges, or this many of equal counts. The outer ones are open, so that every value has one."""
    if "edges" not in _state:
        inner = np.quantile(values, np.arange(1, bins) / bins) if np.ndim(bins) == 0 else bins
        _state["edges"] = np.unique([-np.inf, *inner, np.inf]).tolist()
    return pd.Series(pd.cut(values, _state["edges"])).cat.rename_categories(str)


@dataclasses.dataclass(frozen=True)
class Terms:
    """One side of a formula, with the categories, knots and means that it learned."""

    spec: Any = dataclasses.field(compare=False)
    text: str
    variables: tuple[str, ...]
    names: tuple[str, ...]  # of its columns, the intercept apart
    intercept: bool
    state: bytes  # by which two are compared

    @classmethod
    def learn(cls, text: str, X: Any, counted: np.ndarray, *, drop: bool) -> "Terms":
        """From the rows that count, and that have every variable if the others are to be dropped."""
        given = column_names(X) or ()
        frame = _to_pandas(X, [name for name in given if _mentions(text, name)], text, len(X))
        absent = frame.isna().to_numpy(bool) & counted[:, None]
        if absent.any() and not drop:
            row, column = np.argwhere(absent)[0]
            raise ValueError(f"X column {frame.columns[column]!r} has no value in row {row}; pass missing='drop'")
        if (frame := frame[counted & ~absent.any(1)]).index.empty:
            raise ValueError("no row has a positive weight and a value for every variable of the formula")
        spec = _evaluate(text, frame).model_spec
        intercept = any(str(term) == "1" for term in spec.terms)
        learned = (spec.transform_state, [state.get("categories") for _, state in spec.encoder_state.values()])
        return cls(spec, text, tuple(frame.columns), spec.column_names[intercept:], intercept, pickle.dumps(learned))

    def expand(self, X: Any, counted: np.ndarray | bool = True) -> np.ndarray:
        """NaN on a row that lacks a value, or does not count."""
        frame = _to_pandas(select_columns(as_frame(X), self.variables), self.variables, self.text, len(X))
        kept = frame.notna().to_numpy(bool).all(1) & counted
        columns = np.full((len(frame), len(self.names)), np.nan)
        if kept.any():
            columns[kept] = np.asarray(_evaluate(self.spec, frame[kept]), float)[:, self.intercept :]
        return columns


def sides(text: str, columns: Collection[str]) -> tuple[str | None, str]:
    """The response, if it has one, and the terms, in which a dot stands for the other `columns`."""
    response, _, terms = (side.strip() for side in text.rpartition("~"))
    others = " + ".join(f"`{name}`" for name in columns if not _mentions(response, name))
    return response or None, re.sub(r"(?<![\w.`)])\.(?![\w.`])", lambda _: f"({others})", terms)


def as_frame(X: Any) -> Any:
    """An array's columns are called x0, x1 and so on."""
    if is_frame(X):
        return X
    values = np.asarray(to_array("X", X))
    return pd.DataFrame(values.reshape(len(values), -1)).add_prefix("x")


def _mentions(text: str, name: str) -> bool:
    quoted = re.findall(r"`([^`]*)`|Q\(['\"](.*?)['\"]\)", text)
    bare = re.findall(r"(?<![\w.])[^\W\d][\w.]*(?![\w.]|\s*\(|\s*=[^=])", re.sub(r"`.*?`|'.*?'|\".*?\"", "", text))
    return name in bare or any(name in pair for pair in quoted)


def _to_pandas(X: Any, names: Collection[str], text: str, n_rows: int) -> pd.DataFrame:
    """Integers become floats, whose powers do not wrap round, unless the formula takes them as codes."""
    frame, columns = nw.from_native(X, eager_only=True), {}
    codes = " ".join(re.findall(r"\bC\((.*?)[,)]", text))
    for name, column in zip(column_names(X) or (), frame.iter_columns(), strict=True):
        if name not in names:
            continue
        if column.dtype.is_integer() and not column.null_count() and _mentions(codes, name):
            columns[name] = column.to_numpy()
        elif column.dtype.is_numeric() or column.dtype == nw.Boolean:
            columns[name] = column.cast(nw.Float64).to_numpy()
        elif isinstance(own := getattr(column.to_native(), "array", None), pd.Categorical):
            columns[name] = own
        elif column.dtype == nw.Enum:
            columns[name] = pd.Categorical(column.to_list(), column.dtype.categories)
        else:
            columns[name] = column.to_numpy()
    return pd.DataFrame(columns, index=range(n_rows))


def _evaluate(formula: Any, frame: pd.DataFrame) -> Any:
    frame = frame.assign(
        **{name: frame[name].cat.remove_unused_categories() for name in frame.select_dtypes("category")}
    )
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("error", errors.DataMismatchWarning)
        try:
            formula = Formula(formula) if isinstance(formula, str) else formula
            return formula.get_model_matrix(frame, context={"cut": cut}, output="numpy", na_action="ignore")
        except errors.DataMismatchWarning as warning:
            unseen = str(warning).partition(": ")[2].partition(". They")[0]
            holders = [name for name in frame if any(repr(level) in unseen for level in set(frame[name].tolist()))]
            raise ValueError(f"X has categories that the fit did not see: {unseen}, in {holders}") from None
        except (errors.FormulaicError, SyntaxError) as error:
            cause = re.sub(r"\x1b\[[\d;]*m|[⧛⧚]", "", str(error))  # formulaic's marks for a terminal
            hint = "; pass it as offset= or exposure=" * ("offset(" in cause)
            raise ValueError(f"the formula cannot be evaluated: {cause}{hint}") from error
