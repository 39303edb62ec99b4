"""One fit: outside answers, optimality and invariances."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from oracle import CASES, optimality
from sklearn import linear_model, preprocessing
from support import FAMILIES, assert_same_fit, simulate

import jaxreg
from jaxreg import L1, L2, ElasticNet, Model, fit

POISSON = Model(jaxreg.Poisson())


def test_worked_examples():
    x = [1, 2, 3, 4, 5]
    np.testing.assert_allclose(fit(Model(), x, [52, 60, 67, 76, 84]).params, [43.8, 8.0], rtol=1e-13)
    np.testing.assert_allclose(fit(POISSON, x, [1, 1, 2, 4, 8]).params, [-1.02461185, 0.61292511], atol=1e-8)
    ridge = fit(Model(jaxreg.Binomial(), L2(0.1)), [*x, 6], [0, 0, 0, 1, 1, 1])
    assert ridge.predict([3.5]) == pytest.approx(0.5, abs=1e-9)
    errors = np.subtract([200, 250, 300, 280, 320], [190, 270, 295, 250, 330])
    assert 2 * jaxreg.losses.squared(errors, 0 * errors).mean() == 305
    assert 2 * jaxreg.losses.pinball(errors, 0 * errors).mean() == 15


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gaussian", {"penalty": L1(0.1), "standardize": False}),
        ("poisson", {"penalty": L2(0.1), "intercept": False}),
        ("binomial", {"penalty": L1(0.02), "intercept": False, "solver": jaxreg.ProximalGradient()}),
        ("poisson", {"solver": jaxreg.ProximalGradient()}),
    ],
)
def test_options(family, options):
    X, y = simulate(family)
    model = Model(FAMILIES[family], **options)
    result = fit(model, X, y)
    assert optimality(family, model, result, X, y)[0] < 1e-8
    assert model.intercept or result.intercept == 0


@pytest.mark.parametrize("link", ["log", "inverse"])
def test_gaussian_with_a_curved_link_matches_statsmodels(link):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 2, 100)
    y = 3 / (1 + x) + rng.normal(0, 0.3, 100)
    peer = sm.families.Gaussian({"log": sm.families.links.Log, "inverse": sm.families.links.InversePower}[link]())
    expected = sm.GLM(y, sm.add_constant(x), peer).fit(tol=1e-14, tol_criterion="params").params
    np.testing.assert_allclose(fit(Model(jaxreg.Gaussian(link)), x, y).params, expected, rtol=1e-7)


def test_a_wide_lasso_matches_scikit_learn_with_exact_zeros():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40, 300))
    y = X[:, :3] @ [2, -1, 1.5] + 0.3 * rng.standard_normal(40)
    for alpha in (0.3, 0.01, 50.0):
        expected = linear_model.Lasso(alpha, tol=1e-14, max_iter=10**6).fit(X, y).coef_
        result = fit(Model(penalty=L1(alpha), standardize=False), X, y)
        np.testing.assert_allclose(result.coef, expected, atol=1e-9)
        np.testing.assert_array_equal(result.coef == 0, expected == 0)


def test_polynomial_features_are_scikit_learns():
    X, y = simulate("gaussian", p=3)
    peer = preprocessing.PolynomialFeatures(3, include_bias=False).fit(X)
    result = fit(Model(features=jaxreg.Polynomial(3)), X, y)
    assert result.feature_names == tuple(peer.get_feature_names_out())
    np.testing.assert_allclose(
        result.coef, sm.OLS(y, sm.add_constant(peer.transform(X))).fit(method="qr").params[1:], rtol=1e-7
    )
    np.testing.assert_allclose(result.predict(X), peer.transform(X) @ result.coef + result.intercept, atol=1e-10)
    assert fit(Model(features=jaxreg.Polynomial(0)), X, y).predict(X[:1]) == pytest.approx(y.mean())


def test_a_start_changes_the_work_and_not_the_answer():
    X, y = simulate("poisson")
    for model in (POISSON, Model(jaxreg.Poisson(), ElasticNet(0.05))):
        cold = fit(model, X, y)
        assert fit(model, X, y, start=cold).n_steps < cold.n_steps
        for start in (cold, cold.params, cold.coef, np.full(5, 300.0), np.full(5, -300.0)):
            assert_same_fit(fit(model, X, y, start=start), cold, X, 2e-8)


def test_exposure():
    X, y = simulate("poisson")
    years = np.random.default_rng(0).uniform(0.5, 2, len(y))
    result = fit(POISSON, X, y, exposure=years)
    assert_same_fit(result, fit(POISSON, X, y, offset=np.log(years)), X, 1e-12)
    np.testing.assert_allclose(result.predict(X, exposure=years), years * result.predict(X, exposure=1.0))
    np.testing.assert_allclose(result.predict(X, offset=0.0, scale="link"), X @ result.coef + result.intercept)
    assert result.score(X, y, exposure=years) == pytest.approx(result.objective, rel=1e-12)
    for forgetful in (lambda: result.predict(X), lambda: result.score(X, y)):
        with pytest.raises(ValueError, match="fitted with an offset or exposure"):
            forgetful()

    unexposed = np.where(y == 0, 0, years)
    assert_same_fit(
        fit(POISSON, X, y, exposure=unexposed), fit(POISSON, X[y > 0], y[y > 0], exposure=years[y > 0]), X, 2e-8
    )
    with pytest.raises(ValueError, match=r"exposure must be finite and positive.* row \d+ is 0"):
        fit(POISSON, X, y, exposure=np.where(y == 1, 0, years))
    with pytest.raises(ValueError, match="exposure needs a log link"):
        fit(Model(), X, y, exposure=years)


def test_a_fit_prints_pickles_and_is_immutable():
    X, y = simulate("poisson")
    result = fit(POISSON, X, y)
    assert all(word in str(result) for word in ("Poisson", "OK", "intercept", "x3"))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).predict(X), result.predict(X))
    with pytest.raises(AttributeError):
        result.coef = 0


@pytest.mark.parametrize(("family", "penalty"), [("binomial", None), ("gaussian", L2(0.1)), ("multinomial", None)])
def test_one_long_fit_is_read_in_blocks(family, penalty, without_fallback):
    X, y = simulate(family, n=110_001, p=10)
    X[:, 0] += 1.7e5
    X[:, 1] = np.arange(len(y)) > len(y) - 60  # which a sample of the rows misses
    weights, model = np.arange(len(y)) % 3, Model(CASES[family].family, penalty)
    junk = np.asfortranarray(np.where(weights[:, None] == 0, [np.nan, 1e300] * 5, X))
    result = fit(model, junk, y, weights=weights)
    violation, objective = optimality(family, model, result, X, y, weights)
    assert violation < 1e-8
    assert result.objective == pytest.approx(objective, rel=1e-10)
