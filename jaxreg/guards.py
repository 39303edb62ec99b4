"""JAX's debugging guards, and the refusal of a forked process.

The guards are for the caller's own code. Inside jaxreg, NaN marks a value that is not set yet, infinity marks an absent
bound, and statuses and constants move between the host and the device by design.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

P = ParamSpec("P")
T = TypeVar("T")

_forked = False


def unguarded(function: Callable[P, T]) -> Callable[P, T]:
    """Suspend `jax_debug_nans`, `jax_debug_infs`, the transfer guard and NumPy's underflow errors during a call.

    In a forked process, refuse any JAX array, which it could not even print.
    """

    @functools.wraps(function)
    @np.errstate(under="ignore")
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        if _forked and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((arguments, options))):
            refuse_if_forked()
        if not _is_guarded(jax.config):  # to ask is ten times as quick as to suspend
            return function(*arguments, **options)
        with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
            return function(*arguments, **options)

    return call


def unguarded_methods(cls: type[T]) -> type[T]:
    """Apply `unguarded` to the public methods and properties of a result."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name not in ("__getitem__", "__repr__"):
            continue
        if isinstance(member, functools.cached_property):
            member.func = unguarded(member.func)
        elif isinstance(member, property) and member.fget:
            setattr(cls, name, property(unguarded(member.fget), doc=member.__doc__))
        elif inspect.isfunction(member):
            setattr(cls, name, unguarded(member))
    return cls


def refuse_if_forked() -> None:
    """A forked process lacks its parent's threads, and JAX would wait for them for ever."""
    if _forked:
        raise RuntimeError(
            "this process was forked after JAX had started, so JAX would hang in it; spawn workers instead, as with "
            "multiprocessing.get_context('spawn'), or make one call of fit_many or fit_groups"
        )


def _is_guarded(config: Any) -> bool:
    return bool(
        config.jax_debug_nans
        or config.jax_debug_infs
        or config.jax_transfer_guard_host_to_device not in (None, "allow")
        or config.jax_transfer_guard_device_to_host not in (None, "allow")
        or config.jax_transfer_guard_device_to_device not in (None, "allow")
    )


def _note_fork() -> None:
    from jax._src.xla_bridge import backends_are_initialized  # every public way to ask would start them

    global _forked
    _forked = backends_are_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
