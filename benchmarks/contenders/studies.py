"""Whole studies: sweeps, paths, cross-validation, inference and diagnostics. Each has its reference here.

A sweep returns the first replicates' predictions, a path its coefficients, and a cross-validation its folds' losses.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.jobs import Job, Run, Weights, standardised

KINDS = ("sweep", "path", "cv", "infer", "diagnose")
DEGREES = range(1, 13)
TEST_ROWS = np.linspace(-0.9, 0.9, 100)
CHECKED_WORLDS = 25
FOLDS = 5


def with_jaxreg(job: Job) -> Run:
    import jaxreg

    if job.kind in ("infer", "diagnose"):
        return _statistics(job)
    if job.kind == "sweep":
        world = _world(job)
        options = {"degrees": DEGREES, "n_replicates": job.size // len(DEGREES)}
        return lambda: np.vstack(
            [
                split.curves[:CHECKED_WORLDS]
                for split in jaxreg.bias_variance(jaxreg.Model(), world, TEST_ROWS, **options)
            ]
        )
    lasso = jaxreg.Model(penalty=jaxreg.L1(1.0), standardize=job.kind == "path")  # the peers scale no fold
    if job.kind == "path":
        return lambda: jaxreg.path(lasso, job.X, job.y, n_alphas=job.size, min_ratio=0.01).fits.params
    labels = np.arange(len(job.y)) % FOLDS
    if job.model == "lasso":
        options = {"folds": labels, "n_alphas": job.size, "min_ratio": 1e-3}
        return lambda: jaxreg.cross_validate(lasso, job.X, job.y, **options).fold_scores
    model = jaxreg.Model(jaxreg.Binomial(), jaxreg.L2(1.0), standardize=False)
    alphas = 1 / (np.logspace(-4, 4, job.size) * (labels > 0).sum())
    return lambda: jaxreg.cross_validate(model, job.X, job.y, folds=labels, alphas=alphas).fold_scores


def reference(job: Job) -> np.ndarray:
    if job.kind == "sweep":
        worlds = _first_worlds(job)
        return np.array([np.polynomial.Chebyshev.fit(x, y, degree)(TEST_ROWS) for degree in DEGREES for x, y in worlds])
    if job.kind == "cv":
        return (lasso_cv if job.model == "lasso" else logistic_cv)(job, None, 1e-13)()
    from scipy.interpolate import make_interp_spline
    from sklearn.linear_model import lars_path

    def exactly(X: np.ndarray, y: np.ndarray, alphas: np.ndarray) -> np.ndarray:
        knots, _, coef = lars_path(X, y, method="lasso", alpha_min=0.9 * alphas[-1], max_iter=10**5)
        return make_interp_spline(-knots, coef.T, k=1)(-alphas)

    return _path(job, exactly)()


def pipeline(job: Job, weights: Weights, tol: float) -> Run:
    from sklearn import linear_model, preprocessing
    from sklearn.pipeline import make_pipeline

    worlds = _first_worlds(job)
    models = [make_pipeline(preprocessing.PolynomialFeatures(d), linear_model.LinearRegression(tol=0)) for d in DEGREES]
    return lambda: np.array(
        [model.fit(x[:, None], y).predict(TEST_ROWS[:, None]) for model in models for x, y in worlds]
    )


def lasso_path(job: Job, weights: Weights, tol: float) -> Run:
    from sklearn import linear_model

    return _path(job, lambda X, y, alphas: linear_model.lasso_path(X, y, alphas=alphas, tol=tol, max_iter=10**6)[1].T)


def adelie(job: Job, weights: Weights, tol: float) -> Run:
    import adelie

    threads = 1 if "OMP_NUM_THREADS" in os.environ else os.cpu_count()
    options = {"tol": tol, "early_exit": False, "progress_bar": False, "n_threads": threads, "max_iters": 10**7}
    return _path(
        job, lambda X, y, alphas: adelie.grpnet(X, adelie.glm.gaussian(y), lmda_path=alphas, **options).betas.toarray()
    )


def lasso_cv(job: Job, weights: Weights, tol: float, n_jobs: int = 1) -> Run:
    from sklearn import linear_model, model_selection

    folds = model_selection.PredefinedSplit(np.arange(len(job.y)) % FOLDS)
    model = linear_model.LassoCV(alphas=job.size, eps=1e-3, cv=folds, tol=tol, n_jobs=n_jobs, max_iter=10**5)
    return lambda: model.fit(job.X, job.y).mse_path_ / 2


def logistic_cv(job: Job, weights: Weights, tol: float, solver: str = "newton-cholesky", n_jobs: int = 1) -> Run:
    import joblib
    from sklearn import linear_model, model_selection

    folds = model_selection.PredefinedSplit(np.arange(len(job.y)) % FOLDS)
    options = {"scoring": "neg_log_loss", "l1_ratios": (0,), "use_legacy_attributes": False, "max_iter": 1000}
    model = linear_model.LogisticRegressionCV(Cs=job.size, cv=folds, tol=tol, solver=solver, n_jobs=n_jobs, **options)
    joblib.parallel_config("threading")  # idle processes would keep this one alive for minutes
    return lambda: -model.fit(job.X, job.y).scores_[:, 0].T


def _path(job: Job, solve: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]) -> Run:
    """`solve` gets standard columns in Fortran's order, which are made beforehand."""
    X, coefficients = standardised(job.X, None)
    X, y = np.asfortranarray(X), job.y - job.y.mean()
    alphas = np.abs(y @ X).max() / len(y) * np.geomspace(1, 0.01, job.size)
    return lambda: coefficients(np.full(job.size, job.y.mean()), solve(X, y, alphas))


def _world(job: Job) -> Callable:
    import jax.numpy as jnp

    import jaxreg

    return jaxreg.World(lambda x: jnp.sin(3 * x), jaxreg.worlds.uniform(len(job.y)), noise=0.09)


def _first_worlds(job: Job) -> np.ndarray:
    """(worlds, 2, n), as `bias_variance` draws them."""
    import jax

    def draw(i: jax.Array) -> jax.Array:
        return jax.numpy.stack(_world(job)(jax.random.fold_in(jax.random.key(0), i)))

    return np.asarray(jax.jit(jax.vmap(draw))(np.arange(CHECKED_WORLDS)), float)


def _statistics(job: Job) -> Run:
    import jaxreg

    model = jaxreg.Model(jaxreg.Poisson() if job.model == "poisson" else jaxreg.Gaussian())

    def infer() -> np.ndarray:
        table = jaxreg.infer(model, job.X, job.y)
        return np.array([table.se, table.pvalues + 1, np.diff(table.interval())[:, 0] + 0 * (table.aic + table.r2)])

    def diagnose() -> np.ndarray:
        report = jaxreg.diagnose(model, job.X, job.y)
        return np.array([report.leverage, report.cooks_distance])

    return infer if job.kind == "infer" else diagnose


def statsmodels(job: Job, weights: Weights, tol: float) -> Run:
    """Its results are lazy, so it is asked for what jaxreg gives; but for no VIFs, each of which costs it a fit."""
    import statsmodels.api as sm

    design, linear = job.design, job.model == "gaussian"

    def fit() -> Any:
        return sm.OLS(job.y, design).fit() if linear else sm.GLM(job.y, design, sm.families.Poisson()).fit(tol=tol)

    def infer() -> np.ndarray:
        result = fit()
        figures = result.aic + (result.rsquared if linear else result.null_deviance)
        return np.array([result.bse, result.pvalues + 1, np.diff(result.conf_int())[:, 0] + 0 * figures])

    def diagnose() -> np.ndarray:
        result = fit()
        if linear:
            sm.stats.linear_reset(result), sm.stats.het_breuschpagan(result.resid, design)
            sm.stats.durbin_watson(result.resid), sm.stats.jarque_bera(result.resid)
        influence = result.get_influence()
        return np.array([influence.hat_matrix_diag, influence.cooks_distance[0]])

    return infer if job.kind == "infer" else diagnose
