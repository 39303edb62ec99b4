"""Answers from R and NIST, read from the folder beside the checkout."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxreg

FOLDER = Path(__file__).parents[2] / "shared" / "reference"
FAMILIES = {
    "gaussian": jaxreg.Gaussian,
    "binomial": jaxreg.Binomial,
    "poisson": jaxreg.Poisson,
    "gamma": jaxreg.Gamma,
    "inverse_gaussian": jaxreg.InverseGaussian,
    "tweedie": jaxreg.Tweedie,
    "negative_binomial": jaxreg.NegativeBinomial,
    "multinomial": jaxreg.Multinomial,
    "quantile": lambda tau, link: jaxreg.Quantile(tau),
    "huber": lambda delta, link: jaxreg.Huber(delta),
}
NIST_DIGITS = {"nist_filip": 7, "nist_wampler5": 5.5}

CASES = [path.stem for path in sorted(FOLDER.glob("*.json"))]
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="../shared/reference is absent"))


def load(name):
    case = json.loads((FOLDER / f"{name}.json").read_text())
    header, *lines = (FOLDER / case["data"]).read_text().splitlines()
    columns = dict(zip(header.replace('"', "").split(","), np.loadtxt(lines, delimiter=",").T, strict=True))
    penalty = case.get("penalty")
    model = jaxreg.Model(
        FAMILIES[case["loss"]](link=case["link"], **case["params"]),
        penalty and jaxreg.ElasticNet(penalty["alpha"], penalty["l1_ratio"]),
        intercept=case["intercept"],
        standardize=penalty["standardize"] if penalty else True,
    )
    X = np.column_stack([columns[column] for column in case["x"]])
    return (
        model,
        X,
        columns[case["y"]],
        {key: columns[case[key]] for key in ("weights", "offset") if key in case},
        case["expected"],
    )


@pytest.mark.parametrize("name", CASES or [ABSENT])
def test_reference_case(name):
    model, X, y, extras, expected = load(name)
    if expected.get("separated"):
        with pytest.raises(jaxreg.FitError, match="SEPARATED"):
            jaxreg.fit(model, X, y, **extras)
        return

    fit = jaxreg.fit(model, X, y, **extras)
    if "objective" in expected:
        assert fit.objective == pytest.approx(expected["objective"], rel=1e-10)
    else:
        total = extras["weights"].sum() if "weights" in extras else len(y)
        assert 2 * total * fit.objective == pytest.approx(expected["deviance"], rel=1e-7, abs=1e-12)
    if "objective" in expected and not expected["unique"]:
        return
    if "coef" not in expected:
        np.testing.assert_allclose(fit.predict(X[:5]), expected["fitted_first5"], rtol=1e-8)
        assert fit.identified.all() == expected["unique"]
        return

    got, wanted = np.append(fit.intercept, fit.coef), np.append(expected["intercept"], expected["coef"])
    if name.startswith("nist"):
        np.testing.assert_allclose(got, wanted, rtol=10.0 ** -NIST_DIGITS.get(name, 9))
    else:
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-8 * np.abs(wanted).max())
    if model.penalty:
        np.testing.assert_array_equal(got == 0, wanted == 0)
    assert fit.identified.all()


@pytest.mark.parametrize("name", ["hitters_lasso", "brca_logit_ridge_raw", "nist_longley"] if CASES else [ABSENT])
def test_refits_of_ill_conditioned_real_data_equal_single_fits(name):
    model, X, y, _, _ = load(name)
    boot = jaxreg.bootstrap(model, X, y, n_resamples=32, key=1)
    for i, weights in enumerate(boot.resample_weights(np.arange(32))):
        single, scale = jaxreg.fit(model, X, y, weights=weights), X.std(0)
        gap = np.abs((boot.fits.coef[i] - single.coef) * scale).max()
        assert gap <= 1e-6 * np.abs(single.coef * scale).max()


@pytest.mark.parametrize("name", [name for name in CASES if "deviance" in load(name)[-1]] or [ABSENT])
def test_reference_inference(name):
    model, X, y, extras, expected = load(name)
    table, exact = jaxreg.infer(model, X, y, **extras), expected["deviance"] == 0
    got = {
        key: getattr(table, key)
        for key in ("se", "deviance", "null_deviance", "dispersion", "df_resid", "aic", "loglik")
    }
    got |= {"r_squared": table.r2, "rank": table.n_rows - table.df_resid}
    if "se_hc0" in expected:
        got |= {f"se_{kind.lower()}": jaxreg.infer(model, X, y, cov=kind, **extras).se for kind in ("HC0", "HC3")}
    for key in got.keys() & expected.keys():
        wanted = np.nan if expected[key] is None else expected[key]
        np.testing.assert_allclose(got[key], wanted, rtol=1e-6, atol=1e-8 * exact, err_msg=key)
