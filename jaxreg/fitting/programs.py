"""A limit on how many compiled solvers are kept.

On a CPU each holds up to a thousand memory mappings, and Linux ends a process that needs more than 65,530. With
JAX's own caches, a loop over a hundred shapes would get there.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxreg.arrays import T

MAX_KEPT = 40

_compiled: list[Any] = []  # a jitted function for each of its programs


def limited_jit(function: Callable[..., T]) -> Callable[..., T]:
    @jax.jit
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
