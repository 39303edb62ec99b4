"""The walk over the tiles of concrete data."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxreg import backend
from jaxreg.arrays import T, x64_enabled
from jaxreg.fitting import devices
from jaxreg.linalg.inverse import MAX_SWEEP_SIZE
from jaxreg.progress import progress

MAX_WORKING_BYTES = 2**29
MIN_THREADED_CELLS = 2**23
MIN_LIMITED_CELLS = 2**12  # with fewer it takes one anyway

_limiting = threading.Lock()


def walk(work: Callable[[int], T], size: int, width: int, member_bytes: int, counts: int = 1) -> list[T]:
    """`work(begin)` for each tile of `width` members, on as many threads as memory allows, in every process.

    Each member `counts` as so many fits.
    """
    x64, device, here = x64_enabled(), jax.config.jax_default_device, backend.current()  # type: ignore[attr-defined]
    room = max(MAX_WORKING_BYTES, 3 * here.tile_bytes) * len(devices.local())

    def in_thread(begin: int) -> T:
        with jax.enable_x64(x64), jax.default_device(device):  # a thread inherits neither
            return jax.block_until_ready(work(begin))

    def share(beginnings: Sequence[int]) -> list[T]:
        pool = ThreadPoolExecutor(max(1, min(here.threads, room // (width * member_bytes))))
        results = []
        try:
            with progress(sum(min(width, size - begin) for begin in beginnings) * counts) as advance:
                context = contextvars.copy_context()  # which holds the mesh, and NumPy's error state
                threaded = len(beginnings) > 1
                done = (
                    pool.map(lambda at: context.copy().run(in_thread, at), beginnings)
                    if threaded
                    else map(work, beginnings)
                )
                for begin, result in zip(beginnings, done, strict=True):
                    results.append(result)
                    advance(min(width, size - begin) * counts)
            return results
        finally:
            pool.shutdown(cancel_futures=True)  # after Ctrl-C, only the tiles under way are finished

    return devices.among_processes(share, range(0, size, width))


@contextlib.contextmanager
def lone_blas(cells: int = MIN_LIMITED_CELLS) -> Iterator[None]:
    """Keep BLAS to one thread, unless its matrices are large. Its idle threads spin, and halve the others' speed."""
    # The limit is the whole process's, so only one caller may set it and put it back.
    if not MIN_LIMITED_CELLS <= cells < MIN_THREADED_CELLS or not _limiting.acquire(blocking=False):
        yield
        return
    try:
        with _thread_pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        _limiting.release()


def lone_lapack(n_coef: int) -> contextlib.AbstractContextManager[None]:
    """The same for a compiled solver, which hands LAPACK its Hessians if they are large."""
    return lone_blas(8 * n_coef**2 * (n_coef > MAX_SWEEP_SIZE))


@functools.cache
def _thread_pools() -> Any:
    import scipy.linalg  # noqa: F401, since only a library that is loaded can be found
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
