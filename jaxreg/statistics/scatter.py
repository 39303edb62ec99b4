"""How responses scatter beyond their family's own noise: by a random effect of each cluster, or of each row."""

from typing import NamedTuple

import numpy as np

from jaxreg.arrays import Array, Float, namespace, special
from jaxreg.linalg.roots import held, root
from jaxreg.linalg.segments import Segments
from jaxreg.models.families.base import GLM, Family
from jaxreg.models.families.classical import Binomial
from jaxreg.statistics.linearised import Linearised

TAIL_EFFICIENCY = 0.7  # Unless errors are normal, a few of them show their tails less well than their variance.
MAX_CORRELATION = 0.9  # of the latent normals behind the trials of one cluster
LEAST_SHOWN = 0.1  # of the clusters' effects, which the fit may otherwise have absorbed
COUNT_ROUNDING = 1e-6  # A rate that was stored in float32, times its exposure, is relatively this near its count.


class Scatter(NamedTuple):
    """The variance of the random effect of `shifted`, the dispersion that is left, and their degrees of freedom."""

    effect: Float[Array, "*B"]
    dispersion: Float[Array, "*B"]
    df: Float[Array, "*B"]

    @classmethod
    def of(cls, near: Linearised, ways: list[Segments], df: Array) -> "Scatter":
        """Estimate it for a fit with sandwich errors. The effects of several `ways` of clustering add up."""
        family, counts, xp = near.family, near.sample.counts, namespace(near.eta)
        assert isinstance(family, GLM)
        repeats = near.repeats
        mean, weights, residuals = held(
            (near.terms.mean, near.sample.weights / repeats, near.pearson() / root(repeats))
        )
        loadings, shared = effect_loadings(family, mean, weights), xp.zeros(mean.shape[:-1], mean.dtype)
        df = least = xp.maximum(df, 1)
        for way in ways:
            way = way.broadcast_to(mean.shape)
            own = (loadings * root(counts))[..., None]
            absorbed = xp.square(way.grams(own, held(near.whitened))).sum((-3, -2, -1)) / (own * own).sum((-2, -1))
            shared = shared + cluster_variance(way, residuals, loadings, counts) / xp.fmax(1 - absorbed, LEAST_SHOWN)
            n_clusters = (way.sums(counts[..., None]) > 0).sum((-2, -1)).astype(mean.dtype)
            least = xp.minimum(least, clustered_df(way, residuals, counts, n_clusters, df))
        effect, dispersion = split_variance(family, near.sample.y, residuals, loadings, weights, counts, shared)
        return cls(effect, dispersion, xp.maximum(TAIL_EFFICIENCY * held(least), 1))


def effect_loadings(family: GLM, mean: Float[Array, "*B n"], weights: Array) -> Float[Array, "*B n"]:
    """Return the change in each Pearson residual for a unit of the random effect."""
    xp, variance = namespace(mean), family.unit_variance(mean)
    if isinstance(family, Binomial):
        mean = xp.exp(-xp.square(special(xp).ndtri(mean)) / 2) / (2 * np.pi) ** 0.5
    return mean * root(weights / xp.where(variance > 0, variance, np.inf))


def cluster_variance(clusters: Segments, residuals: Array, loadings: Array, counts: Array) -> Float[Array, "*B"]:
    """Estimate the variance of the clusters' effects by moments, from the products of residuals within them."""
    xp = namespace(residuals)
    pairs = xp.stack([residuals * loadings, loadings * loadings], -1)
    alone = (counts[..., None] * pairs * pairs).sum(-2)
    products = xp.square(clusters.sums(counts[..., None] * pairs)).sum(-2) - alone
    return xp.maximum(products[..., 0], 0) / xp.where(products[..., 1] > 1e-4 * alone[..., 1], products[..., 1], np.inf)


def split_variance(
    family: GLM, y: Array, residuals: Array, loadings: Array, weights: Array, counts: Array, shared: Array
) -> tuple[Float[Array, "*B"], Float[Array, "*B"]]:
    """Return the effect's variance and the dispersion that is left, given the variance `shared` within clusters.

    If the family fixes its own variance, any excess in the squared residuals belongs to the effect too. That
    variance holds only for counts, so amounts in any other unit get a dispersion, as in a quasi-likelihood.
    """
    xp = namespace(residuals)
    gains = loadings * loadings * (1 - isinstance(family, Binomial) / xp.where(weights > 0, weights, 1))
    squares = (counts * residuals * residuals).sum(-1)
    taken = 0 if family.estimates else shared * (counts * gains).sum(-1)  # `without_effect` takes it from an estimate.
    dispersion = xp.maximum(squares - taken, squares / 4) / counts.sum(-1)
    if family.dispersed:
        return shared, dispersion
    counted = _are_whole(y, counts) | _are_whole(y * weights, counts)
    if not family.estimates:
        say = counts * gains / (1 + abs(gains))  # One event where next to none was expected must not decide it.
        excess, explained = (say * (residuals * residuals - 1)).sum(-1), (say * gains).sum(-1)
        shared = xp.maximum(shared, excess / xp.where(counted & (explained > 0), explained, np.inf))
    return shared, xp.where(counted, 1, dispersion)


def _are_whole(values: Array, counts: Array) -> Array:
    xp = namespace(values)
    return ((xp.abs(values - xp.round(values)) <= COUNT_ROUNDING * values) | (counts == 0)).all(-1)


def clustered_df(clusters: Segments, residuals: Array, counts: Array, n_clusters: Array, df: Array) -> Array:
    """Return nearly Satterthwaite's degrees of freedom for the sum of the variances between and within clusters.

    The first's share is not squared, since a few clusters may understate it.
    """
    xp = namespace(residuals)
    totals = clusters.sums(xp.stack(xp.broadcast_arrays(counts * residuals, counts), -1))
    squares = xp.maximum((counts * residuals * residuals).sum(-1), np.finfo(df.dtype).tiny)
    between = (xp.square(totals[..., 0]) / xp.maximum(totals[..., 1], 1)).sum(-1) / squares
    return 1 / (between / (n_clusters - 1) + (1 - between) ** 2 / df)


def without_effect(family: GLM, variance: Array) -> GLM:
    """Take the effect's part out of the dispersion that a negative binomial estimated."""
    if family.nuisance is None:
        return family
    return family.given(namespace(variance).maximum(family.nuisance - variance, 0) / (1 + variance))


def shifted(family: Family, means: Array, normal: Array, variance: Array) -> Array:
    """Give the means a random effect that keeps their average: on the probit of a chance, and otherwise on the log."""
    xp = namespace(means)
    if isinstance(family, Binomial):
        share = xp.minimum(variance, MAX_CORRELATION)
        return special(xp).ndtr((special(xp).ndtri(means) + root(share) * normal) / xp.sqrt(1 - share))
    moved = means * xp.exp(root(xp.log1p(variance)) * normal) / xp.sqrt(1 + variance)
    return xp.where(moved < family.functions.asymptotes[1], moved, means)
