import pickle

import jax
import jax.extend
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from support import FAMILIES, assert_same_fit, simulate

import jaxreg
from jaxreg import Model, Status, bootstrap, fit
from jaxreg.resampling import streams
from jaxreg.resampling.boot.draws import draw_weights
from jaxreg.resampling.boot.schemes import make_resampler


@pytest.mark.parametrize(
    ("family", "penalty"),
    [("gaussian", None), ("binomial", None), ("poisson", jaxreg.L2(0.1)), ("gaussian", jaxreg.ElasticNet(0.1, 1.0))],
)
def test_each_refit_equals_fit_with_its_weights(family, penalty):
    (X, y), rng = simulate(family), np.random.default_rng(0)
    model, weights, offset = Model(FAMILIES[family], penalty), rng.integers(0, 4, 120) / 2, rng.normal(0, 0.2, 120)
    X[weights == 0] = np.nan
    boot, known = bootstrap(model, X, y, weights=weights, offset=offset, n_resamples=200, key=3), X[weights > 0]
    assert_same_fit(boot.fit, fit(model, X, y, weights=weights, offset=offset), known, 2e-8)
    for i in range(200):
        own = boot.resample_weights(i)
        assert (own[weights == 0] == 0).all()
        assert (own[weights > 0] / weights[weights > 0]).sum() == len(known)
        assert_same_fit(boot.fits[i], fit(model, X, y, weights=own, offset=offset), known, 1e-6)


def test_errors_and_intervals():
    X, y = simulate("gaussian", n=1000)
    y += np.random.default_rng(1).normal(size=1000) * 20 * X[:, 0]
    boot = bootstrap(Model(), X, y, n_resamples=4000, key=0)
    np.testing.assert_allclose(boot.se, sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC0").bse, rtol=0.05)
    np.testing.assert_allclose(boot.se, boot.fits.params.std(0, ddof=1))
    np.testing.assert_allclose(boot.interval(0.9), np.quantile(boot.fits.params, [0.05, 0.95], axis=0).T)
    np.testing.assert_allclose(bootstrap(Model(), X, y, n_resamples=4000, scheme="bayesian").se, boot.se, rtol=0.08)
    assert "4,000 OK" in str(boot)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(boot)).resample_weights(5), boot.resample_weights(5))
    with pytest.raises(ValueError, match="level must be between 0 and 1"):
        boot.interval(95)
    with pytest.raises(IndexError):
        boot.resample_weights(4000)


def resamples(weights, indices, key=0, kind="prior"):
    resampler = make_resampler(streams.key_words(key), np.asarray(weights, np.float32), "pairs", kind)
    return np.asarray(draw_weights(resampler, np.asarray(indices, np.int32)))


def test_the_hash_is_threefry_and_the_scaling_exact():
    words, (first, second) = (
        np.array([12345, 678], np.uint32),
        np.random.default_rng(0).integers(2**32, size=(2, 99), dtype=np.uint32),
    )
    expected = jax.extend.random.threefry_2x32(words, np.concatenate([first, second]))
    np.testing.assert_array_equal(np.concatenate(streams.threefry(jax.numpy.asarray(words), first, second)), expected)
    np.testing.assert_array_equal(streams.multiply_high(first, second), first.astype(np.uint64) * second >> 32)


def test_resamples_are_multinomial():
    counts = resamples(np.ones(101), range(2000))
    assert (counts.sum(1) == 101).all()
    assert stats.chisquare(counts.sum(0)).pvalue > 0.001
    expected = stats.binom(101, 1 / 101).pmf(range(5))
    np.testing.assert_allclose(np.bincount(counts.ravel())[:5] / counts.size, expected, atol=0.003)
    assert abs(np.corrcoef(counts[:-1].ravel(), counts[1:].ravel())[0, 1]) < 0.01


def test_a_resample_depends_on_the_key_its_index_and_the_rows_alone():
    counts = resamples(np.ones(7), range(9), key=5)
    np.testing.assert_array_equal(resamples(np.ones(7), [8, 2], key=5), counts[[8, 2]])
    assert (resamples(np.ones(7), range(9), key=6) != counts).any()
    for key in (jax.random.key(5), jax.random.PRNGKey(5), np.int64(5)):
        np.testing.assert_array_equal(resamples(np.ones(7), range(9), key=key), counts)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(resamples(np.ones(7), range(9), key=5), counts)

    gaps = np.array([2, 0, 2, 2, 0, 2, 2, 2, 2, 0])
    np.testing.assert_array_equal(resamples(gaps, range(9), key=5)[:, gaps > 0], 2 * counts)
    repeats = resamples([4, 0, 3], range(9), key=5, kind="frequency")
    np.testing.assert_array_equal(repeats.T, [counts[:, :4].sum(1), np.zeros(9), counts[:, 4:].sum(1)])


def test_separated_and_lost_columns_are_counted_and_never_just_dropped():
    rng = np.random.default_rng(0)
    x, rare = rng.normal(size=120), 1.0 * (np.arange(120) < 4)
    y = np.where(rare, np.arange(120) < 1, rng.logistic(size=120) < x)
    X, model = np.column_stack([x, rare]), Model(jaxreg.Binomial())
    boot = bootstrap(model, X, y, n_resamples=400, key=0)

    weights = boot.resample_weights(np.arange(400))
    event, other = weights[:, 0] > 0, weights[:, 1:4].any(1)
    np.testing.assert_array_equal(boot.fits.status, np.where(event != other, Status.SEPARATED, Status.OK))
    np.testing.assert_array_equal(boot.n_left_out, [0, 0, (~event & ~other).sum()])
    assert boot.n_failed == (event != other).sum()
    for i in np.flatnonzero(event != other)[:20]:
        assert boot.fits.limit[i, 2] == (np.inf if event[i] else -np.inf)
        np.testing.assert_allclose(
            boot.fits.limit[i, :2], fit(model, x[4:], y[4:], weights=weights[i, 4:]).params, atol=1e-6
        )

    np.testing.assert_array_equal(boot.interval()[2], [-np.inf, np.inf])
    np.testing.assert_allclose(boot.interval()[:2], np.quantile(boot.fits.limit[:, :2], [0.025, 0.975], axis=0).T)
    with pytest.warns(UserWarning, match="Bayesian bootstrap"):
        assert np.isfinite(boot.se).all()
    with pytest.raises(jaxreg.FitError, match="SEPARATED"):
        bootstrap(model, X, y * (1 - rare), n_resamples=400)


def test_other_failures_count_against_both_tails():
    X, y = simulate("gaussian", n=1000)
    boot = bootstrap(Model(), X, y, n_resamples=4000, key=0)
    whole = boot.interval()
    boot.fits.last[:40], boot.fits.status[:40] = np.nan, Status.NOT_CONVERGED
    assert (np.diff(boot.interval()) > np.diff(whole)).all()
    boot.fits.last[:120] = np.nan
    assert np.isinf(boot.interval()).all()


@pytest.mark.parametrize("penalty", [jaxreg.L2(0.1), jaxreg.ElasticNet(0.02, 1.0)])
def test_a_penalised_refit_that_loses_a_column_stays_on_the_batched_route(penalty, routes):
    X, y = simulate("gaussian")
    X[2:, 0], X[:-1, 3] = 0, 0
    model = Model(penalty=penalty)
    boot = bootstrap(model, X, y, n_resamples=100, key=0)
    assert not any(route.startswith("fallback") for route in routes())
    weights = boot.resample_weights(np.arange(100))
    np.testing.assert_array_equal(
        boot.n_left_out, [0, (~weights[:, :2].any(1)).sum(), 0, 0, (weights[:, -1] == 0).sum()]
    )
    for refit, own in zip(boot.fits, weights, strict=True):
        single = fit(model, X, y, weights=own)
        assert_same_fit(refit, single, X, 1e-6)
        assert refit.objective == pytest.approx(single.objective, rel=1e-9)
        np.testing.assert_array_equal(refit.identified, single.identified)


def test_one_resample_and_huge_units():
    X, y = simulate("gaussian")
    assert_same_fit(bootstrap(Model(), X, y, n_resamples=1).fit, fit(Model(), X, y), X, 1e-8)
    plain, huge = (bootstrap(Model(), X / unit, y, n_resamples=20).se for unit in (1, 1e200))
    np.testing.assert_allclose(huge[1:] / 1e200, plain[1:], rtol=1e-6)


def test_stacked_bootstraps_are_summarised_each_on_its_own():
    boots = [bootstrap(Model(), *simulate("gaussian", seed=seed), n_resamples=20) for seed in range(3)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *boots)  # as `vmap` returns them
    np.testing.assert_allclose(stacked.se, [boot.se for boot in boots])
    np.testing.assert_allclose(stacked.interval(), [boot.interval() for boot in boots])
    assert (stacked.n_failed.shape, stacked.n_left_out.shape) == ((3,), (3, 5))
