"""Fits in NumPy agree with the compiled solvers and with scikit-learn, and leave alone what is out of the ordinary."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model
from support import assert_same_fit, compilations, failure, simulate

import jaxreg
from jaxreg import L1, L2, ElasticNet, Model, Status
from jaxreg.solvers import plan
from jaxreg.solvers.host import quantile_band


@pytest.fixture
def uncompiled(routes):
    """A function that fits, and fails unless one of the host's own routes settles the fit."""

    def fit(*arguments, **options):
        routes()
        result = jaxreg.fit(*arguments, **options)
        assert not any(route.startswith(("batched", "fallback")) for route in routes())
        return result

    return fit


def compiled(model, *arguments, **options):
    return jaxreg.fit(dataclasses.replace(model, solver=jaxreg.Newton(tol=1e-10)), *arguments, **options)


def assert_agree(got, expected, X):
    assert_same_fit(got, expected, X, 1e-8)
    np.testing.assert_allclose(got.objective, expected.objective, rtol=1e-8)
    np.testing.assert_array_equal(got.coef == 0, expected.coef == 0)
    np.testing.assert_array_equal(got.identified, expected.identified)


LEAST_SQUARES = {
    "plain": Model(),
    "ridge": Model(penalty=L2(0.3, factor=[0, 1, 2, 1, 1, 1])),
    "lasso": Model(penalty=L1(0.1, factor=[0, 1, 2, 1, 1, 1])),
    "raw net": Model(penalty=ElasticNet(0.2), standardize=False),
    "signs": Model(penalty=L1(0.02), bounds=([0, 0, None, None, 0, 0], [None, None, 0, None, 0, None])),
    "non-negative": Model(bounds=(0, None)),
}


@pytest.mark.parametrize("name", LEAST_SQUARES)
def test_least_squares(name, uncompiled):
    for seed in range(12):
        X, y = simulate("gaussian", p=6, seed=seed)
        rng = np.random.default_rng(seed)
        rows = {"weights": rng.poisson(1.5, 120), "offset": rng.normal(size=120)} if seed % 2 else {}
        X[:, 1] += 1e6 * (seed % 3)
        X[:, 2] = 7 if seed % 4 == 3 else X[:, 2]
        spoilt = np.where(rows.get("weights", np.ones(120))[:, None] == 0, np.nan, X)
        got = uncompiled(LEAST_SQUARES[name], spoilt, y, **rows)
        assert_agree(got, compiled(LEAST_SQUARES[name], X, y, **rows), X)


def test_long_least_squares_in_any_layout_and_without_an_intercept(uncompiled):
    rng = np.random.default_rng(0)
    X = rng.integers(-100, 100, (150_000, 4), dtype=np.int8)
    y = X @ [1.0, -2, 0, 0.5] + rng.normal(size=len(X))
    for design in (X, np.asfortranarray(X, np.float32), X + 1e3 * np.eye(4)[0]):
        for intercept in (False, True):
            expected = linear_model.LinearRegression(fit_intercept=intercept).fit(design.astype(float), y)
            np.testing.assert_allclose(
                uncompiled(Model(intercept=intercept), design, y).coef, expected.coef_, rtol=0, atol=1e-11
            )


def test_a_nearly_exact_fit_keeps_its_objective(uncompiled):
    X, noise = simulate("gaussian")
    y = X @ [1, 2, 3, 4] + 1e-6 * noise
    fit = uncompiled(Model(), X, y)
    np.testing.assert_allclose(fit.objective, np.square(y - fit.predict(X)).mean() / 2, rtol=1e-5)


def test_bounds_that_exclude_zero_are_kept():
    X, y = simulate("gaussian")
    X[:, 1] = 3
    for bounds in ((0.1, None), (0, 0.01), (None, -1)):
        assert_agree(jaxreg.fit(model := Model(bounds=bounds), X, y), compiled(model, X, y), X)


@pytest.mark.parametrize(
    "family", [jaxreg.Gaussian(), jaxreg.Poisson(), jaxreg.Multinomial(), jaxreg.Huber(1.0)], ids=repr
)
def test_a_wide_ridge_fit_is_one_in_the_row_space(family):
    X, y = simulate("poisson", n=30, p=70)
    X[:, 5], X[3], weights = 2, X[4], np.arange(30) % 4
    model, y = Model(family, L2(0.2, factor=np.linspace(1, 2, 70))), np.minimum(y, 2)
    got, expected = jaxreg.fit(model, X, y, weights=weights), compiled(model, X, y, weights=weights)
    np.testing.assert_allclose(got.coef * X.std(0), expected.coef * X.std(0), atol=1e-8)
    np.testing.assert_allclose(got.intercept, expected.intercept, atol=1e-7)
    np.testing.assert_allclose(got.objective, expected.objective, rtol=1e-9)
    np.testing.assert_array_equal(got.identified, expected.identified)


@pytest.mark.parametrize("name", ["gaussian", "binomial", "poisson"])
def test_a_lasso_by_its_working_set(name, uncompiled):
    family = getattr(jaxreg, name.capitalize())()
    for (n, p), alpha in (((60, 400), 0.05), ((60, 400), 1e-3), ((128, 6), 0.02)):
        X, y = simulate(name, n=n, p=p)
        fit = uncompiled(Model(family, L1(alpha)), X, y)
        pull = (y - fit.predict(X)) @ ((X - X.mean(0)) / X.std(0)) / n / alpha
        np.testing.assert_allclose(pull[fit.coef != 0], np.sign(fit.coef[fit.coef != 0]), atol=1e-7)
        assert abs(pull).max() < 1 + 1e-7
        assert abs((y - fit.predict(X)).mean()) < 1e-9


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
def test_a_large_glm_and_its_failures(uncompiled):
    X, y = simulate("binomial", n=9000, p=120)
    Z, model = (X - X.mean(0)) / X.std(0), Model(jaxreg.Binomial())
    expected = linear_model.LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(Z, y)
    np.testing.assert_allclose(uncompiled(model, X, y).coef * X.std(0), expected.coef_[0], atol=1e-9)
    X[:, 7] = (np.arange(9000) < 40) & (y == 1)
    assert failure(model, X, y).status is Status.SEPARATED
    X[:, 7] = X[:, 8]
    assert np.flatnonzero(~jaxreg.fit(model, X, y).identified).tolist() == [8, 9]


def test_an_unpenalised_column_may_separate_a_lasso():
    X, y = simulate("binomial")
    X[:, 0] = (np.arange(120) < 10) & (y == 1)
    assert failure(Model(jaxreg.Binomial(), L1(0.01, factor=[0, 1, 1, 1])), X, y).status is Status.SEPARATED


@pytest.mark.parametrize("ratio", [1.0, 0.5])
@pytest.mark.parametrize("positive", [False, True])
def test_a_path_on_collinear_columns_compiles_nothing(ratio, positive):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 25)).cumsum(1)
    y = X[:, ::6] @ [1, -1, 2, -1, 1] + rng.normal(size=300)
    model = Model(penalty=ElasticNet(1.0, ratio), standardize=False, bounds=(0, None) if positive else None)
    with compilations() as names:
        path = jaxreg.path(model, X, y, n_alphas=40)
    options = {"alphas": path.alphas, "l1_ratio": ratio, "positive": positive, "tol": 1e-14, "max_iter": 10**6}
    expected = linear_model.enet_path(X - X.mean(0), y - y.mean(), **options)[1].T
    np.testing.assert_allclose(path.fits.coef, expected, atol=1e-7)
    assert names == []


@pytest.mark.parametrize("name", ["gaussian", "poisson"])
def test_a_few_large_members_are_solved_singly(name, monkeypatch):
    X, y = simulate(name)
    model = Model(getattr(jaxreg, name.capitalize())())
    together = jaxreg.bootstrap(model, X, y, n_resamples=5)
    monkeypatch.setattr(plan, "LARGE_CELLS", 100)
    singly = jaxreg.bootstrap(model, X, y, n_resamples=5)
    np.testing.assert_allclose(singly.fits.params, together.fits.params, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(singly.interval(method="bca"), together.interval(method="bca"), rtol=1e-3, atol=1e-5)
    fits = jaxreg.fit_many(model, X, np.stack([y, np.nan * y]))
    assert fits.status.tolist() == [Status.OK, Status.INVALID_INPUT]


def test_rare_dummies_keep_a_long_quantile_fit_on_the_batched_route(without_fallback):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(4000, 3)), np.arange(4000)[:, None] // 23 == np.arange(4)])
    fits = jaxreg.fit_many(Model(jaxreg.Quantile([0.5, 0.9, 0.97])), X, X.sum(1) + rng.standard_t(3, 4000))
    assert fits.ok.all()


@pytest.fixture
def bands(monkeypatch):
    """Whether each quantile fit was settled in a band, as even fairly short data now try to be."""
    settled, in_a_band = [], quantile_band.solve

    def spy(lines, solve):
        settled.append((solution := in_a_band(lines, solve)) is not None)
        return solution

    monkeypatch.setattr(plan, "LARGE_CELLS", 1000)
    monkeypatch.setattr(quantile_band, "solve", spy)
    return settled


def assert_is_a_quantile_fit(fit, X, y, weights, tau):
    """It passes through as many rows as it has coefficients, and those can balance all the others."""
    design, residuals = np.column_stack([np.ones(len(X)), X - X.mean(0)]), y - fit.predict(X)
    on = np.argsort(np.where(weights > 0, abs(residuals), np.inf))[: design.shape[1]]
    assert abs(residuals[on]).max() < 1e-7
    loads = weights * (tau - (residuals < 0))
    np.testing.assert_allclose(fit.objective, loads @ residuals / weights.sum(), rtol=1e-9)
    loads[on] = 0
    duals = np.linalg.solve(design[on].T, -loads @ design) / weights[on]
    assert ((duals > tau - 1) & (duals < tau)).all()


@pytest.mark.parametrize("tau", [0.4, 0.7])
def test_a_long_quantile_fit_in_a_band(tau, bands):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.sort(rng.normal(size=40_000)) + 1e4, rng.lognormal(size=40_000)])
    y = X @ [2, -1] + (1 + X[:, 1] / 4) * rng.standard_t(2, len(X))
    weights, offset = rng.exponential(size=len(X)) * (rng.random(len(X)) < 0.9), rng.normal(size=len(X))
    spoilt = np.where(weights[:, None] == 0, np.nan, X)
    fit = jaxreg.fit(Model(jaxreg.Quantile(tau)), spoilt, y + offset, weights=weights, offset=offset)
    assert bands == [True]
    assert_is_a_quantile_fit(
        dataclasses.replace(fit, schema=dataclasses.replace(fit.schema, has_offset=False)), X, y, weights, tau
    )


def test_a_band_that_is_too_narrow_is_never_believed(bands, monkeypatch):
    rng = np.random.default_rng(0)
    X, model = rng.normal(size=(40_000, 2)), Model(jaxreg.Quantile(0.4))
    monkeypatch.setattr(quantile_band, "_size", lambda *_: 1024)
    for _ in range(12):
        y = X.sum(1) + rng.normal(size=len(X))
        assert_is_a_quantile_fit(jaxreg.fit(model, X, y), X, y, np.ones(len(X)), 0.4)
    assert set(bands) == {False, True}
    with pytest.raises(ValueError, match="y must be finite"):
        jaxreg.fit(model, X, np.where(np.arange(len(X)) == 7, np.inf, y))


def test_an_outlier_hides_no_row_that_has_crossed_a_shortlists_fit(monkeypatch):
    monkeypatch.setattr(plan, "preprocessed_size", lambda _: 12)  # too few, as chance sometimes makes it
    rng = np.random.default_rng(0)
    X, model = rng.normal(size=(17_001, 2)), Model(jaxreg.Quantile(0.5))
    for _ in range(12):
        y = X.sum(1) + rng.normal(size=len(X))
        modest, gross = (jaxreg.fit(model, X, np.append(outlier, y[1:])) for outlier in (100, 1e15))
        np.testing.assert_allclose(gross.params, modest.params, rtol=0, atol=1e-8)


def test_rare_dummies_stay_in_a_resamples_shortlist(without_fallback):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(4000, 3)), rng.random((4000, 4)) < 0.008])
    weights = rng.poisson(1, (64, 4000))
    assert jaxreg.fit_many(Model(jaxreg.Quantile(0.5)), X, X.sum(1) + rng.standard_t(3, 4000), weights=weights).ok.all()


def test_small_jax_arrays_of_a_new_length_compile_nothing():
    X, y = simulate("poisson", n=125)
    rows = [(jnp.asarray(X[:n]), jnp.asarray(y[:n])) for n in (110, 125)]
    jaxreg.fit(Model(jaxreg.Poisson()), *rows[0])
    with compilations() as names:
        fit = jaxreg.fit(Model(jaxreg.Poisson()), *rows[1])
    assert not any("attempt" in name for name in names)
    assert fit.coef.dtype == jnp.float32
    assert_same_fit(fit, jaxreg.fit(Model(jaxreg.Poisson()), X, y), X, 1e-4)


def test_cross_validation_keeps_the_names_of_its_responses():
    X, Y = simulate("gaussian", batch=(2,))
    cv = jaxreg.cross_validate(Model(penalty=L1(1.0)), X, pd.DataFrame(Y.T, columns=["up", "down"]), n_alphas=3)
    assert cv.to_frame().response.tolist() == ["up"] * 3 + ["down"] * 3
    assert cv.fit.members.tolist() == ["up", "down"]
    assert "best for response down" in repr(cv)


def noisy(n, p):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, X[:, :3].sum(1) + rng.normal(size=n)


def test_one_huge_column_does_not_hide_the_others_from_a_wide_ridge_fit():
    X, y = noisy(40, 100)
    X[:, 5] *= 1e8
    assert_agree(jaxreg.fit(model := Model(penalty=L2(0.1), standardize=False), X, y), compiled(model, X, y), X)


def test_a_nearly_flat_lasso_is_solved_to_the_tolerance():
    X, y = noisy(40, 5)
    X[:, 1] = X[:, 0] + 1e-4 * X[:, 1]
    assert_same_fit(jaxreg.fit(model := Model(penalty=L1(1e-9)), X, y), compiled(model, X, y), X, 2e-8)


def test_odd_inputs(capfd):
    X, y = noisy(40, 2)
    for penalty in (None, L1(0.1)):
        assert jaxreg.fit(Model(penalty=penalty), X[:, :0], y).intercept == pytest.approx(y.mean())
    tiny = jaxreg.fit(Model(), X, y * 1e-170, weights=np.full(40, 1e-200))
    np.testing.assert_allclose(tiny.coef * 1e170, jaxreg.fit(Model(), X, y).coef)
    with pytest.raises(ValueError, match="offset must be finite"):
        jaxreg.fit(Model(jaxreg.Poisson(), L1(0.1), intercept=False), X, y > 0, offset=np.where(y > 0, 0, -np.inf))
    X[3] = np.inf, 0
    assert jaxreg.fit(Model(features=jaxreg.Polynomial(2)), X, y, weights=np.arange(40) != 3).ok
    assert capfd.readouterr() == ("", "")
