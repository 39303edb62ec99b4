"""What a competent person would write in NumPy."""

import numpy as np

from benchmarks.jobs import Job, Run, Weights

MODELS = ("gaussian", "binomial", "poisson")


def newton(job: Job, weights: Weights, tol: float) -> Run:
    """Newton's method as one would write it by hand, with each refit started from the first."""

    def fit(X: np.ndarray, y: np.ndarray, w: Weights, coef: np.ndarray) -> np.ndarray:
        w = np.ones(len(y)) if w is None else w
        if job.model == "poisson" and not coef.any():
            coef = np.append(np.log(w @ y / w.sum()), coef[1:])
        for _ in range(100):
            mean = variance = eta = X @ coef
            if job.model == "binomial":
                mean = 1 / (1 + np.exp(-eta))
                variance = mean * (1 - mean)
            elif job.model == "poisson":
                mean = variance = np.exp(eta)
            weighted = X.T * (w if job.model == "gaussian" else w * variance)
            step = np.linalg.solve(weighted @ X, (w * (y - mean)) @ X)
            coef = coef + step
            if job.model == "gaussian" or np.abs(step).max() < tol:
                break
        return coef

    def run() -> np.ndarray:
        fits, cold = [], np.zeros(job.X.shape[-1] + 1)
        for member in job.members(weights, ones=True):
            fits.append(fit(*member, fits[0] if fits and job.kind == "bootstrap" else cold))
        return np.array(fits)

    return run
