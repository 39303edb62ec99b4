import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from oracle import CASES
from scipy import optimize, sparse, special, stats
from support import compilations, null_rate, simulate

import jaxreg
from jaxreg import Model, Status, compare, infer, scan

N = 120
RNG = np.random.default_rng(3)
DOSES = RNG.binomial(2, 0.3, (N, 8)).astype(np.int8)
GAPS = np.where(RNG.random(DOSES.shape) < 0.1, np.nan, DOSES)
WEIGHTS, OFFSET = RNG.integers(0, 4, N), RNG.normal(0, 0.2, N)
LOGISTIC = Model(jaxreg.Binomial())


def close(got, expected, rtol=1e-5):
    np.testing.assert_allclose(got, expected, rtol=rtol, atol=1e-7)


@pytest.mark.parametrize("name", ["gaussian", "binomial", "gamma", "negative-binomial"])
def test_candidates_are_a_loop_of_infer(name):
    (X, y), model = simulate(name), Model(CASES[name].family)
    candidates, options = GAPS.copy(), {"weights": WEIGHTS, "offset": OFFSET}
    candidates[:, 1], candidates[:, 2] = DOSES[:, 1] + 1.7e9, DOSES[:, 2] * 1e-9
    hits = scan(model, X, y, candidates, test="lr", **options)
    for j in range(4):
        options["weights"] = np.where(np.isnan(candidates[:, j]), 0, WEIGHTS)
        full, null = (infer(model, own, y, **options) for own in (np.column_stack([X, candidates[:, j]]), X))
        close([hits.coef[j] / full.se[-1], hits.se[j] / full.se[-1]], [full.statistics[-1], 1])
        close([hits.pvalues[j], hits.n_rows[j]], [compare(null, full).pvalue, full.n_rows])


def test_wald_and_score_tests_are_statsmodels():
    X, y = simulate("binomial")
    wald, score = (scan(LOGISTIC, X, y, DOSES, test=test) for test in ("wald", "score"))
    null = sm.GLM(y, sm.add_constant(X), sm.families.Binomial()).fit(tol=1e-12)
    for j, doses in enumerate(DOSES.T):
        peer = sm.Logit(y, np.column_stack([null.model.exog, doses])).fit(disp=0)
        close([wald.coef[j], wald.se[j], wald.pvalues[j]], [peer.params[-1], peer.bse[-1], peer.pvalues[-1]])
        close(score.pvalues[j], null.score_test(exog_extra=doses[:, None].astype(float))[1].item())
    close(wald.qvalues, stats.false_discovery_control(wald.pvalues))


def test_a_strong_and_an_outlying_candidate_compile_one_program():
    X, y = simulate("poisson")
    candidates = np.column_stack([np.log(y + 0.5) + 0.3 * OFFSET, np.where(y == y.max(), 300, DOSES[:, 0].astype(int))])
    with compilations() as names:
        hits = scan(Model(jaxreg.Poisson()), X, y, candidates)
    assert not any("attempt" in name for name in names)
    for j, own in enumerate(candidates.T):
        peer = sm.GLM(y, sm.add_constant(np.column_stack([X, own])), sm.families.Poisson()).fit(tol=1e-13)
        close([hits.coef[j], hits.se[j]], [peer.params[-1], peer.bse[-1]])


def test_firths_penalised_likelihood_ratio():
    X, y = simulate("binomial", p=1)
    candidates = np.column_stack([GAPS[:, 0], np.arange(N) == np.argmax(y), (y == 0) & (np.arange(N) < 20)])
    hits = scan(Model(jaxreg.Binomial(), jaxreg.Firth()), X, y, candidates)
    for j, own in enumerate(candidates.T):
        seen = ~np.isnan(own)
        design = np.column_stack([np.ones(N), stats.zscore(X), own])[seen]

        def loss(coef, design=design, y=y[seen]):
            eta = design[:, : len(coef)] @ coef
            information = (design.T * special.expit(eta) * special.expit(-eta)) @ design
            return np.logaddexp(0, eta).sum() - y @ eta - np.linalg.slogdet(information)[1] / 2

        full, null = (optimize.minimize(loss, np.zeros(k), method="BFGS", jac="3-point", tol=1e-9) for k in (3, 2))
        close([hits.coef[j], hits.statistics[j] ** 2], [full.x[-1], 2 * (null.fun - full.fun)])


@pytest.mark.parametrize(("name", "test"), [("gaussian", None), ("binomial", "lr"), ("binomial", "score")])
def test_odd_candidates_affect_no_other(name, test):
    (X, y), model = simulate(name), Model(CASES[name].family)
    near = X[:, 0] + 1e-6 * DOSES[:, 0]
    odd = [np.full(N, 2.0), 3 * X[:, 1] - X[:, 0], np.full(N, np.nan), np.where(DOSES[:, 1], 1, np.inf), near]
    hits, plain = (scan(model, X, y, each, test=test) for each in (np.column_stack([*odd, GAPS[:, :3]]), 1.0 * GAPS))
    assert hits.status[:5].tolist() == [Status.OK, Status.OK, Status.INVALID_INPUT, Status.INVALID_INPUT, Status.OK]
    assert np.isnan([hits.coef[:4], hits.se[:4], hits.pvalues[:4]]).all()
    close(hits.pvalues[5:], plain.pvalues[:3])
    close(hits.pvalues[4], scan(model, X, y, np.tile(1.0 * DOSES[:, :1], 8), test=test).pvalues[0], 1e-4)


def test_the_score_test_holds_where_gaps_depend_on_the_response():
    X, y = simulate("binomial")
    candidates = np.where((y[:, None] == 0) & (np.random.default_rng(0).random(DOSES.shape) < 0.5), np.nan, DOSES)
    hits = scan(LOGISTIC, X, y, candidates, test="score")
    for own, pvalue in zip(candidates.T, hits.pvalues, strict=True):
        seen = ~np.isnan(own)
        null = sm.GLM(y[seen], sm.add_constant(X[seen]), sm.families.Binomial()).fit(tol=1e-12)
        close(pvalue, null.score_test(exog_extra=own[seen, None])[1].item())


def test_firth_with_odd_candidates():
    (X, y), model, level = simulate("binomial", p=1), Model(jaxreg.Binomial(), jaxreg.Firth()), np.arange(N) < 20
    candidates = np.column_stack([np.where(level, np.nan, DOSES[:, 0]), 3 * X[:, 0], np.full(N, np.nan)])
    hits = scan(model, np.column_stack([X, level]), y, candidates)
    assert hits.status.tolist() == [Status.OK, Status.OK, Status.INVALID_INPUT]
    close(hits.pvalues, [scan(model, X[20:], y[20:], DOSES[20:, 0]).pvalues[0], np.nan, np.nan])


def test_a_perfect_predictor_and_a_constant_response():
    X, y = simulate("gaussian")
    assert scan(Model(), X, y, np.column_stack([2 * y, GAPS[:, 1:]])).pvalues[0] < 1e-100
    with pytest.raises(ValueError, match="y is constant"):
        scan(Model(), X, np.full(N, 0.1), DOSES)


def test_a_separated_candidate_has_a_likelihood_ratio():
    X, y = simulate("binomial")
    carriers = (y == 1) & (np.arange(N) < 12)
    hits = scan(LOGISTIC, X, y, np.column_stack([carriers, 2.0 - carriers, GAPS[:, :6]]), test="lr")
    chi2 = infer(LOGISTIC, X, y).deviance - infer(LOGISTIC, X[~carriers], y[~carriers]).deviance
    assert hits.status[:2].tolist() == [Status.SEPARATED] * 2
    close(hits.statistics[:2], [chi2**0.5, -(chi2**0.5)])
    assert np.isnan(hits.coef[:2]).all()


def test_candidates_as_people_hold_them():
    X, y = simulate("gaussian")
    whole, gappy = (scan(Model(), X, y, each).pvalues for each in (1.0 * DOSES, GAPS))
    coded = np.where(np.isnan(GAPS), -127, DOSES).astype(np.int8)
    for candidates in (
        DOSES.astype(">i2"),
        np.asfortranarray(DOSES),
        sparse.csr_array(DOSES),
        DOSES.tolist(),
        pd.DataFrame(DOSES),
    ):
        close(scan(Model(), X, y, candidates).pvalues, whole, 1e-10)
    for candidates in (np.ma.masked_equal(coded, -127), pd.DataFrame(GAPS).astype("Int8")):
        close(scan(Model(), X, y, candidates).pvalues, gappy, 1e-10)
    close(scan(Model(), X, y, coded, missing_code=-127).pvalues, gappy, 1e-10)
    frame = pd.DataFrame(np.column_stack([X, y, DOSES]), columns=[*"abcdy", *"stuvwxzq"])
    hits = scan(Model(), frame, "y", list("stuvwxzq"))
    close(hits.to_frame().set_index("candidate").pvalue["u"], whole[2])
    assert str(hits).splitlines()[2].startswith(hits.members[whole.argmin()])
    close(scan(Model(), None, y, DOSES).pvalues[0], stats.linregress(DOSES[:, 0], y).pvalue)


@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_a_memmap_streams_through_and_holds_its_level(name, tmp_path, pretend):
    pretend(
        max_tile=128, tile_bytes=2**18, threads=2
    )  # The peak is that of two tiles, if the threads happen to overlap.
    (X, y), rng = simulate(name, n=1000), np.random.default_rng(0)
    np.save(tmp_path / "doses.npy", (rng.random((1000, 20_000), np.float32) < 0.3).astype(np.int8))
    doses, model = np.load(tmp_path / "doses.npy", mmap_mode="r"), Model(CASES[name].family)
    assert 0.04 < null_rate(scan(model, X, y, doses).pvalues) < 0.06
    tracemalloc.start()
    scan(model, X, y, doses)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < doses.nbytes / 2


def test_under_jit(x64):
    X, y = simulate("gaussian")
    close(jax.jit(lambda own: scan(Model(), X, y, own).log_pvalues)(GAPS), scan(Model(), X, y, GAPS).log_pvalues)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Model(), {"candidates": DOSES.T}, "transpose it"),
        (Model(), {"candidates": DOSES.astype(str)}, "real numbers"),
        (Model(), {"candidates": DOSES, "test": "F"}, "test must be"),
        (Model(jaxreg.Huber()), {"candidates": DOSES, "test": "lr"}, "only the 'wald' test"),
        (Model(penalty=jaxreg.L1(0.1)), {"candidates": DOSES}, "under a penalty"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(ValueError, match=message):
        scan(model, *simulate("gaussian"), **options)
