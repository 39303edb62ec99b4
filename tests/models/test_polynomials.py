"""Polynomials in columns far from zero, against exact rational arithmetic."""

from fractions import Fraction

import jax
import numpy as np
import pytest

import jaxreg
from jaxreg import Model, Polynomial, fit, fit_many

YEARS = np.arange(1950.0, 2021)
TREND = np.sin((YEARS - 1950) / 9)
Y = TREND + np.random.default_rng(0).normal(0, 0.2, (4, len(YEARS)))


def exact(x, y, degree):
    """The least-squares coefficients and fitted values."""
    design = np.array([[Fraction(value) ** power for power in range(degree + 1)] for value in x])
    system = design.T @ np.column_stack([design, [Fraction(value) for value in y]])
    for j in range(degree + 1):
        row = system[j] / system[j, j]
        system -= np.outer(system[:, j], row)
        system[j] = row
    return system[:, -1].astype(float), (design @ system[:, -1]).astype(float)


@pytest.mark.parametrize("degree", [3, 7, 12])
def test_a_high_degree_in_raw_years(degree):
    model, (params, fitted) = Model(features=Polynomial(degree)), exact(YEARS, Y[0], degree)
    result = fit(model, YEARS, Y[0])
    np.testing.assert_allclose(result.params, params, rtol=1e-8)
    np.testing.assert_allclose(result.predict(YEARS), fitted, atol=1e-9)
    assert result.identified.all()
    assert result.estimable(YEARS).all()


def test_raw_years_in_every_verb():
    model = Model(features=Polynomial(7))
    fitted = np.array([exact(YEARS, y, 7)[1] for y in Y])
    own = YEARS + 100 * np.arange(4)[:, None]
    np.testing.assert_allclose(fit_many(model, own[..., None], Y).predict(own[..., None]), fitted, atol=1e-6)
    np.testing.assert_allclose(jax.jit(jax.vmap(lambda y: fit(model, YEARS, y)))(Y).predict(YEARS), fitted, atol=2e-4)

    boot = jaxreg.bootstrap(model, YEARS, Y[0], n_resamples=8)
    third = fit(model, YEARS, Y[0], weights=boot.resample_weights(3), start=boot.fit)
    np.testing.assert_allclose(boot.fits.predict(YEARS)[3], third.predict(YEARS), atol=1e-6)
    split = jaxreg.bias_variance(model, lambda key: (YEARS, TREND + jax.random.normal(key, (71,))), YEARS, TREND)
    assert split.variance.mean() == pytest.approx(8 / 71, rel=0.05)


def test_interactions_with_a_far_column():
    rng = np.random.default_rng(1)
    X = np.column_stack([YEARS, rng.normal(size=71), rng.uniform(500, 510, 71)])
    features = Polynomial(3)
    result, moved = (fit(Model(features=features), each, Y[0]) for each in (X, X - [1985, 0, 505]))
    np.testing.assert_allclose(result.predict(X), moved.predict(X - [1985, 0, 505]), atol=1e-9)
    np.testing.assert_allclose(features.expand(X) @ result.coef + result.intercept, result.predict(X), atol=1e-7)


def test_a_zero_penalty_and_a_stray_row_lose_no_accuracy():
    features, fitted = Polynomial(7), exact(YEARS[1:], Y[0, 1:], 7)[1]
    weights = np.stack([YEARS > 1950, YEARS > 0])
    fits = fit_many(Model(penalty=jaxreg.L2(0.0), features=features), np.append(0, YEARS[1:]), Y[0], weights=weights)
    np.testing.assert_allclose(fits[0].predict(YEARS[1:]), fitted, atol=1e-6)
