"""Each library's way of doing a job. Imports are local, since every contender has a process to itself.

A contender is built from the job, the resample weights of its first members (None unless it is a bootstrap) and
a tolerance. It returns a function that gives coefficients, intercept first, for the members that it fits.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import Job

Run = Callable[[], np.ndarray]
Weights = np.ndarray | None

LOOPED_MEMBERS = 64
TOLERANCES = tuple(10.0**-digits for digits in range(2, 13))


class Contender(NamedTuple):
    build: Callable[[Job, Weights, float], Run]
    looped: bool  # timed on one thread, and credited with a perfect speed-up on all cores
    tolerances: tuple[float, ...] = TOLERANCES  # the loosest that is accurate enough gets timed


def members(job: Job, weights: Weights) -> Iterator[tuple[np.ndarray, np.ndarray, Weights]]:
    """The first members' X, y and weights. A loop is spared the rows that a resample did not draw."""
    for i in range(min(LOOPED_MEMBERS, job.size)):
        if weights is None:
            yield job.X[i] if job.X.ndim == 3 else job.X, job.y[i], None
        else:
            drawn = np.flatnonzero(weights[i])
            yield job.X[drawn], job.y[drawn], weights[i, drawn]


def with_ones(X: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones((*X.shape[:-1], 1)), X], axis=-1)


def jaxreg_model(job: Job) -> object:
    import jaxreg

    family = {"gaussian": jaxreg.Gaussian, "binomial": jaxreg.Binomial, "poisson": jaxreg.Poisson}[job.family]
    return jaxreg.Model(family(), jaxreg.L1(job.alpha) if job.alpha else None)


def jaxreg_defaults(job: Job, weights: Weights, tol: float) -> Run:
    import jaxreg

    model = jaxreg_model(job)
    if job.is_bootstrap:
        return lambda: jaxreg.bootstrap(model, job.X, job.y, n_resamples=job.size, key=0).fits.params
    return lambda: jaxreg.fit_many(model, job.X, job.y).params


def scikit_learn(job: Job, weights: Weights, tol: float) -> Run:
    from sklearn import linear_model

    def fit(X: np.ndarray, y: np.ndarray, w: Weights) -> np.ndarray:
        centre, scale = 0, np.ones(X.shape[1])
        if job.alpha:
            centre = w @ X / w.sum()
            X = X - centre
            scale = np.sqrt(w @ (X * X) / w.sum())
            X /= scale
            model = linear_model.Lasso(job.alpha, precompute=True, tol=tol, max_iter=100_000, copy_X=False)
        elif job.family == "gaussian":
            model = linear_model.LinearRegression()
        elif job.family == "binomial":
            model = linear_model.LogisticRegression(C=np.inf, solver="newton-cholesky", tol=tol)
        else:
            model = linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky", tol=tol)
        coef = model.fit(X, y, sample_weight=w).coef_.ravel() / scale
        return np.append(model.intercept_ - np.sum(centre * coef), coef)

    warnings.simplefilter("ignore")
    return lambda: np.array([fit(*member) for member in members(job, weights)])


def statsmodels(job: Job, weights: Weights, tol: float) -> Run:
    from statsmodels.regression.linear_model import WLS

    return lambda: np.array([WLS(y, with_ones(X), w).fit().params for X, y, w in members(job, weights)])


def rustystats(job: Job, weights: Weights, tol: float) -> Run:
    from rustystats._rustystats import fit_glm_py as fit  # the kernel, without the dataframe layer

    options = {"tol": tol, "max_iter": 100, "skip_covariance": True}
    return lambda: np.array(
        [fit(y, with_ones(X), job.family, weights=w, **options).params for X, y, w in members(job, weights)]
    )


def glmax(job: Job, weights: Weights, tol: float) -> Run:
    """Under `jax.vmap`, in tiles. It takes no weights, so it gets a resample as repeated rows."""
    import glmax
    import jax

    family = glmax.Binomial() if job.family == "binomial" else glmax.Poisson()
    fitter = glmax.IRLSFitter(tol=tol)
    tile = max(2**20 // job.X.shape[-2] // job.X.shape[-1], 4)
    X, y = with_ones(job.X[:4096] if job.X.ndim == 3 else job.X), job.y
    if weights is not None:
        rows = np.array([np.repeat(np.arange(len(y)), counts.astype(int)) for counts in weights])
        X, y = X[rows], y[rows]
    y = y[:4096]
    tile = min(1 << tile.bit_length() - 1, len(y))
    each = jax.jit(
        jax.vmap(lambda X, y: glmax.fit(family, X, y, fitter=fitter).params.beta, (0 if X.ndim == 3 else None, 0))
    )
    starts = range(0, len(y) - tile + 1, tile)

    def run() -> np.ndarray:
        return np.concatenate([each(X[i : i + tile] if X.ndim == 3 else X, y[i : i + tile]) for i in starts])

    return run


def numpy_loop(job: Job, weights: Weights, tol: float) -> Run:
    """Newton's method as one would write it by hand, with each refit started from the first."""

    def fit(X: np.ndarray, y: np.ndarray, w: Weights, coef: np.ndarray) -> np.ndarray:
        X, w = with_ones(X), np.ones(len(y)) if w is None else w
        if job.family == "poisson" and not coef.any():
            coef = np.append(np.log(w @ y / w.sum()), coef[1:])
        for _ in range(100):
            mean = variance = eta = X @ coef
            if job.family == "binomial":
                mean = 1 / (1 + np.exp(-eta))
                variance = mean * (1 - mean)
            elif job.family == "poisson":
                mean = variance = np.exp(eta)
            weighted = X.T * (w if job.family == "gaussian" else w * variance)
            step = np.linalg.solve(weighted @ X, (w * (y - mean)) @ X)
            coef = coef + step
            if job.family == "gaussian" or np.abs(step).max() < tol:
                break
        return coef

    def run() -> np.ndarray:
        fits, cold = [], np.zeros(job.X.shape[-1] + 1)
        for member in members(job, weights):
            fits.append(fit(*member, fits[0] if fits and job.is_bootstrap else cold))
        return np.array(fits)

    return run


def reference(job: Job, weights: Weights) -> np.ndarray:
    return (scikit_learn(job, weights, 1e-14) if job.alpha else numpy_loop(job, weights, 1e-11))()


CONTENDERS = {
    "jaxreg": Contender(jaxreg_defaults, looped=False, tolerances=(0.0,)),
    "scikit-learn": Contender(scikit_learn, looped=True),
    "statsmodels": Contender(statsmodels, looped=True),
    "rustystats": Contender(rustystats, looped=True),
    "glmax": Contender(glmax, looped=False),
    "NumPy loop": Contender(numpy_loop, looped=True),
}
