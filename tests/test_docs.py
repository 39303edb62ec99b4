"""The manual's examples and the demo run."""

import re
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm

from jaxreg import demo
from jaxreg.data import rand_health

ROOT = Path(__file__).parents[1]
PAGES = ("guide", "models", "jax", "bootstrap", "bias-variance", "tuning", "dataframes", "inference", "scikit-learn")
PAGES += ("tables", "devices")


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_examples(page, capsys):
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), {})
    printed = capsys.readouterr().out
    assert re.search(r"\d\.\d{3}", printed)
    assert "nan" not in printed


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
