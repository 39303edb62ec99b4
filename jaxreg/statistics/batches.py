"""`infer_many` and `infer_groups`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxreg.arrays import Array, replaced
from jaxreg.fitting.devices import takes_a_mesh
from jaxreg.fitting.grouped import GroupFits, by_group
from jaxreg.fitting.layouts import Layout, Stack
from jaxreg.fitting.result import Fit
from jaxreg.fitting.threads import lone_blas
from jaxreg.inputs.assembly import build_problem
from jaxreg.inputs.convert import check_same_index, to_array
from jaxreg.inputs.data import Data, Missing, WeightKind, read_data, with_responses
from jaxreg.inputs.frames import column, read_features
from jaxreg.inputs.route import Route, in_numpy_on_a_cpu
from jaxreg.inputs.schema import Schema
from jaxreg.models.families.base import GLM
from jaxreg.models.families.negative_binomial import NegativeBinomial
from jaxreg.models.features import Formula
from jaxreg.models.model import Model
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.statistics import moderation
from jaxreg.statistics.covariance import Covariance, Kind
from jaxreg.statistics.inference import Inference
from jaxreg.statistics.nested import checked, likelihood_ratio
from jaxreg.statistics.tabulation import tabulate
from jaxreg.statistics.uncertainty import Dispersion, Method, refuse_penalties


@takes_a_mesh
@in_numpy_on_a_cpu
def infer_many(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    reduced: Any = None,
    moderate: bool = True,
    cov: Kind | None = None,
    clusters: Any = None,
    lags: int | None = None,
    dispersion: Dispersion = None,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
    weight_kind: WeightKind = "prior",
    mesh: Mesh | None = None,
) -> Inference:
    """`infer` for each member of a batch. The data are as in `fit_many`, and the options as in `infer`.

    With `missing="drop"`, each member leaves out only the rows that it lacks.

    Args:
        reduced: A smaller design to test each member against, as `tables.lr`: a `Formula`, a list of the columns to
            keep, or an array like X. The model's intercept stays, so `[]` tests everything else.
        moderate: Whether the members of a `NegativeBinomial()` estimate their thetas together, and get t and F tests
            that allow for the estimate. Without it, each is as `infer` gives it, which on few rows finds too much.
    """
    arguments = {"y": y, "weights": weights, "offset": offset, "exposure": exposure, "clusters": clusters}
    data, schema = read_data(model, X, **arguments, batch=True, missing=missing)
    refuse_penalties("infer_many", model)
    covariance = Covariance.of(model.family, cov, column(X, clusters), lags)
    method = Method.of(model, covariance, dispersion, data.weights, weight_kind)
    smaller = _read_reduced(reduced, model, method, X, arguments, data, schema, missing)
    route = Route.of(data, (model, clusters if hasattr(clusters, "shape") else None, smaller and smaller[1].X))
    with route.entered(), lone_blas(), np.errstate(all="ignore"):
        problem = build_problem(model, data, schema, None, route, batch=True)
        layout, schema = Stack(problem.size, route), with_responses(schema, X, y, problem.size)
        pooled = moderate and isinstance(model.family, NegativeBinomial) and model.family.estimates
        if pooled:
            problem, df = _moderated(problem, schema, layout)
        full = tabulate(problem, schema, layout, method)
        if pooled:
            plain = covariance.kind == "classical" and dispersion is None
            full = dataclasses.replace(full, df=df if plain else full.df, n_parameters=full.n_parameters + 1)
        if smaller is None:
            return full
        own = build_problem(*smaller, None, route, batch=True).replace(family=problem.family)
        return _tested(full, problem, own, smaller[2], layout, method)


@takes_a_mesh
@in_numpy_on_a_cpu
def infer_groups(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    groups: Any,
    reduced: Any = None,
    cov: Kind | None = None,
    clusters: Any = None,
    lags: int | None = None,
    dispersion: Dispersion = None,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
    weight_kind: WeightKind = "prior",
    mesh: Mesh | None = None,
) -> Inference:
    """`infer` for each group of the rows. The data are as in `fit_groups`, and `reduced` as in `infer_many`."""
    arguments = {"y": y, "weights": weights, "offset": offset, "exposure": exposure, "clusters": clusters}
    data, schema = read_data(model, X, **arguments, batch=False, missing=missing, groups=groups)
    refuse_penalties("infer_groups", model)
    covariance = Covariance.of(model.family, cov, column(X, clusters), lags)
    method = Method.of(model, covariance, dispersion, data.weights, weight_kind)
    smaller = _read_reduced(reduced, model, method, X, arguments | {"groups": groups}, data, schema, missing)
    route = Route.of(data, (model, clusters if hasattr(clusters, "shape") else None, smaller and smaller[1].X))
    with route.entered(), lone_blas(), np.errstate(all="ignore"):
        problem, schema, layout = by_group(model, data, schema, column(X, groups), route, missing)
        full = tabulate(problem, schema, layout, method, GroupFits)
        if smaller is None:
            return full
        own = layout.centred(build_problem(*smaller, None, route, batch=False))
        return _tested(full, problem, own, smaller[2], layout, method)


def _moderated(problem: Problem, schema: Schema, layout: Stack) -> tuple[Problem, Array]:
    """With each member's theta fixed, and the degrees of freedom of its tests."""

    def at(theta: Array) -> Problem:
        return problem.replace(family=replaced(problem.family, theta=theta))

    first = at(layout.route.xp.full(layout.size, moderation.FIRST_THETA, problem.dtype))
    fit = Fit.from_solution(layout.solve(first), first, replaced(schema, members=None))
    given = jax.lax.stop_gradient((first, fit)) if layout.route.traced else (first, fit)
    theta, df = moderation.moderate(*given, layout)
    return at(theta), df


def _read_reduced(
    reduced: Any,
    model: Model,
    method: Method,
    X: Any,
    arguments: Mapping[str, Any],
    data: Data,
    schema: Schema,
    missing: Missing,
) -> tuple[Model, Data, Schema] | None:
    """The smaller model, on the rows that the full one has."""
    if reduced is None:
        return None
    if not isinstance(model.family, GLM) or method.covariance.kind != "classical":
        raise ValueError("a likelihood ratio trusts the family's variance, and sandwich errors do not; use tables.wald")
    intercept, (members, n, _) = schema.intercept, data.X.shape
    if isinstance(reduced, Formula) or (isinstance(reduced, str) and "~" in reduced):
        terms = Formula((reduced if isinstance(reduced, str) else reduced.text).rpartition("~")[2])
        others = {**arguments, **{name: source for name, source in schema.sources if isinstance(source, str)}}
        found = read_features(X, terms, others, intercept=model.intercept, drop=missing == "drop")
        design, intercept, model = found.X, found.terms.intercept, dataclasses.replace(model, features=None)
    else:
        check_same_index({"X": X, "reduced": (reduced := column(X, reduced))})
        design = np.empty((n, 0)) if isinstance(reduced, list) and not reduced else to_array("reduced", reduced)
    design = design[None, :, None] if design.ndim == 1 else design[None] if design.ndim == 2 else design
    if design.ndim != 3 or design.shape[1] != n or len(design) not in (1, members):
        raise ValueError(f"X has {n} rows, so reduced must have shape ({n}, columns), but it has {design.shape[1:]}")
    changes = {"n_columns": design.shape[2], "columns": None, "terms": None, "features": model.polynomial}
    return model, data._replace(X=design), replaced(schema, intercept=intercept, **changes)


def _tested(
    full: Inference, problem: Problem, own: Problem, schema: Schema, layout: Layout, method: Method
) -> Inference:
    """With the test against the smaller problem. Columns of zeros let that take the program that is compiled."""
    spare, xp = problem.n_columns - own.n_columns, layout.route.xp
    alike = own.features is None and own.intercept == problem.intercept and own.family.n_predictors == 1

    def padded(own: Problem) -> Solution:
        wide = own.replace(X=xp.pad(own.X, ((0, 0), (0, 0), (0, spare))), start=problem.start)
        return layout.solve(wide).by_coefficient(lambda part: part[:, : own.n_coef])

    solve = padded if alike and spare > 0 and len(own.X) == len(problem.X) == 1 else None
    reduced = tabulate(own, schema, layout, method, null=False, solve=solve)
    return dataclasses.replace(full, lr=checked(likelihood_ratio(reduced, full), full))
