"""Everything that depends on the kind of device: sizes, precision and factorisation. The solvers only read these."""

import contextlib
import functools
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxreg import machine

CACHED_CELLS = 2**17  # of a block of rows that stays in a CPU's cache
HOST_MEMORY = machine.memory()
T = TypeVar("T")


class Backend(NamedTuple):
    accelerated: bool  # if so, a batch of matrices is factorised at once, and a large design is prepared on the device
    has_float64: bool
    memory: int  # bytes
    tile_bytes: int  # of working memory that a tile aims for
    least_tile_bytes: int  # below which more tiles gain nothing
    most_tile_bytes: int
    max_tile: int  # members
    threads: int  # tiles under way at once
    block_cells: int  # of the rows that are summed at a time
    pair_bytes: int  # that the products of a design's columns may take
    compiler_options: tuple[tuple[str, Any], ...] = ()


def current() -> Backend:
    """Describe JAX's default device."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return _of(jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device)


def on_the_host() -> contextlib.AbstractContextManager[Any]:
    """Run small steps on the CPU, since an accelerator would slow them, unless JAX was told to leave it out."""
    allowed = current().accelerated and "cpu" in (jax.config.jax_platforms or "cpu")  # type: ignore[attr-defined]
    return jax.default_device(jax.local_devices(backend="cpu")[0]) if allowed else contextlib.nullcontext()


def fetched(tree: T) -> T:
    """Convert to NumPy. A CPU's arrays are read where they lie, which is quicker than to ask for a transfer."""
    return jax.device_get(tree) if current().accelerated else jax.tree.map(np.asarray, tree)


def cpu() -> Backend:
    """A tile, and a block of rows, stay in cache. Of a core's two threads, one has a tile waiting."""
    return Backend(
        accelerated=False,
        has_float64=True,
        memory=HOST_MEMORY,
        tile_bytes=14 * 2**20,
        least_tile_bytes=0,
        most_tile_bytes=min(2**28, HOST_MEMORY // 8),
        max_tile=1024,
        threads=2 * machine.cores(),
        block_cells=CACHED_CELLS,
        pair_bytes=2**23,
        compiler_options=(("xla_cpu_prefer_vector_width", 512),),  # where there are such vectors; XLA's default is 256
    )


def accelerator(platform: str, memory: int) -> Backend:
    """A small tile's time goes to launching kernels. While one tile is solved, two more are sent or fetched."""
    return Backend(
        accelerated=True,
        has_float64=platform != "tpu",
        memory=memory,
        tile_bytes=memory // 16,
        least_tile_bytes=min(2**29, memory // 16),
        most_tile_bytes=memory // 8,
        max_tile=2**16,
        threads=3,
        block_cells=memory // 256,
        pair_bytes=memory // 32,
        # Triton's matrix products take three times as long to compile as cuBLAS's, and at these shapes run no faster.
        compiler_options=(("xla_gpu_enable_triton_gemm", False),) if platform == "gpu" else (),
    )


def check_room(members: int, numbers: int, *, on_host: bool) -> None:
    """Refuse at once a batch whose results, of so many `numbers` for each member, cannot be held."""
    needed = 8 * members * numbers
    memory = HOST_MEMORY if on_host else current().memory
    if needed > memory:
        raise ValueError(
            f"the results of {members:,} fits would take about {needed / 1e9:,.0f} GB, and the "
            f"{'machine' if on_host else 'device'} has {memory / 1e9:,.0f} GB; ask for fewer at a time"
        )


@functools.cache
def _of(device: Any) -> Backend:
    return cpu() if device.platform == "cpu" else accelerator(device.platform, _memory(device))


def _memory(device: Any) -> int:
    """Return the bytes that JAX's allocator may take. One that only asks the driver does not say."""
    return (device.memory_stats() or {}).get("bytes_limit") or 2**33
