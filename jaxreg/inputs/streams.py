"""Keys, and the hash that turns a key and a counter into random bits.

All arithmetic is in 32 bits, so that neither x64 nor JAX's choice of generator changes a stream.
"""

from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Int, is_traced

MAX_COUNT = 2**31 - 1


def key_words(key: Any) -> Array:
    """Return the two 32-bit words of a seed or a JAX key. A seed gives the same words as `jax.random.key(seed)`."""
    if isinstance(key, Integral) and not isinstance(key, bool):
        if not 0 <= int(key) < 2**32:
            raise ValueError(f"key must be in [0, 2**32), got {key}")
        return np.array([0, int(key)], np.uint32)
    if isinstance(key, jax.Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            words = jax.random.key_data(key)
            return words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)
        if key.dtype == np.uint32 and key.shape == (2,):
            return key
        if jnp.issubdtype(key.dtype, jnp.integer) and key.shape == ():
            return jnp.array([0, key], jnp.uint32) if is_traced(key) else key_words(int(key))
    raise ValueError(f"key must be an int in [0, 2**32) or one JAX key, got {key!r}")


def check_count(name: str, count: Any) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= int(count) <= MAX_COUNT:
        raise ValueError(f"{name} must be an integer from 1 to {MAX_COUNT:,}, got {count!r}")
    return int(count)


def as_keys(words: Int[Array, "... 2"]) -> jax.Array:
    return jax.random.wrap_key_data(jax.device_put(words), impl="threefry2x32")


def keys_of(words: Int[Array, " 2"], members: Int[Array, " T"]) -> jax.Array:
    """Return a JAX key for each of these members."""
    return jax.vmap(jax.random.fold_in, (None, 0))(as_keys(words), members)


def words_of(words: Int[Array, " 2"], members: Int[Array, " T"]) -> Int[np.ndarray, "T 2"]:
    """Return the words of the same keys. NumPy finds them, which spares XLA a hash to compile."""
    counters = np.asarray(members, np.uint32)
    return np.stack(threefry(np.asarray(words), 0 * counters, counters), axis=1)


def threefry(words: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """Hash by Threefry-2x32 (Salmon et al., 2011). JAX's own is not unrolled on a CPU, and is slower."""
    one, other = (words[place].reshape((1,) * first.ndim) for place in (0, 1))
    keys = (one, other, one ^ other ^ np.uint32(0x1BD11BDA))
    first, second = first + keys[0], second + keys[1]
    for group in range(1, 6):
        for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            first = first + second
            second = ((second << rotation) | (second >> (32 - rotation))) ^ first
        first = first + keys[group % 3]
        second = second + (keys[(group + 1) % 3] + np.uint32(group))
    return first, second


def multiply_high(bits: Array, bound: Array) -> Array:
    """Return `bits * bound >> 32`, which maps random bits to an integer below `bound`."""
    if xp.eager:
        return (bits * np.asarray(bound, np.uint64) >> 32).astype(np.uint32)
    low = bits & 0xFFFF
    high = bits >> 16
    bound_low = bound & 0xFFFF
    bound_high = bound >> 16
    middle = high * bound_low + (low * bound_low >> 16)
    return high * bound_high + (middle >> 16) + ((low * bound_high + (middle & 0xFFFF)) >> 16)
