"""Bootstrap-t intervals against plain NumPy, and the level of the default intervals when units are few."""

import os
import pickle

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from oracle import CASES
from scipy import linalg, stats
from support import FAMILIES, simulate

import jaxreg
from jaxreg import Model, bootstrap, jackknife

N, B = 120, 400
X, Y = simulate("gaussian")
DESIGN, ROWS = sm.add_constant(X), np.arange(N)
RNG = np.random.default_rng(0)
CLUSTERS = RNG.permutation(np.repeat(np.arange(12), [4, 4, 6, 6, 8, 8, 10, 10, 12, 12, 20, 20]))
GROUPED = Y + RNG.normal(size=12)[CLUSTERS]
EXHAUSTIVE = pytest.mark.skipif(not os.environ.get("JAXREG_EXHAUSTIVE"), reason="takes long")


def bootstrap_t(estimate, se, refits, errors):
    low, high = np.quantile((refits - estimate) / errors, [0.025, 0.975], axis=0)
    return np.column_stack([estimate - high * se, estimate - low * se])


def dense_cr2(design, clusters):
    """The matrices (k, clusters, n) that take y to each cluster's term in CR2, and the blocks that widen residuals."""
    residual = np.eye(len(design)) - design @ np.linalg.pinv(design)
    masks = [clusters == label for label in np.unique(clusters)]
    blocks = [linalg.fractional_matrix_power(residual[np.ix_(own, own)], -0.5).real for own in masks]
    terms = [np.linalg.pinv(design)[:, own] @ block @ residual[own] for own, block in zip(masks, blocks, strict=True)]
    return np.stack(terms, 1), zip(masks, blocks, strict=True)


def test_the_wild_cluster_interval_is_numpys():
    boot = bootstrap(Model(), X, GROUPED, scheme="wild", clusters=CLUSTERS, n_resamples=B)
    terms, blocks = dense_cr2(DESIGN, CLUSTERS)
    solve, responses = np.linalg.pinv(DESIGN), boot.resample_response(np.arange(B))
    estimate, se = solve @ GROUPED, np.linalg.norm(terms @ GROUPED, axis=1)
    for own, block in blocks:
        factors = (responses - DESIGN @ estimate)[:, own] / (block @ (GROUPED - DESIGN @ estimate)[own])
        np.testing.assert_allclose(np.unique((2 * factors**2).round(5)), [1, 2, 3])

    df = jaxreg.infer(Model(), X, GROUPED, clusters=CLUSTERS).df  # which has its own test against dense matrices
    reach = stats.t.ppf(0.975, df) * se
    errors = np.maximum(np.linalg.norm(terms @ responses.T, axis=1).T, se / np.sqrt(df + 1))
    lower, upper = bootstrap_t(estimate, se, responses @ solve.T, errors).T
    expected = np.column_stack([np.minimum(lower, estimate - reach), np.maximum(upper, estimate + reach)])
    np.testing.assert_allclose(boot.interval(), expected, rtol=1e-6)
    np.testing.assert_allclose(boot._coefficients.refit_se, np.linalg.norm(terms @ responses.T, axis=1).T, rtol=1e-6)


@pytest.mark.parametrize(("name", "family"), [("gaussian", sm.families.Gaussian()), ("poisson", sm.families.Poisson())])
def test_the_pairs_interval_is_numpys(name, family):
    y, weights = np.random.default_rng(1).poisson(np.exp(1 + X[:, 0])), 1 + ROWS % 3
    boot = bootstrap(Model(FAMILIES[name]), X, y, weights=weights, n_resamples=B)

    def hessian(params, counts):
        working = counts * weights * family.weights(family.fitted(DESIGN @ params))
        return np.linalg.inv(DESIGN.T * working @ DESIGN), working

    bread, working = hessian(boot.fit.params, 1)
    room = 1 - working * (DESIGN @ bread * DESIGN).sum(1)

    def hc2(params, counts):
        influence = DESIGN @ hessian(params, counts)[0] * (weights * (y - family.fitted(DESIGN @ params)))[:, None]
        return np.sqrt(counts / room @ influence**2)

    errors = list(map(hc2, boot.fits.params, boot.resample_weights(np.arange(B)) / weights))
    expected = bootstrap_t(boot.fit.params, hc2(boot.fit.params, 1), boot.fits.params, errors)
    np.testing.assert_allclose(boot.interval(method="studentized"), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["gaussian", "poisson", "multinomial"])
@pytest.mark.parametrize("clusters", [CLUSTERS, None], ids=["clusters", "rows"])
def test_the_fits_own_errors_and_degrees_of_freedom_are_infers(name, clusters):
    data, options = (Model(CASES[name].family), *simulate(name)), {"weights": ROWS % 4, "clusters": clusters}
    own = bootstrap(*data, scheme="bayesian", n_resamples=100, **options)._coefficients
    table = jaxreg.infer(*data, cov="robust" if clusters is None else None, **options)
    np.testing.assert_allclose([own.se, own.freedom[0]], [table.se.ravel(), table.df.ravel()], rtol=1e-5)


@pytest.mark.parametrize("scheme", ["cluster", "bayesian"])
def test_a_reweighted_refits_errors_are_clustered(scheme):
    boot = bootstrap(Model(), X, GROUPED, scheme=scheme, clusters=CLUSTERS, n_resamples=B)
    adjusted = DESIGN.copy()
    for own, block in dense_cr2(DESIGN, CLUSTERS)[1]:
        adjusted[own] = block @ DESIGN[own]
    for i, weights in enumerate(boot.resample_weights(np.arange(20))):
        rows = adjusted * (np.sqrt(weights) * (GROUPED - DESIGN @ boot.fits.params[i]))[:, None]
        terms = np.eye(12)[CLUSTERS].T @ rows @ np.linalg.inv(DESIGN.T * weights @ DESIGN)
        np.testing.assert_allclose(boot._coefficients.refit_se[i], np.linalg.norm(terms, axis=0), rtol=1e-6)


def test_a_block_refits_errors_are_newey_and_wests(x64):
    def errors(y):
        return bootstrap(Model(), X, y, block_length=7, n_resamples=20)._coefficients.refit_se

    boot, expected = bootstrap(Model(), X, Y, block_length=7, n_resamples=20), []
    room = 1 - np.diag(DESIGN @ np.linalg.pinv(DESIGN))
    for params, weights in zip(boot.fits.params, boot.resample_weights(np.arange(20)), strict=True):
        scores = DESIGN * ((Y - DESIGN @ params) / room**0.5)[:, None] @ np.linalg.inv(DESIGN.T * weights @ DESIGN)
        expected.append(np.sqrt(weights @ sum(np.roll(scores, lag, 0) for lag in range(-3, 4)) ** 2 / 7))
    np.testing.assert_allclose(errors(Y), expected, rtol=1e-6)
    np.testing.assert_allclose(jax.jit(errors)(Y), expected, rtol=1e-6)


def test_a_normal_models_interval_is_students():
    boot = bootstrap(Model(), X, Y, scheme="parametric", n_resamples=4000)
    table = sm.OLS(Y, DESIGN).fit()
    assert (0.15 * table.bse > abs(boot.interval(method="studentized") - table.conf_int()).T).all()


def test_every_view_shows_the_same_interval():
    boot = bootstrap(Model(), X, GROUPED, clusters=CLUSTERS, n_resamples=B)
    ends = boot.interval()
    np.testing.assert_array_equal(boot.interval(method="studentized"), ends)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(boot)).to_frame()[["lower", "upper"]], ends)
    assert boot.summary().method == "studentized"
    assert "studentized" in str(boot)
    np.testing.assert_allclose(boot.band(np.zeros((1, 4)))[0], ends[0], rtol=1e-6)
    np.testing.assert_allclose(boot.interval(statistic=lambda fit: np.exp(-fit.params)), np.exp(-ends[:, ::-1]), 1e-5)
    longer = bootstrap(Model(), X, GROUPED, clusters=CLUSTERS, n_resamples=B - 100).extend(100)
    np.testing.assert_allclose(longer.interval(), ends, rtol=1e-6)
    stacked = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), boot)
    np.testing.assert_allclose(stacked.interval(), [ends, ends])

    pole = boot.fit.coef[0] + 0.8 * (ends[1, 1] - boot.fit.coef[0])
    assert np.isinf(boot.interval(statistic=lambda fit: 1 / (fit.coef[0] - pole))).any()
    lower, upper = boot.interval(statistic=lambda fit: fit.objective)  # which the coefficients do not explain
    assert lower < boot.interval(method="percentile", statistic=lambda fit: fit.objective)[0] < upper < np.inf


@pytest.mark.parametrize("options", [{}, {"block_length": 5}, {"strata": ROWS % 2}])
def test_frequency_weights_are_repeated_rows(options):
    repeats = np.tile([0, 1, 2], 40)
    rows = np.repeat(ROWS, repeats)
    weighted = bootstrap(Model(), X, Y, weights=repeats, weight_kind="frequency", n_resamples=B, **options)
    options = {name: own[rows] if np.ndim(own) else own for name, own in options.items()}
    plain = bootstrap(Model(), X[rows], Y[rows], n_resamples=B, **options)
    gap = abs(weighted.interval(method="studentized") - plain.interval(method="studentized")).T
    assert (gap < (0.3 if "block_length" in options else 1e-5) * plain.se).all()


def test_two_classes_have_a_binomials_intervals():
    X, y = simulate("binomial")
    binomial, multinomial = (
        bootstrap(Model(family), X, y, scheme="bayesian", n_resamples=100)._coefficients
        for family in (jaxreg.Binomial(), jaxreg.Multinomial())
    )
    np.testing.assert_allclose(2 * multinomial.refit_se[:, 5:], binomial.refit_se, rtol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"scheme": "wild"}, {"clusters": CLUSTERS}, {"clusters": CLUSTERS, "scheme": "wild"}]
)
def test_what_no_resample_can_see_is_nan(options):
    unit, alone = ("cluster", CLUSTERS == 5) if "clusters" in options else ("row", ROWS == 5)
    boot = bootstrap(Model(), np.column_stack([X[:, :3], alone]), GROUPED, n_resamples=B, **options)
    for method in (None, "percentile", "studentized"):
        np.testing.assert_array_equal(np.isfinite(boot.interval(method=method)).T, [[True] * 4 + [False]] * 2)
    assert np.isnan(boot.summary().se[4])
    assert f"NaN for 'x3': part of the variance comes from a single {unit}" in str(boot)
    np.testing.assert_array_equal(np.isnan(boot.band([[0, 1, 2, 0], [0, 1, 2, 1]])[:, 0]), [False, True])


def test_a_dummy_for_each_cluster_leaves_the_slopes_their_intervals():
    dummies = np.eye(12)[CLUSTERS]
    within = np.column_stack([X, GROUPED]) - dummies @ np.linalg.pinv(dummies) @ np.column_stack([X, GROUPED])
    options = {"clusters": CLUSTERS, "scheme": "wild", "n_resamples": B}
    ends = bootstrap(Model(), np.column_stack([X, dummies[:, 1:]]), GROUPED, **options).interval()
    assert np.isnan(ends[5:]).all()
    np.testing.assert_allclose(ends[1:5], bootstrap(Model(), within[:, :4], within[:, 4], **options).interval()[1:])


def test_failed_refits_count_against_both_tails():
    boot = bootstrap(Model(), X, GROUPED, clusters=CLUSTERS, n_resamples=B)
    boot.fits.last[:12], boot.fits.status[:12] = np.nan, jaxreg.Status.NOT_CONVERGED
    assert np.isinf(boot.interval()).all()
    assert np.isfinite(boot.interval(0.8)).all()


def test_the_gradient_of_an_interval(x64):
    def width(y):
        ends = bootstrap(Model(), X[:, :1], y, clusters=CLUSTERS, scheme="wild", n_resamples=40).interval()
        return ends[1, 1] - ends[1, 0]

    value, slope = jax.jit(lambda y: jax.jvp(width, (y,), (Y,)))(GROUPED)
    assert value == pytest.approx(width(GROUPED), rel=1e-6)
    assert slope == pytest.approx((width(GROUPED + 1e-5 * Y) - width(GROUPED - 1e-5 * Y)) / 2e-5, rel=1e-4)


def test_a_wide_ridge_is_studentized_with_the_fits_own_hessian():
    wide = np.random.default_rng(2).normal(size=(N, 150))
    model = Model(penalty=jaxreg.L2(1.0), standardize=False, intercept=False)
    boot = bootstrap(model, wide, Y, clusters=CLUSTERS, scheme="wild", n_resamples=20)
    solve = np.linalg.solve(wide.T @ wide + N * np.eye(150), wide.T)
    residuals, terms = boot.resample_response(np.arange(20)) - boot.fits.predict(wide), []
    for own in np.eye(12, dtype=bool)[:, CLUSTERS]:
        block = linalg.fractional_matrix_power(np.eye(own.sum()) - wide[own] @ solve[:, own], -0.5)
        terms.append(residuals[:, own] @ block @ solve[:, own].T)
    np.testing.assert_allclose(boot._coefficients.refit_se, 12**0.5 * np.std(terms, 0), rtol=1e-5)


def test_new_responses_do_not_shrink_a_penalised_fit_again():
    boot = bootstrap(Model(penalty=jaxreg.L2(1.0)), X, Y, scheme="residual", n_resamples=B)
    assert (abs(boot.summary().bias) < 0.2 * boot.se).all()


@pytest.mark.parametrize(
    ("scheme", "sizes", "treated", "least_power"),
    [
        ("wild", [20] * 6, 0, 0.6),
        ("cluster", [57] + [3] * 21, 0, 0.6),
        ("bayesian", [3] * 40, 3, 0.4),
        pytest.param("wild", [10] * 12, 0, 0.6, marks=EXHAUSTIVE),
        pytest.param("cluster", [20] * 6, 3, 0.4, marks=EXHAUSTIVE),
        pytest.param("jackknife", [3] * 40, 3, 0.3, marks=EXHAUSTIVE),
    ],
)
def test_level_and_power_with_few_clusters(scheme, sizes, treated, least_power):
    """Power is against a slope that is four standard deviations away. `benchmarks/coverage.py` has more designs."""
    rng, clusters, found = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes), []
    for key in range(250):
        values = rng.normal(size=(len(sizes), 5))[clusters] + rng.normal(size=(N, 5))
        values[:, 0] = clusters < treated if treated else values[:, 0]
        data = (Model(), values[:, :4], values[:, 4])
        if scheme == "jackknife":
            result = jackknife(*data, clusters=clusters)
        else:
            result = bootstrap(*data, clusters=clusters, scheme=scheme, n_resamples=B, key=key)
        found.append([result.fit.coef[0], *result.interval()[1]])
    estimates, lower, upper = np.transpose(found)
    assert np.mean((lower > 0) | (upper < 0)) <= 0.08
    assert np.mean(upper < 4 * estimates.std()) > least_power


@pytest.mark.parametrize(("n", "count"), [(10, None), (N, 4)])
def test_a_prediction_band_covers_with_few_rows_or_clusters(n, count):
    """The errors are standard normal. The width is judged against a t band at their true variance."""
    rng, clusters, ends = np.random.default_rng(0), count and ROWS % count, []
    for key in range(150):
        y = rng.normal(size=n) if count is None else (rng.normal(size=n) + rng.normal(size=count)[clusters]) / 2**0.5
        boot = bootstrap(Model(), X[:n, :2], y, clusters=clusters, n_resamples=B, key=key)
        ends.append(boot.band(X[-20:, :2], kind="prediction"))
    assert np.diff(stats.norm.cdf(ends)).mean() > 0.92
    leverages = np.square(DESIGN[-20:, :3] @ np.linalg.pinv(DESIGN[:n, :3])).sum(1, keepdims=True)
    textbook = 2 * stats.t.ppf(0.975, n - 3 if count is None else 2 * count) * np.sqrt(1 + leverages)
    assert np.median(np.diff(ends) / textbook) < 1.25


@pytest.mark.parametrize(("name", "count"), [("poisson", 12), ("poisson", None), ("binomial", 12)])
def test_a_familys_prediction_band_allows_for_the_effect_of_a_new_cluster(name, count):
    """Without clusters, each row has an effect of its own. The width is judged against the true quantiles."""
    rng, trials = np.random.default_rng(0), np.full(N, 30) if name == "binomial" else None
    clusters, model = count and ROWS % count, Model(FAMILIES[name])

    def draw(eta):
        return rng.poisson(20 * np.exp(eta)) if trials is None else rng.binomial(30, stats.logistic.cdf(eta)) / 30

    ends, new = [], draw(0.6 * rng.normal(size=20_000))
    for key in range(40):
        y = draw(0.3 * X[:, 0] + 0.6 * rng.normal(size=count or N)[ROWS % (count or N)])
        boot = bootstrap(model, X[:, :1], y, clusters=clusters, weights=trials, n_resamples=B, key=key)
        ends.append(boot.band([[0.0]], kind="prediction", weights=None if trials is None else [30])[0])
    lower, upper = np.transpose(ends)[..., None]
    assert np.mean((lower <= new) & (new <= upper)) > 0.92
    assert np.median(upper - lower) < 1.4 * np.ptp(np.quantile(new, [0.025, 0.975]))


@pytest.mark.parametrize("datasets", [150, pytest.param(2000, marks=EXHAUSTIVE)])
def test_the_residual_scheme_covers_the_intercept_of_ten_lognormal_rows(datasets):
    """The slopes' intervals stay about as wide as Student's."""
    errors = np.random.default_rng(0).lognormal(size=(datasets, 10)) - np.exp(0.5)
    boots = (bootstrap(Model(), X[:10, :3], y, scheme="residual", n_resamples=B, key=i) for i, y in enumerate(errors))
    ends = np.array([boot.interval() for boot in boots])
    assert np.mean(ends[:, 0].prod(1) < 0) > 0.92 - 0.27 / datasets**0.5  # which is one standard error
    ratios = np.median(np.diff(ends) / np.diff([sm.OLS(y, DESIGN[:10, :4]).fit().conf_int() for y in errors]), 0)
    assert ratios[0] < 1.6
    assert ratios[1:].max() < 1.15


@EXHAUSTIVE
def test_the_residual_scheme_covers_a_mean_of_skewed_errors():
    errors = np.random.default_rng(0).exponential(size=(300, 20)) - 1
    boots = (bootstrap(Model(), X[:20, :1], y, scheme="residual", n_resamples=B, key=i) for i, y in enumerate(errors))
    lower, upper = np.transpose([boot.interval()[0] for boot in boots])
    assert np.mean((lower < 0) & (upper > 0)) > 0.92
    assert np.mean(lower > -3 / 20**0.5) > 0.7
