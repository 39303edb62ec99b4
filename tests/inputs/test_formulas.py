"""Formulas on data as people hold them: awkward names, changing dtypes, gaps, and terms that look at other rows."""

import concurrent.futures
import datetime
import decimal
import functools
import io
import pickle
import tracemalloc

import formulaic
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from formulaic.transforms import stateful_transform

import jaxreg
from jaxreg import Formula, Model
from jaxreg.inputs.convert import to_array
from jaxreg.inputs.data import read_data
from jaxreg.inputs.frames import is_missing, response_of

N, RNG = 60, np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "x": RNG.normal(size=N),
        "z": RNG.lognormal(size=N),
        "age": np.r_[18, 89, RNG.integers(18, 90, N - 2)],
        "g": RNG.choice(["a", "b", "c"], N),
        "a": RNG.random(N) < 0.5,
        "b": RNG.random(N) < 0.5,
        "s": RNG.integers(0, 6, N),
        "f": RNG.integers(1, 6, N),
        "t": pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.integers(0, 90, N), "D"),
        "y": RNG.normal(size=N),
    }
)
BINOMIAL = jaxreg.Binomial()
libraries = pytest.mark.parametrize("library", [pd, pl])


def model(text, family=None, **context):
    return Model(family or jaxreg.Gaussian(), features=Formula(text, context=context))


def fit(text, frame=DATA, family=None, **options):
    return jaxreg.fit(model(text, family), frame, **options)


def read(text, frame=DATA, *, family=None, weights=None, missing="raise", batch=False, **context):
    """The data and the schema that any verb would be given."""
    return read_data(model(text, family, **context), frame, None, weights, None, None, batch=batch, missing=missing)


def design(text, frame=DATA, **options):
    return read(text, frame, **options)[0].X[0]


def least_squares(columns, y):
    return np.linalg.lstsq(np.column_stack([np.ones(len(y)), *columns]), y)[0]


@libraries
def test_a_header_is_only_a_name(library):
    calls = []
    names = ["x` + spy(1) + `z", "it's", 'a"b', "a\nb", "spy(2)", "1", "0", ".", "", "Intercept", "intercept", "log"]
    names += ["C", "a b", "a_b", "a-b", "a:b", "~", "|", "\\", "{x}", "f0", "class", "\u00b5", "\u03bc", "__input0"]
    X = np.random.default_rng(1).normal(size=(N, len(names)))
    frame = library.DataFrame({**dict(zip(names, X.T, strict=True)), "y": DATA.y.to_numpy()})
    result = jaxreg.fit(model("y ~ .", spy=calls.append), frame)
    np.testing.assert_allclose(result.params, least_squares(X.T, DATA.y))
    assert list(result.feature_names) == ["`intercept`" if name == "intercept" else name for name in names]
    np.testing.assert_allclose(result.predict(frame[names[::-1]]), result.intercept + X @ result.coef)
    assert not calls

    own = dict(zip(names, X.T, strict=True))
    text = "y ~ I(`a b` * a_b - `a-b`) + exp(log) + `1` + `.` + I(`it's` + `a\"b`) + Q('x` + spy(1) + `z') + class"
    expected = [own["a b"] * own["a_b"] - own["a-b"], np.exp(own["log"]), own["1"], own["."], own["it's"] + own['a"b']]
    expected += [own[names[0]], own["class"], own["\u00b5"] - own["\u03bc"], own["~"] * own["|"]]
    np.testing.assert_allclose(design(text + " + I(\u00b5 - \u03bc) + `~`:`|`", frame), np.column_stack(expected))


def test_names_never_merge():
    frame = DATA.assign(**{"x:z": DATA.age, "log(z)": DATA.s, "g[T.b]": DATA.f})
    names = read("y ~ x:z + `x:z` + log(z) + `log(z)` + g + `g[T.b]`", frame)[1].names
    assert names == ("intercept", "`x:z`", "log(z)", "`log(z)`", "g[T.b]", "g[T.c]", "`g[T.b]`", "x:z")
    mixed = DATA.assign(g=pd.Series([0, 1, "1"] * (N // 3), dtype=object))
    assert read("y ~ g", mixed)[1].feature_names == ("g[T.1]", "g[T.'1']")
    for columns in ([1, "1", "y"], ["x", "x", "y"]):
        for features in (None, Formula("~ .")):
            with pytest.raises(ValueError, match="several columns called"):
                jaxreg.fit(Model(features=features), DATA[["x", "z", "y"]].set_axis(columns, axis=1), "y")


def test_integer_names():
    X = DATA[["x", "z", "age"]].to_numpy()
    result = fit("y ~ .", pd.DataFrame(X).assign(y=DATA.y))
    assert result.feature_names == ("0", "1", "2")
    np.testing.assert_allclose(result.params, least_squares(X.T, DATA.y))
    np.testing.assert_allclose(fit("x2 ~ .", X).params, least_squares(X.T[:2], X[:, 2]))


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (pd.Categorical([1, 1, 2, 2, 3, 3]), [1, 2, 3]),
        (pd.Categorical([1, 1, 2, 2, 3, 3]), [1.0, 2.0, 3.0]),
        (pd.Categorical([1, 1, 2, 2, 3, 3]), ["1", "2", "3"]),
        (pd.Categorical(list("ccaabb"), list("cab")), pd.Categorical(list("cab"), list("bacd"))),
        (["01", "01", "02", "02", "10", "10"], [1, 2, 10]),
        (pd.cut([1, 1, 2, 2, 3, 3], [0, 1, 2, 3]), ["(0, 1]", "(1, 2]", "(2, 3]"]),
    ],
)
def test_a_category_keeps_its_kind(fitted, new):
    result = fit("y ~ g", pd.DataFrame({"g": fitted, "y": [9, 11, 19, 21, 14, 16]}))
    for frame in (pd.DataFrame({"g": new}), pl.DataFrame({"g": list(new)})):
        np.testing.assert_allclose(result.predict(frame), [10, 20, 15])


def test_many_levels_that_a_file_made_numbers():
    frame = pd.DataFrame({"zip": [f"{code:05}" for code in range(1000)], "rate": np.arange(1000) / 7e3, "y": 0.0})
    for term in ("zip", "C(rate)"):
        _, schema = read(f"y ~ {term}", frame)
        np.testing.assert_array_equal(schema.read(pd.read_csv(io.StringIO(frame.to_csv()))), np.eye(1000)[:, 1:])


def test_numbers_and_booleans_keep_their_kind():
    line = fit("y ~ k", pd.DataFrame({"k": [1, 2, 3], "y": [2, 4, 6]}))
    np.testing.assert_allclose(line.predict(pd.DataFrame({"k": pd.Categorical([3, None, 5])})), [6, np.nan, 10])
    np.testing.assert_allclose(line.predict(pd.DataFrame({"k": [2.5]})), [5])
    np.testing.assert_allclose(line.predict(pd.DataFrame({"k": ["2.5", None, "10"]})), [5, np.nan, 20])
    step = fit("y ~ I(~b)", pd.DataFrame({"b": [True, False], "y": [1, 7]}))
    np.testing.assert_allclose(step.predict(pl.DataFrame({"b": ["FALSE", "true"]})), [7, 1])
    with pytest.raises(ValueError, match=r"column 'k'.*held numbers.*'many'"):
        line.predict(pd.DataFrame({"k": ["many"]}))
    forms = [[False, True, None], pd.array([False, True, None]), [0, 1, np.nan]]
    for term in ("b", "C(b)", "I(~b)"):
        for fitted in ([False, True, False], *forms[:2]):
            result = fit(f"y ~ {term}", pd.DataFrame({"b": fitted, "y": [3, 7, 3]}), missing="drop")
            for new in forms:
                np.testing.assert_allclose(result.predict(pd.DataFrame({"b": new})), [3, 7, np.nan])
            np.testing.assert_allclose(result.predict(pl.DataFrame({"b": [True, None]})), [7, np.nan])
    padded = fit("y ~ g", pd.DataFrame({"g": ["1", "01"], "y": [1, 2]}))
    with pytest.raises(ValueError, match=r"1 could be any of \['01', '1'\]"):
        padded.predict(pd.DataFrame({"g": [1]}))


def test_a_categorical_response_is_not_expanded():
    frame = DATA.assign(e=np.where(DATA.a, "yes", "no"))
    peer = sm.Logit(DATA.a.astype(float), sm.add_constant(DATA.x)).fit(disp=False)
    for text in ("e ~ x", "C(e) ~ x", "C(a) ~ x"):
        result = fit(text, frame, BINOMIAL)
        np.testing.assert_allclose(result.params, peer.params, rtol=1e-6)
        assert result.score(frame) == pytest.approx(-peer.llf / N)
    data, schema = read("C(g) ~ x", family=jaxreg.Multinomial())
    assert schema.classes == ("a", "b", "c")
    np.testing.assert_array_equal(data.y[0], DATA.g.map({"a": 0, "b": 1, "c": 2}))


@pytest.mark.parametrize("text", ["e ~ x", "C(e) ~ x", "C(g, levels=['c', 'a', 'b']) ~ x"])
def test_a_response_keeps_the_order_of_its_levels(text):
    frame = DATA.assign(e=pd.Categorical(DATA.g, list("cab")))
    _, schema = read(text, frame, family=jaxreg.Multinomial())
    response = response_of(frame[:2], dict(schema.sources)["y"])
    assert (response.tolist(), response.cat.categories.tolist()) == (DATA.g[:2].tolist(), list("cab"))
    with pytest.raises(ValueError, match="levels= does not list: 'b'"):
        read("C(g, levels=['c', 'a']) ~ x", family=BINOMIAL)


def test_successes_and_failures():
    peer = sm.GLM(DATA[["s", "f"]], sm.add_constant(DATA.x), sm.families.Binomial()).fit(tol=1e-12)
    frame = DATA.assign(n=DATA.s + DATA.f)
    for text in ("s + f ~ x", "s + (n - s) ~ x"):
        table = jaxreg.infer(model(text, BINOMIAL), frame)
        np.testing.assert_allclose([table.fit.params, table.se], [peer.params, peer.bse], rtol=1e-6)
        assert table.fit.score(frame) == pytest.approx(table.fit.objective)
    gappy = frame.assign(s=np.r_[0, np.nan, DATA.s[2:]], f=np.r_[0, DATA.f[1:]])
    data, _ = read("s + f ~ center(x)", gappy, family=BINOMIAL, weights="z", missing="drop", batch=True)
    np.testing.assert_allclose(data.weights, [np.r_[0, 0, (frame.n * frame.z)[2:]]])
    np.testing.assert_allclose(data.X[0, 2:, 0], DATA.x[2:] - DATA.x[2:].mean())
    with pytest.raises(ValueError, match="'f' must be a count, but row 0 is -1"):
        fit("s + f ~ x", DATA.assign(f=-1), BINOMIAL)
    np.testing.assert_array_equal(read("a + b ~ x", family=BINOMIAL, batch=True)[0].y, DATA[["a", "b"]].T)


def test_a_printed_fit_names_the_successes():
    assert "for P(y = 's')" in repr(jaxreg.infer(model("s + f ~ x", BINOMIAL), DATA))


def test_a_lazy_frame_is_refused():
    with pytest.raises(ValueError, match=r"collect\(\)"):
        fit("y ~ x", pl.LazyFrame({"x": [1, 2], "y": [1, 2]}))


def test_each_member_finds_its_own_response():
    losses = np.array([smf.ols(f"{left} ~ x", DATA).fit().ssr / N / 2 for left in ("y", "np.log(z)", "z")])
    fits = jaxreg.fit_many(model("y + log(z) + z ~ x"), DATA)
    assert fits.member("log(z)").score(DATA[["x", "z"]]) == pytest.approx(losses[1])
    for members in (slice(None, None, -1), slice(1), np.array([2, 0]), np.array([False, True, True])):
        np.testing.assert_allclose(fits[members].score(DATA), losses[members])
    listed = jaxreg.fit_many(model("x"), DATA, ["y", "z"])
    np.testing.assert_allclose(listed.score(DATA), losses[[0, 2]])
    np.testing.assert_allclose(listed[1:].score(DATA), losses[2:])


@pytest.mark.parametrize("left", ["np.cumsum(y)", "y.rank() / (len(y) + 1)", "y.rank()"])
def test_a_response_may_depend_on_the_other_rows_that_count(left):
    frame = DATA.assign(x=DATA.x.mask(DATA.a))
    kept = frame[~DATA.a & DATA.b]
    expected = sm.OLS(eval(left, {"np": np, "y": kept.y}), sm.add_constant(kept.x)).fit()
    np.testing.assert_allclose(fit(f"{left} ~ x", frame, weights="b", missing="drop").params, expected.params)


def test_new_rows_in_single_precision():
    frame = DATA.assign(dose=DATA.s / 10, x=np.r_[-4.3, 4.3, DATA.x[2:]])  # float32 moves both ends outwards.
    text = "y ~ bs(x, df=4) + C(dose)"
    single = frame.astype({"x": np.float32, "dose": np.float32})
    np.testing.assert_allclose(fit(text, frame).predict(single), smf.ols(text, frame).fit().fittedvalues, atol=1e-5)
    ids = fit("y ~ C(k)", pd.DataFrame({"k": [1.0, 2.0**24 + 1], "y": [1, 2]}))
    with pytest.raises(ValueError, match="did not see"):
        ids.predict(pd.DataFrame({"k": [2.0**24]}))


def test_several_responses():
    frame = DATA.assign(y=DATA.y.mask(DATA.index == 4)).set_index(DATA.index[::-1])[["x", "y", "z"]]
    tables = jaxreg.infer_many(model("y + log(z) ~ ."), frame, missing="drop", reduced="~ . - x")
    assert tables.fit.members.tolist() == ["y", "log(z)"]
    peers = [smf.ols(text, frame).fit() for text in ("y ~ x", "np.log(z) ~ x")]
    np.testing.assert_allclose(tables.fit.params, [peer.params for peer in peers])
    np.testing.assert_allclose(tables.lr.pvalue, [peer.f_pvalue for peer in peers])
    np.testing.assert_allclose(tables.fit.score(frame, missing="drop"), [own.ssr / own.nobs / 2 for own in peers])
    with pytest.raises(ValueError, match=r"2 responses.*fit_many.*I\(a \+ b\)"):
        fit("y + z ~ x")
    for left, y in {"I(y + z)": DATA.y + DATA.z, "{y + z}": DATA.y + DATA.z, "y / z": DATA.y / DATA.z}.items():
        np.testing.assert_allclose(fit(f"{left} ~ x").params, least_squares([DATA.x], y))


def test_transforms_see_the_rows_in_place():
    frame = DATA.assign(y=DATA.y.mask(DATA.index == 10), x=DATA.x.mask(DATA.index == 20))
    kept = ~frame.index.isin([0, 10, 21])
    for term in ("lag(x)", "x.shift(1)"):
        result = fit(f"y ~ {term}", frame, missing="drop")
        np.testing.assert_allclose(result.params, least_squares([frame.x.shift()[kept]], frame.y[kept]))
        np.testing.assert_allclose(result.predict(frame), result.intercept + result.coef * frame.x.shift().to_numpy())
    np.testing.assert_allclose(design("y ~ z.diff(2)", missing="drop")[:, 0], DATA.z.diff(2))
    np.testing.assert_allclose(design("y ~ I(lag(g, -1) == 'a')", missing="drop")[:, 0], [*(DATA.g[1:] == "a"), np.nan])
    with pytest.raises(ValueError, match=r"lag\(x\) has no value in row 0; pass missing='drop'"):
        fit("y ~ lag(x)")


def test_transforms_learn_from_the_rows_that_count():
    frame = DATA.assign(g=DATA.g.mask(DATA.x < -1, "rare"), z=DATA.z.mask(DATA.index == 0, 1e30), w=DATA.index > 0)
    text = "scale(y) ~ g + bs(z, df=4) + I(age - age.mean()) + center(log(x))"
    data, _ = read(text, frame, weights="w", missing="drop")
    kept = ((DATA.x > 0) & frame.w).to_numpy()
    y, X = formulaic.model_matrix(text, frame[kept])
    np.testing.assert_array_equal(data.weights[0], kept)
    np.testing.assert_allclose(data.X[0, kept], X.to_numpy()[:, 1:], atol=1e-12)
    np.testing.assert_allclose(data.y[0, kept], y.to_numpy()[:, 0])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(design("y ~ log(center(x))", missing="drop")[:, 0], np.log(DATA.x - DATA.x.mean()))
    with pytest.raises(ValueError, match=r"log\(s\).*must be finite"):
        fit("y ~ center(log(s))", missing="drop")


def test_a_gap_stays_a_gap_unless_the_term_fills_it():
    frame = DATA.assign(x=DATA.x.mask(DATA.index == 3), g=DATA.g.mask(DATA.index == 3))
    for term in ("I(x > 0)", "C(x > 0)", "np.where(x > 0, 1, 0)", "I(g == 'a')", "cut(x, 3)", "hashed(g, 4)"):
        assert np.flatnonzero(np.isnan(design(f"y ~ {term}", frame, missing="drop")).any(1)).tolist() == [3]
    data, schema = read("y ~ x.fillna(x.mean()) + x.isna() + g.fillna('z')", frame)
    np.testing.assert_allclose(data.X[0, 3], [frame.x.mean(), 1, 0, 0, 1])
    np.testing.assert_allclose(schema.read(pd.DataFrame({"x": [None], "g": [np.nan]})), data.X[0, 3:4])


@pytest.mark.parametrize(
    "term", ["I(x - np.mean(x))", "I(x / x.max())", "I((x - x.iloc[0]) / len(x))", "x.clip(0, x.quantile(1))"]
)
def test_a_summary_is_remembered(term):
    frame = pd.DataFrame({"x": [1, 2, 3, 4, 5], "y": [2, 4, 6, 8, 10]})
    result = fit(f"y ~ {term}", frame)
    np.testing.assert_allclose([result.predict(frame[4:]), result.predict(frame[1:2])], [[10], [4]])


@pytest.mark.parametrize(
    "term",
    [
        *("x.rank()", "np.cumsum(x)", "x.cummax()", "x.rolling(3, min_periods=1).mean()", "np.arange(len(x))"),
        *("demean(x)", "winsorise(x)", "x.groupby(g).transform('mean')", "x.groupby(g).shift()", "C(pd.qcut(x, 3))"),
        *(
            "g.astype('category').cat.codes",
            "x.duplicated()",
            "np.gradient(x)",
            "center(x.rank())",
            "x.where(a).ffill()",
            "I(x * noise)",
        ),
    ],
)
def test_a_term_that_reads_other_rows_is_refused(term):
    context = {"demean": lambda x: x - x.mean(), "winsorise": lambda x: x.clip(upper=x.quantile(0.99))}
    with pytest.raises(ValueError, match=r"the term .*column of X"):
        read(f"y ~ {term}", DATA.sort_values("x"), missing="drop", pd=pd, noise=np.arange(N), **context)


@libraries
def test_numbers_as_objects(library):
    prices = [decimal.Decimal(f"{value:.2f}") for value in DATA.x]
    frame = library.DataFrame({"price": [None, *prices[1:]], "y": DATA.y.to_numpy()})
    expected = least_squares([np.array(prices[1:], float)], DATA.y[1:])
    np.testing.assert_allclose(fit("y ~ price", frame, missing="drop").params, expected)
    held = pd.DataFrame({"price": pd.Series([pd.NA, *map(float, prices[1:])], dtype=object), "y": DATA.y})
    np.testing.assert_allclose(fit("y ~ price", held, missing="drop").params, expected)
    for own in (frame, held):
        np.testing.assert_allclose(jaxreg.fit(Model(), own, "y", missing="drop").params, expected)


@libraries
@pytest.mark.parametrize("unit", ["D", "us"])
def test_dates(library, unit):
    frame = library.DataFrame({"t": DATA.t.to_numpy().astype(f"datetime64[{unit}]").tolist(), "y": DATA.y.to_numpy()})
    for term in ("t", "bs(t, df=4)"):
        with pytest.raises(ValueError, match=r"column 't' holds dates.*dt\.days"):
            fit(f"y ~ {term}", frame)
    data, schema = read("y ~ I((t - t.min()).dt.days) + C(t.dt.month)", frame)
    expected = [(DATA.t - DATA.t.min()).dt.days, DATA.t.dt.month == 2, DATA.t.dt.month == 3]
    np.testing.assert_array_equal(data.X[0], np.column_stack(expected))
    new = pd.DataFrame({"t": [str(DATA.t.min() + datetime.timedelta(40)), None]})
    np.testing.assert_array_equal(schema.read(new), [[40, 1, 0], [np.nan] * 3])


@libraries
def test_integers_are_exact(library):
    a, ids = np.array([40000, 50000, 60000, 70000], np.int32), 2**60 + np.array([0, 1, 2, 1])
    frame = library.DataFrame({"a": a, "id": ids, "u": np.array([1, 2, 3, 4], np.uint8), "y": np.zeros(4)})
    a = a.astype(float)
    terms = {"I(a**2)": a**2, "C(a > 50000)": a > 50000, "I(a**5)": a**5, "np.power(a, 6)": a**6, "a.pow(7)": a**7}
    terms |= {"quintic(a)": a**5 / 2, "I(a**-1)": 1 / a, "I(u - 2)": [-1, 0, 1, 2], "I(u & 1)": [1, 0, 1, 0]}
    terms |= {"I(id % 2)": [0, 1, 0, 1], "I(id - 2**60)": [0, 1, 2, 1], "I(id**2)": [2.0**120] * 4}
    for term, expected in terms.items():
        np.testing.assert_allclose(design(f"y ~ {term}", frame, quintic=lambda x: x**5 / 2)[:, 0], expected)
    _, schema = read("y ~ C(id)", frame)
    assert schema.feature_names == (f"C(id)[T.{2**60 + 1}]", f"C(id)[T.{2**60 + 2}]")
    gappy = {"id": pd.array([2**60 + 2, None]) if library is pd else [2**60 + 2, None]}
    np.testing.assert_array_equal(schema.read(library.DataFrame(gappy)), [[0, 1], [np.nan, np.nan]])
    with pytest.raises(ValueError, match="read it as integers"):
        schema.read(library.DataFrame({"id": ids.astype(float)}))


def test_methods_and_booleans_are_formulaic_s():
    terms = "z %in% g + z.map(lambda z: z * 2) + C(t.dt.month) + x.clip(0, 6) + I(a & b) + I(~b)"
    terms += " + I(a | (x > 0)) + g.str.upper() + 2:z + I(g == '~')"
    data, schema = read(f"y ~ {terms}")
    expected = formulaic.model_matrix(terms, DATA)
    np.testing.assert_allclose(data.X[0], expected.to_numpy(float)[:, 1:])
    assert schema.feature_names == tuple(expected.columns[1:])
    np.testing.assert_allclose(design("y ~ I(a + b) + exp(a)").T, [1.0 * DATA.a + DATA.b, np.exp(1.0 * DATA.a)])


def test_terms_by_name():
    table = jaxreg.infer(model("y ~ C(g) * x + bs(age, df=5)"), DATA)
    peer = smf.ols("y ~ C(g) * x + bs(age, df=5)", DATA).fit().wald_test_terms(scalar=True).table.pvalue
    asked = {"C(g):x": ["g:x", "x:g", "x : C(g)"], "bs(age, df=5)": ["bs(age,df=5)", "age"], "C(g)": ["g", "C( g )"]}
    for term, spellings in asked.items():
        for spelling in spellings:
            assert table.wald(spelling).pvalue == pytest.approx(peer[term])
    for unknown in ("g:age", "bs(age, df=4)", "g + x", "g(", "'"):
        with pytest.raises(ValueError, match="no coefficient is called"):
            table.wald(unknown)


def test_a_multinomial_s_terms_by_name():
    frame = DATA.assign(k=DATA.age % 3)
    table = jaxreg.infer(model("g ~ x + C(k)", jaxreg.Multinomial()), frame)
    peer = smf.mnlogit("g ~ x + C(k)", frame.assign(g=DATA.g.map({"a": 0, "b": 1, "c": 2}))).fit(disp=False)
    estimates, covariance = peer.params.to_numpy().T.ravel(), np.asarray(peer.cov_params())
    for term, places in {"k": [1, 2, 5, 6], "x": [3, 7]}.items():
        chi2 = estimates[places] @ np.linalg.solve(covariance[np.ix_(places, places)], estimates[places])
        assert table.wald(term).statistic == pytest.approx(chi2, rel=1e-5)


def test_labelled_contrasts_are_matched_by_name():
    table, peer = jaxreg.infer(model("y ~ x + z"), DATA), smf.ols("y ~ x + z", DATA).fit()
    for labelled in (pd.Series({"z": 1, "intercept": 0, "x": -2}), pd.Series({"z": 1, "x": -2}), pd.Series([0, -2, 1])):
        assert table.contrast(labelled).coef == pytest.approx(peer.params.z - 2 * peer.params.x)
    for library in (pd, pl):
        assert table.wald(library.DataFrame({"z": [1, 0], "x": [0, 1]})).pvalue == pytest.approx(peer.f_pvalue)
    with pytest.raises(ValueError, match="no coefficient is called 'w'"):
        table.wald(pd.Series({"intercept": 0, "x": 1, "w": 0}))


def test_beyond_a_spline_s_knots():
    new = pd.DataFrame({"age": [40, 95]})
    with pytest.raises(ValueError, match=r"column 'age' is 95 in row 1, beyond the range 18 to 89.*extrapolation="):
        fit("y ~ bs(age, df=4)").predict(new)
    clipped = fit("y ~ bs(age, df=4, extrapolation='clip')").predict(new)
    np.testing.assert_allclose(clipped, smf.ols("y ~ bs(age, df=4)", DATA).fit().predict(new.clip(upper=89)))


@libraries
def test_a_row_that_does_not_count_may_hold_anything(library):
    text = "y ~ bs(age, df=4) + g + x"
    expected = smf.ols(text, DATA).fit()
    wild = DATA.loc[:1, ["y", "age", "g", "x"]].assign(age=[99999, 40], g=["a", "unseen"])

    def beside(**changes):
        both = pd.concat([wild.assign(**changes), DATA[wild.columns]])
        return library.DataFrame({name: both[name].tolist() for name in both})

    own = fit(text, beside(y=np.nan), missing="drop")
    loss = pytest.approx(expected.ssr / N / 2)
    assert own.score(beside(y=np.nan), missing="drop") == loss
    assert own.score(beside(x=np.nan), missing="drop") == loss
    assert own.score(beside(), weights=np.arange(N + 2) > 1) == loss
    np.testing.assert_allclose(own.predict(beside(x=np.nan)), np.r_[np.nan, np.nan, expected.fittedvalues])
    with pytest.raises(ValueError, match="'age' is 99999 in row 0"):
        own.score(beside(), missing="drop")


def test_a_level_that_a_group_lacks():
    frame = DATA[DATA.a | (DATA.g != "c")]
    tables, new = jaxreg.infer_groups(model("y ~ g"), frame, groups="a"), DATA
    fits, means = tables.fit, frame.groupby(["a", "g"]).y.mean()
    expected = means.reindex(pd.MultiIndex.from_frame(new[["a", "g"]])).to_numpy()
    assert np.isnan(expected).any()
    np.testing.assert_allclose(fits.predict(new), expected)
    np.testing.assert_allclose(fits.predict(new[["g"]]), means.unstack()[new.g])
    np.testing.assert_allclose(fits.member(False).predict(new), means[False].reindex(new.g))
    np.testing.assert_array_equal(np.isnan(tables.member(False).band(new)).any(1), new.g == "c")
    for rows in (new, new.drop(columns="a")):
        assert np.isnan(fits.score(rows)).tolist() == [True, False]
        assert np.isfinite(fits.score(rows, weights=new.g != "c")).all()


@pytest.mark.parametrize("groups", ["code", "month", ["code", "month"]])
def test_groups_are_found_after_a_trip_through_a_file(groups):
    frame = DATA.assign(code=np.where(DATA.a, "01", "007"), month=DATA.t.dt.to_period("M").dt.to_timestamp())
    fits = jaxreg.fit_groups(model("y ~ 1"), frame, groups=groups)
    again = pd.read_csv(io.StringIO(frame.to_csv()))
    np.testing.assert_allclose(fits.predict(again), frame.groupby(groups).y.transform("mean"))
    with pytest.raises(ValueError, match="the fit has no"):
        fits.predict(again.assign(code=2, month="2020-01-02"))


def test_an_id_as_a_category_is_refused_at_once():
    frame = pd.DataFrame({"id": np.arange(100_000) % 20_000, "y": 0.0})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"100,000 rows would take 16 GB.*C\(id\) has 20,000 levels"):
            fit("y ~ C(id)", frame)
        with pytest.raises(ValueError, match="10,000 levels"):
            fit("y ~ C(id % 100):C(id // 200)", frame)
        assert tracemalloc.get_traced_memory()[1] < 5e7
    finally:
        tracemalloc.stop()


def test_an_unseen_level_is_an_error_on_every_thread():
    result, new = fit("y ~ g + center(x)"), DATA[:3].assign(g=["a", "b", "new"])

    def attempt(_):
        with pytest.raises(ValueError, match=r"did not see: 'new', in \['g'\], first in row 2.*recode"):
            result.predict(new)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(attempt, range(200)))


@stateful_transform
def from_minimum(values, _state=None):
    return values - _state.setdefault("minimum", values.min())


def test_a_context_gives_functions_and_constants():
    edges = [0.0, 1.0]
    own = model("y ~ ihs(x) + I(z * k) + cut(x, edges) + low(z)", ihs=np.arcsinh, k=3, edges=edges, low=from_minimum)
    edges.append(2.0)
    _, schema = read_data(own, DATA, None, None, None, None, batch=False)
    expected = [np.arcsinh(DATA.x), 3 * DATA.z, DATA.x.between(0, 1), DATA.x > 1, DATA.z - DATA.z.min()]
    np.testing.assert_allclose(pickle.loads(pickle.dumps(schema)).read(DATA[:4]), np.column_stack(expected)[:4])
    tables = jaxreg.infer_many(model("y ~ ihs(x) + z", ihs=np.arcsinh), DATA, reduced="~ ihs(x)")
    np.testing.assert_allclose(tables.lr.pvalue, smf.ols("y ~ np.arcsinh(x) + z", DATA).fit().pvalues["z"])
    with pytest.raises(ValueError, match=r"no function ihs.*context="):
        fit("y ~ ihs(x)")


def test_equal_formulas_and_frames_compile_once():
    def make(knot):
        cap = functools.partial(np.minimum, 2.0)
        return model("log(z) ~ bs(x, knots=knots) + C(g, contr.sum) + cap(x)", knots=np.array([knot]), cap=cap)

    def schema(own, library):
        frame = library.DataFrame({name: DATA[name].tolist() for name in "xzg"})
        return read_data(own, frame, None, None, None, None, batch=False)[1]

    traces = []
    traced = jax.jit(lambda own: traces.append(own))
    for own in (make(0.0), pickle.loads(pickle.dumps(make(0.0))), make(0.5)):
        traced(own)
    assert len(traces) == 2
    first = schema(make(0.0), pd)
    assert len({first, schema(make(0.0), pl), pickle.loads(pickle.dumps(first))}) == 1
    assert first != schema(make(0.5), pd)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ x | g", r"takes no \|"),
        ("y ~ x + (1 | g)", r"takes no \|"),
        ("a | b ~ x", r"takes no \|"),
        ("y ~ x +* z", "operators do not fit"),
        ("y ~ x z", "operators do not fit"),
        ("y ~ log(x", "not closed"),
        ("y ~ `x", "not closed"),
        ("y ~ log(height)", "no column 'height'"),
        ("y ~ log(g)", r"log\(g\) cannot be evaluated"),
        ("y ~ I(1)", "reads no column"),
        ("y ~ sqrt(z)", "write np.sqrt"),
        ("y ~ factor(s)", r"as C\(x\)"),
        ("cbind(s, f) ~ x", r"s \+ f"),
        ("g ~ x", r"y must hold numbers.*Multinomial"),
        ("y ~ C(g, contr.treatment('q'))", "do not suit its levels"),
    ],
)
def test_a_bad_formula_says_why(text, message):
    with pytest.raises(ValueError, match=message):
        fit(text)


def test_masked_values_are_missing():
    mask = [False, True, False]
    for values in (["a", "b", "a"], [1, 2, 3], [True, False, True]):
        assert is_missing(np.ma.array(values, mask=mask)).tolist() == mask
    hidden_text = np.ma.array([1, "n/a", 3], object, mask=mask)
    np.testing.assert_array_equal(to_array("y", hidden_text), [1, np.nan, 3])
    np.testing.assert_array_equal(to_array("y", [np.ma.array([1, 2, 3], mask=mask)]), [[1, np.nan, 3]])
    with pytest.raises(ValueError, match="must hold real numbers"):
        to_array("y", np.ma.array(["1", "2", "3"], mask=mask))
