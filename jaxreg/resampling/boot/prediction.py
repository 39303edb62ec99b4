"""Prediction bands, which allow for how few rows or clusters the noise was learnt from."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import Array, fresh, namespace, special
from jaxreg.distributions import critical
from jaxreg.fitting.result import Fit
from jaxreg.inputs.labels import is_classifier
from jaxreg.inputs.values import FORGOTTEN_WEIGHTS, is_weighted
from jaxreg.linalg.products import sum_by
from jaxreg.resampling.boot.experiment import Experiment
from jaxreg.resampling.boot.intervals import percentile
from jaxreg.resampling.boot.responses import Noise, check_scheme, is_additive
from jaxreg.resampling.boot.schemes import is_penalised
from jaxreg.resampling.boot.statistics import Values
from jaxreg.resampling.boot.summaries import quantile
from jaxreg.resampling.rows import NewRows

TAIL_EFFICIENCY = 0.7  # Unless errors are normal, a few of them show their tails less well than their variance.


class Predictive(NamedTuple):
    noise: Noise
    words: Array
    df: Array | None  # of the noise's variance; None if the family fixes that

    @classmethod
    def of(cls, fit: Fit, experiment: Experiment, rows: NewRows, weights: Any) -> "Predictive":
        """For new `rows`, with the `weights` that the caller gave them."""
        family, problem, resampler = fit.family, experiment.problem, experiment.resampler
        if is_classifier(family) and (weights is None or family.n_predictors > 1):
            raise ValueError("a label has no prediction band; for a binomial proportion, pass its trials as weights")
        if weights is None and not (resampler.repeats or family.robust) and is_weighted(problem.weights):
            raise ValueError(FORGOTTEN_WEIGHTS)
        # A penalised fit's bias is an error that its refits do not show, and its held-out residuals do.
        drawn = not is_additive(family) or (resampler.scheme == "parametric" and not is_penalised(problem))
        scheme = "parametric" if drawn else "residual"
        check_scheme(scheme, problem.replace(weights=rows.weights[None]))
        clustered = None if drawn or resampler.clusters is None else experiment.influence(fit)
        noise = Noise.of(fit, problem, scheme, repeats=resampler.repeats, clustered=clustered)
        if not (is_additive(family) or family.estimates or getattr(family, "dispersed", False)):
            return cls(noise, resampler.words, None)
        df = _freedom(noise, experiment) * (1 if drawn and is_additive(family) else TAIL_EFFICIENCY)
        return cls(noise, resampler.words, namespace(df).maximum(df, 1))

    def ends(self, refits: Values, weights: Array, level: float) -> Array:
        """The band (m, 2) about the refits' means, widened as Student's interval is wider than the normal."""
        xp = namespace(refits.limits)
        draws = refits._replace(
            limits=xp.asarray(Noise.about(*fresh((self.noise, self.words, refits.limits, weights))))
        )
        if self.df is None:
            return percentile(draws, level)
        reach = xp.asarray(critical(level, self.df), draws.limits.dtype)
        if not is_additive(self.noise.family):  # Quantiles further out stay among the values that a response can take.
            return percentile(draws, 2 * special(xp).ndtr(reach) - 1)
        middle = xp.nan_to_num(quantile(draws.limits, draws.determined, 0.5, upper=True))[:, None]
        return middle + (percentile(draws, level) - middle) * (reach / critical(level, None))


def _freedom(noise: Noise, experiment: Experiment) -> Array:
    """With clusters, nearly Satterthwaite's for the sum of the variances between and within them.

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
