"""Sandwiches for rows that depend on each other within clusters, in one way or in several."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxreg.arrays import Array, Float, Int, is_traced, namespace, with_rank
from jaxreg.linalg.products import einsum
from jaxreg.linalg.roots import held, positive_part, root
from jaxreg.linalg.segments import Segments, squares
from jaxreg.models.families.base import GLM
from jaxreg.solvers.weighted_design import WeightedDesign
from jaxreg.statistics.bias_reduction import adjusted_columns, unseen_directions
from jaxreg.statistics.linearised import Linearised, class_contrasts
from jaxreg.statistics.satterthwaite import ByCluster, Middle, Moments, folds

# A cluster's rows get a correlation of at least this many standard errors of its estimate, up to the second number.
UNDETECTED, MAX_UNDETECTED = 0.8, 0.9


def segments(sample: WeightedDesign, codes: Int[Array, "#B n ways"]) -> list[Segments]:
    """Return the clusters of each way, given the `codes` of all the rows that the sample was taken from."""
    xp, ways = namespace(sample.weights), []
    for own in namespace(codes).moveaxis(codes if sample.y.ndim > 1 else codes[0], -1, 0):
        compact = namespace(own) is np and len(codes) == 1 and own.max() < own.size  # and so needs no sorting
        way = Segments(own, int(own.max()) + 1) if compact else Segments.of(own)
        ways.append(Segments(xp.take_along_axis(xp.asarray(way.codes), sample.places, -1), way.count))
    return ways


def plain(near: Linearised, ways: list[Segments]) -> Middle:
    """Return Liang and Zeger's middle, with Stata's factor. Ways are combined as by Cameron, Gelbach and Miller."""
    sample = near.sample
    scores, matrix = near.scores * sample.weights[..., None], namespace(near.eta).zeros((), near.eta.dtype)
    for size in range(1, len(ways) + 1):
        for some in itertools.combinations(ways, size):
            count = _n_clusters(cells := _crossed(some), sample)
            factor = count / (count - 1) * (sample.size - 1) / (sample.size - near.rank)
            meat = squares(cells.broadcast_to(scores.shape[:-1]).sums(scores))
            matrix = matrix - (-1) ** size * meat * factor[..., None, None]
    return _middle(matrix, near, ways)


def bias_reduced(near: Linearised, ways: list[Segments]) -> Middle:
    """Return CR2's middle. Each way adds what it has beyond the common cells, so no variance is below one way's."""
    columns = [adjusted(near, way) for way in ways]
    matrices = [_meat(near, way, own) for way, own in zip(ways, columns, strict=True)]
    matrix = matrices[0]
    if len(ways) > 1:
        common = _meat(near, cells := _crossed(ways), adjusted(near, cells))
        matrix = common + sum(positive_part(each - common) for each in matrices)
    variabilities = tuple(variability(near, way, own) for way, own in zip(ways, columns, strict=True))
    return _middle(matrix, near, ways)._replace(variabilities=variabilities)


def adjusted(near: Linearised, way: Segments) -> Float[Array, "*B n r"]:
    """Return the whitened columns with CR2's adjustment."""
    family, sample = near.family, near.sample
    variances = weights = None
    if isinstance(family, GLM) and not family.quadratic:
        if family.n_predictors == 1:
            variances = family.unit_variance(near.terms.mean) * _over(sample.counts, sample.weights)
    elif is_traced(near.variances) or (near.variances != (sample.weights > 0)).any():
        weights = near.variances
    return adjusted_columns(_stacked(near, way), near.whitened, variances, weights)


def variability(near: Linearised, way: Segments, columns: Array) -> ByCluster | Moments:
    """Describe how CR2 with these `adjusted` columns varies, if each cluster has a random intercept."""
    xp, effects = namespace(columns), root(near.working)[..., None]
    if near.family.n_predictors > 1:
        effects = effects * class_contrasts(near.terms.mean)
    loads = _stacked(near, way).grams(near.stacked(effects), near.whitened)
    own, shared = _components(near, way.broadcast_to(near.terms.loss.shape), effects, loads)

    def model(own: Array, shared: Array) -> ByCluster:
        clusters = _stacked(near, way).broadcast_to(own.shape[:-1])
        variances, spread = own * near.stacked(near.variances[..., None]), root(shared)
        rows = (near.whitened, columns, variances, spread * near.stacked(effects))
        return ByCluster.of(clusters, spread[..., None] * loads, *rows)

    if own.size <= 3 or len(loads) > 1 or not folds(columns.shape[-1], columns.shape[-2]):
        return model(own, shared)
    # Members that share their design and weights differ only in these two variances.
    unit, corners = held(effects).max() ** 2, xp.asarray([[1, 0, 1], [0, 1, 1]], own.dtype)[..., None, None]
    return model(corners[0], _over(corners[1], unit)).folded().mixed(own, shared * unit)


def unseen(near: Linearised, ways: list[Segments]) -> Array:
    return namespace(near.eta).stack([unseen_directions(_stacked(near, way), near.whitened) for way in ways]).sum(0)


def _middle(matrix: Array, near: Linearised, ways: list[Segments]) -> Middle:
    counts = namespace(matrix).stack([_n_clusters(way, near.sample) for way in ways], -1)
    return Middle(matrix, counts.min(-1) - 1, unseen(near, ways), n_clusters=counts)


def _meat(near: Linearised, way: Segments, columns: Array) -> Array:
    way = way.broadcast_to(near.terms.loss.shape)
    residuals = near.stacked(_over(_slopes(near), root(near.working))[..., None])
    scores = _stacked(near, way).grams(residuals, columns)[..., 0, :]
    if (rest := near.scale_scores) is not None:
        scores += way.sums(rest * near.sample.weights[..., None])
    return squares(scores)


def _slopes(near: Linearised) -> Array:
    return near.terms.slope * with_rank(near.sample.weights, near.terms.slope.ndim)


def _components(near: Linearised, way: Segments, effects: Array, loads: Array) -> tuple[Array, Array]:
    """Estimate the variances (..., 1, 1) of a row's error and of its cluster's intercept, as Imbens and Kolesar do.

    The `loads` are the products of each cluster's `effects` with the whitened columns. Only the ratio of the variances
    matters, so they are scaled to keep the moments in range.
    """
    xp, counts = namespace(effects), near.sample.counts[..., None]
    several, slopes = near.family.n_predictors > 1, _slopes(near)
    slopes = xp.moveaxis(slopes, 0, -1) if several else slopes[..., None]
    slopes = _over(slopes, xp.abs(held(slopes)).max((-2, -1), keepdims=True))
    information = einsum("c...i,c...j->...ij", effects, effects) if several else effects[..., None] ** 2
    size = held(information).max((-3, -2, -1))[..., None, None]
    trace = _over(xp.trace(information, 0, -2, -1)[..., None], size)
    information = _over(information.reshape(*information.shape[:-2], -1), size)

    def total(values: Array) -> Array:
        return values.sum((-2, -1), keepdims=True)

    # Large clusters count as ones of the mean size, in which those whose effects the fit absorbs have no say.
    # Otherwise the largest would decide, and its residuals show next to nothing of its effect.
    sizes = way.sums(trace)
    absorbed = _over(_over(xp.square(loads).sum((-2, -1))[..., None], size), sizes)
    room = xp.maximum(1 - absorbed, 1e-3) * xp.sign(held(sizes))
    shares = xp.minimum(_over(_over(total(room * sizes), total(room)), sizes), 1) ** 2

    def over_pairs(values: Array) -> tuple[Array, Array]:
        """Sum the products within a row, and those between the rows of a cluster."""
        within = _over(values * values, counts).sum(-1, keepdims=True)
        return total(within), total(shares * (xp.square(way.sums(values)).sum(-1, keepdims=True) - way.sums(within)))

    (squared, crossed), (alone, pairs) = over_pairs(slopes), over_pairs(information)
    pairs = xp.where(pairs > 1e-9 * alone, pairs, 0)
    # An effect that is too weak to detect can still be most of the variance of a contrast that a large cluster carries.
    noise = root(_over(2 * _over(alone, total(counts * xp.sign(held(trace)))), pairs))
    least = xp.minimum(UNDETECTED * noise, MAX_UNDETECTED) * _over(squared, alone)
    shared = xp.maximum(_over(crossed, pairs), least)
    own = xp.maximum(_over(squared - shared * alone, total(trace * near.variances[..., None])), 0)
    whole = own * held(near.variances).max(-1)[..., None, None] + shared
    return xp.where(whole > 0, _over(own, whole), 1), _over(shared, whole * size)


def _n_clusters(way: Segments, sample: WeightedDesign) -> Array:
    way = way.broadcast_to(sample.counts.shape)
    return (way.sums(sample.counts[..., None]) > 0).sum((-2, -1)).astype(sample.counts.dtype)


def _crossed(ways: Sequence[Segments]) -> Segments:
    """Return the cells whose rows share their clusters in all these ways."""
    return ways[0] if len(ways) == 1 else Segments.of(*(way.codes for way in ways))


def _stacked(near: Linearised, way: Segments) -> Segments:
    """Repeat the codes for each class, to match the rows of the whitened columns."""
    if near.family.n_predictors > 1:
        way = Segments(namespace(way.codes).concatenate([way.codes] * near.family.n_predictors, -1), way.count)
    return way.broadcast_to(near.whitened.shape[:-1])


def _over(first: Array, second: Array) -> Array:
    """Divide, and give 0 where the divisor is not positive."""
    xp = namespace(first, second)
    return xp.where(second > 0, first / xp.where(second > 0, second, 1), 0)
