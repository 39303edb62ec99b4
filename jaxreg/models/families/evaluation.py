"""A family's elementwise methods on NumPy arrays, even if it is written in `jax.numpy`, as a user's is."""

import functools
from typing import Any

import jax
import numpy as np

from jaxreg.array_api import on_jax, xp
from jaxreg.arrays import Array, fresh
from jaxreg.backend import on_the_host
from jaxreg.models.families.base import Family
from jaxreg.models.families.custom import Custom

CHUNK = 8192  # elements. With one length, each method is compiled once, whatever the data.


def evaluate(family: Family, method: str, *arrays: Array) -> Any:
    """Call a method on arrays that broadcast against each other and against the family's numbers."""
    if family.portable or not xp.eager:
        return getattr(family, method)(*arrays)
    numbers, kind = jax.tree.flatten(family)
    shared = isinstance(family, Custom)  # Its params need not be scalars, and are the same for all members.
    rows = np.broadcast_arrays(*arrays, *([] if shared else numbers))
    shape, size = rows[0].shape, rows[0].size
    padding = (0, -size % CHUNK)
    chunks = zip(*(np.pad(part.ravel(), padding, "edge").reshape(-1, CHUNK) for part in rows), strict=True)
    params = fresh(family.unbatched()) if isinstance(family, Custom) else None
    with on_jax(), on_the_host():
        parts = [
            _compiled(params or jax.tree.unflatten(kind, own[len(arrays) :]), method, *own[: len(arrays)])
            for own in chunks
        ]
    return jax.tree.map(lambda *own: np.concatenate(list(map(np.asarray, own)))[:size].reshape(shape), *parts)


@functools.partial(jax.jit, static_argnums=1)
def _compiled(family: Family, method: str, *arrays: Array) -> Any:
    return getattr(family, method)(*arrays)
