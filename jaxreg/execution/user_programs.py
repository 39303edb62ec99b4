"""Compiled programs of a user's own functions, such as a simulation's, which are kept by their text.

If they were kept by the function's identity, one that reads a variable would go on using its old value.
"""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable
from typing import Any

import jax

from jaxreg import backend
from jaxreg.arrays import Array

MAX_KEPT = 16


@dataclasses.dataclass(frozen=True)
class _Program:
    digest: bytes
    light: bool
    compile: Callable[[], jax.stages.Compiled] = dataclasses.field(compare=False)


def compile_once(function: Callable[..., Any], *arguments: Array, light: bool) -> jax.stages.Compiled:
    """Compile the function for these arguments, unless a program with the same text has been compiled already.

    A `light` program gives the same values. It compiles in about half the time, and may run up to half as long again.
    """
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    text = lowered.as_text()
    light = light and not backend.current().accelerated
    build = functools.partial(lowered.compile, {"xla_backend_optimization_level": 1} if light else None)
    # The text does not say what a call to the host does, nor hold an array that JAX has made a further argument.
    if "callback" in text or re.search(rf"@main\(.*%arg{len(arguments)}:", text):
        return build()
    return _compiled(_Program(hashlib.sha256(text.encode()).digest(), light, build))


@functools.lru_cache(maxsize=MAX_KEPT)
def _compiled(program: _Program) -> jax.stages.Compiled:
    return program.compile()
