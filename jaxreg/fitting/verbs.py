"""`fit`, `fit_many`, `fit_groups` and the objective that they minimise."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxreg.arrays import Array, beside
from jaxreg.backend import current, fetched
from jaxreg.execution import single
from jaxreg.execution.executors import elementwise
from jaxreg.fitting import implicit
from jaxreg.fitting.errors import raise_if_failed
from jaxreg.fitting.grouped import GroupFits, by_group
from jaxreg.fitting.layouts import Stack
from jaxreg.fitting.mesh import takes_a_mesh
from jaxreg.fitting.result import Fit
from jaxreg.inputs.data import Data, Missing, with_responses
from jaxreg.inputs.mode import Mode, entry_point
from jaxreg.inputs.prepare import prepare, read_coefficients
from jaxreg.inputs.schema import Schema
from jaxreg.inputs.values import check_values
from jaxreg.models.families.base import Family
from jaxreg.models.model import Model
from jaxreg.solvers.objective.traceable import value_at_start
from jaxreg.solvers.plan import LARGE_CELLS
from jaxreg.solvers.problem import Problem


@entry_point
def fit(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
    start: Any = None,
) -> Fit:
    """Fit `model` to one dataset.

    NumPy arrays, lists and dataframes are fitted in float64 and give NumPy results. JAX arrays keep their
    dtype, and the call can be jitted, vmapped and differentiated; a failure is then a status, not an error.

    Args:
        model: What to fit.
        X: (n, p), or (n,) for one column. The next four may be names of a dataframe's columns, which are then not
            features.
        y: (n,). For a classifier, any labels.
        weights: (n,) prior weights; the number of trials for a binomial proportion. A row of weight 0 is ignored.
        offset: (n,), added to the linear predictor; (n, classes) for a multinomial.
        exposure: (n,), an offset of its logarithm, for a log link.
        missing: "drop" gives weight 0 to each row that lacks a value.
        start: A `Fit`, or coefficients: with the intercept first, or by name in a dict or a pandas series. It changes
            the time taken and not the answer.

    Raises:
        ValueError: If shapes, options or values are wrong.
        FitError: If no estimate exists, or none was reached.

    Example:
        >>> fit = jaxreg.fit(jaxreg.Model(jaxreg.Poisson()), X, claims, exposure=years)
        >>> fit.predict(X_new, exposure=1.0)
    """
    inputs = prepare(model, X, y, weights, offset, exposure, missing, start=start)
    data, mode = inputs.data, inputs.mode()
    # Each small step around the solver would cost JAX more than the solver does, and NumPy can read a CPU's arrays.
    borrowed = not (mode.on_host or mode.traced or current().accelerated) and data.X.size < LARGE_CELLS
    if borrowed:
        inputs, mode = inputs._replace(data=fetched(data)), mode._replace(on_host=True)
    with mode.entered():
        result = fit_one(inputs.problem(mode), inputs.data, inputs.schema, mode)
        return beside(data, jax.device_put(result)) if borrowed else result


def fit_one(problem: Problem, data: Data, schema: Schema, mode: Mode) -> Fit:
    if mode.traced:
        return Fit.from_solution(implicit.solve(problem), problem, schema, 0)
    solution = single.solve_one(problem, lambda: check_values(problem.family, data, schema))
    result = Fit.from_solution(solution, problem, schema, 0)
    raise_if_failed(result, data)
    return result


@takes_a_mesh
def fit_many(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
    start: Any = None,
    mesh: Mesh | None = None,
) -> Fit:
    """Fit a batch of B problems, and return one `Fit` with a leading axis.

    Any of these may carry the batch axis, and the rest are shared: X as (B, n, p); y, weights, offset and
    exposure as (B, n); the family's and the penalty's numbers, such as `tau` and `alpha`, as (B,); and `start`.
    In a dataframe y, each column is a response. A member that fails has NaN coefficients and a `status` that says
    why, and does not affect the others.

    Like every verb that makes a batch, this uses all the devices of this process, or those of a `mesh`.

    Example:
        >>> fits = jaxreg.fit_many(jaxreg.Model(jaxreg.Quantile([0.1, 0.5, 0.9])), X, y)
    """
    inputs = prepare(model, X, y, weights, offset, exposure, missing, batch=True, start=start)
    with inputs.entered() as mode:
        problem = inputs.problem(mode)
        solution = Stack(problem.size, mode).solve(problem)
        return Fit.from_solution(solution, problem, with_responses(inputs.schema, X, y, problem.size))


@takes_a_mesh
def fit_groups(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    groups: Any,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
    mesh: Mesh | None = None,
) -> GroupFits:
    """Fit one model to each group of the rows. Failures are as in `fit_many`.

    Args:
        model, X, y, weights, offset, exposure, missing: As for `fit`.
        mesh: As for `fit_many`.
        groups: (n,) labels of any type, or the name of a column; or several columns, whose labels combine. The fits
            come in the sorted order of the labels.

    Example:
        >>> fits = jaxreg.fit_groups(jaxreg.Model(), sales, "units", groups="store")
    """
    inputs = prepare(model, X, y, weights, offset, exposure, missing, groups=groups)
    with inputs.entered() as mode:
        problem, schema, partition = by_group(inputs, mode, missing)
        return GroupFits.from_solution(partition.solve(problem), problem, schema)


@entry_point
def objective(
    model: Model, params: Any, X: Any, y: Any, *, weights: Any = None, offset: Any = None, exposure: Any = None
) -> Array:
    """Evaluate what `fit` minimises, as a pure function of `params`, for a training loop of your own.

    `params` are the coefficients in the data's units, intercept first, as in `Fit.params`. The model's bounds are
    not applied. A theta or a scale that the model estimates is at its best for these `params`. Bad data give NaN.

    Example:
        >>> gradient = jax.grad(jaxreg.objective, argnums=1)(model, params, X, y)
    """
    inputs = prepare(model, X, y, weights, offset, exposure)
    params = read_coefficients(params, inputs.schema, "params")
    with inputs.entered(arrays=(params,)) as mode:
        problem = inputs.problem(mode)
        wanted = (*problem.family.class_shape, problem.n_columns)
        if params is None or params.shape != wanted:
            raise ValueError(f"params must have shape {wanted}, intercept first, but has shape {np.shape(params)}")
        problem = problem.replace(start=mode.cast(params).reshape(1, -1), origin=None)
        problem = jax.tree.map(mode.cast, problem)
        return mode.xp.asarray(_value(problem.family, problem))[0]


@elementwise(passes=20)
def _value(family: Family, problem: Problem) -> Array:
    """Evaluate the objective. The family is an argument of its own, so that one written in JAX is sent to XLA."""
    return value_at_start(problem.replace(family=family))
