"""Random formulas over random frames, against formulaic's own design of the same data under plain names."""

import dataclasses
import decimal
import io
import os
import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest

from jaxreg import Formula, Model, fit
from jaxreg.inputs.data import read_data

N = 40
N_BATCHES, BATCH = (60, 50) if os.environ.get("JAXREG_EXHAUSTIVE") else (2, 20)
NAMES = [
    "a b",
    "a_b",
    "a.b",
    "a-b",
    "1",
    "0",
    "2nd",
    ".",
    "Intercept",
    "log",
    "C",
    "I",
    "np",
    "class",
    "it's",
    'say "x"',
]
NAMES += ["x`y", "` + exit() + `", "two\nlines", "a:b", "f(x)", "a|b", "~", "50%", "{x}", "[0", "é", "a\\b", "f1", "x"]
WORDS = [["north", "south", "west"], ["01", "02", "10"], ["1.50", "2", "x"], ["a:b", "a]", "f0"], ["True", "False"]]
TEMPLATES = {
    "number": [
        *("{}", "center({})", "scale({})", "I({}**2)", "I({}**3 - 1)", "np.sqrt({})", "center(log({}))", "poly({}, 2)"),
        *("bs({}, df=4)", "cr({}, df=3)", "{}.clip(2, 6)", "I({} > 4.2)", "C({} > 4.2)", "I({} / 2 // 1.01)"),
    ],
    "code": ["{}", "C({})", "C({}, contr.sum)", "I({} * 3)", "C({} % 2)"],
    "id": ["C({})", "I({} % 2)"],
    "boolean": ["{}", "C({})", "I(~{})", "I({0} & {0})"],
    "label": ["{}", "C({})", "C({}, contr.helmert)", "C({}, contr.poly)", "{}.isin(['west', '02', 2])"],
    "date": ["C({}.dt.month)", "I({}.dt.day)", "I({}.dt.day_of_week >= 5)"],
}


@dataclasses.dataclass
class Column:
    role: str
    plain: pd.Series  # It has no gaps, and a dtype that formulaic reads rightly.
    in_pandas: object
    in_polars: object

    def held(self, library, gaps):
        values = [None if gap else value for value, gap in zip(self.plain.tolist(), gaps, strict=True)]
        if self.in_polars == pl.Decimal(9, 2):
            values = [value and decimal.Decimal(f"{value:.2f}") for value in values]
        if self.in_polars == pl.Int32:
            values = [value and int(value) for value in values]
        if self.in_polars == pl.Date:
            values = [value and value.date() for value in values]
        if library is pl:
            return pl.Series(values, dtype=self.in_polars)
        if gaps.any() and self.role in ("id", "boolean", "code") and str(self.in_pandas).islower():
            return pd.Series(values, dtype=object)  # NumPy's integers and booleans have no gaps.
        return pd.Series(values, dtype=self.in_pandas)


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_column(rng):
    reals, codes = pd.Series(rng.uniform(1, 9, N) * pick(rng, [1, 1, 1e-3, 1e4])), pd.Series(rng.integers(1, 4, N))
    words, days = pick(rng, WORDS), pd.Series(pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 80, N), "D"))
    labels, order = pd.Series(rng.choice(words, N).tolist(), dtype=object), rng.permutation(words).tolist()
    own = pd.CategoricalDtype(order, ordered=bool(rng.integers(2)))
    zone = "America/New_York"
    columns = [
        Column("number", reals, pick(rng, [float, "Float64", object]), pl.Float64),
        Column("number", reals.astype(np.float32).astype(float), pick(rng, [np.float32, "Float32"]), pl.Float32),
        Column("number", (reals + 1).round(2), object, pl.Decimal(9, 2)),
        Column("number", (reals * 1e4).round() + 1, pick(rng, ["Int32", "UInt32"]), pl.Int32),
        Column("code", codes, pick(rng, ["int8", "uint8", "int64", "Int16", object]), pick(rng, [pl.Int8, pl.UInt64])),
        Column("id", 2**60 + codes, pick(rng, ["int64", "uint64", "Int64"]), pl.Int64),
        Column("boolean", codes > 1, pick(rng, ["bool", object]), pl.Boolean),
        Column("boolean", codes > 2, pd.BooleanDtype(), pl.Boolean),
        Column("label", labels, pick(rng, [object, "string", "category"]), pick(rng, [pl.String, pl.Categorical])),
        Column("label", labels.astype(own), own, pl.Enum(order)),
        Column("date", days, pick(rng, ["datetime64[ns]", "datetime64[s]"]), pl.Datetime("ms")),
        Column("date", days, object, pl.Date),
        Column("date", days.dt.tz_localize(zone), f"datetime64[us, {zone}]", pl.Datetime("us", zone)),
    ]
    return pick(rng, columns)


def random_terms(rng, columns):
    """A formula with a slot for each column's name, and the columns that it uses."""
    factors = [(place, pick(rng, TEMPLATES[column.role])) for place, column in enumerate(columns)]
    factors = [(place, template.replace("{0}", "{}").replace("{}", f"{{{place}}}")) for place, template in factors]
    terms = [rng.choice(len(factors), pick(rng, [1, 1, 2, 2, 3]), replace=False) for _ in range(rng.integers(1, 4))]
    text = " + ".join(pick(rng, [":", "*"]).join(factors[place][1] for place in term) for term in terms)
    used = set(np.concatenate(terms).tolist())
    if rng.random() < 0.3 and not any(column.role in ("date", "id") for column in columns):
        text, used = f". + {text}", set(range(len(columns)))
    return text + pick(rng, ["", "", " - 1"]), sorted(used)


def through_csv(frame, rng):
    text = frame.to_csv(index=False) if isinstance(frame, pd.DataFrame) else frame.write_csv()
    if rng.integers(2):
        # polars does not undo the doubling of a quote in a header.
        return pl.read_csv(io.StringIO(text), new_columns=list(frame.columns), try_parse_dates=bool(rng.integers(2)))
    return pd.read_csv(io.StringIO(text), dtype_backend="numpy_nullable")


def check(seed):
    rng = np.random.default_rng(seed)
    library, columns = pick(rng, [pd, pl]), [random_column(rng) for _ in range(4)]
    names, (text, used) = rng.choice(NAMES, 4, replace=False).tolist(), random_terms(rng, columns)
    gaps = rng.random((4, N)) < pick(rng, [0, 0.04])
    y, weights = rng.normal(size=N), 1.0 * (rng.random(N) >= pick(rng, [0, 0.1]))
    held = {name: column.held(library, own) for name, column, own in zip(names, columns, gaps, strict=True)}
    frame = library.DataFrame({**held, "y": y})
    if library is pd:
        frame.index = rng.permutation(N) // 2
    quoted = [f"Q({name!r})" if "`" in name or rng.random() < 0.2 else f"`{name}`" for name in names]
    model = Model(features=Formula("y ~ " + text.format(*quoted)))

    counted = ~gaps[used].any(0) & (weights > 0)
    plain = pd.DataFrame({f"v{place}": column.plain for place, column in enumerate(columns)})[counted]
    plain = plain.apply(lambda own: own.cat.remove_unused_categories() if own.dtype == "category" else own)
    expected = formulaic.model_matrix(text.format(*plain.columns), plain.reset_index(drop=True), context={})
    expected = expected.drop(columns="Intercept", errors="ignore").to_numpy(float)
    data, schema = read_data(model, frame, None, weights, None, None, batch=False, missing="drop")
    scale = np.maximum(abs(expected).max(0), 1e-3)
    np.testing.assert_array_equal(data.weights[0] > 0, counted)
    np.testing.assert_allclose(data.X[0, counted] / scale, expected / scale, atol=1e-10)

    # A row that did not count may hold an unseen level, so new rows are those that did and those with a gap.
    restored = pickle.loads(pickle.dumps(schema))
    assert restored == schema
    splines = "bs(" in text
    for size in (1, 3, N):
        rows = rng.choice(np.flatnonzero(counted | (gaps[used].any(0) & (not splines))), size)
        new = frame.iloc[rows] if library is pd else frame[rows]
        for given in (new, through_csv(new, rng)):
            np.testing.assert_allclose(restored.read(given) / scale, data.X[0, rows] / scale, atol=1e-8)


@pytest.mark.parametrize("batch", range(N_BATCHES))
def test_the_design_is_formulaic_s_and_any_rows_get_their_own(batch):
    for seed in range(batch * BATCH, (batch + 1) * BATCH):
        try:
            check(seed)
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise


def test_predictions_are_those_of_the_design():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a b": rng.normal(size=N), "1": rng.choice(WORDS[1], N), "y": rng.normal(size=N)})
    result = fit(Model(features=Formula("y ~ bs(`a b`, df=4) + cut(`a b`, 3) + `1`")), frame)
    whole = result.intercept + result.schema.read(frame) @ result.coef
    for rows in (np.arange(N), np.arange(1), np.arange(N)[::-3]):
        np.testing.assert_allclose(result.predict(through_csv(frame.iloc[rows], rng)), whole[rows])
