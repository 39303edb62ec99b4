"""What a family says of each row, at a fit."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, T, fresh, namespace
from jaxreg.backend import on_the_host
from jaxreg.models.families.base import GLM, Family
from jaxreg.models.families.custom import Custom
from jaxreg.models.links import LINKS

CHUNKS = (256, 4096, 65536)  # NumPy rows go through in chunks of these sizes, so that no new size compiles
CALL_ROWS = 2000  # that take as long as a call


class Terms(NamedTuple):
    """At weight 1. Each is (..., n); for a multinomial, all but the loss are (classes, ..., n)."""

    loss: Array
    slope: Array
    information: Array  # Fisher's for a distribution, and otherwise the curvature
    mean: Array


def terms_at(family: Family, eta: Array, y: Array) -> Terms:
    """For a tile, y is (B, n) or (1, n), and the family's numbers are (B,)."""
    if family.quadratic:
        slope = eta - y
        return Terms(slope * slope / 2, slope, namespace(eta).ones((1,) * eta.ndim, eta.dtype), eta)
    xp, shape = namespace(eta, y), eta.shape[-y.ndim :]
    if y.ndim > 1 and isinstance(family, Custom):  # whose params are the same for all
        family = jax.tree.map(lambda leaf: leaf[0], family)
    elif y.ndim > 1:
        family = jax.tree.map(lambda leaf: leaf.repeat(shape[1]), family)
    by_row = y.ndim > 1 and not isinstance(family, Custom)
    rows = eta.reshape(*eta.shape[: -y.ndim], -1), xp.broadcast_to(y, shape).ravel()
    terms = _in_chunks(_terms, family, *rows) if by_row else _in_chunks(functools.partial(_terms, fresh(family)), *rows)
    return Terms(*(part.reshape(*part.shape[:-1], *shape) for part in terms))


def eta_at(link: str, mean: Array) -> Array:
    return _in_chunks(functools.partial(_eta, link), mean.ravel()).reshape(mean.shape)


def _in_chunks(function: Callable[..., T], *arguments: Any) -> T:
    """Of pytrees whose arrays have the rows on their last axis."""
    leaves = jax.tree.leaves(arguments)
    if namespace(*leaves) is jnp:
        return function(*arguments)
    n = leaves[-1].shape[-1]
    size = min(CHUNKS, key=lambda size: -(-n // size) * (size + CALL_ROWS))

    def cut(begin: int, part: np.ndarray) -> np.ndarray:
        part = part[..., begin : begin + size]
        return part if begin + size <= n else np.concatenate([part, part[..., :1].repeat(-n % size, -1)], axis=-1)

    with on_the_host():
        parts = [function(*jax.tree.map(functools.partial(cut, begin), arguments)) for begin in range(0, n, size)]
    return jax.tree.map(lambda *own: np.concatenate(own, axis=-1)[..., :n], *parts)


@functools.partial(jax.jit, static_argnums=0)
def _eta(link: str, mean: Array) -> Array:
    return LINKS[link].eta(mean)


@jax.jit
def _terms(family: Family, eta: Array, y: Array) -> Terms:
    mean, slope = family.mean(eta), family.slope(eta, y)
    if family.n_predictors > 1:
        information = mean
    elif isinstance(family, GLM):
        information = family.information(eta)
    else:
        information = family.second_derivative(eta, y)
    return Terms(family.loss(eta, y), slope, jnp.maximum(information, 0), mean)
