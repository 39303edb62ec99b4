"""Sharing tiles among the processes of `jax.distributed`, which exchange their results once, at the end."""

import hashlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreg.arrays import Array, T


def share_out(work: Callable[[Sequence[int]], list[T]], tasks: Sequence[int], devices: Sequence[Any]) -> list[T]:
    """The results of all the tasks, of which this process does its share."""
    leaders = _leaders(devices)
    rank = [device.process_index for device in leaders].index(jax.process_index())
    failure = None
    try:
        mine: list[T] | str = work(tasks[rank :: len(leaders)])
    except Exception as error:  # the others are waiting, and must not take the next call's results for this one's
        mine, failure = repr(error), error
    shares = _gather(mine, leaders)
    for other, share in enumerate(shares):
        if isinstance(share, str):
            raise failure or RuntimeError(f"process {leaders[other].process_index} failed with {share}")
    return [shares[place % len(leaders)][place // len(leaders)] for place in range(len(tasks))]


def _leaders(devices: Sequence[Any]) -> tuple[Any, ...]:
    """A device of each process."""
    return tuple({device.process_index: device for device in devices}.values())


def all_agree(describe: Callable[[], object], devices: Sequence[Any]) -> bool:
    """Tell whether every process gives a description with the same text."""
    if len(leaders := _leaders(devices)) == 1:
        return True
    digest = np.frombuffer(hashlib.sha256(repr(describe()).encode()).digest(), np.uint8)
    return bool((_exchange(digest, leaders) == digest).all())


def _gather(mine: Any, leaders: tuple[Any, ...]) -> list[Any]:
    """Every process's object. Tiles differ in shape, so they travel as bytes."""
    message = np.frombuffer(pickle.dumps(mine), np.uint8)
    longest = int(_exchange(np.array([len(message).bit_length()], np.int32), leaders).max())
    return [pickle.loads(own) for own in _exchange(np.pad(message, (0, 2**longest - len(message))), leaders)]


def _exchange(mine: np.ndarray, leaders: tuple[Any, ...]) -> np.ndarray:
    """Every process's array, stacked."""
    mesh = Mesh(np.array(leaders), ("processes",))
    with jax.core.eval_context(), jax.set_mesh(None):
        parts = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("processes")), mine[None])
        return np.asarray(jax.jit(_same, out_shardings=NamedSharding(mesh, PartitionSpec()))(parts))


def _same(array: Array) -> Array:
    return array
