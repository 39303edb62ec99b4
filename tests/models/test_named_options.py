"""Options that name the features."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.optimize import lsq_linear

import jaxreg
from jaxreg import L1, L2, GroupLasso, Model

RNG = np.random.default_rng(0)
X = RNG.normal(size=(50, 3))
Y = X @ [1.0, -2.0, 0.5] + RNG.normal(size=50)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
CENTRED = X - X.mean(0)
by_name = pytest.mark.parametrize("kind", [dict, pd.Series])


def ridge(factor):
    return np.linalg.solve(CENTRED.T @ CENTRED / 50 + np.diag(factor), CENTRED.T @ Y / 50)


@by_name
def test_a_factor_is_matched_by_name(kind):
    fit = jaxreg.fit(Model(penalty=L1(9, factor=kind({"c": 1, "b": 1, "a": 0}))), FRAME, Y)
    np.testing.assert_allclose(fit.coef, [np.polyfit(X[:, 0], Y, 1)[0], 0, 0])
    model = Model(penalty=L2(1.0, factor=kind({"c": 3, "a": 1, "b": 2})), standardize=False)
    np.testing.assert_allclose(jaxreg.path(model, FRAME, Y, alphas=[1.0]).fits.coef[0], ridge([1, 2, 3]), rtol=1e-6)


def test_a_named_factor_can_be_traced():
    model = Model(penalty=L2(1.0, factor={"x2": 3.0, "x0": 1.0, "x1": 2.0}), standardize=False)
    np.testing.assert_allclose(jax.jit(jaxreg.fit)(model, X, Y).coef, ridge([1, 2, 3]), rtol=1e-4)


@pytest.mark.parametrize("data", [X, FRAME, pd.DataFrame(X)])
def test_a_default_index_is_positional(data):
    model = Model(penalty=L2(1.0, factor=pd.Series([1, 2, 3])), standardize=False)
    np.testing.assert_allclose(jaxreg.fit(model, data, Y).coef, ridge([1, 2, 3]))


def test_integer_names_are_names():
    model = Model(penalty=L2(1.0, factor={0: 1, 1: 2, 2: 3}), standardize=False)
    np.testing.assert_allclose(jaxreg.fit(model, pd.DataFrame(X, columns=[2, 0, 1]), Y).coef, ridge([3, 1, 2]))


@by_name
def test_bounds_are_matched_by_name(kind):
    model = Model(bounds=(kind({"c": -np.inf, "b": 0, "a": -np.inf}), {"b": None, "c": 9, "a": 0.3}))
    expected = lsq_linear(CENTRED, Y - Y.mean(), ([-np.inf, 0, -np.inf], [0.3, np.inf, 9]), method="bvls").x
    np.testing.assert_allclose(jaxreg.fit(model, FRAME, Y).coef, expected, atol=1e-8)
    with pytest.raises(ValueError, match="above its upper bound"):
        jaxreg.fit(Model(bounds=(kind({"c": 0, "b": 0, "a": 2}), [1, 3, 3])), FRAME, Y)


@by_name
def test_groups_and_coefficients_are_matched_by_name(kind):
    model = Model(penalty=GroupLasso(0.5, kind({"c": "alone", "a": "pair", "b": "pair"})), standardize=False)
    value = jaxreg.objective(model, kind({"b": 4, "c": 1, "intercept": 2, "a": 3}), FRAME, Y)
    assert value == pytest.approx(np.mean((Y - 2 - X @ [3, 4, 1]) ** 2) / 2 + 0.5 * (5 * 2**0.5 + 1))


def test_a_fit_to_reordered_columns_is_matched_by_name():
    fit = jaxreg.fit(Model(), FRAME[["c", "a", "b"]], Y)
    assert jaxreg.objective(Model(), fit, FRAME, Y) == pytest.approx(
        np.mean((Y - Y.mean() - CENTRED @ ridge([0] * 3)) ** 2) / 2
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"a": 1, "b": 1, "c": 1, "d": 1}, "has the unknown names 'd'"),
        ({"a": 1, "b": 1}, "lacks 'c'"),
        (pd.Series(1, ["a", "b", "c", "a"]), "repeats 'a'"),
    ],
)
@pytest.mark.parametrize(
    "call",
    [
        lambda values: jaxreg.fit(Model(penalty=L2(1.0, factor=values)), FRAME, Y),
        lambda values: jaxreg.fit(Model(penalty=GroupLasso(1.0, values)), FRAME, Y),
        lambda values: jaxreg.fit(Model(bounds=(None, values)), FRAME, Y),
        lambda values: jaxreg.fit(Model(), FRAME, Y, start=values),
    ],
)
def test_wrong_names_are_refused(call, values, message):
    with pytest.raises(ValueError, match=message):
        call(values)


def test_a_masked_option_is_refused():
    with pytest.raises(ValueError, match="factor must be"):
        L2(1.0, factor=np.ma.array([1, 2, 3], mask=[0, 1, 0]))


@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_a_dataframe_for_each_response_is_matched_by_name(missing):
    responses = pd.DataFrame({"u": Y, "v": Y**2})
    weights, offset = pd.DataFrame({"v": np.arange(50.0), "u": 1.0}), pd.DataFrame({"v": X[:, 0] ** 2, "u": 0.0})
    fits = jaxreg.fit_many(Model(), FRAME, responses, weights=weights, offset=offset, missing=missing)
    expected = [sm.WLS(responses[own] - offset[own], sm.add_constant(X), weights[own]).fit() for own in "uv"]
    np.testing.assert_allclose(fits.params, [own.params for own in expected], rtol=1e-5)
    scores = fits.score(FRAME, responses[["v", "u"]], weights=weights, offset=offset, missing=missing)
    np.testing.assert_allclose(scores, [own.ssr / own.model.weights.sum() / 2 for own in expected], rtol=1e-6)
    fitted = [own.fittedvalues + offset[name] for own, name in zip(expected, "uv", strict=True)]
    np.testing.assert_allclose(fits.predict(FRAME, offset=offset), fitted, atol=1e-5)
    np.testing.assert_allclose(jaxreg.metrics.mae(responses, (responses + np.array([1, 2]))[["v", "u"]]), [1, 2])
