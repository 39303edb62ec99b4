"""Spreading a batch over devices. Members are independent, so under `shard_map` no solver talks to another."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxreg import backend
from jaxreg.arrays import T, beside, is_traced, members_from
from jaxreg.execution.processes import check_same_call, share_out
from jaxreg.execution.programs import compiled, run
from jaxreg.guards import P, refuse_if_forked
from jaxreg.inputs.mode import entry_point

MAX_BRIEF = 128  # members, which make only a few tiles
MIN_PLACED = 2**14  # numbers

_given: ContextVar[Mesh | None] = ContextVar("devices", default=None)


def takes_a_mesh(verb: Callable[P, T]) -> Callable[P, T]:
    """Run a verb on the devices of its `mesh=`."""

    @entry_point
    @functools.wraps(verb)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        refuse_if_forked()
        if any(isinstance(given, jax.Array) for given in (*arguments, *options.values())):
            arguments = tuple(map(_freely_sharded, arguments))  # type: ignore[assignment]
            options.update({name: _freely_sharded(given) for name, given in options.items()})
        if (mesh := options.get("mesh")) is None:
            return verb(*arguments, **options)
        if not isinstance(mesh, Mesh):
            raise ValueError(f"mesh must be a jax.sharding.Mesh, such as jax.make_mesh((4,), ('b',)), got {mesh!r}")
        owners = np.unique([device.process_index for device in mesh.devices.flat], return_counts=True)
        if not mesh.local_devices or len(set(owners[1])) > 1:
            raise ValueError("mesh must have the same number of devices in each process that calls with it")
        with using(Mesh(mesh.devices, mesh.axis_names)), contextlib.ExitStack() as stack:
            if is_traced((arguments, options)):  # under the caller's mesh, `shard_map` could not close over arrays
                stack.enter_context(jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())))
            else:
                stack.enter_context(jax.default_device(mesh.local_devices[0]))
                check_same_call([verb.__name__, *arguments, *(options[name] for name in sorted(options))], chosen())
            return verb(*arguments, **options)

    return call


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


class Spread:
    """This process's devices, for a batch of `size` members. Arrays that lead with more than 1 are split among them."""

    def __init__(self, size: int) -> None:
        self.devices = local() if size > 1 and (_given.get() is not None or len(local()) > 1) else ()
        self.count = max(len(self.devices), 1)
        self.brief = size <= MAX_BRIEF and not self.devices and not backend.current().accelerated
        self.share = -(-size // len(chosen()))  # of the batch, for one device

    def width(self, own: int) -> int:
        """Of a tile that gives each device so many members; but at least 2, or they would look shared."""
        return own if self.count == 1 else max(own, 2) * self.count

    def place(self, tree: T, *, whole: bool = False, axis: int = 0) -> T:
        if self.brief:  # to hand a small array over with each call is quicker
            return jax.tree.map(lambda leaf: leaf if leaf.size < MIN_PLACED else jax.device_put(leaf), tree)
        if not self.devices:
            return jax.device_put(tree)
        mesh = _mesh(self.devices)
        specs = jax.tree.map(lambda _: PartitionSpec(), tree) if whole else _specs(tree, mesh, axis)
        return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))

    def fetch(self, results: T, data: object) -> T:
        """Where the caller's own arrays can meet them."""
        return beside(data, results) if self.devices else results

    def call(self, function: Callable[..., T], *own: Any, shared: tuple[Any, ...] = (), axis: int = 0) -> T:
        """A jitted `function(*own, *shared)` on each device, of its members on that `axis`. They lead its results."""
        if not self.devices:
            return run(function, *own, *shared)
        own, shared = self.place(own, axis=axis), self.place(shared, whole=True)
        return run(_sharded(function, _mesh(self.devices), axis), own, shared)


def over_the_mesh(function: Callable[[Any], T], own: Any, size: int) -> T:
    """`function(own)` under a trace. Where that runs is the caller's choice, so only a given mesh splits it."""
    if (mesh := _given.get()) is None or mesh.size < 2 or size < 2:
        return function(own)
    members = members_from(0, max(-(-size // mesh.size), 2) * mesh.size, size)
    own = jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else jnp.asarray(leaf)[members], own)
    with using(_mesh(local()[:1])):
        results = _shard_map(function, mesh, (_specs(own, mesh),))(own)
    return jax.tree.map(lambda leaf: leaf[:size], results)


def among_processes(work: Callable[[Sequence[int]], list[T]], tasks: Sequence[int]) -> list[T]:
    """The results of all the tasks. Within its own, a process keeps to its own devices."""
    if (devices := chosen()) == local():
        return work(tasks)
    with using(_mesh(local())):
        return share_out(work, tasks, devices)


def _freely_sharded(given: Any) -> Any:
    """An array on a mesh's explicit axes would need its sharding named at each step."""
    if not isinstance(given, jax.Array) or is_traced(given):
        return given
    if not given.is_fully_addressable:
        raise ValueError("an array spans several processes; give each the same NumPy data, or call under jit")
    if not isinstance(sharding := given.sharding, NamedSharding) or AxisType.Explicit not in sharding.mesh.axis_types:
        return given
    with jax.set_mesh(None):
        return jax.device_put(
            given, NamedSharding(Mesh(sharding.mesh.devices, sharding.mesh.axis_names), sharding.spec)
        )


@functools.cache
def _mesh(devices: tuple[Any, ...]) -> Mesh:
    """With one axis, and of the type that leaves the caller's own operations free."""
    return Mesh(np.array(devices), ("members",))


def _specs(tree: Any, mesh: Mesh, axis: int = 0) -> Any:
    split = PartitionSpec(*[None] * axis, mesh.axis_names)
    return jax.tree.map(lambda leaf: split if leaf.shape[axis] > 1 else PartitionSpec(), tree)


def _shard_map(function: Callable[..., T], mesh: Mesh, specs: tuple[Any, ...]) -> Callable[..., T]:
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(mesh.axis_names), check_vma=False)


@functools.cache
def _sharded(function: Callable[..., T], mesh: Mesh, axis: int) -> Callable[..., T]:
    def on_each_device(own: tuple[Any, ...], shared: tuple[Any, ...]) -> T:
        return _shard_map(function, mesh, (*_specs(own, mesh, axis), *[PartitionSpec()] * len(shared)))(*own, *shared)

    return compiled(on_each_device)
