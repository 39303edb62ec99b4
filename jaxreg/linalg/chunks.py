"""Compiled elementwise functions of NumPy's rows, in chunks of a few sizes, so that no new length compiles."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxreg.arrays import Array, namespace
from jaxreg.backend import on_the_host

SIZES = (256, 1024, 4096, 65536)
CALL_ROWS = 2000  # that take as long as a call


def in_chunks(function: Callable[..., Sequence[Array]], *arrays: Array) -> Sequence[Array]:
    """The arrays, and the results, have the rows on their last axis."""
    if namespace(*arrays) is not np:
        return function(*arrays)
    n = arrays[0].shape[-1]
    size = min(SIZES, key=lambda size: -(-n // size) * (size + CALL_ROWS))

    def cut(part: np.ndarray, begin: int) -> np.ndarray:
        part = part[..., begin : begin + size]
        return part if begin + size <= n else np.concatenate([part, part[..., :1].repeat(-n % size, -1)], axis=-1)

    with on_the_host():
        parts = [function(*(cut(part, begin) for part in arrays)) for begin in range(0, n, size)]
    if len(parts) == 1:
        return [np.array(own)[..., :n] for own in parts[0]]
    return [np.concatenate(list(map(np.asarray, own)), axis=-1)[..., :n] for own in zip(*parts, strict=True)]
