"""Each scheme draws what it says, and gives the standard errors that theory does."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from oracle import CASES
from scipy import stats
from support import assert_same_fit, simulate

import jaxreg
from jaxreg import Model, bootstrap, fit, jackknife
from jaxreg.linalg import variates

N, B = 120, 4000
X, Y = simulate("gaussian")
RNG = np.random.default_rng(0)
CLUSTERS, STRATA = RNG.permutation(N) % 30, RNG.choice(["north", "south", "west"], N)
OPTIONS = {
    "stratified": {"strata": STRATA},
    "cluster": {"clusters": CLUSTERS},
    "bayesian": {"clusters": CLUSTERS},
    "block": {"block_length": 7},
    "residual": {},
    "wild": {"clusters": CLUSTERS},
    "parametric": {},
}


def ols(y=Y, **options):
    return sm.OLS(y, sm.add_constant(X)).fit(**options)


@pytest.mark.parametrize("scheme", OPTIONS)
def test_refits_can_be_reproduced_and_extended_and_ignore_rows_of_weight_zero(scheme):
    weights, options = np.random.default_rng(1).integers(0, 4, N) / 2, OPTIONS[scheme]
    spoilt, kept = np.where(weights[:, None] > 0, X, np.nan), weights > 0
    boot = bootstrap(Model(), spoilt, Y, weights=weights, scheme=scheme, n_resamples=30, key=2, **options)
    for i in range(30):
        own = fit(Model(), spoilt, boot.resample_response(i), weights=boot.resample_weights(i))
        assert_same_fit(boot.fits[i], own, X, 1e-6)

    fewer = {name: value[kept] if np.ndim(value) else value for name, value in options.items()}
    short = bootstrap(Model(), X[kept], Y[kept], weights=weights[kept], scheme=scheme, n_resamples=20, key=2, **fewer)
    longer = short.extend(10)
    np.testing.assert_allclose(longer.fits.params, boot.fits.params, rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(longer.interval(method="bca"), boot.interval(method="bca"), rtol=1e-5)
    assert len(short.fits) == 20


def drawn(**options):
    return bootstrap(Model(), X, Y, n_resamples=B, **options).resample_weights(np.arange(B))


def test_strata_keep_their_sizes_and_clusters_stay_whole():
    weights = drawn(strata=pd.Series(STRATA))
    for stratum in set(STRATA):
        np.testing.assert_allclose(weights[:, stratum == STRATA].sum(1), (stratum == STRATA).sum())
    assert stats.chisquare(weights.sum(0)).pvalue > 0.001

    weights = drawn(clusters=CLUSTERS + 2**60, strata=CLUSTERS < 10)
    by_cluster = weights[:, np.unique(CLUSTERS, return_index=True)[1]]
    np.testing.assert_array_equal(weights, by_cluster[:, CLUSTERS])
    np.testing.assert_allclose([by_cluster[:, :10].sum(1), by_cluster[:, 10:].sum(1) / 2], 10)


def test_blocks_are_runs_round_a_circle():
    weights = drawn(block_length=10)
    assert (weights.sum(1) == N).all()
    for lag in (0, 4, 10):
        covariance = np.mean((weights - 1) * np.roll(weights - 1, lag, 1))
        assert covariance == pytest.approx(12 * ((10 - lag) / N - (10 / N) ** 2), abs=0.02)


def test_errors_match_their_closed_forms():
    y = Y + np.random.default_rng(2).normal(size=30)[CLUSTERS] + np.random.default_rng(3).normal(size=N) * 9 * X[:, 0]
    clustered = ols(y, cov_type="cluster", cov_kwds={"groups": CLUSTERS}).bse
    for options, expected, tol in (
        ({"scheme": "residual"}, ols(y).bse, 0.04),
        ({"scheme": "parametric"}, ols(y).bse, 0.04),
        ({"scheme": "wild"}, ols(y, cov_type="HC2").bse, 0.04),
        ({"scheme": "wild", "clusters": CLUSTERS}, clustered, 0.06),
        ({"clusters": CLUSTERS}, clustered, 0.1),
        ({"strata": np.arange(N) // 2}, ols(y, cov_type="HC1").bse, 0.2),
    ):
        np.testing.assert_allclose(bootstrap(Model(), X, y, n_resamples=B, **options).se, expected, rtol=tol)


@pytest.mark.parametrize(
    ("name", "variance"),
    [
        ("binomial", lambda mean, _: mean * (1 - mean)),
        ("poisson", lambda mean, _: mean),
        ("gamma", lambda mean, _: mean**2),
        ("inverse-gaussian", lambda mean, _: mean**3),
        ("tweedie", lambda mean, fit: mean**fit.family.power),
        ("negative-binomial", lambda mean, fit: mean + mean**2 / fit.theta),
    ],
)
def test_parametric_responses_have_the_familys_moments(name, variance):
    (X, y), weights = simulate(name), 1 + np.arange(N) % 3
    boot = bootstrap(Model(CASES[name].family), X, y, weights=weights, scheme="parametric", n_resamples=B)
    mean, responses = boot.fit.predict(X), boot.resample_response(np.arange(B))
    unit = variance(mean, boot.fit) / weights
    dispersion = ((y - mean) ** 2 / unit).sum() / (N - 5) if boot.fit.family.dispersed else 1
    standard = (responses - mean) / np.sqrt(dispersion * unit)
    assert abs(standard.mean(0)).max() < 4.5 / B**0.5
    assert standard.var() == pytest.approx(1, abs=0.025)
    assert boot.fits.ok.all()


def test_the_samplers_have_the_right_distributions(x64):
    for shape in (0.05, 0.7, 3.0, 1e5):
        values = variates.gamma(jax.random.key(0), np.full(50_000, shape))
        assert stats.kstest(values, stats.gamma(shape).cdf).pvalue > 0.001
    levels = np.tile(np.random.default_rng(0).uniform(1e-7, 1 - 1e-7, 50_000), (7, 1))
    means = np.array([0, 1e-3, 2.5, 63.9, 64, 900, 1e7])[:, None] + 0 * levels
    counts = np.asarray(variates.poisson_quantile(levels, means))
    assert (stats.poisson.cdf(counts, means) > levels - 1e-6).all()
    assert (stats.poisson.cdf(counts - 1, means) < levels + 1e-6).all()


def test_a_wild_bootstrap_keeps_a_quantile_in_its_place():
    boot = bootstrap(Model(jaxreg.Quantile(0.8)), X, Y, scheme="wild", n_resamples=100)
    errors = boot.resample_response(np.arange(100)) - boot.fit.predict(X)
    assert (errors[abs(errors) > 1e-6] < 0).mean() == pytest.approx(0.8, abs=0.015)


def test_the_jackknife():
    jack = jackknife(Model(), X, Y)
    changes = ols().get_influence().dfbeta
    np.testing.assert_allclose(jack.fits.params, ols().params - changes, atol=1e-9)
    np.testing.assert_allclose(jack.se, changes.std(0) * (N - 1) ** 0.5)
    np.testing.assert_allclose(jack.bias, -(N - 1) * changes.mean(0), atol=1e-9)
    np.testing.assert_allclose(np.diff(jack.interval())[:, 0], 2 * stats.t.ppf(0.975, N - 1) * jack.se)
    assert "120 OK" in str(jack)

    repeats = np.arange(N) % 3
    rows = np.repeat(np.arange(N), repeats)
    weighted = jackknife(Model(), X, Y, weights=repeats, weight_kind="frequency")
    np.testing.assert_allclose(weighted.to_frame().se, jackknife(Model(), X[rows], Y[rows]).se)
    by_cluster = jackknife(Model(), X, Y, clusters=CLUSTERS)
    assert_same_fit(by_cluster.fits[7], fit(Model(), X, Y, weights=CLUSTERS != 7), X, 1e-8)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gaussian", {"scheme": "jackknife"}, "jaxreg.jackknife"),
        ("gaussian", {"scheme": "cluster"}, "needs clusters="),
        ("gaussian", {"scheme": "pairs", "clusters": CLUSTERS}, "clusters goes with"),
        ("gaussian", {"clusters": np.zeros(N)}, "at least 2"),
        ("gaussian", {"clusters": [None, *STRATA[1:]]}, "row 0 has none"),
        ("gaussian", {"clusters": CLUSTERS[1:]}, r"shape \(120,\)"),
        ("gaussian", {"clusters": CLUSTERS, "strata": STRATA}, "one stratum"),
        ("gaussian", {"strata": X[:, 0]}, "cannot vary"),
        ("gaussian", {"scheme": "residual", "weights": np.arange(N) < 5}, "no residuals"),
        ("gaussian", {"block_length": 61}, "at most half"),
        ("gaussian", {"scheme": "wild", "weight_kind": "frequency"}, "repeat the rows"),
        ("poisson", {"scheme": "residual"}, "use 'parametric'"),
        ("huber", {"scheme": "parametric"}, "not a distribution"),
        ("binomial", {"scheme": "parametric", "weights": 0.5}, "whole numbers of trials"),
    ],
)
def test_bad_options(family, options, message):
    with pytest.raises(ValueError, match=message):
        bootstrap(Model(CASES[family].family), *simulate(family), **options)


def test_a_jackknife_gives_no_bias_that_is_mostly_rounding():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    y = 1000 + x + rng.normal(size=2000)
    exact, rounded = (
        jackknife(Model(), x, y),
        jackknife(Model(), jnp.asarray(x, jnp.float32), jnp.asarray(y, jnp.float32)),
    )
    assert np.isnan(rounded.bias[0])
    assert rounded.bias[1] == pytest.approx(exact.bias[1], abs=exact.se[1] / 20)
