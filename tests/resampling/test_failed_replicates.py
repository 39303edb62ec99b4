"""A float32 study whose wildest replicates are beyond that precision, against NumPy's least squares in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg import Model, bias_variance

SIZE = 200
X_TEST = np.random.default_rng(0).normal(size=(20, 39)).astype(np.float32)


def nearly_square(key):
    first, second = jax.random.split(key)
    return jax.random.normal(first, (40, 39)), jax.random.normal(second, (40,))


def on_a_line(key):
    first, second = jax.random.split(key)
    return jax.random.uniform(first, (14,), minval=-1), jax.random.normal(second, (14,))


def variance(sample, design, X_test):
    drawn = jax.vmap(lambda i: sample(jax.random.fold_in(jax.random.key(0), i)))(jnp.arange(SIZE))
    fits = [np.linalg.lstsq(design(X), y)[0] for X, y in zip(*(np.asarray(part, float) for part in drawn), strict=True)]
    return np.var(design(X_test.astype(float)) @ np.transpose(fits), 1, ddof=1)


def test_ridgeless_at_the_interpolation_threshold():
    split = bias_variance(Model(), nearly_square, jnp.asarray(X_TEST), np.zeros(20), n_replicates=SIZE)
    assert (split.n_failed, split.variance.dtype) == (0, jnp.float32)
    assert isinstance(split.variance, jax.Array)
    expected = variance(nearly_square, lambda X: np.c_[np.ones(len(X)), X], X_TEST)
    np.testing.assert_allclose(split.variance, expected, rtol=1e-5)


def test_a_sweep_over_degrees():
    x_test = np.linspace(-1, 1, 9, dtype=np.float32)
    sweep = bias_variance(Model(), on_a_line, jnp.asarray(x_test), 0 * x_test, degrees=[2, 9], n_replicates=SIZE)
    for degree, split in zip([2, 9], sweep.splits, strict=True):
        expected = variance(on_a_line, lambda x, k=degree + 1: np.vander(x, k), x_test)
        np.testing.assert_allclose(split.variance, expected, rtol=1e-4)


def test_a_traced_study_does_not_report_its_survivors():
    sweep = jax.jit(lambda X: bias_variance(Model(), nearly_square, X, np.zeros(20), n_replicates=32, sizes=[20, 40]))
    sweep = sweep(X_TEST)
    assert sweep[0].n_failed == 0 < sweep[1].n_failed
    assert np.isnan(sweep.average.variance).tolist() == [False, True]
    assert sweep.best == 20
    assert sweep.survivors.variance[0] == pytest.approx(sweep.average.variance[0])
