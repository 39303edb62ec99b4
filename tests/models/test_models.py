"""Properties that hold for every family under every penalty, on seeded data."""

import jax.numpy as jnp
import numpy as np
import pytest
from oracle import CASES, optimality
from pairings import LINK_VARIANTS, MODELS, PENALTIES, N
from scipy import stats
from support import assert_same_fit, simulate

from jaxreg import FitError, Model, Status, fit, fit_many


def draw(name, seed, batch=()):
    rng, (X, y) = np.random.default_rng(seed), simulate(name, n=N, seed=seed, batch=batch)
    return X, y, rng.integers(0, 3, N), rng.normal(0, 0.2, (N, 3) if name == "multinomial" else N)


@pytest.mark.usefixtures("without_fallback")
@pytest.mark.parametrize(("name", "kind"), MODELS)
def test_properties(name, kind):
    """As one test, these compile once."""
    model = Model(CASES[name].family, **PENALTIES[kind])
    check_optimality_and_invariances(name, model)
    if name not in LINK_VARIANTS:
        check_that_a_batch_equals_a_loop(name, model)


def check_optimality_and_invariances(name, model):
    for seed in range(6):
        X, y, weights, offset = draw(name, seed)
        weights[weights.cumsum() > N] = 0
        result = fit(model, X, y, weights=weights, offset=offset)
        violation, objective = optimality(name, model, result, X, y, weights, offset)
        assert violation < 3e-8
        assert result.objective == pytest.approx(objective, rel=1e-9)

        rows = np.random.default_rng(seed).permutation(np.repeat(np.arange(N), weights))
        assert_same_fit(fit(model, X[rows], y[rows], offset=offset[rows]), result, X, 2e-8)

        units, shifts = np.array([1e-8, 1e8, 1, 3600]), np.array([0, 0, -5e3, 1.7e9])
        bounds = model.bounds and tuple(bound / units for bound in model.bounds)
        rescaled = Model(model.family, model.penalty, bounds=bounds)
        rescaled = fit(rescaled, X * units + shifts, y, weights=1e-20 * weights, offset=offset)
        np.testing.assert_allclose(rescaled.coef * units * X.std(0), result.coef * X.std(0), atol=2e-8)

        if model.penalty is None:
            permuted = fit(model, X[:, ::-1], y, weights=weights, offset=offset)
            np.testing.assert_allclose(permuted.coef[..., ::-1] * X.std(0), result.coef * X.std(0), atol=2e-8)
            if np.isfinite(getattr(result, "theta", np.inf)) and model.family.estimates:
                chance = result.theta / (result.theta + result.predict(X, offset=offset))
                objective = np.average(
                    stats.poisson.logpmf(y, y) - stats.nbinom.logpmf(y, result.theta, chance), 0, weights
                )
            assert result.score(X, y, weights=weights, offset=offset) == pytest.approx(objective, rel=1e-9)


def check_that_a_batch_equals_a_loop(name, model):
    X, Y, _, offset = draw(name, 0, batch=(16,))
    weights = np.random.default_rng(1).exponential(size=Y.shape)
    for member, y, own in zip(fit_many(model, X, Y, weights=weights, offset=offset), Y, weights, strict=True):
        single = fit(model, X, y, weights=own, offset=offset)
        assert_same_fit(member, single, X, 1e-6)
        assert member.objective == pytest.approx(single.objective, rel=1e-6 if name == "negative-binomial" else 1e-8)
        np.testing.assert_array_equal(member.coef == 0, single.coef == 0)


@pytest.mark.parametrize("name", CASES)
def test_float32_is_accurate_or_says_that_it_is_not(name):
    model, solved = Model(CASES[name].family), 0
    for seed in range(8):
        X, y, *_ = draw(name, seed)
        X, y = X.astype(np.float32), y.astype(np.float32)
        try:
            result = fit(model, jnp.asarray(X), jnp.asarray(y))
        except FitError as error:
            assert error.status is Status.ILL_CONDITIONED  # noqa: PT017
            continue
        assert result.coef.dtype == jnp.float32
        assert_same_fit(result, fit(model, X, y), X, 1e-4)
        solved += 1
    assert solved >= 7
