"""Quantile regression on very many rows, as two fits to a few of them (Portnoy and Koenker, 1997).

The first is to a random sample. The second is to the rows in a band about that fit, and to one more that stands for
the gradient of all the others. If each of those has stayed on its side, that is the optimum.
"""

import math
from collections.abc import Callable

import numpy as np

from jaxreg.arrays import Array
from jaxreg.linalg.blocks import over_rows
from jaxreg.models.families.robust import Quantile
from jaxreg.solvers.host.path_problem import PathProblem
from jaxreg.solvers.normal_equations import by_gram
from jaxreg.solvers.problem import Problem, Solution

STANDARD_ERRORS = 2.5  # of the first fit, on each side of it
TAIL_ROWS = 20  # of the sample, for each coefficient
LEAST_SAVING = 5
MAX_ROUNDS = 3
FAR = 1e3  # times the band's width


def solve(path: PathProblem, smaller: Callable[[Problem], Solution]) -> Solution | None:
    problem = path.problem
    assert isinstance(problem.family, Quantile)
    tau, n = np.asarray(problem.family.tau)[0], int(np.count_nonzero(problem.weights))
    if not 0 < tau < 1 or LEAST_SAVING * (size := _size(n, problem.n_coef, tau)) > n:
        return None
    data = path.standardised()
    columns, y = data.columns, data.y[0] - data.offset
    weights = data.norm_weights * len(y)
    sample = np.sort(np.random.default_rng(0).choice(len(y), size, replace=False))
    basis, kept, reliable = by_gram(columns[:, sample].T, weights[sample] / size)
    if not (reliable and kept.all() and np.isfinite(y.sum())):
        return None

    def fit(design: Array, response: Array, own_weights: Array) -> tuple[np.ndarray, Array] | None:
        """Return the standard coefficients and the number of steps."""
        few = problem.replace(
            X=(design.T @ basis)[None],
            y=response[None],
            weights=own_weights[None],
            offset=np.zeros((1, size)),
            start=np.full_like(problem.start, np.nan),
            intercept=False,
            automatic=False,  # which rules out a band within the band
        )
        found = smaller(few)
        return None if found.status[0] or found.null_vector.any() else (basis @ found.coef[0], found.n_steps)

    level = np.quantile(y[sample], tau) * problem.intercept
    if not (found := fit(columns[:, sample], y[sample] - level, weights[sample])):
        return None
    first, n_steps = found
    first[0] += level
    residuals = y - first @ columns
    lengths = over_rows(lambda some: _lengths(basis.T @ columns[:, some]), len(y), len(columns))
    distance = abs(residuals) / np.concatenate(lengths)

    for _ in range(MAX_ROUNDS):
        order = np.argpartition(distance, size - 1)
        near, next_nearest = order[: size - 1], order[size - 1]
        if not distance[next_nearest] > 0:  # so many rows lie on the fit that some would be left out
            return None
        loads = weights * np.where(residuals > 0, tau, tau - 1)
        loads[near] = 0
        # The last row has the gradient of all those left out. It need only stay above the fit, so it is clipped.
        stand_in, reach = columns @ loads / tau, FAR * abs(residuals[near]).max()
        height = loads @ np.clip(residuals, -reach, reach) / tau
        design = np.column_stack([columns[:, near], stand_in])
        if not (found := fit(design, np.append(residuals[near], height), np.append(weights[near], 1))):
            return None
        step, n_steps = found[0], n_steps + found[1]
        left = residuals - step @ columns
        if not (crossed := left * loads < 0).any() and step @ stand_in < height / 2:
            objective = data.norm_weights @ np.maximum(tau * left, (tau - 1) * left)
            return path.solution(data.scaling, (first + step)[:, None], objective[None], n_steps)
        distance[crossed] = 0
    return None


def _size(n: int, k: int, tau: float) -> int:
    """Count the rows of each fit. It is a power of two, so that few programs serve every n.

    A sample of m rows leaves `n * sqrt(k * tau * (1 - tau) / m)` within one standard error on each side.
    """
    balanced = (2 * STANDARD_ERRORS * n * math.sqrt(k * tau * (1 - tau))) ** (2 / 3)
    return 1 << math.ceil(math.log2(max(balanced, TAIL_ROWS * k / min(tau, 1 - tau))))


def _lengths(columns: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("kn,kn->n", columns, columns))
