"""The walk over the tiles of concrete data."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax

from jaxreg import backend, cancellation, machine
from jaxreg.arrays import T, x64_enabled
from jaxreg.execution import devices
from jaxreg.guards import unguarded
from jaxreg.linalg.inverse import MAX_SWEEP_SIZE
from jaxreg.progress import progress

MAX_WORKING_BYTES = 2**29
MIN_THREADED_CELLS = 2**23
MIN_THREADED_SIDE = 1024  # of a Hessian
MIN_LIMITED_CELLS = 2**12  # with fewer it takes one anyway
SIGNAL_INTERVAL = 0.2  # seconds

_limiting = threading.Lock()
_holders: list[object] = []  # the call that has limited BLAS, listed once for each of its holds
_original_sizes: dict[Any, int] = {}  # of the thread pools that it limited


def walk(work: Callable[[int], T], size: int, width: int, member_bytes: int, counts: int = 1) -> list[T]:
    """`work(begin)` for each tile of `width` members, on as many threads as memory allows, in every process.

    Each member `counts` as so many fits.
    """
    here = backend.current()
    room = max(min(MAX_WORKING_BYTES, here.memory // 4), 3 * here.tile_bytes) * len(devices.local())

    def share(beginnings: Sequence[int]) -> list[T]:
        sizes = [min(width, size - begin) * counts for begin in beginnings]
        with progress(sum(sizes)) as advance:
            if len(beginnings) > 1:
                n_threads = max(1, min(here.threads, 2 * machine.cores(), room // (width * member_bytes)))
                return _in_threads(work, beginnings, n_threads, lambda place: advance(sizes[place]))
            results = list(map(work, beginnings))
            advance(sum(sizes))
            return results

    return devices.among_processes(share, range(0, size, width))


def _in_threads(
    work: Callable[[int], T], tasks: Sequence[int], n_threads: int, done: Callable[[int], object]
) -> list[T]:
    """Return the results in order, and call `done` with the place of each."""
    x64, device = x64_enabled(), jax.config.jax_default_device  # type: ignore[attr-defined]

    @unguarded
    def in_thread(task: int) -> T:
        cancellation.checkpoint()
        with jax.enable_x64(x64), jax.default_device(device):  # a thread inherits neither
            return jax.block_until_ready(work(task))

    pool, results, interrupted = ThreadPoolExecutor(n_threads), [], False
    try:
        with cancellation.cancel_scope():
            # The context holds that scope, the mesh and NumPy's error state.
            for future in [pool.submit(contextvars.copy_context().run, in_thread, task) for task in tasks]:
                while not future.done():  # a signal does not always end a wait that has no time limit
                    wait([future], SIGNAL_INTERVAL)
                results.append(future.result())
                done(len(results) - 1)
        return results
    except KeyboardInterrupt:
        interrupted = True  # A compiled program cannot be stopped, so the tiles under way end in the background.
        raise
    finally:
        pool.shutdown(wait=not interrupted, cancel_futures=True)


@contextlib.contextmanager
def lone_blas(cells: int = MIN_LIMITED_CELLS) -> Iterator[None]:
    """Keep BLAS to one thread, unless its matrices are large. Its idle threads spin, and halve the others' speed.

    The limit is the whole process's, and another caller's thread may not be allowed to lift it. So the call that sets
    it also lifts it, and a call that overlaps with that one changes nothing.
    """
    if not MIN_LIMITED_CELLS <= cells < MIN_THREADED_CELLS:
        yield
        return
    call = cancellation.scope.get() or threading.current_thread()
    with _limiting:
        if not _holders:
            sizes = {pool: pool.num_threads for pool in _thread_pools().lib_controllers}
            _original_sizes.update({pool: size for pool, size in sizes.items() if size != 1})
            _resize(dict.fromkeys(_original_sizes, 1))
        if holds := not _holders or _holders[0] is call:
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


def lone_lapack(n_coef: int, *, careful: bool = False) -> contextlib.AbstractContextManager[None]:
    """The same for a compiled solver. The quick path calls LAPACK only for large Hessians."""
    wanted = (careful or n_coef > MAX_SWEEP_SIZE) and n_coef < MIN_THREADED_SIDE
    return lone_blas() if wanted else contextlib.nullcontext()


def _resize(sizes: dict[Any, int]) -> None:
    for pool, size in sizes.items():
        pool.set_num_threads(size)
    # threadpoolctl reserves OpenBLAS for the thread that has changed it, until that thread leaves such a block.
    with _thread_pools().select().limit():
        pass


@functools.cache
def _thread_pools() -> Any:
    import scipy.linalg  # noqa: F401, since only a library that is loaded can be found
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
