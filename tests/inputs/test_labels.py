"""The order of a response's classes, masked labels, and labels that a jitted function closes over."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import special
from sklearn import metrics as theirs
from sklearn.model_selection import GroupKFold

import jaxreg
from jaxreg import Model, metrics

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2))
CASE = RNG.logistic(size=60) < X @ [1.0, -0.5]
STAGE = (X @ [[1.0, 0, -1], [0, 1, 0]] + RNG.gumbel(size=(60, 3))).argmax(1)
GROUPS, HIDDEN = np.arange(60) % 3, np.arange(60) < 6
LOGISTIC, RIDGE = Model(jaxreg.Binomial()), Model(jaxreg.Binomial(), jaxreg.L2(0.1))
EXPECTED = sm.Logit(CASE, sm.add_constant(X)).fit(disp=0, tol=1e-12)
CHANCES = EXPECTED.predict()
TEXT = np.where(CASE, "case", "control")
STATUS = pd.Categorical(TEXT, ["control", "case"])


def levels(*order, **options):
    return pd.Categorical.from_codes(CASE.astype(int), order, **options)


ORDERED = {
    "bare": (STATUS, ["control", "case"]),
    "ordered": (pd.Series(levels("control", "case", ordered=True)), ["control", "case"]),
    "unused level": (pd.Series(STATUS.set_categories(["lost", "control", "dead", "case"])), ["control", "case"]),
    "frame": (pd.DataFrame({"status": STATUS}), ["control", "case"]),
    "numbers": (levels(7, 3), [7, 3]),
    "one before zero": (pd.Series(levels(1, 0)), [1, 0]),
    "bare one before zero": (levels(1, 0), [1, 0]),
    "booleans": (levels(True, False), [True, False]),
    "mixed": (pd.Series(levels("none", 1)), ["none", 1]),
    "enum": (pl.Series(TEXT, dtype=pl.Enum(["lost", "control", "case"])), ["control", "case"]),
    "frame of an enum": (pl.Series(TEXT, dtype=pl.Enum(["control", "case"])).to_frame(), ["control", "case"]),
}


@pytest.mark.parametrize(("y", "classes"), ORDERED.values(), ids=ORDERED)
def test_a_response_keeps_its_own_order(y, classes):
    fit = jaxreg.fit(LOGISTIC, X, y)
    assert fit.classes.tolist() == classes
    np.testing.assert_allclose(fit.params, EXPECTED.params, rtol=1e-7)
    assert fit.predict_labels(X).tolist() == [classes[int(chance > 0.5)] for chance in CHANCES]
    loss = theirs.log_loss(CASE, CHANCES)
    plain = [classes[int(case)] for case in CASE]
    for labels in (y, np.array(plain, object) if "none" in classes else plain):
        assert fit.score(X, labels) == pytest.approx(loss)
        assert metrics.log_loss(labels, CHANCES, classes=fit.classes) == pytest.approx(loss)
        area = metrics.roc_auc(labels, CHANCES, classes=fit.classes)
        assert area == pytest.approx(theirs.roc_auc_score(CASE, CHANCES))
        recall = metrics.precision_recall(labels, CHANCES, classes=fit.classes)[1]
        assert recall == pytest.approx(theirs.recall_score(CASE, CHANCES > 0.5))
    assert metrics.log_loss(y, CHANCES) == pytest.approx(loss)
    assert metrics.log_loss(y, np.c_[1 - CHANCES, CHANCES]) == pytest.approx(loss)
    assert metrics.roc_auc(y, CHANCES) == pytest.approx(theirs.roc_auc_score(CASE, CHANCES))
    assert metrics.precision_recall(y, CHANCES)[1] == pytest.approx(theirs.recall_score(CASE, CHANCES > 0.5))
    assert metrics.deviance_explained(y, CHANCES, jaxreg.Binomial()) == pytest.approx(EXPECTED.prsquared)


@pytest.mark.parametrize("name", ["bare", "ordered", "enum"])
def test_a_list_of_responses_keeps_their_order(name):
    fits = jaxreg.fit_many(LOGISTIC, X, [ORDERED[name][0]] * 2)
    np.testing.assert_allclose(fits.params, [EXPECTED.params] * 2, rtol=1e-5)


def test_a_dataframe_of_classes_is_matched_by_name():
    fit = jaxreg.fit(LOGISTIC, X, STATUS)
    costs = pd.DataFrame({"case": [0, 1], "control": [4, 0]}, ["case", "control"])  # A missed case costs 4.
    for given in (costs, costs[::-1], costs[["control", "case"]], pl.DataFrame(costs.to_dict("list"))):
        assert (fit.predict_labels(X, costs=given) == np.where(CHANCES > 0.2, "case", "control")).all()
    chances = pd.DataFrame({"case": CHANCES, "control": 1 - CHANCES})
    assert metrics.log_loss(STATUS, chances) == pytest.approx(theirs.log_loss(CASE, CHANCES))
    softmax = jaxreg.fit(Model(jaxreg.Multinomial()), X, STATUS)
    offset = pd.DataFrame({"case": np.ones(60), "control": 0})
    shifted = special.expit(special.logit(CHANCES) + 1)
    np.testing.assert_allclose(softmax.predict(X, offset=offset)[:, 1], shifted, rtol=1e-6)


def test_what_declares_no_order_is_sorted():
    assert jaxreg.fit(LOGISTIC, X, pl.Series(TEXT, dtype=pl.Categorical)).classes.tolist() == ["case", "control"]
    estimator = jaxreg.sklearn.LogisticRegression(C=np.inf).fit(X, pd.Series(STATUS))
    assert estimator.classes_.tolist() == ["case", "control"]
    np.testing.assert_allclose(estimator.coef_[0], -EXPECTED.params[1:], rtol=1e-7)


def test_a_multinomial_keeps_the_order_of_numeric_levels():
    y = pd.Categorical.from_codes(STAGE, [30, 10, 20, 5])
    chances = sm.MNLogit(STAGE, sm.add_constant(X)).fit(disp=0).predict()
    fit = jaxreg.fit(Model(jaxreg.Multinomial()), X, y)
    np.testing.assert_allclose(fit.predict(X), chances, rtol=1e-6)
    np.testing.assert_array_equal(fit.predict_labels(X), np.array([30, 10, 20])[chances.argmax(1)])
    for score in (fit.score(X, np.asarray(y)), metrics.log_loss(y, chances)):
        assert score == pytest.approx(theirs.log_loss(STAGE, chances))
    assert "over the classes 30, 10, 20" in repr(fit)


def test_responses_must_agree_on_their_order():
    with pytest.raises(ValueError, match="must share their levels and their order"):
        jaxreg.fit_many(LOGISTIC, X, pd.DataFrame({"a": STATUS, "b": pd.Categorical(TEXT)}))


def test_folds_and_scorers_follow_the_order():
    options = {"alphas": [0.1], "folds": 3, "scoring": "roc_auc"}
    search = jaxreg.cross_validate(RIDGE, X, levels(7, 3), **options)
    for (train, test), score in zip(search.folds, search.fold_scores[0], strict=True):
        assert abs(CASE[test].sum() - CASE.sum() / 3) < 1
        chances = jaxreg.fit(RIDGE, X[train], CASE[train]).predict(X[test])
        assert score == pytest.approx(theirs.roc_auc_score(CASE[test], chances))


RESULTS = {
    "contrast": lambda: jaxreg.infer(LOGISTIC, X, STATUS).contrast("x0"),
    "fit": lambda: jaxreg.fit(LOGISTIC, X, STATUS),
    "fit_many": lambda: jaxreg.fit_many(LOGISTIC, X, pd.DataFrame({"a": STATUS, "b": STATUS})),
    "fit_groups": lambda: jaxreg.fit_groups(LOGISTIC, X, STATUS, groups=GROUPS),
    "infer": lambda: jaxreg.infer(LOGISTIC, X, STATUS),
    "infer_groups": lambda: jaxreg.infer_groups(LOGISTIC, X, STATUS, groups=GROUPS),
    "bootstrap": lambda: jaxreg.bootstrap(LOGISTIC, X, STATUS, n_resamples=60),
    "summary": lambda: RESULTS["bootstrap"]().summary(),
    "bias_variance": lambda: RESULTS["bootstrap"]().bias_variance(),
    "jackknife": lambda: jaxreg.jackknife(LOGISTIC, X, STATUS),
    "path": lambda: jaxreg.path(RIDGE, X, STATUS, alphas=[0.1]),
    "cross_validate": lambda: jaxreg.cross_validate(RIDGE, X, STATUS, alphas=[0.1], folds=3),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_printed_result_says_which_class_is_modelled(name):
    assert repr(RESULTS[name]()).count("P(y = 'case')") == 1


@pytest.mark.parametrize("labels", [TEXT, np.where(CASE, "1", "2"), TEXT.astype(object), 2 * CASE - 1, CASE])
def test_a_masked_response_is_missing(labels):
    y = np.ma.array(labels, mask=HIDDEN)
    with pytest.raises(ValueError, match="row 0 is"):
        jaxreg.fit(LOGISTIC, X, y)
    fit, second = jaxreg.fit(LOGISTIC, X, y, missing="drop"), labels == max(labels)
    assert fit.classes.tolist() == sorted(set(labels.tolist()))
    np.testing.assert_allclose(fit.params, sm.Logit(second[6:], sm.add_constant(X[6:])).fit(disp=0).params, rtol=1e-7)
    assert np.isnan([metrics.log_loss(y, CHANCES), metrics.roc_auc(y, CHANCES)]).all()
    assert metrics.log_loss(y, CHANCES, weights=~HIDDEN) == pytest.approx(theirs.log_loss(second[6:], CHANCES[6:]))


@pytest.mark.parametrize("labels", [GROUPS, GROUPS.astype(str), GROUPS.astype("datetime64[D]")])
@pytest.mark.parametrize(
    "call",
    [
        lambda labels: jaxreg.fit_groups(Model(), X, CHANCES, groups=labels),
        lambda labels: jaxreg.infer(Model(), X, CHANCES, clusters=labels),
        lambda labels: jaxreg.bootstrap(Model(), X, CHANCES, strata=labels),
        lambda labels: jaxreg.cross_validate(Model(), X, CHANCES, groups=labels, folds=GroupKFold(3)),
    ],
)
def test_a_masked_label_of_a_row_is_missing(call, labels):
    with pytest.raises(ValueError, match="row 0 has none"):
        call(np.ma.array(labels, mask=HIDDEN))


def test_masked_groups_and_candidates_are_left_out():
    fits = jaxreg.fit_groups(Model(), X, CHANCES, groups=np.ma.masked_equal(GROUPS, 2), missing="drop")
    assert fits.groups.tolist() == [0, 1]
    np.testing.assert_allclose(fits.params[1], sm.OLS(CHANCES[1::3], sm.add_constant(X[1::3])).fit().params)
    effects = jaxreg.scan(Model(), X, CHANCES, np.ma.array(STAGE, mask=HIDDEN)[:, None])
    expected = sm.OLS(CHANCES[6:], sm.add_constant(np.c_[X, STAGE][6:])).fit().params[-1]
    assert effects.coef[0] == pytest.approx(expected, rel=1e-4)


def test_closed_over_labels_under_jit():
    y, weights = jnp.asarray(np.r_[9, 2 * CASE[1:] - 1]), jnp.arange(60) > 0
    both, stages = jnp.stack([y, y]), jnp.asarray(5 * STAGE)
    shares = special.softmax(np.c_[X, X[:, 0] ** 2], 1)

    @jax.jit
    def results(X, chances, shares):
        scores = [metric(y, chances, weights=weights) for metric in (metrics.log_loss, metrics.roc_auc)]
        return jaxreg.fit_many(LOGISTIC, X, both, weights=weights).params, *scores, metrics.log_loss(stages, shares)

    params, *scores = results(X, CHANCES, shares)
    np.testing.assert_allclose(params[1], sm.Logit(CASE[1:], sm.add_constant(X[1:])).fit(disp=0).params, atol=1e-3)
    expected = [metric(CASE[1:], CHANCES[1:]) for metric in (theirs.log_loss, theirs.roc_auc_score)]
    np.testing.assert_allclose(scores, [*expected, theirs.log_loss(STAGE, shares)], rtol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda X, y, w, g: jaxreg.fit(LOGISTIC, X, y, weights=w, missing="drop"),
        lambda X, y, w, g: jaxreg.fit_groups(LOGISTIC, X, y, groups=g, weights=w),
        lambda X, y, w, g: jaxreg.infer(LOGISTIC, X, y, clusters=g, weights=w, weight_kind="frequency").fit,
        lambda X, y, w, g: jaxreg.bootstrap(LOGISTIC, X, y, weights=w, strata=g, n_resamples=8).fit,
        lambda X, y, w, g: jaxreg.cross_validate(LOGISTIC, X, y, weights=w, folds="loo").fit,
    ],
)
def test_every_kind_of_verb_finds_closed_over_classes(call):
    closed_over = jnp.asarray(2 * CASE - 1), jnp.ones(60), jnp.asarray(GROUPS)
    assert jax.eval_shape(lambda X: call(X, *closed_over), X).classes.tolist() == [-1, 1]


def test_a_closed_over_response_still_chooses_the_dtype(x64):
    y = jnp.asarray(CHANCES)
    assert jax.eval_shape(lambda X: jaxreg.fit(Model(), X, y).coef, X.astype(np.float32)).dtype == np.float64


def test_a_multinomial_explains_nothing_of_noise():
    rng = np.random.default_rng(1)
    table = jaxreg.infer(Model(jaxreg.Multinomial()), rng.normal(size=(400, 2)), rng.integers(5, size=400))
    assert table.adjusted_r2 == pytest.approx(1 - (1 - table.r2) * 399 / 397)
    assert abs(table.adjusted_r2) < 0.02
