"""A factor's columns: its numbers as they are, or its levels under their contrasts."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from formulaic.parser.types import Factor as FormulaicFactor
from formulaic.transforms import encode_contrasts
from formulaic.transforms.contrasts import TreatmentContrasts

from jaxreg.inputs.formulas.expressions import Expression, describe
from jaxreg.inputs.formulas.learning import times_refusal
from jaxreg.inputs.formulas.transforms import Categories
from jaxreg.inputs.formulas.values import LABELS, NUMBERS, TIMES, Values, categorical
from jaxreg.inputs.levels import find_levels

N_LISTED = 5


@dataclasses.dataclass(frozen=True)
class Coding:
    """A factor's columns, at full or at reduced rank."""

    pattern: str  # Makes a column's name from the factor's `name` and its `field`.
    fields: tuple[Any, ...]
    matrix: np.ndarray | None  # A row for each level; or for numbers, the places of the columns that are kept.

    def names(self, label: str) -> list[str]:
        alike = len(set(map(str, self.fields))) < len(self.fields)  # The levels 1 and "1" would share a name.
        return [self.pattern.format(name=label, field=repr(field) if alike else field) for field in self.fields]


@dataclasses.dataclass(frozen=True)
class Factor:
    label: str
    expression: Expression
    levels: tuple[Any, ...] | None  # Of a category.
    fields: tuple[Any, ...] | None  # Of several columns of numbers, such as a spline's.
    spans_intercept: bool

    @classmethod
    def of(cls, label: str, expression: Expression, values: Values) -> "Factor":
        """Make a factor from its values in the rows that count."""
        metadata = values.metadata
        if metadata.encoder is not None:
            raise ValueError(f"the term {label} has an encoder of its own; return plain values, and put C() round it")
        marked = isinstance(metadata, Categories) or metadata.kind is FormulaicFactor.Kind.CATEGORICAL
        if values.kind in TIMES and not marked:
            raise ValueError(times_refusal(expression, values))
        if values.kind not in LABELS and not marked:
            return cls(label, expression, None, metadata.column_names, metadata.spans_intercept)
        if values.data.ndim > 1:
            raise ValueError(f"the term {label} must make its category from one column")
        levels = getattr(metadata, "levels", None) or tuple(values.distinct()[1])
        return cls(label, expression, levels, None, metadata.spans_intercept or not marked)

    def width(self, *, reduced: bool) -> int:
        return len(self.levels or self.fields or [None]) - reduced

    def coding(self, values: Values, *, reduced: bool) -> Coding:
        metadata = values.metadata
        if self.levels is None:
            if self.fields is None:
                return Coding("{name}", (None,), None)
            kept = [place for place, field in enumerate(self.fields) if not (reduced and field == metadata.drop_field)]
            return Coding(metadata.format, tuple(self.fields[place] for place in kept), np.array(kept, int))
        if (contrasts := getattr(metadata, "contrasts", None)) is None:  # Plain dummies need no trip through pandas.
            pattern = TreatmentContrasts().get_factor_format(self.levels, reduced_rank=reduced)
            return Coding(
                pattern, self.levels[reduced:], np.eye(len(self.levels), self.width(reduced=reduced), -reduced)
            )
        each_level = pd.Series(categorical(np.arange(len(self.levels)), self.levels))
        try:
            coded = encode_contrasts(each_level, contrasts, reduced_rank=reduced, output="numpy")
        except (TypeError, ValueError) as error:
            raise ValueError(f"the contrasts of {self.label} do not suit its levels: {error}") from error
        own = coded.__formulaic_metadata__
        return Coding(own.format, tuple(own.column_names), np.ascontiguousarray(coded.__wrapped__, float))

    def read(self, values: Values, rows: np.ndarray) -> np.ndarray:
        """Return the places among the levels, or the numbers (rows, fields), of rows that have no gaps."""
        if self.levels is not None:
            return level_codes(self.expression, values, self.levels, rows)
        if values.kind not in (*NUMBERS, "matrix", "dict") or values.metadata.column_names != self.fields:
            raise ValueError(f"the term {self.label} does not give the columns of numbers that it gave in the fit")
        return np.asarray(values.data, float).reshape(len(rows), -1)

    def columns(self, data: np.ndarray, coding: Coding) -> np.ndarray:
        """Make the factor's columns from what `read` gave."""
        if coding.matrix is None:
            return data
        return data[:, coding.matrix] if self.levels is None else coding.matrix.take(data, axis=0)


def level_codes(expression: Expression, values: Values, levels: tuple[Any, ...], rows: np.ndarray) -> np.ndarray:
    """Return each row's place among the levels, or -1 at a gap. Any other value is an error."""
    codes, distinct = values.distinct()
    try:
        places = find_levels(distinct, levels)
    except ValueError as error:
        raise ValueError(f"{describe(expression)} cannot be read: {error}") from None
    if len(unseen := np.flatnonzero(places < 0)):
        row = rows[np.isin(codes, unseen).argmax()]
        declared = getattr(values.metadata, "levels", None) is not None
        raise ValueError(
            f"X has categories that {'levels= does not list' if declared else 'the fit did not see'}: "
            f"{_listed([distinct[place] for place in unseen])}, in {list(expression.variables)}, first in row {row}. "
            f"The levels are {_listed(levels)}; recode such rows, or make their values missing"
        )
    return np.append(places, -1)[codes]


def _listed(labels: Any) -> str:
    return ", ".join(map(repr, labels[:N_LISTED])) + ", ..." * (len(labels) > N_LISTED)
