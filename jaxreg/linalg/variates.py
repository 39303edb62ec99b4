"""Random numbers with one parameter each. JAX's gamma and Poisson samplers are several times slower on a CPU, and
its Poisson one varies too much at large means. All are drawn in float32, so that x64 does not change them.

Where a NumPy generator is given in place of a key, NumPy's own samplers do the work, and nothing is compiled.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri

from jaxreg.arrays import Array

Key: TypeAlias = Array | np.random.Generator

LARGE_MEAN = 64.0
LARGEST_COUNT = 1e18  # NumPy's counts are 64-bit integers. Beyond this, the noise is a billionth of the mean.


def split(key: Key) -> Any:
    """Return two keys whose numbers are independent. A generator moves on by itself, so it serves as both."""
    return (key, key) if isinstance(key, np.random.Generator) else jax.random.split(key)


def uniform(key: Key, like: Array) -> Array:
    """Draw numbers strictly between 0 and 1, in the shape and dtype of `like`."""
    if isinstance(key, np.random.Generator):
        return open_uniform(key.integers(2**32, size=like.shape)).astype(like.dtype)
    return open_uniform(jax.random.bits(key, like.shape, jnp.uint32)).astype(like.dtype)


def open_uniform(bits: Array) -> Array:
    return ((bits >> 9).astype(np.float32) + 0.5) / 2**23


def normal(key: Key, like: Array) -> Array:
    """Draw standard normal numbers, in the shape and dtype of `like`."""
    if isinstance(key, np.random.Generator):
        return key.standard_normal(like.shape).astype(like.dtype)
    return jax.random.normal(key, like.shape, jnp.float32).astype(like.dtype)


def gamma(key: Key, shape: Array) -> Array:
    """Draw gamma numbers of scale 1, by Marsaglia and Tsang's method (2000)."""
    if isinstance(key, np.random.Generator):
        return np.maximum(key.standard_gamma(shape).astype(shape.dtype), np.finfo(shape.dtype).tiny ** 0.5)
    level = jnp.where(shape < 1, shape + 1, shape) - 1 / 3
    fixed = lax.stop_gradient(level)

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        key, kept, pending = state
        key, first, second = jax.random.split(key, 3)
        z = normal(first, fixed)
        step = z * lax.rsqrt(9 * fixed)
        log_ratio = z * z / 2 + fixed * (3 * jnp.log1p(step) - step * (3 + step * (3 + step)))
        return key, jnp.where(pending, z, kept), pending & ~(jnp.log(uniform(second, fixed)) < log_ratio)

    key, other = jax.random.split(key)
    state: tuple[Array, ...] = (key, 0 * fixed, (fixed > 0) & (fixed < jnp.inf))
    _, z, _ = lax.while_loop(lambda state: state[2].any(), attempt, state)
    shrink = jnp.where(shape < 1, uniform(other, fixed) ** (1 / shape), 1)
    return jnp.maximum(level * (1 + z * lax.rsqrt(9 * level)) ** 3 * shrink, jnp.finfo(level.dtype).tiny ** 0.5)


def poisson(key: Key, mean: Array) -> Array:
    """Draw counts with this `mean`, as floats."""
    if isinstance(key, np.random.Generator):
        usable = mean < LARGEST_COUNT
        return np.where(usable, key.poisson(np.where(usable, mean, 0)).astype(mean.dtype), mean)
    return poisson_quantile(uniform(key, mean), lax.stop_gradient(mean))


def binomial(key: Key, trials: Array, chance: Array) -> Array:
    """Draw the numbers of successes in whole numbers of `trials`, as floats."""
    if isinstance(key, np.random.Generator):
        usable = (trials < LARGEST_COUNT) & (chance >= 0) & (chance <= 1)
        successes = key.binomial(np.where(usable, trials, 0).astype(np.int64), np.where(usable, chance, 0))
        return np.where(usable, successes.astype(chance.dtype), trials * chance)
    count, share = (lax.stop_gradient(each).astype(jnp.float32) for each in (trials, chance))
    return jax.random.binomial(jnp.asarray(key), count, share, dtype=jnp.float32).astype(chance.dtype)


def poisson_quantile(level: Array, mean: Array) -> Array:
    """Sum the probabilities or, for a large mean, use Giles' expansion (2016), which is within 1e-6 of them."""
    small = jnp.where(mean < LARGE_MEAN, mean, 0)

    def add_terms(state: tuple[Array, ...]) -> tuple[Array, ...]:
        left, term, count, index = state
        for _ in range(4):
            left, index = left - term, index + 1
            count = count + ((left > 0) & ((term > 1e-10) | (index < small)))
            term = term * small / index
        return left, term, count, index

    state: tuple[Array, ...] = (level, jnp.exp(-small), jnp.zeros_like(mean), jnp.zeros((), mean.dtype))
    count = lax.while_loop(lambda state: (state[2] == state[3]).any(), add_terms, state)[2]
    z, root = ndtri(level), jnp.sqrt(mean)
    tail = -z * (2 + z * z) / 72 + (-8 / 405 + z * z * (7 / 810 + z * z / 270)) / root
    return jnp.where(mean < LARGE_MEAN, count, jnp.floor(mean + (z * root + 1 / 3 + z * z / 6 + tail / root)))
