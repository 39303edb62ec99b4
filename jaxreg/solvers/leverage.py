"""How far each row draws a least-squares fit towards itself."""

import numpy as np

from jaxreg.arrays import Array, Float, namespace
from jaxreg.solvers import exponents
from jaxreg.solvers.problem import Problem


def leverages(problem: Problem) -> Float[Array, " n"]:
    """Return the diagonal of the hat matrix of one problem, whose `start` is its solution.

    A ridge term counts, and a column that a lasso has removed does not.
    """
    xp, k = namespace(problem.start), problem.n_columns
    weights = (problem.weights / problem.weights.sum()).astype(problem.dtype).T
    rows = problem.replace(X=xp.where(weights[None] > 0, problem.X, 0).astype(problem.dtype)).design()[0].T
    centred = rows - rows[xp.argmax(weights)][None]
    centred = centred - (weights * centred).sum(0, keepdims=True)
    if problem.intercept:
        rows = xp.concatenate([rows[:, :1], centred[:, 1:]], axis=1)
    variance, square = ((weights * xp.square(each)).sum(0, keepdims=True) for each in (centred, rows))

    # A trace of a ridge term on every column leaves no direction undetermined.
    ridge = float(np.finfo(problem.dtype).eps) ** exponents.LEVERAGE_RIDGE * xp.where(square > 0, square, 1)
    if problem.l2 is not None:
        ridge = ridge + problem.l2[:, :k] * (variance if problem.standardize else 1)
    rows = rows * xp.sqrt(xp.where(weights > 0, weights, 1) / ridge) * (weights > 0).astype(weights.dtype)
    if problem.l1 is not None:
        rows = xp.where((problem.l1[:, :k] > 0) & (problem.start[:, :k] == 0), 0, rows)
    tall = len(rows) >= k
    stacked = xp.concatenate([rows if tall else rows.T, xp.eye(min(rows.shape), dtype=rows.dtype)])
    lengths = xp.square(xp.linalg.qr(stacked)[0]).sum(1)
    return lengths[: len(rows)] if tall else 1 - lengths[k:]
