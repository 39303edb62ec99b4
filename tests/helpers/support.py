"""Seeded data, and the comparison that the accuracy contract makes."""

import contextlib
import os
import re
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from oracle import CASES

import jaxreg
from jaxreg.execution import programs

ROOT = Path(__file__).parents[2]
EXHAUSTIVE = bool(os.environ.get("JAXREG_EXHAUSTIVE"))
FAMILIES = {name: CASES[name].family for name in ("gaussian", "binomial", "poisson")}


def simulate(family, n=120, p=4, seed=0, batch=(), own_design=False):
    """Correlated columns in unlike units, and responses of shape `batch + (n,)`."""
    rng = np.random.default_rng(seed)
    Z = rng.standard_normal((*(batch if own_design else ()), n, p))
    Z[..., 1:] += 0.6 * Z[..., :-1]
    coef = rng.normal(0, 0.7 / p**0.5, (*batch, p, 1))
    y = CASES[family].draw(rng, 0.3 + (Z @ coef)[..., 0])
    return Z * np.geomspace(0.1, 30, p) + np.arange(p), y.astype(float)


def run_page(page):
    """The names that a page's examples define."""
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), names)
    return names


def failure(*arguments, **options):
    with pytest.raises(jaxreg.FitError) as caught:
        jaxreg.fit(*arguments, **options)
    return caught.value


def assert_same_fit(got, expected, X, tol):
    """Within `tol` of the largest standardised coefficient, as the accuracy contract measures it."""
    gap = np.asarray(got.coef, float) - np.asarray(expected.coef, float)
    level = np.asarray(got.intercept, float) - np.asarray(expected.intercept, float) + gap @ X.mean(0)
    scale = max(np.abs(expected.coef * X.std(0)).max(), 1e-3)
    assert max(np.abs(gap * X.std(0)).max(), np.abs(level).max()) <= tol * scale


def assert_same_table(got, expected):
    """As far as a batch's accuracy allows."""
    np.testing.assert_allclose(got.statistics, expected.statistics, rtol=1e-4, atol=1e-5)
    for figure in ("se", "pvalues", "n_rows", "df_resid", "dispersion", "deviance", "null_deviance", "aic"):
        np.testing.assert_allclose(getattr(got, figure), getattr(expected, figure), rtol=1e-4, err_msg=figure)


def null_rate(pvalues):
    return (pvalues < 0.05).sum() / np.isfinite(pvalues).sum()


@contextlib.contextmanager
def compilations():
    """The names of the functions that are compiled meanwhile."""
    names = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    with mock.patch.object(programs, "MAX_KEPT", programs.MAX_KEPT + 20):  # or earlier tests would decide the count
        yield names
    jax.monitoring.unregister_event_duration_listener(listen)
