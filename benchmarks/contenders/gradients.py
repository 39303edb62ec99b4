"""The gradient of a held-out loss through a batch of weighted ridge logistic fits, in each fit's alpha and weights.

The held-out rows are X's first thousand, with the opposite labels, so that the gradient is far from zero.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.jobs import Job, Run, Weights

HELD_OUT = 1000
PEER_TILE = 16


def by_formula(job: Job) -> np.ndarray:
    from scipy.special import expit

    X = job.design
    y = job.y
    ridge = np.append(0, np.ones(job.X.shape[1]))
    gradients = []
    for w in _weights(job)[: job.checked]:
        share, coef = w / w.sum(), np.zeros(len(ridge))
        for _ in range(12):
            mean = expit(X @ coef)
            hessian = (X.T * share * mean * (1 - mean)) @ X + np.diag(job.alpha * ridge)
            coef -= np.linalg.solve(hessian, share * (mean - y) @ X + job.alpha * ridge * coef)
        pull = -np.linalg.solve(hessian, (mean - 1 + y)[:HELD_OUT] @ X[:HELD_OUT] / len(X[:HELD_OUT]))
        by_row = (mean - y) * (X @ pull)
        gradients.append(np.append(pull @ (ridge * coef), (by_row - share @ by_row) / w.sum()))
    return np.array(gradients)


def with_jaxreg(job: Job) -> Run:
    import jaxreg

    def fit(alphas: Any, weights: Any) -> Any:
        model = jaxreg.Model(jaxreg.Binomial(), jaxreg.L2(alphas), standardize=False)
        return jaxreg.fit_many(model, job.X, job.y, weights=weights).params

    return _differentiated(job, fit, job.size)


def jaxopt(job: Job, weights: Weights, tol: float) -> Run:
    import jax
    import jaxopt

    solve = jaxopt.linear_solve.solve_cholesky
    solver = jaxopt.LBFGS(_objective(job), tol=tol, implicit_diff_solve=solve, linesearch="backtracking")
    start = np.zeros(job.design.shape[1])
    return _differentiated(job, jax.vmap(lambda *numbers: solver.run(start, numbers).params), PEER_TILE)


def optimistix(job: Job, weights: Weights, tol: float) -> Run:
    import jax
    import optimistix

    def fit(*numbers: Any) -> Any:
        newton = optimistix.Newton(tol, tol)
        start = jax.numpy.zeros(job.design.shape[1])
        return optimistix.root_find(jax.grad(_objective(job)), newton, start, numbers).value

    return _differentiated(job, jax.vmap(fit), PEER_TILE)


def _weights(job: Job) -> np.ndarray:
    return np.random.default_rng(1).poisson(1, (job.size, len(job.y))).astype(float)


def _objective(job: Job) -> Callable[[Any, Any], Any]:
    import optax

    def objective(coef: Any, numbers: Any) -> Any:
        alpha, w = numbers
        loss = optax.losses.sigmoid_binary_cross_entropy(job.design @ coef, job.y)
        return w @ loss / w.sum() + alpha / 2 * coef[1:] @ coef[1:]

    return objective


def _differentiated(job: Job, fit: Callable[[Any, Any], Any], tile: int) -> Run:
    """A peer is fastest in small tiles, and is timed on the checked members alone."""
    import jax
    import optax

    jax.config.update("jax_enable_x64", True)

    def loss(alphas: Any, weights: Any) -> Any:
        eta = fit(alphas, weights) @ job.design[:HELD_OUT].T
        return optax.losses.sigmoid_binary_cross_entropy(eta, 1 - job.y[None, :HELD_OUT]).mean(1).sum()

    gradient = jax.jit(lambda *numbers: jax.numpy.column_stack(jax.grad(loss, (0, 1))(*numbers)))
    weights, alphas = _weights(job), np.full(tile, job.alpha)
    tiles = [jax.numpy.asarray(weights[i : i + tile]) for i in range(0, max(job.checked - tile, 0) + 1, tile)]
    return lambda: np.vstack([gradient(alphas, each) for each in tiles])
