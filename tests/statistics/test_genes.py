"""Moderated tests of genes withstand wild counts, and are as powerful as edgeR's."""

import os

import numpy as np
import pytest
import statsmodels.api as sm
from counts import CHANGED, Study
from scipy import stats

import jaxreg
from jaxreg import Model, infer_many

COUNTS = Model(jaxreg.NegativeBinomial())

# The true discoveries of edgeR 3.40.2 at a false discovery rate of 5%, on the counts of `Study.draw`:
#   genes <- estimateDisp(DGEList(counts, lib.size = depth * mean(colSums(counts))), design)
#   p.adjust(glmQLFTest(glmQLFit(genes, design, robust = TRUE))$table$PValue, "BH")
EDGER = {
    Study(3, 2, level=6.0, floor=0.04): 566,
    Study(3, 2, 100, level=6.0, floor=0.04): 405,
    Study(3, 2, level=6.0, spread=0.0): 342,
    Study(3, 3): 537,
    Study(3, 4): 745,
    Study(3, 4, 100): 665,
    Study(3, 4, 10): 666,
    Study(3, 4, 0): 665,
    Study(3, 4, 100, everywhere=True): 233,
    Study(10, 2): 712,
    Study(10, 2, 100): 714,
    Study(10, 2, 10): 700,
    Study(10, 4, 100): 950,
}
if os.environ.get("JAXREG_EXHAUSTIVE"):
    EDGER |= {
        Study(3, 2, level=6.0, spread=1.0, floor=0.04): 335,
        Study(10, 4): 951,
        Study(10, 2, 0): 703,
        Study(10, 2, 100, everywhere=True): 717,
        Study(2, 4): 593,
        Study(5, 2): 328,
        Study(5, 2, covariates=1): 304,
        Study(5, 4, 100, covariates=1): 841,
    }


@pytest.mark.parametrize("study", EDGER, ids=lambda study: "-".join(map(str, study)))
def test_the_false_discovery_rate_holds_with_the_power_of_edger(study):
    X, counts, depth = study.draw()
    tables = infer_many(COUNTS, X, counts, exposure=depth, reduced=X[:, :-1])
    for pvalues, qvalues in ((tables.pvalues[:, -1], tables.qvalues[:, -1]), (tables.lr.pvalue, tables.lr.qvalue)):
        true, false = (qvalues[:CHANGED] < 0.05).sum(), (qvalues[CHANGED:] < 0.05).sum()
        assert true >= 0.95 * EDGER[study]
        expected = 0.05 * (true + false)
        assert false <= expected + 2 * expected**0.5
        assert (pvalues[CHANGED:] < 0.05).mean() < 0.07
    assert study.wild != 1 or tables.outliers.sum() <= 3


@pytest.mark.skipif(not os.environ.get("JAXREG_EXHAUSTIVE"), reason="a long study")
def test_the_false_discovery_rate_over_many_seeds():
    """One seed has too few discoveries to tell 5% from 7%. At the first, edgeR makes 283 true ones."""
    studies = (Study(5, 2, 100, seed=seed).draw() for seed in range(16))
    found = np.array([infer_many(COUNTS, X, y, exposure=depth).qvalues[:, 1] < 0.05 for X, y, depth in studies])
    expected = 0.05 * found.sum()
    assert found[:, CHANGED:].sum() <= expected + 2 * expected**0.5
    assert found[0, :CHANGED].sum() >= 283


def test_genes_with_few_counts_do_not_dilute_the_others():
    """At a median mean of 12, edgeR makes 1,642 true and 94 false discoveries in these four studies."""
    studies = [Study(3, 4, level=2.5, seed=seed).draw() for seed in range(4)]
    batches = [infer_many(COUNTS, X, y, exposure=depth) for X, y, depth in studies]
    found = np.array([tables.qvalues[:, 1] < 0.05 for tables in batches])
    assert found[:, :CHANGED].sum() >= 0.95 * 1642
    assert found[:, CHANGED:].sum() <= 0.05 * found.sum()
    tables, totals = batches[0], studies[0][1].sum(1)
    weights = np.minimum(totals[totals > 0] / 60, 1) ** 2
    weighted = np.minimum(tables.pvalues[totals > 0, 1] * weights.mean() / weights, 1)
    np.testing.assert_allclose(tables.contrast("x0").qvalues[totals > 0], stats.false_discovery_control(weighted))


def test_a_gene_is_fitted_without_its_wild_counts():
    X, counts, depth = Study(10, 1, 100).draw()
    counts[:3] = np.random.default_rng(0).poisson(200 * depth, (3, 20))
    wild = np.zeros((3, 20), bool)
    wild[0, 3] = wild[1, [0, 2, 7]] = wild[2, 5] = True
    counts[:3] *= np.where(wild, [[100], [100], [0]], 1)
    tables = infer_many(COUNTS, X, counts, exposure=depth, reduced=[])
    np.testing.assert_array_equal(tables.outliers[:3], wild)
    assert (tables.qvalues[:, 1] < 0.05).sum() <= 1
    for i, kept in enumerate(~wild):
        family = sm.families.NegativeBinomial(alpha=1 / tables.fit.theta[i])
        peer = sm.GLM(counts[i, kept], sm.add_constant(X[kept]), family, exposure=depth[kept])
        peer, own = peer.fit(tol=1e-12, scale=tables.dispersion[i]), tables[i]
        np.testing.assert_allclose([own.fit.params, own.se], [peer.params, peer.bse], rtol=1e-4, atol=1e-6)
        np.testing.assert_allclose(
            [own.n_rows, own.deviance, own.null_deviance, 2 * own.n_rows * own.fit.objective],
            [kept.sum(), peer.deviance, peer.null_deviance, peer.deviance],
            rtol=1e-4,
        )


def test_a_gene_that_is_off_in_one_arm_is_found_and_a_lone_count_is_not():
    X, counts, depth = Study(3, 1, 100).draw()
    counts[:3] = [[0, 80, 0, 100, 0, 90], [0, 0, 0, 5000, 0, 0], [0] * 6]
    tables = infer_many(COUNTS, X, counts, exposure=depth)
    assert tables.pvalues[0, 1] < 1e-4
    assert not tables.pvalues[1, 1] < 0.01
    assert np.isnan(tables.pvalues[2]).all()
    assert not tables.counted[2]


def test_two_arms_are_compared_though_the_baseline_has_no_counts():
    counts = Study(3, 1).draw()[1][:500]
    counts[0] = [0, 0, 100, 100, 800, 800]
    effects = infer_many(COUNTS, np.eye(3)[np.arange(6) // 2, 1:], counts).contrast({"x1": 1, "x0": -1})
    np.testing.assert_allclose(effects.coef[0], np.log(8), rtol=1e-4)
    assert effects.pvalues[0] < 0.01
