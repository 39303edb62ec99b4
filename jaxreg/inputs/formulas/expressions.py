"""A factor's Python code, as a tree of columns, lags and functions of one row that can be evaluated on any rows.

Only a `Lag` looks at another row. `Code` sees just the rows that were asked for and that have all its inputs, so a
transform learns from the rows that count, and `x > 0` is missing where x is.
"""

import copy
import dataclasses
import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxreg.inputs.formulas.integers import OPERATORS, exactly, method
from jaxreg.inputs.formulas.transforms import FUNCTIONS, Categories, slack
from jaxreg.inputs.formulas.values import NUMBERS, Values, read_result
from jaxreg.inputs.formulas.variables import Table

N_PROBED = 16
SUMMARY = "__summary"
REMEDY = (
    "compute it as a column of X first, or use a transform that remembers what it learned, such as center, scale or cut"
)
_GLOBALS = {**FUNCTIONS, "__exactly": exactly, "__method": method, "__operators": OPERATORS}


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    has_learned = False

    @property
    def variables(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def required(self) -> tuple[str, ...]:
        """Return the variables whose gap in a row is the expression's gap in that row."""
        return self.variables

    def evaluate(self, table: Table, rows: np.ndarray) -> Values:
        """Return the values at these ascending rows of the table."""
        return table[self.name] if len(rows) == table.n_rows else table[self.name].take(rows)


@dataclasses.dataclass(frozen=True)
class Lag:
    source: "Expression"
    periods: int
    required = ()

    @property
    def variables(self) -> tuple[str, ...]:
        return self.source.variables

    @property
    def has_learned(self) -> bool:
        return self.source.has_learned

    def evaluate(self, table: Table, rows: np.ndarray) -> Values:
        earlier, inside = lagged_rows(table, rows, self.periods)
        return self.source.evaluate(table, earlier).spread(inside)


@dataclasses.dataclass(frozen=True)
class Category:
    """This is `C(source, ...)` with constant options. As `Code`, it would find each row's label a second time."""

    source: "Expression"
    metadata: Categories

    @property
    def variables(self) -> tuple[str, ...]:
        return self.source.variables

    @property
    def required(self) -> tuple[str, ...]:
        return self.source.required

    @property
    def has_learned(self) -> bool:
        return self.source.has_learned

    def evaluate(self, table: Table, rows: np.ndarray) -> Values:
        return dataclasses.replace(self.source.evaluate(table, rows), metadata=self.metadata)


@dataclasses.dataclass(frozen=True)
class Code:
    """Python code that gives a value for each row from that row's inputs."""

    label: str
    source: str
    inputs: Mapping[str, "Expression"]
    gappy: frozenset[str]  # The inputs whose gaps the code deals with itself, as in `x.fillna(0)`.
    constants: Mapping[str, Any]  # From the formula's context, and summaries of the fit's rows such as `x.mean()`.
    state: dict[str, Any] | None  # If the code is a call of a stateful transform, what that has learned.
    probed: bool  # Whether it must be elementwise, and is not known to be.

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for source in self.inputs.values() for name in source.variables))

    @property
    def required(self) -> tuple[str, ...]:
        return tuple(name for key, source in self.inputs.items() if key not in self.gappy for name in source.required)

    @property
    def has_learned(self) -> bool:
        """Tell whether other rows in the fit could have made it another function."""
        summarised = any(name.startswith(SUMMARY) for name in self.constants)
        return self.state is not None or summarised or any(source.has_learned for source in self.inputs.values())

    def evaluate(self, table: Table, rows: np.ndarray) -> Values:
        return self.apply({name: source.evaluate(table, rows) for name, source in self.inputs.items()}, rows)

    def apply(self, inputs: Mapping[str, Values], rows: np.ndarray, *, learn: bool = False) -> Values:
        """Run the code on the values that its inputs have in these rows."""
        usable = complete(inputs, self.gappy, len(rows))
        if not usable.any():
            return Values.absent(len(rows))
        if not usable.all():
            inputs, rows = {name: values.take(usable) for name, values in inputs.items()}, rows[usable]
        state = self.state if learn else copy.deepcopy(self.state)  # Threads may share a fit.
        try:
            result = self._run(inputs, len(rows), state)
        except ValueError:
            if (inside := self._within_knots(inputs, rows)) is None:
                raise
            result = self._run(inputs := inside, len(rows), state)
        if self.probed and len(rows) > 1:
            self._check_elementwise(inputs, result)
        return result.spread(usable)

    def _run(self, inputs: Mapping[str, Values], n: int, state: dict[str, Any] | None) -> Values:
        names = {name: values.for_code(gaps=name in self.gappy) for name, values in inputs.items()}
        if state is not None and inputs and (first := next(iter(inputs))) and inputs[first].kind in NUMBERS:
            names[first] = names[first].astype(float)  # A transform's powers of integers would wrap round.
        try:
            result = read_result(run(self.source, {**self.constants, **names, "__state": state}))
        except Exception as error:
            raise ValueError(f"the term {self.label} cannot be evaluated: {error}") from error
        if len(result.present) != n:
            raise ValueError(f"the term {self.label} must give a value for each row, from that row alone; {REMEDY}")
        return result

    def _within_knots(self, inputs: Mapping[str, Values], rows: np.ndarray) -> dict[str, Values] | None:
        """If a spline failed on values beyond its knots, move in those that are out by rounding, and refuse others."""
        if self.state is None or not {"lower_bound", "upper_bound"} <= self.state.keys():
            return None
        low, high = self.state["lower_bound"], self.state["upper_bound"]
        name, values = next(iter(inputs.items()))
        if values.kind not in NUMBERS or ((values.data >= low) & (values.data <= high)).all():
            return None
        beyond = (values.data < low - slack(low, high - low)) | (values.data > high + slack(high, high - low))
        with np.errstate(over="ignore"):
            beyond &= ~np.isin(values.data, np.array([low, high], np.float32))  # New rows may be in single precision.
        if beyond.any():
            raise ValueError(
                f"{describe(self.inputs[name])} is {values.data[beyond.argmax()]:.10g} in row {rows[beyond.argmax()]}, "
                f"beyond the range {low:.10g} to {high:.10g} of {self.label}; give the spline a wider lower_bound= "
                "and upper_bound=, or extrapolation='clip', 'extend' or 'na'"
            )
        return {**inputs, name: Values("real", np.clip(values.data.astype(float), low, high), values.present)}

    def _check_elementwise(self, inputs: Mapping[str, Values], result: Values) -> None:
        """Refuse code that gives a row another value alone, or in other company.

        It tries the extreme rows, which a cap or a threshold from the others would move, and the first gap.
        """
        n = len(result.present)
        extremes = {n - 1}
        for values in (*inputs.values(), result):
            extremes.add(int(values.present.argmin()))
            if values.kind in NUMBERS and values.present.any():
                places, data = np.flatnonzero(values.present), values.take(values.present).data
                extremes |= {int(places[data.argmin()]), int(places[data.argmax()])}
        mixed = np.linspace(n - 1, 0, N_PROBED).astype(int).repeat(2)
        for rows in (mixed, *np.array(sorted(extremes))[:, None]):
            try:
                part = self._run(
                    {name: own.take(rows) for name, own in inputs.items()}, len(rows), copy.deepcopy(self.state)
                )
            except ValueError:
                part = None
            if part is None or not _agree(part, result.take(rows)):
                raise ValueError(
                    f"the term {self.label} gives a row a value that depends on the other rows, so it could not "
                    f"predict a new one; {REMEDY}"
                )


Expression = Column | Lag | Category | Code


def describe(expression: Expression) -> str:
    """Name an expression for an error message, as in `X column 'age'`."""
    if isinstance(expression, Column):
        return f"X column {expression.name!r}"
    if isinstance(expression, Category):
        return describe(expression.source)
    if isinstance(expression, Lag):
        return f"the lag of {describe(expression.source)}"
    return f"{expression.label}, from the columns {list(expression.variables)},"


def run(source: str, names: Mapping[str, Any]) -> Any:
    """Evaluate code from the formula's own text. No part of it comes from the data."""
    with np.errstate(all="ignore"):
        return eval(_compiled(source), {**_GLOBALS, **names})


def lagged_rows(table: Table, rows: np.ndarray, periods: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows this many periods before these, and which of these have one."""
    inside = (rows >= periods) & (rows < table.n_rows + periods)
    return rows[inside] - periods, inside


def complete(inputs: Mapping[str, Values], gappy: frozenset[str], n: int) -> np.ndarray:
    """Tell which rows have every input that the code cannot do without."""
    return all_present([values for name, values in inputs.items() if name not in gappy], n)


def all_present(parts: Sequence[Values], n: int) -> np.ndarray:
    return functools.reduce(np.logical_and, (values.present for values in parts), np.ones(n, bool))


@functools.lru_cache(1024)
def _compiled(source: str) -> types.CodeType:
    return compile(source, "<formula>", "eval")


def _agree(first: Values, second: Values) -> bool:
    if (first.present != second.present).any():
        return False
    one, other = (np.asarray(values.take(first.present).data) for values in (first, second))
    if one.size and one.shape == other.shape and {one.dtype.kind, other.dtype.kind} <= set("fiub"):
        return np.allclose(one, other, rtol=1e-6, atol=1e-9 * abs(np.nan_to_num(other.astype(float), posinf=0)).max())
    return one.tolist() == other.tolist()
