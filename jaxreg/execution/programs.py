"""A limit on how many compiled solvers are kept.

On a CPU each holds up to a thousand memory mappings, and Linux ends a process that needs more than 65,530. With
JAX's own caches, a loop over a hundred shapes would get there.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxreg import backend
from jaxreg.arrays import T, is_traced

MAX_KEPT = 40

_compiled: list[Any] = []  # a jitted function for each of its programs


def compiled(function: Callable[..., T], **options: Any) -> Callable[..., T]:
    @functools.partial(jax.jit, **options)
    @functools.wraps(function)
    def jitted(*arguments: Any) -> T:
        _compiled.append(jitted)
        return function(*arguments)

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        if len(_compiled) > MAX_KEPT:
            stale, _compiled[:] = set(_compiled), []
            for each in stale:
                each.clear_cache()
        return jitted(*arguments)

    return call


def run(function: Callable[..., T], *arguments: Any) -> T:
    """Call a jitted function with the backend's options for the compiler, which only a whole program can have."""
    options = backend.current().compiler_options
    with jax.default_matmul_precision("default"):  # see `linalg.products`
        return (_with_options(function, options) if options and not is_traced(arguments) else function)(*arguments)


@functools.cache
def _with_options(function: Callable[..., T], options: tuple[tuple[str, Any], ...]) -> Callable[..., T]:
    return compiled(inspect.unwrap(function), compiler_options=dict(options))
