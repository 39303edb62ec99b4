"""Which short cut, if any, solves one problem."""

from collections.abc import Callable

import numpy as np

from jaxreg.backend import MIN_LARGE_CELLS
from jaxreg.models.families.robust import Quantile
from jaxreg.solvers.host.gram import Moments
from jaxreg.solvers.host.gram_lasso import MARGIN, exactly
from jaxreg.solvers.host.path_problem import EPS, PathProblem, is_open, penalty
from jaxreg.solvers.host.quantile_band import solve_in_a_band
from jaxreg.solvers.host.ridge_svd import is_uniform
from jaxreg.solvers.host.working_set import follow
from jaxreg.solvers.problem import Problem, Solution

MAX_DENSE_COLUMNS = 300  # beyond which a lasso's Gram matrix costs more than its working set
MIN_BLAS_COLUMNS = 100  # beyond which BLAS, which knows that a Hessian is symmetric, outruns compiled code
LEAST_OBJECTIVE = 1e-5  # of the response's mean square. Below it, the sums have lost too many of its digits


def has_short_cut(problem: Problem) -> bool:
    suited = problem.family.quadratic or _by_rows(problem) or _by_working_set(problem)
    return (suited or _by_band(problem)) and is_open(problem)


def solve_alone(problem: Problem, otherwise: Callable[[Problem], Solution]) -> Solution | None:
    """None unless it is settled. `otherwise` solves a smaller problem that this one may be reduced to."""
    if not (problem.weights.min() >= 0 and problem.weights.any()):
        return None
    with np.errstate(all="ignore"):
        if problem.features is not None:
            X = problem.replace(X=np.asarray(problem.X, float), intercept=False).design().mT
            problem = problem.replace(X=X, features=None, origin=None)
        lines, solution = PathProblem(problem, np.ones((1, 1, 1))), None
        if _by_rows(problem):
            solution = _in_the_row_space(lines, otherwise)
        elif _by_moments(problem):
            solution = _from_moments(lines)
        elif _by_band(problem):
            solution = solve_in_a_band(lines, otherwise)
        if (solution is None or solution.status[0]) and _by_working_set(problem):
            solution = follow(lines)
    return None if solution is None or solution.status[0] else solution


def _is_wide(problem: Problem) -> bool:
    return problem.n_columns > 1.25 * problem.n_rows + 16


def _by_rows(problem: Problem) -> bool:
    return _is_wide(problem) and is_uniform(problem) and problem.bounds is None


def _by_band(problem: Problem) -> bool:
    free = problem.l1 is None and problem.l2 is None and problem.bounds is None
    return isinstance(problem.family, Quantile) and free and problem.X.size >= MIN_LARGE_CELLS


def _by_moments(problem: Problem) -> bool:
    regular = not _is_wide(problem) if problem.l2 is not None else problem.n_columns <= problem.n_rows
    return (
        problem.family.quadratic
        and regular
        and (problem.n_columns <= MAX_DENSE_COLUMNS or not _by_working_set(problem))
    )


def _by_working_set(problem: Problem) -> bool:
    large = MIN_BLAS_COLUMNS < problem.n_columns < problem.n_rows and problem.X.size >= MIN_LARGE_CELLS
    once = problem.incidental and problem.n_columns < problem.n_rows
    smooth = (large or once) and not (problem.family.quadratic or problem.firth)
    return (problem.l1 is not None or smooth) and problem.bounds is None and problem.family.regular


def _from_moments(lines: PathProblem) -> Solution | None:
    if (gram := Moments(lines.problem).gram(lines)) is None or (solution := exactly(gram)) is None:
        return None
    if solution.objective[0] > LEAST_OBJECTIVE * gram.squares[0] or solution.status[0]:
        return solution
    # The fit is nearly exact, so its residuals give the objective.
    rows, standard = lines.standardised(), gram.scaling.from_user(solution.coef.T)
    l1, l2 = lines.strengths(gram.scaling)
    residuals = rows.y - rows.offset - standard.T @ rows.columns
    loss = np.square(residuals) @ rows.share / 2
    return solution._replace(objective=loss + penalty(standard.T, l1[:, 0], l2[:, 0]))


def _in_the_row_space(lines: PathProblem, solve: Callable[[Problem], Solution]) -> Solution | None:
    """A ridge fit lies in the span of the rows. So it is the fit to n columns whose rows have the same products."""
    from scipy.linalg import lapack  # slow to import

    problem = lines.problem
    rows = lines.standardised()
    first = int(lines.problem.intercept)
    n = problem.n_rows
    n_classes = problem.family.n_predictors
    kept = np.flatnonzero(problem.weights[0])
    ridge = lines.strengths(rows.scaling)[1][first : problem.n_columns]
    unit = np.where(constant := rows.scaling.constant[first:], 0, ridge**-0.5)
    columns = rows.columns[first:]
    columns *= unit
    factor, order, rank, _ = lapack.dpstrf((columns.T @ columns).T, lower=1, overwrite_a=True)
    # Rounding must be far below the least pivot; and if more were cut off than centring explains, below the ridge, 1.
    least = min(factor[rank - 1, rank - 1] ** 2, np.inf if rank >= len(kept) - first else 1)
    if not (rank and MARGIN * EPS * factor[0, 0] ** 2 < lines.tol[0] * least):
        return None
    factor, order, X = np.tril(factor)[:, :rank], order - 1, np.zeros((1, n, n))
    X[0, kept[order], :rank] = factor
    l2 = np.tile(np.arange(first + n) >= first, n_classes)[None].astype(float)
    if (found := solve(problem.replace(X=X, l2=l2, start=np.nan * l2, standardize=False))).status[0]:
        return None
    coef = found.coef.reshape(n_classes, -1).T
    dual = np.zeros((len(kept), n_classes))
    dual[order[:rank]] = lapack.dtrtrs(factor[:rank], coef[first : first + rank], lower=1, trans=1)[0]
    standard = np.vstack([coef[:first], unit * (columns @ dual)]).T.reshape(-1, 1)
    null_vector = lines.null_vector(rows.scaling).T if constant.any() else np.zeros_like(standard.T)
    return found._replace(coef=rows.scaling.to_user(standard).T, null_vector=null_vector, direction=0 * null_vector)
