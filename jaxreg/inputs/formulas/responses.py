"""The left side of a formula: one response, several, or a binomial's successes and failures."""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.inputs.formulas.expressions import Expression, describe
from jaxreg.inputs.formulas.factors import level_codes
from jaxreg.inputs.formulas.learning import Learner, times_refusal
from jaxreg.inputs.formulas.syntax import label_of
from jaxreg.inputs.formulas.values import NUMBERS, TIMES, Values, categorical
from jaxreg.inputs.formulas.variables import Table, Variable
from jaxreg.inputs.levels import find_levels
from jaxreg.inputs.trials import Trials
from jaxreg.models.fingerprints import fingerprint


@dataclasses.dataclass(frozen=True, eq=False)
class Response:
    """The left side of a formula is a static field of a fit, so it is compared by its content."""

    recorded: tuple[Variable, ...]
    names: tuple[str, ...]
    parts: tuple[Expression, ...]
    is_trials: bool  # Whether its two parts are successes and failures.

    @classmethod
    def learn(
        cls, nodes: Sequence[ast.expr], learner: Learner, rows: np.ndarray, *, binomial: bool, batch: bool, drop: bool
    ) -> tuple["Response", np.ndarray]:
        """Learn from these rows, and also give those among them that still count."""
        names = tuple(map(label_of, nodes))
        parts, values = zip(*(learner.learn(node, rows) for node in nodes), strict=True)
        for name, part, own in zip(names, parts, values, strict=True):
            _check_part(name, part, own, rows)
        is_trials = binomial and len(parts) == 2 and not (batch and _are_outcomes(*values))
        if len(parts) > 1 and not (is_trials or batch):
            raise ValueError(
                f"the formula has {len(parts)} responses, {list(names)}, and this takes one; use fit_many for a fit to "
                "each, or I(a + b) for their sum. A Binomial takes two, as successes + failures"
            )
        if len(set(names)) < len(names):
            raise ValueError(f"the formula's responses must differ, but they are {list(names)}")
        if is_trials:
            proportions, trials = _trials(parts, values, rows)
            rows = rows[(trials > 0) & ~(drop & np.isnan(proportions))]
        elif drop:
            rows = rows[np.any([own.present for own in values], axis=0)]
        variables = dict.fromkeys(name for part in parts for name in part.variables)
        return cls(tuple(learner.table.variables[name] for name in variables), names, parts, is_trials), rows

    def read(self, X: Any, rows: np.ndarray | None = None) -> Any:
        """Return a series, a dataframe of several, or `Trials`. A category keeps the order of its levels.

        A response is missing outside the `rows`. Counts are read everywhere, since they give the rows their weights.
        """
        table = Table(X, self.recorded)
        chosen = np.full(table.n_rows, rows is None or self.is_trials)
        chosen[[] if rows is None else rows] = True
        values = [part.evaluate(table, np.flatnonzero(chosen)).spread(chosen) for part in self.parts]
        if self.is_trials:
            return Trials.of(*map(_numbers, values))
        index = table.frame.index if isinstance(table.frame, pd.DataFrame) else None
        frame = pd.DataFrame(dict(zip(self.names, map(_labels_or_numbers, values), strict=True)), index)
        return frame if len(values) > 1 else frame.iloc[:, 0]

    def __getitem__(self, members: Any) -> "Response":
        """Return the responses of these members of a batch."""
        places = np.ravel(np.arange(len(self.parts))[members])
        names, parts = (tuple(own[place] for place in places) for own in (self.names, self.parts))
        read = {name for part in parts for name in part.variables}
        return Response(tuple(own for own in self.recorded if own.name in read), names, parts, is_trials=False)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Response) and fingerprint(self) == fingerprint(other))

    def __hash__(self) -> int:
        return hash(self.names)


def _check_part(name: str, part: Expression, values: Values, rows: np.ndarray) -> None:
    if values.data.ndim > 1:
        raise ValueError(f"a response must be one column, but {name} gives {values.data.shape[1]}")
    if values.kind in TIMES:
        raise ValueError(times_refusal(part, values))
    if levels := getattr(values.metadata, "levels", None):
        level_codes(part, values, levels, rows)


def _are_outcomes(first: Values, second: Values) -> bool:
    """Tell whether each of a pair is a binomial response by itself, and not one of two counts of single trials."""
    if first.kind not in NUMBERS or second.kind not in NUMBERS:
        return True
    pair = np.stack([_numbers(first), _numbers(second)])[:, first.present & second.present]
    return bool((pair <= 1).all() and (pair.sum(0) != 1).any())


def _trials(parts: Sequence[Expression], values: Sequence[Values], rows: np.ndarray) -> Trials:
    for part, own in zip(parts, values, strict=True):
        if own.kind not in NUMBERS:
            raise ValueError(f"successes and failures are counts, but {describe(part)} holds labels")
        if (wrong := (_numbers(own) < 0) | np.isinf(_numbers(own))).any():
            row = wrong.argmax()
            raise ValueError(f"{describe(part)} must be a count, but row {rows[row]} is {own.data[row]}")
    return Trials.of(*map(_numbers, values))


def _numbers(values: Values) -> np.ndarray:
    return np.where(values.present, values.data, np.nan).astype(float)


def _labels_or_numbers(values: Values) -> Any:
    if levels := getattr(values.metadata, "levels", None):
        codes, distinct = values.distinct()
        return categorical(np.append(find_levels(distinct, levels), -1)[codes], levels)
    if values.kind == "category":
        return categorical(np.where(values.present, values.data.codes, -1), values.data.categories)
    if values.kind == "text":
        return np.where(values.present, np.asarray(values.data, object), np.array(None))
    return _numbers(values)
