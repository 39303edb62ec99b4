"""Orthogonal bases for one design, with its rank, by QR and SVD."""

from typing import NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float, namespace
from jaxreg.design.scaling import Scaling
from jaxreg.linalg.products import matmul


class Whitening(NamedTuple):
    """A rotation under which the weighted design, with its ridge term, has orthonormal columns."""

    to_standard: Float[Array, "k r"]  # a column is zero where the rank has run out
    from_standard: Float[Array, "r k"]
    row_space: Float[Array, "k r"]  # orthonormal, with the same zero columns
    kept: Bool[Array, " r"]

    @property
    def amplification(self) -> Array:
        """Rounding errors grow by this factor on the way back to standard coefficients."""
        return xp.sqrt(xp.square(self.to_standard).sum(0).max())

    def null_part(self, standard: Float[Array, "k B"]) -> Float[Array, "k B"]:
        return standard - matmul(self.row_space, matmul(self.row_space.T, standard))


def whiten(columns: Array, norm_weights: Array, scaling: Scaling, ridge: Array | None = None) -> Whitening:
    """Factorise standard `columns` (n, k) under `norm_weights` (n, 1), with a diagonal `ridge` (k, 1)."""
    matrix, length = columns * xp.sqrt(norm_weights), xp.ones_like(scaling.scale)
    if ridge is not None:
        length = xp.sqrt(1 + ridge)
        matrix = xp.concatenate([matrix, xp.diag(xp.sqrt(ridge[:, 0]))]) / length.T
    magnitude = xp.where(scaling.constant, 0, xp.abs(scaling.centre) / scaling.scale) / length
    singular, directions, kept = factorise(matrix, magnitude)
    return Whitening((directions / singular).T / length, directions * singular * length.T, directions.T, kept)


def whiten_wide(columns: Array, norm_weights: Array, ridge: Array) -> Whitening:
    """Whiten in O(n^2 k) a ridge problem with far more columns than rows. The result has no `row_space`.

    The optimum lies in the row space of the free columns, plus that of the others over their ridge: 2 n dimensions.
    """
    free = ridge == 0
    unit = xp.where(free, 0, 1 / xp.sqrt(xp.where(free, 1, ridge)))
    spans = [part * xp.linalg.qr(part * columns.T)[0] for part in (free.astype(unit.dtype), unit)]
    span, weighted = xp.hstack(spans), columns * xp.sqrt(norm_weights)
    matrix = xp.concatenate([matmul(weighted, span), xp.sqrt(ridge) * span])
    length = xp.maximum(xp.linalg.norm(matrix, axis=0, keepdims=True), 1)
    singular, directions, kept = factorise(matrix / length, xp.zeros_like(length.T))
    to_standard = matmul(span / length, (directions / singular).T)
    from_standard = matmul(matmul(weighted, to_standard).T, weighted) + (ridge * to_standard).T
    return Whitening(to_standard, from_standard, xp.zeros_like(to_standard), kept)


def factorise(matrix: Array, magnitude: Array) -> tuple[Array, Array, Array]:
    """Return the singular values (r, 1), right vectors (r, k) and which are kept. The others are 1 and 0.

    A direction is null if rounding explains it: the factorisation's, or that of the data, whose columns had the
    relative `magnitude` (k, 1) before they were centred.
    """
    xp = namespace(matrix)
    matrix = xp.where(xp.isfinite(matrix), matrix, 0)  # LAPACK prints complaints about NaN
    _, singular, directions = xp.linalg.svd(xp.linalg.qr(matrix, mode="r"), full_matrices=False)
    noise = (64 + matrix.shape[-2] ** 0.5) * singular[..., :1] + xp.linalg.norm(directions * magnitude.mT, axis=-1)
    kept = singular > xp.finfo(matrix.dtype).eps * noise
    return xp.where(kept, singular, 1)[..., None], xp.where(kept[..., None], directions, 0), kept
