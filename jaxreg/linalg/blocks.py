"""Passes over long data in blocks of rows, so that their temporaries stay in cache."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg import backend
from jaxreg.arrays import Array, T

MIN_BLOCK = 256


class Block(NamedTuple):
    start: Array
    size: int
    fresh: Array  # (size,): the last block overlaps the one before, and must not count those rows again

    def of(self, array: Array, axis: int) -> Array:
        """These rows, unless the array is the same for all."""
        if array.shape[axis] == 1:
            return array
        return lax.dynamic_slice_in_dim(array, self.start, self.size, axis % array.ndim, allow_negative_indices=False)


def count_blocks(n: int, width: int) -> int:
    return max(n // max(backend.current().block_cells // width, MIN_BLOCK), 1)


def accumulate(update: Callable[[T, Block], T], total: T, n: int, n_blocks: int, stride: Array | None = None) -> T:
    """Update `total` with each block in turn, or with one in every `stride`."""
    size = -(-n // n_blocks)

    def visit(total: T, index: Array) -> T:
        start = jnp.minimum(index * size, n - size)
        return update(total, Block(start, size, start + jnp.arange(size, dtype=index.dtype) >= index * size))

    if stride is None:  # a fixed number of turns, as reverse-mode differentiation needs
        return lax.scan(lambda total, i: (visit(total, i), None), total, jnp.arange(n_blocks, dtype=jnp.int32))[0]
    return lax.fori_loop(jnp.int32(0), -(-n_blocks // stride), lambda i, total: visit(total, i * stride), total)


def sum_blocks(term: Callable[[Block], T], n: int, n_blocks: int, stride: Array | None = None) -> T:
    size = -(-n // n_blocks)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: term(Block(jnp.int32(0), size, jnp.ones(size, bool)))))
    return accumulate(lambda total, block: jax.tree.map(jnp.add, total, term(block)), zero, n, n_blocks, stride)
