"""How far each row draws a least-squares fit towards itself."""

import numpy as np

from jaxreg.arrays import Array, namespace
from jaxreg.solvers.problem import Problem


def leverages(problem: Problem) -> Array:
    """The diagonal (n,) of the hat matrix of one problem, whose `start` is its solution.

    A ridge term counts, and a column that a lasso has removed does not.
    """
    xp, k = namespace(problem.start), problem.n_columns
    share = (problem.weights / problem.weights.sum()).astype(problem.dtype).T
    rows = problem.replace(X=xp.where(share[None] > 0, problem.X, 0).astype(problem.dtype)).design()[0].T
    centred = rows - rows[xp.argmax(share)][None]
    centred = centred - (share * centred).sum(0, keepdims=True)
    if problem.intercept:
        rows = xp.concatenate([rows[:, :1], centred[:, 1:]], axis=1)
    variance, square = ((share * xp.square(each)).sum(0, keepdims=True) for each in (centred, rows))

    # A trace of a ridge term on every column leaves no direction undetermined.
    ridge = float(np.finfo(problem.dtype).eps) ** 1.25 * xp.where(square > 0, square, 1)
    if problem.l2 is not None:
        ridge = ridge + problem.l2[:, :k] * (variance if problem.standardize else 1)
    rows = rows * xp.sqrt(xp.where(share > 0, share, 1) / ridge) * (share > 0).astype(share.dtype)
    if problem.l1 is not None:
        rows = xp.where((problem.l1[:, :k] > 0) & (problem.start[:, :k] == 0), 0, rows)
    tall = len(rows) >= k
    stacked = xp.concatenate([rows if tall else rows.T, xp.eye(min(rows.shape), dtype=rows.dtype)])
    lengths = xp.square(xp.linalg.qr(stacked)[0]).sum(1)
    return lengths[: len(rows)] if tall else 1 - lengths[k:]
