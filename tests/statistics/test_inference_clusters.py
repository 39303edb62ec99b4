"""Clustered and robust errors, against R's clubSandwich 0.5.8 and against dense matrices."""

import json
import pickle
import tracemalloc

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from oracle import CASES
from scipy import linalg, stats
from support import ROOT, simulate

import jaxreg
from jaxreg import Formula, Model, infer, infer_groups, infer_many

FROM_R = json.loads((ROOT / "tests" / "statistics" / "club_sandwich.json").read_text())  # by club_sandwich.R
FIRMS = sm.datasets.grunfeld.load_pandas().data.assign(
    w=lambda d: d.capital**0.5,
    count=lambda d: d.invest.round(),
    high=lambda d: 1.0 * (d.invest > 0.12 * d.value),
    share=lambda d: (40 * np.minimum(d.invest / d.value, 1)).round() / 40,
    trials=lambda d: 40 * (1 + d.year % 3),
    a=lambda d: np.log(d.value),
    b=lambda d: np.log(d.capital),
    era=lambda d: (d.year - 1935) // 4,
)
FITS = {
    "plain": (jaxreg.Gaussian(), "invest ~ a + b", None),
    "weighted": (jaxreg.Gaussian(), "invest ~ a + b", "w"),
    "dummies": (jaxreg.Gaussian(), "invest ~ a + b + firm", None),
    "weighted_dummies": (jaxreg.Gaussian(), "invest ~ a + b + firm", "w"),
    "poisson": (jaxreg.Poisson(), "count ~ a + b", None),
    "weighted_poisson": (jaxreg.Poisson(), "count ~ a + b", "w"),
    "poisson_dummies": (jaxreg.Poisson(), "count ~ a + b + firm", None),
    "logistic": (jaxreg.Binomial(), "high ~ a + b", None),
    "probit": (jaxreg.Binomial("probit"), "share ~ a + b", "trials"),
    "gamma": (jaxreg.Gamma(), "invest ~ a + b", None),
}


def close(got, expected, rtol=1e-6):
    np.testing.assert_allclose(got, expected, rtol=rtol)


def firms(name, clusters, **options):
    family, formula, weights = FITS[name]
    return infer(Model(family, features=Formula(formula)), FIRMS, weights=weights, clusters=clusters, **options)


@pytest.mark.parametrize("by", ["firm", "year", "era"])
@pytest.mark.parametrize("name", FITS)
def test_cr2_is_club_sandwichs(name, by, monkeypatch):
    monkeypatch.setattr("jaxreg.statistics.clustering.UNDETECTED", 0)  # which changes only the degrees of freedom
    table, expected = firms(name, by), FROM_R[name][by]
    close(table.se[1:3], expected["se"])
    # Where the residuals show no effect of the cluster, Imbens and Kolesar's model is clubSandwich's.
    # With unequal weights and dummies for the clusters, its CR2 is biased, and jaxreg's tests allow for that.
    if not table.sandwich.variabilities[0].effects.any() and not (name.endswith("_dummies") and by == "firm"):
        joint = table.wald(["a", "b"])
        close([*table.df[1:3], joint.statistic, joint.df_resid], expected["df"] + expected["joint"], 1e-5)


def dense(X, y, clusters, contrasts):
    """The CR2 covariance of some contrasts, and its degrees of freedom, by the papers' matrices of all the rows."""
    design, same = sm.add_constant(X), clusters[:, None] == clusters
    influence = np.linalg.pinv(design)
    maker = np.eye(len(y)) - design @ influence
    residuals = maker @ y
    sizes = same.sum(0)
    room = (same @ maker * same).sum(1) / sizes  # the share of each cluster's effect that the residuals show
    pairs = (same - np.eye(len(y))) * np.minimum(room.sum() / (room / sizes).sum() / sizes, 1) ** 2
    rho = max(residuals @ pairs @ residuals / pairs.sum(), 0.8 * np.mean(residuals**2) * (2 / pairs.sum()) ** 0.5)
    errors = max(np.mean(residuals**2) - rho, 0) * np.eye(len(y)) + rho * same
    rows = [clusters == label for label in np.unique(clusters)]
    maps = np.array(
        [contrasts @ influence[:, own] @ linalg.inv(linalg.sqrtm(maker[own][:, own])) @ maker[own] for own in rows]
    )
    white = linalg.inv(linalg.sqrtm(np.einsum("gsi,gti->st", maps @ errors, maps)))
    scores, maps, q = maps @ y, white @ maps, len(contrasts)
    moments = np.einsum("gsi,hti->stgh", maps @ errors, maps)
    variance = np.einsum("stgh,tsgh->", moments, moments) + np.einsum("ssgh,ttgh->", moments, moments)
    df = q * (q + 1) / variance - (q - 1)
    bias = max(np.trace((own := white @ contrasts @ influence) @ errors @ own.T) / q / 1.1, 1)
    if bias > 1:  # which lengthens the interval in proportion
        lower = 1 / max(np.roots([0.66, 1.21, -1.21 / df - 0.66 / df**2 - np.log(bias) / 2]))
        close(stats.t.ppf(0.975, lower), stats.t.ppf(0.975, df) * bias**0.5, 0.05)
        df = lower
    return scores.T @ scores, df + q - 1


@pytest.mark.parametrize(("count", "p", "spread"), [(25, 2, 1), (9, 6, 1), (25, 2, 0)])
def test_degrees_of_freedom_are_imbens_and_kolesars(count, p, spread):
    rng = np.random.default_rng(0)
    clusters = np.r_[np.zeros(40, int), np.arange(80) % count]
    X = rng.normal(size=(120, p)) + rng.normal(size=(count, p))[clusters]
    y = rng.normal(size=120) + spread * rng.normal(size=count)[clusters]
    contrasts, new = rng.normal(size=(2, p + 1)), rng.normal(size=(300, p))
    cov, df = dense(X, y, clusters, contrasts)
    batch = infer_many(Model(), X, np.stack([y[::-1], y, -y, y * y]), clusters=clusters)
    groups = np.arange(150) >= 30
    long = [np.concatenate([part[35:65], part]) for part in (X, y, clusters)]
    grouped = infer_groups(Model(), *long[:2], clusters=long[2], groups=groups)
    for table in (infer(Model(), X, y, clusters=clusters), batch[1], pickle.loads(pickle.dumps(grouped))[1]):
        close(table.df, [dense(X, y, clusters, own[None])[1] for own in np.eye(p + 1)])
        close(table.contrast(contrasts[0]).df, dense(X, y, clusters, contrasts[:1])[1])
        gaps = contrasts @ table.fit.params
        statistic = gaps @ np.linalg.solve(cov, gaps) * (df - 1) / df / 2
        close(table.wald([*contrasts, contrasts.sum(0)]).pvalue, stats.f.sf(statistic, 2, df - 1))
        variance, own = dense(X, y, clusters, np.r_[1, new[0]][None])
        for rows in (new, new[:1]):
            close(np.diff(table.band(rows)[0]) / 2, stats.t.ppf(0.975, own) * variance[0] ** 0.5)
    close(batch.wald(list(contrasts)).df_resid[1], df - 1)
    close(grouped.wald(list(contrasts)).df_resid[1], df - 1)


def test_two_ways():
    table = firms("plain", ["firm", "year"], cov="cluster")
    close(table.se, FROM_R["two_way"])
    assert (table.df, "in 11 and 20 clusters" in str(table)) == (10, True)
    both, each = (
        firms("poisson", [FIRMS.firm, FIRMS.year.to_numpy()]),
        [firms("poisson", by) for by in ("firm", "year")],
    )
    assert all((both.se >= own.se * (1 - 1e-9)).all() for own in each)
    close(both.df, np.minimum(np.minimum(each[0].df, each[1].df), 10))
    close(firms("plain", ["firm"]).se, firms("plain", "firm").se)

    model, gaps = Model(features=Formula("invest ~ a + b")), FIRMS.assign(year=FIRMS.year.where(FIRMS.index > 4))
    close(
        infer(model, gaps, clusters=["firm", "year"], missing="drop").se,
        infer(model, FIRMS[5:], clusters=["firm", "year"]).se,
    )
    with pytest.raises(ValueError, match="row 0 has none"):
        infer(model, gaps, clusters=["firm", "year"])


@pytest.mark.parametrize("name", ["gaussian", "poisson", "huber", "quantile", "multinomial"])
@pytest.mark.parametrize("cov", ["CR2", "cluster"])
def test_one_treated_cluster_has_no_error(name, cov):
    (X, y), clusters = simulate(name), np.arange(120) // 30
    X[:, 3] = clusters == 0
    table = infer(Model(CASES[name].family), X, y, clusters=clusters, cov=cov)
    last = table.fit.all_names[-1]
    for figure in (table.se, table.pvalues, table.interval()[..., 0], np.diag(table.cov).reshape(table.se.shape)):
        assert np.isnan(figure[..., 4]).all()
        assert np.isfinite(figure[..., :4]).all()
    assert np.isnan([table.wald(last).pvalue, table.contrast(last).se]).all()
    assert f"{last}': part of the variance rests on a single cluster" in str(table)
    if name != "multinomial":
        assert np.isnan(table.band(X[[0, 60]])[:, 0]).tolist() == [True, False]


@pytest.mark.parametrize("cov", ["CR2", "cluster"])
def test_no_more_restrictions_than_the_clusters_support(cov):
    table = infer(Model(), *simulate("gaussian"), clusters=np.arange(120) % 3, cov=cov)
    assert np.isfinite(table.wald("x0").pvalue)
    assert "too few clusters" in str(table.wald(["x0", "x1", "x2"]))


@pytest.mark.parametrize(
    ("name", "cov"),
    [
        *(("gaussian", cov) for cov in ("HC0", "HC3", "robust", "newey-west")),
        *((name, None) for name in ("huber", "quantile")),
    ],
)
def test_a_level_of_one_row_has_no_error(name, cov):
    X, y = simulate(name)
    X[:, 3] = np.arange(120) == 7
    table = infer(Model(CASES[name].family), X, y, cov=cov)
    assert np.isnan(table.pvalues).tolist() == table.unseen.tolist() == [False] * 4 + [True]
    assert "leverage 1" in str(table)


def test_robust_errors_of_two_groups_have_welchs_df_at_equal_variances():
    arm, y = 1.0 * (np.arange(20) < 3), np.random.default_rng(0).normal(size=20)
    table = infer(Model(), arm, y, cov="robust")
    close(table.statistics[1], stats.ttest_ind(y[:3], y[3:], equal_var=False).statistic)
    close(table.df, [16, (1 / 3 + 1 / 17) ** 2 / (1 / 18 + 1 / 17**2 / 16)])


def test_a_wrong_mean_under_another_link_gets_the_observed_information():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    y = rng.gamma(5, np.exp(-(x**2)))
    table = infer(Model(jaxreg.Gamma()), x, y, cov="HC0")
    family = sm.families.Gamma(sm.families.links.Log())
    close(table.se, sm.GLM(y, sm.add_constant(x), family).fit(cov_type="HC0", method="newton").bse, 1e-5)
    assert "observed information" in str(table)


def test_memory_is_linear_in_the_rows():
    rng = np.random.default_rng(0)
    X, clusters = rng.normal(size=(60_000, 2)), np.maximum(np.arange(60_000) // 2, 15_000)
    y, weights = X[:, 0] + rng.normal(size=60_000), rng.uniform(1, 3, 60_000)
    tracemalloc.start()
    table = infer(Model(), X, y, weights=weights, clusters=clusters)
    assert table.wald(["x0", "x1"]).df_resid > 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80 * X.nbytes


@pytest.mark.parametrize("p", [4, 12])
@pytest.mark.parametrize("options", [{"cov": "robust"}, {"clusters": np.arange(120) // 6}], ids=["rows", "clusters"])
def test_a_batch_is_refused_if_what_it_keeps_for_contrasts_would_not_fit(p, options, monkeypatch):
    X, Y = simulate("gaussian", p=p, batch=(8,))
    kept = sum(leaf.nbytes for leaf in jax.tree.leaves(infer_many(Model(), X, Y, **options).sandwich))
    monkeypatch.setattr("jaxreg.backend.HOST_MEMORY", 0.95 * kept)
    assert infer_many(Model(), X, Y).fit.ok.all()
    with pytest.raises(ValueError, match="ask for fewer"):
        infer_many(Model(), X, Y, **options)


def test_several_ways_in_a_batch_under_jit(x64):
    (X, Y), ways = simulate("gaussian", n=60, p=2, batch=(4,)), [np.arange(60) % 7, np.arange(60) // 10]

    def figures(weights, ways):
        tables = infer_many(Model(), X, Y, weights=weights, clusters=ways)
        return tables.se, tables.df, tables.wald(["x0", "x1"]).pvalue

    weights = np.arange(60.0) % 4
    with jax.numpy_dtype_promotion("standard"):
        jax.tree.map(close, jax.jit(figures)(weights, ways), figures(weights, ways))


@pytest.mark.parametrize("clustered", [True, False])
def test_a_prediction_band_for_counts_allows_for_a_random_effect(clustered):
    rng = np.random.default_rng(0)
    x, codes = rng.normal(size=(750, 1)), np.arange(750) // (25 if clustered else 1)
    Y = rng.poisson(np.exp(2.5 + 0.3 * x.T + 0.6 * rng.normal(size=(20, 750))[:, codes]))
    tables = infer_many(Model(jaxreg.Poisson()), x, Y, **{"clusters": codes} if clustered else {"cov": "robust"})
    lower, upper = np.concatenate([tables[i].band([[0.0]], kind="prediction") for i in range(20)]).T
    new = rng.poisson(np.exp(2.5 + 0.6 * rng.normal(size=(10_000, 1))))
    assert 0.93 < ((lower <= new) & (new <= upper)).mean() < 0.98
