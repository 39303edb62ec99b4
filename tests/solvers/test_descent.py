"""The Optax solver, and the objective for a loop of one's own."""

import jax
import numpy as np
import optax
import pytest
from oracle import CASES
from pairings import PENALTIES
from support import assert_same_fit, failure, simulate

import jaxreg
from jaxreg import Model, Optax, Status, fit, objective


@pytest.mark.parametrize(
    ("name", "kind", "solver"),
    [
        ("binomial", "none", Optax(optax.lbfgs())),
        ("poisson", "elastic-net", Optax(optax.adam(0.02))),
        ("gaussian", "bounds", Optax(optax.sgd(0.1, momentum=0.5), batch_size=32)),
        ("multinomial", "ridge", Optax(optax.adam(0.01), batch_size=50)),
        ("huber", "none", Optax(optax.sgd(0.5))),
    ],
)
def test_descent_reaches_newtons_fit(name, kind, solver):
    X, y = simulate(name)
    y *= 1000 if name == "huber" else 1
    expected = fit(Model(CASES[name].family, **PENALTIES[kind]), X, y)
    result = fit(Model(CASES[name].family, **PENALTIES[kind], solver=solver), X, y)
    assert_same_fit(result, expected, X, 2e-8)
    np.testing.assert_array_equal(result.coef == 0, expected.coef == 0)


def test_descent_has_an_honest_status():
    X, Y = simulate("binomial", batch=(3,))
    Y[1], Y[2, 0] = X[:, 0] > 0, np.nan
    adam = optax.adam(0.05)
    fits = jaxreg.fit_many(Model(jaxreg.Binomial(), solver=Optax(adam)), X, Y)
    np.testing.assert_array_equal(fits.status, [Status.OK, Status.SEPARATED, Status.INVALID_INPUT])

    X[:, 1] = X[:, 0] + 1e-4 * X[:, 1]  # the gradient is then tiny long before the fit is near
    for solver in (Optax(adam, max_steps=3), Optax(adam, tol=1e-3, max_steps=300)):
        assert failure(Model(jaxreg.Binomial(), solver=solver), X, Y[0]).status is Status.NOT_CONVERGED
    assert failure(Model(solver=Optax(optax.sgd(100.0))), X, Y[0]).status is Status.NOT_CONVERGED


@pytest.mark.parametrize(
    ("name", "kind"),
    [("poisson", "ridge"), ("huber", "none"), ("negative-binomial", "none"), ("multinomial", "ridge")],
)
def test_the_objective_is_stationary_at_the_fit(name, kind, x64):
    (X, y), weights = simulate(name), np.arange(120) % 3
    X[0], model = np.nan, Model(CASES[name].family, **PENALTIES[kind])
    result = fit(model, X, y, weights=weights)
    assert objective(model, result.params, X, y, weights=weights) == pytest.approx(result.objective, rel=1e-8)
    gradient = jax.jit(jax.grad(lambda params: objective(model, params, X, y, weights=weights)))
    np.testing.assert_allclose(gradient(result.params), 0, atol=1e-6)
    assert abs(gradient(0.9 * result.params)).max() > 1e-3
    assert np.isnan(objective(model, result.params, X, y))


def test_the_objective_of_a_lasso_at_zero():
    X, y = simulate("gaussian")
    model = Model(penalty=jaxreg.L1(0.3), standardize=False)
    value, gradient = jax.value_and_grad(lambda params: objective(model, params, X, y))(np.zeros(5))
    assert value == pytest.approx(np.mean(y**2) / 2, rel=1e-6)
    np.testing.assert_allclose(gradient, -np.append(y.mean(), y @ X / 120), rtol=1e-4)
    with pytest.raises(ValueError, match=r"params must have shape \(5,\)"):
        objective(model, np.zeros(4), X, y)
