"""Worlds, sweeps, deviances and other learners in `bias_variance`."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support import compilations

import jaxreg
from jaxreg import Model, Polynomial, World, bias_variance, fit, worlds

WAVE = World(lambda x: jnp.sin(3 * x), worlds.uniform(40), noise=lambda x: 0.1 + x * x)
GRID = np.linspace(-1, 1, 30)


def replicate(world, i):
    return (np.array(part, float) for part in world(jax.random.fold_in(jax.random.key(0), i)))


def test_monte_carlo_errors_are_the_spread_between_runs():
    world = dataclasses.replace(WAVE, design=GRID, law=worlds.laplace)
    splits = [bias_variance(Model(), world, GRID[::6], n_replicates=200, key=key) for key in range(80)]
    np.testing.assert_allclose(splits[0].noise, 0.1 + GRID[::6] ** 2)
    for name in ("bias2", "variance", "error"):
        for results in (splits, [split.average for split in splits]):
            values, errors = (np.array([getattr(each, name + end) for each in results]) for end in ("", "_se"))
            np.testing.assert_allclose(np.sqrt(np.square(errors).mean(0)), values.std(0), rtol=0.25)


@pytest.mark.parametrize("model", [Model(), Model(penalty=jaxreg.L2(0.01))])
def test_a_sweep_over_degrees_equals_single_fits_and_compiles_once(model):
    bias_variance(model, WAVE, degrees=[12], n_replicates=64)
    with compilations() as names:
        sweep = bias_variance(model, WAVE, degrees=range(13), n_replicates=64)
    assert names == []
    for degree in (0, 1, 5, 12):
        for i in (0, 63):
            own = fit(dataclasses.replace(model, features=Polynomial(degree)), *replicate(WAVE, i))
            np.testing.assert_allclose(sweep[degree].fits[i].params, own.params, atol=1e-6 * abs(own.params).max())
            assert sweep[degree].fits[i].objective == pytest.approx(own.objective, rel=1e-6)
    np.testing.assert_allclose(sweep.average.error, (sweep.bias2 + sweep.variance + sweep.noise).mean(1))
    assert 2 < sweep.best < 7
    assert "<- least" in str(pickle.loads(pickle.dumps(sweep)))
    assert list(sweep.to_frame().degree) == list(range(13))


def test_a_degree_that_the_data_cannot_determine():
    world = World(jnp.cos, lambda key: jax.random.randint(key, (12,), 0, 5), noise=0.1)
    sweep = bias_variance(Model(), world, [0, 1, 2, 3, 4], degrees=[2, 4], n_replicates=64)
    assert 0 < sweep[1].n_undetermined.max() < 20
    for i in range(64):
        own = fit(Model(features=Polynomial(4)), *replicate(world, i))
        np.testing.assert_allclose(sweep[1].fits[i].predict([0, 2, 4]), own.predict([0, 2, 4]), atol=1e-6)


def test_sweeps_over_alpha_and_size_have_their_closed_forms():
    world = World(lambda X: X.sum(1), worlds.normal(60, 3), noise=4, law=worlds.student(9))
    curve = bias_variance(Model(), world, np.ones((1, 3)), sizes=[15, 30, 60], n_replicates=8000)
    expected = 4 * (1 / curve.values + (3 + 3 / curve.values) / (curve.values - 5))
    assert (abs(curve.average.variance - expected) < 4 * curve.average.variance_se).all()

    line = World(lambda x: x, GRID, noise=1)
    ridge = bias_variance(Model(penalty=jaxreg.L2(1)), line, [1.0], alphas=[0.1, 1, 10], n_replicates=8000)
    shrink, average = 1 / (1 + ridge.values), ridge.average
    assert (abs(average.bias2 - (1 - shrink) ** 2) < 4 * average.bias2_se).all()
    assert (abs(average.variance - (1 + shrink**2 / GRID.var()) / 30) < 4 * average.variance_se).all()


@pytest.mark.parametrize(
    ("family", "centre", "deviance", "law"),
    [
        (jaxreg.Poisson(), stats.gmean, lambda y, mean: 2 * special.kl_div(y, mean), stats.poisson),
        (jaxreg.Gamma(), stats.hmean, lambda y, m: 2 * (y / m - 1 - np.log(y / m)), lambda m: stats.expon(scale=m)),
    ],
)
def test_the_split_of_a_deviance(family, centre, deviance, law):
    world, x = World(lambda x: 2 + x * x, GRID, family=family), GRID[::10]
    split = bias_variance(Model(family), world, x, loss="deviance", n_replicates=2000)
    each, truth = split.fits.predict(x), 2 + x * x
    np.testing.assert_allclose(split.variance, deviance(centre(each), each).sum(0) / 1999, rtol=1e-9)
    np.testing.assert_allclose(split.bias2, deviance(truth, centre(each)) - split.variance / 2000, rtol=1e-7)
    y = law(truth).rvs((1000, 2000, 3), random_state=0)
    assert (abs(split.noise - deviance(y, truth).mean((0, 1))) < 4 * split.noise_se).all()
    assert (abs(split.error - deviance(y, each).mean((0, 1))) < 4 * split.error_se).all()


def test_other_learners_see_the_same_worlds():
    def line(x, y, x_test):
        slope = jnp.cov(x, y)[0, 1] / x.var(ddof=1)
        return y.mean() + slope * (x_test - x.mean())

    ours, *others = (
        bias_variance(m, WAVE, sizes=[9, 40], n_replicates=60) for m in (Model(), line, LinearRegression())
    )
    for other in others:
        np.testing.assert_allclose([other.bias2, other.variance], [ours.bias2, ours.variance], atol=1e-5)
    tree = bias_variance(DecisionTreeRegressor(), WAVE, n_replicates=200).average
    assert tree.variance == pytest.approx(tree.noise, rel=0.15)  # it repeats a neighbour's noise
    assert abs(tree.bias2) < 0.01


def test_classes():
    world = World(
        lambda x: jax.nn.softmax(jnp.outer(x, jnp.arange(3.0))), worlds.uniform(128), family=jaxreg.Multinomial(3)
    )
    split = bias_variance(Model(jaxreg.Multinomial(3)), world, loss="deviance", n_replicates=256)
    entropy = 2 * stats.entropy(split.mean_test, axis=1).mean()
    assert abs(split.average.noise - entropy) < 4 * split.average.noise_se
    assert split.average.variance == pytest.approx(4 / 128, rel=0.2)  # the free coefficients, over n
    tree = bias_variance(DecisionTreeClassifier(), world, n_replicates=100)
    assert tree.variance.shape == (200, 3)
    assert tree.average.variance == pytest.approx(tree.average.noise, rel=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bias_variance(Model(), WAVE, degrees=[1], sizes=[5]), "one of"),
        (lambda: bias_variance(Model(), WAVE, sizes=[41]), "at most the 40"),
        (lambda: bias_variance(Model(), WAVE, alphas=[1]), "with a penalty"),
        (lambda: bias_variance(LinearRegression(), WAVE, loss="deviance"), "needs a family"),
        (lambda: bias_variance(lambda X, y, X_test: y, WAVE), "mean_test's shape"),
        (lambda: bias_variance(lambda X, y, X_test: np.polyfit(X, y, 1), WAVE), "written in JAX"),
        (lambda: bias_variance(Model(), lambda key: WAVE(key)), "needs X_test"),
        (lambda: bias_variance(Model(), World(jnp.sin, GRID, family=jaxreg.Poisson())), "no Poisson has the mean"),
        (lambda: bias_variance(Model(), World(lambda x: x + 1e8, GRID, noise=1)), "lost in the rounding"),
        (lambda: bias_variance(Model(), WAVE, offset=1, offset_test=1), "draws no offsets"),
        (
            lambda: bias_variance(Model(), World(jnp.sin, lambda _: np.random.default_rng().random(9), noise=1)),
            "another X",
        ),
        (lambda: World(jnp.sin, GRID), "either noise"),
        (lambda: World(jnp.sin, GRID, family=jaxreg.NegativeBinomial()), "known numbers"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_size_is_a_random_subset_of_a_fixed_design():
    split = bias_variance(Model(), World(lambda x: 3 * x**2, GRID, noise=1e-4), sizes=[10], n_replicates=8000)[0]
    subsets = np.random.default_rng(0).permuted(np.tile(GRID, (8000, 1)), axis=1)[:, :10]
    expected = np.var([np.polyval(np.polyfit(x, 3 * x**2, 1), GRID) for x in subsets], 0).mean()
    assert abs(split.average.variance - expected) < 6 * split.average.variance_se
