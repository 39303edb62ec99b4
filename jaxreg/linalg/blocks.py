"""Passes over long data in blocks of rows, so that their temporaries stay in cache. NumPy's share the cores."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg import backend, cancellation, machine
from jaxreg.array_api import on_numpy, xp
from jaxreg.arrays import Array, Bool, T

MIN_BLOCK = 256
MIN_BLAS_BLOCK = 1024  # rows, with fewer of which BLAS is slow


class Block(NamedTuple):
    start: Any
    size: int
    unseen: Bool[Array, " size"] | None = None  # XLA's last block overlaps the one before, and must not recount it.

    def of(self, array: Array, axis: int) -> Array:
        """Return these rows, unless the array is the same for all."""
        if array.shape[axis] == 1:
            return array
        if self.unseen is None:
            return array[(slice(None),) * (axis % array.ndim) + (slice(self.start, self.start + self.size),)]
        return lax.dynamic_slice_in_dim(array, self.start, self.size, axis % array.ndim, allow_negative_indices=False)

    def once(self, values: Array, axis: int = 0) -> Array:
        """Zero those rows of the block's matrix of `values` that an earlier block has counted."""
        return values if self.unseen is None else jnp.where(jnp.expand_dims(self.unseen, 1 - axis), values, False)


def count_blocks(n: int, width: int) -> int:
    return max(n // max(backend.current().block_cells // width, MIN_BLOCK), 1)


def sum_blocks(
    term: Callable[[Block], T], n: int, n_blocks: int, stride: Array | None = None, add: Callable[..., T] | None = None
) -> T:
    """Add up the terms, which may be pytrees, of all the blocks or of one in every `stride`."""
    size, add = -(-n // n_blocks), add or functools.partial(jax.tree.map, xp.add)
    if xp.eager:
        blocks = [Block(begin, size) for begin in range(0, n, size * (1 if stride is None else int(stride)))]
        return functools.reduce(add, _on_all_cores(lambda own: functools.reduce(add, map(term, own)), blocks))

    def visit(total: T, index: Array) -> T:
        start = jnp.minimum(index * size, n - size)
        return add(total, term(Block(start, size, start + jnp.arange(size, dtype=index.dtype) >= index * size)))

    zero = xp.placeholder(lambda: term(Block(jnp.int32(0), size, jnp.ones(size, bool))))
    if stride is None:  # Reverse-mode differentiation needs a fixed number of turns.
        return lax.scan(lambda total, i: (visit(total, i), None), zero, jnp.arange(n_blocks, dtype=jnp.int32))[0]
    return lax.fori_loop(jnp.int32(0), -(-n_blocks // stride), lambda i, total: visit(total, i * stride), zero)


def over_rows(work: Callable[[slice], T], n: int, width: int) -> list[T]:
    """Return the results of NumPy's `work` on each block of n rows of this width, in order."""
    step = _blas_block(width)
    blocks = [slice(begin, begin + step) for begin in range(0, max(n, 1), step)]
    return [result for run in _on_all_cores(lambda own: list(map(work, own)), blocks) for result in run]


def sum_over_rows(term: Callable[[slice], T], n: int, width: int) -> T:
    """Add up NumPy's terms for such blocks."""
    with on_numpy():
        n_blocks = max(-(-n // _blas_block(width)), 1)
        return sum_blocks(lambda block: term(slice(block.start, block.start + block.size)), max(n, 1), n_blocks)


def _blas_block(width: int) -> int:
    return max(backend.CACHED_CELLS // max(width, 1), MIN_BLAS_BLOCK)


def _on_all_cores(work: Callable[[list[Any]], T], blocks: list[Any]) -> list[T]:
    """Give each core a run of the blocks, unless this is one of a batch's threads, which already fill them."""
    if len(blocks) < 4 or cancellation.scope.get() or (count := min(machine.cores(), len(blocks) // 2)) < 2:
        return [work(blocks)]
    ends = np.linspace(0, len(blocks), count + 1).astype(int)
    first, *others = (blocks[begin:end] for begin, end in itertools.pairwise(ends))
    with ThreadPoolExecutor(count - 1) as pool:
        futures = [pool.submit(copy_context().run, on_numpy()(work), own) for own in others]
        return [work(first), *(future.result() for future in futures)]
