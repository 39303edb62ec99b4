"""The walk over the tiles of concrete data."""

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import jax

from jaxreg import backend, cancellation, machine
from jaxreg.arrays import T, x64_enabled
from jaxreg.execution import devices
from jaxreg.guards import unguarded
from jaxreg.progress import progress

MAX_WORKING_BYTES = 2**29
SIGNAL_INTERVAL = 0.2  # seconds


def walk(
    work: Callable[[int], T], size: int, width: int, member_bytes: int, counts: int = 1, threads: int = 0
) -> list[T]:
    """`work(begin)` for each tile of `width` members, on as many threads as memory allows, in every process.

    Each member `counts` as so many fits.
    """
    here = backend.current()
    room = max(min(MAX_WORKING_BYTES, here.memory // 4), 3 * here.tile_bytes) * len(devices.local())

    def share(beginnings: Sequence[int]) -> list[T]:
        sizes = [min(width, size - begin) * counts for begin in beginnings]
        with progress(sum(sizes)) as advance:
            if len(beginnings) > 1:
                n_threads = max(1, min(threads or here.threads, 2 * machine.cores(), room // (width * member_bytes)))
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
