"""Tight answers from NumPy and SciPy, each from its model's definition."""

import functools

import numpy as np
from scipy import optimize, special

from benchmarks.contenders import by_hand, gradients, studies, tables
from benchmarks.jobs import CLASSES, EPSILON, POWERS, TAU, Job, Weights, standardised, summing_to_zero, with_ones


def reference(job: Job, weights: Weights) -> np.ndarray:
    if job.kind in tables.KINDS:
        return tables.reference(job)
    if job.kind in studies.KINDS:
        return studies.reference(job)
    if job.kind == "gradient":
        return gradients.by_formula(job)
    if job.model in by_hand.MODELS:
        return by_hand.newton(job, weights, 1e-11)()
    solvers = {"quantile": _linear_program} | dict.fromkeys(("lasso", "group-lasso", "nnls"), _proximal_gradient)

    def fit(X: np.ndarray, y: np.ndarray, w: Weights) -> np.ndarray:
        X, coefficients = standardised(X, w)
        coef = solvers.get(job.model, _root)(job, with_ones(X), y, np.ones(len(y)) if w is None else w)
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
    groups = job.groups if job.model == "group-lasso" else np.arange(X.shape[1] - 1)
    rate = 1 / np.linalg.eigvalsh(gram)[-1]
    thresholds = rate * job.alpha * np.sqrt(np.bincount(groups))
    for _ in range(100_000):
        previous, coef = coef, coef - rate * (gram @ coef - moments)
        if job.model == "nnls":
            coef[1:] = coef[1:].clip(0)
        else:
            coef[1:] *= (1 - thresholds / np.sqrt(np.bincount(groups, coef[1:] ** 2))).clip(0)[groups]
        if np.abs(coef - previous).max() < 1e-14:
            return coef
    raise RuntimeError(f"the {job.model} reference did not converge")


def _root(job: Job, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Solve the score equations. Huber's scale and theta follow the coefficients, as logarithms."""
    k = X.shape[1]
    start = np.zeros((CLASSES - 1) * k if job.model == "multinomial" else k)
    if job.model == "huber":
        start = np.linalg.lstsq(X, y)[0]
    elif job.model in (*POWERS, "negative-binomial"):
        start = np.linalg.lstsq(X, y / y.mean() - 1)[0] / 2
        start[0] = np.log(y.mean())
    if job.model in ("huber", "negative-binomial"):
        start = np.append(start, 0)
    result = optimize.root(functools.partial(_scores, job.model, X, y, w), start, tol=1e-13)
    if not np.abs(result.fun).max() < 1e-11 * w.sum():
        raise RuntimeError(f"the {job.model} reference did not converge")
    return summing_to_zero(result.x.reshape(-1, k)) if job.model == "multinomial" else result.x[:k]


def _scores(model: str, X: np.ndarray, y: np.ndarray, w: np.ndarray, unknowns: np.ndarray) -> np.ndarray:
    k = X.shape[1]
    eta = X @ unknowns[:k]
    match model:
        case "multinomial":
            shares = special.softmax(summing_to_zero(unknowns.reshape(-1, k)) @ X.T, axis=0)
            return (w * (np.eye(CLASSES)[:, y] - shares) @ X)[1:].ravel()
        case "firth":
            mean = special.expit(eta)
            weighted = X.T * (w * mean * (1 - mean))
            leverage = (X.T * (np.linalg.inv(weighted @ X) @ weighted)).sum(0)
            return (w * (y - mean) + leverage * (0.5 - mean)) @ X
        case "huber":
            clipped = ((y - eta) / np.exp(unknowns[k])).clip(-EPSILON, EPSILON)
            return np.append(w * clipped @ X, w @ (clipped**2 - 1))
        case "negative-binomial":
            mean, theta = np.exp(eta), np.exp(unknowns[k])
            residual = (y - mean) / (theta + mean)
            in_theta = special.digamma(y + theta) - special.digamma(theta) - np.log1p(mean / theta) - residual
            # Times theta squared, or an infinite theta would pass for a root.
            return np.append(theta * w * residual @ X, theta**2 * w @ in_theta)
        case _:
            return w * (y - np.exp(eta)) * np.exp((1 - POWERS[model]) * eta) @ X
