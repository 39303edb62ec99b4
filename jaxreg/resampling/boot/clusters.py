"""Sums over clusters, and the widening that undoes a cluster's leverage. No matrix has two axes of a cluster's rows."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.arrays import Array, namespace
from jaxreg.linalg.products import dot, sum_by
from jaxreg.linalg.roots import held


def has_room(leverage: Array) -> Array:
    """Whether a leverage is less than 1 by more than rounding."""
    return 1 - leverage > float(np.finfo(leverage.dtype).eps) ** 0.5


def summed_products(rows: Array, codes: Array, count: int) -> Callable[[Array], Array]:
    """The function from values (T, n) to each cluster's sum (T, count, r) of their products with `rows` (n, r)."""
    n, r = rows.shape
    sparse = None
    if namespace(rows) is np:
        from scipy.sparse import csc_array  # slow to import

        places = codes[:, None].astype(np.intp) * r + np.arange(r)
        sparse = csc_array((rows.ravel(), places.ravel(), r * np.arange(n + 1)), (count * r, n))

    def sums(values: Array) -> Array:
        if sparse is not None and namespace(values) is np:
            return np.ascontiguousarray((sparse @ values.T).T).reshape(-1, count, r)
        return sum_by(codes, values.T[..., None] * rows[:, None], count).swapaxes(0, 1)

    return sums


def widened(values: Array, design: Array, weights: Array, codes: Array, count: int) -> tuple[Array, Array]:
    """Apply `(1 - H) ** -1/2` to each cluster's `values` (n, j), where H is its block of the hat matrix.

    The `design` (n, r) is orthonormal under `weights` (n, 1). The part of the values in which H is 1 is dropped, and is
    the second result. As a function of `H = Q Q' W`, the root is `1 + Q f(Q' W Q) Q' W`.
    """
    if namespace(values, design) is jnp:
        grams, sums = (sum_by(codes, (design * weights)[..., None] * own[:, None], count) for own in (design, values))
        wide, lost = ((design[..., None] * dot(own, sums)[codes]).sum(1) for own in lax.map(_functions_of, grams))
        return values + wide - lost, lost
    wide, lost = np.empty_like(values), np.empty_like(values)
    order, sizes = np.argsort(codes, stable=True), np.bincount(codes)
    firsts = np.cumsum(sizes) - sizes
    for size in np.unique(sizes[sizes > 0]):
        rows = order[firsts[sizes == size, None] + np.arange(size)]
        singular, vectors = np.linalg.svd(design[rows] * np.sqrt(weights[rows]), full_matrices=False)[1:]
        own = design[rows] @ vectors.mT
        sums = (own * weights[rows]).mT @ values[rows]
        wide[rows], lost[rows] = (own @ (factor[..., None] * sums) for factor in _factors(singular * singular)[:2])
    return values + wide - lost, lost


def _factors(leverages: Array) -> tuple[Array, Array, Array]:
    """At the eigenvalues of H: `f`, whether they are 1, and the square root of what they lack of 1."""
    xp, seen = namespace(leverages), has_room(leverages)
    room = xp.sqrt(xp.where(seen, 1 - leverages, 1))
    return xp.where(seen, 1 / (room * (1 + room)), 0), (~seen).astype(room.dtype), room


def _functions_of(gram: Array) -> tuple[Array, Array]:
    """The first two as matrices. Divided differences carry the derivative of `f`, even where eigenvalues tie."""
    values, vectors = jnp.linalg.eigh(held(gram))
    factor, lost, room = _factors(values)
    slopes = jnp.outer(factor, factor) * (1 + 1 / (room[:, None] + room[None]))
    change = slopes * dot(vectors.T, dot(gram - held(gram), vectors))
    return dot(dot(vectors, jnp.diag(factor) + change), vectors.T), dot(vectors * lost[None], vectors.T)
