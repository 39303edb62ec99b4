"""How often 95% intervals hold the truth, for each scheme on data that it is meant for; and what BCa costs."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import signal, special

import jaxreg
from benchmarks.workloads import WORKLOADS

METHODS = ("percentile", "basic", "normal", "bca")
SLOPES = np.array([0.5, -0.3, 0.0])
N, RESAMPLES = 200, 999
Generator = np.random.Generator


class Dataset(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    family: Any = jaxreg.Gaussian()
    options: dict[str, Any] | None = None
    truth: np.ndarray = SLOPES


def additive(rng: Generator, errors: Callable[[np.ndarray], np.ndarray], family: Any = None) -> Dataset:
    X = rng.normal(size=(N, 3))
    return Dataset(X, X @ SLOPES + errors(X), family or jaxreg.Gaussian())


def uneven(rng: Generator) -> Dataset:
    return additive(rng, lambda X: rng.normal(size=N) * (0.5 + abs(X[:, 0])))


def skewed(rng: Generator) -> Dataset:
    return additive(rng, lambda X: rng.exponential(size=N))


def quantile(rng: Generator) -> Dataset:
    return additive(rng, lambda X: rng.standard_t(3, N), jaxreg.Quantile(0.75))


def counts(rng: Generator) -> Dataset:
    X = rng.normal(size=(N, 3))
    return Dataset(X, rng.poisson(np.exp(X @ SLOPES)), jaxreg.Poisson())


def case_control(rng: Generator) -> Dataset:
    y = np.arange(N) < N // 4
    return Dataset(rng.normal(size=(N, 3)) + np.outer(y, SLOPES), y, jaxreg.Binomial())


def clustered(rng: Generator) -> Dataset:
    clusters = np.arange(400) // 8
    values = rng.normal(size=(400, 4)) + rng.normal(size=(50, 4))[clusters]
    return Dataset(values[:, :3], values[:, :3] @ SLOPES + values[:, 3], options={"clusters": clusters})


def series(rng: Generator) -> Dataset:
    values = signal.lfilter([1], [1, -0.6], rng.normal(size=(550, 4)), axis=0)[50:]
    return Dataset(values[:, :3], values[:, :3] @ SLOPES + values[:, 3])


def sparse_logistic(rng: Generator) -> Dataset:
    X = 1.0 * (np.arange(300)[:, None] // 20 == np.arange(5))
    truth = np.full(5, special.logit(0.1) - special.logit(0.3))
    return Dataset(X, rng.logistic(size=300) < special.logit(0.3) + X @ truth, jaxreg.Binomial(), truth=truth)


CASES = [
    ("pairs", "200 rows, unequal variances", uneven),
    ("bayesian", "The same", uneven),
    ("wild", "The same", uneven),
    ("residual", "200 rows, skewed errors", skewed),
    ("parametric", "200 Poisson counts", counts),
    ("stratified", "Logistic, 50 cases and 150 controls", case_control),
    ("cluster", "50 clusters of 8", clustered),
    ("wild", "The same", clustered),
    ("block", "500 rows, autocorrelated 0.6", series),
    ("pairs", "The 0.75 quantile of 200 rows", quantile),
    ("wild", "The same", quantile),
    ("pairs", "Logistic, five rare levels with two events each", sparse_logistic),
    ("bayesian", "The same", sparse_logistic),
    ("jackknife", "200 rows, unequal variances", uneven),
]


def coverage(scheme: str, simulate: Callable[[Generator], Dataset], n_datasets: int) -> list[float]:
    """Of the slopes, among the datasets that have a fit."""
    rng, covered = np.random.default_rng(0), []
    while len(covered) < n_datasets:
        X, y, family, options, truth = simulate(rng)
        try:
            if scheme == "jackknife":
                intervals = [jaxreg.jackknife(jaxreg.Model(family), X, y).interval()]
            else:
                options = {"scheme": scheme, "n_resamples": RESAMPLES, "key": len(covered), **(options or {})}
                boot = jaxreg.bootstrap(jaxreg.Model(family), X, y, **options)
                intervals = [boot.interval(method=method) for method in METHODS]
        except jaxreg.FitError:
            continue
        covered.append([(ends[1:, 0] <= truth) & (truth <= ends[1:, 1]) for ends in intervals])
    return list(np.mean(covered, (0, 2)))


def cost_of_bca() -> float:
    job = WORKLOADS["boot-logistic"].job("standard")
    model = jaxreg.Model(jaxreg.Binomial())

    def seconds(method: Any) -> float:
        began = time.perf_counter()
        jaxreg.bootstrap(model, job.X, job.y, n_resamples=job.size).interval(method=method)
        return time.perf_counter() - began

    return statistics.median(seconds("bca") / seconds("percentile") for _ in range(9))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.coverage", description=__doc__.replace("%", "%%"))
    parser.add_argument("--datasets", type=int, default=500, help="default: 500")
    n_datasets = parser.parse_args().datasets
    print(f"| Scheme | Data | {' | '.join(METHODS)} |\n{'| --- ' * 6}|")
    for scheme, description, simulate in CASES:
        shares = [f"{100 * share:.1f}" for share in coverage(scheme, simulate, n_datasets)]
        cells = ["", "", *shares, ""] if scheme == "jackknife" else shares
        print(f"| {scheme} | {description} | {' | '.join(cells)} |", flush=True)
    print(f"\nWith BCa intervals, boot-logistic takes {cost_of_bca():.2f} times as long.")


if __name__ == "__main__":
    main()
