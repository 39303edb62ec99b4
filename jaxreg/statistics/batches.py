"""The verbs `infer_many` and `infer_groups`, which give a table for each member of a batch."""

import dataclasses
from typing import Any

from jax.sharding import Mesh

from jaxreg.execution.blas import MIN_LIMITED_CELLS
from jaxreg.fitting.grouped import GroupFits, by_group
from jaxreg.fitting.layouts import Stack
from jaxreg.fitting.mesh import takes_a_mesh
from jaxreg.inputs.assembly import build_problem
from jaxreg.inputs.data import Missing, WeightKind, with_responses
from jaxreg.inputs.mode import in_numpy_on_a_cpu
from jaxreg.inputs.prepare import prepare
from jaxreg.models.families.negative_binomial import NegativeBinomial
from jaxreg.models.model import Model
from jaxreg.statistics import moderation
from jaxreg.statistics.covariance import Kind
from jaxreg.statistics.nested import checked, likelihood_ratio
from jaxreg.statistics.reduction import Reduced, check_nested
from jaxreg.statistics.tables import Tables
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
) -> Tables:
    """Run `infer` for each member of a batch. The data are as in `fit_many`, and the options as in `infer`.

    With `missing="drop"`, each member leaves out only the rows that it lacks.

    Args:
        reduced: A smaller design to test each member against, as `tables.lr`: a `Formula`, a list of the columns to
            keep, or an array like X. The model's intercept stays, so `[]` tests everything else.
        moderate: Whether the members of a `NegativeBinomial()` estimate their thetas together, leave out wild
            counts, and get t and F tests that allow for the estimate. Without it, each is as `infer` gives it, which
            on few rows has less power.
        mesh: The devices to spread the members over, as in `fit_many`.

    Example:
        >>> tables = jaxreg.infer_many(jaxreg.Model(jaxreg.NegativeBinomial()), X, counts)
        >>> discoveries = tables.qvalues[:, 1] < 0.05
    """
    arguments = {"y": y, "weights": weights, "offset": offset, "exposure": exposure, "clusters": clusters}
    inputs = prepare(model, X, **arguments, missing=missing, batch=True)
    refuse_penalties("infer_many", model, firth=True)
    method = Method.of(model, inputs.data, dispersion, weight_kind, cov, inputs.labels["clusters"], lags)
    smaller = Reduced.read(reduced, model, inputs.data, inputs.schema, method, X, arguments, missing)
    with inputs.entered(method.covariance.arrays, smaller and smaller.data.X, blas_cells=MIN_LIMITED_CELLS) as mode:
        problem = inputs.problem(mode)
        layout = Stack(problem.size, mode)
        schema = with_responses(inputs.schema, X, y, problem.size)
        if smaller:
            check_nested(own := build_problem(*smaller, None, mode, batch=True), problem)
        pooled = None
        if moderate and isinstance(model.family, NegativeBinomial) and model.family.estimates:
            if problem.n_coef > max(problem.n_rows, moderation.MAX_WIDE):
                raise ValueError(
                    f"{problem.n_coef:,} coefficients leave {problem.n_rows:,} rows nothing to estimate theta from; "
                    "use fewer columns, or fix theta"
                )
            pooled = moderation.moderate(problem, schema, layout)
            problem = moderation.at(problem, pooled.theta)
        outliers = pooled and pooled.outliers
        full = tabulate(problem, schema, layout, method, outliers=outliers, retest="moderated" if pooled else "batch")
        full = dataclasses.replace(full, q_weights=pooled and pooled.q_weights)
        plain = method.covariance.kind == "classical" and dispersion is None
        if smaller:
            small = smaller.infer(own.replace(family=problem.family), problem, layout, method, outliers)
            lr = likelihood_ratio(small, pooled.for_ratio(full, small) if pooled and plain else full)
            full = dataclasses.replace(full, lr=full.counting(checked(lr, full)))
        if pooled:
            full = dataclasses.replace(pooled.for_wald(full) if plain else full, n_parameters=full.n_parameters + 1)
        return full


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
) -> Tables:
    """Run `infer` for each group of the rows. The data are as in `fit_groups`, and the options as in `infer`.

    Args:
        groups: A label for each row, or the name of a column of X that holds them.
        reduced: A smaller design to test each group against, as in `infer_many`.
        mesh: The devices to spread the groups over, as in `fit_many`.

    Example:
        >>> jaxreg.infer_groups(jaxreg.Model(), X, y, groups=stores).to_frame()
    """
    arguments = {"y": y, "weights": weights, "offset": offset, "exposure": exposure, "clusters": clusters}
    inputs = prepare(model, X, **arguments, missing=missing, groups=groups)
    refuse_penalties("infer_groups", model, firth=True)
    method = Method.of(model, inputs.data, dispersion, weight_kind, cov, inputs.labels["clusters"], lags)
    arguments |= {"groups": groups}
    smaller = Reduced.read(reduced, model, inputs.data, inputs.schema, method, X, arguments, missing)
    with inputs.entered(method.covariance.arrays, smaller and smaller.data.X, blas_cells=MIN_LIMITED_CELLS) as mode:
        problem, schema, layout = by_group(inputs, mode, missing)
        if smaller:
            check_nested(own := build_problem(*smaller, None, mode, batch=False), problem)
        full = tabulate(problem, schema, layout, method, GroupFits, retest="batch")
        if not smaller:
            return full
        small = smaller.infer(layout.centred(own), problem, layout, method)
        return dataclasses.replace(full, lr=full.counting(checked(likelihood_ratio(small, full), full)))
