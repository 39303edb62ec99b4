"""What a family says of each row, at a fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, fresh, namespace
from jaxreg.models.families.base import GLM, Family, derivative

CHUNKS = (256, 4096)  # NumPy rows go through in chunks of these sizes, so that no new size compiles


class Terms(NamedTuple):
    """At weight 1. Each is (n,); for a multinomial, all but the loss are (classes, n)."""

    loss: Array
    slope: Array
    information: Array  # Fisher's for a distribution, and otherwise the curvature
    mean: Array


def terms_at(family: Family, eta: Array, y: Array) -> Terms:
    if family.quadratic:
        return Terms((eta - y) ** 2 / 2, eta - y, namespace(eta).ones_like(eta), eta)
    if namespace(eta, y) is jnp:
        return _terms(family, eta, y)
    n, family, size = len(y), fresh(family), CHUNKS[len(y) > 2 * CHUNKS[0]]
    eta, y = (np.concatenate([part, part[..., :1].repeat(-n % size, -1)], axis=-1) for part in (eta, y))
    parts = [_terms(family, eta[..., begin : begin + size], y[begin : begin + size]) for begin in range(0, n, size)]
    return Terms(*(np.concatenate(own, axis=-1)[..., :n] for own in zip(*parts, strict=True)))


@jax.jit
def _terms(family: Family, eta: Array, y: Array) -> Terms:
    mean, slope = family.mean(eta), family.slope(eta, y)
    if family.n_predictors > 1:
        information = mean
    elif isinstance(family, GLM):
        stretch, variance = derivative(family.mean, eta), family.unit_variance(mean)
        information = jnp.where(variance > 0, stretch * (stretch / jnp.where(variance > 0, variance, 1)), 0)
    else:
        information = family.second_derivative(eta, y)
    return Terms(family.loss(eta, y), slope, jnp.maximum(information, 0), mean)
