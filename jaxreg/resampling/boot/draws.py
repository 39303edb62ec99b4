"""Resamples, as weights. Resample `i` depends on the key, `i` and the rows alone.

What is drawn is a unit: a row of positive weight, one repeat of a row with a frequency weight, or a cluster. Units
lie in slots, which are rows or clusters. Draws `2 j` and `2 j + 1` of resample `i` are the hash of `(i, j)`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float, Int, pytree, static
from jaxreg.backend import CACHED_CELLS
from jaxreg.execution.executors import elementwise
from jaxreg.inputs.streams import multiply_high, threefry
from jaxreg.linalg.products import sum_by
from jaxreg.linalg.variates import open_uniform

DRAWING_PASSES = 15  # that NumPy makes over a resample's weights, in effect

Rule = Callable[[Array, Array, Array], tuple[Array, Array]]
"""A rule maps resamples, the numbers of their draws and random bits to the unit that each picks and what it adds."""


@pytree
class Resampler:
    """Draws resamples as weights. It draws units, which lie in slots: a slot is a row, or a cluster of rows."""

    words: Int[Array, " 2"]
    weights: Float[Array, " n"]
    total: Int[Array, ""]  # of units
    counts: Int[Array, " slots"]  # of units in each slot
    order: Int[Array, " slots"] | None  # by stratum, the empty slots last; None if they stand so already
    clusters: Int[Array, " n"] | None  # each row's slot
    strata: Int[Array, " slots"] | None
    block_length: Int[Array, ""] | None
    scheme: str = static()
    repeats: bool = static()  # whether a slot may hold several units
    whole: bool = static()  # whether the weights are plain counts, which saves a pass over them

    def draw(self, resamples: Int[Array, " T"]) -> Float[Array, "T n"]:
        """Draw the weights of the resamples that have these indices."""
        if self.scheme == "bayesian":
            return self._weigh(self._count(resamples, self._exponential))
        return self._weigh(self._count(resamples, self._at_random if self.block_length is None else self._in_blocks))

    def without(self, groups: Int[Array, " T"], n_groups: Array) -> Float[Array, "T n"]:
        """Return the weights that leave out each of these groups of units, or of blocks.

        If there are enough groups, each has one. The rest of a stratum makes up for what it loses.
        """
        length = np.uint32(1) if self.block_length is None else self.block_length

        def keep(groups: Array, draws: Array, _: Array) -> tuple[Array, Array]:
            bits, _ = threefry(xp.zeros(2, xp.uint32), draws // length, draws // length)
            own = xp.where((self.total - 1) // length < n_groups, draws // length, multiply_high(bits, n_groups))
            return draws, (own != groups).astype(self._count_dtype)

        counts = self._count(groups, keep)
        if self.strata is not None:
            kept = xp.segment_sum(counts.T, self.strata, len(self.counts)).T[:, self.strata]
            full, own = (each.astype(counts.dtype)[None] for each in (self.sizes()[self.strata], self.counts))
            counts = xp.where(kept > 0, counts * full / xp.maximum(kept, 1), own)
        return self._weigh(counts)

    def bits(self, resamples: Int[Array, " T"]) -> Int[Array, "T n"]:
        """Draw random bits for each row, which the rows of a cluster share."""
        slots = xp.arange(len(self.counts), dtype=xp.uint32)
        ranks = slots if self.order is None else xp.set_at(slots, self.order, slots)
        bits, _ = threefry(self.words, resamples.astype(xp.uint32)[:, None], ranks[None])
        return bits if self.clusters is None else bits[:, self.clusters]

    def slot_of(self, unit: Array) -> Array:
        place = unit.astype(xp.int32)
        if self.repeats:
            ends = xp.cumsum(self.counts[self.order], dtype=xp.int32)
            place = xp.searchsorted(ends, place, side="right").astype(xp.int32)
        place = xp.minimum(place, len(self.counts) - 1)
        return place if self.order is None else self.order[place]

    def sizes(self) -> Array:
        """Return the number of units in each stratum."""
        assert self.strata is not None
        return sum_by(self.strata, self.counts, len(self.counts))

    def _at_random(self, _: Array, draws: Array, bits: Array) -> tuple[Array, Array]:
        if self.strata is None:
            return multiply_high(bits, self.total), xp.int32(1)
        sizes = self.sizes().astype(xp.uint32)
        stratum = self.strata[self.slot_of(draws)]
        firsts = xp.cumsum(sizes, dtype=xp.uint32) - sizes
        # One draw fewer than a stratum's units, scaled up, or small strata would vary too little (Rao and Wu, 1988).
        size = sizes[stratum].astype(self.weights.dtype)
        amount = xp.where(size == 1, 1, xp.where(draws == firsts[stratum], 0, size / xp.maximum(size - 1, 1)))
        unit = firsts[stratum] + multiply_high(bits, sizes[stratum])
        return unit, xp.broadcast_to(amount, unit.shape)

    def _in_blocks(self, resamples: Array, draws: Array, _: Array) -> tuple[Array, Array]:
        """The series wraps round, so that its ends are drawn as often as its middle."""
        assert self.block_length is not None
        bits, _ = threefry(self.words, resamples, draws // self.block_length)
        return (multiply_high(bits, self.total) + draws % self.block_length) % self.total, xp.int32(1)

    def _exponential(self, _: Array, draws: Array, bits: Array) -> tuple[Array, Array]:
        return draws, -xp.log(open_uniform(bits).astype(self.weights.dtype))

    def _count(self, resamples: Array, rule: Rule) -> Array:
        """Return what each resample's draws add to each slot."""
        n, half, width = len(self.counts), (len(self.counts) + 1) // 2, len(resamples)
        if xp.eager and width > (step := max(CACHED_CELLS // n, 1)):
            return np.concatenate([self._count(resamples[at : at + step], rule) for at in range(0, width, step)])

        def along(values: Array, axis: int) -> Array:
            """XLA is fastest with a hash's two words side by side, and NumPy with the longest axis last."""
            return values.reshape([-1 if each == ((axis + 1) % 3 if xp.eager else axis) else 1 for each in range(3)])

        def cells_and_amounts(block: Array) -> tuple[Array, Array]:
            """Return where the next `2 * half` draws of each resample fall, and what each adds there."""
            counters = block * np.uint32(half) + along(xp.arange(half, dtype=xp.uint32), 1)
            own, second = along(resamples.astype(xp.uint32), 0), along(xp.arange(2, dtype=xp.uint32), 2)
            draws, words = 2 * counters + second, threefry(self.words, own, counters)
            unit, amount = rule(own, draws, np.concatenate(words) if xp.eager else xp.where(second == 0, *words))
            cells = self.slot_of(unit) + n * along(xp.arange(width, dtype=xp.int32), 0)
            surplus = draws >= self.total  # Such a draw falls outside.
            return cells if xp.surely(~surplus) else xp.where(surplus, width * n, cells), amount

        def add_block(block: Array, counts: Array) -> Array:
            # The condition always holds. It keeps XLA from fusing the hash with a reshape, which halves its speed.
            cells, amount = xp.cond(resamples[0] >= 0, cells_and_amounts, lambda _: nothing, block)
            return xp.add_at(counts, cells.ravel(), xp.broadcast_to(amount, cells.shape).ravel() if amount.ndim else 1)

        nothing = xp.placeholder(lambda: cells_and_amounts(np.array(0, np.uint32)))
        counts = xp.zeros(width * n, self._count_dtype)
        if not self.repeats:
            return add_block(xp.uint32(0), counts).reshape(width, n)
        n_blocks = (self.total + np.uint32(2 * half - 1)) // np.uint32(2 * half)
        return xp.fori_loop(np.uint32(0), n_blocks, add_block, counts).reshape(width, n)

    @property
    def _count_dtype(self) -> Any:
        return xp.int32 if self.strata is None and self.scheme != "bayesian" else self.weights.dtype

    def _weigh(self, counts: Array) -> Array:
        counts = counts if self.clusters is None else counts[:, self.clusters]
        if self.whole:
            return counts
        return counts.astype(self.weights.dtype) * (1 if self.repeats else self.weights[None])


def _cells(resampler: Resampler, members: Array, *_: Array) -> int:
    return len(members) * len(resampler.weights)


draw_weights = elementwise(DRAWING_PASSES, _cells)(Resampler.draw)
weights_without = elementwise(DRAWING_PASSES, _cells)(Resampler.without)
