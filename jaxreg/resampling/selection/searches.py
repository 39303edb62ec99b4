"""From a model and its data to the candidates that a path or a cross-validation fits."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array, Float
from jaxreg.fitting.paths import Paths
from jaxreg.fitting.result import Fit
from jaxreg.inputs.assembly import build_problem
from jaxreg.inputs.convert import to_array
from jaxreg.inputs.mode import Mode
from jaxreg.inputs.prepare import Inputs
from jaxreg.inputs.schema import Schema
from jaxreg.inputs.values import check_values
from jaxreg.models.model import Model
from jaxreg.models.penalties import ElasticNet, Penalty
from jaxreg.resampling.degrees import Padding, of_degrees
from jaxreg.resampling.selection.grids import Grid
from jaxreg.solvers.problem import Solution


class Search(NamedTuple):
    """The candidates of one degree."""

    padding: Padding
    schema: Schema
    paths: Paths
    alphas: Float[Array, "B R L"]  # There are L for each of B responses and R mixes of the penalty.

    def fits(self, solution: Solution) -> Fit:
        return Fit.from_solution(self.padding.trim(solution), self.padding.own, self.schema)

    def on_all_rows(self, alphas: Array, *, tight: bool = False) -> Solution:
        problem = self.paths.problem
        return self.paths.solve(self.paths.mode.cast(problem.weights), problem.y, alphas, tight=tight)


def plan(
    inputs: Inputs, mode: Mode, grid: Grid, l1_ratios: Any = None, degrees: Any = None, n_folds: int = 1
) -> list[Search]:
    """Plan a search for each degree. Without a penalty, each has one candidate."""
    model, data, schema = inputs.model, inputs.data, inputs.schema
    unit = _at_unit_strength(model, grid, l1_ratios)
    models = [unit] if degrees is None else of_degrees(unit, degrees)
    schemas = [dataclasses.replace(schema, features=each.polynomial) for each in models]
    checked, n_mixes = data, 1 if l1_ratios is None else len(l1_ratios)
    if len(data.y) > 1:  # a bad one among many only gets a status, so a stand-in goes through the checks
        checked = data._replace(y=model.family.typical_mean * (data.y != 0).any(0, keepdims=True))
    problems = [
        build_problem(each, checked, own, None, mode, batch=True) for each, own in zip(models, schemas, strict=True)
    ]
    if problems[0].size > n_mixes or any(len(leaf) > 1 for leaf in jax.tree.leaves(problems[0].family)):
        raise ValueError("the model's numbers must be single numbers here; only alphas and l1_ratios are searched")
    if not mode.traced:
        check_values(problems[0].family, checked, schema)

    origin = max(problems, key=lambda problem: problem.n_columns).origin
    paddings = Padding.among([problem.replace(y=mode.lazily(data.y), origin=origin) for problem in problems])
    searches = []
    for padding, own in zip(paddings, schemas, strict=True):
        problem, shape = padding.problem(), (len(data.y), n_mixes, 1)
        alphas = (
            grid.of(problem, n_mixes, mode) if isinstance(model.penalty, Penalty) else mode.xp.ones(shape, mode.dtype)
        )
        paths = Paths(problem, mode, n_folds * alphas.size, reweighted=n_folds > 1)
        searches.append(Search(padding, own, paths, alphas))
    return searches


def _at_unit_strength(model: Model, grid: Grid, l1_ratios: Any) -> Model:
    changes: dict[str, Any] = {"alpha": 1.0}
    if l1_ratios is not None:
        if not isinstance(model.penalty, ElasticNet) or np.ndim(l1_ratios) != 1 or len(l1_ratios) == 0:
            raise ValueError("l1_ratios must be a list of numbers, and needs an ElasticNet penalty")
        changes["l1_ratio"] = to_array("l1_ratios", l1_ratios)
    if isinstance(model.penalty, Penalty):
        return dataclasses.replace(model, penalty=dataclasses.replace(model.penalty, **changes))  # type: ignore[type-var]
    if grid.alphas is not None:
        raise ValueError("alphas need a model with a penalty, such as jaxreg.L1(1.0)")
    return model
