"""Prediction bands, which allow for how few rows or clusters the noise was learnt from."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import Array, Float, namespace, replaced, special
from jaxreg.distributions import critical
from jaxreg.fitting.result import Fit
from jaxreg.inputs.labels import is_classifier
from jaxreg.inputs.values import FORGOTTEN_WEIGHTS, is_weighted
from jaxreg.linalg.roots import root
from jaxreg.linalg.segments import Segments
from jaxreg.models.families.base import GLM
from jaxreg.resampling.boot.draws import Resampler
from jaxreg.resampling.boot.experiment import Experiment
from jaxreg.resampling.boot.influence import Influence
from jaxreg.resampling.boot.intervals import percentile
from jaxreg.resampling.boot.responses import Noise, check_scheme, is_additive
from jaxreg.resampling.boot.schemes import is_penalised
from jaxreg.resampling.boot.statistics import Values
from jaxreg.resampling.boot.summaries import quantile
from jaxreg.resampling.rows import NewRows
from jaxreg.solvers.problem import Problem
from jaxreg.statistics import scatter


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
        effect, dispersed = None, getattr(family, "dispersed", False)
        if not is_additive(family) and (clustered or not (dispersed or resampler.scheme == "parametric")):
            noise, effect = _with_effects(noise, problem, resampler, clustered)
        if not (is_additive(family) or family.estimates or dispersed or clustered):
            return cls(noise, resampler.words, None, effect)
        df = _freedom(noise, experiment) * (1 if drawn and is_additive(family) else scatter.TAIL_EFFICIENCY)
        return cls(noise, resampler.words, namespace(df).maximum(df, 1), effect)

    def ends(self, refits: Values, weights: Array, level: float) -> Float[Array, "m 2"]:
        """Return the band about the refits' means, widened as Student's interval is wider than the normal."""
        xp, means = namespace(refits.limits), refits.limits
        if self.effect is not None:  # The refits are in random order, so evenly spaced effects will do.
            normal = special(xp).ndtri((xp.arange(len(means), dtype=means.dtype)[:, None] + 0.5) / len(means))
            means = scatter.shifted(self.noise.family, means, normal, self.effect)
        draws = refits._replace(limits=xp.asarray(self.noise.about(self.words, means, weights)))
        if self.df is None:
            return percentile(draws, level)
        reach = xp.asarray(critical(level, self.df), draws.limits.dtype)
        if not is_additive(self.noise.family):  # Quantiles further out stay among the values that a response can take.
            return percentile(draws, 2 * special(xp).ndtr(reach) - 1)
        middle = xp.nan_to_num(quantile(draws.limits, draws.determined, 0.5, upper=True))[:, None]
        return middle + (percentile(draws, level) - middle) * (reach / critical(level, None))


def _with_effects(
    noise: Noise, problem: Problem, resampler: Resampler, influence: Influence | None
) -> tuple[Noise, Array]:
    """Estimate the variance of a random effect by moments, and leave the family the rest of the noise."""
    xp, family, mean, counts = namespace(noise.mean), noise.family, noise.mean, noise.counts
    assert isinstance(family, GLM)
    variance, weights = family.unit_variance(mean), xp.where(counts > 0, noise.weights, 0)
    residuals = xp.where(counts > 0, problem.y[0] - mean, 0) * root(weights / xp.where(variance > 0, variance, np.inf))
    loadings, shared = scatter.effect_loadings(family, mean, weights), xp.zeros((), mean.dtype)
    if influence is not None and resampler.clusters is not None:
        places, whitening = influence.sample.places[0], root(influence.near.working[0])
        widened = influence.widen(residuals[places] / xp.where(whitening > 0, whitening, np.inf)) * whitening
        residuals = xp.where(counts > 0, widened[xp.argsort(places)], 0)
        clusters = Segments(resampler.clusters, len(resampler.counts))
        shared = scatter.cluster_variance(clusters, residuals, loadings, counts)
    effect, dispersion = scatter.split_variance(family, problem.y[0], residuals, loadings, weights, counts, shared)
    family = scatter.without_effect(family, effect)
    return replaced(noise, family=family, residuals=residuals, dispersion=dispersion), effect


def _freedom(noise: Noise, experiment: Experiment) -> Array:
    """Return the degrees of freedom of the noise's variance."""
    xp, problem, resampler = namespace(noise.residuals), experiment.problem, experiment.resampler
    df = xp.maximum(noise.counts.sum() - (1 if is_penalised(problem) else problem.n_columns), 1)
    if resampler.clusters is None:
        return df
    clusters = Segments(resampler.clusters, len(resampler.counts))
    return scatter.clustered_df(clusters, noise.residuals, noise.counts, resampler.total.astype(df.dtype), df)
