"""Resamples, as weights. Resample `i` depends on the key, `i` and the rows alone.

Draws `2 j` and `2 j + 1` of resample `i` are the hash of the counter `(i, j)`. All arithmetic is in 32 bits, so
that neither x64 nor JAX's choice of generator changes the stream.
"""

from numbers import Integral
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.arrays import Array, is_traced, pytree, static

Scheme = Literal["pairs", "bayesian"]
WeightKind = Literal["prior", "frequency"]

MAX_UNITS = 2**31 - 1


def key_words(key: Any) -> Array:
    """The two 32-bit words of a seed or a JAX key. A seed gives the same words as `jax.random.key(seed)`."""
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
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= int(count) <= MAX_UNITS:
        raise ValueError(f"{name} must be an integer from 1 to {MAX_UNITS:,}, got {count!r}")
    return int(count)


@pytree
class Resampler:
    """Draws from the units of a dataset: its rows of positive weight or, with frequency weights, their repeats."""

    words: Array
    weights: Array  # (n,)
    scheme: Scheme = static()
    weight_kind: WeightKind = static()
    unweighted: bool = static()  # known to have all weights 1, which spares looking up the row of each draw

    @classmethod
    def of(cls, words: Array, weights: Array, scheme: Scheme, weight_kind: WeightKind) -> "Resampler":
        if scheme not in ("pairs", "bayesian"):
            raise ValueError(f"scheme must be 'pairs' or 'bayesian', got {scheme!r}")
        if weight_kind not in ("prior", "frequency"):
            raise ValueError(f"weight_kind must be 'prior' or 'frequency', got {weight_kind!r}")
        concrete = not is_traced(weights)
        if concrete and weight_kind == "frequency":
            if (weights % 1 > 0).any():
                raise ValueError(
                    f"frequency weights must be whole numbers, but row {(weights % 1 > 0).argmax()} is not"
                )
            if weights.sum() > MAX_UNITS:
                raise ValueError(f"frequency weights sum to {weights.sum():,.0f}; the limit is {MAX_UNITS:,}")
        unweighted = concrete and bool((weights == 1).all())
        return cls(words, weights, scheme, weight_kind, unweighted)

    @jax.jit
    def draw(self, resamples: Array) -> Array:
        """The weights (T, n) of the resamples with these indices (T,); integers, if they are plain counts."""
        n, half, width = len(self.weights), (len(self.weights) + 1) // 2, len(resamples)
        prior = self.weight_kind == "prior" or self.unweighted
        dtype = jnp.int32 if self.scheme == "pairs" else self.weights.dtype
        units = (self.weights > 0 if prior else self.weights).astype(jnp.int32)
        total = np.uint32(n) if self.unweighted else units.sum(dtype=jnp.int32).astype(jnp.uint32)

        def row_of(unit: Array) -> Array:
            if self.unweighted:
                return unit
            if prior:
                return jnp.argsort(units == 0, stable=True).astype(jnp.int32)[unit]
            return jnp.searchsorted(jnp.cumsum(units, dtype=jnp.int32), unit, side="right").astype(jnp.int32)

        def cells_and_amounts(block: Array) -> tuple[Array, Array]:
            """Where the next `2 * half` draws of each resample fall, and what each adds there."""
            counters = block * np.uint32(half) + lax.broadcasted_iota(jnp.uint32, (width, half, 1), 1)
            second = lax.broadcasted_iota(jnp.uint32, (1, 1, 2), 2)
            words = threefry(self.words, resamples.astype(jnp.uint32)[:, None, None], counters)
            draws, bits = 2 * counters + second, jnp.where(second == 0, *words)
            if self.scheme == "pairs":
                unit, amount = multiply_high(bits, total), jnp.int32(1)
            else:
                unit, amount = draws, -jnp.log(((bits >> 9).astype(dtype) + 0.5) / 2**23)
            rows = jnp.minimum(row_of(unit.astype(jnp.int32)), n - 1)
            cells = rows + n * jnp.arange(width, dtype=jnp.int32)[:, None, None]
            return jnp.where(draws < total, cells, width * n), amount  # a surplus draw falls outside, and is dropped

        def add_block(block: Array, counts: Array) -> Array:
            # The condition always holds. It keeps XLA from fusing the hash with a reshape, which halves its speed.
            shapes = jax.eval_shape(cells_and_amounts, block)
            cells, amount = lax.cond(
                resamples[0] >= 0, cells_and_amounts, lambda _: jax.tree.map(jnp.zeros_like, shapes), block
            )
            amount = amount.ravel() if amount.ndim else 1
            return counts.at[cells.ravel()].add(amount, mode="drop", wrap_negative_indices=False)

        counts = jnp.zeros(width * n, dtype)
        if prior:
            counts = add_block(jnp.uint32(0), counts)
        else:
            counts = lax.fori_loop(
                np.uint32(0), (total + np.uint32(2 * half - 1)) // np.uint32(2 * half), add_block, counts
            )
        counts = counts.reshape(width, n)
        if self.unweighted:
            return counts
        return counts.astype(self.weights.dtype) * (self.weights[None] if prior else 1)


def threefry(words: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """Threefry-2x32 (Salmon et al., 2011). JAX's own is not unrolled on a CPU, and is slower."""
    keys = (words[0], words[1], words[0] ^ words[1] ^ np.uint32(0x1BD11BDA))
    first, second = first + keys[0], second + keys[1]
    for group in range(1, 6):
        for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            first += second
            second = ((second << rotation) | (second >> (32 - rotation))) ^ first
        first, second = first + keys[group % 3], second + (keys[(group + 1) % 3] + np.uint32(group))
    return first, second


def multiply_high(bits: Array, bound: Array) -> Array:
    """`bits * bound >> 32`, which maps random bits to an integer below `bound`."""
    low, high, bound_low, bound_high = bits & 0xFFFF, bits >> 16, bound & 0xFFFF, bound >> 16
    middle = high * bound_low + (low * bound_low >> 16)
    return high * bound_high + (middle >> 16) + ((low * bound_high + (middle & 0xFFFF)) >> 16)
