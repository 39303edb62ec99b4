"""Seeded datasets with the vices of real ones, and the verdict on a fit to one."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import mpmath
import numpy as np
from extended import LONG, Optimum, Smooth, condition, newton, norm, orthogonalise, simplex
from oracle import CASES, gamma
from scipy import special

import jaxreg
from jaxreg import L2, Firth, Status

VICES = ("code", "tails", "heavy", "weights", "copy", "dummy", "sorted", "steep", "units", "wild")
CODES = (999, -9999, 99999, 999999, 99999999, 2**31 - 1)


class Data(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    vices: tuple


def hostile(kind, seed, n=60, p=4):
    """Each vice is present with probability 0.3. The response is drawn before the codes are put in."""
    rng = np.random.default_rng(seed)
    vices = tuple(vice for vice in VICES if rng.random() < 0.3)
    X, weights = rng.standard_normal((n, p)), np.ones(n)
    if "tails" in vices:
        X[:, rng.integers(p)] = rng.standard_cauchy(n) if rng.random() < 0.5 else rng.lognormal(0, 3, n)
    if "copy" in vices:
        X[:, 1] = X[:, 0] + 10 ** rng.uniform(-7, -1) * X[:, 1]
    if "dummy" in vices:
        X[:, -1] = rng.permutation(n) < rng.integers(1, 6)
    steepness = rng.uniform(3, 15) if "steep" in vices else 1
    eta = np.clip(0.3 + X @ rng.normal(0, 1 / p**0.5, p) * steepness, -kind.reach, kind.reach)
    y = np.asarray(kind.draw(rng, eta), float)
    if "code" in vices:
        for row in rng.integers(n, size=rng.integers(1, 4)):
            X[row, rng.integers(p, size=rng.integers(1, 4))] = rng.choice(CODES)
    if "wild" in vices and kind.unbounded:
        y[rng.integers(n)] = abs(rng.choice(CODES[:4]))
    if "weights" in vices:
        weights = 10 ** rng.uniform(-6, 6, n)
    if "heavy" in vices:
        weights[rng.integers(n)] = weights.max() * 10 ** rng.uniform(3, 10) / (1e6 if "weights" in vices else 1)
    if "units" in vices:
        X = (X + 10 ** rng.uniform(-1, 4, p)) * 10 ** rng.uniform(-6, 6, p)
    order = np.argsort(y if rng.random() < 0.5 else X[:, 0]) if "sorted" in vices else np.arange(n)
    return Data(X[order], y[order], weights[order], vices)


class Kind(NamedTuple):
    """A family, from the textbook."""

    family: jaxreg.Gaussian
    draw: Callable
    derivatives: Callable | None  # from eta, y and the number that the fit estimated, to the loss's first two
    link: Callable = np.positive
    unit: float | None = 1.0  # of eta. None is that of the response, by its median deviation
    reach: float = 30.0  # of the true eta
    unbounded: bool = True
    convex: bool = True


def logistic(eta, y, _):
    up, down = 1 / (1 + np.exp(-eta)), 1 / (1 + np.exp(eta))
    return (1 - y) * up - y * down, up * down


def probit(eta, y, _):
    z = (2 * y - 1) * eta
    mills = (2 / np.pi) ** 0.5 / special.erfcx(-z.astype(float) / 2**0.5)
    return (1 - 2 * y) * mills, np.clip(mills * (z + mills), 0, 1)


def cloglog(eta, y, _):
    rate = np.exp(np.minimum(eta, 700))
    share = np.where(rate > 0, rate / np.expm1(rate), 1)
    return np.where(y == 1, -share, rate), np.where(
        y == 1, np.maximum(share * (rate + share - 1), share * np.minimum(rate, 1) / 2), rate
    )


def power(p):
    """For a variance of `mean**p` under the log link."""

    def derivatives(eta, y, _):
        first, second = np.exp((2 - p) * eta), np.where(y == 0, 0, y * np.exp((1 - p) * eta))
        return first - second, np.maximum((2 - p) * first + (p - 1) * second, first / 50 * (not 1 <= p <= 2))

    return derivatives


def negative_binomial(eta, y, theta):
    mean = np.exp(np.minimum(eta, 5000))
    return (mean - y) / (1 + mean / theta), mean * (1 + y / theta) / (1 + mean / theta) ** 2


def gamma_inverse(eta, y, _):
    return np.where(eta > 0, y - 1 / eta, np.nan), 1 / eta**2


def poisson_identity(eta, y, _):
    return np.where(eta > 0, 1 - y / eta, np.nan), y / eta**2


def huber(eta, y, threshold):
    residual = eta - y
    return np.clip(residual, -threshold, threshold), np.where(
        abs(residual) < threshold, 1, 1e-9 * threshold / abs(residual)
    )


def smooth_quantile(eta, y, _):
    slope, curvature = logistic((eta - y) / 0.1, 0.71, None)
    return slope, np.maximum(curvature / 0.1, 1e-9 / (0.1 + abs(eta - y)))


def pseudo_huber(eta, y, _):
    return (eta - y) / np.hypot(eta - y, 0.7), 0.49 / np.hypot(eta - y, 0.7) ** 3


def known(name, derivatives, link=np.positive, **options):
    return Kind(CASES[name].family, CASES[name].draw, derivatives, link, **options)


BINARY, LOGGED = {"unbounded": False}, {"link": np.log, "reach": 6.0}
KINDS = {
    "gaussian": known("gaussian", lambda eta, y, _: (eta - y, np.ones_like(eta)), unit=None),
    "binomial": known("binomial", logistic, special.logit, **BINARY),
    "probit": known("probit", probit, special.ndtri, **BINARY),
    "cloglog": Kind(
        jaxreg.Binomial("cloglog"), CASES["binomial"].draw, cloglog, lambda m: np.log(-np.log1p(-m)), **BINARY
    ),
    "poisson": known("poisson", power(1), **LOGGED),
    "gamma": known("gamma", power(2), **LOGGED),
    "tweedie": known("tweedie", power(1.5), **LOGGED),
    "inverse-gaussian": known("inverse-gaussian", power(3), **LOGGED, convex=False),
    "negative-binomial": known("negative-binomial", negative_binomial, **LOGGED),
    "gamma-inverse": known("gamma-inverse", gamma_inverse, np.reciprocal, unit=0.0, reach=5.0),
    "poisson-identity": Kind(
        jaxreg.Poisson("identity"), lambda rng, eta: gamma(rng, 6 + eta), poisson_identity, unit=0.0, reach=5.0
    ),
    "multinomial": known("multinomial", None, **BINARY),
    "quantile": known("quantile", None, unit=None),
    "smooth-quantile": known("smooth-quantile", smooth_quantile, unit=None),
    "huber": known("huber", huber, unit=None),
    "huber-fixed": known("huber-fixed", lambda eta, y, _: huber(eta, y, 0.8), unit=None),
    "custom": known("custom", pseudo_huber, unit=None),
    "exponential-family": Kind(jaxreg.ExponentialFamily(jnp.exp), CASES["poisson"].draw, power(1), **LOGGED),
}


def softmax(eta, y):
    chances = np.exp(eta - eta.max(1, keepdims=True))
    chances /= chances.sum(1, keepdims=True)
    identity = np.eye(eta.shape[1])
    others = np.where(identity[y.astype(int)], 0, chances)
    first, second = np.triu_indices(eta.shape[1], 1)
    roots = np.sqrt(chances[:, first] * chances[:, second])[..., None] * (identity[first] - identity[second])
    return others - identity[y.astype(int)] * others.sum(1, keepdims=True), roots


class Reference:
    """One model on the rows of one dataset that count."""

    def __init__(self, kind, model, data):
        counted = data.weights > 0
        self.kind, self.model = kind, model
        X, self.y, self.weights = (np.asarray(part[counted], LONG) for part in data[:3])
        self.design, self.share = np.column_stack([np.ones(len(X), LONG), X]), self.weights / self.weights.sum()
        self.centre = X[0] + self.share @ (X - X[0])
        self.spread = np.sqrt(self.share @ (X - self.centre) ** 2)
        self.unit = np.median(abs(self.y - np.median(self.y))) if kind.unit is None else kind.unit
        self.n_classes = model.family.n_predictors
        penalty = None if isinstance(model.penalty, Firth) else model.penalty
        l1, l2 = (strength or 0.0 for strength in penalty.strengths()) if penalty else (0.0, 0.0)
        scale = np.tile([0, *(self.spread if model.standardize else 1 + 0 * self.spread)], self.n_classes)
        self.l1, self.l2 = l1 * scale, l2 * scale**2

    def solve(self, start=None, number=None):
        """From `start`, which for a convex loss saves time and changes nothing."""
        if start is None:
            start = np.zeros((self.n_classes, self.design.shape[1]))
            start[0, 0] = self.kind.link(float(self.share @ self.y)) * (self.n_classes == 1)
        if isinstance(self.model.family, jaxreg.Quantile):
            return self.by_simplex(0.71 * self.share, 0.29 * self.share, start)
        if number == 0:  # as Huber's scale vanishes, its loss becomes the absolute one
            return self.by_simplex(1.35 * self.share, 1.35 * self.share, start)
        share, l1, groups = self.share, self.l1, ()
        if self.model.family == jaxreg.Huber():
            share, number = share / number, 1.35 * number
        if isinstance(self.model.penalty, jaxreg.GroupLasso):
            places = (
                1 + np.flatnonzero(np.equal(self.model.penalty.groups, own)) for own in set(self.model.penalty.groups)
            )
            groups, l1 = tuple((own, l1[own] * len(own) ** 0.5) for own in places), 0 * l1
        walls = np.where((np.arange(len(l1)) > 0) & (self.model.bounds is not None), np.inf, l1)
        problem = Smooth(lambda eta: self.terms(eta, number), self.design, share, self.l2, l1, walls, groups)
        return newton(problem, start, self.unit)

    def terms(self, eta, number):
        if self.n_classes > 1:
            return softmax(eta, self.y)
        slope, curvature = self.kind.derivatives(eta[:, 0], self.y, number)
        if isinstance(self.model.penalty, Firth):
            leverages = norm(orthogonalise(self.design * np.sqrt(self.weights * curvature)[:, None])[0].T) ** 2
            slope = slope + leverages / self.weights * np.tanh(eta[:, 0] / 2) / 2
            curvature = curvature * (1 + leverages / self.weights)
        return slope[:, None], np.sqrt(curvature)[:, None, None]

    def by_simplex(self, above, below, start):
        if self.l2.any():  # this is no linear program, and has no answer here to be judged by
            return Optimum(start, 1.0, unique=False)
        kinks = np.flatnonzero(self.l1)
        design = np.vstack([self.design, np.eye(len(self.l1))[kinks]])
        parts = (
            np.append(part, extra)
            for part, extra in ((self.y, 0 * kinks), (above, self.l1[kinks]), (below, self.l1[kinks]))
        )
        return simplex(design, *parts, start[0])

    @property
    def condition(self):
        return condition(self.design * np.sqrt(self.share)[:, None])

    def error(self, params, optimum, eps):
        """The greater of the two that the manual bounds, as a multiple of the accuracy."""
        truth = optimum.params - optimum.params.mean(0) * (
            (self.n_classes > 1) & (self.l1 == 0)[: self.design.shape[1]]
        )
        gap, eta = params - truth, self.design @ truth.T
        mean = self.share @ self.y
        with np.errstate(all="ignore"):
            stretch = abs(self.kind.link(float(mean) * (1 - 1e-9)) - self.kind.link(float(mean))) / abs(1e-9 * mean)
        floor = 1e-3 * (stretch * np.sqrt(self.share @ (self.y - mean) ** 2) if self.n_classes == 1 else 1)
        # Where large terms cancel in eta, the coefficients' own last bits move it.
        rounding = 4 * eps * abs(truth)
        level = np.maximum(abs(gap[:, 0] + gap[:, 1:] @ self.centre) - rounding @ np.append(1, abs(self.centre)), 0)
        standard = np.column_stack([level, gap[:, 1:] * self.spread])
        by_coefficient = abs(standard).max() / np.fmax(abs(truth[:, 1:] * self.spread).max(), floor)
        moved = abs(self.design @ gap.T) - abs(self.design) @ rounding.T
        by_row = (moved / ((self.unit or np.median(abs(eta))) + abs(eta))).max()
        return float(max(by_coefficient, by_row / 1000 * (not self.model.family.quadratic)))

    def number_error(self, fit):
        """How far the theta or the scale is from its own equation."""
        eta = self.design @ fit.params
        if isinstance(fit.family, jaxreg.Huber):
            squares = np.where(
                abs(eta - self.y) > 1e-9 * self.unit, np.minimum(((eta - self.y) / fit.scale) ** 2, 1.35**2), 0
            )
            return float(abs(self.share @ squares - 1) if fit.scale > 1e-6 * self.unit else 0)
        if np.isinf(fit.theta):
            return float(max(self.share @ ((self.y - np.exp(eta)) ** 2 - self.y), 0))

        def row_score(theta, y, mean):
            digammas = mpmath.digamma(y + theta) - mpmath.digamma(theta)
            return digammas - mpmath.log1p(mean / theta) + (mean - y) / (mean + theta)

        def score(theta):
            rows = zip(*(part.astype(float) for part in (self.share, self.y, eta)), strict=True)
            return sum(share * row_score(theta, y, mpmath.exp(own)) for share, y, own in rows)

        with mpmath.workdps(40):
            theta = mpmath.mpf(float(fit.theta))
            here, near = score(theta), score(theta * (1 + 1e-9))
            return float(abs(1e-9 * here / (near - here)) / (1 + theta / float(self.share @ self.y)))


def well_posed(model, data, eps):
    """The condition number below which no fit may be refused. It is less where no one basis can be orthogonal."""
    if eps > 1e-10:  # These vices span more orders of magnitude than float32 has digits.
        return 0 if {"code", "weights", "heavy"} & set(data.vices) else 10
    whitened = isinstance(model.penalty, L2 | Firth | None) and not model.bounds and model.family.n_predictors == 1
    return 1e7 if whitened and not isinstance(model.solver, jaxreg.ProximalGradient) else 1e5


def fault(kind, model, data, fit, accuracy):
    """What is wrong with this fit, in words; or None."""
    with np.errstate(all="ignore"):
        reference, eps = Reference(kind, model, data), float(np.finfo(fit.coef.dtype).eps)
        status, estimates = Status(int(fit.status)), model.family.estimates
        if status is not Status.OK:
            optimum = (
                reference.solve(number=1.0)
                if kind.convex and not isinstance(model.penalty, jaxreg.GroupLasso)
                else None
            )
            if optimum is None:
                return None
            condition = max(optimum.condition, reference.condition)
            if condition < well_posed(model, data, eps):
                return f"refused as {status.name} at condition {condition:.0e}"
            return None
        if not (reference.spread > 0).all() or not fit.identified.all():
            return None if not eps * reference.condition < 1e-4 else "wrongly collinear"
        params = np.atleast_2d(np.asarray(fit.params, LONG))
        number = (
            float(fit.theta if isinstance(model.family, jaxreg.NegativeBinomial) else fit.scale) if estimates else None
        )
        if (optimum := reference.solve(params, number)) is None:
            return "OK without an optimum"
        condition = max(optimum.condition, reference.condition)
        if reference.l1.any() and eps * condition > 1e-6 and eps < 1e-10:  # Rounding decides which copy a lasso keeps.
            return None
        if (
            model.family.quadratic and not model.penalty
        ):  # Least squares amplifies the rounding of its residuals twice over.
            residuals = np.sqrt(reference.share @ (reference.y - reference.design @ params[0]) ** 2)
            condition *= max(condition * residuals / max(abs(params[0, 1:] * reference.spread).max(), residuals), 1)
        allowed, error = accuracy + min(100 * eps * condition, 1e-4), reference.error(params, optimum, eps)
        if optimum.unique and not error <= allowed:
            return f"OK with error {error:.0e} at condition {condition:.0e}"
        if estimates and not (error := reference.number_error(fit)) <= 1000 * allowed:
            return f"OK with a theta or scale {error:.0e} out at condition {condition:.0e}"
        return None
