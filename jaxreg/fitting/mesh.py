"""The `mesh=` option of the verbs that make a batch."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxreg.arrays import T, is_traced
from jaxreg.execution.devices import chosen, using
from jaxreg.execution.processes import all_agree
from jaxreg.guards import P, refuse_if_forked
from jaxreg.inputs.convert import is_frame
from jaxreg.inputs.mode import entry_point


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
                given = [verb.__name__, *arguments, *(options[name] for name in sorted(options))]
                if not all_agree(lambda: list(map(_glimpse, given)), chosen()):
                    raise ValueError(
                        "the processes made different calls; each must pass the same data, in the same order"
                    )
            return verb(*arguments, **options)

    return call


def _freely_sharded(given: Any) -> Any:
    """An array on a mesh's explicit axes would need its sharding named at each step."""
    if not isinstance(given, jax.Array) or is_traced(given):
        return given
    if not given.is_fully_addressable:
        raise ValueError("an array spans several processes; give each the same NumPy data, or call under jit")
    if not isinstance(sharding := given.sharding, NamedSharding) or AxisType.Explicit not in sharding.mesh.axis_types:
        return given
    free = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    with jax.set_mesh(None):
        return jax.device_put(given, NamedSharding(free, sharding.spec))


def _glimpse(given: Any) -> Any:
    """Return a few values of an array, which are enough to catch an unseeded generator or a call that one skipped."""
    if isinstance(given, jax.Array) and jnp.issubdtype(given.dtype, jax.dtypes.prng_key):
        given = jax.random.key_data(given)
    if isinstance(given, np.ndarray | jax.Array):
        return given.shape, np.asarray(given[tuple(slice(None, None, -(-n // 8) or 1) for n in given.shape)]).tolist()
    return nw.from_native(given).head(8).rows() if is_frame(given) else given if isinstance(given, int | str) else None
