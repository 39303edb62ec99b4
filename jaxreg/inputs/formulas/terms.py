"""The right side of a formula, with all that it learned: the design's columns, their names and their terms."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxreg.inputs.formulas.expressions import Column, Expression, all_present
from jaxreg.inputs.formulas.factors import Coding, Factor
from jaxreg.inputs.formulas.learning import Learner
from jaxreg.inputs.formulas.syntax import Parsed, Product, columns_in, factor_labels, full_rank_terms, label_of
from jaxreg.inputs.formulas.values import Values
from jaxreg.inputs.formulas.variables import Table, Variable
from jaxreg.models.fingerprints import fingerprint

# These limit the columns that categories and splines add to a dense design, beyond one for each term.
MAX_ADDED_COLUMNS = 5000
MAX_ADDED_CELLS = 2**28
FEW_COLUMNS = 100
NO_ROWS = "no row has a positive weight and a value for every term of the formula"


@dataclasses.dataclass(frozen=True, eq=False)
class Terms:
    """The terms are a static field of a fit, so they are compared by their content."""

    recorded: tuple[Variable, ...]
    factors: Mapping[int, Factor]
    codings: Mapping[tuple[int, bool], Coding]  # By the factor, and whether it loses a level.
    terms: tuple[tuple[Product, ...], ...]  # The intercept apart.
    names: tuple[str, ...]
    intercept: bool

    @classmethod
    def learn(
        cls, parsed: Parsed, learner: Learner, rows: np.ndarray, *, drop: bool
    ) -> tuple["Terms", np.ndarray, np.ndarray]:
        """Learn from these rows, less any with a gap. Also give the design, which is NaN elsewhere, and its rows."""
        table = learner.table
        learned, rows = _learn_factors(parsed, learner, rows, drop=drop)
        values = {place: own for place, (_, own) in learned.items()}
        factors = {place: Factor.of(label_of(parsed.factors[place]), *learned[place]) for place in parsed.factors}
        spanning = frozenset(place for place, factor in factors.items() if factor.spans_intercept)
        found = full_rank_terms(parsed.formula, parsed.dot, spanning)
        intercept = any(not product.factors for term in found for product in term)
        terms = tuple(kept for term in found if (kept := tuple(product for product in term if product.factors)))
        _check_size(factors, terms, table.n_rows)
        used = dict.fromkeys(key for term in terms for product in term for key in product.factors)
        codings = {(place, reduced): factors[place].coding(values[place], reduced=reduced) for place, reduced in used}
        read = {name for factor in factors.values() for name in factor.expression.variables}
        recorded = tuple(table.variables[name] for name in sorted(read, key=table.places.__getitem__))
        own = cls(recorded, factors, codings, terms, _names(factors, codings, terms, intercept=intercept), intercept)
        return own, own._design(values, rows, table.n_rows), rows

    @property
    def variables(self) -> tuple[str, ...]:
        """Return the columns that new rows need."""
        return tuple(variable.name for variable in self.recorded)

    def expand(self, X: Any, counted: np.ndarray | None = None) -> np.ndarray:
        """Return the design of new rows. One that lacks a value or is not `counted` is NaN, whatever it holds."""
        table = Table(X, self.recorded)
        _check_size(self.factors, self.terms, table.n_rows)
        required = [table[name] for factor in self.factors.values() for name in factor.expression.required]
        complete = all_present(required, table.n_rows)
        rows = np.flatnonzero(complete if counted is None else complete & counted)
        values = {place: factor.expression.evaluate(table, rows) for place, factor in self.factors.items()}
        kept = all_present(list(values.values()), len(rows))
        return self._design({place: own.take(kept) for place, own in values.items()}, rows[kept], table.n_rows)

    def places_of(self, text: str) -> list[int]:
        """Return the columns of the term that this text names, with its factors in any order.

        A variable also names the factors that are made from it alone, as `age` does `bs(age, df=5)`.
        """
        spans, start = [], 0
        for term in self.terms:
            width = sum(math.prod(len(self.codings[key].fields) for key in product.factors) for product in term)
            places = dict.fromkeys(place for product in term for place, _ in product.factors)
            spans.append(([self.factors[place] for place in places], range(start, start := start + width)))

        def by_label(factor: Factor, name: str) -> bool:
            return factor.label == name

        def by_variable(factor: Factor, name: str) -> bool:
            return factor.label == name or factor.expression.variables == (name,)

        for matches, asked in itertools.product((by_label, by_variable), ([text], factor_labels(text))):
            found = [
                place
                for factors, span in spans
                if len(factors) == len(asked)
                and any(all(map(matches, factors, order)) for order in itertools.permutations(asked))
                for place in span
            ]
            if found:
                return found
        return []

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Terms) and fingerprint(self) == fingerprint(other))

    def __hash__(self) -> int:
        return hash(self.names)

    def _design(self, values: Mapping[int, Values], rows: np.ndarray, n: int) -> np.ndarray:
        design = np.empty((n, len(self.names))) if len(rows) == n else np.full((n, len(self.names)), np.nan)
        if not len(rows):
            return design
        data = {place: factor.read(values[place], rows) for place, factor in self.factors.items()}
        start, where = 0, slice(None) if len(rows) == n else rows
        with np.errstate(all="ignore"):
            for product in itertools.chain.from_iterable(self.terms):
                parts = (self.factors[key[0]].columns(data[key[0]], self.codings[key]) for key in product.factors)
                block = functools.reduce(_interact, parts)
                design[where, start : (start := start + block.shape[1])] = (
                    block if product.scale == 1 else product.scale * block
                )
        return design


def _interact(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Multiply every pair of columns. The first factor's column changes fastest, as in formulaic."""
    return (second[:, :, None] * first[:, None, :]).reshape(len(first), -1)


def _learn_factors(
    parsed: Parsed, learner: Learner, rows: np.ndarray, *, drop: bool
) -> tuple[dict[int, tuple[Expression, Values]], np.ndarray]:
    """Return each factor with its values in the rows that count, and those rows, which gaps make fewer."""
    learned = {}
    for place, node in sorted(parsed.factors.items(), key=lambda item: learner.calls_stateful(item[1])):
        if not len(rows):
            break
        expression, values = learner.learn(node, rows)
        learned[place] = expression, values, rows
        if not drop and not values.present.all():
            raise ValueError(_gap(learner.table, label_of(node), columns_in(node), rows[values.present.argmin()]))
        rows = rows if values.present.all() else rows[values.present]
    if not len(rows):
        raise ValueError(NO_ROWS)

    counted = np.zeros(learner.table.n_rows, bool)
    counted[rows] = True
    final = {}
    for place, (expression, values, seen) in learned.items():
        final[place] = expression, values if len(seen) == len(rows) else values.take(counted[seen])
        # A factor whose gaps move with its own state, as those of `log(center(x))` do, keeps what it first learned.
        if len(seen) > len(rows) and expression.has_learned:
            again = learner.learn(parsed.factors[place], rows)
            final[place] = again if again[1].present.all() else final[place]
    return final, rows


def _gap(table: Table, label: str, variables: Iterable[str], row: int) -> str:
    lacking = [f"X column {name!r}" for name in variables if not table[name].present[row]]
    return f"{lacking[0] if lacking else f'the term {label}'} has no value in row {row}; pass missing='drop'"


def _check_size(factors: Mapping[int, Factor], terms: tuple[tuple[Product, ...], ...], n: int) -> None:
    def width(product: Product) -> int:
        return math.prod(factors[place].width(reduced=reduced) for place, reduced in product.factors)

    products = list(itertools.chain.from_iterable(terms))
    total = sum(map(width, products))
    added = total - len(terms)
    if added > MAX_ADDED_COLUMNS or (added > FEW_COLUMNS and added * n > MAX_ADDED_CELLS):
        widest = max(products, key=width)
        label = ":".join(factors[place].label for place, _ in widest.factors)
        levels = math.prod(factors[place].width(reduced=False) for place, _ in widest.factors)
        raise ValueError(
            f"the formula gives {total:,} columns, which on {n:,} rows would take {8 * n * total / 1e9:.3g} GB, and "
            f"{label} has {levels:,} levels. Categories may add at most {MAX_ADDED_COLUMNS:,} columns and "
            f"{MAX_ADDED_CELLS:,} cells; leave out an id, merge rare levels, or use fewer rows at a time"
        )


def _names(
    factors: Mapping[int, Factor],
    codings: Mapping[tuple[int, bool], Coding],
    terms: tuple[tuple[Product, ...], ...],
    *,
    intercept: bool,
) -> tuple[str, ...]:
    """Name the columns as formulaic does, but put one in backticks where its name would be another's too."""
    products = list(itertools.chain.from_iterable(terms))

    def names_of(product: Product, *, quoted: bool) -> list[str]:
        parts = []
        for place, reduced in reversed(product.factors):
            factor = factors[place]
            label = factor.label
            if quoted and isinstance(factor.expression, Column) and (not label.isidentifier() or label == "intercept"):
                label = f"`{label}`"
            parts.append(codings[place, reduced].names(label))
        return [":".join(reversed(names)) for names in itertools.product(*parts)]

    plain = [names_of(product, quoted=False) for product in products]
    counts = collections.Counter(itertools.chain(["intercept"] * intercept, *plain))
    return tuple(
        name
        for product, names in zip(products, plain, strict=True)
        for name in (names_of(product, quoted=True) if any(counts[own] > 1 for own in names) else names)
    )
