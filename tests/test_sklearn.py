import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model, model_selection, pipeline, preprocessing
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import check_estimator
from support import EXHAUSTIVE, simulate

from jaxreg import sklearn as ours

WEIGHTS = np.random.default_rng(0).uniform(0.2, 3, 120)
TIGHT = {"tol": 1e-12, "max_iter": 100_000}
NEWTON = {"solver": "newton-cholesky", "tol": 1e-12}


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("LinearRegression", "gaussian", {"positive": True}),
        ("Ridge", "gaussian", {"alpha": 30}),
        ("Lasso", "gaussian", {"alpha": 0.1, **TIGHT}),
        ("ElasticNet", "gaussian", {"alpha": 0.1, **TIGHT}),
        ("RidgeCV", "gaussian", {"alphas": np.geomspace(1e-3, 1e3, 25), "store_cv_results": True}),
        ("RidgeCV", "gaussian", {"scoring": "r2"}),
        ("RidgeCV", "gaussian", {"cv": 3}),
        ("LassoCV", "gaussian", {"cv": 7, **TIGHT}),
        ("ElasticNetCV", "gaussian", {"l1_ratio": [0.2, 0.9], **TIGHT}),
        ("LogisticRegression", "binomial", {"C": 0.3, "class_weight": "balanced", **NEWTON}),
        ("LogisticRegression", "multinomial", NEWTON),
        ("PoissonRegressor", "poisson", {"alpha": 0.1, **NEWTON}),
        ("GammaRegressor", "gamma", NEWTON),
        ("TweedieRegressor", "tweedie", {"power": 1.4, **NEWTON}),
        ("QuantileRegressor", "quantile", {"quantile": 0.3, "alpha": 0.01}),
        ("HuberRegressor", "huber", {"alpha": 3, **TIGHT}),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_changing_the_import_gives_the_same_model(name, data, options):
    X, y = simulate(data)
    got, peer = (getattr(module, name)(**options).fit(X, y, sample_weight=WEIGHTS) for module in (ours, linear_model))
    tol = 1e-3 if name == "HuberRegressor" else 1e-6  # its L-BFGS stops early, whatever its tol
    for attribute in (
        "coef_",
        "intercept_",
        "alpha_",
        "alphas_",
        "l1_ratio_",
        "mse_path_",
        "best_score_",
        "cv_results_",
        "scale_",
    ):
        if hasattr(peer, attribute):
            expected = getattr(peer, attribute)
            assert np.shape(getattr(got, attribute)) == np.shape(expected)
            np.testing.assert_allclose(getattr(got, attribute), expected, atol=tol * np.abs(expected).max())
    assert pickle.loads(pickle.dumps(got)).score(X, y) == pytest.approx(peer.score(X, y), abs=tol)
    current = {
        name for name, value in peer.get_params().items() if not (isinstance(value, str) and value == "deprecated")
    }
    assert current <= set(got.get_params())


def test_least_norm_in_raw_units_and_many_targets():
    X, Y = simulate("gaussian", batch=(3,))
    X[:, 1] = 50 * X[:, 0]
    for name, options in (
        ("LinearRegression", {}),
        ("Ridge", {"alpha": np.array([1, 10, 100])}),
        ("RidgeCV", {"alpha_per_target": True}),
    ):
        got, peer = (getattr(module, name)(**options).fit(X, Y.T) for module in (ours, linear_model))
        np.testing.assert_allclose(got.coef_, peer.coef_, atol=1e-8)


def test_in_a_pipeline_and_a_grid_search():
    X, y = simulate("binomial")
    frame, labels = pd.DataFrame(X).add_prefix("c"), np.where(y, "yes", "no")

    def search(module):
        steps = pipeline.make_pipeline(preprocessing.StandardScaler(), module.LogisticRegression(**NEWTON))
        grid = {"logisticregression__class_weight": [None, {"yes": 2}]}
        return model_selection.GridSearchCV(steps, grid, scoring="neg_log_loss").fit(frame, labels)

    np.testing.assert_allclose(*(search(module).cv_results_["mean_test_score"] for module in (ours, linear_model)))


def test_convergence_warnings():
    X, y = simulate("binomial")
    with pytest.warns(ConvergenceWarning, match="more than max_iter"):
        ours.LogisticRegression(max_iter=1).fit(X, y)
    with pytest.warns(ConvergenceWarning, match="separated"):
        assert ours.LogisticRegression(C=np.inf).fit(X, X[:, 0] > 0).score(X, X[:, 0] > 0) == 1


@pytest.mark.parametrize("name", ours.__all__ if EXHAUSTIVE else ["Ridge"])
def test_scikit_learns_own_checks(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = check_estimator(getattr(ours, name)(), on_fail=None)
    assert [(each["check_name"], each["exception"]) for each in results if each["status"] == "failed"] == []
