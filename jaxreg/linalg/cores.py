"""NumPy's passes over long data, in blocks of rows that stay in cache and share the cores."""

import functools
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import jax
import numpy as np

from jaxreg.arrays import T
from jaxreg.backend import CACHED_CELLS
from jaxreg.machine import cores

MIN_BLOCK = 1024  # rows, with fewer of which BLAS is slow


def over_rows(work: Callable[[slice], T], n: int, width: int) -> list[T]:
    """The results of `work` on each block of n rows of this width, in order."""
    return [result for share in _on_all_cores(lambda blocks: list(map(work, blocks)), n, width) for result in share]


def sum_over_rows(term: Callable[[slice], T], n: int, width: int) -> T:
    """The same, with the results added up. They may be pytrees."""

    def total(terms: Iterable[T]) -> T:
        return functools.reduce(lambda first, second: jax.tree.map(np.add, first, second), terms)

    return total(_on_all_cores(lambda blocks: total(map(term, blocks)), n, width))


def _on_all_cores(work: Callable[[list[slice]], T], n: int, width: int) -> list[T]:
    step = max(CACHED_CELLS // max(width, 1), MIN_BLOCK)
    blocks = [slice(begin, begin + step) for begin in range(0, max(n, 1), step)]
    if len(blocks) < 4 or (count := min(cores(), len(blocks) // 2)) < 2:
        return [work(blocks)]
    ends = [len(blocks) * core // count for core in range(count + 1)]
    first, *others = (blocks[slice(*span)] for span in itertools.pairwise(ends))
    with ThreadPoolExecutor(count - 1) as pool:
        # A thread does not inherit NumPy's error state.
        shares = [pool.submit(copy_context().run, work, own) for own in others]
        return [work(first), *(share.result() for share in shares)]
