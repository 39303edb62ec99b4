"""Inference with far more columns than rows, in memory like the data's."""

import tracemalloc

import numpy as np
import pytest

import jaxreg
from jaxreg import Model

N, P = 12, 4000
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(N, P)), RNG.normal(size=(2, N))


def test_an_identified_coefficient_among_very_many():
    """All but the first column are multiples of the second, so the first has its error in the fit to those two."""
    wide, narrow = np.c_[X[:, 0], np.outer(X[:, 1], X[0, 1:])], np.c_[np.ones(N), X[:, :2]]
    inverse = np.linalg.inv(narrow.T @ narrow)
    se = np.sqrt(np.linalg.lstsq(narrow, Y[0])[1][0] / (N - 3) * inverse[1, 1])
    jaxreg.fit(Model(), wide, Y[0])  # compiling is slow while memory is traced
    tracemalloc.start()
    table, report = jaxreg.infer(Model(), wide, Y[0]), jaxreg.diagnose(Model(), wide, Y[0])
    band, peak = table.band(wide), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * X.nbytes
    assert table.se[1] == pytest.approx(se)
    leverage = np.diag(narrow @ inverse @ narrow.T)
    np.testing.assert_allclose(report.leverage, leverage)
    np.testing.assert_allclose(np.diff(band)[:, 0] / np.diff(band)[0], np.sqrt(leverage / leverage[0]))


def test_groups_of_unlike_lengths():
    tables = jaxreg.infer_groups(Model(), X, Y[0], groups=np.arange(N) > 2, cov="HC0")
    assert tables.root.shape == (2, P + 1, 9)
    np.testing.assert_array_equal(tables.df_resid, 0)


def test_a_large_batch_is_refused():
    with pytest.raises(ValueError, match="2,000 fits of 4,001 coefficients to 12 rows"):
        jaxreg.infer_many(Model(), X, np.tile(Y, (1000, 1)))
    with pytest.raises(ValueError, match="nothing to estimate theta from"):
        jaxreg.infer_many(Model(jaxreg.NegativeBinomial()), X, np.ones((2, N)))
