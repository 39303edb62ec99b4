"""Firth's penalised likelihood-ratio tests, against the firthmodels package and a general-purpose optimiser."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats
from support import EXHAUSTIVE, simulate

import jaxreg
from jaxreg import Model, infer, infer_groups, infer_many

FIRTH = Model(jaxreg.Binomial(), jaxreg.Firth())
GRADES = sm.datasets.spector.load_pandas()
X, Y = GRADES.exog.to_numpy(), GRADES.endog.to_numpy()


def close(got, expected, rtol=1e-6):
    np.testing.assert_allclose(got, expected, rtol=rtol)


def best(X, y, restrictions, values, weights=1.0, offset=0.0):
    """The greatest penalised log-likelihood under some restrictions."""
    design = sm.add_constant(X)
    start, free = np.linalg.pinv(restrictions) @ values, np.linalg.svd(restrictions)[2][len(restrictions) :].T

    def loss(coef):
        eta = design @ (start + free @ coef) + offset
        information = design.T * (weights * special.expit(eta) * special.expit(-eta)) @ design
        return np.sum(weights * (np.logaddexp(0, eta) - y * eta)) - np.linalg.slogdet(information)[1] / 2

    return -optimize.minimize(loss, np.zeros(free.shape[1]), jac="3-point", tol=1e-9).fun


def test_intervals_are_firthmodels():
    table = infer(FIRTH, X, Y)
    # From firthmodels 0.8.2: FirthLogisticRegression().fit(X, Y).conf_int(method="pl", tol=1e-10), tightly converged.
    lower, upper = (
        [-20.47673717, 0.37854607, -0.16427059, 0.31444230],
        [-3.53456954, 4.76506435, 0.34180854, 4.10772716],
    )
    close(table.interval().T, [lower, upper])
    close([table.wald("x0", end).pvalue for end in table.interval(0.9)[1]], 0.1)
    assert "penalised likelihood-ratio" in str(table)


@pytest.mark.parametrize("y", [Y, Y * X[:, 2]], ids=["ordinary", "separated"])
def test_tests_are_ratios_of_penalised_likelihoods(y):
    extras = {"weights": 1.0 + np.arange(32) % 3, "offset": np.linspace(-1, 1, 32)}
    table, top = infer(FIRTH, X, y, **extras), best(X, y, np.zeros((0, 4)), np.zeros(0), **extras)

    def pvalue(restrictions, values):
        return stats.chi2.sf(2 * (top - best(X, y, np.array(restrictions), values, **extras)), len(values))

    close(table.pvalues, [pvalue([own], [0]) for own in np.eye(4)], 1e-5)
    close(table.contrast({"x0": 1, "x2": -1}).pvalues, pvalue([[0, 1, 0, -1]], [0]), 1e-5)
    close(table.wald(["x0", "x1", "x0"], [1, 0, 1]).pvalue, pvalue(np.eye(4)[1:3], [1, 0]), 1e-5)
    close([pvalue([[0, 0, 0, 1]], [end]) for end in table.interval()[3]], 0.05, 1e-5)


def test_batches_groups_and_collinear_columns():
    one = infer(FIRTH, X, Y)
    batch = infer_many(FIRTH, X, np.stack([np.where(Y, np.nan, 0), Y]))
    groups = infer_groups(FIRTH, np.r_[X[:9], X], np.r_[Y[:9], Y], groups=np.arange(41) >= 9)
    for tables in (batch, groups):
        close(tables.pvalues[1], one.pvalues, 1e-4)
        close(tables.interval()[1], one.interval(), 1e-4)
        close(tables.wald(["x0", "x1"]).pvalue[1], one.wald(["x0", "x1"]).pvalue, 1e-4)
    assert np.isnan([batch.pvalues[0], batch.interval()[0, :, 0]]).all()
    close(infer(FIRTH, X[:, [0, 1, 2, 2]], Y).pvalues, [*one.pvalues[:3], np.nan, np.nan], 1e-5)


def test_what_firths_fit_lacks_is_refused():
    with pytest.raises(ValueError, match="no sandwich"):
        infer(FIRTH, X, Y, cov="HC1")
    with pytest.raises(ValueError, match="different Firth penalties"):
        infer_many(FIRTH, X, np.stack([Y, Y]), reduced=["x0"])


@pytest.mark.skipif(not EXHAUSTIVE, reason="slow to compile")
def test_derivatives_under_jit(x64):
    (X, y), way = simulate("binomial", n=60, p=2), np.random.default_rng(1).normal(size=(60, 2))

    def figures(step):
        table = infer(FIRTH, X + step * way, y)
        return table.pvalues, table.interval(), table.wald(["x0", "x1"]).pvalue

    with jax.numpy_dtype_promotion("standard"):
        slopes = jax.jit(jax.jacrev(figures))(0.0)
    for slope, above, below in zip(slopes, figures(1e-5), figures(-1e-5), strict=True):
        close(slope, (above - below) / 2e-5, 1e-4)
