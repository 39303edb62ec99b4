"""Seeded and real data, with no dependence on the library that fits them."""

import json
from pathlib import Path

import numpy as np

from benchmarks.jobs import CLASSES, POWERS, Job, Kind, five_groups

BINARY = ("binomial", "firth", "ridge-logistic", "lasso-logistic")
LOG_LINK = (*POWERS, "negative-binomial")


def simulated(model: str, kind: Kind, n: int, p: int, size: int, alpha: float, trait: str = "") -> Job:
    """A `trait` is "collinear" columns, "dummies" that are rare, or "1% positive"."""
    if kind in ("groups", "genes", "scan"):
        return genes(n, p, size) if kind == "genes" else (groups if kind == "groups" else scan)(model, n, p, size)
    rng, many = np.random.default_rng(0), kind in ("responses", "datasets")
    X = rng.standard_normal((size, n, p) if kind == "datasets" else (n, p))
    correlation = 0.5 + 0.45 * (trait == "collinear")
    for j in range(1, p):
        X[..., j] = correlation * X[..., j - 1] + (1 - correlation**2) ** 0.5 * X[..., j]
    if trait == "dummies":
        X[..., ::2] = rng.random(X[..., ::2].shape) < 0.005
    coef = rng.standard_normal((size if many else CLASSES if model == "multinomial" else 1, p)) * _effects(model, p)
    y = _respond(model, (-5 if trait == "1% positive" else 0.5) + (X @ coef[..., None])[..., 0], rng)
    return Job(model, kind, X, y if many else y[0], size, alpha)


def from_reference(case: Path, model: str, kind: Kind, size: int, alpha: float) -> Job:
    """The columns and the response of one of the tests' reference cases."""
    about = json.loads(case.read_text())
    table = np.genfromtxt(case.with_name(about["data"]), delimiter=",", names=True, deletechars="", replace_space=" ")
    X = np.column_stack([table[name] for name in about["x"]])
    y = table[about["y"]].copy()
    return Job(model, kind, X, y, size, alpha * y.std())


def groups(model: str, n: int, p: int, size: int) -> Job:
    """Log-normal sizes of about `n` on average, from 1 to 100,000, with the rows shuffled. The last column is null."""
    rng = np.random.default_rng(0)
    sizes = np.ceil(rng.lognormal(np.log(n / 2), 1.1, size)).astype(int)
    sizes[:64], sizes[-2:] = np.maximum(sizes[:64], 30), (1, 100_000)  # the first are checked
    job = simulated(model, "single", sizes.sum(), p - 1, size, 0.0)
    X = np.column_stack([job.X, 0.5 * job.X[:, -1] + rng.standard_normal(len(job.y))])
    return Job(model, "groups", X, job.y, size, extra=rng.permutation(np.repeat(np.arange(size), sizes)))


def genes(n: int, p: int, size: int, changed: int = 0, by: float = 2, *, level: float = 4.5, seed: int = 0) -> Job:
    """Dispersions that scatter about a trend in the mean. The last column is the arm, which changes some."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.standard_normal((n, p - 1)), np.arange(n) % 2])
    depth = rng.lognormal(0, 0.25, n)
    means = rng.lognormal(level, 1.8, (size, 1))
    theta = 1 / ((0.08 + 2 / means) * rng.lognormal(0, 0.5, (size, 1)))
    fold = np.log(by) * rng.choice([-1, 1], size) * (np.arange(size) < changed)
    means = means * depth * np.exp(np.column_stack([rng.normal(0, 0.2, (size, p - 1)), fold]) @ X.T)
    return Job("negative-binomial", "genes", X, rng.poisson(rng.gamma(theta, means / theta)), size, extra=depth)


def scan(model: str, n: int, p: int, size: int) -> Job:
    """Null genotypes, of allele frequencies from 1% to 50%."""
    rng = np.random.default_rng(1)
    job = simulated(model, "single", n, p, size, 0.0)
    chance = rng.uniform(0.01, 0.5, size).astype(np.float32)
    doses = np.empty((n, size), np.int8)
    for row in doses:
        row[:] = (rng.random((2, size), np.float32) < chance).sum(0, dtype=np.int8)
    return Job(model, "scan", job.X, job.y, size, extra=doses)


def real(model: str, kind: Kind, size: int, alpha: float) -> Job:
    """The RAND health data. Many responses or datasets are made by resampling its rows."""
    from statsmodels.datasets import randhie

    values = randhie.load_pandas().data.to_numpy(float)
    X = np.ascontiguousarray(values[:, 1:])
    y = _from_visits(model, values[:, 0].copy())
    if kind not in ("responses", "datasets"):
        return Job(model, kind, X, y, size, alpha / 5)
    rows = np.random.default_rng(0).integers(len(y), size=(size // 8, 2000))
    return Job(model, kind, X[rows if kind == "datasets" else rows[0]], y[rows], len(rows))


def _effects(model: str, p: int) -> np.ndarray | float:
    """The typical size of each true coefficient."""
    if model in ("lasso", "elastic-net", "lasso-logistic"):
        return np.arange(p) % max(p // 10, 1) == 0
    if model == "group-lasso":
        return five_groups(p) % 2
    if model in LOG_LINK:
        return 0.5 / p**0.5
    return 0.3 * min(100 / p, 1) if model in (*BINARY, "multinomial") else 1


def _respond(model: str, eta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if model in BINARY:
        return 1.0 * (rng.logistic(size=eta.shape) < eta)
    match model:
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
    return visits if model in LOG_LINK else np.log1p(visits)
