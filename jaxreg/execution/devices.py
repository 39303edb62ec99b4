"""Spreading a batch over devices. Members are independent, so under `shard_map` no solver talks to another."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxreg.arrays import T, members_from
from jaxreg.execution.processes import share_out

_given: ContextVar[Mesh | None] = ContextVar("devices", default=None)


@contextlib.contextmanager
def using(mesh: Mesh) -> Iterator[None]:
    token = _given.set(mesh)
    try:
        yield
    finally:
        _given.reset(token)


def chosen() -> tuple[Any, ...]:
    """The mesh's devices; or else the one that `jax.default_device` names, or all of this process's."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    if (mesh := _given.get()) is not None:
        return tuple(mesh.devices.flat)
    return tuple(jax.local_devices(backend=default)) if isinstance(default, str | None) else (default,)


def local() -> tuple[Any, ...]:
    return tuple(device for device in chosen() if device.process_index == jax.process_index())


def for_a_batch() -> tuple[Any, ...]:
    """Return the devices of this process to split a tile among; none if it has one, and was given no mesh."""
    return own if len(own := local()) > 1 or _given.get() is not None else ()


def on_each_device(own: Any, shared: Any, *, function: Callable[..., T], mesh: Mesh, axis: int, static: Any) -> T:
    layout = (*specs(own, mesh, axis), *[PartitionSpec()] * len(shared))
    return _shard_map(functools.partial(function, **dict(static)), mesh, layout)(*own, *shared)


def over_the_mesh(function: Callable[[Any], T], own: Any, size: int) -> T:
    """`function(own)` under a trace. Where that runs is the caller's choice, so only a given mesh splits it."""
    if (mesh := _given.get()) is None or mesh.size < 2 or size < 2:
        return function(own)
    members = members_from(0, max(-(-size // mesh.size), 2) * mesh.size, size)
    own = jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else jnp.asarray(leaf)[members], own)
    with using(mesh_of(local()[:1])):
        results = _shard_map(function, mesh, (specs(own, mesh),))(own)
    return jax.tree.map(lambda leaf: leaf[:size], results)


def among_processes(work: Callable[[Sequence[int]], list[T]], tasks: Sequence[int]) -> list[T]:
    """The results of all the tasks. Within its own, a process keeps to its own devices."""
    if (devices := chosen()) == local():
        return work(tasks)
    with using(mesh_of(local())):
        return share_out(work, tasks, devices)


@functools.cache
def mesh_of(devices: tuple[Any, ...]) -> Mesh:
    """With one axis, and of the type that leaves the caller's own operations free."""
    return Mesh(np.array(devices), ("members",))


def specs(tree: Any, mesh: Mesh, axis: int = 0) -> Any:
    split = PartitionSpec(*[None] * axis, mesh.axis_names)
    return jax.tree.map(lambda leaf: split if leaf.shape[axis] > 1 else PartitionSpec(), tree)


def _shard_map(function: Callable[..., T], mesh: Mesh, layout: tuple[Any, ...]) -> Callable[..., T]:
    return jax.shard_map(
        function, mesh=mesh, in_specs=layout, out_specs=PartitionSpec(mesh.axis_names), check_vma=False
    )
