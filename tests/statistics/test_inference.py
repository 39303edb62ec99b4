import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from oracle import CASES
from scipy import stats
from statsmodels.stats import diagnostic, outliers_influence, stattools
from support import compilations, simulate

import jaxreg
from jaxreg import Model, compare, diagnose, infer

N = 120
RNG = np.random.default_rng(7)
WEIGHTS, OFFSET, CLUSTERS = RNG.integers(1, 4, N), RNG.normal(0, 0.2, N), RNG.integers(0, 25, N)
PEERS = {
    "gaussian": sm.families.Gaussian(),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}
X, Y = simulate("gaussian")
DESIGN = sm.add_constant(X)


def close(got, expected, rtol=1e-6):
    np.testing.assert_allclose(got, expected, rtol=rtol)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *(({"cov": kind}, {"cov_type": kind}) for kind in ("HC0", "HC1", "HC2", "HC3")),
        ({}, {}),
        ({"cov": "cluster", "clusters": CLUSTERS}, {"cov_type": "cluster", "cov_kwds": {"groups": CLUSTERS}}),
        ({"lags": 4}, {"cov_type": "HAC", "cov_kwds": {"maxlags": 4}}),
    ],
)
def test_weighted_least_squares_is_statsmodels(ours, theirs):
    table, peer = infer(Model(), X, Y, weights=WEIGHTS, **ours), sm.WLS(Y, DESIGN, WEIGHTS).fit(use_t=True, **theirs)
    close(table.cov, peer.cov_params())
    close(table.pvalues, peer.pvalues)
    close(table.interval(0.9), peer.conf_int(0.1))
    close(
        [table.r2, table.adjusted_r2, table.loglik, table.aic],
        [peer.rsquared, peer.rsquared_adj, peer.llf, peer.aic + 2],
    )
    test, expected = table.wald(["x0", {"x1": 1, "x2": -2}], 0.1), peer.f_test("x1 = 0.1, x2 - 2 * x3 = 0.1")
    close([test.statistic, test.pvalue], [expected.fvalue, expected.pvalue])
    new = peer.get_prediction(DESIGN[:5], weights=2)
    new.df = table.df  # which statsmodels forgets for clusters
    new.dist_args = (table.df,)
    close(table.band(X[:5]), new.conf_int())
    close(table.band(X[:5], kind="prediction", weights=2), new.conf_int(obs=True))
    assert table.cov_type in str(pickle.loads(pickle.dumps(table)))


@pytest.mark.parametrize("name", ["binomial", "poisson", "gamma"])
def test_glms_are_statsmodels(name):
    (X, y), model = simulate(name), Model(CASES[name].family)
    full, reduced = (infer(model, X[:, :p], y, offset=OFFSET) for p in (4, 2))
    peers = [sm.GLM(y, sm.add_constant(X[:, :p]), PEERS[name], offset=OFFSET).fit(tol=1e-13) for p in (4, 2)]
    close(full.se, peers[0].bse)
    close(
        [full.deviance, full.null_deviance, full.dispersion],
        [peers[0].deviance, peers[0].null_deviance, peers[0].scale],
    )
    chi2 = (peers[1].deviance - peers[0].deviance) / peers[0].scale
    close(compare(reduced, full).pvalue, stats.f.sf(chi2 / 2, 2, N - 5) if name == "gamma" else stats.chi2.sf(chi2, 2))
    if name != "gamma":
        close(full.pvalues, peers[0].pvalues)
        close(full.ratios()[:, 1:], np.exp(peers[0].conf_int()))
        close(full.bic, peers[0].bic_llf)
        close(full.band(X, offset=OFFSET), peers[0].get_prediction(sm.add_constant(X), offset=OFFSET).conf_int())
        quasi, peer = (
            infer(model, X, y, offset=OFFSET, dispersion="pearson"),
            peers[0].model.fit(scale="X2", use_t=True),
        )
        close(quasi.pvalues, peer.pvalues, 1e-5)
        assert np.isnan(quasi.aic)


@pytest.mark.parametrize("name", ["gaussian", "poisson", "negative-binomial", "multinomial", "quantile", "huber"])
def test_frequency_weights_are_repeats_and_zero_weights_are_deletions(name):
    (X, y), model, weights = simulate(name, n=64), Model(CASES[name].family), WEIGHTS[:64] - 1
    rows, spoilt = np.repeat(np.arange(64), weights), np.where(weights[:, None], X, np.nan)
    for options in ({}, {"cov": "HC1"}, {"clusters": CLUSTERS[:64]}):
        repeated = {key: value[rows] if key == "clusters" else value for key, value in options.items()}
        got = infer(model, spoilt, y, weights=weights, weight_kind="frequency", **options)
        expected = infer(model, X[rows], y[rows], **repeated)
        for figure in ("se", "pvalues", "df_resid", "null_deviance", "bic"):
            close(getattr(got, figure), getattr(expected, figure), 1e-5)


def test_estimated_theta_and_classes():
    X, y = simulate("negative-binomial")
    table = infer(Model(jaxreg.NegativeBinomial()), X, y)
    peer = sm.NegativeBinomial(y, sm.add_constant(X)).fit(
        np.append(table.fit.params, 1 / table.fit.theta), "newton", disp=0
    )
    close([table.loglik, table.aic], [peer.llf, peer.aic])

    X, y = simulate("multinomial")
    table, peer = infer(Model(jaxreg.Multinomial()), X, y), sm.MNLogit(y, sm.add_constant(X)).fit(disp=0)
    close([table.loglik, table.aic, table.null_deviance], [peer.llf, peer.aic, -2 * peer.llnull])
    close(table.wald({"2: x1": 1, "0: x1": -1}).pvalue, peer.pvalues[2, 1])


def test_tests_allow_for_an_estimated_theta_less_as_the_rows_grow():
    model, rng = Model(jaxreg.NegativeBinomial()), np.random.default_rng(0)
    arm, y = np.arange(2000) % 2, rng.negative_binomial(2, 0.1, 2000)
    few, many = (infer(model, arm[:n], y[:n]) for n in (10, 2000))
    assert stats.t.ppf(0.975, few.df) == pytest.approx(stats.t.ppf(0.975, 8) * (10 / 8) ** 0.5, rel=0.02)
    close(many.pvalues[1], 2 * stats.norm.sf(abs(many.statistics[1])), 0.01)
    null = infer(model, np.empty((2000, 0)), y)
    close(compare(null, many, "lr").statistic, 2 * (many.loglik - null.loglik))
    close(compare(null, many).pvalue, compare(null, many, "lr").pvalue, 0.01)


def test_a_batch_with_estimated_thetas_holds_its_level_and_is_a_loop():
    model, arm = Model(jaxreg.NegativeBinomial()), np.arange(10) % 2
    changes = np.where(np.arange(1000) < 200, 4.0, 1)[:, None] ** arm
    counts = np.random.default_rng(0).negative_binomial(2, 2 / (2 + 20 * changes))
    tables = jaxreg.infer_many(model, arm, counts, moderate=False, reduced=[])
    for pvalues in (tables.pvalues[:, 1], tables.lr.pvalue):
        assert np.mean(pvalues[200:] < 0.05) <= 0.08
        assert np.mean(pvalues[:200] < 0.05) > 0.6
    close(tables.pvalues[:10], [infer(model, arm, y).pvalues for y in counts[:10]], 1e-4)


def test_the_values_of_a_wald_test_are_matched_by_name():
    table, values = infer(Model(), X, Y), {"x2": 0.3, "x0": -0.1}
    expected = sm.OLS(Y, DESIGN).fit().f_test("x1 = -0.1, x3 = 0.3").fvalue
    frame = pd.DataFrame(np.eye(2), ["first", "second"], ["x0", "x2"])
    for contrasts, value in (
        (["x0", "x2"], values),
        (["x0", "x2"], pd.Series(values)),
        (["x0", "x2"], pd.Series([-0.1, 0.3])),
        (frame, pd.Series({"second": 0.3, "first": -0.1})),
    ):
        close(table.wald(contrasts, value).statistic, expected)
    for contrasts, value, message in (
        (["x0", "x1"], values, "but the contrasts are"),
        ([{"x0": 1, "x1": 1}, "x2"], values, "only if each contrast is one coefficient"),
        (["x0", "x2"], [1, 2, 3], "each of the 2 contrasts"),
    ):
        with pytest.raises(ValueError, match=message):
            table.wald(contrasts, value)


@pytest.mark.parametrize("family", [jaxreg.Quantile(0.7), jaxreg.Huber(), jaxreg.Huber(1.0)])
def test_sandwich_errors_are_the_spread_over_datasets(family):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 2, (1000, 2))
    tables = [infer(Model(family), X, rng.gumbel(size=1000) * (1 + X[:, 0] / 4)) for _ in range(600)]
    close(np.mean([table.se for table in tables], 0), np.std([table.fit.params for table in tables], 0), 0.1)


def test_collinear_columns_and_raw_years():
    table, plain = infer(Model(), np.column_stack([X, X[:, 0] * 2]), Y), infer(Model(), X, Y)
    close(table.se, [plain.se[0], np.nan, *plain.se[2:], np.nan])
    close([table.df_resid, table.aic], [plain.df_resid, plain.aic])
    close(table.wald({"x0": 1, "x4": 2}).pvalue, plain.pvalues[1])
    assert np.isnan([table.wald("x0").pvalue, *table.band([[0, 0, 0, 0, 1]])[0]]).all()

    years, quartic = np.arange(N) % 30, Model(features=jaxreg.Polynomial(4))
    raw, centred = infer(quartic, years + 1990, Y), infer(quartic, years, Y)
    close(raw.band([1995, 2025]), centred.band([5, 35]))
    close(raw.pvalues[-1], centred.pvalues[-1])


def test_a_prediction_band_for_counts():
    table = infer(Model(jaxreg.Poisson()), X, 1.0 * np.random.default_rng(0).poisson(40, N))
    assert (
        abs(table.band(X[:9], kind="prediction").T - stats.poisson.interval(0.95, table.fit.predict(X[:9]))).max() <= 1
    )


def test_diagnostics_are_statsmodels():
    y = Y + 200 * X[:, 0] ** 2 * np.random.default_rng(1).exponential(size=N)
    report, peer = diagnose(Model(), X, y), sm.OLS(y, DESIGN).fit()
    influence, checks = peer.get_influence(), report.checks
    close(report.residuals.standardized, influence.resid_studentized_internal)
    close(report.residuals.studentized, influence.resid_studentized_external)
    close([report.leverage, report.cooks_distance], [influence.hat_matrix_diag, influence.cooks_distance[0]])
    close(report.vif, [outliers_influence.variance_inflation_factor(DESIGN, j) for j in range(1, 5)])
    close(report.condition_number, np.linalg.cond(stats.zscore(X)))
    close(report.standardized_coef, sm.OLS(stats.zscore(y), stats.zscore(X)).fit().params)
    reset = diagnostic.linear_reset(peer, 3, use_f=True)
    for name, expected in {
        "linearity": (reset.fvalue, reset.pvalue),
        "constant variance": diagnostic.het_breuschpagan(peer.resid, DESIGN)[:2],
        "normality": stattools.jarque_bera(peer.resid)[:2],
    }.items():
        close([checks[name].statistic, checks[name].pvalue], expected)
    close(checks["independence"].statistic, stattools.durbin_watson(peer.resid))
    assert checks["normality"].reading in str(pickle.loads(pickle.dumps(report)))
    assert "skewed" in checks["normality"].reading


def test_a_glms_diagnostics_ignore_rows_of_weight_zero():
    (X, y), kept = simulate("poisson"), WEIGHTS > 1
    report = diagnose(Model(jaxreg.Poisson()), X, np.where(kept, y, np.nan), weights=kept, offset=OFFSET)
    peer = sm.GLM(y[kept], sm.add_constant(X[kept]), PEERS["poisson"], offset=OFFSET[kept]).fit(tol=1e-13)
    rows, influence = report.to_frame(), peer.get_influence()
    expected = [peer.resid_response, peer.resid_pearson, peer.resid_deviance, influence.cooks_distance[0]]
    close(rows[kept][["response", "pearson", "deviance", "cooks_distance"]].T, expected, 1e-5)
    assert rows[~kept].isna().all(axis=None)
    close(report.checks["dispersion"].statistic, peer.pearson_chi2 / peer.df_resid)


@pytest.mark.parametrize("name", ["gaussian", "poisson"])
def test_checks_hold_their_level_and_find_faults(name):
    rng, model, eta = np.random.default_rng(0), Model(CASES[name].family), 1 + 3 * X[:, 0]
    reports = [diagnose(model, X, CASES[name].draw(rng, eta)).checks for _ in range(500)]
    for assumption in reports[0]:
        assert 0.01 < np.mean([checks[assumption].pvalue < 0.05 for checks in reports]) < 0.08
    checks = diagnose(
        model, X, CASES[name].draw(rng, 2 + 10 * X[:, 0] - 100 * X[:, 0] ** 2 + np.sin(np.arange(N) / 6))
    ).checks
    assert all(checks[each].pvalue < 0.01 for each in checks if each in ("linearity", "independence", "dispersion"))


def test_under_jit(x64):
    (X, y), weights, model = simulate("gamma"), WEIGHTS - 1.0, Model(jaxreg.Gamma())

    def figures(weights, clusters):
        table, report = infer(model, X, y, weights=weights, clusters=clusters), diagnose(model, X, y, weights=weights)
        return table.interval(), table.aic, table.r2, table.wald(["x0", "x1"]), report.cooks_distance, report.checks

    with jax.numpy_dtype_promotion("standard"):
        jax.tree.map(close, jax.jit(figures)(weights, CLUSTERS), figures(weights, CLUSTERS))


def test_new_sizes_seldom_compile():
    rng, model = np.random.default_rng(0), Model(jaxreg.Poisson())
    infer(model, rng.normal(size=(100, 1)), rng.poisson(2, 100))
    with compilations() as names:
        for n in rng.integers(100, 2001, 200):
            infer(model, rng.normal(size=(n, 1)), rng.poisson(2, n), exposure=rng.uniform(1, 2, n))
    assert len(names) <= 9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: infer(Model(penalty=jaxreg.L1(0.1)), X, Y), "use jaxreg.bootstrap"),
        (lambda: infer(Model(), X, Y, cov="HC9"), "cov must be"),
        (lambda: infer(Model(), X, Y, cov="HC3", clusters=CLUSTERS), "goes with"),
        (lambda: infer(Model(jaxreg.Huber()), X, Y, cov="classical"), "only sandwich"),
        (lambda: infer(Model(), X, Y).ratios(), "need a log link"),
        (lambda: infer(Model(), X, Y).wald("age"), "no coefficient is called 'age'"),
        (lambda: compare(infer(Model(), X, Y), infer(Model(), X[:, 0], Y)), "some terms removed"),
        (lambda: compare(infer(Model(), X[1:, 0], Y[1:]), infer(Model(), X, Y)), "different rows"),
        (lambda: diagnose(Model(jaxreg.Huber()), X, Y), "is not"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
