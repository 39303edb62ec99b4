"""Prediction bands for responses that are not counts, with few clusters, and without compilation."""

import jax
import numpy as np
import pytest
from scipy import stats
from support import compilations

import jaxreg
from jaxreg import Model, bootstrap, infer

N = 400
X = np.random.default_rng(0).uniform(-1, 1, (N, 1))
MEAN = np.exp(1.5 + 0.5 * X[:, 0])
COUNTS = np.random.default_rng(1).poisson(MEAN)
POISSON = Model(jaxreg.Poisson())


@pytest.mark.parametrize("family", [jaxreg.Poisson(), jaxreg.NegativeBinomial(), jaxreg.Binomial()], ids=repr)
@pytest.mark.parametrize("verb", ["infer", "bootstrap"])
def test_a_band_for_amounts_is_on_their_scale(family, verb):
    y, new = np.random.default_rng(2).gamma(MEAN, size=(2, N)) / 300
    result = infer(Model(family), X, y, cov="robust") if verb == "infer" else bootstrap(Model(family), X, y)
    lower, upper = result.band(X, kind="prediction", weights=1).T
    assert 0.92 < np.mean((lower <= new) & (new <= upper)) < 0.99
    assert np.median(upper - lower) < 1.3 * np.ptp(stats.gamma.interval(0.95, np.median(MEAN))) / 300


@pytest.mark.parametrize("family", [jaxreg.Poisson(), jaxreg.Binomial()], ids=repr)
def test_rates_and_proportions_with_their_weights_are_counts(family):
    weights = 30.0 + np.arange(N) % 7
    table = infer(Model(family), X, (COUNTS / weights).astype(np.float32), weights=weights, cov="robust")
    ends = 33 * table.band(X[:5], kind="prediction", weights=33)
    np.testing.assert_allclose(ends, ends.round())


@pytest.mark.parametrize("family", [jaxreg.Gaussian(), jaxreg.Poisson()], ids=repr)
@pytest.mark.parametrize("verb", [infer, bootstrap])
def test_with_two_clusters_a_prediction_band_holds_the_confidence_band(family, verb):
    clusters = np.arange(N) % 2
    y = np.random.default_rng(3).poisson(MEAN * (1 + 0.3 * clusters))
    table = verb(Model(family), X, y, clusters=clusters)
    mean, new = table.band(X[:9]), table.band(X[:9], kind="prediction")
    assert (new[:, 0] <= mean[:, 0]).all()
    assert (new[:, 1] >= mean[:, 1]).all()


@pytest.mark.parametrize(
    "family",
    [
        jaxreg.Gaussian("log"),
        jaxreg.Binomial(),
        jaxreg.Poisson(),
        jaxreg.NegativeBinomial(),
        jaxreg.Gamma(),
        jaxreg.InverseGaussian(),
        jaxreg.Tweedie(),
    ],
    ids=repr,
)
def test_a_band_on_numpy_compiles_nothing_and_agrees_with_a_traced_one(family, x64):
    with jaxreg.engine("numpy"), compilations() as names:
        table = infer(Model(family), X, (COUNTS + 1) / 50, weights=np.full(N, 50), cov="robust")
        ends = table.band(X[:3], kind="prediction", weights=50)
        np.testing.assert_allclose(table.band(X[2:3], kind="prediction", weights=50), ends[2:])
        assert table.band(X[:0], kind="prediction", weights=50).shape == (0, 2)
        assert np.isnan(table.band([[np.nan]], kind="prediction", weights=50)).all()
    assert not names
    traced = jax.jit(lambda table: table.band(X[:3], kind="prediction", weights=50))(table)
    np.testing.assert_allclose(traced, ends, atol=1.01 / 50)


@pytest.mark.parametrize("options", [{"cov": "robust"}, {"clusters": np.arange(N) % 6}], ids=["robust", "clusters"])
def test_a_table_of_numpy_data_gives_its_band_under_jit(options):
    table = infer(POISSON, X, COUNTS, **options)
    np.testing.assert_allclose(jax.jit(lambda rows: table.band(rows))(X[:2]), table.band(X[:2]), rtol=1e-5)
