"""Tight answers from NumPy and SciPy, each from its model's definition."""

import numpy as np
from scipy import optimize

from benchmarks.contenders import by_hand, gradients, studies, tables
from benchmarks.jobs import EPSILON, TAU, Job, Weights, standardised, with_ones


def reference(job: Job, weights: Weights) -> np.ndarray:
    if job.kind in tables.KINDS:
        return tables.reference(job)
    if job.kind in studies.KINDS:
        return studies.reference(job)
    if job.kind == "gradient":
        return gradients.by_formula(job)
    if job.model in by_hand.MODELS:
        return by_hand.newton(job, weights, 1e-11)()
    solve = {"quantile": _linear_program, "lasso": _proximal_gradient, "huber": _huber}[job.model]

    def fit(X: np.ndarray, y: np.ndarray, w: Weights) -> np.ndarray:
        X, coefficients = standardised(X, w)
        coef = solve(job, with_ones(X), y, np.ones(len(y)) if w is None else w)
        return coefficients(coef[..., 0], coef[..., 1:])

    return job.loop(fit, weights)()


def _linear_program(job: Job, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    """The dual, which has one constraint a column: its multipliers are the coefficients."""
    bounds = np.outer(w, [TAU - 1, TAU])
    tight = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10, "presolve": False}
    result = optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(X.shape[1]), bounds=bounds, method="highs-ipm", options=tight)
    return -result.eqlin.marginals


def _proximal_gradient(job: Job, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    weighted = X.T * w / w.sum()
    gram, moments, coef = weighted @ X, weighted @ y, np.zeros(X.shape[1])
    rate = 1 / np.linalg.eigvalsh(gram)[-1]
    for _ in range(100_000):
        previous, coef = coef, coef - rate * (gram @ coef - moments)
        coef[1:] -= coef[1:].clip(-rate * job.alpha, rate * job.alpha)
        if np.abs(coef - previous).max() < 1e-14:
            return coef
    raise RuntimeError(f"the {job.model} reference did not converge")


def _huber(job: Job, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Solve the score equations. The logarithm of the scale follows the coefficients."""

    def scores(unknowns: np.ndarray) -> np.ndarray:
        clipped = ((y - X @ unknowns[:-1]) / np.exp(unknowns[-1])).clip(-EPSILON, EPSILON)
        return np.append(w * clipped @ X, w @ (clipped**2 - 1))

    result = optimize.root(scores, np.append(np.linalg.lstsq(X, y)[0], 0), tol=1e-13)
    if not np.abs(result.fun).max() < 1e-11 * w.sum():
        raise RuntimeError("the Huber reference did not converge")
    return result.x[:-1]
