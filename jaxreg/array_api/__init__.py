"""The array namespace `xp`, against which every solver is written once.

It is `jax.numpy` with JAX's control flow, except inside `on_numpy()`, where it is NumPy with Python's. Code that uses
it must never update an array in place: `x *= y` rebinds in JAX, but would overwrite the caller's data in NumPy.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.array_api import dual, jax_api, numpy_api
from jaxreg.arrays import T, is_jax

__all__ = ["custom_derivative", "following", "iterate", "on_jax", "on_numpy", "xp"]

_COMMON = [name for name in vars(jnp).keys() & vars(np).keys() if not name.startswith("_")]
_JAX = {name: vars(jnp)[name] for name in _COMMON} | {name: getattr(jax_api, name) for name in numpy_api.__all__}
_NUMPY = {name: vars(np)[name] for name in _COMMON} | {name: getattr(numpy_api, name) for name in numpy_api.__all__}
_UNCHANGED = contextlib.nullcontext()


class _Namespace(threading.local):
    """Each thread's own attributes, which are as quick to look up as a module's."""

    def __init__(self) -> None:
        vars(self).update(_JAX)


if TYPE_CHECKING:
    xp: Any
else:
    xp = _Namespace()


@contextlib.contextmanager
def _using(names: dict[str, Any]) -> Iterator[None]:
    if xp.eager == names["eager"]:
        yield
        return
    vars(xp).update(names)
    try:
        yield
    finally:
        vars(xp).update(_JAX if names is _NUMPY else _NUMPY)


@contextlib.contextmanager
def on_numpy() -> Iterator[None]:
    """Make `xp` NumPy in this thread. As under XLA, NaN and overflow are values and not warnings."""
    with _using(_NUMPY), np.errstate(all="ignore"):
        yield


def on_jax() -> contextlib.AbstractContextManager[None]:
    """Make `xp` JAX again, to trace a program from inside `on_numpy()`."""
    return _using(_JAX)


def following(*arrays: object) -> contextlib.AbstractContextManager[None]:
    """Use the namespace of these arrays, for code that is also called from outside a solver."""
    if any(map(is_jax, arrays)):
        return on_jax()
    return _UNCHANGED if xp.eager else on_numpy()


def iterate(unfinished: Callable[[T], Any], advance: Callable[[T], T], state: T) -> T:
    """Run the `while_loop` of the state's namespace, for code outside the solvers. Its body sees `xp` unchanged."""
    with following(*jax.tree.leaves(state)):
        while_loop = xp.while_loop
    return while_loop(unfinished, advance, state)


def custom_derivative(*rules: Callable[..., Any] | None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give an elementwise function a `rule(tangent, value, *arguments)` for each argument, in both namespaces."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        traced = jax.custom_jvp(function)
        traced.defjvps(*rules)
        return lambda *arguments: dual.apply(function, rules, arguments) if xp.eager else traced(*arguments)

    return decorate
