"""A bootstrap and a bias-variance study on real data: `python -m jaxreg.demo`."""

import importlib.util
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from jaxreg.data import rand_health
from jaxreg.text import table

N_RESAMPLES = 1000
N_SURVEYS, SURVEY_SIZE = 500, 2000
DEGREES = range(6)
PICTURE = "jaxreg_demo.png"


def bootstrap_visits(X: np.ndarray, visits: np.ndarray, names: tuple[str, ...]) -> jaxreg.Bootstrap:
    print(f"Poisson regression of doctor visits on {len(visits):,} rows of the RAND Health Insurance Experiment")
    print("(public domain; collected by the RAND Corporation, in Cameron and Trivedi's extract)\n")
    began = time.perf_counter()
    boot = jaxreg.bootstrap(jaxreg.Model(jaxreg.Poisson()), X, visits, n_resamples=N_RESAMPLES, key=0)
    seconds = time.perf_counter() - began

    lower, upper = boot.interval(0.95).T
    print(table(("intercept", *names), {"coef": boot.fit.params, "se": boot.se, "2.5%": lower, "97.5%": upper}))
    print(f"\n{N_RESAMPLES:,} refits, {boot.n_failed} failed, in {seconds:.2f} s")
    return boot


def sweep_degrees(diseases: np.ndarray, visits: np.ndarray) -> jaxreg.Sweep:
    """Treat the data as a whole population, in which the true mean at each level of disease is known."""
    _, level, people = np.unique(diseases, return_inverse=True, return_counts=True)
    mean = np.bincount(level, visits) / people
    noise = np.bincount(level, (visits - mean[level]) ** 2) / people

    def survey(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = jax.random.randint(key, (SURVEY_SIZE,), 0, len(visits))
        return jnp.asarray(diseases)[rows], jnp.asarray(visits)[rows]

    test = np.argsort(diseases)[5::10]
    X_test, truth, noise = diseases[test], mean[level[test]], noise[level[test]]
    sweep = jaxreg.bias_variance(
        jaxreg.Model(), survey, X_test, truth, noise=noise, degrees=DEGREES, n_replicates=N_SURVEYS
    )
    print(f"\nVisits as a polynomial in chronic disease, fitted to {N_SURVEYS:,} surveys of {SURVEY_SIZE:,} rows")
    print(sweep)
    return sweep


def save_picture(boot: jaxreg.Bootstrap, names: tuple[str, ...], sweep: jaxreg.Sweep) -> None:
    from matplotlib.figure import Figure

    from jaxreg import plot

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot.intervals(boot, ax=left).set(title="Log rate ratios", yticklabels=names)
    right.plot(DEGREES, sweep.average.bias2 + sweep.average.variance, "k--", label="Error beyond noise")
    plot.bias_variance(sweep, ax=right).set(title="Bias and variance", yscale="log", ylim=(3e-3, 50))
    figure.savefig(PICTURE, dpi=120)
    print(f"\nSaved {PICTURE}")


def main() -> None:
    X, visits, names = rand_health()
    boot = bootstrap_visits(X, visits, names)
    sweep = sweep_degrees(X[:, names.index("disea")], visits)
    if importlib.util.find_spec("matplotlib"):
        save_picture(boot, names, sweep)


if __name__ == "__main__":
    main()
