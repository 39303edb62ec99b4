"""How often 95% intervals hold the truth, for each scheme on data that it is meant for; and what BCa costs."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import signal, special

import jaxreg
from benchmarks.workloads import WORKLOADS
from jaxreg import Model

SLOPES = np.array([0.5, -0.3, 0.0])
N, RESAMPLES = 200, 399
Generator = np.random.Generator


class Dataset(NamedTuple):
    """What is judged is the first slope, or else the `statistic`, or the prediction band at `new` rows (X, y)."""

    X: np.ndarray
    y: np.ndarray
    model: Model = Model()
    options: dict[str, Any] | None = None
    truth: float = SLOPES[0]
    statistic: Callable[[jaxreg.Fit], Any] | None = None
    new: tuple[np.ndarray, np.ndarray] | None = None


def additive(rng: Generator, errors: Callable[[np.ndarray], np.ndarray], family: Any = None, n: int = N) -> Dataset:
    X = rng.normal(size=(n, 3))
    return Dataset(X, X @ SLOPES + errors(X), Model(family or jaxreg.Gaussian()))


def uneven(rng: Generator, n: int = N) -> Dataset:
    return additive(rng, lambda X: rng.normal(size=n) * (0.5 + abs(X[:, 0])), n=n)


def skewed(rng: Generator, n: int = N) -> Dataset:
    return additive(rng, lambda X: rng.exponential(size=n), n=n)


def lognormal_intercept(rng: Generator, n: int) -> Dataset:
    data = additive(rng, lambda X: rng.lognormal(size=n), n=n)
    return data._replace(truth=np.exp(0.5), statistic=lambda fits: fits.intercept)


def normal_intercept(rng: Generator, n: int) -> Dataset:
    return additive(rng, lambda X: rng.normal(size=n), n=n)._replace(truth=0, statistic=lambda fits: fits.intercept)


def mixed(rng: Generator, family: Any, count: int) -> Dataset:
    """A lognormal effect for each of so many clusters of 120 rows, or for each row. Proportions are of 30 trials."""
    X, clusters = rng.normal(size=(120, 3)), np.arange(120) % count
    eta, options = X @ SLOPES + 0.6 * rng.normal(size=count)[clusters], {"clusters": clusters} if count < 120 else {}
    if isinstance(family, jaxreg.Binomial):
        y, options = rng.binomial(30, special.expit(eta)) / 30, options | {"weights": np.full(120, 30)}
    else:
        y = rng.gamma(10, np.exp(eta)) if isinstance(family, jaxreg.Gamma) else rng.poisson(np.exp(3 + eta))
    return Dataset(X, y, Model(family), options)


def predicted(rng: Generator, simulate: Callable[[Generator], Dataset]) -> Dataset:
    """The new rows are those of a second dataset, and so lie in new clusters."""
    return simulate(rng)._replace(new=simulate(rng)[:2])


def gamma(rng: Generator, n: int) -> Dataset:
    X = rng.normal(size=(n, 3))
    return Dataset(X, rng.gamma(3, np.exp(X @ SLOPES)), Model(jaxreg.Gamma()))


def quantile(rng: Generator) -> Dataset:
    return additive(rng, lambda X: rng.standard_t(3, N), jaxreg.Quantile(0.75))


def counts(rng: Generator) -> Dataset:
    X = rng.normal(size=(N, 3))
    return Dataset(X, rng.poisson(np.exp(X @ SLOPES)), Model(jaxreg.Poisson()))


def case_control(rng: Generator) -> Dataset:
    y = np.arange(N) < N // 4
    return Dataset(rng.normal(size=(N, 3)) + np.outer(y, SLOPES), y, Model(jaxreg.Binomial()))


def rare_level(rng: Generator) -> Dataset:
    X = np.column_stack([np.arange(N) < 3, rng.normal(size=(N, 2))])
    return Dataset(X, X @ SLOPES + rng.normal(size=N))


def sparse_logistic(rng: Generator) -> Dataset:
    X = 1.0 * (np.arange(N)[:, None] // 20 == np.arange(3))
    truth = special.logit(0.1) - special.logit(0.3)
    y = rng.logistic(size=N) < special.logit(0.3) + truth * X.sum(1)
    return Dataset(X, y, Model(jaxreg.Binomial()), truth=truth)


def series(rng: Generator, n: int, *, mean: bool = False) -> Dataset:
    values = signal.lfilter([1], [1, -0.6], rng.normal(size=(n + 50, 4)), axis=0)[50:]
    data = Dataset(values[:, :3], values[:, :3] @ SLOPES + values[:, 3])
    return data._replace(truth=0, statistic=lambda fits: fits.intercept) if mean else data


def shrunken(rng: Generator, penalty: Any, n: int = N, p: int = 3) -> Dataset:
    """The design is taken as fixed, so the truth is the penalised fit to its noiseless responses."""
    X, model = rng.normal(size=(n, p)), Model(penalty=penalty)
    mean = X[:, :3] @ SLOPES
    return Dataset(X, mean + rng.normal(size=n), model, truth=jaxreg.fit(model, X, mean).coef[0])


def clustered(rng: Generator, sizes: list[int], treated: int = 0, between: bool = False, spread: float = 1) -> Dataset:
    """Half of the variance of each column, and of the errors, is shared within a cluster.

    The first column may instead vary only `between` clusters, or mark the first few as `treated`, and those have errors
    of this `spread`.
    """
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    shared = rng.normal(size=(len(sizes), 4))[clusters]
    values = (rng.normal(size=shared.shape) + shared) / 2**0.5
    if treated or between:
        values[:, 0] = clusters < treated if treated else shared[:, 0]
    errors = values[:, 3] * np.where(clusters < treated, spread, 1)
    return Dataset(values[:, :3], values[:, :3] @ SLOPES + errors, options={"clusters": clusters})


def one_large(rng: Generator) -> Dataset:
    """The clusters' effects are too weak to detect, and yet are most of the variance of the treatment's."""
    data = clustered(rng, [400] + [5] * 19, treated=2)
    errors = rng.normal(size=495) + 0.3 * rng.normal(size=20)[(data.options or {})["clusters"]]
    return data._replace(y=data.X @ SLOPES + errors)


def six(rng: Generator, kind: str = "") -> Dataset:
    """Six clusters of 20 rows, for other families, penalties and statistics."""
    data = clustered(rng, [20] * 6)
    eta = data.X @ SLOPES
    errors = data.y - eta
    changes: dict[str, dict[str, Any]] = {
        "": {},
        "logistic": {"y": special.logit(special.ndtr(errors)) < eta, "model": Model(jaxreg.Binomial())},
        "poisson": {"y": rng.poisson(np.exp(eta + 0.7 * errors)), "model": Model(jaxreg.Poisson())},
        "huber": {"model": Model(jaxreg.Huber())},
        "quantile": {"model": Model(jaxreg.Quantile(0.75))},
        "ridge": {"model": Model(penalty=jaxreg.L2(0.3)), "truth": SLOPES[0] / 1.3},
        "lasso": {"model": Model(penalty=jaxreg.L1(0.1)), "truth": SLOPES[0] - 0.1},
        "ratio": {"statistic": lambda fits: fits.coef[:, 1] / (1 + fits.coef[:, 0]), "truth": -0.2},
    }
    return data._replace(**changes[kind])


Simulate = Callable[[Generator], Dataset]
ALL = ("cluster", "wild", "bayesian")
FITTED = ("residual", "wild", "parametric")
HALF = [57] + [3] * 19
CASES: list[tuple[str, Simulate, tuple[str, ...]]] = [
    ("6 clusters", six, (*ALL, "jackknife")),
    ("12 clusters", partial(clustered, sizes=[10] * 12), ALL),
    ("40 clusters", partial(clustered, sizes=[3] * 40), ALL),
    ("6 clusters, x constant in each", partial(clustered, sizes=[20] * 6, between=True), ALL),
    ("20 clusters, one with half the rows", partial(clustered, sizes=HALF), (*ALL, "jackknife")),
    ("2 treated clusters of 20", partial(clustered, sizes=[6] * 20, treated=2), (*ALL, "jackknife")),
    ("3 of 40, with twice the spread", partial(clustered, sizes=[3] * 40, treated=3, spread=2), ALL),
    ("400 rows and 19 clusters of 5, 2 treated", one_large, ALL),
    ("6 clusters, logistic", partial(six, kind="logistic"), ("cluster", "bayesian")),
    ("6 clusters, Poisson", partial(six, kind="poisson"), ("cluster", "bayesian")),
    ("6 clusters, Huber", partial(six, kind="huber"), ("cluster", "wild")),
    ("6 clusters, the 0.75 quantile", partial(six, kind="quantile"), (*ALL, "jackknife")),
    ("6 clusters, ridge", partial(six, kind="ridge"), ALL),
    ("6 clusters, lasso", partial(six, kind="lasso"), ALL),
    ("6 clusters, a ratio of slopes", partial(six, kind="ratio"), ("cluster", "wild")),
    ("A series of 200, autocorrelated 0.6", partial(series, n=N), ("block",)),
    ("A series of 50", partial(series, n=50), ("block",)),
    ("Its intercept", partial(series, n=50, mean=True), ("block",)),
    ("200 rows, unequal variances", uneven, ("pairs", "bayesian", "wild", "jackknife")),
    ("50 rows, unequal variances", partial(uneven, n=50), ("pairs", "bayesian", "wild")),
    ("A level of 3 rows", rare_level, ("pairs", "bayesian", "wild", "jackknife")),
    ("200 rows, skewed errors", skewed, ("residual",)),
    ("8 rows, skewed errors", partial(skewed, n=8), ("residual",)),
    ("The intercept of 10 rows, lognormal errors", partial(lognormal_intercept, n=10), ("residual",)),
    ("The intercept of 10 rows, normal errors", partial(normal_intercept, n=10), ("residual",)),
    ("The intercept of 25 rows, lognormal errors", partial(lognormal_intercept, n=25), ("residual",)),
    ("200 Poisson counts", counts, ("parametric",)),
    ("Logistic, 50 cases and 150 controls", case_control, ("stratified",)),
    ("Logistic, levels with two events each", sparse_logistic, ("pairs", "bayesian")),
    ("The 0.75 quantile of 200 rows", quantile, ("pairs", "wild")),
    ("Lasso, for a slope that it nearly drops", partial(shrunken, penalty=jaxreg.L1(0.45)), FITTED),
    ("Ridge, 50 rows and 45 columns", partial(shrunken, penalty=jaxreg.L2(0.1), n=50, p=45), FITTED),
    (
        "New responses, 12 rows, skewed errors",
        partial(predicted, simulate=partial(skewed, n=12)),
        ("pairs", "residual"),
    ),
    ("New responses, 12 gamma rows", partial(predicted, simulate=partial(gamma, n=12)), ("parametric",)),
    ("New responses, 6 clusters", partial(predicted, simulate=six), ("cluster",)),
    ("New responses, 3 clusters", partial(predicted, simulate=partial(clustered, sizes=[40] * 3)), ("cluster",)),
    *(
        (f"New {name}", partial(predicted, simulate=partial(mixed, family=family, count=count)), (scheme,))
        for name, family, count, scheme in (
            ("counts, 6 clusters", jaxreg.Poisson(), 6, "cluster"),
            ("counts, 20 clusters", jaxreg.Poisson(), 20, "cluster"),
            ("counts, 20 clusters, negative binomial", jaxreg.NegativeBinomial(), 20, "cluster"),
            ("counts, overdispersed rows", jaxreg.Poisson(), 120, "pairs"),
            ("proportions, 20 clusters", jaxreg.Binomial(), 20, "cluster"),
            ("gamma responses, 6 clusters", jaxreg.Gamma(), 6, "cluster"),
        )
    ),
]


def coverage(scheme: str, simulate: Simulate, n_datasets: int) -> list[float]:
    """The default interval's coverage, its median width over the ideal, and the percentile interval's coverage.

    The ideal is the fixed width that would cover 95% of the time. A dataset that has no fit is drawn again.
    """
    rng, found = np.random.default_rng(0), []
    while len(found) < n_datasets:
        X, y, model, options, truth, statistic, new = simulate(rng)
        try:
            if scheme == "jackknife":
                jack = jaxreg.jackknife(model, X, y, **options or {})
                values = [jack.fit.coef[0], *jack.interval()[1], np.nan, np.nan]
            else:
                options = {"scheme": scheme, "n_resamples": RESAMPLES, "key": len(found), **(options or {})}
                boot, place = jaxreg.bootstrap(model, X, y, **options), () if statistic else 1
                if new:  # each of whose responses is a truth of its own
                    middle = boot.fit.predict(new[0])
                    ends = boot.band(new[0], kind="prediction", weights=options.get("weights")).T
                    values, truth = [middle, *ends, *np.nan * ends], new[1]
                else:
                    usual = boot.summary(statistic, vectorized=True)
                    plain = boot.interval(method="percentile", statistic=statistic, vectorized=True)
                    values = [usual.estimate[place], *usual.interval[place], *plain[place]]
        except jaxreg.FitError:
            continue
        found.append(np.array(values) - truth)
    errors, lower, upper, plain_lower, plain_upper = np.swapaxes(found, 0, 1)
    width = np.median(upper - lower) / (2 * np.quantile(abs(errors), 0.95))
    return [np.mean((lower <= 0) & (upper >= 0)), width, np.mean((plain_lower <= 0) & (plain_upper >= 0))]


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
    parser.add_argument("--only", nargs="+", default=[], help="the data whose descriptions hold one of these texts")
    arguments = parser.parse_args()
    print(f"| Data | Scheme | Default | Width | Percentile |\n{'| --- ' * 5}|")
    for description, simulate, schemes in CASES:
        if arguments.only and not any(text in description for text in arguments.only):
            continue
        for scheme in schemes:
            usual, width, plain = coverage(scheme, simulate, arguments.datasets)
            last = "" if scheme == "jackknife" or description.startswith("New") else f"{100 * plain:.1f}"
            label = description * (scheme == schemes[0])
            print(f"| {label} | {scheme} | {100 * usual:.1f} | {width:.2f} | {last} |", flush=True)
    if not arguments.only:
        print(f"\nWith BCa intervals, boot-logistic takes {cost_of_bca():.2f} times as long.")


if __name__ == "__main__":
    main()
