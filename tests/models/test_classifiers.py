"""Labels, thresholds, the multinomial family and Firth's correction."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracle import optimality
from scipy import optimize, special
from sklearn import datasets, linear_model
from support import assert_same_fit, failure, simulate

import jaxreg
from jaxreg import L1, L2, Binomial, Firth, Model, Multinomial, Status, fit, fit_many

LOGISTIC, SOFTMAX, FIRTH = Model(Binomial()), Model(Multinomial()), Model(Binomial(), Firth())


@pytest.mark.parametrize("labels", [(False, True), (-1, 1), (1, 2), ("no", "yes"), (2**53 - 2, 2**53 - 1)])
def test_any_two_labels(labels):
    X, y = simulate("binomial")
    base, named = fit(LOGISTIC, X, y), np.array(labels)[y.astype(int)]
    for held in (named, named.tolist(), pd.Series(named), pd.Series(named, dtype="category"), pl.Series(named)):
        result = fit(LOGISTIC, X, held)
        np.testing.assert_array_equal(result.params, base.params)
        np.testing.assert_array_equal(result.predict_labels(X), np.where(base.predict(X) > 0.5, labels[1], labels[0]))
        assert result.score(X, held) == base.score(X, y)


def test_labels_that_are_missing_unknown_or_too_many():
    X, y = simulate("binomial")
    named = np.where(y, "yes", "no").astype(object)
    result = fit(LOGISTIC, X, named)
    for absent in (None, np.nan, pd.NA):
        named[3] = absent
        with pytest.raises(ValueError, match=r"labels \['no', 'yes'\], but row 3"):
            fit(LOGISTIC, X, named)
    named[3] = "maybe"
    with pytest.raises(ValueError, match="needs 2 classes, but y has 3"):
        fit(LOGISTIC, X, named)
    with pytest.raises(ValueError, match="row 3"):
        result.score(X, named)
    assert fit(LOGISTIC, X, named, weights=np.arange(120) != 3).classes.tolist() == ["no", "yes"]
    with pytest.raises(ValueError, match="from 2 to 200 classes, but y has 1"):
        fit(SOFTMAX, X, 0 * y)


def test_thresholds_and_costs():
    X, Y = simulate("binomial", batch=(3,))
    Y[2] = 0
    fits = fit_many(LOGISTIC, X, Y)
    expected = np.where(fits.ok[:, None], fits.predict(X) > 0.2, np.nan)
    for rule in ({"threshold": 0.2}, {"costs": (1, 4)}, {"costs": [[0, 1], [4, 0]]}):
        np.testing.assert_array_equal(fits.predict_labels(X, **rule), expected)
    for rule in ({"threshold": 2}, {"costs": [1, 2, 3]}, {"threshold": 0.5, "costs": (1, 1)}):
        with pytest.raises(ValueError, match=next(iter(rule))):
            fits.predict_labels(X, **rule)


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
def test_a_multinomial_matches_scikit_learn():
    X, y = datasets.load_wine(return_X_y=True)
    X, names = (X - X.mean(0)) / X.std(0), np.array(["barbera", "barolo", "grignolino"])
    peer = linear_model.LogisticRegression(C=1 / (0.01 * len(y)), solver="newton-cholesky", tol=1e-14).fit(X, names[y])
    result = fit(Model(Multinomial(), L2(0.01)), X, names[y])
    np.testing.assert_allclose(result.coef, peer.coef_, atol=1e-8)
    np.testing.assert_allclose(result.predict(X), peer.predict_proba(X), atol=1e-8)
    np.testing.assert_array_equal(result.predict_labels(X), peer.predict(X))
    assert (result.predict_labels(X, costs=[[0, 1e9, 1e9], [0, 0, 1], [0, 1, 0]]) == "barbera").all()
    assert "grignolino" in str(pickle.loads(pickle.dumps(result)))
    assert fit(Model(Multinomial(), L2(0.01)), X, names[y], start=result).n_steps < result.n_steps


def test_two_classes_are_a_logistic_regression():
    X, y = simulate("binomial")
    np.testing.assert_allclose(np.diff(fit(SOFTMAX, X, y).params, axis=0)[0], fit(LOGISTIC, X, y).params, rtol=1e-7)


def small_multinomials(seed):
    """Datasets, and whether a linear program finds each separated."""
    rng = np.random.default_rng(seed)
    X = np.dstack([rng.normal(size=(200, 20, 1)), rng.random((200, 20, 1)) < 0.5])
    Y = (X[..., :1] * [1.5, 0, -1.5] + rng.gumbel(size=(200, 20, 3))).argmax(2)
    margins = np.einsum("bncd,bnj->bncdj", np.eye(3)[Y][:, :, None] - np.eye(3), np.dstack([np.ones((200, 20, 1)), X]))
    programs = (optimize.linprog(-A.sum(0), -A, np.zeros(60), bounds=(-1, 1)) for A in margins.reshape(200, 60, 9))
    return X, Y, np.array([program.fun < -1e-7 for program in programs])


def test_multinomial_separation_agrees_with_a_linear_program():
    X, Y, separated = small_multinomials(0)
    assert 30 < separated.sum() < 170
    np.testing.assert_array_equal(fit_many(SOFTMAX, X, Y).status, np.where(separated, Status.SEPARATED, Status.OK))


@pytest.mark.parametrize("seed", [8, 23, 37, 97])
def test_a_barely_separated_multinomial_is_no_estimate(seed):
    X, Y, separated = small_multinomials(seed)
    np.testing.assert_array_equal(fit_many(SOFTMAX, X, Y).status, np.where(separated, Status.SEPARATED, Status.OK))


def test_hard_multinomial_cases():
    X, y = datasets.load_iris(return_X_y=True)
    assert failure(SOFTMAX, X, y).status is Status.SEPARATED
    X, y = simulate("multinomial", n=150)
    base = fit(SOFTMAX, X, y)
    repeated = fit(SOFTMAX, X[:, [0, 1, 2, 2]], y)
    np.testing.assert_allclose(
        repeated.predict(X[:, [0, 1, 2, 2]]), fit(SOFTMAX, X * [1, 1, 1, 0], y).predict(X), rtol=1e-7
    )
    np.testing.assert_array_equal(repeated.identified, [[True, True, True, False, False]] * 3)
    lowest = fit(Model(Multinomial(), bounds=(0, None)), X, y).coef
    np.testing.assert_allclose(lowest, base.coef - base.coef.min(0), atol=1e-7)
    far = np.vstack([X, 1e6 * X[:1]])
    assert_same_fit(fit(SOFTMAX, far, np.append(y, base.predict_labels(far[-1:]))), base, X, 1e-7)
    assert "a class has no rows" in str(failure(Model(Multinomial(3), L1(0.1)), X, y % 2))

    X, y = simulate("multinomial", n=30, p=200)
    model = Model(Multinomial(), L1(0.05))
    assert optimality("multinomial", model, fit(model, X, y), X, y)[0] < 1e-8


def test_a_multinomial_in_every_verb(x64):
    X, y = simulate("multinomial")
    model = Model(Multinomial(3))
    boot = jaxreg.bootstrap(model, X, y, n_resamples=32)
    assert (boot.se.shape, boot.interval().shape, boot.fits.predict(X).shape) == ((3, 5), (3, 5, 2), (32, 120, 3))
    assert "2: x3" in str(boot)
    mapped = jax.jit(jax.vmap(lambda w, y: fit(model, X, y, weights=w), (0, None)))(
        boot.resample_weights(np.arange(32)), y
    )
    np.testing.assert_allclose(mapped.predict(X), boot.fits.predict(X), atol=1e-6)
    with pytest.raises(ValueError, match=r"Multinomial\(n_classes\)"):
        jax.jit(lambda y: fit(SOFTMAX, X, y))(y)

    truth = boot.fit.predict(X)
    split = jaxreg.bias_variance(model, lambda key: (X, jax.random.categorical(key, np.log(truth))), X, truth)
    assert split.variance.shape == (120, 3)
    assert split.bias2.mean() < split.variance.mean() / 50


def test_firth_adds_a_half_to_each_cell_of_a_table():
    result = fit(FIRTH, [0, 1], [0 / 7, 5 / 5], weights=[7, 5])
    np.testing.assert_allclose(result.predict([0, 1]), [0.5 / 8, 5.5 / 6], rtol=1e-8)
    assert "Firth" in str(failure(LOGISTIC, [0, 1], [0, 1]))


def test_firth_solves_its_score_equations_alone_and_in_a_batch():
    X, Y = simulate("binomial", n=25, batch=(32,))
    Y[0], Y[1], weights = X[:, 0] > 0, 0, np.random.default_rng(0).integers(0, 4, (32, 25))
    design, fits = np.column_stack([np.ones(25), X]), fit_many(FIRTH, X, Y, weights=weights)
    for member, y, w in zip(fits, Y, weights, strict=True):
        single = fit(FIRTH, X.repeat(w, 0), y.repeat(w))
        mean = special.expit(design @ single.params)
        leverage = np.square(np.linalg.qr(design * np.sqrt(w * mean * (1 - mean))[:, None])[0]).sum(1)
        np.testing.assert_allclose((w * (y - mean) + leverage * (0.5 - mean)) @ design / design.max(0), 0, atol=3e-7)
        assert_same_fit(member, single, X, 1e-6)
        assert member.objective == pytest.approx(single.objective, rel=1e-7)
    repeated = fit(FIRTH, X[:, [0, 1, 2, 2]], Y[0])
    np.testing.assert_allclose(
        repeated.predict(X[:, [0, 1, 2, 2]]), fit(FIRTH, X * [1, 1, 1, 0], Y[0]).predict(X), rtol=1e-6
    )
