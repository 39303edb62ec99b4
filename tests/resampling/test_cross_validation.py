import dataclasses
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from oracle import CASES
from sklearn import metrics as peer
from sklearn import model_selection
from support import assert_same_fit, simulate

import jaxreg
from jaxreg import L1, L2, ElasticNet, Model, Polynomial, cross_validate, fit

N = 120
X, Y = simulate("gaussian")
LASSO = Model(penalty=L1(1))


def candidate(model, alpha=None, l1_ratio=None, degree=None):
    numbers = {name: value for name, value in {"alpha": alpha, "l1_ratio": l1_ratio}.items() if value is not None}
    features = model.features if degree is None else Polynomial(int(degree))
    return dataclasses.replace(
        model, penalty=model.penalty and dataclasses.replace(model.penalty, **numbers), features=features
    )


def by_loop(cv, model, X, y, **rows):
    """The folds' scores, from nothing but `fit` and `score`."""
    columns, scores = cv.candidates(), np.empty(cv.fold_scores.shape)
    for place in np.ndindex(np.shape(cv.scores)):
        own = candidate(model, **{name: column[place] for name, column in columns.items()})
        for fold, parts in enumerate(cv.folds):
            train, test = ((X[part], y[part], {name: each[part] for name, each in rows.items()}) for part in parts)
            scores[(*place, fold)] = fit(own, *train[:2], **train[2]).score(*test[:2], **test[2])
    return scores


@pytest.mark.parametrize(
    ("name", "p", "penalty", "options"),
    [
        ("gaussian", 4, ElasticNet(1), {"l1_ratios": [0, 0.3, 1]}),
        ("gaussian", 200, L1(1), {}),
        ("gaussian", 2, L2(1), {"degrees": [2, 1]}),
        ("poisson", 1, None, {"degrees": range(4)}),
        ("binomial", 4, L1(1), {}),
        ("multinomial", 11, L2(1), {}),
    ],
)
def test_scores_equal_a_loop_of_fit(name, p, penalty, options):
    (X, y), rng, model = simulate(name, p=p), np.random.default_rng(0), Model(CASES[name].family, penalty)
    rows = {"weights": rng.integers(0, 4, N), "offset": rng.normal(0, 0.1, N)}
    X[rows["weights"] == 0] = np.nan
    y = np.array(["no", "yes", "zero"])[y.astype(int)] if name in ("binomial", "multinomial") else y
    cv = cross_validate(model, X, y, folds=3, n_alphas=4, **options, **rows)
    expected = by_loop(cv, model, X, y, **rows)
    np.testing.assert_allclose(cv.fold_scores, expected, rtol=1e-6)
    held = [rows["weights"][test].sum() for _, test in cv.folds]
    np.testing.assert_allclose(cv.scores, np.average(expected, -1, held), rtol=1e-6)
    assert cv.best.score == cv.scores.min()
    for choice in (cv.best, cv.one_se):
        own = fit(candidate(model, choice.alpha, choice.l1_ratio, choice.degree), X, y, **rows)
        np.testing.assert_allclose(choice.fit.params, own.params, atol=3e-8 * abs(own.params).max())
    assert "<- best" in str(pickle.loads(pickle.dumps(cv)))
    assert len(cv.to_frame()) == cv.scores.size


@pytest.mark.parametrize("noise", [1, 1e-7])
def test_many_least_squares_fits_are_scored_as_each_is(noise):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3)) + np.array([0, 1e6, -5])
    rows = {"weights": rng.integers(0, 4, 600), "offset": rng.normal(size=600)}
    y = (X - X.mean(0)) @ [1, -2, 0] + rows["offset"] + noise * rng.normal(size=600)
    X[rows["weights"] == 0] = y[rows["weights"] == 0, None] = np.nan
    cv = cross_validate(LASSO, X, y, folds=3, alphas=np.geomspace(1, 1e-3, 8), **rows)
    np.testing.assert_allclose(cv.fold_scores, by_loop(cv, LASSO, X, y, **rows), rtol=1e-6)


def test_the_grid_of_long_data_begins_where_the_first_column_enters():
    X, y = simulate("gaussian", n=150_000)
    top = abs((y - y.mean()) @ (X - X.mean(0)) / X.std(0)).max() / len(y)
    np.testing.assert_allclose(jaxreg.path(LASSO, X + 1e4, y, n_alphas=2).alphas[0], top, rtol=1e-7)


def test_the_one_standard_error_rule():
    cv = cross_validate(LASSO, X, Y, folds=10)
    np.testing.assert_allclose(cv.se, cv.fold_scores.std(1, ddof=1) / 10**0.5)
    best = cv.scores.argmin()
    assert cv.best_alpha == cv.alphas[best]
    assert cv.one_se.alpha == cv.alphas[cv.scores <= cv.scores[best] + cv.se[best]].max() > cv.best_alpha


def held_out(**options):
    return [test for _, test in cross_validate(Model(), X, Y, **options).folds]


def test_kinds_of_fold():
    np.testing.assert_array_equal(np.sort(np.concatenate(held_out(folds=7))), np.arange(N))
    assert (held_out(key=1)[0] != held_out(key=2)[0]).any()
    rare = np.arange(N) < 10
    assert [rare[test].sum() for test in held_out(strata=rare)] == [2] * 5
    stores = pd.Series(np.sqrt(np.arange(N)).astype(int)).map("store {}".format)
    assert sum(stores[test].nunique() for test in held_out(groups=stores)) == stores.nunique()
    assert np.ptp([len(test) for test in held_out(groups=stores)]) <= 4

    splitter = model_selection.TimeSeriesSplit(6)
    for options in ({"folds": 6, "ordered": True}, {"folds": splitter}, {"folds": list(splitter.split(X))}):
        np.testing.assert_equal(list(cross_validate(Model(), X, Y, **options).folds), list(splitter.split(X)))
    np.testing.assert_array_equal(held_out(folds=np.where(rare, "a", "b"))[0], np.arange(10))

    months = pd.Series(pd.Categorical(np.repeat(["Jan", "Feb", "Mar"], 40), ["Jan", "Feb", "Mar"], ordered=True))
    assert [test[0] for test in held_out(folds=2, ordered=True, groups=months)] == [40, 80]
    np.testing.assert_equal(held_out(folds=np.where(rare, 0, -1)), [np.arange(10)])

    kept = np.arange(N) % 4 > 0
    np.testing.assert_allclose(
        cross_validate(LASSO, X, Y, weights=kept).scores, cross_validate(LASSO, X[kept], Y[kept]).scores
    )


def test_metrics_know_their_direction():
    X, y = simulate("binomial")
    model = Model(jaxreg.Binomial(), L2(1))
    by_loss, by_auc, by_peer = (
        cross_validate(model, X, y, n_alphas=6, scoring=s) for s in (None, "roc_auc", peer.log_loss)
    )
    np.testing.assert_allclose(by_peer.scores, by_loss.scores)
    assert by_peer.best_alpha == by_loss.best_alpha
    assert by_auc.best.score == by_auc.scores.max() > by_auc.scores.min()
    by_correlation = cross_validate(
        LASSO, *simulate("gaussian"), alphas=[0.3, 0.01], scoring=lambda y, p: np.corrcoef(y, p)[0, 1]
    )
    assert by_correlation.higher_is_better
    train, test = by_auc.folds[2]
    chances = fit(candidate(model, by_auc.alphas[3]), X[train], y[train]).predict(X[test])
    assert by_auc.fold_scores[3, 2] == pytest.approx(peer.roc_auc_score(y[test], chances))


@pytest.mark.parametrize(
    ("p", "model"),
    [
        (4, Model(penalty=L2(1, factor=[1, 2, 3, 0.5]))),
        (45, Model(penalty=L2(1))),
        (45, Model(penalty=L2(1), standardize=False, intercept=False)),
        (4, Model(penalty=L2(1), standardize=False)),
        (4, LASSO),
        (4, Model(jaxreg.Huber())),
    ],
)
def test_leave_one_out_is_exact(p, model):
    (X, y), weights = simulate("gaussian", n=30, p=p), np.arange(30) % 4
    X[:, 0] = np.arange(30) == 1 if model.penalty else X[:, 0]
    X[2, 1] = 999_999 if model.standardize and p > 4 else X[2, 1]
    options = {"alphas": [10, 0.1, 1e-3]} if model.penalty else {}
    cv = cross_validate(model, X, y, folds="loo", weights=weights, **options)
    expected = by_loop(cv, model, X, y, weights=weights)
    np.testing.assert_allclose(cv.fold_scores, expected, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(cv.scores, np.average(expected, -1, weights[weights > 0]), rtol=1e-6)
    if model.family.quadratic:
        pooled = cross_validate(model, X, y, folds="loo", weights=weights, scoring="mse", **options)
        np.testing.assert_allclose(pooled.scores, 2 * cv.scores)


def test_each_response_gets_its_own_choice(monkeypatch):
    monkeypatch.setattr("jaxreg.resampling.selection.held_out.CHUNK_CELLS", 250)
    x = X[:, 0] / X[:, 0].std()
    frame = pd.DataFrame({"flat": Y - Y, "line": x, "cubic": x**3, "bad": np.nan}) + np.random.default_rng(5).normal(
        size=(N, 4)
    )
    options = {"degrees": [1, 3], "n_alphas": 24}
    cv = cross_validate(LASSO, x, frame, **options)
    for i, name in enumerate(["flat", "line", "cubic"]):
        own = cross_validate(LASSO, x, frame[name], **options)
        np.testing.assert_allclose(cv.scores[i], own.scores, rtol=1e-6)
        assert (cv.one_se.degree[i], cv.one_se.alpha[i]) == pytest.approx((own.one_se.degree, own.one_se.alpha))
        np.testing.assert_allclose(cv.one_se.fit[i].predict(x), own.one_se.fit.predict(x), atol=1e-7)
    assert list(cv.one_se.degree[:3]) == [1, 1, 3]
    assert np.isnan(cv.best_alpha[3])
    assert cv.fit.status[3] == jaxreg.Status.INVALID_INPUT
    assert "best for response bad" in str(cv)


def test_under_jit(x64):
    traced = jax.jit(lambda y, key: cross_validate(LASSO, X, y, key=key, n_alphas=5, scoring="r2"))(Y, 3)
    eager = cross_validate(LASSO, X, Y, key=3, n_alphas=5, scoring="r2")
    np.testing.assert_allclose(traced.fold_scores, eager.fold_scores, atol=1e-6)
    assert_same_fit(traced.fit, eager.fit, X, 2e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "at least 2"),
        ({"folds": 121}, "no more than the rows"),
        ({"folds": "five"}, "folds must be"),
        ({"folds": [([0, 1], [])]}, "both to train on and to hold out"),
        ({"folds": [([0, 1], [500])]}, "pairs of indices"),
        ({"folds": "loo", "ordered": True}, "must be a number"),
        ({"scoring": "accuracy"}, "scoring must be"),
        ({"scoring": lambda y, p: np.nan}, "pass higher_is_better"),
        ({"scoring": lambda y, p: np.nan, "higher_is_better": True}, "no candidate has a score"),
        ({"l1_ratios": [0.5]}, "needs an ElasticNet"),
        ({"weights": np.ones((2, N))}, "only y"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        cross_validate(LASSO, X, Y, **options)
