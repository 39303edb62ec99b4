"""The check that every part of a model runs on its numbers."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, is_traced


def check_number(owner: object, name: str, wanted: str, valid: Callable[[Array], Array]) -> None:
    """Refuse a concrete value of `owner.name` that is not `valid`, and store a list as one array."""
    value = getattr(owner, name)
    if not is_traced(value):
        numbers = np.asarray(value)
        if numbers.dtype.kind in "OSUcMm" or not np.all(np.isfinite(numbers) & valid(numbers)):
            raise ValueError(f"{type(owner).__name__}: {name} must be {wanted}, got {value!r}")
    if isinstance(value, list | tuple | range) or (hasattr(value, "to_numpy") and not is_traced(value)):
        object.__setattr__(owner, name, jnp.asarray(value) if is_traced(value) else np.asarray(value))
