"""The workloads: seeded data, with no dependence on the library that fits them."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import numpy as np

Family = Literal["gaussian", "binomial", "poisson"]


@dataclasses.dataclass(frozen=True)
class Job:
    family: Family
    X: np.ndarray  # (n, p) or (B, n, p)
    y: np.ndarray  # (n,) for a bootstrap, or (B, n)
    size: int
    alpha: float = 0.0  # of a lasso on standardised columns

    @property
    def is_bootstrap(self) -> bool:
        return self.y.ndim == 1

    @property
    def shape(self) -> str:
        return f"{self.size:,} of {self.X.shape[-2]:,} x {self.X.shape[-1]}"


@dataclasses.dataclass(frozen=True)
class Workload:
    family: Family
    kind: Literal["bootstrap", "responses", "datasets"]
    rows: int
    columns: int
    size: int
    target: float
    peers: tuple[str, ...]
    alpha: float = 0.0

    def job(self, variant: str) -> Job:
        return VARIANTS[variant](self)

    def simulate(self, *, rows: float = 1, size: float = 1) -> Job:
        rng, n, p, size = np.random.default_rng(0), round(self.rows * rows), self.columns, round(self.size * size)
        X = rng.standard_normal((size, n, p) if self.kind == "datasets" else (n, p))
        for j in range(1, p):  # neighbours have correlation 0.5
            X[..., j] = 0.5 * X[..., j - 1] + 0.75**0.5 * X[..., j]
        coef = rng.standard_normal((1 if self.kind == "bootstrap" else size, p))
        if self.alpha:
            coef *= np.arange(p) % (p // 10) == 0
        else:
            coef *= {"gaussian": 1, "binomial": 0.3, "poisson": 0.5 / p**0.5}[self.family]
        eta = 0.5 + (X @ coef[..., None])[..., 0]
        y = _respond(self.family, eta, rng)
        return Job(self.family, X, y[0] if self.kind == "bootstrap" else y, size, self.alpha)

    def real(self) -> Job:
        """The RAND health data. Many responses or datasets are made by resampling its rows."""
        from statsmodels.datasets import randhie

        values, rng = randhie.load_pandas().data.to_numpy(float), np.random.default_rng(0)
        X, visits = np.ascontiguousarray(values[:, 1:]), values[:, 0]
        y = {"gaussian": np.log1p(visits), "binomial": 1.0 * (visits > 0), "poisson": visits}[self.family]
        if self.kind == "bootstrap":
            return Job(self.family, X, y, self.size, self.alpha / 5)
        rows = rng.integers(len(y), size=(self.size // 8, 2000))
        return Job(self.family, X[rows if self.kind == "datasets" else rows[0]], y[rows], len(rows))


def _respond(family: Family, eta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if family == "gaussian":
        return eta + rng.standard_normal(eta.shape)
    return 1.0 * (rng.poisson(np.exp(eta)) if family == "poisson" else rng.logistic(size=eta.shape) < eta)


VARIANTS: dict[str, Callable[[Workload], Job]] = {
    "standard": Workload.simulate,
    "tenth": lambda workload: workload.simulate(size=0.1),
    "tenfold": lambda workload: workload.simulate(size=10),
    "short": lambda workload: workload.simulate(rows=0.1 if workload.rows >= 2000 else 0.3),
    "long": lambda workload: workload.simulate(rows=10, size=0.25),
    "real": Workload.real,
}

GLM_PEERS = ("scikit-learn", "glmax", "rustystats")
WORKLOADS = {
    "boot-logistic": Workload("binomial", "bootstrap", 5000, 20, 2000, 30, GLM_PEERS),
    "many-responses": Workload("poisson", "responses", 500, 10, 20_000, 20, GLM_PEERS),
    "many-datasets": Workload("poisson", "datasets", 200, 8, 20_000, 4, GLM_PEERS),
    "boot-ols": Workload("gaussian", "bootstrap", 2000, 10, 10_000, 40, ("scikit-learn", "statsmodels")),
    "boot-lasso": Workload("gaussian", "bootstrap", 1000, 100, 1000, 6, ("scikit-learn",), alpha=0.05),
}
