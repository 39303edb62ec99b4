"""Derivatives of a fit in every argument, to first and second order, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import CASES
from pairings import MODELS, PENALTIES, N
from support import EXHAUSTIVE, simulate

import jaxreg
from jaxreg import Model, fit
from jaxreg.execution import single, traced

SAMPLE = [
    *((name, "none") for name in ("probit", "huber", "smooth-quantile", "tweedie")),
    *((name, "elastic-net") for name in ("gaussian", "negative-binomial", "custom")),
    *(("quantile", "ridge"), ("multinomial", "group"), ("gamma", "bounds")),
]
MATRIX = [*(MODELS if EXHAUSTIVE else SAMPLE), ("binomial", "firth")]
STEP = 1e-5


@pytest.mark.parametrize(("name", "kind"), MATRIX)
def test_every_argument(name, kind, x64, monkeypatch):
    rng, (X, y) = np.random.default_rng(0), simulate(name, n=N, seed=1)
    options = PENALTIES.get(kind, {"penalty": jaxreg.Firth()})
    y = y if name == "multinomial" else 0.05 + 0.9 * y
    offset = rng.normal(0, 0.1, (N, 3) if name == "multinomial" else N)
    leaves, structure = jax.tree.flatten((Model(CASES[name].family, **options), X, y, rng.uniform(0.5, 2, N), offset))
    ways = [np.where(np.isfinite(leaf), leaf, 0) * rng.uniform(-0.1, 0.1, np.shape(leaf)) for leaf in leaves]
    ways[-3] *= name != "multinomial"
    precise = (jaxreg.InteriorPoint if name == "quantile" else jaxreg.Newton)(tol=1e-12)

    def summary(t):
        """Moves each argument along a direction of its own."""
        model, X, y, weights, offset = structure.unflatten([leaf + t[i] * ways[i] for i, leaf in enumerate(leaves)])
        model = Model(model.family, model.penalty, bounds=model.bounds, solver=precise)
        result = fit(model, X, y, weights=weights, offset=offset)
        estimate = getattr(result, "theta", getattr(result, "scale", 0))
        return (
            (result.params * np.cos(np.arange(result.params.size)).reshape(result.params.shape)).sum()
            + result.objective
            + estimate
        )

    # The rule needs only the solution, so the traced solver, which is slow to compile, gives way to the eager one.
    solutions, solve_one = [], single.solve_one
    monkeypatch.setattr(single, "solve_one", lambda *given: solutions.append(solve_one(*given)) or solutions[-1])

    @jax.jit
    def derivatives(t, solution):
        monkeypatch.setattr(traced, "solve", lambda problem: solution)
        with jax.numpy_dtype_promotion("strict"):
            return jax.jvp(jax.grad(summary), (t,), (jnp.ones_like(t),))

    def gradient_and_bend(t):
        summary(t)
        return derivatives(t, solutions[-1])

    steps, ones = STEP * np.eye(len(leaves)), np.ones(len(leaves))
    gradient, bend = gradient_and_bend(0 * ones)
    expected = np.array([summary(step) - summary(-step) for step in steps]) / (2 * STEP)
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-6 * abs(expected).max())
    expected = (gradient_and_bend(STEP * ones)[0] - gradient_and_bend(-STEP * ones)[0]) / (2 * STEP)
    np.testing.assert_allclose(bend, expected, rtol=1e-5, atol=1e-6 * abs(expected).max())
