"""The classes on the manual's page work in every verb, and give what their built-in equals give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from support import run_page

import jaxreg
from jaxreg import Model


@pytest.fixture(scope="module")
def page():
    return run_page("docs/extending.md")


GROUPS = np.arange(120) % 2
VERBS = {
    "fit": lambda model, X, y: jaxreg.fit(model, X, y).score(X, y),
    "fit_many": lambda model, X, y: jaxreg.fit_many(model, X, np.stack([y, y[::-1]])).predict(X),
    "fit_groups": lambda model, X, y: jaxreg.fit_groups(model, X, y, groups=GROUPS).params,
    "bootstrap": lambda model, X, y: jaxreg.bootstrap(model, X, y, n_resamples=120).interval(method="bca"),
    "jackknife": lambda model, X, y: jaxreg.jackknife(model, X, y).se,
    "objective": lambda model, X, y: jaxreg.objective(model, np.full(5, 0.1), X, y),
    "cross_validate": lambda model, X, y: jaxreg.cross_validate(model, X, y).scores,
    "grad": lambda model, X, y: jax.grad(lambda w: jaxreg.fit(model, X, y, weights=w).coef[0])(jnp.ones(120)),
    "bias_variance": lambda model, X, y: (
        jaxreg.bias_variance(
            model, jaxreg.World(lambda X: jnp.exp(X[:, 0] / 2), X, family=jaxreg.Poisson()), n_replicates=120
        ).error
    ),
    "infer": lambda model, X, y: jaxreg.infer(model, X, y, cov="HC1").se,
    "infer_many": lambda model, X, y: jaxreg.infer_many(model, X, np.stack([y, y[::-1]]), cov="HC1").se,
    "infer_groups": lambda model, X, y: jaxreg.infer_groups(model, X, y, groups=GROUPS, cov="HC1").se,
}


@pytest.mark.parametrize("verb", VERBS)
def test_every_verb(verb, page, x64):
    pairs = [(page["Geometric"](), jaxreg.NegativeBinomial(1.0)), (page["Expectile"](0.5), jaxreg.Gaussian())]
    for pair in pairs:
        got, expected = (VERBS[verb](Model(family), page["X"], page["y"]) for family in pair)
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-6)


def test_what_only_a_distribution_has(page):
    X, y, model = page["X"], page["y"], Model(page["Geometric"]())
    expected = sm.GLM(y, sm.add_constant(X), sm.families.NegativeBinomial(alpha=1)).fit(tol=1e-13)
    table = jaxreg.infer(model, X, y)
    np.testing.assert_allclose([*table.se, table.deviance, table.aic], [*expected.bse, expected.deviance, expected.aic])
    np.testing.assert_allclose(jaxreg.diagnose(model, X, y).residuals.deviance, expected.resid_deviance, atol=1e-7)
    np.testing.assert_allclose(jaxreg.scan(model, X[:, :3], y, X[:, 3:]).pvalues, expected.pvalues[-1], rtol=1e-4)
    np.testing.assert_allclose(jaxreg.bootstrap(model, X, y, scheme="parametric").se, expected.bse, rtol=0.1)
    world = jaxreg.World(lambda X: jnp.exp(X[:, 0] / 2), X, family=model.family)
    split = jaxreg.bias_variance(model, world, loss="deviance")
    assert split.average.variance == pytest.approx(5 / 120, rel=0.15)  # a coefficient costs one unit of deviance


def test_a_loss_in_a_scan_and_its_errors(page):
    X, y = page["X"], page["y"]
    hits = jaxreg.scan(Model(page["Expectile"](0.8)), X[:, :3], y, X[:, 3:])
    np.testing.assert_allclose(hits.se, jaxreg.infer(Model(page["Expectile"](0.8)), X, y).se[-1], rtol=1e-4)
    with pytest.raises(ValueError, match="Expectile: level must be strictly between"):
        page["Expectile"](1.0)
    with pytest.raises(ValueError, match="finite and non-negative for the Geometric family, but row 0"):
        jaxreg.fit(Model(page["Geometric"]()), X, -1 - y)


def test_a_penalty(page):
    X, y, alphas = page["X"], page["y"], np.array([0.2, 0.02])
    expected = jaxreg.fit_many(Model(page["Geometric"](), jaxreg.ElasticNet(1.01 * alphas, 1 / 1.01)), X, y)
    path = jaxreg.path(Model(page["Geometric"](), page["SteadiedLasso"](1.0)), X, y, alphas=alphas)
    one = jaxreg.fit(Model(page["Geometric"](), page["SteadiedLasso"](0.02)), X, y)
    np.testing.assert_allclose(path.fits.params, expected.params, atol=1e-6)
    np.testing.assert_allclose(one.params, expected.params[1], atol=1e-6)


def test_mistakes_in_a_family_are_named(page):
    def variant(**methods):
        return jaxreg.extend.pytree(type("Mine", (page["Geometric"],), methods))()

    loss = page["Geometric"].loss
    for message, family in {
        "0 where y is the mean": variant(loss=lambda *given: loss(*given) + 1),
        "off by a factor": variant(loss=lambda *given: 2 * loss(*given)),
        "the variance of": variant(draw=jaxreg.Poisson.draw),
    }.items():
        with pytest.raises(ValueError, match=message):
            jaxreg.extend.check_distribution(family)
    for family in (jaxreg.Gaussian(), jaxreg.Binomial("probit"), jaxreg.Poisson(), jaxreg.Gamma(), jaxreg.Tweedie()):
        jaxreg.extend.check_distribution(family)
    with pytest.raises(ValueError, match="Bare needs the decorator"):
        Model(type("Bare", (page["Geometric"],), {})())
