"""Keeping BLAS to one thread during a call. Its idle threads spin, and halve the speed of jaxreg's own."""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from jaxreg import cancellation

MIN_LIMITED_CELLS = 2**15  # With fewer it takes one thread anyway.
MIN_THREADED_CELLS = 2**23  # With so many, its own threads pay.
MIN_THREADED_SIDE = 1024  # of a Hessian

_limiting = threading.Lock()
_holders: list[object] = []  # the call that has limited BLAS, listed once for each of its holds
_original_sizes: dict[Any, int] = {}  # of the thread pools that it limited


@contextlib.contextmanager
def lone_blas(cells: int = MIN_LIMITED_CELLS, *, scipy: bool = False) -> Iterator[None]:
    """Limit BLAS, for matrices of so many cells. SciPy has its own, which is loaded first if the work needs it.

    The limit is the whole process's, and another caller's thread may not be allowed to lift it. So the call that sets
    it also lifts it, and a call that overlaps with that one changes nothing.
    """
    if not MIN_LIMITED_CELLS <= cells < MIN_THREADED_CELLS:
        yield
        return
    if scipy:
        importlib.import_module("scipy.linalg")
    call = cancellation.scope.get() or threading.current_thread()
    with _limiting:
        if holds := not _holders or _holders[0] is call:
            sizes = {pool: pool.num_threads for pool in _thread_pools().lib_controllers}
            if threaded := {pool: size for pool, size in sizes.items() if size != 1}:
                _original_sizes.update(threaded)
                _resize(dict.fromkeys(threaded, 1))
            _holders.append(call)
    try:
        yield
    finally:
        with _limiting:
            if holds:
                _holders.pop()
            if not _holders:
                _resize(_original_sizes)
                _original_sizes.clear()


def _resize(sizes: dict[Any, int]) -> None:
    for pool, size in sizes.items():
        pool.set_num_threads(size)
    # threadpoolctl reserves OpenBLAS for the thread that has changed it, until that thread leaves such a block.
    with _thread_pools().select().limit():
        pass


def _thread_pools() -> Any:
    return _loaded_pools("scipy.linalg" in sys.modules)


@functools.cache
def _loaded_pools(with_scipy: bool) -> Any:
    """Only a library that is loaded can be found, so they are looked for again once SciPy's is."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
