"""Columns that are collinear to float32's rounding are collinear, and no others are taken to be."""

import numpy as np
import pandas as pd
import pytest

import jaxreg
from jaxreg import Model, fit


def with_a_sum(seed=0, n=200, mean=0.0):
    rng = np.random.default_rng(seed)
    a, b, other = (mean + rng.normal(size=(3, n))).astype(np.float32)
    return np.column_stack([a, b, a + b, other]), a - b + rng.normal(size=n)


def least_squares(X, y):
    """The fitted values."""
    design = np.column_stack([np.ones(len(X)), X.astype(float) - X.mean(0)])
    return design @ np.linalg.lstsq(design, y)[0]


@pytest.mark.parametrize("mean", [0.0, 1000.0])
@pytest.mark.parametrize("form", [np.asarray, np.float64, pd.DataFrame])
def test_a_float32_sum_is_collinear_with_its_terms(form, mean):
    X, y = with_a_sum(mean=mean)
    result = fit(Model(), form(X), y)
    np.testing.assert_array_equal(result.identified, [True, False, False, False, True])
    np.testing.assert_allclose(result.predict(X), least_squares(X[:, [0, 1, 3]], y), atol=1e-6 * (1 + mean))
    assert result.estimable(X).all()
    assert not result.estimable(X + np.float32([0, 0, 1, 0])).any()


def test_every_verb_finds_it_so():
    X, y = with_a_sum()
    frame = pd.DataFrame(X, columns=["a", "b", "total", "other"]).assign(y=y, other=X[:, 3] / np.float64(3))
    table = jaxreg.infer(Model(features=jaxreg.Formula("y ~ .")), frame)
    reduced = jaxreg.infer(Model(features=jaxreg.Formula("y ~ a + b + other")), frame)
    np.testing.assert_allclose(table.se, [reduced.se[0], np.nan, np.nan, np.nan, reduced.se[3]], rtol=1e-6)
    np.testing.assert_allclose(table.contrast({"a": 1, "total": 1}).se, reduced.se[1], rtol=1e-6)
    np.testing.assert_allclose(table.band(frame), reduced.band(frame), atol=1e-6)

    unrelated = np.random.default_rng(1).normal(size=X.shape).astype(np.float32)
    fits = jaxreg.fit_many(Model(), np.stack([unrelated, X]), y)
    np.testing.assert_array_equal(fits.identified.all(1), [True, False])


@pytest.mark.parametrize(
    "derive",
    [lambda a: a * np.float32(2.54), lambda a: a * np.float32(1.8) + 32, lambda a: (a - a.mean()) / a.std()],
)
def test_a_change_of_units_is_a_copy(derive):
    X, y = with_a_sum(mean=5.0)
    result = fit(Model(), np.column_stack([X[:, 0], derive(X[:, 0]), X[:, 3]]), y)
    np.testing.assert_array_equal(result.identified[1:], [False, False, True])


def test_shares_that_sum_to_one_beside_dummies_and_a_row_that_does_not_count():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.dirichlet([1, 1, 1], 300), np.eye(3)[rng.integers(3, size=300), 1:]]).astype(np.float32)
    X[7], y = np.nan, rng.normal(size=300)
    given = X.copy()
    np.testing.assert_array_equal(fit(Model(), X, y, missing="drop").identified, [False] * 4 + [True] * 2)
    np.testing.assert_array_equal(X, given)


def test_real_differences_are_kept():
    X, y = with_a_sum()
    near, coded = X.copy(), X[:, [0, 1, 3]]
    near[:, 2] += 1e-4 * np.random.default_rng(1).normal(size=200).astype(np.float32)
    coded[0, :2] = 2**31 - 1  # This row's rounding is larger than all that the others hold.
    counts = np.round(1e6 * X.astype(float))
    for design in (near, coded, counts):
        result = fit(Model(), design, y)
        assert result.identified.all()
        np.testing.assert_allclose(result.predict(design), least_squares(design, y), atol=1e-5)
