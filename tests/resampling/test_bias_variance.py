import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxreg
from jaxreg import Model, bias_variance

N, REPLICATES, NOISE = 30, 20_000, 4.0
RNG = np.random.default_rng(0)
X, X_TEST = RNG.normal(size=(N, 3)) * [1, 5, 0.2], RNG.normal(size=(12, 3))


def truth(X):
    return 1 + X[:, 0] - 0.5 * X[:, 1] + X[:, 0] ** 2


def fixed_design(key):
    return X, truth(X) + NOISE**0.5 * jax.random.normal(key, (N,))


@pytest.mark.parametrize("alpha", [None, 0.5])
def test_the_closed_form_on_a_fixed_design(alpha):
    model = Model(penalty=alpha and jaxreg.L2(alpha))
    split = bias_variance(model, fixed_design, X_TEST, truth(X_TEST), noise=NOISE, n_replicates=REPLICATES, key=1)

    Z, Z_test = ((rows - X.mean(0)) / X.std(0) for rows in (X, X_TEST))
    smoother = 1 / N + Z_test @ np.linalg.solve(Z.T @ Z + N * (alpha or 0) * np.eye(3), Z.T)
    bias, variance = smoother @ truth(X) - truth(X_TEST), NOISE * (smoother**2).sum(1)
    bias_error = 2 * abs(bias) * np.sqrt(variance / REPLICATES) + 2**0.5 * variance / REPLICATES
    assert (abs(split.bias2 - bias**2) < 4 * bias_error).all()
    assert (abs(split.variance - variance) < 4 * variance * np.sqrt(2 / REPLICATES)).all()
    squared_errors = (split.fits.predict(X_TEST) - truth(X_TEST)) ** 2
    np.testing.assert_allclose(split.error, squared_errors.mean(0) + NOISE, rtol=1e-12)
    assert split.error.dtype == np.float64


def test_noise_is_not_counted_as_bias_on_a_random_design():
    def sample(key):
        X, noise = jnp.split(jax.random.normal(key, (N, 4)), [3], axis=1)
        return X, X.sum(1) + 2 * noise[:, 0]

    split = bias_variance(Model(), sample, X_TEST, X_TEST.sum(1), noise=4, n_replicates=REPLICATES, key=2)
    assert abs(split.bias2).max() < 1e-3
    np.testing.assert_array_equal(split.noise, 4)
    # The mean of an inverse Wishart matrix gives the variance.
    np.testing.assert_allclose(split.variance, 4 * (1 / N + ((X_TEST**2).sum(1) + 3 / N) / (N - 5)), rtol=0.05)
    assert "20,000 OK" in str(split)

    own_X, own_y = map(np.asarray, sample(jax.random.fold_in(jax.random.key(2), 77)))
    np.testing.assert_allclose(split.fits[77].params, jaxreg.fit(Model(), own_X, own_y).params, atol=1e-5)


def test_replicates_without_an_answer_leave_the_variance_unknown():
    def sample(key):
        return jnp.arange(4.0), jax.random.poisson(key, 0.6, (4,))

    model, test = Model(jaxreg.Poisson()), (np.array([1.5]), np.array([0.3]))
    split = bias_variance(model, sample, *test, n_replicates=200, exposure=2.0, exposure_test=1.0)
    assert 0 < split.n_failed < 100
    assert np.isnan([split.variance[0], split.bias2[0], split.average.error, split.average.variance_se]).all()
    predictions = split.fits.predict(test[0], exposure=1.0)
    np.testing.assert_allclose(split.survivors.variance, np.nanvar(predictions, ddof=1))
    assert "survivors" in str(split)
    np.testing.assert_allclose(split.mean_prediction, np.nanmean(predictions))
    with pytest.raises(ValueError, match="exposure_test"):
        bias_variance(model, sample, *test, exposure=2.0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sample": lambda key: X}, r"must return \(X, y\)"),
        ({"sample": lambda key: (X, np.random.default_rng(int(jax.random.bits(key))).normal(size=N))}, "JAX function"),
        ({"X_test": X_TEST[:, :2]}, r"shape \(rows, 3\)"),
        ({"mean_test": np.zeros(5)}, "mean_test must have shape"),
        ({"sample": lambda key: (X, RNG.normal(size=N))}, "same X and y for every key"),
        ({"weights": -np.ones(N)}, "weights must be finite and non-negative"),
        ({"offset": 0.0, "offset_test": np.nan}, "offset_test must be finite"),
        ({"n_replicates": 1}, "at least 2 replicates"),
        ({"noise": -1}, "noise is a variance"),
        ({"n_replicates": 0}, "n_replicates must be"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        bias_variance(Model(), **{"sample": fixed_design, "X_test": X_TEST, "mean_test": truth(X_TEST), **changes})


def test_a_fixed_design_keeps_its_names_and_its_digits():
    frame = pd.DataFrame({"time": 1.7e9 + np.arange(N), "dose": X[:, 0]})
    mean = np.arange(N) + X[:, 0]

    def sample(key):
        return frame, mean + 0.01 * jax.random.normal(key, (N,))

    split = bias_variance(Model(), sample, frame[["dose", "time"]], mean, n_replicates=50)
    assert split.fits.feature_names == ("time", "dose")
    assert split.error.max() < 1e-4
    assert not split.n_undetermined.any()


def test_a_callback_in_sample_is_not_remembered():
    for level in (1, 2):

        def sample(key, level=level):
            y = jax.pure_callback(lambda: np.full(N, level, np.float32), jnp.zeros(N))
            return X, y + 1e-3 * jax.random.normal(key, (N,))

        split = bias_variance(Model(), sample, X, np.zeros(N), n_replicates=50)
        np.testing.assert_allclose(split.mean_prediction, level, atol=1e-3)
