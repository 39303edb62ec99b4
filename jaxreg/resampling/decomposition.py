"""The split of the refits' error into bias and variance, for squared error or a deviance.

Either is a Bregman divergence `d`. So about the centre `c`, whose natural parameter is the mean of the predictions',
`mean(d(target, prediction)) = d(target, c) + mean(d(c, prediction))` exactly.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float, members_from, namespace
from jaxreg.execution.executors import elementwise
from jaxreg.fitting.result import Fit
from jaxreg.linalg.blocks import Block, sum_blocks
from jaxreg.linalg.deviances import log_or_zero
from jaxreg.linalg.products import total
from jaxreg.models.families.base import GLM
from jaxreg.resampling.rows import MAX_CELLS

BLOCK_CELLS = 2**14


class Tile(NamedTuple):
    predictions: Float[Array, "T m *classes"]  # on the link scale if there is a family
    used: Bool[Array, " T #m"]


Tiles = Callable[[], Iterator[Tile]]


class Parts(NamedTuple):
    bias2: Array
    variance: Array
    bias2_se: Array
    variance_se: Array
    error_se: Array


def tiles_of(fits: Fit, n_cells: int, evaluate: Callable[[Fit, Array], Tile]) -> Tiles:
    """Call `evaluate(some fits, their indices)` in tiles, where a fit predicts `n_cells` values. Keep a lone tile."""
    size = len(fits)
    width = -(-size // -(-size * n_cells // MAX_CELLS))
    if width == size:
        only = evaluate(fits, members_from(0, size, size))
        return lambda: iter([only])

    def tiles() -> Iterator[Tile]:
        for begin in range(0, size, width):
            members = members_from(begin, width, size)
            predictions, used = evaluate(fits[members], members)
            yield Tile(predictions, used & (members_from(0, width, width) < size - begin)[:, None])

    return tiles


def mean_prediction(tiles: Tiles, family: GLM | None = None) -> tuple[Array, Array, Array]:
    """Return the mean, the centre, and how many predictions made them. NaN if none did."""
    return _means(family, _add(_in_blocks(tile, family, sums=_first_sums) for tile in tiles()))


def decompose(tiles: Tiles, target: Array, family: GLM | None = None) -> tuple[Parts, Parts, Array]:
    """Return the parts by row, their averages, and the mean prediction. Without a family, use squared error."""
    mean, centre, count = mean_prediction(tiles, family)
    sums = _add(_in_blocks(tile, family, target, centre, sums=_second_sums) for tile in tiles())
    count = count if sums[0].ndim == count.ndim + 1 else count[..., 0]
    return jax.tree.map(namespace(target).array, (*_parts(sums, count), mean))


def means_of(family: GLM, eta: Array) -> Array:
    return _by_class(family.mean, eta, family)


def _add(terms: Iterator[tuple[Array, ...]]) -> tuple[Array, ...]:
    return functools.reduce(lambda total, term: tuple(a + b for a, b in zip(total, term, strict=True)), terms)


@elementwise(passes=30)
def _in_blocks(tile: Tile, *others: Any, sums: Callable[..., tuple[Array, ...]]) -> tuple[Array, ...]:
    """Add up the sums of as many refits at a time as stay in the cache."""

    def term(block: Block) -> tuple[Array, ...]:
        return sums(Tile(block.of(tile.predictions, 0), block.once(block.of(tile.used, 0))), *others)

    size = len(tile.used)
    return sum_blocks(term, size, min(-(-tile.predictions.size // BLOCK_CELLS), size))


def _harmless(family: GLM | None, tile: Tile) -> tuple[Array, Array]:
    predictions, used = tile
    used = xp.broadcast_to(used.reshape(used.shape + (1,) * (predictions.ndim - 2)), predictions.shape)
    return xp.where(used, predictions, 0 if family is None else family.typical_eta(predictions.dtype)), used


def _by_class(function: Callable[[Array], Array], values: Array, family: GLM) -> Array:
    move = namespace(values).moveaxis
    return move(function(move(values, -1, 0)), 0, -1) if family.n_predictors > 1 else function(values)


def _first_sums(tile: Tile, family: GLM | None) -> tuple[Array, ...]:
    eta, used = _harmless(family, tile)
    mean = natural = eta
    if family is not None:
        mean = means_of(family, eta)
        natural = eta if family.link == "logit" else family.natural[0](mean)  # a chance may round to 1
    return tuple(_column_sums(xp.where(used, each, 0)) for each in (mean, natural, xp.ones_like(eta)))


@elementwise(passes=30)
def _means(family: GLM | None, sums: tuple[Array, ...]) -> tuple[Array, Array, Array]:
    count = sums[2]
    mean, natural = (xp.where(count > 0, each / xp.maximum(count, 1), xp.nan) for each in sums[:2])
    return mean, natural if family is None else _by_class(family.natural[1], natural, family), count


def _second_sums(tile: Tile, family: GLM | None, target: Array, centre: Array) -> tuple[Array, ...]:
    """Sum each refit's share in the bias, the variance and the error, and its square; by row, and averaged."""
    eta, used = _harmless(family, tile)
    centre = xp.where(xp.isnan(centre), target, centre)
    error, variance = (_distance(family, xp.broadcast_to(each, eta.shape), eta) for each in (target, centre))
    used = used if used.ndim == error.ndim else used[..., 0]
    shares = [xp.where(used, each, 0) for each in (error - variance, variance, error)]
    by_row = xp.stack([_column_sums(each**power) for power in (1, 2) for each in shares])
    averages = xp.stack([each.reshape(len(each), -1).mean(1) for each in shares])
    return by_row, xp.concatenate([averages.sum(1), xp.square(averages).sum(1)])


def _column_sums(values: Array) -> Array:
    """Sum by a product, which XLA runs far faster than a reduction over the leading axis."""
    return total(values.reshape(len(values), -1), 0).reshape(values.shape[1:])


def _distance(family: GLM | None, mean: Array, eta: Array) -> Array:
    if family is None:
        return xp.square(mean - eta)
    if family.n_predictors > 1:
        shifted = eta - eta.max(-1, keepdims=True)
        return 2 * (mean * (log_or_zero(mean) - shifted + xp.log(xp.exp(shifted).sum(-1, keepdims=True)))).sum(-1)
    return 2 * family.loss(eta, mean)


@elementwise(passes=30)
def _parts(sums: tuple[Array, ...], count: Array) -> tuple[Parts, Parts]:
    def parts(sums: Array, count: Array) -> Parts:
        means, squares = xp.split(sums / xp.maximum(count, 2)[None], 2)
        freedom = xp.maximum(count - 1, 1)
        # The centre is itself a mean, so some of the variance passes for bias.
        share = means[1] / freedom
        spreads = xp.maximum(squares - means * means, 0) / freedom[None]
        # Without any bias, what is left of its error is that share's own.
        spreads = xp.concatenate([xp.maximum(spreads[:1], 2 * (share * share)[None]), spreads[1:]])
        errors = xp.where(spreads > 0, xp.sqrt(xp.where(spreads > 0, spreads, 1)), spreads)
        return Parts(*(xp.where(count > 1, each, xp.nan) for each in (means[0] - share, means[1] + share, *errors)))

    return parts(sums[0], count), parts(sums[1], count.max())
