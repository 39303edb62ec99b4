"""What is made of a bootstrap's refits: intervals, bands, bagging and the out-of-bag error."""

import pickle

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from support import simulate

import jaxreg
from jaxreg import Model, Status, bootstrap, metrics

N, B = 120, 4000
X, Y = simulate("gaussian")
SKEWED = Y + np.random.default_rng(0).exponential(size=N) ** 2
METHODS = ("percentile", "basic", "normal", "bca")


def least_squares(rows, y=SKEWED):
    return np.linalg.lstsq(sm.add_constant(X)[rows], y[rows])[0]


@pytest.mark.parametrize("method", ["percentile", "basic", "bca"])
def test_intervals_are_scipys(method):
    boot = bootstrap(Model(), X, SKEWED, n_resamples=B)
    own = stats.bootstrap(
        (np.arange(N),), least_squares, n_resamples=B, method=method, vectorized=False, random_state=0
    )
    assert (abs(boot.interval(method=method).T - own.confidence_interval) < 0.25 * boot.se).all()

    own.bootstrap_distribution = boot.fits.params.T  # on the same refits they agree exactly
    same = stats.bootstrap(
        (np.arange(N),), least_squares, n_resamples=0, method=method, vectorized=False, bootstrap_result=own
    )
    assert (abs(boot.interval(method=method).T - same.confidence_interval) < 0.01 * boot.se).all()


def test_bca_by_groups_is_near_bca_by_rows(monkeypatch):
    y = np.sort(np.random.default_rng(1).lognormal(sigma=1.5, size=3000))
    boot = bootstrap(Model(), np.empty((3000, 0)), y)
    grouped = boot.interval(method="bca")
    monkeypatch.setattr("jaxreg.resampling.boot.result.MAX_JACKKNIFE", 3000)
    exact = bootstrap(Model(), np.empty((3000, 0)), y).interval(method="bca")
    assert abs(grouped - exact).max() < 0.25 * abs(boot.interval() - exact).max()


def test_any_function_of_a_fit():
    boot = bootstrap(Model(), X, SKEWED, n_resamples=B)
    np.testing.assert_allclose(np.diff(boot.interval(0.9, "normal"))[:, 0], 2 * stats.norm.ppf(0.95) * boot.se)
    odds = boot.interval(statistic=lambda fit: np.exp(fit.coef[1]))
    np.testing.assert_allclose(odds, np.exp(boot.interval()[2]), rtol=1e-4)
    for method in METHODS:
        ends = boot.interval(method=method, statistic=lambda fit: 1 - 2 * fit.coef[1])
        np.testing.assert_allclose(ends[::-1], 1 - 2 * boot.interval(method=method)[2])
    summary = boot.summary(lambda fits: fits.coef[:, 0] / fits.coef[:, 1], vectorized=True)
    assert summary.se == pytest.approx(np.std(boot.fits.coef[:, 0] / boot.fits.coef[:, 1], ddof=1))
    assert "97.5%" in str(summary)
    restored = pickle.loads(pickle.dumps(boot)).to_frame("polars")
    assert restored["term"].to_list() == list(boot.fit.names)
    np.testing.assert_array_equal(restored["upper"], boot.interval()[:, 1])


def test_a_lasso_piled_up_on_zero():
    boot = bootstrap(Model(penalty=jaxreg.L1(0.25)), X, Y, n_resamples=400)
    np.testing.assert_array_equal(boot.selection_frequency, (boot.fits.params != 0).mean(0))
    assert 0 < boot.selection_frequency.min() < 0.2
    ends = boot.interval(method="bca")
    assert np.isfinite(ends).all()
    assert ((ends[:, 0] <= boot.fit.params) & (boot.fit.params <= ends[:, 1])).all()


def test_bands_are_near_the_textbooks():
    boot = bootstrap(Model(), X, Y, scheme="parametric", n_resamples=B)
    textbook = sm.OLS(Y, sm.add_constant(X)).fit().get_prediction(sm.add_constant(X)[:9])
    for method in METHODS:
        assert (0.25 * textbook.se_mean > abs(boot.band(X[:9], method=method) - textbook.conf_int()).T).all()
    assert (0.15 * textbook.se_obs > abs(boot.band(X[:9], kind="prediction") - textbook.conf_int(obs=True)).T).all()

    errors = np.random.default_rng(0).gamma(4, size=4000)
    (ends,) = bootstrap(Model(), np.empty((4000, 0)), errors, n_resamples=400).band(
        np.empty((1, 0)), 0.8, kind="prediction"
    )
    np.testing.assert_allclose(stats.gamma(4).cdf(ends), [0.1, 0.9], atol=0.015)


def test_a_prediction_band_for_counts_needs_their_exposure():
    X, y = simulate("poisson")
    boot = bootstrap(Model(jaxreg.Poisson()), X, y, exposure=0.5, n_resamples=400)
    ends = boot.band(X[:9], kind="prediction", exposure=0.5)
    assert abs(ends.T - stats.poisson.interval(0.95, boot.fit.predict(X[:9], exposure=0.5))).max() <= 1
    with pytest.raises(ValueError, match="needs one for new rows"):
        boot.band(X[:9])


def test_separated_and_undetermined_refits_count_where_they_should():
    rng = np.random.default_rng(0)
    x, rare = rng.normal(size=N), 1.0 * (np.arange(N) < 6)
    y = np.where(np.where(rare, np.arange(N) < 1, rng.logistic(size=N) < x), "yes", "no")
    boot = bootstrap(Model(jaxreg.Binomial()), np.column_stack([x, rare]), y, n_resamples=400)
    assert (boot.fits.status == Status.SEPARATED).sum() > 100
    for method in METHODS:
        ends = boot.interval(method=method)
        assert np.isfinite(ends[:2]).all()
        assert ends[2, 0] == -np.inf
        band = boot.band([[0, 0], [0, 1]], method=method, scale="link")
        np.testing.assert_allclose(band[0], ends[0])
        assert band[1, 0] == -np.inf
    odds = boot.summary(lambda fit: np.exp(fit.params))
    np.testing.assert_allclose(odds.interval, np.exp(boot.interval()), rtol=1e-3)
    np.testing.assert_array_equal(odds.n_left_out, boot.n_left_out)
    assert boot.band([[0, 1]])[0, 0] == 0
    assert boot.oob_error() == pytest.approx(metrics.log_loss(y, boot.oob_predict()))
    with pytest.raises(ValueError, match="label has no prediction band"):
        boot.band([[0, 1]], kind="prediction")


@pytest.mark.parametrize("cells", [2**20, 9000])
def test_bagging_and_the_error_on_real_rows(cells, monkeypatch):
    monkeypatch.setattr("jaxreg.resampling.decomposition.MAX_CELLS", cells)
    weights, mine = np.arange(N) % 3, X.copy()
    boot = bootstrap(Model(), mine, np.where(weights, Y, np.nan), weights=weights, n_resamples=200)
    mine[:] = 0
    each, kept = boot.fits.predict(X), weights > 0
    np.testing.assert_allclose(boot.predict(X), each.mean(0))
    split = boot.bias_variance(X, Y)
    np.testing.assert_allclose(split.variance, each.var(0, ddof=1))
    np.testing.assert_allclose(split.error, np.square(each - Y).mean(0))
    assert "bias^2 + noise" in str(split)

    outside = np.where(boot.resample_weights(np.arange(200)) == 0, each, np.nan)[:, kept]
    np.testing.assert_allclose(boot.oob_predict()[kept], np.nanmean(outside, 0))
    squared = np.average(np.square(np.nanmean(outside, 0) - Y[kept]), weights=weights[kept])
    assert [2 * boot.oob_error(), boot.oob_error("mse")] == pytest.approx([squared, squared])
    expected = np.average(np.nanmean(np.square(outside - Y[kept]), 0), weights=weights[kept])
    assert boot.bias_variance().average["error"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="out of bag"):
        bootstrap(Model(), X, Y, scheme="residual", n_resamples=200).oob_error()


def test_under_jit(x64):
    def study(y, clusters):
        boot = bootstrap(Model(), X, y, scheme="wild", clusters=clusters, n_resamples=N)
        return boot.interval(method="bca", statistic=lambda fit: fit.coef.sum()), boot.band(X[:3], kind="prediction")

    clusters = np.arange(N) % 40 * 7
    for traced, eager in zip(jax.jit(study)(Y, clusters), study(Y, clusters), strict=True):
        np.testing.assert_allclose(traced, eager, rtol=1e-6)


@pytest.mark.parametrize("scheme", ["pairs", "residual", "wild"])
def test_coverage(scheme):
    """`python -m benchmarks.coverage` does this at length."""
    covered, rng, truth = [], np.random.default_rng(0), np.array([1, 2, -1, 0, 0.1])
    for key in range(200):
        boot = bootstrap(
            Model(), X, truth[0] + X @ truth[1:] + rng.normal(size=N), scheme=scheme, n_resamples=400, key=key
        )
        covered.append(
            [(ends[:, 0] < truth) & (truth < ends[:, 1]) for ends in (boot.interval(0.9, m) for m in METHODS)]
        )
    assert np.mean(covered, (0, 2)) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("family", [jaxreg.Binomial(), jaxreg.Multinomial()])
def test_how_a_dummy_is_coded_changes_no_prediction(family):
    rare, y = 1.0 * (np.arange(N) < 6), np.where(np.arange(N) < 6, np.arange(N) < 1, np.arange(N) % 2)
    results = []
    for x in (rare, 1 - rare, rare + 1):
        boot = bootstrap(Model(family), x, y, n_resamples=100)
        assert boot.n_failed > 20
        results.append([*boot.band(x[[0, -1]]).ravel(), *boot.predict(x[[-1]]).ravel()])
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-6)


def test_a_wide_ridges_prediction_band_covers():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(1050, 200))
    y = 2 * X[:, 0] + rng.normal(size=1050)
    lower, upper = (
        bootstrap(Model(penalty=jaxreg.L2(0.1)), X[:50], y[:50], n_resamples=100).band(X[50:], kind="prediction").T
    )
    assert 0.88 < np.mean((lower < y[50:]) & (y[50:] < upper)) < 0.995
