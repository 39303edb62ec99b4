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
MIN_THREADED_SIDE = 1024  # of a Hessian
MIN_LIMITED_CELLS = 2**12  # with fewer it takes one anyway

_limiting = threading.Lock()
_limits: list[Any] = []  # the one limit on BLAS, listed once for each caller that holds it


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
    if not MIN_LIMITED_CELLS <= cells < MIN_THREADED_CELLS:
        yield
        return
    # The limit is the whole process's, so the first caller sets it and the last puts it back.
    with _limiting:
        _limits.append(_limits[0] if _limits else _thread_pools().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _limiting:
            limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()


def lone_lapack(n_coef: int, *, careful: bool = False) -> contextlib.AbstractContextManager[None]:
    """The same for a compiled solver. The quick path calls LAPACK only for large Hessians."""
    wanted = (careful or n_coef > MAX_SWEEP_SIZE) and n_coef < MIN_THREADED_SIDE
    return lone_blas() if wanted else contextlib.nullcontext()


@functools.cache
def _thread_pools() -> Any:
    import scipy.linalg  # noqa: F401, since only a library that is loaded can be found
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
