"""Prediction bands, which allow for how few rows or clusters the noise was learnt from."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import Array, Float, namespace, replaced, special
from jaxreg.distributions import critical
from jaxreg.fitting.result import Fit
from jaxreg.inputs.labels import is_classifier
from jaxreg.inputs.values import FORGOTTEN_WEIGHTS, is_weighted
from jaxreg.linalg.products import sum_by
from jaxreg.linalg.roots import root
from jaxreg.models.families.base import GLM, Family
from jaxreg.models.families.classical import Binomial
from jaxreg.resampling.boot.experiment import Experiment
from jaxreg.resampling.boot.influence import Influence
from jaxreg.resampling.boot.intervals import percentile
from jaxreg.resampling.boot.responses import Noise, check_scheme, is_additive
from jaxreg.resampling.boot.schemes import is_penalised
from jaxreg.resampling.boot.statistics import Values
from jaxreg.resampling.boot.summaries import quantile
from jaxreg.resampling.rows import NewRows
from jaxreg.solvers.problem import Problem

TAIL_EFFICIENCY = 0.7  # Unless errors are normal, a few of them show their tails less well than their variance.
MAX_CORRELATION = 0.9  # of the latent normals behind the trials of one cluster


class Predictive(NamedTuple):
    noise: Noise
    words: Array
    df: Array | None  # of the noise's variance; None if the family fixes that
    effect: Array | None  # the variance of a new cluster's or row's own effect, beyond the family's noise

    @classmethod
    def of(cls, fit: Fit, experiment: Experiment, rows: NewRows, weights: Any) -> "Predictive":
        """Prepare for new `rows`, with the `weights` that the caller gave them."""
        family, problem, resampler = fit.family, experiment.problem, experiment.resampler
        if is_classifier(family) and (weights is None or family.n_predictors > 1):
            raise ValueError("a label has no prediction band; for a binomial proportion, pass its trials as weights")
        if weights is None and not (resampler.repeats or family.robust) and is_weighted(problem.weights):
            raise ValueError(FORGOTTEN_WEIGHTS)
        # A penalised fit's bias is an error that its refits do not show, and its held-out residuals do.
        drawn = not is_additive(family) or (resampler.scheme == "parametric" and not is_penalised(problem))
        scheme = "parametric" if drawn else "residual"
        check_scheme(scheme, problem.replace(weights=rows.weights[None]))
        clustered = None if resampler.clusters is None else experiment.influence(fit)
        noise = Noise.of(fit, problem, scheme, repeats=resampler.repeats, clustered=None if drawn else clustered)
        effect, estimated = None, is_additive(family) or family.estimates or getattr(family, "dispersed", False)
        if not is_additive(family) and (clustered or not (estimated or resampler.scheme == "parametric")):
            noise, effect = _with_effects(noise, problem, resampler.clusters, clustered)
        if not (estimated or clustered):
            return cls(noise, resampler.words, None, effect)
        df = _freedom(noise, experiment) * (1 if drawn and is_additive(family) else TAIL_EFFICIENCY)
        return cls(noise, resampler.words, namespace(df).maximum(df, 1), effect)

    def ends(self, refits: Values, weights: Array, level: float) -> Float[Array, "m 2"]:
        """Return the band about the refits' means, widened as Student's interval is wider than the normal."""
        xp, means = namespace(refits.limits), refits.limits
        if self.effect is not None:  # The refits are in random order, so evenly spaced effects will do.
            normal = special(xp).ndtri((xp.arange(len(means), dtype=means.dtype)[:, None] + 0.5) / len(means))
            means = _shifted(self.noise.family, means, normal, self.effect)
        draws = refits._replace(limits=xp.asarray(self.noise.about(self.words, means, weights)))
        if self.df is None:
            return percentile(draws, level)
        reach = xp.asarray(critical(level, self.df), draws.limits.dtype)
        if not is_additive(self.noise.family):  # Quantiles further out stay among the values that a response can take.
            return percentile(draws, 2 * special(xp).ndtr(reach) - 1)
        middle = xp.nan_to_num(quantile(draws.limits, draws.determined, 0.5, upper=True))[:, None]
        return middle + (percentile(draws, level) - middle) * (reach / critical(level, None))


def _with_effects(
    noise: Noise, problem: Problem, clusters: Array | None, influence: Influence | None
) -> tuple[Noise, Array]:
    """Estimate the variance of the random effect of `_shifted` by moments, and leave the family the rest of the noise.

    Products of residuals within a cluster show it. So do their squares, if the family fixes its own variance.
    """
    xp, family, mean, counts = namespace(noise.mean), noise.family, noise.mean, noise.counts
    assert isinstance(family, GLM)
    variance = family.unit_variance(mean)
    unit = xp.where((counts > 0) & (variance > 0), root(noise.weights / xp.where(variance > 0, variance, 1)), 0)
    residuals = xp.where(counts > 0, problem.y[0] - mean, 0) * unit
    binomial = isinstance(family, Binomial)
    # These are the changes in Pearson's residuals for a unit of the effect.
    loadings = unit * (xp.exp(-xp.square(special(xp).ndtri(mean)) / 2) / (2 * np.pi) ** 0.5 if binomial else mean)
    shared = xp.zeros((), mean.dtype)
    if influence is not None and clusters is not None:
        places, whitening = influence.sample.places[0], root(influence.near.working[0])
        widened = influence.widen(residuals[places] / xp.where(whitening > 0, whitening, np.inf)) * whitening
        residuals = xp.where(counts > 0, widened[xp.argsort(places)], 0)
        pairs = xp.stack([residuals, loadings], 1) * loadings[:, None]
        products = xp.square(sum_by(clusters, pairs, len(influence.resampler.counts))).sum(0) - (pairs * pairs).sum(0)
        shared = xp.maximum(products[0], 0) / xp.where(
            products[1] > 1e-4 * (pairs[:, 1] ** 2).sum(), products[1], np.inf
        )

    gains = loadings * loadings * (1 - binomial / noise.weights)  # in each squared residual
    noise = replaced(noise, residuals=residuals)
    if family.dispersed:
        squares = (counts * residuals * residuals).sum()
        within = xp.maximum(squares - shared * (counts * gains).sum(), squares / 4)
        return replaced(noise, dispersion=within / counts.sum()), shared
    if family.estimates:
        return replaced(noise, family=family.given(xp.maximum(family.nuisance - shared, 0) / (1 + shared))), shared
    say = counts * gains / (1 + abs(gains))  # One event where next to none was expected must not decide it.
    excess, explained = (say * (residuals * residuals - 1)).sum(), (say * gains).sum()
    return noise, xp.maximum(shared, excess / xp.where(explained > 0, explained, np.inf))


def _shifted(family: Family, means: Array, normal: Array, variance: Array) -> Array:
    """Give the means a random effect that keeps their average: on the probit of a chance, and otherwise on the log."""
    xp = namespace(means)
    if isinstance(family, Binomial):
        share = xp.minimum(variance, MAX_CORRELATION)
        return special(xp).ndtr((special(xp).ndtri(means) + root(share) * normal) / xp.sqrt(1 - share))
    moved = means * xp.exp(root(xp.log1p(variance)) * normal) / xp.sqrt(1 + variance)
    return xp.where(moved < family.functions.asymptotes[1], moved, means)


def _freedom(noise: Noise, experiment: Experiment) -> Array:
    """Return the noise's degrees of freedom: with clusters, nearly Satterthwaite's for the sum of two variances.

    The first's share is not squared, since a few clusters may understate it.
    """
    xp, problem, resampler = namespace(noise.residuals), experiment.problem, experiment.resampler
    df = xp.maximum(noise.counts.sum() - (1 if is_penalised(problem) else problem.n_columns), 1)
    if resampler.clusters is None:
        return df
    residuals, count = noise.residuals, len(resampler.counts)
    sums, sizes = sum_by(resampler.clusters, xp.stack([residuals, noise.counts], 1), count).T
    squares = xp.maximum(xp.square(residuals).sum(), np.finfo(df.dtype).tiny)
    between = (sums * sums / xp.maximum(sizes, 1)).sum() / squares
    return 1 / (between / (resampler.total.astype(df.dtype) - 1) + (1 - between) ** 2 / df)
