import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from jaxreg import losses
from jaxreg.linalg import elementary

pytestmark = pytest.mark.usefixtures("x64")

PAIRED = {
    "squared": losses.squared,
    "cross_entropy": losses.cross_entropy,
    "poisson": losses.poisson_deviance,
    "gamma": losses.gamma_deviance,
    "tweedie": lambda prediction, target: losses.tweedie_deviance(prediction, target, 1.5),
    "pinball": lambda prediction, target: losses.pinball(prediction, target, 0.8),
    "huber": lambda prediction, target: losses.huber(prediction, target, 0.7),
}


def derivatives(loss, prediction, *others):
    """The value, slope and curvature."""
    functions = (loss, jax.grad(loss), jax.grad(jax.grad(loss)))
    return [float(function(prediction, *others)) for function in functions]


@pytest.mark.parametrize("name", PAIRED)
def test_derivatives_match_finite_differences(name):
    rng, loss, h = np.random.default_rng(0), PAIRED[name], 1e-5
    prediction, target = rng.normal(size=50), rng.uniform(0.1, 0.9, 50)
    slope = jax.vmap(jax.grad(loss))
    for function, derivative in [(loss, slope), (slope, jax.vmap(jax.grad(jax.grad(loss))))]:
        difference = (function(prediction + h, target) - function(prediction - h, target)) / (2 * h)
        np.testing.assert_allclose(derivative(prediction, target), difference, rtol=1e-6, atol=1e-8)
    difference = (loss(prediction, target + h) - loss(prediction, target - h)) / (2 * h)
    np.testing.assert_allclose(jax.vmap(jax.grad(loss, 1))(prediction, target), difference, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", PAIRED)
def test_shapes_must_match_and_the_dtype_is_kept(name):
    with pytest.raises(ValueError, match=r"shape \(3,\) but target has shape \(3, 1\)"):
        PAIRED[name](jnp.zeros(3), jnp.ones((3, 1)))
    with jax.numpy_dtype_promotion("strict"):
        result = PAIRED[name](jnp.zeros((2, 3), jnp.float32), jnp.ones((2, 3), int))
    assert (result.shape, result.dtype) == ((2, 3), jnp.float32)


@pytest.mark.parametrize("power", [1, 1.001, 1.5, 1.999, 2, 2.5, 3])
def test_deviances_match_scikit_learn(power):
    rng = np.random.default_rng(1)
    eta, y = rng.normal(size=40), rng.gamma(2, size=40) * (np.arange(40) >= 5 * (power < 2))
    expected = metrics.mean_tweedie_deviance(y, np.exp(eta), power=power)
    assert losses.tweedie_deviance(eta, y, power).mean() == pytest.approx(expected, rel=1e-10)
    if named := {1: losses.poisson_deviance, 2: losses.gamma_deviance}.get(power):
        assert named(eta, y).mean() == pytest.approx(expected, rel=1e-13)


def test_tweedie_is_differentiable_in_its_power_at_the_named_families():
    for power in (1.0, 2.0):
        above, below = (float(losses.tweedie_deviance(0.3, 2.5, power + h)) for h in (1e-5, -1e-5))
        assert jax.grad(losses.tweedie_deviance, 2)(0.3, 2.5, power) == pytest.approx((above - below) / 2e-5, rel=1e-7)


@pytest.mark.parametrize("logit", [0.0, 1e-9, 3.0, -3.0, 40.0, -40.0, 700.0, -700.0, 800.0, -800.0])
def test_cross_entropy_at_zero_and_in_the_tails(logit):
    expected = [-special.log_expit(logit), -special.expit(-logit), special.expit(logit) * special.expit(-logit)]
    np.testing.assert_allclose(derivatives(losses.cross_entropy, logit, 1.0), expected, rtol=1e-14)
    np.testing.assert_allclose(
        derivatives(losses.cross_entropy, -logit, 0.0), np.multiply(expected, [1, -1, 1]), rtol=1e-14
    )


def test_cross_entropy_at_infinity_and_in_float32():
    values = losses.cross_entropy(jnp.array([jnp.inf, -jnp.inf, jnp.inf]), jnp.array([1, 0, 0]))
    np.testing.assert_array_equal(values, [0, 0, np.inf])
    assert derivatives(losses.cross_entropy, jnp.float32(-30), 1.0)[2] == pytest.approx(np.exp(-30), rel=1e-5)


def test_a_count_of_zero_has_finite_derivatives():
    np.testing.assert_allclose(derivatives(losses.poisson_deviance, 0.5, 0.0), [2 * np.exp(0.5)] * 3)
    np.testing.assert_allclose(derivatives(PAIRED["tweedie"], 0.5, 0.0), np.exp(0.25) * np.array([4, 2, 1]))
    assert derivatives(losses.poisson_deviance, -800.0, 0.0) == [0, 0, 0]
    assert derivatives(PAIRED["tweedie"], -3000.0, 0.0) == [0, 0, 0]
    assert losses.poisson_deviance(-jnp.inf, 0.0) == 0
    assert jax.grad(jax.grad(losses.poisson_deviance), 1)(0.5, 0.0) == -2


def test_deviances_in_their_linear_tails():
    assert derivatives(losses.poisson_deviance, -800.0, 1.0) == [1598, -2, 0]
    assert derivatives(losses.gamma_deviance, 800.0, 1.0) == [1598, 2, 0]
    assert derivatives(lambda eta: losses.tweedie_deviance(eta, 1.0, 2.0), 800.0) == [1598, 2, 0]


def test_kinks():
    assert derivatives(losses.l1, 0.0) == [0, 0, 0]
    assert derivatives(losses.l1, -2.0) == [2, -1, 0]
    assert derivatives(losses.l2, 0.0) == [0, 0, 1]
    assert derivatives(losses.squared, 1.0, 1.0) == [0, 0, 1]
    assert derivatives(losses.pinball, 1.0, 1.0, 0.9) == [0, 0, 0]
    assert derivatives(losses.pinball, 0.0, 2.0, 0.75) == [1.5, -0.75, 0]
    assert derivatives(losses.pinball, 2.0, 0.0, 0.75) == [0.5, 0.25, 0]
    assert derivatives(losses.huber, 0.0, 0.0, 2.0) == [0, 0, 1]
    assert derivatives(losses.huber, 5.0, 0.0, 2.0) == [8, 2, 0]
    value, slope, curvature = derivatives(losses.huber, 2.0, 0.0, 2.0)
    assert (value, slope) == (2, 2)
    assert 0 <= curvature <= 1


def test_softmax_cross_entropy():
    logits, labels = jnp.array([[0.0, 1.0, -jnp.inf], [800.0, 0.0, -800.0]]), jnp.array([0, 1])
    np.testing.assert_allclose(losses.softmax_cross_entropy(logits, labels), [np.log1p(np.e), 800])
    np.testing.assert_allclose(losses.softmax_cross_entropy(logits, jnp.eye(3)[labels]), [np.log1p(np.e), 800])
    p = special.softmax(np.asarray(logits[0]))
    np.testing.assert_allclose(jax.grad(losses.softmax_cross_entropy)(logits[0], 0), p - [1, 0, 0])
    np.testing.assert_allclose(jax.hessian(losses.softmax_cross_entropy)(logits[0], 0), np.diag(p) - np.outer(p, p))
    assert np.isnan(losses.softmax_cross_entropy(jnp.zeros(3), 3))


def test_the_vectorised_logarithm_matches_numpy():
    rng = np.random.default_rng(2)
    x = np.concatenate(
        [np.exp(rng.uniform(-700, 700, 5000)), 1 + rng.uniform(-0.5, 1, 5000), 1 + np.arange(-9, 9) * 1e-15]
    )
    np.testing.assert_allclose(jax.jit(elementary.log)(x), np.log(x), rtol=5e-16)
    np.testing.assert_array_equal(
        elementary.log(jnp.array([0, jnp.inf, -1, jnp.nan])), [-np.inf, np.inf, np.nan, np.nan]
    )
