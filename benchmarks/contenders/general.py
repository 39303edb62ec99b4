"""Peers that fit several of the models."""

from typing import Any

import numpy as np

from benchmarks.jobs import (
    CLASSES,
    EPSILON,
    POWERS,
    TAU,
    Job,
    Run,
    Weights,
    joined,
    repeated,
    standardised,
    summing_to_zero,
    with_ones,
)


def scikit_learn(job: Job, weights: Weights, tol: float, solver: str = "newton-cholesky", library: Any = None) -> Run:
    """Or a `library` that has the same estimators."""
    from sklearn import linear_model

    linear_model = library or linear_model
    n, p = job.X.shape[-2:]
    match job.model:
        case "gaussian" | "nnls":
            model = linear_model.LinearRegression(positive=job.model == "nnls")
        case "ridge":
            model = linear_model.Ridge(job.alpha * n, copy_X=False)
        case "lasso" | "elastic-net":
            options = {"precompute": n > p, "tol": tol, "max_iter": 100_000, "copy_X": False}
            model = linear_model.ElasticNet(job.alpha, l1_ratio=1 if job.model == "lasso" else 0.5, **options)
        case "ridge-logistic":
            model = linear_model.LogisticRegression(C=1 / (job.alpha * n), solver=solver, tol=tol, max_iter=10_000)
        case "binomial" | "multinomial":
            model = linear_model.LogisticRegression(C=np.inf, solver=solver, tol=tol, max_iter=10_000)
        case "huber":
            model = linear_model.HuberRegressor(alpha=0, epsilon=EPSILON, tol=tol, max_iter=1000)
        case "poisson":
            model = linear_model.PoissonRegressor(alpha=0, solver=solver, tol=tol)
        case "gamma":
            model = linear_model.GammaRegressor(alpha=0, solver=solver, tol=tol)
        case _:
            model = linear_model.TweedieRegressor(power=POWERS[job.model], link="log", alpha=0, solver=solver, tol=tol)

    def fit(X: np.ndarray, y: np.ndarray, w: Weights) -> np.ndarray:
        X, coefficients = standardised(X, w) if job.alpha else (X, joined)
        model.fit(X, y, sample_weight=w)
        return coefficients(model.intercept_, model.coef_.squeeze())

    return job.loop(fit, weights)


def statsmodels(job: Job, weights: Weights, tol: float) -> Run:
    import statsmodels.api as sm

    counts = {"method": "newton", "tol": tol, "disp": False, "skip_hessian": True}
    fit = {
        "gaussian": lambda X, y, w: (sm.OLS(y, X) if w is None else sm.WLS(y, X, w)).fit().params,
        "binomial": lambda X, y, _: sm.Logit(y, X, check_rank=False).fit(**counts).params,
        "poisson": lambda X, y, _: sm.Poisson(y, X, check_rank=False).fit(**counts).params,
        "negative-binomial": lambda X, y, _: sm.NegativeBinomial(y, X, check_rank=False).fit(**counts).params[:-1],
        "quantile": lambda X, y, _: sm.QuantReg(y, X).fit(TAU, p_tol=tol).params,
    }[job.model]
    return job.loop(fit, weights, ones=True, repeat=job.model != "gaussian")


def rustystats(job: Job, weights: Weights, tol: float) -> Run:
    """The kernels, without the dataframe layer."""
    from rustystats import _rustystats as kernels

    options = {"tol": tol, "max_iter": 100}
    family = {"family": job.model}
    if job.model in ("tweedie", "inverse-gaussian"):
        family = {"family": "tweedie", "var_power": POWERS[job.model], "allow_extended_tweedie": True}

    def fit(X: np.ndarray, y: np.ndarray, w: Weights) -> np.ndarray:
        if job.model == "negative-binomial":
            return kernels.fit_negbinomial_py(y, X, weights=w, theta_tol=tol, **options)[0].params
        if job.model == "multinomial":
            result = kernels.fit_multinomial_py(y, X, CLASSES, 0, weights=w, skip_covariance=True, **options)
            return summing_to_zero(result.params)
        return kernels.fit_glm_py(y, X, weights=w, skip_covariance=True, **family, **options).params

    return job.loop(fit, weights, ones=True)


def rustystats_api(job: Job, weights: Weights, tol: float) -> Run:
    """A single fit by the public call, on a dataframe made beforehand."""
    import polars
    import rustystats

    columns = {f"x{j}": column for j, column in enumerate(job.X.T)}
    frame = polars.DataFrame({"y": job.y, **columns})
    terms = {name: {"type": "linear"} for name in columns}
    options = {"tol": tol, "compute_covariance": False}
    return lambda: rustystats.glm_dict("y", terms, frame, family=job.model).fit(**options).params[None]


def glmax(job: Job, weights: Weights, tol: float) -> Run:
    """Under `jax.vmap`, in tiles. It takes no weights, so it gets a resample as repeated rows."""
    import glmax
    import jax

    family = glmax.Binomial() if job.model == "binomial" else glmax.Poisson()
    fitter = glmax.IRLSFitter(tol=tol)
    tile = max(2**20 // job.X.shape[-2] // job.X.shape[-1], 4)
    X, y = with_ones(job.X[:4096] if job.X.ndim == 3 else job.X), job.y
    if weights is not None:
        rows = np.array([repeated(counts) for counts in weights])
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
