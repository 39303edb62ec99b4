"""A batch equals a loop, and its members do not disturb one another."""

import numpy as np
import pytest
from support import FAMILIES, assert_same_fit, simulate

import jaxreg
from jaxreg import L2, ElasticNet, Model, Status, fit, fit_many

B = 70


@pytest.fixture(autouse=True)
def small_tiles(pretend):
    """Several tiles, the last of them short."""
    pretend(max_tile=16)


@pytest.mark.usefixtures("without_fallback")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("penalty", "own_design"), [(None, False), (None, True), (ElasticNet(0.03), False)])
def test_responses_and_datasets(family, penalty, own_design):
    X, Y = simulate(family, batch=(B,), own_design=own_design)
    model = Model(FAMILIES[family], penalty)
    fits = fit_many(model, X, Y)
    assert fits.predict(X).shape == Y.shape
    for i, member in enumerate(fits):
        own = X[i] if own_design else X
        single = fit(model, own, Y[i])
        assert_same_fit(member, single, own, 1e-6)
        assert member.objective == pytest.approx(single.objective, rel=1e-9)
        np.testing.assert_array_equal(member.coef == 0, single.coef == 0)
    if penalty is None:
        np.testing.assert_allclose(fits.score(X, Y), fits.objective, rtol=1e-9)


@pytest.mark.usefixtures("without_fallback")
@pytest.mark.parametrize(("family", "kind"), [("gaussian", L2), ("binomial", L2), ("poisson", ElasticNet)])
def test_weights_and_penalties(family, kind):
    (X, y), rng = simulate(family), np.random.default_rng(1)
    weights, alphas = rng.poisson(1, (B, len(y))), np.geomspace(1e-4, 1, B)
    fits = fit_many(Model(FAMILIES[family], kind(alphas)), X, y, weights=weights)
    for member, own, alpha in zip(fits, weights, alphas, strict=True):
        single = fit(Model(FAMILIES[family], kind(alpha)), X, y, weights=own)
        assert_same_fit(member, single, X, 1e-6)
        assert member.objective == pytest.approx(single.objective, rel=1e-9)


@pytest.mark.usefixtures("without_fallback")
def test_exposures_starts_and_ragged_datasets():
    (X, Y), rng = simulate("poisson", batch=(B,), own_design=True), np.random.default_rng(2)
    exposure, present = rng.uniform(0.5, 2, Y.shape), np.arange(120) < rng.integers(60, 120, (B, 1))
    X[~present], Y[~present] = np.nan, np.nan
    model = Model(jaxreg.Poisson())
    fits = fit_many(model, X, Y, weights=present, exposure=exposure, start=np.zeros((B, 5)))
    for i, rows in enumerate(present):
        assert_same_fit(fits[i], fit(model, X[i, rows], Y[i, rows], exposure=exposure[i, rows]), X[i, rows], 1e-6)
    np.testing.assert_allclose(fits.score(X, Y, weights=present, exposure=exposure), fits.objective, rtol=1e-9)


@pytest.mark.usefixtures("without_fallback")
def test_an_ill_conditioned_shared_design_stays_on_the_batched_route():
    x = np.linspace(1, 3, 120)
    Y = np.random.default_rng(3).poisson(np.exp(1 + np.sin(2 * x)), (B, 120))
    model = Model(jaxreg.Poisson(), features=jaxreg.Polynomial(7))
    fits = fit_many(model, x, Y)
    for i in range(0, B, 9):
        np.testing.assert_allclose(fits[i].predict(x), fit(model, x, Y[i]).predict(x), rtol=1e-6)


def test_each_member_has_its_own_status():
    X, Y = simulate("poisson", batch=(B,), own_design=True)
    model, weights = Model(jaxreg.Poisson()), np.ones(Y.shape)
    healthy = fit_many(model, X, Y, weights=weights)
    X[0, :, 1] = 7.0
    Y[1, 3], X[2, 5, 0], Y[3, 0], weights[4, 9], weights[5] = np.nan, np.inf, -1, -1, 0
    Y[6] = 0
    weights[7, 1:], Y[7, 0] = 0, 3
    fits = fit_many(model, X, Y, weights=weights)

    np.testing.assert_array_equal(
        fits.status[:8], [Status.OK, *[Status.INVALID_INPUT] * 5, Status.SEPARATED, Status.OK]
    )
    np.testing.assert_array_equal(np.isnan(fits.params).all(1), ~fits.ok)
    np.testing.assert_array_equal(np.isnan(fits.predict(X[9])).all(1), ~fits.ok)
    np.testing.assert_array_equal(fits.identified[0], [False, True, False, True, True])
    np.testing.assert_allclose(fits.params[7], [np.log(3), 0, 0, 0, 0], atol=1e-8)
    assert np.isfinite(fits.filled(0.0).params).all()
    assert "5 INVALID_INPUT" in str(fits)
    for i in range(8, B):
        assert_same_fit(fits[i], healthy[i], X[i], 1e-6)


def test_a_bad_row_of_a_shared_design_fails_only_those_who_weight_it():
    X, y = simulate("gaussian")
    X[0, 0], X[1, 1], y[2] = np.nan, 1e30, np.nan
    weights = np.tile(np.arange(120) > 2, (B, 1))
    weights[[0, 1, 2], [0, 1, 2]] = True
    fits = fit_many(Model(), X, y, weights=weights)
    np.testing.assert_array_equal(fits.status[:3], [Status.INVALID_INPUT, Status.OK, Status.INVALID_INPUT])
    for i in range(3, B):
        assert_same_fit(fits[i], fit(Model(), X[3:], y[3:]), X[3:], 1e-6)


def test_a_batch_of_one_keeps_its_axis():
    X, y = simulate("gaussian")
    fits = fit_many(Model(), X, y[None])
    assert fits.coef.shape == (1, 4)
    assert_same_fit(fits[-1], fit(Model(), X, y), X, 1e-6)
    with pytest.raises(IndexError):
        fits[1]


@pytest.mark.usefixtures("without_fallback")
@pytest.mark.parametrize(
    ("family", "options"), [("poisson", {}), ("gaussian", {"standardize": False}), ("gaussian", {"intercept": False})]
)
def test_a_collinear_shared_design_stays_on_the_batched_route(family, options):
    (X, y), rng = simulate(family, p=2), np.random.default_rng(4)
    X = np.column_stack([X, np.eye(3)[np.arange(120) % 3], X @ [2, -1], np.zeros(120)])
    model, weights = Model(FAMILIES[family], **options), rng.poisson(1, (B, 120))
    for member, own in zip(fit_many(model, X, y, weights=weights), weights, strict=True):
        single = fit(model, X, y, weights=own)
        assert_same_fit(member, single, X, 1e-6)
        np.testing.assert_array_equal(member.identified, single.identified)
        assert member.estimable(X).all()
