"""Seeded data, and the optimality conditions in plain NumPy."""

import numpy as np
from scipy.special import expit

import jaxreg

FAMILIES = {"gaussian": jaxreg.Gaussian(), "binomial": jaxreg.Binomial(), "poisson": jaxreg.Poisson()}
MEANS = {"gaussian": lambda eta: eta, "binomial": expit, "poisson": np.exp}


def simulate(family, n=120, p=4, seed=0, batch=(), own_design=False):
    """Correlated columns in unlike units, and responses of shape `batch + (n,)`."""
    rng = np.random.default_rng(seed)
    Z = rng.standard_normal((*(batch if own_design else ()), n, p))
    Z[..., 1:] += 0.6 * Z[..., :-1]
    coef = rng.normal(0, 0.7 / p**0.5, (*batch, p, 1))
    mean = MEANS[family](0.3 + (Z @ coef)[..., 0])
    draw = {"gaussian": rng.normal, "binomial": lambda mean: rng.binomial(1, mean), "poisson": rng.poisson}[family]
    return Z * np.geomspace(0.1, 30, p) + np.arange(p), draw(mean).astype(float)


def spreads(X, weights):
    return np.sqrt(np.average((X - np.average(X, 0, weights)) ** 2, 0, weights))


def optimality(family, model, fit, X, y, weights=None, offset=0.0):
    """The largest violation of the optimality conditions, on standardised columns, and the objective."""
    share = np.ones(len(y)) / len(y) if weights is None else weights / weights.sum()
    eta = X @ fit.coef + fit.intercept + offset
    mean, spread = MEANS[family](eta), spreads(X, share)
    l1, l2 = (strength or 0.0 for strength in model.penalty.strengths()) if model.penalty else (0.0, 0.0)
    factor = 1.0 if model.penalty is None or model.penalty.factor is None else model.penalty.factor
    unit = spread if model.standardize else 1.0
    l1, l2 = l1 * factor * unit, l2 * factor * unit**2

    centred = X - share @ X if model.intercept else X
    slope = (share * (mean - y)) @ centred + l2 * fit.coef
    violation = np.where(fit.coef == 0, np.maximum(abs(slope) - l1, 0), abs(slope + l1 * np.sign(fit.coef))) / spread
    worst = max(violation.max(), model.intercept * abs(share @ (mean - y)))
    loss = {
        "gaussian": lambda: (y - mean) ** 2 / 2,
        "binomial": lambda: np.logaddexp(0, eta) - y * eta,
        "poisson": lambda: y * np.log(np.where(y > 0, y, 1) / mean) - y + mean,
    }[family]()
    return worst, share @ loss + np.sum(l1 * abs(fit.coef) + l2 * fit.coef**2 / 2)


def assert_same_fit(got, expected, X, tol):
    """Within `tol` of the largest standardised coefficient, as the accuracy contract measures it."""
    gap = np.asarray(got.coef, float) - np.asarray(expected.coef, float)
    level = float(got.intercept) - float(expected.intercept) + gap @ X.mean(0)
    scale = max(np.abs(expected.coef * X.std(0)).max(), 1e-3)
    assert max(np.abs(gap * X.std(0)).max(), abs(level)) <= tol * scale
