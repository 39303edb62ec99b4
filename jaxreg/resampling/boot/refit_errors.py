"""The standard errors of a tile of refits, each from its own resample and of the kind that suits its scheme."""

import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, Float, namespace, with_rank
from jaxreg.fitting.result import Fit
from jaxreg.linalg.inverse import invert
from jaxreg.linalg.products import MAX_UNROLLED, dot, sum_by
from jaxreg.linalg.roots import root
from jaxreg.models.families.base import GLM
from jaxreg.resampling.boot.influence import Influence, smoothed_terms
from jaxreg.resampling.boot.schemes import ALIKE
from jaxreg.statistics.linearised import eta_of

MAX_CELLS = 2**20  # of an array that is made for many refits at a time


class Parts(NamedTuple):
    """The covariances of a tile of T refits, in the basis. The matrices may be shared."""

    bread: Float[Array, "#T r r"] | None  # None for the identity
    meat: Float[Array, "#T _ r"]  # or its root, with a row for each cluster, if that is the smaller
    dispersion: Float[Array, " #T"]

    def standard_errors(self, contrasts: Float[Array, "r m"]) -> Float[Array, "T m"]:
        """Return each refit's standard error of each contrast."""
        directions = contrasts[None] if self.bread is None else dot(self.bread, contrasts)
        products = dot(self.meat, directions)
        variances = (products * (products if products.shape[1] < len(contrasts) else directions)).sum(1)
        return root(self.dispersion[:, None] * variances)


class RefitErrors:
    """Errors by rows are HC2, by clusters CR2, by blocks Newey and West's, and classical if errors are all alike.

    Every refit is adjusted for the leverages of the full data, which spares it a factorisation for each cluster.
    """

    def __init__(self, influence: Influence, *, penalised: bool) -> None:
        self.influence, self.resampler, self.penalised = influence, influence.resampler, penalised
        self.xp, self.places = namespace(influence.design), influence.sample.places[0]
        self.unit_weights = influence.sample.weights / self.xp.maximum(influence.sample.counts, 1)
        self.count = len(self.resampler.counts)
        # As in the solver, a Hessian for each refit of a large penalised model would cost more than the refit.
        self.shares_bread = penalised and len(influence.ridge) > MAX_UNROLLED
        if influence.clusters is not None:
            # The rows that count come before the others, so a cluster's first row counts if any does.
            order = self.xp.argsort(codes := influence.clusters.codes[0], stable=True)
            firsts = self.xp.searchsorted(codes[order], self.xp.arange(self.count))
            self.first_rows = order[self.xp.minimum(firsts, len(order) - 1)]

    def tile_size(self, n_contrasts: int) -> int:
        """Return the number of refits that make arrays of about `MAX_CELLS`."""
        n_classes, n, r = self.influence.design.shape
        plain = n_classes == 1 and self.xp is np and self.resampler.block_length is None
        if self.influence.clusters is not None:
            units = self.count
        else:
            units = 0 if plain and self.resampler.strata is None and not self.penalised else n
        matrices = (min(units or r, r) if self.shares_bread else r) * (r + n_contrasts)
        return max(2 * MAX_CELLS // (n * (1 if plain else n_classes * r) + units * r + matrices), 1)

    def parts(self, fits: Fit, drawn: dict[str, Array]) -> Parts:
        """Return the covariances of these fits, whose own weights or y are `drawn`."""
        influence, sample = self.influence, self.influence.sample
        y, weights = (
            drawn[name].take(self.places, 1).astype(usual.dtype) if name in drawn else usual
            for name, usual in (("y", sample.y), ("weights", sample.weights))
        )
        terms = smoothed_terms(fits, eta_of(fits, sample), y, weights, influence.density)
        slope, curvature = with_rank(terms.slope, 3), with_rank(terms.information, 3)
        xp, family = self.xp, fits.family
        information, bread = xp.eye(len(influence.ridge), dtype=slope.dtype)[None] - influence.ridge[None], None
        if not self.shares_bread:
            information = self._gram(influence.design, curvature * weights[None])
            if len(slope) > 1:
                means = _over_classes(curvature, influence.design)
                information = information - dot(means.mT * weights[:, None], means)
            bread = _inverse(information + influence.ridge[None])
        dispersion = xp.ones(slope.shape[1], slope.dtype)
        if self.resampler.scheme not in ALIKE:
            times = weights / xp.where(self.unit_weights > 0, self.unit_weights, 1)
            return Parts(bread, self._meat(slope * self.unit_weights[None], times), dispersion)
        if not isinstance(family, GLM) or family.dispersed:
            squares = (weights * slope[0] ** 2 / xp.where(curvature[0] > 0, curvature[0], np.inf)).sum(1)
            dispersion = squares / influence.df_resid
        return Parts(bread, information, dispersion)

    def _meat(self, slopes: Float[Array, "classes T n"], times: Float[Array, "T n"]) -> Array:
        """Return the sandwich's meat, from the slopes of each row's units and how often they are drawn."""
        influence, resampler, strata = self.influence, self.resampler, self.resampler.strata
        if (clusters := influence.clusters) is not None:
            scores = functools.reduce(operator.add, map(clusters.grams, slopes.mT, influence.adjusted))
            scores = scores[0].swapaxes(0, 1)
            times = times[:, self.first_rows] * (resampler.counts > 0)[None]
        elif len(slopes) == 1 and strata is None and resampler.block_length is None and not self.penalised:
            return self._gram(influence.adjusted, slopes * slopes * times[None])
        else:
            scores = _over_classes(slopes, influence.adjusted)
            strata = None if strata is None else strata[self.places]
        times = self.xp.broadcast_to(times, scores.shape[:2])[..., None]
        if strata is not None:
            scores = self._within_strata(scores, strata)
        elif self.penalised:  # the scores then add up to the penalty's gradient
            scores = scores - (times * scores).sum(1, keepdims=True) / times.sum(1, keepdims=True)
        if resampler.block_length is not None:
            scores = self._over_blocks(scores, resampler.block_length.astype(scores.dtype))
        return scores * root(times) if scores.shape[1] < scores.shape[2] else dot((scores * times).mT, scores)

    def _gram(self, design: Float[Array, "classes n r"], weights: Float[Array, "classes T n"]) -> Array:
        """Return the design's Gram matrix under each of the weights."""
        r = design.shape[-1]
        rows, weights = design.reshape(-1, r), weights.swapaxes(0, 1).reshape(weights.shape[1], -1)
        if self.xp is not np or len(weights) < r:
            return dot(rows.T[None] * weights[:, None], rows)
        (first, second), step = np.triu_indices(r), max(MAX_CELLS // (8 * r * r), 16)
        upper, gram = np.zeros((len(weights), len(first)), rows.dtype), np.empty((len(weights), r, r), rows.dtype)
        for at in range(0, len(rows), step):  # All the refits share the products of each pair of columns.
            columns = np.ascontiguousarray(rows[at : at + step].T)
            pairs = columns[first]
            pairs *= columns[second]
            upper = upper + weights[:, at : at + step] @ pairs.T
        gram[:, first, second] = gram[:, second, first] = upper
        return gram

    def _within_strata(self, scores: Array, strata: Array) -> Array:
        """Centre on the mean of all the stratum's units, since a resample of a small one may hold only one."""
        xp, count = self.xp, int(strata.max()) + 1 if self.xp is np else len(strata)
        units = self.influence.sample.counts[0] if self.influence.clusters is None else self.resampler.counts > 0
        sizes = xp.maximum(self.resampler.sizes()[strata], 1).astype(scores.dtype)[None, :, None]
        sums = sum_by(strata, scores.swapaxes(0, 1) * units[:, None, None], count)[strata].swapaxes(0, 1)
        return (scores - sums / sizes) * xp.sqrt(sizes / xp.maximum(sizes - 1, 1))

    def _over_blocks(self, scores: Array, length: Array) -> Array:
        """Return the sums over the block that is centred on each row, wrapping round, over the root of its length."""
        xp, counts = self.xp, self.influence.sample.counts[0]
        ends = xp.cumsum(counts)
        running = xp.cumsum(scores * counts[None, :, None], 1)

        def before(units: Array) -> Array:
            turns, units = xp.divmod(units, ends[-1])
            rows = xp.searchsorted(ends, units, side="right")
            rest = (ends[rows] - units)[None, :, None] * scores[:, rows]
            return running[:, rows] - rest + turns[None, :, None] * running[:, -1:]

        first = ends - xp.ceil((counts + length) / 2)
        return (before(first + length) - before(first)) / xp.sqrt(length)


def _over_classes(values: Float[Array, "classes T n"], design: Float[Array, "classes n r"]) -> Float[Array, "T n r"]:
    """Multiply the rows of the design by the values, and sum over the classes."""
    return functools.reduce(
        operator.add, (own[..., None] * rows[None] for own, rows in zip(values, design, strict=True))
    )


def _inverse(hessians: Array) -> Array:
    """A trace of a ridge term stands in for a direction that a resample has lost."""
    eps, xp = float(np.finfo(hessians.dtype).eps), namespace(hessians)
    hessians = hessians + eps**0.7 * xp.eye(hessians.shape[1], dtype=hessians.dtype)[None]
    return np.linalg.inv(hessians) if xp is np else jnp.moveaxis(invert(jnp.moveaxis(hessians, 0, -1)), -1, 0)
