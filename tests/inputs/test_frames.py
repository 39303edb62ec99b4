"""Named columns, formulas and missing values."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf

import jaxreg
from jaxreg import Formula, Model, fit

N, RNG = 120, np.random.default_rng(0)
COLUMNS = {
    "age": RNG.uniform(20, 80, N),
    "income": RNG.lognormal(size=N),
    "region": RNG.choice(["north", "south", "west"], N),
    "years": RNG.uniform(1, 3, N),
    "visits": RNG.poisson(3, N),
}
DATA = pd.DataFrame(COLUMNS)
POISSON = Model(jaxreg.Poisson())
libraries = pytest.mark.parametrize("library", [pd, pl])


@libraries
def test_arguments_that_name_columns(library):
    frame, X = library.DataFrame(COLUMNS), DATA[["age", "income"]].to_numpy()
    named = {"exposure": "years", "clusters": "region"}
    table = jaxreg.infer(POISSON, frame, "visits", **named)
    expected = jaxreg.infer(POISSON, X, COLUMNS["visits"], **{key: COLUMNS[name] for key, name in named.items()})
    np.testing.assert_allclose(table.se, expected.se)
    assert table.fit.feature_names == ("age", "income")
    np.testing.assert_allclose(table.fit.predict(frame), expected.fit.predict(X, exposure=COLUMNS["years"]))
    assert table.fit.score(frame) == pytest.approx(table.fit.objective)
    with pytest.raises(ValueError, match="needs one for new rows"):
        table.fit.predict(frame[["age", "income"]])
    with pytest.raises(ValueError, match=r"lacks the columns \['visit'\]"):
        fit(POISSON, frame, "visit")
    with pytest.raises(ValueError, match=r"'region' must hold numbers.*Formula"):
        fit(POISSON, frame, "visits")


@libraries
def test_a_formula_is_statsmodels_and_is_remembered(library):
    text, frame = "np.log(visits + 1) ~ C(region) * age + np.log(income)", library.DataFrame(COLUMNS)
    table, peer = jaxreg.infer(Model(features=Formula(text)), frame), smf.ols(text, DATA).fit()
    np.testing.assert_allclose(table.se, peer.bse[["Intercept", *table.fit.feature_names]])
    restored = pickle.loads(pickle.dumps(table.fit))
    np.testing.assert_allclose(restored.predict(frame[:1]), peer.fittedvalues[:1])
    assert restored.schema == table.fit.schema
    assert restored.score(frame) == pytest.approx(restored.objective)
    with pytest.raises(ValueError, match=r"did not see.*'east'"):
        restored.predict(library.DataFrame({"age": [30.0], "income": [1.0], "region": ["east"]}))
    assert np.isnan(restored.predict(library.DataFrame({"age": [3, 3], "income": [1, 1], "region": ["west", None]}))[1])


def test_bins_splines_dots_and_intercepts():
    result = fit(Model(features=Formula("cut(age, 3) + bs(income, df=4) + cut(years, [2])")), DATA, "visits")
    np.testing.assert_allclose(result.predict(DATA[5:7]), result.predict(DATA)[5:7])
    assert len(result.coef) == 7
    assert fit(Model(features=Formula("visits ~ . - age")), DATA, weights="years").feature_names[0] == "income"
    means = DATA.groupby("region").visits.mean()
    for model in (Model(features=Formula("region - 1")), Model(features=Formula("region"), intercept=False)):
        np.testing.assert_allclose(fit(model, DATA, "visits").params, means)
    ordered = DATA.assign(region=pd.Categorical(DATA.region, ["unused", "west", "south", "north"]))
    assert fit(Model(features=Formula("visits ~ region")), ordered).intercept == pytest.approx(means["west"])
    with pytest.raises(ValueError, match=r"cannot be evaluated.*height"):
        fit(Model(features=Formula("visits ~ height")), DATA)


@pytest.mark.parametrize("features", [None, Formula("center(age) + region")])
def test_missing_values(features):
    gappy = DATA.astype({"visits": "Int64", "age": "Float64"}).drop(columns=[] if features else ["region"])
    gappy.loc[3, "age"], gappy.loc[5, "visits"], gappy.loc[8, "years"] = None, None, None
    model, complete = Model(jaxreg.Poisson(), features=features), gappy.dropna()
    with pytest.raises(ValueError, match=r"column 'age'.*row 3.*missing='drop'"):
        fit(model, gappy[:5], "visits", exposure="years")
    got, expected = (
        jaxreg.infer(model, rows, "visits", exposure="years", missing="drop") for rows in (gappy, complete)
    )
    np.testing.assert_allclose([got.fit.params, got.se], [expected.fit.params, expected.se])
    assert got.n_rows == N - 3


def test_every_verb_takes_a_formula():
    lasso, gappy = Model(penalty=jaxreg.L1(0.05), features=Formula("region + age")), DATA.mask(DATA.age[0] == DATA)
    clean, X = (
        Model(penalty=lasso.penalty),
        np.column_stack([DATA.region == "south", DATA.region == "west", DATA.age])[1:],
    )
    y, drop = COLUMNS["visits"][1:], {"missing": "drop"}
    boot, plain = (
        jaxreg.bootstrap(lasso, gappy, "visits", n_resamples=50, **drop),
        jaxreg.bootstrap(clean, X, y, n_resamples=50),
    )
    np.testing.assert_allclose(boot.band(DATA[1:4]), plain.band(X[:3]), rtol=1e-5)
    assert boot.oob_error() == pytest.approx(plain.oob_error())
    np.testing.assert_allclose(
        jaxreg.path(lasso, gappy, "visits", **drop).fits.coef, jaxreg.path(clean, X, y).fits.coef, atol=1e-7
    )
    cv = jaxreg.cross_validate(lasso, gappy, ["visits", "years"], groups="income", **drop)
    np.testing.assert_allclose(
        cv.scores[0], jaxreg.cross_validate(clean, X, y, groups=COLUMNS["income"][1:]).scores, rtol=1e-6
    )
    fits = jaxreg.fit_many(lasso, gappy, ["visits", "years"], **drop)
    np.testing.assert_allclose(fits.coef[0], boot.fit.coef, atol=1e-6)

    world = jaxreg.World(lambda rows: 1.0 * (rows.region == "west"), DATA, noise=1.0)
    split = jaxreg.bias_variance(Model(features=Formula("region")), world, key=jax.random.key(1))
    assert split.average.variance == pytest.approx(3 / N, rel=0.1)


@pytest.mark.parametrize("keys", [[], ["day"], ["day", "site"]], ids=str)
def test_diagnostics_join_the_rows_that_they_are_of(keys):
    rng = np.random.default_rng(0)
    days, sites = pd.date_range("2020-01-01", periods=60, tz="UTC"), rng.choice(["a", "b"], 60)
    data = pd.DataFrame({"x": rng.normal(size=60), "y": rng.normal(size=60), "day": days, "site": sites})
    data = (data.set_index(keys) if keys else data)[["x", "y"]].sample(40, random_state=0)
    checks = jaxreg.diagnose(Model(), data, "y")
    both = data.join(checks.to_frame())
    np.testing.assert_allclose(both.fitted + both.response, data.y)
    assert checks.to_frame("polars").shape == (40, 8)


def test_a_formula_reads_large_integers_and_nullable_text():
    held = DATA.assign(wage=(1e5 * DATA.income).astype(int), region=DATA.region.astype("string"), code=np.arange(N) % 2)
    model = Model(features=Formula("visits ~ I(wage**4) + region + C(code)"))
    result, clean = fit(model, held), fit(model, held.astype({"wage": float, "region": object}))
    np.testing.assert_allclose(result.coef, clean.coef)
    assert result.feature_names[-1] == "C(code)[T.1]"


def test_gaps_in_new_rows_and_terms_by_name():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=120), "kind": rng.choice(list("abc"), 120), "y": rng.normal(size=120)})
    data.loc[3, "x"], data.loc[5, "y"] = np.nan, np.nan
    for term in ("kind", "C(kind)"):
        model = jaxreg.Model(features=jaxreg.Formula(f"y ~ x * {term}"))
        table = jaxreg.infer(model, data, missing="drop")
        assert table.wald("kind").statistic == table.wald([f"{term}[T.b]", f"{term}[T.c]"]).statistic
    assert table.fit.score(data, missing="drop") == pytest.approx(table.fit.objective)
    boot = jaxreg.bootstrap(model, data, missing="drop", n_resamples=50)
    for values in (boot.predict(data), *boot.band(data).T, *boot.band(data, kind="prediction").T):
        assert np.flatnonzero(~np.isfinite(values)).tolist() == np.flatnonzero(np.isnan(values)).tolist() == [3]
    with pytest.raises(ValueError, match=r"'d'.* in \['kind'\]"):
        table.fit.predict(data.assign(kind="d"))
    with pytest.raises(ValueError, match="pass it as offset="):
        jaxreg.fit(jaxreg.Model(features=jaxreg.Formula("y ~ offset(x)")), data.dropna())
    with pytest.raises(ValueError, match="is a dict"):
        table.fit.predict({"x": [1.0], "kind": ["a"]})
