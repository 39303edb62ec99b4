"""A wide ridge fit, solved in the span of its rows."""

from collections.abc import Callable

import numpy as np

from jaxreg.solvers.host.path_problem import EPS, PathProblem
from jaxreg.solvers.precision import GRAM_SAFETY
from jaxreg.solvers.problem import Problem, Solution


def solve(path: PathProblem, smaller: Callable[[Problem], Solution]) -> Solution | None:
    """A ridge fit lies in the span of the rows. So it is the fit to n columns whose rows have the same products."""
    from scipy.linalg import lapack  # slow to import

    problem, data = path.problem, path.standardised()
    first, n, n_classes = int(problem.intercept), problem.n_rows, problem.family.n_predictors
    kept = np.flatnonzero(problem.weights[0])
    ridge = path.strengths(data.scaling)[1][first : problem.n_columns]
    unit = np.where(constant := data.scaling.constant[first:], 0, ridge**-0.5)
    columns = data.columns[first:]
    columns *= unit
    factor, order, rank, _ = lapack.dpstrf((columns.T @ columns).T, lower=1, overwrite_a=True)
    # Rounding must be far below the least pivot; and if more were cut off than centring explains, below the ridge, 1.
    least = min(factor[rank - 1, rank - 1] ** 2, np.inf if rank >= len(kept) - first else 1)
    if not (rank and GRAM_SAFETY * EPS * factor[0, 0] ** 2 < path.tol[0] * least):
        return None
    factor, order, X = np.tril(factor)[:, :rank], order - 1, np.zeros((1, n, n))
    X[0, kept[order], :rank] = factor
    l2 = np.tile(np.arange(first + n) >= first, n_classes)[None].astype(float)
    if (found := smaller(problem.replace(X=X, l2=l2, start=np.nan * l2, standardize=False))).status[0]:
        return None
    coef = found.coef.reshape(n_classes, -1).T
    dual = np.zeros((len(kept), n_classes))
    dual[order[:rank]] = lapack.dtrtrs(factor[:rank], coef[first : first + rank], lower=1, trans=1)[0]
    standard = np.vstack([coef[:first], unit * (columns @ dual)]).T.reshape(-1, 1)
    null_vector = path.null_vector(data.scaling).T if constant.any() else np.zeros_like(standard.T)
    return found._replace(coef=data.scaling.to_user(standard).T, null_vector=null_vector, direction=0 * null_vector)
