"""What a family says of each row, at a fit."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, fresh, namespace
from jaxreg.linalg.chunks import in_chunks
from jaxreg.models.families.base import GLM, Family
from jaxreg.models.families.custom import Custom


class Terms(NamedTuple):
    """At weight 1. Each is (..., n); for a multinomial, all but the loss are (classes, ..., n)."""

    loss: Array
    slope: Array
    information: Array  # Fisher's for a distribution, and otherwise the curvature
    mean: Array
    curvature: Array = None  # the observed information

    @property
    def residuals(self) -> Array:
        """The working ones; 0 on a row that holds no information."""
        return -self.slope / namespace(self.slope).where(self.information > 0, self.information, np.inf)


def terms_at(family: Family, eta: Array, y: Array) -> Terms:
    """For a tile, y is (B, n) or (1, n), and the family's numbers are (B,)."""
    if family.quadratic:
        slope = eta - y
        ones = namespace(eta).ones((1,) * eta.ndim, eta.dtype)
        return Terms(slope * slope / 2, slope, ones, eta, ones)
    if y.ndim == 1:
        return Terms(*in_chunks(functools.partial(_terms, fresh(family)), eta, y))
    shape = eta.shape[-2:]
    rows = eta.reshape(*eta.shape[:-2], -1), namespace(eta, y).broadcast_to(y, shape).ravel()
    if isinstance(family, Custom):  # whose params are the same for all
        terms = in_chunks(functools.partial(_terms, jax.tree.map(lambda leaf: leaf[0], family)), *rows)
    else:
        numbers, kind = jax.tree.flatten(family)
        numbers = [number.repeat(shape[1]) for number in numbers]
        terms = in_chunks(lambda eta, y, *own: _terms(jax.tree.unflatten(kind, own), eta, y), *rows, *numbers)
    return Terms(*(part.reshape(*part.shape[:-1], *shape) for part in terms))


@jax.jit
def _terms(family: Family, eta: Array, y: Array) -> Terms:
    mean, slope = family.mean(eta), family.slope(eta, y)
    if family.n_predictors > 1:
        information = curvature = mean
    else:
        curvature = family.second_derivative(eta, y)
        information = family.information(eta) if isinstance(family, GLM) else curvature
    return Terms(family.loss(eta, y), slope, jnp.maximum(information, 0), mean, curvature)
