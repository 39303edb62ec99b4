"""Peers that fit one model."""

import numpy as np

from benchmarks.jobs import TAU, Job, Run, Weights, joined, standardised


def pyqreg(job: Job, weights: Weights, tol: float) -> Run:
    """The interior-point kernel, without the covariance that the public call adds."""
    from pyqreg import QuantReg

    def fit(X: np.ndarray, y: np.ndarray, _: Weights) -> np.ndarray:
        problem = QuantReg(y, X)
        if len(y) < 100_000:  # where its own `fit` changes method
            return problem.fit_ipm(TAU, tol)
        return problem.fit_preproc_ipm(TAU, np.random.default_rng(0), tol)

    return job.loop(fit, weights, ones=True, repeat=True)


def firthmodels(job: Job, weights: Weights, tol: float) -> Run:
    from firthmodels import FirthLogisticRegression

    model = FirthLogisticRegression(gtol=np.inf, xtol=tol)

    def fit(X: np.ndarray, y: np.ndarray, w: Weights) -> np.ndarray:
        model.fit(X, y, sample_weight=w)
        return joined(model.intercept_, model.coef_)

    return job.loop(fit, weights)


def scipy_nnls(job: Job, weights: Weights, tol: float) -> Run:
    from scipy.optimize import nnls

    def fit(X: np.ndarray, y: np.ndarray, _: Weights) -> np.ndarray:
        centre, level = np.ones(len(y)) @ X / len(y), y.mean()  # centring frees the intercept
        slopes = nnls(X - centre, y - level)[0]
        return joined(level - centre @ slopes, slopes)

    return job.loop(fit, weights, repeat=True)


def skglm(job: Job, weights: Weights, tol: float) -> Run:
    import skglm

    sizes, logistic = np.bincount(job.groups), job.model == "lasso-logistic"
    options = {"tol": tol, "fit_intercept": logistic}
    model = {
        "group-lasso": lambda: skglm.GroupLasso(sizes.tolist(), job.alpha, np.sqrt(sizes), **options),
        "lasso": lambda: skglm.Lasso(job.alpha, **options),
        "lasso-logistic": lambda: skglm.SparseLogisticRegression(job.alpha, **options),
    }[job.model]()

    def fit(X: np.ndarray, y: np.ndarray, _: Weights) -> np.ndarray:
        X, coefficients = standardised(X, None)
        level = 0 if logistic else y.mean()
        model.fit(X, y - level)
        return coefficients(level + np.squeeze(model.intercept_), model.coef_.ravel())

    return job.loop(fit, weights, repeat=True)
