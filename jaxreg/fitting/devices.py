"""Spreading a batch over devices, and over the processes of `jax.distributed`.

Members are independent, so no solver ever talks to another. On concrete data each process takes its share of the
tiles, `shard_map` splits a tile among that process's devices, and the results are exchanged once, at the end.
"""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreg.arrays import Array, T, is_traced
from jaxreg.fitting.programs import limited_jit, run
from jaxreg.inputs.route import P

AXIS = "members"

_given: ContextVar[tuple[Any, ...] | None] = ContextVar("devices", default=None)


def takes_a_mesh(verb: Callable[P, T]) -> Callable[P, T]:
    """Run a verb on the devices of its `mesh=`."""

    @functools.wraps(verb)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        for array in (*arguments, *options.values()):
            if isinstance(array, jax.Array) and not is_traced(array) and not array.is_fully_addressable:
                raise ValueError("an array spans several processes; give each the same NumPy data, or call under jit")
        if (mesh := options.get("mesh")) is None:
            return verb(*arguments, **options)
        if not isinstance(mesh, Mesh):
            raise ValueError(f"mesh must be a jax.sharding.Mesh, such as jax.make_mesh((4,), ('b',)), got {mesh!r}")
        owners = np.unique([device.process_index for device in mesh.devices.flat], return_counts=True)
        if not mesh.local_devices or len(set(owners[1])) > 1:
            raise ValueError("mesh must have the same number of devices in each process that calls with it")
        with using(mesh.devices.flat), contextlib.ExitStack() as stack:
            if not is_traced((arguments, options)):
                stack.enter_context(jax.default_device(mesh.local_devices[0]))
            return verb(*arguments, **options)

    return call


@contextlib.contextmanager
def using(devices: Any) -> Iterator[None]:
    token = _given.set(tuple(devices))
    try:
        yield
    finally:
        _given.reset(token)


def chosen() -> tuple[Any, ...]:
    """The mesh's devices; or else the one that `jax.default_device` names, or all of this process's."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return _given.get() or (
        tuple(jax.local_devices(backend=default)) if isinstance(default, str | None) else (default,)
    )


def local() -> tuple[Any, ...]:
    return tuple(device for device in chosen() if device.process_index == jax.process_index())


class Spread:
    """This process's devices, for a batch of `size` members. Arrays that lead with more than 1 are split among them."""

    def __init__(self, size: int) -> None:
        self.devices = local() if size > 1 else ()
        self.count = max(len(self.devices), 1)
        self.share = -(-size // len(chosen()))  # of the batch, for one device

    def width(self, own: int) -> int:
        """Of a tile that gives each device so many members; but at least 2, or they would look shared."""
        return own if self.count == 1 else max(own, 2) * self.count

    def place(self, tree: T, *, whole: bool = False, axis: int = 0) -> T:
        if self.count == 1:
            return jax.device_put(tree)
        mesh = _mesh(self.devices)
        specs = jax.tree.map(lambda _: PartitionSpec(), tree) if whole else _specs(tree, axis)
        return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))

    def fetch(self, tree: T, beside: Array) -> T:
        """Results on one device, where the caller's own arrays can meet them."""
        return tree if self.count == 1 else jax.device_put(tree, min(beside.devices(), key=lambda device: device.id))

    def call(self, function: Callable[..., T], *own: Any, shared: tuple[Any, ...] = (), axis: int = 0) -> T:
        """A jitted `function(*own, *shared)` on each device, of its members on that `axis`. They lead its results."""
        if self.count == 1:
            return run(function, *own, *shared)
        own, shared = self.place(own, axis=axis), self.place(shared, whole=True)
        return run(_sharded(function, _mesh(self.devices), axis), own, shared)


def over_the_mesh(function: Callable[[Any], T], own: Any, size: int) -> T:
    """`function(own)` under a trace. Where that runs is the caller's choice, so only a given mesh splits it."""
    devices = _given.get() or ()
    if len(devices) < 2 or size < 2:
        return function(own)
    members = np.minimum(np.arange(max(-(-size // len(devices)), 2) * len(devices), dtype=np.int32), size - 1)
    own = jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else jnp.asarray(leaf)[members], own)
    with using(local()[:1]):
        results = _shard_map(function, _mesh(devices), (_specs(own),))(own)
    return jax.tree.map(lambda leaf: leaf[:size], results)


def among_processes(work: Callable[[Sequence[int]], list[T]], tasks: Sequence[int]) -> list[T]:
    """The results of all the tasks, of which this process does its share."""
    leaders = tuple({device.process_index: device for device in chosen()}.values())
    if len(leaders) == 1:
        return work(tasks)
    rank = [device.process_index for device in leaders].index(jax.process_index())
    with using(local()):
        message = np.frombuffer(pickle.dumps(work(tasks[rank :: len(leaders)])), np.uint8)
    longest = int(_exchange(np.array([len(message).bit_length()], np.int32), leaders).max())
    shares = [pickle.loads(own) for own in _exchange(np.pad(message, (0, 2**longest - len(message))), leaders)]
    return [shares[place % len(leaders)][place // len(leaders)] for place in range(len(tasks))]


def _exchange(mine: np.ndarray, leaders: tuple[Any, ...]) -> np.ndarray:
    """Every process's array, stacked."""
    mesh = _mesh(leaders)
    parts = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec(AXIS)), mine[None])
    return np.asarray(jax.jit(_same, out_shardings=NamedSharding(mesh, PartitionSpec()))(parts))


def _same(array: Array) -> Array:
    return array


@functools.cache
def _mesh(devices: tuple[Any, ...]) -> Mesh:
    """With one axis, and of the type that leaves the caller's own operations free."""
    return Mesh(np.array(devices), (AXIS,))


def _specs(tree: Any, axis: int = 0) -> Any:
    split = PartitionSpec(*[None] * axis, AXIS)
    return jax.tree.map(lambda leaf: split if leaf.shape[axis] > 1 else PartitionSpec(), tree)


def _shard_map(function: Callable[..., T], mesh: Mesh, specs: tuple[Any, ...]) -> Callable[..., T]:
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(AXIS), check_vma=False)


@functools.cache
def _sharded(function: Callable[..., T], mesh: Mesh, axis: int) -> Callable[..., T]:
    def on_each_device(own: tuple[Any, ...], shared: tuple[Any, ...]) -> T:
        return _shard_map(function, mesh, (*_specs(own, axis), *[PartitionSpec()] * len(shared)))(*own, *shared)

    return limited_jit(on_each_device)
