"""Deviances and likelihoods whose textbook formulas cancel, against 60-digit arithmetic."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import optax
import pytest
from test_losses import PAIRED

import jaxreg
from jaxreg import Model, losses

pytestmark = pytest.mark.usefixtures("x64")

MEANS = {
    "log": mp.exp,
    "identity": lambda eta: eta,
    "sqrt": lambda eta: eta * eta,
    "inverse": lambda eta: 1 / eta,
    "logit": lambda eta: 1 / (1 + mp.exp(-eta)),
    "probit": mp.ncdf,
    "cloglog": lambda eta: -mp.expm1(-mp.exp(eta)),
}
GAPS = np.array([1e-7, 1e-5, 1e-3, 0.0109, 0.0112, 0.13, 0.14, 0.3, 0.9])
GAPS = np.concatenate([GAPS, -GAPS])


@pytest.fixture(autouse=True)
def many_digits():
    with mp.workdps(60):
        yield


def half_deviance(family, eta, y):
    mean, y = MEANS[family.link](mp.mpf(float(eta))), mp.mpf(float(y))
    if isinstance(family, jaxreg.Poisson):
        return y * mp.log(y / mean) - y + mean
    if isinstance(family, jaxreg.Binomial):
        return y * mp.log(y / mean) + (1 - y) * mp.log((1 - y) / (1 - mean))
    if isinstance(family, jaxreg.NegativeBinomial):
        return y * mp.log(y / mean) - (y + family.theta) * mp.log((y + family.theta) / (mean + family.theta))
    if isinstance(family, jaxreg.Gamma):
        return y / mean - 1 - mp.log(y / mean)
    a, b = 2 - mp.mpf(family.power), 1 - mp.mpf(family.power)
    return y**a / (a * b) - y * mean**b / b + mean**a / a


def name(value):
    return getattr(value, "label", None)


@pytest.mark.parametrize(
    ("family", "size"),
    [
        *((jaxreg.Poisson(link), 1e14) for link in ("log", "identity", "sqrt")),
        *((jaxreg.NegativeBinomial(theta), 1e14) for theta in (0.5, 1e6, 1e14, 1e20)),
        (jaxreg.NegativeBinomial(3.0, "sqrt"), 7.0),
        *((jaxreg.Tweedie(power), 1e14) for power in (1.001, 1.5, 3.5)),
        *((jaxreg.Gamma(link), 3e5) for link in ("log", "inverse")),
        *((jaxreg.Binomial(link), size) for link in jaxreg.Binomial.links for size in (0.3, 1e-12)),
        (jaxreg.Binomial(), 0.5),
    ],
    ids=name,
)
def test_a_loss_keeps_its_digits_near_the_response(family, size):
    y = np.full(len(GAPS), size)
    eta = family.functions.eta(jnp.asarray(y * (1 + GAPS)))
    expected = np.array([half_deviance(family, *row) for row in zip(eta, y, strict=True)], float)
    # A rounding error in the log of the mean moves the loss by twice that error over the gap.
    allowed = 2e-10 + 8 * np.finfo(float).eps * max(abs(np.log(size)), 1) / abs(GAPS)
    np.testing.assert_array_less(abs(jax.jit(family.loss)(eta, y) / expected - 1), allowed)


def test_large_counts_in_float32():
    y = jnp.full(len(GAPS), 1e6, jnp.float32)
    eta = jnp.log(y * (1 + GAPS)).astype(jnp.float32)
    expected = np.array([2 * half_deviance(jaxreg.Poisson(), *row) for row in zip(eta, y, strict=True)], float)
    wide = abs(GAPS) >= 1e-3
    np.testing.assert_allclose(losses.poisson_deviance(eta, y)[wide], expected[wide], rtol=5e-4)


def log_density(family, mean, y, weight, dispersion):
    if isinstance(family, jaxreg.Poisson):
        return y * mp.log(mean) - mean - mp.loggamma(y + 1)
    if isinstance(family, jaxreg.Binomial):
        won, lost = weight * y, weight * (1 - y)
        ways = mp.loggamma(weight + 1) - mp.loggamma(won + 1) - mp.loggamma(lost + 1)
        return ways + won * mp.log(mean) + lost * mp.log(1 - mean)
    if isinstance(family, jaxreg.Gamma):
        shape = 1 / dispersion
        return shape * (mp.log(shape * y / mean) - y / mean) - mp.log(y) - mp.loggamma(shape)
    theta = mp.mpf(family.theta)
    ways = mp.loggamma(y + theta) - mp.loggamma(theta) - mp.loggamma(y + 1)
    return ways + y * mp.log(mean / (mean + theta)) + theta * mp.log(theta / (mean + theta))


@pytest.mark.parametrize(
    "family", [jaxreg.Poisson(), jaxreg.NegativeBinomial(1e15), jaxreg.Gamma(), jaxreg.Binomial()], ids=name
)
def test_the_deviance_and_the_likelihood_of_very_large_counts(family):
    rng, proportions = np.random.default_rng(0), isinstance(family, jaxreg.Binomial)
    x = rng.normal(size=40)
    counts = np.round(1e14 * np.exp(0.1 * x) + 1e7 * rng.normal(size=40))
    weights = np.full(40, 4e14 if proportions else 1.0)
    y = 1 / (1 + 3e14 / counts) if proportions else counts
    table = jaxreg.infer(Model(family), x, y, weights=weights)
    eta = table.fit.predict(x, scale="link")
    deviance = 2 * weights[0] * sum(half_deviance(family, *row) for row in zip(eta, y, strict=True))
    means = [MEANS[family.link](mp.mpf(each)) for each in eta]
    rows = zip(means, map(mp.mpf, y), map(mp.mpf, weights), strict=True)
    assert table.deviance == pytest.approx(float(deviance), rel=1e-6, abs=0)
    assert table.fit.objective == pytest.approx(float(deviance) / 2 / weights.sum(), rel=1e-6, abs=0)
    assert table.loglik == pytest.approx(float(sum(log_density(family, *row, deviance / 40) for row in rows)), abs=1e-4)


def test_half_precision():
    assert losses.squared(jnp.bfloat16(1000), jnp.float32(1001.5)) == 1.125
    expected = float(2 * half_deviance(jaxreg.Poisson(), 7, 1100))
    assert losses.poisson_deviance(jnp.bfloat16(7), jnp.float32(1100)) == pytest.approx(expected, rel=1e-4)
    for half in (jnp.bfloat16, jnp.float16):
        assert float(losses.poisson_deviance(half(7), 1100)) == pytest.approx(expected, rel=float(jnp.finfo(half).eps))


@pytest.mark.parametrize("name", [*PAIRED, "softmax"])
def test_arguments_are_promoted_as_in_optax(name):
    loss = PAIRED.get(name, losses.softmax_cross_entropy)
    for dtypes in [("bfloat16", "float32"), ("float16", "bfloat16"), ("float32", "float64"), ("float16", "int32")]:
        pair = [jnp.ones(3, dtype) for dtype in dtypes]
        with jax.numpy_dtype_promotion("strict"):
            assert jax.eval_shape(loss, *pair).dtype == jax.eval_shape(loss, *pair[::-1]).dtype
        assert jax.eval_shape(loss, *pair).dtype == optax.l2_loss(*pair).dtype


@pytest.mark.parametrize("name", PAIRED)
def test_a_masked_target_leaves_no_gradient(name):
    target, prediction = jnp.array([0.5, jnp.nan, jnp.inf, -1]), jnp.array([0.2, 0.3, 0.4, 0.5])

    def masked(prediction, target):
        return jnp.where(jnp.arange(4) == 0, PAIRED[name](prediction, target), 0).sum()

    expected = np.outer(jax.grad(PAIRED[name], (0, 1))(0.2, 0.5), [1, 0, 0, 0])
    np.testing.assert_allclose(jax.grad(masked, (0, 1))(prediction, target), expected, rtol=1e-14)
    assert np.isnan(PAIRED[name](prediction, target)[1])


@pytest.mark.parametrize("target", [[1, -1, 3], [[0, 1, 0], [np.nan] * 3, [0, np.inf, 0]]])
def test_a_masked_label_leaves_no_gradient(target):
    def masked(logits):
        return jnp.where(jnp.arange(3) == 0, losses.softmax_cross_entropy(logits, jnp.array(target)), 0).sum()

    np.testing.assert_allclose(jax.grad(masked)(jnp.zeros((3, 3))), [[1 / 3, -2 / 3, 1 / 3], [0] * 3, [0] * 3])
