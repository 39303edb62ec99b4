"""Quantile regression on very many rows, as two fits to a few of them (Portnoy and Koenker, 1997).

The first is to a random sample. The second is to the rows in a band about that fit, and to one more that stands for
the pull of all the others. If each of those has stayed on its side, that is the optimum.
"""

import math
from collections.abc import Callable

import numpy as np

from jaxreg.backend import over_rows
from jaxreg.models.families.robust import Quantile
from jaxreg.solvers.direct import by_gram
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.solvers.shortcuts.lines import Lines

STANDARD_ERRORS = 2.5  # of the first fit, on each side of it
TAIL_ROWS = 20  # of the sample, for each coefficient
LEAST_SAVING = 5
MAX_ROUNDS = 3


def solve_in_a_band(lines: Lines, solve: Callable[[Problem], Solution]) -> Solution | None:
    problem = lines.problem
    assert isinstance(problem.family, Quantile)
    tau, n = problem.family.tau[0], int(np.count_nonzero(problem.weights))
    if not 0 < tau < 1 or LEAST_SAVING * (size := _size(n, problem.n_coef, tau)) > n:
        return None
    rows = lines.standardised()
    columns, y = rows.columns, rows.y[0] - rows.offset
    weights = rows.share * len(y)
    sample = np.sort(np.random.default_rng(0).choice(len(y), size, replace=False))
    basis, kept, sound = by_gram(columns[:, sample].T, weights[sample] / size)
    if not (sound and kept.all() and np.isfinite(y.sum())):
        return None

    def fit(columns: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Standard coefficients, which are NaN if it fails; and the steps."""
        own = {"X": (columns.T @ basis)[None], "y": y[None], "weights": weights[None], "offset": np.zeros((1, size))}
        found = solve(problem.replace(**own, start=np.full_like(problem.start, np.nan), intercept=False))
        return basis @ np.where(found.status | found.null_vector.any(), np.nan, found.coef[0]), found.n_steps

    level = np.quantile(y[sample], tau) * problem.intercept
    first, n_steps = fit(columns[:, sample], y[sample] - level, weights[sample])
    first[0] += level
    residuals = y - first @ columns
    lengths = over_rows(lambda some: _lengths(basis.T @ columns[:, some]), len(y), len(columns))
    distance = abs(residuals) / np.concatenate(lengths)
    for _ in range(MAX_ROUNDS):
        near = np.argpartition(distance, size - 1)[:size]
        if not distance[near[-1]] > 0:  # so many rows lie on the fit that some would be left out
            return None
        duals = np.where(residuals > 0, tau, tau - 1)
        loads = weights * duals
        loads[near := near[:-1]] = 0
        # One row far above the fit, whose loss is that of all the rows left out.
        stand_in, height = columns @ loads / tau, loads @ residuals / tau
        step, more = fit(
            np.column_stack([columns[:, near], stand_in]),
            np.append(residuals[near], height),
            np.append(weights[near], 1),
        )
        left, n_steps = residuals - step @ columns, n_steps + more
        if not (crossed := ~(left * loads >= 0)).any():
            objective = rows.share @ np.maximum(tau * left, (tau - 1) * left)
            return lines.solution(rows.scaling, (first + step)[:, None], objective[None], n_steps)
        distance[crossed] = 0
    return None


def _size(n: int, k: int, tau: float) -> int:
    """The rows of each fit: a power of two, so that few programs serve every n.

    A sample of m rows leaves `n * sqrt(k * tau * (1 - tau) / m)` within one standard error on each side.
    """
    balanced = (2 * STANDARD_ERRORS * n * math.sqrt(k * tau * (1 - tau))) ** (2 / 3)
    return 1 << math.ceil(math.log2(max(balanced, TAIL_ROWS * k / min(tau, 1 - tau))))


def _lengths(columns: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("kn,kn->n", columns, columns))
