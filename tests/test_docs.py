"""The manual's examples and the demo run."""

import functools
import json
import re

import make_api
import matplotlib.pyplot as plt
import numpy as np
import pytest
import statsmodels.api as sm
from sklearn import linear_model
from support import ROOT, run_page, simulate

import jaxreg
from jaxreg import demo
from jaxreg.data import rand_health

# The page on extending has tests of its own.
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if page.stem != "extending"]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.stem
)
def test_examples(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)
    plt.close("all")
    printed = capsys.readouterr().out
    assert re.search(r"\d\.\d{3}", printed)
    assert "nan" not in printed


def test_every_link_leads_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            file = page.parent / (target or page.name)
            assert file.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings], (
                page.name,
                anchor,
            )


def test_the_api_reference_is_current():
    assert make_api.PAGE.read_text() == make_api.page(), "run python docs/make_api.py"


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_its_pictures(notebook):
    outputs = [output for cell in json.loads(notebook.read_text())["cells"] for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not any(output["output_type"] == "error" or output.get("name") == "stderr" for output in outputs)


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
def test_the_table_that_converts_alpha():
    (X, y), n, alpha = simulate("poisson"), 120, 0.1

    def ours(family, penalty, y=y):
        return jaxreg.fit(jaxreg.Model(family, penalty, standardize=False), X, y).coef

    centred, ridge, net = X - X.mean(0), jaxreg.L2(alpha), jaxreg.ElasticNet(alpha, 0.3)
    lasso = ours(jaxreg.Gaussian(), jaxreg.L1(alpha))
    slopes = 2 * (y - y.mean() - centred @ lasso) @ centred  # of the sum of squares
    np.testing.assert_allclose(slopes[lasso != 0], 2 * n * alpha * np.sign(lasso[lasso != 0]))
    textbook = np.linalg.solve(centred.T @ centred + n * alpha * np.eye(4), y @ centred)
    np.testing.assert_allclose(ours(jaxreg.Gaussian(), ridge), textbook)
    for family, penalty, response, peer in (
        (jaxreg.Gaussian(), ridge, y, linear_model.Ridge(n * alpha)),
        (jaxreg.Gaussian(), net, y, linear_model.ElasticNet(alpha, l1_ratio=0.3, tol=1e-12)),
        (jaxreg.Poisson(), ridge, y, linear_model.PoissonRegressor(alpha=alpha, solver="newton-cholesky", tol=1e-12)),
        (
            jaxreg.Binomial(),
            ridge,
            y > 1,
            linear_model.LogisticRegression(C=1 / (n * alpha), solver="newton-cholesky", tol=1e-12),
        ),
    ):
        np.testing.assert_allclose(ours(family, penalty, response), peer.fit(X, response).coef_.ravel(), atol=1e-7)
    for family, peer in (
        (jaxreg.Gaussian(), sm.OLS),
        (jaxreg.Poisson(), functools.partial(sm.GLM, family=sm.families.Poisson())),
    ):
        options = {"alpha": alpha * (np.arange(5) > 0), "L1_wt": 0.3, "maxiter": 1000, "cnvrg_tol": 1e-12}
        np.testing.assert_allclose(
            ours(family, net), peer(y, sm.add_constant(centred)).fit_regularized(**options).params[1:], atol=1e-5
        )


def test_the_shipped_data_are_statsmodels():
    X, y, names = rand_health()
    expected = sm.datasets.randhie.load_pandas()
    np.testing.assert_array_equal(X, expected.exog[list(names)])
    np.testing.assert_array_equal(y, expected.endog)


def test_the_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    demo.main()
    printed = capsys.readouterr().out

    X, y, names = rand_health()
    expected = sm.GLM(y, sm.add_constant(X), sm.families.Poisson()).fit(cov_type="HC0")
    rows = np.array([re.search(rf"^{name} (.*)", printed, re.MULTILINE)[1].split() for name in names], float)
    np.testing.assert_allclose(rows[:, 0], expected.params[1:], rtol=1e-4)
    np.testing.assert_allclose(rows[:, 1], expected.bse[1:], rtol=0.08)

    errors = np.array([line.split()[9] for line in re.findall(r"^degree .*", printed, re.MULTILINE)], float)
    assert 0 < errors.argmin() < len(errors) - 1
    assert (tmp_path / demo.PICTURE).stat().st_size > 10_000
