"""Data as people hold them give the same fit; bad data give an error that names the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import jaxreg
from jaxreg import L1, Model, fit, fit_many

RNG = np.random.default_rng(0)
X, Y = RNG.integers(0, 2, (40, 4)).astype(float), RNG.integers(0, 2, 40).astype(float)
NAMES = ["age", "dose <b>", "c", "d"]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("hold_X", "hold_y"),
    [
        (np.ndarray.tolist, tuple),
        (lambda X: X.astype(np.int8), lambda y: y.astype(bool)),
        (lambda X: X.astype(bool), lambda y: y.astype(np.float16)),
        (lambda X: X.astype(object), lambda y: y[:, None]),
        (lambda X: X.astype(">f4"), np.ma.masked_array),
        (np.asfortranarray, read_only),
        (sparse.csr_matrix, pd.Series),
        (lambda X: pd.DataFrame(X).convert_dtypes(), lambda y: pd.Series(y).astype("boolean")),
        (pl.DataFrame, pl.Series),
        (pd.DataFrame, pd.DataFrame),
    ],
)
def test_ways_of_holding_data(hold_X, hold_y):
    expected, got = fit(Model(), X, Y), fit(Model(), hold_X(X), hold_y(Y))
    np.testing.assert_allclose(got.params, expected.params, rtol=1e-12)
    np.testing.assert_allclose(got.predict(hold_X(X)), expected.predict(X), rtol=1e-12)


def test_dataframe_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=NAMES)
    result = fit(Model(), frame, Y)
    assert result.names == ("intercept", *NAMES)
    np.testing.assert_allclose(result.predict(frame[NAMES[::-1]].assign(note="text")), result.predict(X))
    with pytest.raises(ValueError, match=r"lacks the columns \['age'\]"):
        result.predict(frame[NAMES[1:]])
    responses = pd.DataFrame({"first": Y, "second": 2 * Y})
    np.testing.assert_allclose(fit_many(Model(), frame, responses).coef, [result.coef, 2 * result.coef])


def spoilt(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": spoilt(X, (7, 2), np.nan)}, "X column 2 must be finite, but row 7 is nan"),
        ({"X": pd.DataFrame(spoilt(X, (3, 0), np.nan), columns=NAMES).convert_dtypes()}, "X column 'age' .* row 3"),
        ({"X": np.ma.masked_equal(X, 1)}, "X column . must be finite"),
        ({"X": pd.DataFrame({"city": ["a"] * 40})}, "column 'city' must hold numbers"),
        ({"X": X.astype(str)}, "X must hold real numbers"),
        ({"X": X + 1j}, "X must hold real numbers"),
        ({"X": [[1, 2], [3]]}, "X must be rectangular"),
        ({"X": X[None]}, r"X must have shape \(n, p\)"),
        ({"X": X[:0], "y": Y[:0]}, "X has no rows"),
        ({"X": sparse.csr_matrix((10**6, 10**6))}, "at most .* cells are densified"),
        ({"X": pd.DataFrame(X), "y": pd.Series(Y)[::-1]}, "different pandas indexes"),
        ({"y": spoilt(Y, 5, np.inf)}, "y must be finite .* row 5 is inf"),
        ({"y": Y[:-1]}, r"X has 40 rows, so y must have shape \(40,\)"),
        ({"y": np.stack([Y, Y])}, "use fit_many"),
        ({"y": Y - 1, "model": Model(jaxreg.Poisson())}, "non-negative for the Poisson family"),
        ({"y": Y + Y[::-1], "model": Model(jaxreg.Binomial())}, "between 0 and 1, or one of two labels"),
        ({"weights": spoilt(np.ones(40), 4, -1)}, "weights must be finite and non-negative, but row 4 is -1"),
        ({"weights": np.zeros(40)}, "weights are all zero"),
        ({"offset": spoilt(np.ones(40), 9, np.nan)}, "offset must be finite, but row 9"),
        ({"start": np.zeros(9)}, "start must be a Fit"),
        ({"model": jaxreg.Poisson()}, "must be a jaxreg.Model"),
        ({"model": Model(penalty=L1([0.1, 0.2]))}, "fit_many takes a batch"),
        ({"model": Model(penalty=L1(0.1, factor=[1, 1]))}, r"factor must have shape \(4,\)"),
        ({"model": Model(features=jaxreg.Polynomial(500))}, "over the limit"),
    ],
)
def test_bad_arguments_to_fit(changes, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"model": Model(), "X": X, "y": Y, **changes})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L1(-1), "alpha must be finite and non-negative"),
        (lambda: L1("0.1"), "alpha must be"),
        (lambda: jaxreg.ElasticNet(1, 1.5), "l1_ratio must be between 0 and 1"),
        (lambda: jaxreg.Poisson("logit"), "link must be one of"),
        (lambda: jaxreg.Polynomial(2.5), "degree must be"),
        (lambda: jaxreg.Newton(max_steps=0), "max_steps must be"),
        (lambda: Model(jaxreg.Poisson), "family must be like"),
        (lambda: Model(L1(0.1)), "family must be like"),
        (lambda: fit_many(Model(), X, np.ones((40, 3))), "the batch axis comes first"),
        (lambda: fit_many(Model(penalty=L1([1, 2])), X, np.ones((3, 40))), "y has 3, alpha has 2"),
        (lambda: jaxreg.bootstrap(Model(), X, Y, key=-1), r"key must be in \[0, 2\*\*32\)"),
        (lambda: jaxreg.bootstrap(Model(), X, Y, key=None), "key must be an int"),
        (lambda: jaxreg.bootstrap(Model(), X, Y, n_resamples=1e3), "n_resamples must be an integer"),
        (lambda: jaxreg.bootstrap(Model(), X, Y, weights=Y + 0.5, weight_kind="frequency"), "whole numbers"),
    ],
)
def test_bad_options(call, message):
    with pytest.raises(ValueError, match=message):
        call()
