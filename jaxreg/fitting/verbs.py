"""`fit` and `fit_many`."""

from typing import Any

from jaxreg.fitting import eager, implicit
from jaxreg.fitting.errors import raise_if_failed
from jaxreg.fitting.result import Fit, read_start
from jaxreg.inputs.assembly import build_problem
from jaxreg.inputs.data import read_data
from jaxreg.inputs.route import Route
from jaxreg.inputs.values import check_values
from jaxreg.models.model import Model


def fit(
    model: Model, X: Any, y: Any, *, weights: Any = None, offset: Any = None, exposure: Any = None, start: Any = None
) -> Fit:
    """Fit `model` to one dataset.

    NumPy arrays, lists and dataframes are fitted in float64 and give NumPy results. JAX arrays keep their
    dtype, and the call can be jitted, vmapped and differentiated; a failure is then a status, not an error.

    Args:
        model: What to fit.
        X: (n, p), or (n,) for one column.
        y: (n,). For a classifier, any labels.
        weights: (n,) prior weights; the number of trials for a binomial proportion. A row of weight 0 is ignored.
        offset: (n,), added to the linear predictor; (n, classes) for a multinomial.
        exposure: (n,), an offset of its logarithm, for a log link.
        start: A `Fit`, or coefficients with the intercept first. It changes the time taken and not the answer.

    Raises:
        ValueError: If shapes, options or values are wrong.
        FitError: If no estimate exists, or none was reached.
    """
    data, schema = read_data(model, X, y, weights, offset, exposure, batch=False)
    start = read_start(start)
    route = Route.of(data, (model, start))
    with route.entered():
        problem = build_problem(model, data, schema, start, route, batch=False)
        solution = (
            implicit.solve(problem)
            if route.traced
            else eager.solve_one(problem, lambda: check_values(problem.family, data, schema))
        )
        result = Fit.from_solution(solution, problem, schema, 0)
        if not route.traced:
            raise_if_failed(result, data)
        return result


def fit_many(
    model: Model, X: Any, y: Any, *, weights: Any = None, offset: Any = None, exposure: Any = None, start: Any = None
) -> Fit:
    """Fit a batch of B problems, and return one `Fit` with a leading axis.

    Any of these may carry the batch axis, and the rest are shared: X as (B, n, p); y, weights, offset and
    exposure as (B, n); the family's and the penalty's numbers, such as `tau` and `alpha`, as (B,); and `start`.
    In a dataframe y, each column is a response. A member that fails has NaN coefficients and a `status` that says
    why, and does not affect the others.
    """
    data, schema = read_data(model, X, y, weights, offset, exposure, batch=True)
    start = read_start(start)
    route = Route.of(data, (model, start))
    with route.entered():
        problem = build_problem(model, data, schema, start, route, batch=True)
        solution = implicit.solve(problem) if route.traced else eager.Batch(problem, problem.size).solve()
        return Fit.from_solution(solution, problem, schema)
