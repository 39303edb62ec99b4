"""Every family again, in NumPy and from the textbook, and the optimality conditions that follow."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special, stats

import jaxreg

LINKS = {  # the mean, and its slope
    "identity": (lambda eta: eta, np.ones_like),
    "log": (np.exp, np.exp),
    "logit": (special.expit, stats.logistic.pdf),
    "probit": (stats.norm.cdf, stats.norm.pdf),
    "cloglog": (stats.gumbel_l.cdf, stats.gumbel_l.pdf),
    "inverse": (lambda eta: 1 / eta, lambda eta: -1 / eta**2),
    "sqrt": (np.square, lambda eta: 2 * eta),
}


class Case(NamedTuple):
    family: jaxreg.Gaussian
    draw: Callable  # from a generator and a linear predictor to y
    terms: Callable  # from the linear predictor, y and the fit to each row's loss and slope


def glm(family, draw, variance, half_deviance):
    mean_of, stretch = LINKS[family.link]
    # Under a link with an edge, the linear predictor is moved well inside.
    moved = (lambda eta: eta) if np.isinf(family.eta_range).all() else (lambda eta: 6 + eta)

    def terms(eta, y, fit):
        mean = mean_of(eta)
        return half_deviance(mean, y, fit), (mean - y) / variance(mean, fit) * stretch(eta)

    return Case(family, lambda rng, eta: draw(rng, mean_of(moved(eta))), terms)


def binomial(link):
    def half_deviance(mean, y, _):
        return special.rel_entr(y, mean) + special.rel_entr(1 - y, 1 - mean)

    family = jaxreg.Binomial(link)
    return glm(family, lambda rng, mean: rng.binomial(1, mean), lambda mean, _: mean * (1 - mean), half_deviance)


def power(family, p, draw):
    def half_deviance(mean, y, _):
        if p in (1, 2):
            return special.kl_div(y, mean) if p == 1 else y / mean - 1 - np.log(y / mean)
        return y ** (2 - p) / (1 - p) / (2 - p) - y * mean ** (1 - p) / (1 - p) + mean ** (2 - p) / (2 - p)

    return glm(family, draw, lambda mean, _: mean**p, half_deviance)


def negative_binomial(family):
    def half_deviance(mean, y, fit):
        if np.isinf(fit.theta):
            return special.kl_div(y, mean)
        return special.rel_entr(y, mean) - special.rel_entr(y + fit.theta, mean + fit.theta)

    return glm(
        family, lambda rng, mean: rng.poisson(gamma(rng, mean)), lambda m, fit: m + m * m / fit.theta, half_deviance
    )


def gamma(rng, mean):
    return rng.gamma(2, mean / 2)


def heavy_tailed(rng, eta):
    return eta + rng.standard_t(3, eta.shape)


def pinball(eta, y, fit):
    slope = (eta > y) - fit.family.tau
    return slope * (eta - y), slope


def huber(eta, y, fit):
    if fit.family.delta is not None:
        return special.huber(fit.family.delta, eta - y), np.clip(eta - y, -fit.family.delta, fit.family.delta)
    r, epsilon = (eta - y) / fit.scale, fit.family.epsilon
    return fit.scale * (0.5 + special.huber(epsilon, r)), np.clip(r, -epsilon, epsilon)


def softmax(eta, y, _):
    observed = np.eye(3)[y.astype(int)]
    return -(observed * special.log_softmax(eta, 1)).sum(1), special.softmax(eta, 1) - observed


def three_classes(rng, eta):
    return (eta[..., None] * [1, 0, -1.5] + rng.gumbel(size=(*eta.shape, 3))).argmax(-1)


def pseudo_huber(prediction, target, width):
    return jnp.hypot(prediction - target, width)


def binomial_partition(eta, params):
    return params["trials"] * jax.nn.softplus(eta)


CASES = {
    "gaussian": glm(jaxreg.Gaussian(), lambda rng, m: rng.normal(m), lambda *_: 1, lambda m, y, _: (m - y) ** 2 / 2),
    "binomial": binomial("logit"),
    "probit": binomial("probit"),
    "poisson": power(jaxreg.Poisson(), 1, lambda rng, mean: rng.poisson(mean)),
    "gamma": power(jaxreg.Gamma(), 2, gamma),
    "gamma-inverse": power(jaxreg.Gamma("inverse"), 2, gamma),
    "gamma-identity": power(jaxreg.Gamma("identity"), 2, gamma),
    "inverse-gaussian": power(jaxreg.InverseGaussian(), 3, lambda rng, mean: rng.wald(mean, 4)),
    "tweedie": power(jaxreg.Tweedie(1.5), 1.5, lambda rng, mean: rng.gamma(rng.poisson(mean**0.5), mean**0.5)),
    "negative-binomial": negative_binomial(jaxreg.NegativeBinomial()),
    "negative-binomial-sqrt": negative_binomial(jaxreg.NegativeBinomial(2.0, link="sqrt")),
    "multinomial": Case(jaxreg.Multinomial(3), three_classes, softmax),
    "quantile": Case(jaxreg.Quantile(0.71), heavy_tailed, pinball),
    "smooth-quantile": Case(
        jaxreg.SmoothQuantile(0.71, 0.1),
        heavy_tailed,
        lambda eta, y, _: (
            0.71 * (y - eta) + 0.1 * np.logaddexp(0, (eta - y) / 0.1),
            special.expit((eta - y) / 0.1) - 0.71,
        ),
    ),
    "huber": Case(jaxreg.Huber(), heavy_tailed, huber),
    "huber-fixed": Case(jaxreg.Huber(0.8), heavy_tailed, huber),
    "custom": Case(
        jaxreg.Custom(pseudo_huber, 0.7),
        heavy_tailed,
        lambda eta, y, _: (np.hypot(eta - y, 0.7), (eta - y) / np.hypot(eta - y, 0.7)),
    ),
    "exponential-family": Case(
        jaxreg.ExponentialFamily(binomial_partition, {"trials": 5}),
        lambda rng, eta: rng.binomial(5, special.expit(eta)),
        lambda eta, y, _: (5 * np.logaddexp(0, eta) - y * eta, 5 * special.expit(eta) - y),
    ),
}


def optimality(name, model, fit, X, y, weights=None, offset=0.0):
    """The least violation of the optimality conditions, on standardised columns; and the objective."""
    share = np.ones(len(y)) / len(y) if weights is None else weights / weights.sum()
    eta = X @ fit.coef.T + fit.intercept + offset
    loss, slope = CASES[name].terms(eta, y, fit)
    spread = np.sqrt(share @ (X - share @ X) ** 2)
    design = np.column_stack([np.ones((len(y), int(model.intercept))), (X - model.intercept * (share @ X)) / spread])
    coef, free = np.atleast_2d(fit.coef), []

    def add_freedom(direction, low, high):
        """A multiple of this, within limits, may be added to the gradient."""
        free.append((direction.ravel(), low, high))

    if name == "quantile":
        for row in np.flatnonzero((abs(eta - y) < 1e-7) & (share > 0)):
            add_freedom(share[row] * design[row], -fit.family.tau, 1 - fit.family.tau)
            slope[row] = 0
    gradient = np.atleast_2d(slope.T * share) @ design
    slopes, penalty = gradient[:, int(model.intercept) :], model.penalty

    unit = spread if model.standardize else np.ones_like(spread)
    l1, l2 = (strength or 0.0 for strength in penalty.strengths()) if penalty else (0.0, 0.0)
    factor = 1.0 if penalty is None or penalty.factor is None else penalty.factor
    l1, l2 = l1 * factor * unit, l2 * factor * unit**2
    slopes += l2 * coef / spread
    objective = share @ loss + np.sum(l2 * coef**2 / 2)
    if isinstance(penalty, jaxreg.GroupLasso):
        for group in (np.equal(penalty.groups, label) for label in set(penalty.groups)):
            scaled = l1[group] * group.sum() ** 0.5
            if norm := np.linalg.norm(scaled * coef[:, group]):
                slopes[:, group] += scaled**2 * coef[:, group] / norm / spread[group]
            else:
                slopes[:, group] *= max(1 - 1 / np.linalg.norm(slopes[:, group] * spread[group] / scaled), 0)
            objective += norm
    else:
        slopes += l1 * np.sign(coef) / spread
        objective += np.sum(l1 * abs(coef))
        lower, upper = model.bounds or (-np.inf, np.inf)
        assert ((lower <= coef) & (coef <= upper)).all()
        kink = np.where(coef == 0, l1 / spread, 0)
        lows, highs = np.where(coef == lower, -np.inf, -kink), np.where(coef == upper, np.inf, kink)
        for place in zip(*np.nonzero(lows < highs), strict=True):
            direction = np.zeros_like(gradient)
            direction[place[0], place[1] + model.intercept] = 1
            add_freedom(direction, lows[place], highs[place])

    if free:
        directions, lows, highs = map(np.array, zip(*free, strict=True))
        gradient = optimize.lsq_linear(directions.T, -gradient.ravel(), (lows, highs), method="bvls", tol=1e-14).fun
    return max(abs(gradient).max(), nuisance_violation(name, fit, eta, y, share, slope)), objective


def nuisance_violation(name, fit, eta, y, share, slope):
    if name == "huber":
        return abs(share @ slope**2 - 1)
    if name != "negative-binomial":
        return 0
    theta, mean = fit.theta, np.exp(eta)
    if np.isinf(theta):
        return max(share @ ((y - mean) ** 2 - y), 0)
    score = special.digamma(y + theta) - special.digamma(theta) - np.log1p(mean / theta) + (mean - y) / (mean + theta)
    return abs(theta * share @ score)
