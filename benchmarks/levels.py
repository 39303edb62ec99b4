"""How often `infer`'s default tests reject a true null at 5%, on designs that are hard for them; and their power.

Power is against an effect of three standard deviations of the estimate, at which an exact z test has 85%.
`python -m benchmarks.levels [replicates] [words in a design's name]`.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import signal, special, stats

import jaxreg
from jaxreg import Model

N = 240  # rows, for most designs, which so share their compiled programs
Draw = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]


class Design(NamedTuple):
    """`draw` gives X (B, n, p) and y (B, n), on which the first `tested` columns have no effect."""

    model: Model
    draw: Draw
    options: dict[str, Any]
    tested: int = 1


def log_cosh(prediction: Any, target: Any) -> Any:
    return jnp.logaddexp(prediction - target, target - prediction)


FAMILIES = {
    "least squares": jaxreg.Gaussian(),
    "Poisson": jaxreg.Poisson(),
    "logistic": jaxreg.Binomial(),
    "gamma": jaxreg.Gamma(),
    "multinomial": jaxreg.Multinomial(3),
    "Huber": jaxreg.Huber(),
    "median": jaxreg.Quantile(),
    "log-cosh": jaxreg.Custom(log_cosh),
}


def respond(family: str, rng: np.random.Generator, shift: np.ndarray) -> np.ndarray:
    if family == "Poisson":
        return 1.0 * rng.poisson(np.exp(1 + shift / 2))
    if family == "gamma":
        return rng.gamma(3, np.exp(shift / 2))
    if family in ("logistic", "multinomial"):
        chosen = 1.0 * (rng.random(shift.shape) < special.expit(shift))
        return chosen if family == "logistic" else np.where(rng.random(shift.shape) < 0.3, 2, chosen)
    return shift + rng.normal(size=shift.shape)


def clustered(
    sizes: list[int],
    treated: int = 0,
    family: str = "least squares",
    tested: int = 1,
    spread: float = 0.7,
    **options: Any,
) -> Design:
    """The first column is constant within clusters: a dummy for the first few, or else normal."""
    clusters = np.repeat(np.arange(len(sizes)), sizes)

    def draw(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        X = rng.normal(size=(size, len(clusters), tested + 1))
        X[..., :-1] = (
            (clusters < treated)[:, None] if treated else rng.normal(size=(size, len(sizes), tested))[:, clusters]
        )
        X[..., 1:-1] += rng.normal(size=X[..., 1:-1].shape)
        return X, respond(family, rng, spread * rng.normal(size=(size, len(sizes)))[:, clusters])

    return Design(Model(FAMILIES[family]), draw, {"clusters": clusters, **options}, tested)


def panel(firms: int, years: int, spread: float) -> Design:
    ways = np.divmod(np.arange(firms * years), years)

    def draw(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = rng.normal(size=(2, size, firms * years)) + spread * sum(
            rng.normal(size=(2, size, way.max() + 1))[..., way] for way in ways
        )
        return x[..., None], y

    return Design(Model(), draw, {"clusters": list(ways)})


def independent(
    family: Any,
    column: str | int,
    spread: Callable = np.ones_like,
    n: int = N,
    errors: Any = stats.norm,
    **options: Any,
) -> Design:
    """The tested column is "normal", "lognormal", or a dummy for so many rows. The `spread` is a function of it."""

    def draw(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        X = rng.normal(size=(size, n, 2))
        X[..., 0] = (
            np.arange(n) < column
            if isinstance(column, int)
            else np.exp(X[..., 0])
            if column == "lognormal"
            else X[..., 0]
        )
        centre = errors.ppf(family.tau) if isinstance(family, jaxreg.Quantile) else 0
        return X, spread(X[..., 0]) * (errors.rvs(size=(size, n), random_state=rng) - centre)

    return Design(Model(family), draw, options)


def series(n: int, persistence: float, trend: bool = False) -> Design:
    def draw(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = signal.lfilter([1], [1, -persistence], rng.normal(size=(2, size, n + 200)))[..., 200:]
        return (0 * x + np.arange(n) if trend else x)[..., None], y

    return Design(Model(), draw, {"cov": "newey-west"})


def wrong_mean(**options: Any) -> Design:
    def draw(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        X = rng.normal(size=(size, N, 2))
        return X, rng.gamma(3, np.exp(-(X[..., 0] ** 2) / 2))

    return Design(Model(jaxreg.Gamma()), draw, options)


def rare_events(n: int, carriers: int, chance: float, tested: int = 1) -> Design:
    def draw(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        X = rng.normal(size=(size, n, 2))
        X[..., 0] = np.arange(n) < carriers
        return X, 1.0 * (rng.random((size, n)) < chance)

    return Design(Model(jaxreg.Binomial(), jaxreg.Firth()), draw, {}, tested)


def overdispersed(n: int, mean: float, theta: float, p: int = 1, tested: int = 1, spread: float = 0) -> Design:
    """The first column is a dummy for half of the rows. Their exposures are lognormal, of this `spread`."""
    exposure = np.exp(spread * np.random.default_rng(1).normal(size=n))

    def draw(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        X = rng.normal(size=(size, n, p))
        X[..., 0] = np.arange(n) % 2
        return X, 1.0 * rng.poisson(mean * exposure * rng.gamma(theta, 1 / theta, (size, n)))

    return Design(Model(jaxreg.NegativeBinomial()), draw, {"exposure": exposure, "moderate": False}, tested)


def five_times(x: np.ndarray) -> np.ndarray:
    return 1 + 4 * x


HUBER, MEDIAN, UPPER = jaxreg.Huber(), jaxreg.Quantile(), jaxreg.Quantile(0.9)
quantile = functools.partial(independent, UPPER)
DESIGNS = {
    "3 treated clusters of 40": clustered([6] * 40, 3),
    "2 treated clusters of 20": clustered([12] * 20, 2),
    "1 treated cluster of 20": clustered([12] * 20, 1),
    "1 treated cluster of 2": clustered([120] * 2, 1),
    "one cluster of 20 holds half the rows": clustered([190] + [10] * 19),
    "the same, with 10 treated": clustered([190] + [10] * 19, 10),
    "the same, with 4 treated and a weak effect": clustered([190] + [10] * 19, 4, spread=0.3),
    "the same, with 2 treated": clustered([190] + [10] * 19, 2),
    "one cluster of 20 holds half the rows, 3 slopes jointly": clustered([190] + [10] * 19, tested=3),
    **{
        f"one cluster of 400 and 19 of 5, 2 treated, {effect} effect": clustered([400] + [5] * 19, 2, spread=spread)
        for effect, spread in (("no", 0), ("a weak", 0.2), ("a moderate", 0.35), ("a strong", 1))
    },
    "one cluster of 400 and 19 of 5, 5 treated, a weak effect": clustered([400] + [5] * 19, 5, spread=0.2),
    "one cluster of 400 and 19 single rows, 2 treated": clustered([400] + [1] * 19, 2, spread=2),
    "Poisson, one cluster of 400 and 19 of 5, 2 treated": clustered([400] + [5] * 19, 2, "Poisson", spread=0.35),
    "clusters of 1 to 20 rows, 4 treated": clustered(list(range(20, 0, -1)), 4),
    "12 clusters, lognormal weights": clustered([20] * 12, weights=stats.lognorm.ppf(np.arange(0.5, N) / N, 1)),
    "40 clusters": clustered([6] * 40),
    "3 slopes jointly, 3 clusters": clustered([80] * 3, tested=3),
    "3 slopes jointly, 12 clusters": clustered([20] * 12, tested=3),
    "5 slopes jointly, 40 clusters": clustered([6] * 40, tested=5),
    **{
        f"{family}, {name}": clustered(sizes, treated, family)
        for family in list(FAMILIES)[1:]
        for name, sizes, treated in (
            ("6 clusters", [40] * 6, 0),
            ("3 treated clusters of 40", [6] * 40, 3),
            ("one cluster of 21 holds half the rows, 10 treated", [120] + [6] * 20, 10),
        )
    },
    "two ways, 30 by 8": panel(30, 8, 1),
    "two ways, 30 by 8, independent rows": panel(30, 8, 0),
    "HC3, a level of one row": independent(jaxreg.Gaussian(), 1, cov="HC3"),
    "robust, a level of three rows with five times the spread": independent(
        jaxreg.Gaussian(), 3, five_times, cov="robust"
    ),
    "Huber, normal x": independent(HUBER, "normal"),
    **{f"Huber, a level of {rows}": independent(HUBER, rows) for rows in (1, 2, 3, 6)},
    "Huber, a level of 3, t(2) errors": independent(HUBER, 3, errors=stats.t(2)),
    "Huber, a level of 10 with five times the spread": independent(HUBER, 10, five_times),
    "Huber, spread proportional to a lognormal x": independent(HUBER, "lognormal", abs),
    "Huber, 20 rows": independent(HUBER, "normal", n=20),
    **{f"log-cosh, a level of {rows}": independent(FAMILIES["log-cosh"], rows) for rows in (1, 3)},
    "0.9 quantile, normal x": quantile("normal"),
    "0.9 quantile, a 10% dummy with five times the spread": quantile(N // 10, five_times),
    "0.9 quantile, that dummy in 1,000 rows": quantile(100, five_times, 1000),
    "0.9 quantile, that dummy in 1,000 rows with exponential errors": quantile(100, five_times, 1000, stats.expon),
    "0.9 quantile, spread proportional to a lognormal x": quantile("lognormal", abs),
    "0.9 quantile, a level of 3": quantile(3),
    "0.99 quantile, 1,000 rows": independent(jaxreg.Quantile(0.99), "normal", n=1000),
    "0.95 quantile, t(2) errors": independent(jaxreg.Quantile(0.95), "normal", errors=stats.t(2)),
    "median, normal x": independent(MEDIAN, "normal"),
    "median, 20 rows": independent(MEDIAN, "normal", n=20),
    "median of counts, two arms": independent(MEDIAN, N // 2, errors=stats.poisson(2.7)),
    "median of counts, normal x": independent(MEDIAN, "normal", errors=stats.poisson(20)),
    **{
        f"Newey-West, {n} rows, autocorrelation {own}": series(n, own)
        for n, own in ((30, 0), (30, 0.7), (100, 0.5), (100, 0.9), (N, 0), (N, 0.95))
    },
    "Newey-West, a trend in 100 rows, autocorrelation 0.7": series(100, 0.7, trend=True),
    "gamma, a wrong mean, robust": wrong_mean(cov="robust"),
    "gamma, a wrong mean, 40 clusters": wrong_mean(clusters=np.arange(N) // 6),
    **{f"negative binomial, {n} rows": overdispersed(n, 20, 2) for n in (6, 10, 30, N)},
    "negative binomial, 10 rows, theta 0.5": overdispersed(10, 20, 0.5),
    "negative binomial, 10 rows, mean 3": overdispersed(10, 3, 2),
    "negative binomial, 30 rows, unequal exposures": overdispersed(30, 3, 10, spread=2),
    "negative binomial, 30 rows, 8 columns": overdispersed(30, 20, 2, 8),
    "negative binomial, 30 rows, 8 slopes jointly": overdispersed(30, 20, 2, 8, 8),
    "Firth, 24 carriers and 5% cases": rare_events(N, 24, 0.05),
    "Firth, 5 carriers and 30% cases": rare_events(N, 5, 0.3),
    "Firth, 2 slopes jointly, 5% cases": rare_events(N, 24, 0.05, tested=2),
}


def study(design: Design, replicates: int) -> tuple[float, float, float]:
    """The share of replicates that have a test; and of those, the shares that reject a true null and a false one."""
    X, y = design.draw(np.random.default_rng(0), replicates)
    tables = jaxreg.infer_many(design.model, X, y, **design.options)
    classes = isinstance(design.model.family, jaxreg.Multinomial)
    names = [f"{'1: ' * classes}x{place}" for place in range(design.tested)]
    estimates = tables.fit.coef[tables.fit.ok, 1] if classes else tables.fit.coef[tables.fit.ok]
    shift = np.r_[-3 * estimates[:, 0].std(), np.zeros(design.tested - 1)]
    null, false = (tables.wald(names, value).pvalue for value in (0, shift))
    tested = np.isfinite(null)
    return tested.mean(), (null < 0.05).sum() / max(tested.sum(), 1), (false < 0.05).sum() / max(tested.sum(), 1)


def main(replicates: int, words: list[str]) -> None:
    print("| Design | Tested | Level | Power |\n| --- | --- | --- | --- |")
    for name, design in DESIGNS.items():
        if not words or any(word in name for word in words):
            tested, level, power = study(design, replicates)
            print(
                f"| {name} | {tested:.0%} | " + (f"{level:.1%} | {power:.0%} |" if tested else "NaN | NaN |"),
                flush=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000, sys.argv[2:])
