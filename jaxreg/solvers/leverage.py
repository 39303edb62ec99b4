"""How far each row draws a least-squares fit towards itself."""

import numpy as np

from jaxreg.arrays import Array, namespace
from jaxreg.design.scaling import standardise
from jaxreg.linalg.roots import root
from jaxreg.solvers import exponents
from jaxreg.solvers.objective.penalised import standard_penalties
from jaxreg.solvers.problem import Problem


def leverages(problem: Problem) -> Array:
    """The diagonal (n,) of the hat matrix of one problem, whose `start` is its solution.

    A ridge term counts, and a column that a lasso has removed does not.
    """
    xp, k = namespace(problem.start), problem.n_columns
    share = (problem.weights / problem.weights.sum()).astype(problem.dtype).T
    features = problem.replace(X=xp.where(share[None] > 0, problem.X, 0).astype(problem.dtype)).expanded()
    columns, scaling = standardise(features, share.T, problem.intercept)
    _, l2 = standard_penalties(problem, scaling, scaling.spread)
    # A trace of a ridge term on every column leaves no direction undetermined.
    ridge = float(np.finfo(problem.dtype).eps) ** exponents.LEVERAGE_RIDGE + (0 if l2 is None else l2[:k].T)
    rows = columns[0].T * (root(share) / ridge**0.5)
    if problem.l1 is not None:
        rows = xp.where((problem.l1[:, :k] > 0) & (problem.start[:, :k] == 0), 0, rows)
    tall = len(rows) >= k
    stacked = xp.concatenate([rows if tall else rows.T, xp.eye(min(rows.shape), dtype=rows.dtype)])
    lengths = xp.square(xp.linalg.qr(stacked)[0]).sum(1)
    return lengths[: len(rows)] if tall else 1 - lengths[k:]
