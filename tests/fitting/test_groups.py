import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from oracle import CASES
from support import assert_same_table, compilations, null_rate, simulate

import jaxreg
from jaxreg import Formula, Model, Status, fit_groups, infer, infer_groups

SIZES = [1, 3, 40, 41, 90, 128]
CODES = np.random.default_rng(0).permutation(np.repeat(np.arange(len(SIZES)), SIZES))
N = len(CODES)
X, Y = simulate("gaussian", n=N)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gaussian", {}),
        ("gaussian", {"cov": "newey-west"}),
        ("gaussian", {"clusters": np.arange(N) % 9}),
        ("poisson", {"cov": "HC3", "offset": np.sin(np.arange(N)) / 4}),
    ],
)
def test_groups_are_a_loop_of_infer(name, options):
    (X, y), model = simulate(name, n=N), Model(CASES[name].family)
    options = {**options, "weights": np.arange(N) % 7}
    X[CODES == 2, 1] = 5  # constant in one group, and collinear in another
    X[CODES == 3, 1] = 2 * X[CODES == 3, 0]
    tables = infer_groups(model, X, y, groups=CODES, **options)
    for group in range(2, len(SIZES)):
        rows = group == CODES
        own = {key: value[rows] if np.ndim(value) else value for key, value in options.items()}
        assert_same_table(tables[group], infer(model, X[rows], y[rows], **own))
    assert np.isnan(tables.pvalues[:2]).all()


def test_a_frame_is_statsmodels_and_predictions_are_routed():
    frame = pd.DataFrame(
        {"a": X[:, 0], "kind": np.where(X[:, 1] > 1, "u", "v"), "y": Y, "store": [f"s{i}" for i in CODES]}
    )
    frame.index += 100
    model = Model(features=Formula("y ~ a + kind"))
    tables = pickle.loads(pickle.dumps(infer_groups(model, frame, groups="store", reduced="~ a")))
    tidy, fits, predicted = tables.to_frame(), tables.fit, tables.fit.predict(frame)
    for store, rows in frame[CODES > 1].groupby("store"):
        peer, own = smf.ols("y ~ a + kind", rows).fit(), tidy[tidy.store == store].set_index("term")
        np.testing.assert_allclose(
            own.loc["a", ["coef", "se", "pvalue"]].astype(float), [peer.params.a, peer.bse.a, peer.pvalues.a]
        )
        np.testing.assert_allclose(own.lr_pvalue, peer.compare_f_test(smf.ols("y ~ a", rows).fit())[1])
        np.testing.assert_allclose(predicted[frame.store == store], peer.fittedvalues)
        np.testing.assert_allclose(fits.member(store).predict(rows), peer.fittedvalues)
        np.testing.assert_allclose(fits.score(frame)[list(fits.groups).index(store)], peer.ssr / peer.nobs / 2)
    assert fits.predict(frame.drop(columns="store")).shape == (len(SIZES), N)
    assert list(fits[fits.identified.all(1)].groups) == list(tables[tables.fit.identified.all(1)].groups)
    assert fits.estimable(frame.assign(a=7.0)).tolist() == (CODES > 0).tolist()
    assert "6 fits" in str(tables)
    with pytest.raises(ValueError, match="no store 'new'"):
        fits.predict(frame.assign(store="new"))


BIG = 2**62 + CODES


@pytest.mark.parametrize(
    "labels",
    [
        BIG,
        BIG.astype(np.uint64) + 2**63,
        [10**30 + int(code) for code in CODES],
        pd.Series(BIG, dtype="Int64"),
        pl.Series([f"g{code}" for code in CODES]),
        pd.Series(pd.Categorical.from_codes(CODES, list("fedcba"), ordered=True)),
        pd.Series(pd.to_datetime(CODES, unit="D")),
        [(int(code) // 2, "ab"[code % 2]) for code in CODES],
    ],
    ids=["int64", "uint64", "huge", "nullable", "polars", "ordered", "dates", "tuples"],
)
def test_labels_survive(labels):
    fits, plain = (fit_groups(Model(), X[:, :0], Y, groups=groups) for groups in (labels, CODES))
    listed = list(labels)
    assert list(fits.groups[CODES]) == listed
    np.testing.assert_array_equal(fits.params, plain.params)
    np.testing.assert_allclose(
        fits.predict(X[:9, :0], groups=listed[:9]), [Y[code == CODES].mean() for code in CODES[:9]]
    )
    assert fits.member(listed[0]).intercept == plain[int(CODES[0])].intercept


def test_several_columns_and_missing_labels():
    ids = pl.Series([None, *(2**62 + CODES[1:] // 2).tolist()])
    frame = pl.DataFrame({"id": ids, "status": np.array(["a", "b"])[CODES % 2], "y": Y})
    with pytest.raises(ValueError, match="row 0 has none"):
        fit_groups(Model(), frame, "y", groups=["id", "status"])
    fits = fit_groups(Model(), frame, "y", groups=["id", "status"], missing="drop")
    assert list(fits.groups) == [(2**62 + code // 2, "ab"[code % 2]) for code in range(6)]
    np.testing.assert_allclose(
        fits.predict(frame[1:]), (np.bincount(CODES[1:], Y[1:]) / np.bincount(CODES[1:]))[CODES[1:]]
    )
    assert np.isnan(fits.predict(frame)).tolist() == [True] + [False] * (N - 1)
    with pytest.raises(ValueError, match="lacks the columns"):
        fit_groups(Model(), frame, "y", groups=["id", "state"])
    assert fits.to_frame("polars").columns[:2] == ["id", "status_"]


def test_each_group_has_its_own_status():
    X, y = simulate("poisson", n=N)
    y[CODES == 2], X[np.argmax(CODES == 3), 0] = 0, np.nan
    fits = fit_groups(Model(jaxreg.Poisson()), X, y, groups=CODES)
    assert fits.status[2:].tolist() == [Status.SEPARATED, Status.INVALID_INPUT, Status.OK, Status.OK]
    assert np.isnan(fits.predict(X, groups=CODES)).tolist() == (~fits.ok[CODES]).tolist()


def test_each_groups_polynomial_has_its_own_origin():
    years, model = X[:, 0] * 30 + 1e4 * CODES, Model(features=jaxreg.Polynomial(3))
    kept = CODES > 1
    raw, near = (infer_groups(model, x[kept], Y[kept], groups=CODES[kept]) for x in (years, X[:, 0] * 30))
    np.testing.assert_allclose(raw.pvalues[:, -1], near.pvalues[:, -1], rtol=1e-7)


def test_sizes_from_1_to_100_000_are_not_padded_to_the_largest():
    rng = np.random.default_rng(0)
    sizes = np.r_[100_000, rng.integers(10, 60, 10_000)]
    codes = np.repeat(np.arange(len(sizes)), sizes)
    x, y = rng.normal(size=(2, len(codes)))
    with compilations() as names:
        tables = infer_groups(Model(), x, y, groups=codes)
    assert not names
    assert 0.04 < null_rate(tables.pvalues[:, 1]) < 0.06
    assert_same_table(tables[0], infer(Model(), x[:100_000], y[:100_000]))


def test_gradients_flow_through_groups(x64):
    kept = CODES > 1

    def slopes(y):
        return fit_groups(Model(), X[kept, :1], y, groups=CODES[kept]).coef.sum()

    centred = X[kept, 0] - pd.Series(X[kept, 0]).groupby(CODES[kept]).transform("mean").to_numpy()
    expected = centred / np.bincount(CODES[kept], centred**2)[CODES[kept]]
    np.testing.assert_allclose(jax.jit(jax.grad(slopes))(Y[kept]), expected, rtol=1e-6)
