"""What `xp` has beyond `jax.numpy`, when it is JAX. `numpy_api` has the same names."""

# ruff: noqa: F401

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax, vmap
from jax.lax import (
    broadcast_to_rank,
    cond,
    dynamic_index_in_dim,
    fori_loop,
    map,
    rsqrt,
    scan,
    stop_gradient,
    top_k,
    while_loop,
)
from jax.nn import log1mexp, log_sigmoid, sigmoid
from jax.numpy import broadcast_arrays, broadcast_to, clip, expand_dims, moveaxis, stack, take_along_axis
from jax.ops import segment_min, segment_sum
from jax.scipy import linalg
from jax.scipy.special import log_ndtr, logit, ndtr, ndtri

T = TypeVar("T")

eager = False
"""Whether operations run at once, on NumPy."""


def surely(mask: Any) -> bool:
    """Tell whether a mask is known to be true throughout, so that work for the other case can be skipped.

    A traced program cannot know, and so must compute both cases.
    """
    return False


def pick(condition: Array, if_true: T, if_false: T) -> T:
    """Choose between two pytrees by one condition."""
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), if_true, if_false)


def placeholder(function: Callable[[], T]) -> T:
    """Stand in for a function's result, in the state of a loop whose first turn replaces it."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function))


def derivative(function: Callable[[Array], T], x: Array) -> T:
    """Differentiate an elementwise function."""
    return jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def weighted(weights: Array, values: Array) -> Array:
    """Multiply, such that a weight of 0 gives 0 whatever the value."""
    return jnp.where(weights == 0, 0, weights * values)


def patch(values: Array, mask: Array, function: Callable[..., Array], *arguments: Array) -> Array:
    """Replace the `values` under a mask with an elementwise function's. NumPy evaluates it only there."""
    return jnp.where(mask, function(*arguments), values)


def set_at(array: Array, index: Any, values: Array) -> Array:
    return array.at[index].set(values)


def add_at(totals: Array, places: Array, amounts: Array | int) -> Array:
    """Add the amounts at these places of a vector. The place just past its end takes what is to be dropped."""
    return totals.at[places].add(amounts, mode="drop", wrap_negative_indices=False)


def cholesky(matrix: Array) -> Array:
    """Return the lower factor, or NaN if the matrix is not positive definite."""
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def cho_solve(factor: Array, right: Array) -> Array:
    return linalg.cho_solve((factor, True), right)


def invert_lower(factor: Array) -> Array:
    return linalg.solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True)
