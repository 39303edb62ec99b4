"""Failed members that are filled with a value."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxreg
from jaxreg import Model

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 1))
LABELS = np.stack([RNG.random(30) < 0.5, X[:, 0] > 0]).astype(float)  # The second member is separated.


@pytest.mark.parametrize("value", [0.0, 0.5])
def test_a_filled_member_predicts_with_its_value(value):
    fits = jaxreg.fit_many(Model(jaxreg.Binomial()), X, LABELS)
    filled, eta = fits.filled(value), value * (1 + X[:, 0])
    assert filled.ok.tolist() == [True, False]
    assert np.isnan(fits.predict(X)[1]).all()
    np.testing.assert_allclose(filled.predict(X), [fits[0].predict(X), special.expit(eta)])
    np.testing.assert_allclose(filled[1].predict(X), special.expit(eta))
    np.testing.assert_array_equal(filled.predict_labels(X)[1], eta > 0)
    assert filled.score(X, LABELS)[1] == pytest.approx(np.mean(np.logaddexp(0, eta) - LABELS[1] * eta))


def test_a_filled_member_adds_nothing_to_a_gradient(x64):
    def loss(X):
        filled = jaxreg.fit_many(Model(jaxreg.Binomial()), X, LABELS).filled(0.0)
        return filled.score(X, LABELS).sum() + jnp.square(filled.predict(X)).sum()

    way = np.random.default_rng(1).normal(size=X.shape)
    slope = float(loss(X + 1e-4 * way) - loss(X - 1e-4 * way)) / 2e-4
    assert np.sum(jax.jit(jax.grad(loss))(X) * way) == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize(
    "family", [jaxreg.Gamma("inverse"), jaxreg.Binomial("log"), jaxreg.NegativeBinomial(), jaxreg.Huber()], ids=repr
)
def test_zeros_are_a_finite_stand_in_for_any_link_or_scale(family):
    y = np.random.default_rng(2).uniform(0.2, 0.6, 30)
    shapes = jax.eval_shape(lambda X: jaxreg.fit(Model(family), X, y), X)
    failed = jax.tree.map(lambda leaf: jnp.full(leaf.shape, 1 if leaf.dtype.kind == "i" else np.nan), shapes)
    failed = dataclasses.replace(failed, family=family.given(jnp.array(np.nan)))
    assert not failed.ok

    def total(X):
        return failed.filled(0.0).score(X, y) + failed.filled(0.0).predict(X).sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(X)
    assert np.isfinite(value)
    np.testing.assert_array_equal(gradient, 0)
