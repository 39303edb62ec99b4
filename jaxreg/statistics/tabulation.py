"""The fit and the inference of a batch, a tile at a time."""

from collections.abc import Callable

import jax
import numpy as np

from jaxreg.arrays import Array, put, replaced
from jaxreg.backend import check_room
from jaxreg.execution.tiles import result_numbers
from jaxreg.fitting.layouts import Layout, Partition, Stack
from jaxreg.fitting.result import Fit
from jaxreg.inputs.schema import Schema
from jaxreg.inputs.values import is_weighted
from jaxreg.solvers.normal_equations import least_squares
from jaxreg.solvers.plan import is_direct
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.statistics.likelihood import null_intercepts
from jaxreg.statistics.linearised import Linearised
from jaxreg.statistics.outliers import solve_without
from jaxreg.statistics.retesting import Retest, are_counted, retested
from jaxreg.statistics.tables import Tables
from jaxreg.statistics.uncertainty import Figures, Method

MAX_WIDE_CELLS = 2**26  # of the covariances' roots, for a batch whose members have more coefficients than rows

Solve = Callable[[Problem, Layout], Solution]
_Measured = tuple[Figures, Array | None, Array]
_Found = tuple[Solution, _Measured]


def checked_rank(problem: Problem, layout: Layout, method: Method) -> int:
    """Return the greatest rank that a member can have. A batch whose covariances would be too large is refused."""
    n_rows = int(layout.sizes.max()) if isinstance(layout, Partition) else problem.n_rows
    k, max_rank = problem.n_coef, n_rows * problem.family.n_predictors
    cells = k * min(k, max_rank)
    if max_rank < k and layout.size * cells > max(MAX_WIDE_CELLS, 2 * problem.X.size):
        raise ValueError(
            f"the covariances of {layout.size:,} fits of {k:,} coefficients to {n_rows:,} rows would take "
            f"{16 * layout.size * cells / 1e9:,.1f} GB, and so few rows cannot determine so many coefficients; "
            "use fewer columns, or jaxreg.scan to test one at a time"
        )
    kept = method.kept_numbers(problem.family, k, max_rank)
    check_room(layout.size, 2 * cells + kept + result_numbers(k), on_host=layout.mode.on_host)
    return max_rank


def tabulate(
    problem: Problem,
    schema: Schema,
    layout: Layout,
    method: Method,
    kind: type[Fit] = Fit,
    *,
    null: bool = True,
    solve: Solve | None = None,
    outliers: Array | None = None,
    retest: Retest | None = None,
) -> Tables:
    """Fit each member and measure its uncertainty.

    Without `null`, no null model is fitted, and its deviance is NaN. `solve` may stand in for the layout's.
    `outliers` (B, n) marks rows to leave out. `retest` says which members' doubtful tests to redo, if any.
    """
    max_rank = checked_rank(problem, layout, method)
    xp = layout.mode.xp
    clusters = method.covariance.codes(problem.weights)
    sample_of = layout.sampler(problem)
    retest = None if problem.firth else retest  # whose own tests suit sparse data

    def measure(near: Linearised, own: Layout, members: Array, intercepts: Array | None) -> _Measured:
        codes = None if clusters is None else own.rows_of(clusters, members, near.sample.y.shape[1])
        figures = method.measure(near, None if intercepts is None else intercepts[members], codes, max_rank)
        return figures, retested(near, figures, method, retest), are_counted(near)

    def in_two_passes(problem: Problem, layout: Layout, wild: Array | None = None) -> _Found:
        def solved(own: Problem, solve: Solve | None = None) -> Solution:
            plainly = layout.solve if solve is None else lambda own: solve(own, layout)
            return plainly(own) if wild is None else solve_without(own, wild, layout, plainly)

        solution = solved(problem, solve)
        fit = Fit.from_solution(solution, problem, replaced(schema, members=None))
        intercepts = xp.full((layout.size, fit.family.n_predictors), np.nan, problem.dtype)
        intercepts = null_intercepts(problem, fit, solved) if null else intercepts

        def work(tile: Problem, members: Array) -> _Measured:
            near = Linearised.at(fit[members], sample_of(tile, method.repeats), max_rank)
            return measure(near, layout, members, intercepts)

        return solution, layout.map(work, problem if wild is None else without(problem, wild))

    def in_one_pass(tile: Problem, members: Array) -> _Found:
        solution, eta, basis = least_squares(sample := sample_of(tile, method.repeats))
        near = Linearised.direct(Fit.from_solution(solution, tile, schema), sample, eta, basis)
        return solution, measure(near, layout, members, None)

    def without(own: Problem, rows: Array) -> Problem:
        return own.replace(weights=xp.where(rows, 0, own.weights))

    if is_direct(problem) and max_rank >= problem.n_coef:
        found = layout.map(in_one_pass, problem)
        if len(pending := np.flatnonzero(found[0].status)):
            put(found, pending, in_two_passes(problem.select(pending), layout.only(pending)))
    elif outliers is not None and not layout.mode.on_host:
        found = in_two_passes(without(problem, outliers), layout)
    else:
        found = in_two_passes(problem, layout)
        # The other members keep their shared weights, which are far faster.
        if outliers is not None and len(pending := np.flatnonzero(outliers.any(1))):
            found, pending = jax.tree.map(np.array, found), np.resize(pending, max(len(pending), 2))  # 1 looks shared
            rest = Stack(len(pending), layout.mode, like=layout.size)
            put(found, pending, in_two_passes(problem.select(pending), rest, outliers[pending]))
    solution, (figures, corrected, counted) = found
    fit = kind.from_solution(solution, problem, schema)
    plain = method.report(fit, figures, corrected, weighted=is_weighted(problem.weights))
    return Tables(**vars(plain), counted=counted, outliers=outliers)
