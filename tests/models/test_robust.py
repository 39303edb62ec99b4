"""Quantile and Huber regression."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import optimality
from scipy import optimize
from sklearn.linear_model import HuberRegressor
from support import assert_same_fit, failure, simulate

import jaxreg
from jaxreg import L1, L2, Huber, Model, Quantile, Status, fit, fit_many

KINDS = ("continuous", "dummies", "ties", "mostly exact", "mostly zero", "skewed", "uneven weights")


def awkward(kind, n, seed):
    rng = np.random.default_rng(seed)
    X, noise = rng.normal(size=(n, 4)), rng.standard_t(2, n)
    X = 1.0 * (rng.normal(0, 0.5, 4) < X) if kind in ("dummies", "ties") else X
    line, some = X @ rng.normal(size=4), rng.random(n) < 0.3
    y = {
        "ties": np.round((line + noise) / 2),
        "mostly exact": line + some * noise,
        "mostly zero": some * abs(line + noise),
        "skewed": np.exp(X[:, 0] + 2 * rng.normal(size=n)),
    }.get(kind, line + noise)
    return X, y, rng.exponential(size=n) ** (4 if kind == "uneven weights" else 0)


def linear_program(X, y, weights, tau):
    """The coefficients and the objective, from the dual."""
    design, bounds = np.column_stack([np.ones(len(y)), X]), np.outer(weights / weights.mean(), [tau - 1, tau])
    tight = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    result = optimize.linprog(-y, A_eq=design.T, b_eq=np.zeros(design.shape[1]), bounds=bounds, options=tight)
    return -result.eqlin.marginals, -result.fun / len(y)


@pytest.mark.parametrize("n", [100, 1000])
def test_quantiles_match_a_linear_program(n):
    for seed, kind in enumerate(3 * KINDS):
        (X, y, weights), tau = awkward(kind, n, seed), [0.5, 0.9, 0.013][seed % 3]
        result, (params, objective) = (
            fit(Model(Quantile(tau)), X, y, weights=weights),
            linear_program(X, y, weights, tau),
        )
        assert result.objective == pytest.approx(objective, rel=1e-10)
        if kind not in ("dummies", "ties"):  # where the minimiser need not be unique
            np.testing.assert_allclose(result.params, params, atol=1e-8 * max(abs(params).max(), 1e-2))


def test_many_taus_in_one_call():
    X, y, _ = awkward("continuous", 1000, 0)
    taus = np.linspace(0.02, 0.98, 25)
    fits = fit_many(Model(Quantile(taus)), X, y)
    for member, tau in zip(fits, taus, strict=True):
        np.testing.assert_allclose(member.params, linear_program(X, y, np.ones(1000), tau)[0], atol=1e-6)
    np.testing.assert_array_equal(fits.family.tau, taus)
    np.testing.assert_allclose(fits.score(X, y), fits.objective, rtol=1e-12)


@pytest.mark.parametrize("family", [Quantile(0.8), Huber()], ids=["quantile", "huber"])
def test_each_refit_equals_a_fit(family):
    for kind in ("continuous", "ties"):
        X, y, _ = awkward(kind, 1000, 1)
        boot = jaxreg.bootstrap(Model(family), X, y, n_resamples=24)
        for member, weights in zip(boot.fits, boot.resample_weights(np.arange(24)), strict=True):
            single = fit(Model(family), X, y, weights=weights)
            assert member.objective == pytest.approx(single.objective, rel=1e-8)
            if kind == "continuous":
                assert_same_fit(member, single, X, 1e-6)


@pytest.mark.parametrize("solver", [None, jaxreg.InteriorPoint()], ids=["newton", "interior"])
def test_huber_matches_scikit_learn(solver):
    for seed, kind in enumerate(["continuous", "dummies", "skewed", "uneven weights"] * 2):
        (X, y, weights), epsilon = awkward(kind, 100, seed), [1.35, 2.0, 1.1][seed % 3]
        model = Model(Huber(epsilon=epsilon), solver=solver)
        result = fit(model, X, y, weights=weights)
        peer = HuberRegressor(alpha=0, epsilon=epsilon, tol=1e-12, max_iter=10_000).fit(X, y, weights)
        np.testing.assert_allclose(
            [*result.params, result.scale], [peer.intercept_, *peer.coef_, peer.scale_], atol=2e-3
        )
        assert optimality("huber", model, result, X, y, weights)[0] < 3e-8


@pytest.mark.parametrize("family", [Quantile(0.31), Huber()], ids=["quantile", "huber"])
def test_the_units_of_y_and_the_size_of_an_outlier_change_nothing(family):
    X, y, _ = awkward("continuous", 100, 2)
    y[0] = 1e3
    base = fit(Model(family), X, y)
    for unit, shift in [(1e-8, 0), (1e8, 0), (1e-100, 0), (1e100, 0), (3600, 1.7e9)]:
        moved = fit(Model(family), X, y * unit + shift)
        np.testing.assert_allclose((moved.params - shift * np.eye(5)[0]) / unit, base.params, atol=3e-8)
    for outlier in (1e6, 1e15, 1e30):
        assert_same_fit(fit(Model(family), X, np.append(outlier, y[1:])), base, X, 3e-8)


@pytest.mark.parametrize("family", [Quantile(0.31), Huber(), Huber(1.0)], ids=["quantile", "huber", "fixed"])
def test_degenerate_scales_give_the_exact_line(family):
    X, _, _ = awkward("continuous", 100, 3)
    line = np.array([3.0, 1, -2, 0, 0.5])
    for params in (line, 7 * np.eye(5)[0], 0 * line):
        np.testing.assert_allclose(fit(Model(family), X, params[0] + X @ params[1:]).params, params, atol=1e-9)
    if getattr(family, "delta", None) is None:
        result = fit(Model(family), X, line[0] + X @ line[1:] + (np.arange(100) < 15) * np.linspace(-9, 99, 100))
        np.testing.assert_allclose(result.params, line, atol=1e-9)
        assert getattr(result, "scale", 0) == 0


def test_hubers_limits_are_least_squares_and_the_median():
    X, y, _ = awkward("continuous", 100, 4)
    assert_same_fit(fit(Model(Huber(1e12)), X, y), fit(Model(), X, y), X, 2e-8)
    for family in (Huber(1e-9), Huber(epsilon=1.0)):
        assert fit(Model(Quantile(0.5)), X, y).score(X, y) == pytest.approx(
            abs(fit(Model(family), X, y).predict(X) - y).mean() / 2, rel=1e-8
        )


def test_collinear_wide_and_unfinished_quantile_fits():
    X, y, _ = awkward("continuous", 100, 5)
    model = Model(Quantile(0.71))
    repeated = fit(model, X[:, [0, 1, 2, 2]], y)
    np.testing.assert_allclose(
        repeated.coef * [1, 1, 2, 2], fit(model, X[:, [0, 1, 2, 3]] * [1, 1, 1, 0], y).coef[[0, 1, 2, 2]]
    )
    np.testing.assert_array_equal(repeated.identified, [True, True, True, False, False])
    assert failure(Model(Quantile(), solver=jaxreg.InteriorPoint(max_steps=2)), X, y).status is Status.NOT_CONVERGED

    X, y = simulate("quantile", n=20, p=600)
    for penalty in (L1(0.05), L2(0.5)):
        model = Model(Quantile(0.71), penalty)
        assert optimality("quantile", model, fit(model, X, y), X, y)[0] < 1e-7
    with pytest.raises(ValueError, match="at most 5,000 coefficients"):
        fit(Model(Quantile(), L1(0.1)), np.zeros((3, 6000)), np.zeros(3))


def test_a_traced_tau_out_of_range_fails_only_its_member():
    X, y, _ = awkward("continuous", 100, 6)
    fits = jax.jit(jax.vmap(lambda tau: fit(Model(Quantile(tau)), X, y)))(jnp.array([0.31, 1.5]))
    np.testing.assert_array_equal(fits.status, [Status.OK, Status.INVALID_INPUT])
    assert_same_fit(fits[0], fit(Model(Quantile(0.31)), X, y), X, 1e-4)


@pytest.mark.parametrize("family", [Quantile(0.3), Huber()], ids=["quantile", "huber"])
def test_a_fit_through_every_row(family):
    X, y = np.zeros((100, 4)), np.zeros(100)
    X[:2, 0], y[:2] = [1, 2], [3, 1]
    np.testing.assert_allclose(fit(Model(family), X, y, weights=np.arange(100) < 2).params, [5, -2, 0, 0, 0], atol=1e-9)


def test_a_ridge_quantile_fit_to_zeros_and_ones():
    for seed in range(20):
        X, y, _ = awkward("continuous", 30, seed)
        model = Model(Quantile(0.3), L2(0.1))
        assert optimality("quantile", model, fit(model, X, y > 0), X, 1.0 * (y > 0))[0] < 1e-6


def test_a_smoothed_quantile_nears_the_exact_one():
    X, y, _ = awkward("skewed", 100, 7)
    exact = fit(Model(Quantile(0.71)), X, y)
    for bandwidth in (1e-3, 1e-5, 1e-7):
        assert_same_fit(fit(Model(jaxreg.SmoothQuantile(0.71, bandwidth)), X, y), exact, X, 100 * bandwidth)


@pytest.mark.parametrize("family", [Quantile(), Huber(0.1)], ids=["quantile", "huber"])
def test_a_fit_that_is_not_unique_still_moves_with_y(family, x64):
    x, y = np.arange(8) // 4, np.array([1.0, 2, 4, 7, 3, 5, 8, 13])
    slope = jax.jit(jax.grad(lambda shift: fit(Model(family), x, y + shift).predict(x).mean()))(0.0)
    assert slope == pytest.approx(1, abs=1e-6)


def test_a_quantile_fit_to_nearly_collinear_columns():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        Z, y = rng.normal(size=(100, 4)), rng.normal(size=100)
        X, model = np.cumsum(Z * [1, 1e-2, 1e-3, 1e-4], 1), Model(Quantile(0.31))
        np.testing.assert_allclose(fit(model, X, y).predict(X), fit(model, Z, y).predict(Z), atol=1e-7)
