"""Tests of the classical assumptions, on Pearson's residuals."""

import jax
import numpy as np

from jaxreg.arrays import Array, is_traced, namespace, pytree, static
from jaxreg.distributions import tail
from jaxreg.linalg.products import dot
from jaxreg.linalg.roots import held, kept_orthonormal, root
from jaxreg.models.families.base import GLM
from jaxreg.models.families.classical import Binomial, Gaussian, Poisson
from jaxreg.solvers.normal_equations import orthonormal
from jaxreg.statistics.linearised import Linearised

LEVEL = 0.05
READINGS = {  # the test, and what it says if it passes and if it fails
    "linearity": ("RESET", "No sign of curvature", "The mean curves: add powers or interactions, or change the link"),
    "constant variance": (
        "Breusch-Pagan",
        "The spread is as the family expects",
        "The spread changes with the columns: use cov='robust', or weights",
    ),
    "independence": (
        "Durbin-Watson",
        "No sign that neighbouring rows are related",
        "Neighbouring rows are related: if their order means anything, use cov='newey-west' or clusters",
    ),
    "normality": (
        "Jarque-Bera",
        "The residuals look normal",
        "The residuals are skewed or heavy-tailed: distrust prediction bands, and tests on few rows",
    ),
    "dispersion": (
        "Pearson's chi2 / df",
        "No sign of overdispersion",
        "The counts vary more than the family allows: use dispersion='pearson', or NegativeBinomial",
    ),
}


@pytree
class Check:
    """A test of one assumption, with its `statistic` and `pvalue`."""

    statistic: Array
    pvalue: Array
    assumption: str = static()

    @property
    def test(self) -> str:
        """The name of the test."""
        return READINGS[self.assumption][0]

    @property
    def reading(self) -> str:
        """A sentence that says what the result means at the 5% level."""
        if np.isnan(self.pvalue):
            return "These data cannot test it"
        return READINGS[self.assumption][1 + bool(self.pvalue < LEVEL)]


def run_checks(near: Linearised, family: GLM, residuals: Array, *, intercept: bool) -> dict[str, Check]:
    xp, sample = namespace(residuals), near.sample
    results = {"linearity": _reset(near, residuals, intercept=intercept)}
    if family.dispersed:
        results["constant variance"] = _breusch_pagan(near, residuals, intercept=intercept)
    results["independence"] = _durbin_watson(near, residuals)
    if isinstance(family, Gaussian):
        results["normality"] = _jarque_bera(residuals, sample.counts)
    binary = isinstance(family, Binomial) and not is_traced(sample.y) and (sample.y % 1 == 0).all()
    if not (family.dispersed or family.estimates or binary):
        results["dispersion"] = _overdispersion(near, family, residuals)
    # What an exact fit leaves is rounding.
    size = xp.square(near.eta * root(near.working)).sum() if family.dispersed else 0
    testable = (xp.square(residuals).sum() > float(np.finfo(residuals.dtype).eps) ** 1.75 * size) & (
        sample.size > near.rank + 1
    )
    results = jax.tree.map(lambda part: xp.where(testable, part, np.nan)[()], results)
    return {name: Check(results[name][0], results[name][1], name) for name in READINGS if name in results}


def _reset(near: Linearised, residuals: Array, *, intercept: bool) -> tuple[Array, Array]:
    """Run Ramsey's F test of the square and the cube of the linear predictor. A GLM gets its score form."""
    xp, sample = namespace(residuals), near.sample
    eta = near.eta - sample.offset
    eta = eta - (near.working * eta).sum() / near.working.sum() * intercept
    eta = eta / abs(held(eta)).max()
    powers = xp.nan_to_num(xp.stack([eta * eta, eta * eta * eta], axis=1)) * root(near.working)[:, None]
    length = xp.linalg.norm(held(powers))
    powers -= dot(near.whitened, dot(near.whitened.T, powers))
    values, vectors = xp.linalg.eigh(held(dot(powers.T, powers)))
    new = values > float(np.finfo(values.dtype).eps) ** 0.75 * length**2
    basis = kept_orthonormal(vectors / xp.sqrt(xp.where(new, values, np.inf))[None], powers)
    gain = xp.square(dot(dot(residuals, powers), basis)).sum()
    df = xp.maximum(new.sum(), 1).astype(gain.dtype)
    df_resid = sample.size - near.rank - df
    chi2 = xp.where(new.any(), gain * df_resid / (xp.square(residuals).sum() - gain), np.nan)
    return chi2 / df, tail(chi2, df, df_resid)


def _breusch_pagan(near: Linearised, residuals: Array, *, intercept: bool) -> tuple[Array, Array]:
    """Run Koenker's form of the test, which does not assume normal errors."""
    xp, sample = namespace(residuals), near.sample
    columns = sample.columns if intercept else xp.hstack([xp.ones_like(sample.columns[:, :1]), sample.columns])
    basis, kept = orthonormal(columns, sample.counts, xp.zeros((columns.shape[1], 1), columns.dtype))
    squares = residuals * residuals
    squares = sample.counts * (squares - squares.sum() / sample.size)
    chi2 = sample.size * xp.square(dot(dot(squares, columns), basis)).sum() / xp.square(squares).sum()
    return chi2, tail(chi2, xp.where(kept.sum() > 1, kept.sum().astype(chi2.dtype) - 1, np.nan), None)


def _durbin_watson(near: Linearised, residuals: Array) -> tuple[Array, Array]:
    """Compare the statistic, both ways, with a normal curve that has its exact mean and variance for this design."""
    xp, n, pairs = namespace(residuals), near.sample.size, near.sample.counts[1:]
    statistic = (pairs * xp.square(xp.diff(residuals))).sum() / xp.square(residuals).sum()
    steps = xp.diff(near.whitened, axis=0)
    steps = steps * pairs[:, None] if is_traced(pairs) else steps
    gram, freedom = dot(steps.T, steps), n - near.rank
    second_differences = 2 * xp.trace(gram) - 2 * dot(steps[1:].ravel(), steps[:-1].ravel())
    mean = (2 * (n - 1) - xp.trace(gram)) / freedom
    variance = (
        2
        * (2 * (3 * n - 4) - 2 * second_differences + xp.square(gram).sum() - freedom * mean * mean)
        / (freedom * (freedom + 2))
    )
    return statistic, tail(xp.square(statistic - mean) / variance, 1, None)


def _jarque_bera(residuals: Array, counts: Array) -> tuple[Array, Array]:
    n = counts.sum()
    centred = counts * (residuals - residuals.sum() / n)
    squares = centred * centred
    variance = squares.sum() / n
    skew = (squares * centred).sum() / n / variance**1.5
    kurtosis = (squares * squares).sum() / n / variance**2
    chi2 = n / 6 * (skew**2 + (kurtosis - 3) ** 2 / 4)
    return chi2, tail(chi2, 2, None)


def _overdispersion(near: Linearised, family: GLM, residuals: Array) -> tuple[Array, Array]:
    """Run Cameron and Trivedi's one-sided test, which unlike the chi-squared one holds up for small means."""
    xp, sample, n = namespace(residuals), near.sample, near.sample.size
    expected = sample.y / near.terms.mean if isinstance(family, Poisson) else 1
    excess = sample.counts * (residuals * residuals - expected + near.leverage)
    mean = excess.sum() / n
    z = mean * xp.sqrt(n * (n - 1) / (sample.counts * xp.square(excess - mean)).sum())
    half = tail(z * z, 1, None) / 2
    return xp.square(residuals).sum() / (n - near.rank), xp.where(z > 0, half, 1 - half)
