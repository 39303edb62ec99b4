"""Seeded and real data, with no dependence on the library that fits them."""

import numpy as np

from benchmarks.jobs import CLASSES, POWERS, Job, Kind, five_groups

BINARY = ("binomial", "firth", "ridge-logistic")
LOG_LINK = (*POWERS, "negative-binomial")


def simulated(model: str, kind: Kind, n: int, p: int, size: int, alpha: float) -> Job:
    rng, many = np.random.default_rng(0), kind in ("responses", "datasets")
    X = rng.standard_normal((size, n, p) if kind == "datasets" else (n, p))
    for j in range(1, p):  # neighbours have correlation 0.5
        X[..., j] = 0.5 * X[..., j - 1] + 0.75**0.5 * X[..., j]
    coef = rng.standard_normal((size if many else CLASSES if model == "multinomial" else 1, p)) * _effects(model, p)
    y = _respond(model, 0.5 + (X @ coef[..., None])[..., 0], rng)
    return Job(model, kind, X, y if many else y[0], size, alpha)


def real(model: str, kind: Kind, size: int, alpha: float) -> Job:
    """The RAND health data. Many responses or datasets are made by resampling its rows."""
    from statsmodels.datasets import randhie

    values = randhie.load_pandas().data.to_numpy(float)
    X, y = np.ascontiguousarray(values[:, 1:]), _from_visits(model, values[:, 0].copy())
    if kind not in ("responses", "datasets"):
        return Job(model, kind, X, y, size, alpha / 5)
    rows = np.random.default_rng(0).integers(len(y), size=(size // 8, 2000))
    return Job(model, kind, X[rows if kind == "datasets" else rows[0]], y[rows], len(rows))


def _effects(model: str, p: int) -> np.ndarray | float:
    """The typical size of each true coefficient."""
    if model == "lasso":
        return np.arange(p) % (p // 10) == 0
    if model == "group-lasso":
        return five_groups(p) % 2
    if model in LOG_LINK:
        return 0.5 / p**0.5
    return 0.3 if model in (*BINARY, "multinomial") else 1


def _respond(model: str, eta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    match model:
        case "binomial" | "firth" | "ridge-logistic":
            return 1.0 * (rng.logistic(size=eta.shape) < eta)
        case "multinomial":
            return (eta + rng.gumbel(size=eta.shape)).argmax(0, keepdims=True)
        case "poisson":
            return 1.0 * rng.poisson(np.exp(eta))
        case "negative-binomial":  # theta 2
            return 1.0 * rng.poisson(rng.gamma(2, np.exp(eta) / 2))
        case "gamma":
            return rng.gamma(2, np.exp(eta) / 2)
        case "inverse-gaussian":
            return rng.wald(np.exp(eta), 4)
        case "tweedie":  # at power 1.5, a Poisson number of exponential claims
            return rng.gamma(rng.poisson(np.exp(eta / 2)), np.exp(eta / 2))
        case "quantile" | "huber":
            return eta + rng.standard_t(3, eta.shape)
        case _:
            return eta + rng.standard_normal(eta.shape)


def _from_visits(model: str, visits: np.ndarray) -> np.ndarray:
    if model in BINARY:
        return 1.0 * (visits > 0)
    if model == "multinomial":
        return np.digitize(visits, [1, 4])
    if model in ("gamma", "inverse-gaussian"):
        return visits + 1
    return visits if model in LOG_LINK else np.log1p(visits)
