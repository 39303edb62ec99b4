"""Derivatives of fits that are not unique, against finite differences of the pseudo-inverse's fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg import Model
from jaxreg.execution import traced
from jaxreg.solvers.problem import Solution

pytestmark = pytest.mark.usefixtures("x64")

STEP = 1e-4


def shortest(model, X, y, weights, offset):
    """The least-squares fit of least norm to y on the link scale. That is a GLM's too, if it passes through every y."""
    z, share = (np.log(y) if model.family.link == "log" else y) - offset, weights / weights.sum()
    spread = np.sqrt(share @ np.square(X - share @ X)) if model.standardize else 1
    centre, level = (share @ X, share @ z) if model.intercept else (0, 0)
    root = np.sqrt(share)
    coef = np.linalg.pinv(root[:, None] * (X - centre) / spread, 1e-10) @ (root * (z - level)) / spread
    return np.r_[level - centre @ coef, coef] if model.intercept else coef


def moving_data(n, p, rank, seed=0):
    """A function from four step lengths to X, y, weights and an offset. X keeps its rank."""
    rng = np.random.default_rng(seed)
    parts = [rng.normal(size=(n, rank)), rng.normal(size=(rank, p)), *rng.uniform(0.5, 2, (3, n))]
    ways = [0.1 * rng.normal(size=part.shape) for part in parts]

    def data(t):
        left, right, *rest = (part + t[i] * way for i, part, way in zip([0, 0, 1, 2, 3], parts, ways, strict=True))
        return (left @ right) * np.geomspace(0.1, 10, p)[None], *rest

    return data


def differences(function):
    return np.stack([function(step) - function(-step) for step in STEP * np.eye(4)], -1) / (2 * STEP)


def assert_close(got, expected, tol=1e-6):
    np.testing.assert_allclose(got, expected, rtol=0, atol=tol * abs(expected).max())


@pytest.fixture
def solved(monkeypatch):
    """The rule needs only the solution, so known coefficients stand in for the solver, which is slow to compile."""

    def give(coef, deficient):
        zeros, null_vector = jnp.zeros(len(coef), jnp.int32), jnp.asarray(deficient)[:, None] * jnp.ones_like(coef)
        solution = Solution(coef, 0 * coef[:, 0], zeros, zeros, null_vector, 0 * coef, None)
        monkeypatch.setattr(traced, "solve", lambda problem: solution)

    return give


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (Model(), (10, 30, 10)),
        (Model(jaxreg.Poisson(), standardize=False), (10, 30, 10)),
        (Model(intercept=False, penalty=jaxreg.L2(0.0)), (10, 600, 10)),
        (Model(intercept=False, standardize=False), (30, 6, 3)),
    ],
)
def test_every_argument_in_both_modes(model, shape, solved):
    data = moving_data(*shape)
    expected = shortest(model, *data(np.zeros(4)))

    def params(t):
        X, y, weights, offset = data(t)
        return jaxreg.fit(model, X, y, weights=weights, offset=offset).params

    solved(jnp.asarray(expected)[None], [True])
    for jacobian in jax.jit(lambda t: (jax.jacfwd(params)(t), jax.jacrev(params)(t)))(jnp.zeros(4)):
        assert_close(jacobian, differences(lambda t: shortest(model, *data(t))))


def test_second_derivatives(solved):
    data, way = moving_data(30, 6, 3), np.ones(4)

    def params(length):
        X, y, weights, offset = data(length * way)
        return jaxreg.fit(Model(), X, y, weights=weights, offset=offset).params

    below, middle, above = (shortest(Model(), *data(length * way)) for length in (-1e-3, 0, 1e-3))
    solved(jnp.asarray(middle)[None], [True])
    assert_close(jax.jit(jax.jacfwd(jax.jacfwd(params)))(0.0), (below - 2 * middle + above) / 1e-6, 1e-5)


@pytest.mark.parametrize("shared", [True, False])
def test_a_batch_in_which_one_member_is_unique(shared, solved):
    data, counted = moving_data(12, 6, 6), np.arange(12) < np.array([[4], [12], [5]])

    def expected(t):
        X, y, weights, offset = data(t)
        return np.array([shortest(Model(), X[own], y[own], weights[own], offset[own]) for own in counted])

    def params(t):
        X, y, weights, offset = data(t)
        X = X if shared else jnp.stack([X] * 3)
        return jaxreg.fit_many(Model(), X, y, weights=weights[None] * counted, offset=offset).params

    solved(jnp.asarray(expected(np.zeros(4))), [True, False, True])
    assert_close(jax.jit(jax.jacrev(params))(jnp.zeros(4)), differences(expected))


def test_a_held_out_loss_under_vmap_in_float32():
    data, new = moving_data(10, 30, 10), np.random.default_rng(1).normal(size=(5, 30))

    def expected(t):
        params = shortest(Model(), *data(t))
        return np.mean(np.square(params[0] + new @ params[1:])) / 2

    def held_out(t):
        X, y, weights, offset = (part.astype(jnp.float32) for part in data(t))
        return jaxreg.fit(Model(), X, y, weights=weights, offset=offset).score(new, np.zeros(5), offset=0.0)

    assert_close(jax.jit(jax.vmap(jax.grad(held_out)))(jnp.zeros((2, 4)))[1], differences(expected), 1e-3)


@pytest.mark.parametrize(("p", "intercept"), [(512, True), (600, False)])
def test_a_wide_multinomial(p, intercept):
    X, y = np.random.default_rng(0).normal(size=(25, p)), np.arange(25) % 5
    model = Model(jaxreg.Multinomial(5), jaxreg.L2(0.01), intercept=intercept, standardize=False)
    fit = jaxreg.fit(model, jnp.asarray(X), y)
    slopes = (np.asarray(fit.predict(X)) - np.eye(5)[y]).T @ X / 25
    assert_close(0.01 * fit.coef, -slopes)
    assert_close(fit.coef, jaxreg.fit(model, X, y).coef)
