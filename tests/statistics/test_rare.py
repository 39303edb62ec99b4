"""Tests of rare candidates and sparse members hold their level, and agree with exact tails."""

import itertools

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxreg
from jaxreg import Model, Status, infer, infer_groups, infer_many, scan

N, NULL, CAUSAL = 5050, 5000, 300
LOGISTIC, COUNTS = Model(jaxreg.Binomial()), Model(jaxreg.Poisson())
RNG = np.random.default_rng(0)
X, ILL = RNG.normal(size=(N, 2)), 1.0 * (np.arange(N) < 60)
RESPONSES = {
    "few cases": (LOGISTIC, ILL),
    "probit": (Model(jaxreg.Binomial("probit")), ILL),
    "a tenth of cases": (LOGISTIC, 1.0 * (RNG.logistic(size=N) < X[:, 0] - 2.5)),
    "rare events": (COUNTS, RNG.poisson(0.02 * np.exp(X[:, 0] / 2))),
    "overdispersed": (Model(jaxreg.NegativeBinomial(0.5)), RNG.poisson(RNG.gamma(0.5, 0.1, N))),
    "skewed": (Model(), X[:, 0] + RNG.lognormal(size=N)),
    "heavy tails": (Model(), RNG.standard_t(3, N)),
    "linear probability": (Model(), ILL),
    "gamma": (Model(jaxreg.Gamma()), RNG.gamma(0.5, np.exp(X[:, 0] / 2))),
}


def variants(y, carriers):
    """Null variants, and then causal ones, which are 50 times as common where y is in its top 1%."""
    rng, odds = np.random.default_rng(1), np.where(y >= np.quantile(y, 0.99), 50.0, 1.0)
    columns = np.arange(NULL + CAUSAL).repeat(1 + rng.poisson(carriers - 1, NULL + CAUSAL))
    rows = np.where(
        columns < NULL, rng.integers(N, size=len(columns)), rng.choice(N, len(columns), p=odds / odds.sum())
    )
    doses = np.zeros((N, NULL + CAUSAL), np.int8)
    np.add.at(doses, (rows, columns), 1)
    return doses


def assert_calibrated(null):
    assert np.isfinite(null.pvalues).all()
    assert (null.pvalues < 0.05).mean() < 0.06
    assert (null.pvalues < 0.002).mean() < 0.004
    assert not (null.qvalues < 0.05).any()


def carried(rows, n):
    return np.isin(np.arange(n), rows)


def test_the_default_scan_of_rare_variants_is_as_good_as_fishers_exact_test():
    doses = variants(ILL, 10)
    with jaxreg.engine("numpy"):  # One executor gives both the same bits.
        hits, plain = (scan(LOGISTIC, X, ILL, doses, test=test) for test in (None, "wald"))
    assert_calibrated(hits[:NULL])
    assert (hits.status == Status.SEPARATED).sum() > 4000
    np.testing.assert_array_equal([hits.coef, hits.se], [plain.coef, plain.se])
    exact = 2 * stats.hypergeom.sf((doses[:60, NULL:] > 0).sum(0) - 1, N, 60, (doses[:, NULL:] > 0).sum(0))
    assert (hits.pvalues[NULL:] < 1e-4).sum() >= 0.95 * (exact < 1e-4).sum() > 100
    low, high = hits.interval().T
    assert not (((low > 0) | (high < 0)) & (hits.pvalues > 0.05)).any()
    # Wald's test has no p-value for a separated variant, which counts as a test all the same.
    counted = stats.false_discovery_control(np.nan_to_num(plain.pvalues, nan=1))
    np.testing.assert_allclose(plain.qvalues[plain.ok], counted[plain.ok])


def test_firths_test_is_corrected_where_it_overstates():
    """One case among 10 carriers has a chance of 11%, which the penalised likelihood ratio puts below 5%."""
    y, model = 1.0 * (np.arange(500) < 6), Model(jaxreg.Binomial(), jaxreg.Firth())
    doses = np.column_stack([carried([*range(k), *range(6, 16 - k)], 500) for k in (0, 1, 4)])
    hits = scan(model, None, y, doses)
    assert hits.ok.all()
    assert (hits.pvalues[:2] > 0.1).all()
    assert hits.pvalues[2] < 1e-4


@pytest.mark.parametrize("name", RESPONSES)
def test_the_score_test_holds_its_level_with_ten_carriers(name):
    model, y = RESPONSES[name]
    hits = scan(model, X, y, variants(y, 10), test="score")
    assert_calibrated(hits[:NULL])
    assert (hits.pvalues[NULL:] < 0.002).mean() > (0.1 if name == "skewed" else 0.2)


@pytest.mark.parametrize("name", ["a tenth of cases", "rare events", "skewed"])
def test_singletons(name):
    model, y = RESPONSES[name]
    hits = scan(model, X, y, variants(y, 1), test="score")
    assert_calibrated(hits[:NULL])
    assert (hits.pvalues[NULL:] < 0.05).mean() > 2 * (hits.pvalues[:NULL] < 0.05).mean()


@pytest.mark.parametrize("name", ["few cases", "skewed"])
def test_missing_doses(name):
    model, y = RESPONSES[name]
    doses = variants(y, 20)[:, NULL - 1000 :]
    doses[
        np.random.default_rng(2).random(doses.shape, np.float32) < np.where(y > np.median(y), 0.05, 0.2)[:, None]
    ] = -1
    hits = scan(model, X, y, doses, missing_code=-1, test=None if model.family.quadratic else "score")
    assert_calibrated(hits[:1000])
    assert (hits.pvalues[1000:] < 0.002).mean() > (0.3 if name == "skewed" else 0.7)


def test_far_tails_are_the_exact_mid_p_values():
    """Up to 10 cases among 10 carriers, which separate the response. 600 cases keep the test's own margin small."""
    y, cases = 1.0 * (np.arange(N) < 600), np.arange(4, 11)
    doses = np.column_stack([carried([*range(k), *range(600, 610 - k)], N) for k in cases])
    law = stats.hypergeom(N, 600, 10)
    hits = scan(LOGISTIC, None, y, doses, test="score")
    np.testing.assert_allclose(hits.pvalues, 2 * law.sf(cases) + law.pmf(cases), rtol=0.3)


def test_a_skewed_response_gets_the_tail_of_all_permutations():
    y = np.random.default_rng(0).lognormal(size=1500)
    order, residuals = np.argsort(-y), y - y.mean()
    pairs = [(order[i], order[j]) for i, j in ((0, 1), (1, 4), (0, 700), (5, 20), (15, 30))]
    sums = abs(residuals[:, None] + residuals)
    exact = [(sums >= abs(residuals[list(pair)].sum())).mean() for pair in pairs]
    ratios = scan(Model(), None, y, np.column_stack([carried(pair, 1500) for pair in pairs])).pvalues / exact
    assert (ratios > 0.8).all()
    assert (ratios < 2.5).all()


def test_frequency_weights_are_repeated_rows():
    rng = np.random.default_rng(0)
    x, repeats = rng.normal(size=(400, 1)), rng.integers(0, 4, 400)
    for model, y in ((COUNTS, rng.poisson(0.1, 400)), (Model(), rng.lognormal(size=400))):
        doses = 1.0 * (rng.random((400, 8)) < np.where(y >= np.quantile(y, 0.95), 0.2, 0.01)[:, None])
        short = scan(model, x, y, doses, test="score", weights=repeats, weight_kind="frequency")
        long = scan(model, *(part.repeat(repeats, 0) for part in (x, y, doses)), test="score")
        assert np.isfinite(short.corrected).sum() > 4
        np.testing.assert_allclose(short.log_pvalues, long.log_pvalues, rtol=1e-5)


def test_a_corrected_scan_has_the_same_values_and_right_gradients_under_jit(x64):
    rng = np.random.default_rng(0)
    y = rng.lognormal(size=200)
    doses = 1.0 * np.column_stack([rng.random(200) < 0.3, carried(np.argsort(-y)[[1, 4, 90]], 200)])

    def log_pvalue(y):
        return scan(Model(), None, y, doses).log_pvalues[1]

    value, gradient = jax.jit(jax.value_and_grad(log_pvalue))(y)
    step = 1e-6 * rng.normal(size=200)
    np.testing.assert_allclose(value, log_pvalue(y), rtol=1e-6)
    np.testing.assert_allclose(2 * gradient @ step, log_pvalue(y + step) - log_pvalue(y - step), rtol=0.05)


def test_many_responses_to_a_rare_exposure():
    rng, exposed = np.random.default_rng(0), 1.0 * (np.arange(500) < 10)
    rates = 0.02 * np.where((np.arange(2200) >= 2000)[:, None] & (exposed > 0), 30, 1)
    Y = rng.poisson(rates)
    tables = infer_many(COUNTS, exposed, Y)
    effects = tables.contrast("x0")
    np.testing.assert_array_equal([effects.pvalues, effects.qvalues], [tables.pvalues[:, 1], tables.qvalues[:, 1]])
    np.testing.assert_array_equal(tables.contrast({"x0": -2}).statistics, -effects.statistics)
    assert_calibrated(effects[:2000])
    assert (effects.pvalues[2000:] < 0.002).mean() > 0.8
    # Given their total, the events among the exposed are binomial.
    law, events = stats.binom(Y[2000:].sum(1), 0.02), Y[2000:, :10].sum(1)
    mid_p = 2 * law.sf(events) + law.pmf(events)
    assert np.median(abs(stats.norm.isf(mid_p / 2) / effects.statistics[2000:] - 1)) < 0.2
    joint = tables.wald("x0")
    counted = stats.false_discovery_control(np.nan_to_num(joint.pvalue, nan=1))
    np.testing.assert_allclose(joint.qvalue[tables.fit.ok], counted[tables.fit.ok])


def test_every_table_of_two_by_two_in_groups():
    """Each group is one outcome of 8 exposed rows and 120 others, so the level is summed exactly."""
    outcomes = np.array(list(itertools.product(range(9), range(1, 26))))
    y = np.hstack([np.arange(8) < outcomes[:, :1], np.arange(120) < outcomes[:, 1:]])
    exposed = np.tile(1.0 * (np.arange(128) < 8), len(y))
    tables = infer_groups(LOGISTIC, exposed, 1.0 * y.ravel(), groups=np.arange(len(y)).repeat(128))
    pvalues = tables.pvalues[:, 1]
    assert np.isfinite(pvalues).all()

    def rejected(level, exposed_rate, rate):
        chances = stats.binom.pmf(outcomes[:, 0], 8, exposed_rate) * stats.binom.pmf(outcomes[:, 1], 120, rate)
        return chances[pvalues < level].sum()

    for rate, level in itertools.product((0.02, 0.05, 0.1), (0.05, 1e-3, 1e-5)):
        assert rejected(level, rate, rate) < level
    assert rejected(0.05, 0.5, 0.05) > 0.8


@pytest.mark.parametrize("model", [Model(), LOGISTIC, COUNTS], ids=["least squares", "logistic", "Poisson"])
def test_one_fit_with_a_rare_dummy_and_rare_events(model):
    """The level is summed over the events among 10 exposed rows and 990 others. A separated fit rejects nothing."""
    exposed, places = 1.0 * (np.arange(1000) < 10), np.arange(1000)
    outcomes = np.array(list(itertools.product(range(1, 6), range(2, 26))))
    Y = 1.0 * np.where(exposed > 0, places < outcomes[:, :1], places - 10 < outcomes[:, 1:])
    tables = [infer(model, exposed, y) for y in Y]
    pvalues, alone, z = np.transpose([[t.pvalues[1], t.wald("x0").pvalue, t.fit.coef[0] / t.se[1]] for t in tables])
    np.testing.assert_allclose(alone, pvalues, rtol=1e-8)
    plain = 2 * (stats.norm if tables[0].df is None else stats.t(998)).sf(abs(z))
    redone = np.array([table.corrected is not None and np.isfinite(table.corrected[1]) for table in tables])
    np.testing.assert_allclose(pvalues[redone], infer_many(model, exposed, Y).pvalues[redone, 1], rtol=1e-4)

    def rejected(pvalues, exposed_rate):
        chances = stats.binom.pmf(outcomes[:, 0], 10, exposed_rate) * stats.binom.pmf(outcomes[:, 1], 990, 0.01)
        return chances[pvalues < 0.05].sum()

    assert rejected(pvalues, 0.01) < 0.05 < 0.07 < rejected(plain, 0.01)
    assert rejected(pvalues, 0.3) > 0.78
    for table in tables[:48:6]:
        assert (table.interval()[1].prod() > 0) == (table.pvalues[1] < 0.05)
        assert table.contrast("x0").pvalues == table.pvalues[1]
    assert "Few rows or events bear on 'x0'" in repr(tables[8])
    assert ", z " in repr(tables[8].contrast("x0"))


def test_one_corrected_fit_has_the_same_values_and_finite_gradients_under_jit(x64):
    design = np.column_stack([np.arange(300) < 5, X[:300, 0]])
    y = 1.0 * (np.arange(300) % 60 < 2) * (np.arange(300) < 200)

    def log_pvalue(design):
        return infer(Model(), design, y).log_pvalues[1]

    assert np.isfinite(infer(Model(), design, y).corrected[1])
    value, gradient = jax.jit(jax.value_and_grad(log_pvalue))(design)
    np.testing.assert_allclose(value, log_pvalue(design), rtol=1e-6)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("carriers", [1, 3])
def test_a_clear_effect_keeps_its_interval_however_large_it_is(carriers):
    column, errors = 1.0 * (np.arange(200) < carriers), np.random.default_rng(0).exponential(size=200)
    for effect in (100, 1e6):
        y = effect * column + errors
        expected = sm.OLS(y, sm.add_constant(column)).fit().conf_int()
        np.testing.assert_allclose(jaxreg.infer(Model(), column[:, None], y).interval(), expected, rtol=1e-8)
        np.testing.assert_allclose(
            jaxreg.infer_many(Model(), column[:, None], y[None]).interval()[0], expected, rtol=1e-8
        )
        np.testing.assert_allclose(scan(Model(), None, y, column[:, None]).interval()[0], expected[1], rtol=1e-8)


def test_engels_skewed_incomes_keep_the_textbook_table():
    data = sm.datasets.engel.load_pandas().data
    table = jaxreg.infer(Model(), data[["income"]], data.foodexp)
    peer = sm.OLS(data.foodexp, sm.add_constant(data.income)).fit()
    np.testing.assert_allclose(table.statistics, peer.tvalues)
    np.testing.assert_allclose(table.interval(), peer.conf_int())


@pytest.mark.parametrize("level", [0.8, 0.95, 0.999])
def test_wald_rejects_the_values_that_a_corrected_interval_leaves_out(level):
    y, column = 1.0 * (np.arange(1000) < 10), carried([0, *range(10, 19)], 1000)
    errors = np.random.default_rng(0).exponential(size=1000)
    for model, response in ((LOGISTIC, y), (Model(), errors**3 + 60 * column)):
        table = jaxreg.infer(model, column[:, None], response)
        assert np.isfinite(table.corrected[1])
        low, high = table.interval(level)[1]
        for value in low + (high - low) * np.linspace(-0.45, 1.45, 20):
            assert (table.wald("x0", value).pvalue > 1 - level) == (low < value < high)
        assert table.wald("x0", 1e-9).pvalue == pytest.approx(table.pvalues[1])
