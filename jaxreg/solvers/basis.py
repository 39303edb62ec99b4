"""The coordinates that the solvers work in.

Coefficients come in three kinds: the user's; standard ones, for centred and scaled columns, in which penalties
and accuracy are stated; and the solver's own, which are the standard ones or a rotation that whitens the design.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg.arrays import pytree, static
from jaxreg.linalg.products import einsum, matmul


@pytree
class Scaling:
    """Each array is (k, B). The intercept's column has centre 0 and scale 1."""

    centre: Array
    scale: Array
    spread: Array  # the weighted standard deviation; it differs from `scale` if nothing is centred
    constant: Array  # columns that hold nothing beyond the intercept, and are zeroed
    intercept: bool = static()

    def columns(self, design: Array) -> Array:
        """From the user's design (B, n, k) to the standard one."""
        return (design - self.centre.T[:, None]) * jnp.where(self.constant, 0, 1 / self.scale).T[:, None]

    def to_user(self, standard: Array) -> Array:
        coef = standard / self.scale
        return shift_intercept(coef, -(coef * self.centre).sum(0)) if self.intercept else coef

    def from_user(self, coef: Array) -> Array:
        standard = coef * self.scale
        return shift_intercept(standard, (coef * self.centre).sum(0)) if self.intercept else standard


def is_intercept(k: int, intercept: bool) -> Array:
    """A mask (k, 1)."""
    return jnp.arange(k)[:, None] < int(intercept)


def shift_intercept(coef: Array, shift: Array) -> Array:
    return coef + jnp.where(is_intercept(len(coef), True), shift[None], 0)


def standardise(design: Array, share: Array, intercept: bool) -> Scaling:
    """The scaling of a finite `design` (B, n, k), by row weights `share` (n, B) that sum to 1."""
    share = jnp.broadcast_to(share, design.shape[1::-1])
    mean = einsum("bnk,nb->kb", design, share)
    variance = einsum("bnk,nb->kb", jnp.square(design - mean.T[:, None]), share)
    ones = is_intercept(len(mean), intercept)
    scale = jnp.sqrt(variance if intercept else variance + mean * mean)
    # Differences in the last bit are rounding, not data; and too small a variance has lost bits to underflow.
    limits = jnp.finfo(design.dtype)
    constant = ~ones & (scale <= limits.eps * jnp.abs(mean) + limits.tiny**0.5 / limits.eps)
    centre = jnp.where(ones | (not intercept), 0, mean)
    return Scaling(centre, jnp.where(ones | constant, 1, scale), jnp.sqrt(variance), constant, intercept)


def standardise_exactly(design: Array, share: Array, intercept: bool) -> Scaling:
    """`standardise` for one design, in which no square overflows and a constant column has exactly no spread."""
    ones = is_intercept(design.shape[2], intercept)
    anchor = design[0, jnp.argmax(share)][:, None]
    moved = jnp.where(share[None] > 0, design - anchor.T[None], 0)
    reach = jnp.abs(moved[0]).max(0)[:, None]
    reach = jnp.where(reach > 0, reach, 1)
    inner = standardise(moved / reach.T[None], share, intercept=True)
    mean = anchor + reach * einsum("nk,nb->kb", moved[0] / reach.T, share)
    rounding = jnp.finfo(design.dtype).eps * jnp.abs(mean)
    spread = jnp.where(reach * inner.spread > rounding, reach * inner.spread, 0)
    scale = spread if intercept else jnp.hypot(spread, mean)
    constant = ~ones & (scale == 0)
    centre = jnp.where(ones | (not intercept), 0, mean)
    return Scaling(centre, jnp.where(ones | constant, 1, scale), spread, constant, intercept)


class Whitening(NamedTuple):
    """A rotation under which the weighted design, with its ridge term, has orthonormal columns."""

    to_standard: Array  # (k, r); a column is zero where the rank has run out
    from_standard: Array  # (r, k)
    row_space: Array  # (k, r), orthonormal, with the same zero columns
    kept: Array  # (r,)

    @property
    def amplification(self) -> Array:
        """By how much rounding errors grow on the way back to standard coefficients."""
        return jnp.sqrt(jnp.square(self.to_standard).sum(0).max())

    def null_part(self, standard: Array) -> Array:
        """The part of `standard` (k, B) that changes no fitted value."""
        return standard - matmul(self.row_space, matmul(self.row_space.T, standard))


def whiten(columns: Array, share: Array, scaling: Scaling, ridge: Array | None = None) -> Whitening:
    """Factorise standard `columns` (n, k), with weights `share` (n, 1) and a diagonal `ridge` (k, 1)."""
    n, k = columns.shape
    matrix, length = columns * jnp.sqrt(share), jnp.ones((k, 1), columns.dtype)
    if ridge is not None:
        length = jnp.sqrt(1 + ridge)
        matrix = jnp.concatenate([matrix, jnp.diag(jnp.sqrt(ridge[:, 0]))]) / length.T
    matrix = jnp.where(jnp.isfinite(matrix), matrix, 0)  # LAPACK prints complaints about NaN
    _, singular, directions = jnp.linalg.svd(jnp.linalg.qr(matrix, mode="r"), full_matrices=False)

    # A direction is null if the factorisation's rounding, or that of the data before centring, explains it.
    magnitude = jnp.where(scaling.constant, 0, jnp.abs(scaling.centre) / scaling.scale) / length
    noise = (64 + n**0.5) * singular[0] + jnp.linalg.norm(directions * magnitude.T, axis=1)
    kept = singular > jnp.finfo(columns.dtype).eps * noise
    directions = jnp.where(kept[:, None], directions, 0)
    singular = jnp.where(kept, singular, 1)[:, None]
    return Whitening((directions / singular).T / length, directions * singular * length.T, directions.T, kept)
