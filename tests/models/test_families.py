"""The further GLM families, their links, and users' own losses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from oracle import CASES, optimality
from scipy import optimize, stats
from support import assert_same_fit, failure, simulate

import jaxreg
from jaxreg import Custom, Gamma, InverseGaussian, Model, NegativeBinomial, Poisson, Status, Tweedie, fit, fit_many

PEER_LINKS = {"identity": "Identity", "inverse": "InversePower", "sqrt": "Sqrt"}
COUNTS = Model(NegativeBinomial())


@pytest.mark.filterwarnings("ignore:The .* link function does not respect")
@pytest.mark.parametrize(
    ("family", "peer"),
    [
        (Gamma("sqrt"), lambda link: sm.families.Gamma(link, check_link=False)),
        (InverseGaussian("inverse"), sm.families.InverseGaussian),
        (InverseGaussian("identity"), sm.families.InverseGaussian),
        (Tweedie(2.5, "sqrt"), lambda link: sm.families.Tweedie(link, 2.5, check_link=False)),
        (NegativeBinomial(4.0, "identity"), lambda link: sm.families.NegativeBinomial(link, 0.25)),
    ],
    ids=lambda value: getattr(value, "label", ""),
)
def test_links_with_an_edge_match_statsmodels(family, peer):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        X = rng.uniform(0, 2, (100, 2))
        y = rng.gamma(3, (0.3 + X @ [2, 1]) / 3)
        result = fit(Model(family), X, y)
        glm = sm.GLM(y, sm.add_constant(X), peer(getattr(sm.families.links, PEER_LINKS[family.link])()))
        np.testing.assert_allclose(glm.score(result.params, scale=1) / 100, 0, atol=1e-7)
        assert 200 * result.objective == pytest.approx(glm.family.deviance(y, result.predict(X)), rel=1e-9)


def test_a_feasible_start_is_found_without_an_intercept():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 2))
    X[:, 0] = rng.exponential(size=100) ** 2 + 0.01 - X[:, 1]
    y = rng.gamma(5, 1 / X.sum(1) / 5)
    model = Model(Gamma("inverse"), intercept=False)
    assert optimality("gamma-inverse", model, fit(model, X, y), X, y)[0] < 1e-7


def test_gamma_is_indifferent_to_units():
    x = np.linspace(0, 3000, 100)
    y = np.random.default_rng(0).gamma(2, np.exp(1 + x / 1000) / 2)
    for link, unit in [(link, unit) for link in ("log", "inverse") for unit in (1e-8, 1e8, 1e100)]:
        model = Model(Gamma(link))
        np.testing.assert_allclose(
            fit(model, x, y * unit).predict(x), unit * fit(model, x / 1000, y).predict(x / 1000), 1e-7
        )


def test_a_group_of_zeros_is_separated_or_on_the_boundary():
    x, y = [0, 0, 0, 1, 1, 1], [2, 9, 1, 0, 0, 0]
    for family in (Tweedie(1.5), NegativeBinomial()):
        assert "(x0 to -inf)" in str(failure(Model(family), x, y))
        assert failure(Model(family), x, np.zeros(6)).status is Status.SEPARATED
    for family in (Tweedie(1.5, "sqrt"), NegativeBinomial(4.0, "identity")):
        assert failure(Model(family), x, y).status is Status.BOUNDARY
    with pytest.raises(ValueError, match="positive for the Gamma family, but row 3 is 0"):
        fit(Model(Gamma()), x, y)


def test_theta_maximises_the_likelihood():
    rng = np.random.default_rng(0)
    x = rng.normal(size=120)
    for theta, level in [(0.05, 3), (0.7, 0.5), (3, 10), (40, 50), (1.5, 1e6), (3e3, 1e4)]:
        y = rng.poisson(rng.gamma(theta, level * np.exp(0.5 * x) / theta))
        result = fit(COUNTS, x, y)
        mean = result.predict(x)

        def deviance(log_theta, y=y, mean=mean):
            return -stats.nbinom.logpmf(y, np.exp(log_theta), 1 / (1 + mean * np.exp(-log_theta))).sum()

        assert result.theta == pytest.approx(np.exp(optimize.brent(deviance, brack=(-4, -3))), rel=1e-4)
        assert optimality("negative-binomial", COUNTS, result, x[:, None], y)[0] < 1e-8 * max(theta, 1)
        assert_same_fit(fit(Model(NegativeBinomial(result.theta)), x, y), result, x[:, None], 2e-8)


def test_counts_that_vary_less_than_poissons_give_the_poisson_fit():
    X, Y = simulate("negative-binomial", batch=(3,))
    Y[1], Y[2, 0] = np.random.default_rng(0).binomial(6, 0.5, 120), np.nan
    fits, poisson = fit_many(COUNTS, X, Y), fit(Model(Poisson()), X, Y[1])
    np.testing.assert_allclose(fits.theta, [fit(COUNTS, X, Y[0]).theta, np.inf, np.nan], rtol=1e-6)
    for result in (fits[1], fit(COUNTS, X, Y[1]), fit(Model(NegativeBinomial(np.inf)), X, Y[1])):
        assert result.theta == np.inf
        assert_same_fit(result, poisson, X, 1e-6)
        assert result.objective == pytest.approx(poisson.objective, rel=1e-9)


def test_a_batch_of_powers():
    X, y = simulate("gamma")
    fits = fit_many(Model(Tweedie([1, 2, 3])), X, y)
    for member, family in zip(fits, (Poisson(), Gamma(), InverseGaussian()), strict=True):
        assert_same_fit(member, fit(Model(family), X, y), X, 1e-6)


def test_a_custom_loss_equals_the_family_that_it_copies():
    X, y = simulate("binomial")
    logistic = Model(Custom(optax.losses.sigmoid_binary_cross_entropy))
    assert_same_fit(fit(logistic, X, y), fit(Model(jaxreg.Binomial()), X, y), X, 2e-8)
    assert failure(logistic, X, X[:, 0] > 0).status is Status.SEPARATED

    X, y = simulate("poisson")
    counts, huber = Custom(lambda eta, y: jnp.exp(eta) - y * eta), Custom(optax.losses.huber_loss)
    for unit in (1e-6, 1, 1e6):
        assert_same_fit(fit(Model(counts), X, y * unit), fit(Model(Poisson()), X, y * unit), X, 2e-8)
    X, y = simulate("huber")
    for unit in (1e-6, 1, 100):
        assert_same_fit(
            fit(Model(huber), X, y * unit + 1e3 * unit),
            fit(Model(jaxreg.Huber(1.0)), X, y * unit + 1e3 * unit),
            X,
            1e-7,
        )
    with pytest.raises(ValueError, match="one number for each row"):
        fit(Model(Custom(lambda eta, y: jnp.stack([eta, y]))), X, y)


def test_a_custom_loss_takes_mapped_params(x64):
    X, y = simulate("gaussian")

    def expectile(prediction, target, params):
        return jnp.where(target > prediction, params[0], params[1]) * (prediction - target) ** 2

    sides = np.array([[1.0, 1], [9, 1]])
    fits = jax.jit(jax.vmap(lambda params: fit(Model(Custom(expectile, params)), X, y)))(sides)
    assert_same_fit(fits[0], fit(Model(), X, y), X, 1e-6)
    residual = y - np.asarray(fits.predict(X)[1])
    np.testing.assert_allclose(np.where(residual > 0, 9, 1) * residual @ (X / X.std(0)) / 120, 0, atol=1e-5)
    np.testing.assert_allclose(fits.score(X, y), fits.objective, rtol=1e-9)


def test_an_exponential_family_gets_its_moments_by_differentiation():
    X, y = simulate("gamma-inverse")
    exponential = jaxreg.ExponentialFamily(lambda eta: -jnp.log(-eta))
    result = fit(Model(exponential), X, y)
    np.testing.assert_allclose(result.predict(X), fit(Model(Gamma("inverse")), X, y).predict(X), rtol=1e-7)
    np.testing.assert_allclose([exponential.mean(-4.0), exponential.variance(-4.0)], [1 / 4, 1 / 16])


@pytest.mark.parametrize("name", ["tweedie", "negative-binomial", "quantile", "huber", "custom"])
def test_replicates_with_their_own_designs(name):
    X, Y = simulate(name, n=128, batch=(8,), own_design=True)
    model, weights = Model(CASES[name].family), np.arange(128) % 3

    def sample(key):
        which = jax.random.randint(key, (), 0, 8)
        return jnp.asarray(X)[which], jnp.asarray(Y)[which]

    with jax.enable_x64(True):
        split = jaxreg.bias_variance(model, sample, X[0, :5], np.ones(5), n_replicates=8, weights=weights)
        draws = [map(np.array, sample(jax.random.fold_in(jax.random.key(0), i))) for i in range(8)]
    predictions = [fit(model, *data, weights=weights).predict(X[0, :5]) for data in draws]
    np.testing.assert_allclose(split.variance, np.var(predictions, 0, ddof=1), rtol=1e-5)


def test_counts_over_many_orders_of_magnitude():
    model = Model(NegativeBinomial(2.0))
    for seed in range(40):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(30, 3))
        y = rng.negative_binomial(2, 2 / (2 + np.exp(4 + X @ [3, -3.5, 0.5])))
        assert fit(model, X, y).coef == pytest.approx(fit(model, X, y, start=[4, 3, -3.5, 0.5]).coef, abs=1e-7)
    assert failure(COUNTS, np.arange(9) < 3, [0, 0, 0, 20, 35, 11, 90, 5, 140]).status is Status.SEPARATED
