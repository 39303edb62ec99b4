"""The compiled programs, of which the least recently used are dropped.

On a CPU each holds up to a thousand memory mappings, and Linux ends a process that needs more than 65,530. With
JAX's own caches, a loop over a hundred shapes would get there.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxreg import backend
from jaxreg.array_api import on_jax
from jaxreg.arrays import T, is_traced

MAX_KEPT = 40
MAX_COUNTED = 4096  # jobs whose savings are remembered


@dataclasses.dataclass
class Savings:
    """What compiling a job would have saved so far: an estimate in seconds, and the steps that NumPy took."""

    seconds: float = 0.0
    steps: int = 0
    calls: int = 0
    last_used: int = 0

    def add_steps(self, steps: int) -> None:
        with _lock:
            self.steps += steps


savings: dict[Hashable, Savings] = {}
_kept: collections.OrderedDict[Hashable, tuple[Any, int]] = collections.OrderedDict()
_lock, _uses = threading.Lock(), itertools.count()


def counted(job: Hashable, seconds: float, *, keep: bool) -> Savings:
    """Return a job's savings with one more call's `seconds`, and remember them if they are to `keep`."""
    with _lock:
        old = savings.get(job, Savings())
        new = Savings(old.seconds + seconds, old.steps, old.calls + 1, next(_uses))
        if keep:
            if len(savings) >= MAX_COUNTED:
                savings.clear()
            savings[job] = new
    return new


def compiled(function: Callable[..., T]) -> Callable[..., T]:
    """Make a function `jax.jit`'s, as a part of the caller's program. Its keyword arguments are static."""
    return functools.wraps(function)(lambda *arguments, **static: _call(function, arguments, static, None))


def run(function: Callable[..., T], /, *arguments: Any, **static: Any) -> T:
    """Do the same with the backend's options for the compiler, which only a whole program can have."""
    return _call(function, arguments, static, None if is_traced(arguments) else backend.current().compiler_options)


def _call(function: Callable[..., T], arguments: Any, static: dict[str, Any], options: tuple[Any, ...] | None) -> T:
    leaves, structure = jax.tree.flatten(arguments)
    key = function, structure, tuple(getattr(leaf, "shape", ()) for leaf in leaves), tuple(static.items()), options

    def flat(*leaves: Any) -> T:
        # See `linalg.products` for why a whole program waives full precision.
        with on_jax(), contextlib.nullcontext() if options is None else jax.default_matmul_precision("default"):
            return function(*jax.tree.unflatten(structure, leaves), **static)

    with _lock:
        flat.__name__ = function.__name__
        program = _kept.pop(key)[0] if key in _kept else jax.jit(flat, compiler_options=dict(options or ()))
        _kept[key] = program, next(_uses)
        while len(_kept) > MAX_KEPT:
            dropped, last_used = _kept.popitem(last=False)[1]
            dropped.clear_cache()
            # A job that is as stale has lost its program too, and must earn another.
            for job in [job for job, own in savings.items() if own.last_used < last_used]:
                del savings[job]
    return program(*leaves)
