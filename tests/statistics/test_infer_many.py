import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from oracle import CASES
from scipy import special, stats
from support import assert_same_table, null_rate, simulate

import jaxreg
from jaxreg import Model, Status, compare, infer, infer_many
from jaxreg.distributions import log_tail

COUNTS = Model(jaxreg.NegativeBinomial())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gaussian", {"cov": "HC2"}),
        ("gaussian", {"clusters": np.arange(120) // 5}),
        ("poisson", {"dispersion": "pearson", "offset": np.linspace(0, 1, 120)}),
        ("negative-binomial", {}),
        ("multinomial", {}),
        ("quantile", {}),
        ("huber", {}),
    ],
)
def test_members_with_their_own_gaps_are_a_loop_of_infer(name, options):
    (X, Y), model = simulate(name, batch=(6,)), Model(CASES[name].family)
    Y[np.random.default_rng(0).random(Y.shape) < 0.1] = np.nan
    tables = infer_many(model, X, Y, missing="drop", moderate=False, **options)
    tests, last = tables.wald([tables.fit.all_names[-1], tables.fit.all_names[-2]]), tables.fit.all_names[-1]
    for i in (0, 5):
        one = infer(model, X, Y[i], missing="drop", **options)
        assert_same_table(tables[i], one)
        np.testing.assert_allclose(tests.pvalue[i], one.wald([last, one.fit.all_names[-2]]).pvalue, rtol=1e-4)
        np.testing.assert_allclose(tables.contrast(last).pvalues[i], one.pvalues.ravel()[-1], rtol=1e-4)


def test_a_tidy_frame_is_statsmodels():
    X, Y = simulate("poisson", batch=(6,))
    Y[2, 0] = -1
    responses = pd.DataFrame(Y.T, columns=list("abcdef"))
    tables = infer_many(Model(jaxreg.Poisson()), X, responses, reduced=["x0", "x1"])
    tidy = tables.to_frame().set_index(["response", "term"])
    for name in "abdef":
        full, small = (sm.GLM(responses[name], sm.add_constant(X[:, :p]), sm.families.Poisson()).fit() for p in (4, 2))
        expected = [full.params, full.bse, full.pvalues, np.log(full.pvalues), *full.conf_int().T.to_numpy()]
        np.testing.assert_allclose(
            tidy.loc[name, ["coef", "se", "pvalue", "log_pvalue", "lower", "upper"]].T, expected, 1e-4
        )
        np.testing.assert_allclose(tidy.loc[name, "lr_pvalue"], stats.chi2.sf(small.deviance - full.deviance, 2), 1e-6)
        contrast, test = tables.contrast({"x0": 1, "x1": -2}).member(name), full.t_test([0, 1, -2, 0, 0])
        np.testing.assert_allclose([contrast.coef, contrast.se], [test.effect[0], test.sd[0, 0]], 1e-4)
    assert (tidy.loc["c", "status"] == "INVALID_INPUT").all()
    assert tidy.loc["c", ["se", "qvalue", "lr_pvalue"]].isna().all(axis=None)
    ok = tables.fit.ok
    np.testing.assert_allclose(tables.qvalues[ok], stats.false_discovery_control(tables.pvalues[ok], axis=0))
    separate = compare(infer_many(Model(jaxreg.Poisson()), X[:, :2], Y), tables)
    np.testing.assert_allclose(separate.qvalue, tables.lr.qvalue, 1e-6)


@pytest.mark.parametrize("cov", [None, "HC1"])
def test_rounding_in_an_exact_fit_is_no_effect(cov):
    X, levels = simulate("gaussian", p=2)[0], np.random.default_rng(0).uniform(1, 9, (100, 1))
    flat, sloped = (infer_many(Model(), X, levels * y, cov=cov).pvalues for y in (np.ones(120), 1 + X[:, 0]))
    assert min(flat[:, 1:].min(), sloped[:, 2].min()) > 0.3
    assert sloped[:, 1].max() < 1e-100


def test_a_separated_member_has_a_likelihood_ratio():
    arm, Y = np.repeat([0.0, 1.0], 3), np.array([[0, 0, 0, 5, 9, 7], [0] * 6, [3, 1, 2, 5, 9, 7]])
    tables = infer_many(Model(jaxreg.Poisson()), arm, Y, reduced=[])
    assert tables.fit.status.tolist() == [Status.SEPARATED, Status.SEPARATED, Status.OK]
    np.testing.assert_allclose(tables.lr.statistic[:2], [2 * 21 * np.log(2), np.nan])
    # Of 21 counts none fell in the first arm, so the exact mid-p-value is the chance of 21 heads.
    assert 0.5**21 < tables.pvalues[0, 1] < 1e-5
    assert np.isnan(tables.pvalues[1]).all()
    assert np.isnan(tables.se[:2]).all()


@pytest.mark.parametrize("df", [1, 2, 7, 300])
def test_log_pvalues_do_not_underflow(df):
    chi2 = np.array([3.0, 1e3, 3e3, 1e5, 1e30])
    for df_resid, exact in (
        (None, stats.chi2(df)),
        (40.0, stats.f(df, 40, scale=df)),
        (5e3, stats.f(df, 5e3, scale=df)),
    ):
        # The integral of the density, on a logarithmic scale.
        steps = np.r_[0, np.geomspace(1e-12, 1e2, 200_001)]
        points = chi2[:4, None] * np.exp(steps)
        heights = exact.logpdf(points) + np.log(points)
        expected = special.logsumexp(np.logaddexp(heights[:, 1:], heights[:, :-1]) + np.log(np.diff(steps) / 2), 1)
        got = log_tail(chi2, df, df_resid)
        np.testing.assert_allclose(got[:4], expected, rtol=1e-7, atol=1e-6)
        assert -np.inf < got[4] < got[3]


def genes(size, n, seed=0, level=4.0, spread=0.5, changed=0.0, floor=0.08):
    """Counts whose dispersions scatter about a trend in their means; the arms; and the sizes of the libraries."""
    rng, arm = np.random.default_rng(seed), np.arange(n) % 2
    means, depth = rng.lognormal(level, 1.5, (size, 1)), rng.lognormal(0, 0.25, n)
    theta = 1 / ((floor + 2 / means) * rng.lognormal(0, spread, (size, 1)))
    means = means * depth * 2.0 ** (arm * (np.arange(size) < changed * size)[:, None])
    return arm, rng.poisson(rng.gamma(theta, means / theta)), depth


@pytest.mark.parametrize(
    ("level", "spread", "floor"), [(4.0, 0.5, 0.08), (7.0, 0.0, 0.08), (6.0, 1.0, 0.08), (6.0, 0.3, 1.0)]
)
def test_three_against_three_hold_their_level(level, spread, floor):
    arm, counts, depth = genes(10_000, 6, level=level, spread=spread, floor=floor)
    tables = infer_many(COUNTS, arm, counts, exposure=depth, reduced=[])
    for pvalues, qvalues in ((tables.pvalues[:, 1], tables.qvalues[:, 1]), (tables.lr.pvalue, tables.lr.qvalue)):
        assert 0.04 < null_rate(pvalues) < 0.06
        assert (qvalues < 0.05).sum() <= 3


def test_moderation_finds_changes_and_ignores_a_bad_member():
    arm, counts, depth = genes(10_000, 6, changed=0.1, level=6.0)
    tables = infer_many(COUNTS, arm, counts, exposure=depth)
    assert null_rate(tables.pvalues[:1000, 1]) > 0.6
    spoilt = counts.astype(float)
    spoilt[-1, 0] = np.nan
    np.testing.assert_allclose(infer_many(COUNTS, arm, spoilt, exposure=depth).se[:-1], tables.se[:-1], rtol=0.05)
    with pytest.raises(ValueError, match="moderated thetas"):
        compare(infer_many(COUNTS, 0 * arm, counts, exposure=depth), tables)


def test_on_many_rows_moderation_is_maximum_likelihood():
    arm, counts, depth = genes(6, 4000, spread=1.0)
    pooled = infer_many(COUNTS, arm, counts, exposure=depth)
    for i in (0, 5):
        peer = sm.NegativeBinomial(counts[i], sm.add_constant(arm), exposure=depth).fit(disp=0)
        np.testing.assert_allclose(
            [1 / pooled.fit.theta[i], pooled.se[i, 1]], [peer.params[-1], peer.bse[1]], rtol=0.01
        )


def test_under_jit(x64):
    arm, counts, depth = genes(40, 6, level=6.0)

    def figures(counts):
        tables = infer_many(COUNTS, arm, counts, exposure=depth)
        return tables.se, tables.log_pvalues, tables.qvalues, tables.contrast("x0").interval()

    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, 1e-3), jax.jit(figures)(1.0 * counts), figures(counts))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduced": np.ones((7, 1))}, "reduced must be a formula"),
        ({"reduced": np.arange(120)}, "a term of its own"),
        ({"reduced": ["x0", "age"]}, "reduced names"),
        ({"reduced": np.full(120, np.nan)}, "row 0 is not"),
        ({"reduced": [], "cov": "HC1"}, "use tables.wald"),
        ({"reduced": simulate("gaussian")[0]}, "some terms removed"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        infer_many(Model(), *simulate("gaussian", batch=(6,)), **options)


def _rare_dummy(carriers, n=200):
    return np.column_stack([np.random.default_rng(1).normal(size=n), np.arange(n) < carriers])


@pytest.mark.parametrize("errors", ["lognormal", "two-valued"])
def test_a_rare_dummy_holds_its_level_under_skewed_errors(errors):
    """The t test rejects 9% of the two-valued nulls at 5%, and over 1% of either kind at 0.1%."""
    rng, X = np.random.default_rng(0), _rare_dummy(5)
    Y = rng.lognormal(size=(4200, 200)) if errors == "lognormal" else 1.0 * (rng.random((4200, 200)) < 0.03)
    Y[:200] += 6 * Y.std() * X[:, 1]
    pvalues = infer_many(Model(), X, Y).pvalues[:, 2]
    assert (pvalues[200:] < 0.05).mean() < 0.06
    assert (pvalues[200:] < 0.001).mean() < 0.0025
    assert (pvalues[:200] < 0.001).mean() > 0.9


def test_a_rare_dummy_has_one_test_however_it_is_asked_for():
    rng, X = np.random.default_rng(0), _rare_dummy(3)
    Y = np.stack([rng.lognormal(size=200), rng.permutation(stats.norm.ppf(np.linspace(0.005, 0.995, 200)))])
    Y += 6 * X[:, 1]
    repeats = rng.integers(1, 3, 200)
    tables = infer_many(Model(), X.repeat(repeats, 0), Y.repeat(repeats, 1))
    np.testing.assert_array_equal(np.isfinite(tables.corrected), [[False, False, True], [False] * 3])

    def weighted(Y):
        return infer_many(Model(), X, Y, weights=repeats, weight_kind="frequency").statistics

    stacked = np.tile(X.repeat(repeats, 0), (2, 1)), Y.repeat(repeats, 1).ravel()
    groups = jaxreg.infer_groups(Model(), *stacked, groups=np.arange(2).repeat(repeats.sum()))
    scanned = jaxreg.scan(Model(), X[:, :1], Y[0], X[:, 1:], weights=repeats, weight_kind="frequency")
    np.testing.assert_allclose(scanned.statistics[0], tables.statistics[0, 2], rtol=1e-6)
    for statistics in (weighted(Y), groups.statistics, jax.jit(weighted)(Y)):
        np.testing.assert_allclose(statistics, tables.statistics, rtol=2e-3)


@pytest.mark.parametrize("traced", [False, True])
def test_a_separated_member_compares_the_arms_that_have_counts(traced, x64):
    """Two Poisson totals differ by the log of their ratio, whose variance is the sum of their reciprocals."""
    arms = np.eye(4)[np.arange(12) // 3, 1:]
    totals = np.array([[0, 30, 60, 9], [9, 30, 60, 0], [0, 30, 60, 0], [9, 30, 60, 9], [9, 0, 0, 9], [0, 0, 0, 0]])

    def compared(Y):
        tables = jaxreg.infer_many(jaxreg.Model(jaxreg.Poisson()), arms, Y)
        effects = tables.contrast({"x1": 1, "x0": -1})
        return effects.coef, effects.se, tables.wald({"x1": 1, "x0": -1}).statistic, tables.contrast("x2").coef

    *found, last = (jax.jit(compared) if traced else compared)(totals.repeat(3, 1) / 3)
    expected = np.outer([np.log(2), 0.05**0.5, np.log(2) ** 2 / 0.05], [1, 1, 1, 1, np.nan, np.nan])
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    np.testing.assert_allclose(last, [np.nan, np.nan, np.nan, 0, 0, np.nan], atol=1e-5)


def test_a_reduced_formula_needs_its_tilde():
    arrays = np.random.default_rng(0).normal(size=(20, 5))
    frame = pd.DataFrame(arrays, columns=["x", "z", "w", "a", "b"])
    for data in ((frame, ["a", "b"]), (arrays[:, :3], arrays[:, 3:].T)):
        with pytest.raises(ValueError, match="a formula needs a tilde"):
            jaxreg.infer_many(jaxreg.Model(), *data, reduced="x + z")
