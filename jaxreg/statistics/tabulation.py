"""The fit and the inference of a batch, a tile at a time."""

from collections.abc import Callable

import numpy as np

from jaxreg.arrays import Array, put, replaced
from jaxreg.backend import check_room
from jaxreg.fitting.layouts import Layout, Partition
from jaxreg.fitting.result import Fit
from jaxreg.fitting.tiles import result_numbers
from jaxreg.inputs.schema import Schema
from jaxreg.inputs.values import is_weighted
from jaxreg.solvers.direct import is_direct, least_squares
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.statistics.inference import Inference
from jaxreg.statistics.likelihood import null_intercepts
from jaxreg.statistics.linearised import Linearised
from jaxreg.statistics.uncertainty import Figures, Method

MAX_WIDE_CELLS = 2**26  # of the covariances' roots, for a batch whose members have more coefficients than rows


def checked_rank(problem: Problem, layout: Layout) -> int:
    """The greatest rank that a member can have. A batch whose covariances would be too large is refused."""
    n_rows = int(layout.sizes.max()) if isinstance(layout, Partition) else problem.n_rows
    k, max_rank = problem.n_coef, n_rows * problem.family.n_predictors
    cells = k * min(k, max_rank)
    if max_rank < k and layout.size * cells > max(MAX_WIDE_CELLS, 2 * problem.X.size):
        raise ValueError(
            f"the covariances of {layout.size:,} fits of {k:,} coefficients to {n_rows:,} rows would take "
            f"{16 * layout.size * cells / 1e9:,.1f} GB, and so few rows cannot determine so many coefficients; "
            "use fewer columns, or jaxreg.scan to test one at a time"
        )
    check_room(layout.size, 2 * cells + result_numbers(k), on_host=layout.route.on_host)
    return max_rank


def tabulate(
    problem: Problem,
    schema: Schema,
    layout: Layout,
    method: Method,
    kind: type[Fit] = Fit,
    *,
    null: bool = True,
    solve: Callable[[Problem], Solution] | None = None,
) -> Inference:
    """Without `null`, no null model is fitted, and its deviance is NaN. `solve` may stand in for the layout's."""
    max_rank = checked_rank(problem, layout)
    xp = layout.route.xp
    clusters = method.covariance.codes(problem.weights)
    sample_of = layout.sampler(problem)

    def measure(near: Linearised, own: Layout, members: Array, intercepts: Array | None) -> Figures:
        codes = None if clusters is None else own.rows_of(clusters, members, near.sample.y.shape[1])
        return method.measure(near, None if intercepts is None else intercepts[members], codes, max_rank)

    def in_two_passes(problem: Problem, layout: Layout, solution: Solution) -> tuple[Solution, Figures]:
        fit = Fit.from_solution(solution, problem, replaced(schema, members=None))
        intercepts = xp.full((layout.size, fit.family.n_predictors), np.nan, problem.dtype)
        intercepts = null_intercepts(problem, fit, layout.solve, padded=layout.route.on_host) if null else intercepts

        def work(tile: Problem, members: Array) -> Figures:
            near = Linearised.at(fit[members], sample_of(tile, method.repeats), max_rank)
            return measure(near, layout, members, intercepts)

        return solution, layout.map(work, problem)

    def in_one_pass(tile: Problem, members: Array) -> tuple[Solution, Figures]:
        solution, eta, basis = least_squares(sample := sample_of(tile, method.repeats))
        near = Linearised.direct(Fit.from_solution(solution, tile, schema), sample, eta, basis)
        return solution, measure(near, layout, members, None)

    if not is_direct(problem) or max_rank < problem.n_coef:
        solution, figures = in_two_passes(problem, layout, (solve or layout.solve)(problem))
    else:
        solution, figures = found = layout.map(in_one_pass, problem)
        if len(pending := np.flatnonzero(solution.status)):
            rest, own = layout.only(pending), problem.select(pending)
            put(found, pending, in_two_passes(own, rest, rest.solve(own)))
    fit = kind.from_solution(solution, problem, schema)
    return method.report(fit, figures, weighted=is_weighted(problem.weights))
