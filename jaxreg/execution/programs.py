"""The compiled programs, of which the least recently used are dropped.

On a CPU each holds up to a thousand memory mappings, and Linux ends a process that needs more than 65,530. With
JAX's own caches, a loop over a hundred shapes would get there.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxreg import backend
from jaxreg.array_api import on_jax
from jaxreg.arrays import T, is_traced

MAX_KEPT = 40

savings: dict[Hashable, tuple[float, int]] = {}
"""The seconds that each program would have saved so far, and in how many calls. Dropping it resets the count."""

_kept: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()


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
        if key not in _kept:
            flat.__name__ = function.__name__
            _kept[key] = jax.jit(flat, compiler_options=dict(options or ()))
        _kept.move_to_end(key)
        program = _kept[key]
        while len(_kept) > MAX_KEPT:
            _kept.popitem(last=False)[1].clear_cache()
            savings.clear()
    return program(*leaves)
