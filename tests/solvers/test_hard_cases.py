"""Inputs with no estimate, and inputs that only look as if they had none."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from oracle import optimality
from scipy import optimize
from support import FAMILIES, assert_same_fit, failure, simulate

import jaxreg
from jaxreg import L1, L2, FitError, Model, Status, fit, fit_many

LOGISTIC, POISSON = Model(jaxreg.Binomial()), Model(jaxreg.Poisson())


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_complete_and_quasi_separation(link):
    for x, y in [([-2, -1, 1, 2], [0, 0, 1, 1]), ([-2, -1, 1, 2, 0, 0], [0, 0, 1, 1, 0, 1]), ([1, 2, 3], [1, 1, 1])]:
        assert failure(Model(jaxreg.Binomial(link)), x, y).status is Status.SEPARATED


def test_a_penalty_cures_separation_unless_it_spares_the_column():
    x, y = [-2, -1, 1, 2], [0, 0, 1, 1]
    for penalty in (L2, L1):
        assert fit(Model(jaxreg.Binomial(), penalty(0.01)), x, y).coef > 0
        assert failure(Model(jaxreg.Binomial(), penalty(0.01, factor=[0])), x, y).status is Status.SEPARATED
        assert failure(Model(jaxreg.Binomial(), penalty(0.01)), x, [0, 0, 0, 0]).status is Status.SEPARATED


def test_a_poisson_group_of_zeros_is_named():
    error = failure(POISSON, [0, 0, 0, 1, 1, 1], [2, 3, 1, 0, 0, 0])
    assert "(x0 to -inf)" in str(error)
    assert pickle.loads(pickle.dumps(error)).status is Status.SEPARATED


def test_separation_agrees_with_a_linear_program():
    rng = np.random.default_rng(0)
    X = np.dstack([rng.normal(size=(300, 16, 2)), rng.random((300, 16, 2)) < 0.25])
    y = rng.logistic(size=(300, 16)) < 1.5 * X[..., 0]
    signed = np.dstack([np.ones((300, 16, 1)), X]) * np.where(y, 1, -1)[..., None]
    separated = [optimize.linprog(-A.sum(0), -A, np.zeros(16), bounds=(-1, 1)).fun < -1e-7 for A in signed]
    assert 50 < sum(separated) < 250
    np.testing.assert_array_equal(fit_many(LOGISTIC, X, y).status, np.where(separated, Status.SEPARATED, Status.OK))


def test_no_false_alarms():
    x = np.arange(6.0)
    np.testing.assert_allclose(fit(POISSON, x, np.exp(1 + 2 * x)).params, [1, 2], rtol=1e-8)
    np.testing.assert_allclose(fit(POISSON, x, np.ones(6)).params, 0, atol=1e-12)
    np.testing.assert_allclose(fit(Model(), x, 1e9 + 0 * x).params, [1e9, 0], rtol=1e-15, atol=1e-9)
    strong = fit(LOGISTIC, [0, 1], [1e-9, 1 - 2**-30], weights=[1e9, 1e9])
    np.testing.assert_allclose(strong.params, [np.log(1e-9 / (1 - 1e-9)), np.log((2**30 - 1) * (1e9 - 1))], rtol=1e-7)

    x, y = np.array([1.0, 2, 3, 4, 5, 6]), np.array([0, 1, 0, 0, 1, 1])
    for far in (1e3, 1e8, 1e12):
        np.testing.assert_allclose(fit(LOGISTIC, [*x, far], [*y, 1]).params, fit(LOGISTIC, x, y).params, rtol=1e-7)


def test_large_columns_and_responses_do_not_overflow():
    x = np.linspace(0, 3000, 100)
    y = np.random.default_rng(0).poisson(np.exp(1 + x / 1000))
    base = fit(POISSON, x / 1000, y)
    np.testing.assert_allclose(fit(POISSON, x, y).params * [1, 1000], base.params, rtol=1e-8)
    for unit in (1e-100, 1e-8, 1e8, 1e100):
        np.testing.assert_allclose(fit(POISSON, x / 1000, y * unit).coef, base.coef, rtol=1e-8)
        np.testing.assert_allclose(fit(Model(), x * unit**2, y * unit).coef * unit, fit(Model(), x, y).coef, rtol=1e-12)


def test_an_optimum_on_the_edge_of_the_mean():
    error = failure(Model(jaxreg.Binomial("log")), np.arange(5), np.array([1, 3, 6, 10, 10]) / 10, weights=10)
    assert error.status is Status.BOUNDARY
    assert failure(Model(jaxreg.Poisson("identity")), [0, 0, 0, 1, 1, 1], [2, 3, 1, 0, 0, 0]).status is Status.BOUNDARY


@pytest.mark.parametrize("standardize", [True, False])
def test_collinear_columns_get_the_minimum_norm(standardize):
    rng = np.random.default_rng(0)
    x, dummy, z = rng.normal(size=50), 1.0 * (rng.random(50) < 0.4), rng.normal(size=50)
    X, y = np.column_stack([x, 3 * x, dummy, 1 - dummy, np.full(50, 0.1), z]), x + dummy + rng.normal(size=50)
    result = fit(Model(standardize=standardize), X, y)

    centred = np.delete(X - X.mean(0), 4, 1)
    unit = centred.std(0) if standardize else 1
    np.testing.assert_allclose(
        result.coef, np.insert(np.linalg.pinv(centred / unit, 1e-10) @ y / unit, 4, 0), atol=1e-12
    )
    np.testing.assert_array_equal(result.identified, [False] * 6 + [True])
    assert result.estimable(X).all()
    assert not result.estimable(X[:6] + np.eye(6))[:5].any()


def test_more_columns_than_rows():
    X, y = simulate("gaussian", n=8, p=20)
    result = fit(Model(intercept=False, standardize=False), X, y)
    np.testing.assert_allclose(result.coef, np.linalg.pinv(X) @ y, atol=1e-10)
    assert not result.identified.any()
    ridge = Model(penalty=L2(1e-3))
    assert optimality("gaussian", ridge, fit(ridge, X, y), X, y)[0] < 1e-12


def test_a_repeated_column_under_the_lasso():
    X, y = simulate("gaussian", p=3)
    X, model = X[:, [0, 1, 2, 2]], Model(penalty=jaxreg.ElasticNet(0.01, 1.0))
    assert optimality("gaussian", model, fit(model, X, y), X, y)[0] < 1e-10


def test_rows_of_weight_zero_may_hold_anything():
    X, y = simulate("poisson", n=30)
    junk = np.array([1e30, np.nan, -np.inf])
    padded = fit(
        POISSON,
        np.vstack([X, np.tile(junk[:, None], 4)]),
        [*y, *junk],
        weights=[1] * 30 + [0] * 3,
        offset=[0] * 30 + [*junk],
    )
    assert_same_fit(padded, fit(POISSON, X, y), X, 1e-12)


def test_running_out_of_steps_is_reported():
    X, y = simulate("binomial")
    X[:, 1] = X[:, 0] + 0.02 * X[:, 1]
    assert failure(Model(jaxreg.Binomial(), solver=jaxreg.Newton(max_steps=1)), X, y).status is Status.NOT_CONVERGED
    for penalty in (L2(0.0), L1(0.0)):
        assert_same_fit(fit(Model(jaxreg.Binomial(), penalty), X, y), fit(LOGISTIC, X, y), X, 2e-8)


def test_float32_is_right_or_says_that_it_is_not():
    x = jnp.arange(10_000, dtype=jnp.float32)
    assert fit(Model(), x, 2020 + 2020 * x).coef == pytest.approx(2020, rel=1e-6)

    rng, statuses = np.random.default_rng(0), set()
    for first_year in (0, 20, 200, 2000):
        years = first_year + np.arange(21, dtype=np.float32)
        X, y = np.column_stack([years, years**2]), (rng.normal(size=21) + np.arange(21) ** 2 / 50).astype(np.float32)
        try:
            got = fit(Model(), jnp.asarray(X), jnp.asarray(y))
            np.testing.assert_allclose(
                got.coef * X.std(0), exact := fit(Model(), X, y).coef * X.std(0), atol=1e-4 * abs(exact).max()
            )
            statuses.add(Status.OK)
        except FitError as error:
            statuses.add(error.status)
    assert statuses == {Status.OK, Status.ILL_CONDITIONED}


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_ridge_on_very_wide_data(family):
    X, y = simulate(family, n=30, p=20_000)
    weights, factor = np.arange(30) % 5, np.append([0, 3], np.ones(19_998))
    for alpha in (1e-3, 100.0):
        model = Model(FAMILIES[family], L2(alpha, factor=factor))
        result = fit(model, X, y, weights=weights)
        assert optimality(family, model, result, X, y, weights)[0] < 1e-9
        assert result.identified.all()


def test_sorted_timestamps_are_not_taken_for_a_constant():
    y = 2.0 * np.arange(40)
    assert fit(Model(), 1e15 + np.arange(40), y).coef == pytest.approx(2, rel=1e-8)
    assert fit(Model(), jnp.float32(1.7e9) + 640 * jnp.arange(40), y).coef == pytest.approx(2 / 640, rel=1e-4)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_a_huge_offset_that_the_columns_can_absorb(family):
    X, y = simulate(family)
    model = Model(FAMILIES[family])
    base = fit(model, X, y).params
    for shift in ([800, 0, 0, 0, 0], [-800, 0, 0, 0, 0], [0, 0, 0, 300, 0]):
        np.testing.assert_allclose(fit(model, X, y, offset=shift[0] + X @ shift[1:]).params + shift, base, atol=1e-6)


def test_a_response_of_one_class_is_named_as_the_cause():
    assert "y takes one value only" in str(failure(Model(jaxreg.Binomial(), L2(0.1)), [1, 2, 3], [0, 0, 0]))


@pytest.mark.parametrize("penalty", [None, jaxreg.L1(0.1), jaxreg.L2(0.1)])
def test_a_batch_of_nothing_but_successes_is_separated(penalty):
    """The weights' sum rounds to just below 1 for some of these numbers of rows."""
    rng, weights = np.random.default_rng(0), np.arange(128) < np.arange(113, 129)[:, None]
    fits = jaxreg.fit_many(Model(jaxreg.Binomial(), penalty), rng.normal(size=(128, 4)), np.ones(128), weights=weights)
    assert (fits.status == Status.SEPARATED).all()
