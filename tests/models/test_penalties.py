"""The group lasso, bounds, and the combinations that are refused."""

import numpy as np
import pytest
from oracle import optimality
from scipy import optimize
from support import assert_same_fit, failure, simulate

import jaxreg
from jaxreg import L1, Binomial, Firth, GroupLasso, Huber, Model, Quantile, Status, fit

NNLS = Model(bounds=(0, None), intercept=False)


def test_groups_of_one_are_a_lasso():
    X, y = simulate("poisson", p=8)
    grouped, lasso = (fit(Model(jaxreg.Poisson(), each), X, y) for each in (GroupLasso(0.1, range(8)), L1(0.1)))
    assert_same_fit(grouped, lasso, X, 2e-8)
    np.testing.assert_array_equal(grouped.coef == 0, lasso.coef == 0)
    assert 0 < (lasso.coef == 0).sum() < 8


@pytest.mark.parametrize(("n", "standardize"), [(120, True), (120, False), (20, True)])
def test_a_group_lasso_on_hard_designs(n, standardize):
    for seed, alpha in enumerate([0.3, 0.03, 1e-3, 1e-5, 30]):
        X, y = simulate("gaussian", n=n, p=60, seed=seed)
        X = X.cumsum(1).cumsum(1) if seed % 2 else X  # neighbours then have a correlation of 0.999
        X[:, :3] = np.eye(3)[np.arange(n) % 3]
        model = Model(penalty=GroupLasso(alpha, np.arange(60) // 3), standardize=standardize)
        result = fit(model, X, y)
        assert optimality("gaussian", model, result, X, y)[0] < 2e-8
        assert np.isin((result.coef == 0).reshape(20, 3).sum(1), [0, 3]).all()


@pytest.mark.parametrize("shape", [(120, 12), (15, 60)])
def test_non_negative_least_squares_matches_scipy(shape):
    for seed in range(6):
        X, y = simulate("gaussian", *shape, seed=seed)
        X = abs(X).cumsum(1) if seed % 2 else abs(X)
        result, (coef, distance) = fit(NNLS, X, y + 1), optimize.nnls(X, y + 1)
        assert 2 * len(y) * result.objective == pytest.approx(distance**2, rel=1e-9, abs=1e-12)
        np.testing.assert_allclose(result.predict(X), X @ coef, atol=1e-7)
        assert (result.coef >= 0).all()
        if shape[0] > shape[1]:
            np.testing.assert_array_equal(result.coef == 0, coef == 0)


def test_refits_under_bounds_equal_fits():
    X, y = simulate("poisson", p=6)
    model = Model(jaxreg.Poisson(), bounds=(0, [None, 0.1, None, None, 0, None]))
    boot = jaxreg.bootstrap(model, X, y, n_resamples=32)
    for member, weights in zip(boot.fits, boot.resample_weights(np.arange(32)), strict=True):
        assert_same_fit(member, fit(model, X, y, weights=weights), X, 1e-6)
        assert optimality("poisson", model, member, X, y, weights)[0] < 1e-5


def test_bounds_with_separated_constant_and_repeated_columns():
    x, y = [-2, -1, 1, 2], [0, 0, 1, 1]
    assert failure(Model(Binomial(), bounds=(0, None)), x, y).status is Status.SEPARATED
    assert fit(Model(Binomial(), bounds=(None, 0)), x, y).coef == 0
    assert fit(Model(Binomial(), bounds=(None, 7.3)), x, y).coef == 7.3

    X, y = simulate("gaussian", p=2)
    result = fit(Model(bounds=(0.5, None)), np.column_stack([X[:, 0], X[:, 0], np.ones(120)]), y + 40 * X[:, 0])
    assert result.coef[2] == 0.5
    assert not result.identified.any()
    np.testing.assert_allclose(result.coef[:2].sum(), 40 + fit(Model(), X[:, 0], y).coef, rtol=1e-8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Model(jaxreg.Poisson(), Firth()), "Firth needs the Binomial"),
        (lambda: Model(Binomial("probit"), Firth()), "logit link"),
        (lambda: Model(Binomial(), Firth(), bounds=(0, 1)), "bounds cannot be combined with Firth"),
        (lambda: Model(penalty=GroupLasso(1, [0]), bounds=(0, 1)), "bounds cannot be combined with GroupLasso"),
        (lambda: Model(Quantile(), GroupLasso(1, [0])), "GroupLasso needs a smooth family"),
        (lambda: Model(Huber(), bounds=(0, 1)), "bounds need a smooth family"),
        (lambda: Model(Quantile(), solver=jaxreg.Newton()), "needs the InteriorPoint"),
        (lambda: Model(solver=jaxreg.InteriorPoint()), "not Gaussian"),
        (lambda: Model(bounds=(1, 0)), "above its upper"),
        (lambda: Model(bounds=0), "must be a pair"),
        (lambda: Model(bounds=(np.nan, 1)), "lower bound must be"),
        (lambda: fit(Model(bounds=([0, 0], None)), [1, 2], [1, 2]), r"lower bound must have shape \(1,\)"),
        (lambda: fit(Model(penalty=GroupLasso(1, [0, 0])), [1, 2], [1, 2]), r"groups must have shape \(1,\)"),
        (lambda: GroupLasso(1, [[0, 1], [2]]), "one label for each column"),
        (lambda: Quantile(1), "strictly between 0 and 1"),
        (lambda: fit(Model(Quantile([0.1, 0.9])), [1, 2], [1, 2]), "fit_many takes a batch"),
        (lambda: Huber(epsilon=0.5), "at least 1"),
        (lambda: jaxreg.Tweedie(0.5), "at least 1"),
        (lambda: jaxreg.NegativeBinomial(0), "positive"),
        (lambda: jaxreg.Gamma("logit"), "link must be one of"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()
