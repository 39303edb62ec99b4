"""Precision, compilation, and fits inside jit, vmap and grad."""

import gc
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import CASES
from support import assert_same_fit, simulate

import jaxreg
from jaxreg import L1, L2, Model, Status, fit, fit_many
from jaxreg.execution import programs, tiles

POISSON = Model(jaxreg.Poisson())


def test_numpy_data_get_float64_and_leave_jax_as_it_was():
    X, y = simulate("poisson", n=128)
    double = jax.jit(lambda X: 2 * X)
    assert double(X).dtype == jnp.float32
    result = fit(POISSON, X, y)
    for array in (result.coef, result.predict(X), result.score(X, y)):
        assert isinstance(array, np.ndarray | np.generic)
        assert array.dtype == np.float64
    assert not jax.config.jax_enable_x64
    assert double(X).dtype == jnp.float32

    inside = []
    jax.jit(lambda: inside.append(fit(POISSON, X, y).coef))()
    np.testing.assert_array_equal(inside[0], result.coef)


def test_jax_data_keep_their_dtype(x64):
    X, Y = simulate("poisson", batch=(8,))
    X = X.astype(np.float32)
    with jax.numpy_dtype_promotion("strict"):
        fits = fit_many(POISSON, jnp.asarray(X), Y)
        single = fit(POISSON, jnp.asarray(X), jnp.asarray(Y[0], jnp.bfloat16))
    for array in (fits.coef, fits.predict(X), single.objective):
        assert isinstance(array, jax.Array)
        assert array.dtype == jnp.float32
    for member, y in [*zip(fits, Y, strict=True), (single, Y[0])]:
        assert_same_fit(member, fit(POISSON, X, y), X, 1e-4)
    with pytest.raises(ValueError, match="X column 1 must be finite, but row 2"):
        fit(POISSON, jnp.asarray(X).at[2, 1].set(jnp.nan), Y[0])


@jaxreg.engine("xla")
def test_new_numbers_and_nearby_sizes_do_not_recompile(monkeypatch):
    chex.clear_trace_counter()
    monkeypatch.setattr(tiles, "solve_batched", chex.assert_max_traces(tiles.solve_batched, n=1))
    for n, alpha in [(130, 0.1), (150, 1), (192, np.float32(0.3))]:
        X, y = simulate("gaussian", n=n, p=7)
        assert fit(Model(penalty=L2(alpha), solver=jaxreg.Newton(tol=1e-6 * alpha)), X, y, weights=1 + abs(y)).ok


def test_jit_and_nested_vmap_of_fit_equal_fit_many(x64, pretend):
    pretend(max_tile=8)
    X, y = simulate("binomial")
    weights, alphas = np.random.default_rng(0).poisson(1.0, (20, 120)), np.array([0.0, 0.1])
    weights[3, 0], weights[4] = -1, y

    def one(alpha, weights):
        return fit(Model(jaxreg.Binomial(), L2(alpha)), X, y, weights=weights)

    with jax.numpy_dtype_promotion("strict"):
        nested = jax.jit(jax.vmap(jax.vmap(one, (None, 0)), (0, None)))(alphas, weights)
    for fits, alpha in zip(nested, alphas, strict=True):
        expected = fit_many(Model(jaxreg.Binomial(), L2(alpha)), X, y, weights=weights)
        np.testing.assert_array_equal(fits.status, expected.status)
        np.testing.assert_array_equal(fits.status[3:6], [Status.INVALID_INPUT, Status.SEPARATED, Status.OK])
        for i in np.flatnonzero(expected.ok):
            assert_same_fit(fits[i], expected[i], X, 1e-6)


def test_bootstrap_and_bias_variance_under_jit():
    X, y = simulate("gaussian")
    boot = jax.jit(lambda key: jaxreg.bootstrap(Model(), X, y, n_resamples=50, key=key))(jax.random.key(4))
    expected = jaxreg.bootstrap(Model(), X, y, n_resamples=50, key=4)
    np.testing.assert_array_equal(boot.resample_weights(49), expected.resample_weights(49))
    np.testing.assert_allclose(jax.jit(lambda boot: boot.interval())(boot), expected.interval(), rtol=1e-3, atol=1e-5)

    def variance(spread):
        def sample(key):
            return X, spread * jax.random.normal(key, y.shape)

        return jaxreg.bias_variance(Model(), sample, X, 0 * y, n_replicates=500).variance.mean()

    value, slope = map(float, jax.jit(jax.value_and_grad(variance))(2.0))
    assert value == pytest.approx(4 * 5 / 120, rel=0.1)
    assert slope == pytest.approx(value, rel=1e-3)


def test_the_lasso_is_differentiated_on_its_active_set(x64):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 50))
    y = X[:, :3] @ [3.0, -3, 3]

    def coef(alpha):
        return fit(Model(penalty=L1(alpha), intercept=False, standardize=False), X, y).coef

    value, slope = map(np.asarray, jax.jit(lambda alpha: jax.jvp(coef, (alpha,), (1.0,)))(0.5))
    active = X[:, value != 0]
    np.testing.assert_allclose(slope[value != 0], -np.linalg.solve(active.T @ active / 20, np.sign(value[value != 0])))
    assert (slope[value == 0] == 0).all()


def test_failed_members_and_ignored_rows_leave_gradients_finite(x64):
    X, Y = simulate("gaussian", batch=(3,))
    weights = np.ones(120)
    Y[1, 5], X[0], weights[:2] = np.nan, np.nan, 0

    def total(X, Y, weights):
        return fit_many(Model(), X, Y, weights=weights).filled(0.0).coef.sum()

    in_X, in_Y, in_weights = jax.jit(jax.grad(total, (0, 1, 2)))(X, Y, weights)
    assert np.isfinite(in_X).all()
    assert (in_Y[1] == 0).all()
    np.testing.assert_allclose(in_Y[0, 2:], np.linalg.pinv(X[2:] - X[2:].mean(0)).sum(0), atol=1e-12)
    assert in_weights[0] == 0
    one_sided = (total(X, Y, weights + 1e-6 * (np.arange(120) == 1)) - total(X, Y, weights)) / 1e-6
    assert in_weights[1] == pytest.approx(one_sided, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "penalty"),
    [
        ("poisson", jaxreg.ElasticNet),
        ("quantile", L2),
        ("huber", L1),
        ("multinomial", lambda alpha: jaxreg.GroupLasso(alpha, [0, 0, 1, 1])),
    ],
)
def test_the_lowered_program_stays_in_full_float32_and_on_the_device(name, penalty, x64):
    X, y = (jnp.asarray(part, jnp.float32) for part in simulate(name, n=400))

    def spread(alpha):
        return jaxreg.bootstrap(Model(CASES[name].family, penalty(alpha)), X, y, n_resamples=8).se.sum()

    with jax.numpy_dtype_promotion("strict"):
        program = jax.jit(jax.grad(spread)).lower(jnp.float32(0.1)).as_text()
    products = re.findall(r"dot_general.*", program)
    assert products
    assert all("HIGHEST" in product for product in products)
    assert "callback" not in program
    assert "xf64" not in program


def test_a_gradient_through_scan_and_a_bootstrap_traces_once(x64):
    X, y = simulate("gaussian")

    def spread(alpha):
        return jaxreg.bootstrap(Model(penalty=L2(alpha)), X, y, n_resamples=70).se.sum()

    @jax.jit
    @jax.grad
    @chex.assert_max_traces(n=1)
    def gradient(alphas):
        return jax.lax.scan(lambda total, alpha: (total + spread(alpha), None), 0.0, alphas)[0]

    for alphas in np.array([[0.1, 0.5], [1.0, 2.0]]):
        expected = [(spread(alpha + 1e-5) - spread(alpha - 1e-5)) / 2e-5 for alpha in alphas]
        np.testing.assert_allclose(gradient(alphas), expected, rtol=1e-6)


def test_hard_members_do_not_disturb_the_gradients_of_the_others(x64):
    X, Y = simulate("binomial", batch=(4,), own_design=True)
    X[1, :, 1], Y[2], X[3, 0, 0] = X[1, :, 0], X[2, :, 0] > 0, np.nan

    def total(X, weights):
        fits = jax.vmap(lambda X, y: fit(Model(jaxreg.Binomial()), X, y, weights=weights))(X, Y)
        return fits.filled(0.0).coef[:, 3].sum()

    def eagerly(weights):
        return sum(fit(Model(jaxreg.Binomial()), X[i], Y[i], weights=weights).coef[3] for i in (0, 1))

    in_X, in_weights = jax.jit(jax.grad(total, (0, 1)))(X, np.ones(120))
    assert np.isfinite(in_X).all()
    assert (in_X[2:] == 0).all()
    step = 1e-4 * np.random.default_rng(0).normal(size=120)
    assert in_weights @ step == pytest.approx((eagerly(1 + step) - eagerly(1 - step)) / 2, rel=1e-5)


@jaxreg.engine("xla")
def test_compiled_programs_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(programs, "MAX_KEPT", 1)
    client, counts = jax.devices()[0].client, []
    for p in range(11, 17):
        assert fit(Model(solver=jaxreg.Newton()), *simulate("gaussian", p=p)).ok
        gc.collect()
        counts.append(len(client.live_executables()))
    assert counts[-1] <= counts[0] + 1
