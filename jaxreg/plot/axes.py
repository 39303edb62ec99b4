"""What the pictures share."""

from collections.abc import Sequence
from typing import Any, TypedDict

import narwhals.stable.v2 as nw
import numpy as np
from matplotlib.axes import Axes

from jaxreg.inputs.convert import is_frame, select_columns
from jaxreg.inputs.schema import Schema


class Plain(TypedDict):
    parse_math: bool
    usetex: bool


PLAIN = Plain(parse_math=False, usetex=False)  # for the user's own text, in which a dollar is a dollar


def prepared(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # which chooses a backend

        ax = pyplot.subplots(layout="constrained")[1]
    ax.set_xlabel(xlabel, **PLAIN)
    ax.set_ylabel(ylabel, **PLAIN)
    return ax


def place_of(wanted: int | str, names: Sequence[str]) -> int:
    if wanted in names:
        return names.index(wanted)
    if isinstance(wanted, str) or not -len(names) <= wanted < len(names):
        raise ValueError(f"{wanted!r} is neither one of {list(names)} nor a place among them")
    return wanted


def along(X: Any, schema: Schema | None, column: int | str | None) -> tuple[np.ndarray, np.ndarray, str]:
    """Return one column's sorted values, their order and its name. None chooses the first column that varies."""
    columns = schema and schema.columns
    if schema is not None and schema.terms is not None and is_frame(X):  # the data's own, not the formula's
        numeric = nw.from_native(select_columns(X, schema.terms.variables)).select(nw.selectors.numeric())
        X, columns, schema = numeric.to_numpy(), tuple(numeric.columns), None
    rows = np.asarray(X if schema is None or schema.terms is not None else schema.read(X)).reshape(len(X), -1)
    names = columns or (["x"] if rows.shape[1] == 1 else [f"x{j}" for j in range(rows.shape[1])])
    place = int((rows != rows[:1]).any(0).argmax()) if column is None else place_of(column, names)
    if len(rows) > 1 and (rows[:, place] == rows[0, place]).all():
        raise ValueError(f"a curve needs a numeric column that varies, and {names[place]!r} does not")
    order = np.argsort(rows[:, place], kind="stable")
    return rows[order, place], order, names[place]


def in_view(ax: Axes, values: Any) -> np.ndarray:
    """Move infinite values to the edge of the vertical axis, which is first set to hold the others."""
    values = np.asarray(values, float)
    if np.isinf(values).any():
        ax.update_datalim([(np.mean(ax.get_xlim()), value) for value in values[np.isfinite(values)]])
        ax.autoscale_view()
        ax.set_ylim(ax.get_ylim())
        return values.clip(*ax.get_ylim())
    return values
