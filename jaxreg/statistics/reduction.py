"""The smaller model that each member of a batch is tested against."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import Array, is_traced, replaced
from jaxreg.fitting.layouts import Layout
from jaxreg.inputs.convert import check_same_index, column_names, is_frame, to_array
from jaxreg.inputs.data import Data, Missing
from jaxreg.inputs.frames import column, named
from jaxreg.inputs.schema import Schema
from jaxreg.models.families.base import GLM
from jaxreg.models.features import Formula
from jaxreg.models.model import Model
from jaxreg.models.quoting import split_sides
from jaxreg.solvers.normal_equations import orthonormal
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.solvers.weighted_design import WeightedDesign
from jaxreg.statistics.inference import Inference
from jaxreg.statistics.tabulation import tabulate
from jaxreg.statistics.uncertainty import Method

CHECKED_ROWS = 2000


class Reduced(NamedTuple):
    """The smaller model and its data, on the rows that the full model has."""

    model: Model
    data: Data
    schema: Schema

    @classmethod
    def read(
        cls,
        given: Any,
        model: Model,
        data: Data,
        schema: Schema,
        method: Method,
        X: Any,
        arguments: Mapping[str, Any],
        missing: Missing,
    ) -> "Reduced | None":
        """Read the `reduced=` that was given, if any, with the help of the full model's own parts."""
        if given is None:
            return None
        if not isinstance(model.family, GLM) or method.covariance.kind != "classical":
            raise ValueError(
                "a likelihood ratio trusts the family's variance, and sandwich errors do not; use tables.wald"
            )
        intercept = schema.intercept
        members, n, _ = data.X.shape
        known = (*(schema.columns or ()), *(column_names(X) or ()))
        if isinstance(given, Formula) or (isinstance(given, str) and "~" in given and given not in known):
            design, intercept = _read_formula(given, model, data, schema, X, arguments, missing)
            model = dataclasses.replace(model, features=None)
        elif (places := _places(given, replaced(schema, features=None).feature_names, X)) is not None:
            design = data.X[..., places]
        elif isinstance(given, str) and given not in known:
            raise ValueError(f"reduced={given!r} names no column of X; a formula needs a tilde, as in {'~ ' + given!r}")
        else:
            check_same_index({"X": X, "reduced": (given := column(X, given))})
            design = to_array("reduced", given)
        if design.shape[:1] == (n,) and design.ndim < 3:
            design = design.reshape(1, n, design.size // n)
        if design.ndim != 3 or design.shape[1] != n or len(design) not in (1, members):
            raise ValueError(
                f"reduced must be a formula, a list of the columns' names, or an array of X's {n} rows; "
                f"it has shape {design.shape}"
            )
        changes = {"n_columns": design.shape[2], "columns": None, "terms": None, "features": model.polynomial}
        return cls(model, data._replace(X=design), replaced(schema, intercept=intercept, **changes))

    def infer(
        self, own: Problem, problem: Problem, layout: Layout, method: Method, outliers: Array | None = None
    ) -> Inference:
        """Tabulate this model's `own` problem. Columns of zeros let it use the program of the full `problem`."""
        spare, xp = problem.n_columns - own.n_columns, layout.mode.xp
        alike = own.features is None and own.intercept == problem.intercept and own.family.n_predictors == 1

        def padded(own: Problem, layout: Layout) -> Solution:
            wide = own.replace(X=xp.pad(own.X, ((0, 0), (0, 0), (0, spare))), start=problem.start[:1])
            return layout.solve(wide).by_coefficient(lambda part: part[:, : own.n_coef])

        solve = padded if alike and spare > 0 and len(own.X) == len(problem.X) == 1 else None
        return tabulate(own, self.schema, layout, method, null=False, solve=solve, outliers=outliers)


def check_nested(own: Problem, problem: Problem) -> None:
    """Refuse a reduced design that the full one does not span, as far as some rows of the first member show."""
    if is_traced((own.X, problem.X, problem.weights)):
        return
    counted = np.asarray(problem.weights != 0).any(0) & np.isfinite(np.asarray(problem.X[0])).all(1)
    if (lacking := counted & ~np.isfinite(np.asarray(own.X[0])).all(1)).any():
        raise ValueError(f"reduced must be finite wherever X is, but row {lacking.argmax()} is not")
    rows = np.flatnonzero(counted)
    rows = rows[:: max(len(rows) // (CHECKED_ROWS + 2 * problem.n_columns), 1)]
    if not len(rows) or not own.n_columns or problem.features is not None:
        return
    ones = np.ones((1, len(rows)))
    plain = {"y": ones, "weights": ones, "offset": ones, "start": ones, "origin": None}
    small, full = (
        WeightedDesign.of(each.replace(X=np.asarray(each.X[:1])[:, rows], **plain)) for each in (own, problem)
    )
    basis = full.columns @ orthonormal(full.columns, ones[0], full.magnitude)[0]
    outside = np.sqrt(np.square(small.columns - basis @ (basis.T @ small.columns)).mean(0))
    if (outside > 1e-3).any():
        raise ValueError("the reduced model must be the full one with some terms removed, but it has a term of its own")


def _read_formula(
    given: Formula | str,
    model: Model,
    data: Data,
    schema: Schema,
    X: Any,
    arguments: Mapping[str, Any],
    missing: Missing,
) -> tuple[Array, bool]:
    """Return the design and whether it has an intercept. It learns from the full model's rows, for the same knots."""
    from jaxreg.inputs.formulas.reading import read_formula  # This needs the formula extra.
    from jaxreg.inputs.formulas.variables import Table

    given = Formula(given) if isinstance(given, str) else given
    context = {**(getattr(model.features, "context", None) or {}), **(given.context or {})}
    response: Any = dict(schema.sources).get("y")
    taken = [name for value in arguments.values() for name in named(X, value)]
    taken += named(X, response) if isinstance(response, str | None) else [own.name for own in response.recorded]
    known = data.weights is not None and not is_traced(data.weights)
    counted = (np.asarray(data.weights) != 0).any(0) if known else np.ones(data.X.shape[1], bool)
    sides, drop = split_sides(given.text)._replace(response=""), missing == "drop"
    design, terms, _ = read_formula(sides, context, Table(X), counted, taken, intercept=model.intercept, drop=drop)
    return design, terms.intercept


def _places(given: Any, names: tuple[str, ...], X: Any) -> Array | None:
    """Return the places of the columns that `given` names, or None if it names none of the design's."""
    given = [given] if isinstance(given, str) else given
    if not isinstance(given, list) or not all(isinstance(name, str) for name in given):
        return None
    if (unknown := [name for name in given if name not in names]) and not is_frame(X):
        raise ValueError(f"reduced names {unknown}, but the columns are {list(names)}; a formula needs a tilde")
    return None if unknown else np.array([names.index(name) for name in given], int)
