"""The products of every two columns, with which the Gram matrices of a whole tile are one matrix product."""

import functools

import numpy as np

from jaxreg.arrays import Array, Float


def column_pairs(columns: Float[Array, "... k n"]) -> Float[Array, "... pairs n"]:
    """Multiply every two columns. Gathering whole rows of a matrix is the one fast way."""
    *batch, k, n = columns.shape
    starts = np.arange(0, columns.size // n, k, dtype=np.int32)[:, None]
    flat = columns.reshape(-1, n)
    first, second = (flat[(starts + index).ravel()] for index in triangle(k)[:2])
    return (first * second).reshape(*batch, -1, n)


def unpack(packed: Float[Array, "pairs B"], k: int) -> Float[Array, "k k B"]:
    return packed[triangle(k)[2]]


@functools.lru_cache(maxsize=16)
def triangle(k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the two columns of each pair, and the place (k, k) of the pair that two columns make."""
    first, second = (index.astype(np.int32) for index in np.triu_indices(k))
    places = np.zeros((k, k), np.int32)
    places[first, second] = places[second, first] = np.arange(len(first))
    return first, second, places
