"""Orthonormal columns for a `WeightedDesign`, and the least-squares fit that needs nothing more."""

import numpy as np

from jaxreg.array_api import on_numpy
from jaxreg.arrays import Array, namespace
from jaxreg.linalg.inverse import inverse_factor
from jaxreg.linalg.products import generic_vector
from jaxreg.linalg.roots import held, kept_orthonormal, root
from jaxreg.solvers import exponents
from jaxreg.solvers.geometry.whitening import factorise
from jaxreg.solvers.problem import Solution, Status
from jaxreg.solvers.weighted_design import WeightedDesign

MAX_PAIR_CELLS = 2**20


def orthonormal(columns: Array, weights: Array, magnitude: Array, max_rank: int | None = None) -> tuple[Array, Array]:
    """Return the matrix (k, r) that makes weighted standard `columns` orthonormal, and which of its own are not 0.

    It is square, unless the rows are fewer than the columns. Tiles of unlike lengths agree on r by giving `max_rank`.
    """
    n, k = columns.shape[-2:]
    width = min(k, max_rank or n)
    if namespace(columns) is not np or min(n, width) < k:
        return _by_svd(columns, weights, magnitude, width)
    basis, kept, reliable = by_gram(columns, weights)
    if not reliable.all():
        shape, left = reliable.shape, ~reliable
        own = [np.broadcast_to(part, shape + part.shape[len(shape) :])[left] for part in (columns, weights, magnitude)]
        basis[left], kept[left] = _by_svd(own[0], own[1], own[2], width)
    return basis, kept


def by_gram(columns: Array, weights: Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find that basis far sooner, by Cholesky. Also tell whether it has every digit that matters."""
    *_, n, k = columns.shape
    if columns.ndim == 3 and len(columns) == 1 and len(weights) > k and n * k * k <= MAX_PAIR_CELLS:
        gram = (weights @ (columns[0, :, :, None] * columns[0, :, None]).reshape(n, -1)).reshape(-1, k, k)
    else:
        weighted = columns if (weights == 1).all() else (columns.mT * root(weights)[..., None, :]).mT
        gram = weighted.mT @ weighted
    gram = np.where(np.isfinite(gram).all((-2, -1), keepdims=True), gram, 0)
    diagonal = np.einsum("...kk->...k", gram)
    kept = diagonal > 0
    np.copyto(diagonal, diagonal.max(-1, keepdims=True), where=~kept)  # a constant column is all zeros
    basis = _inverse_root(gram)
    condition = diagonal.sum(-1) * np.square(basis).sum(-1).max(-1)  # to within a factor of k
    limit = np.finfo(gram.dtype).eps ** exponents.MAX_GRAM_CONDITION * k**0.5
    return basis if kept.all() else basis * kept[..., None, :], kept, np.asarray(condition < limit)


def _inverse_root(gram: np.ndarray) -> np.ndarray:
    """Return the transposed inverse of each matrix's Cholesky factor, or NaN if it has none."""
    with on_numpy():
        members_last = np.ascontiguousarray(gram.reshape(-1, *gram.shape[-2:]).T)
        return np.ascontiguousarray(inverse_factor(members_last).T).reshape(gram.shape)


def least_squares(sample: WeightedDesign) -> tuple[Solution, Array, np.ndarray]:
    """Return the fit, its linear predictor and its basis. Whatever is out of the ordinary is `NOT_CONVERGED`."""
    basis, kept, reliable = by_gram(sample.columns, sample.weights)
    y, total = sample.y - sample.offset, sample.weights.sum(-1)
    level = np.vecdot(sample.weights, y) / total * sample.scaling.intercept
    coef = basis @ (_matvec(sample.weights * (y - level[..., None]), sample.columns)[..., None, :] @ basis).mT
    coef[..., 0, 0] += level
    fitted = _matvec(coef[..., 0], sample.columns.mT)
    objective = np.atleast_1d(np.vecdot(np.square(y - fitted), sample.weights) / (2 * total))
    shape, coef = coef.shape, sample.to_user(coef).reshape(len(objective), -1)
    reliable = reliable & np.isfinite(objective + coef.sum(1)) & (sample.weights.min(-1) >= 0)
    status = np.where(reliable, Status.OK.value, Status.NOT_CONVERGED.value).astype(np.int32)
    zeros = np.zeros_like(coef)
    null_vector: Array = zeros
    if not kept.all():
        generic = np.where(np.broadcast_to(kept[..., None], shape), 0, generic_vector(coef.shape[1], float))
        null_vector = sample.to_user(generic).reshape(coef.shape)
    solution = Solution(coef, objective, status, np.ones_like(status), null_vector, zeros, None)
    return solution, fitted + sample.offset, basis


def _matvec(vectors: Array, matrices: Array) -> Array:
    """Multiply each member's vector by its matrix, in one product if they share that."""
    shared = matrices.ndim == 3 and len(matrices) == 1
    return vectors @ matrices[0] if shared else (vectors[..., None, :] @ matrices)[..., 0, :]


def _by_svd(columns: Array, weights: Array, magnitude: Array, width: int) -> tuple[Array, Array]:
    total = held(weights).sum(-1, keepdims=True)
    singular, directions, kept = factorise(held(columns) * root(held(weights) / total)[..., None], held(magnitude))
    basis = kept_orthonormal((directions / singular).mT / total[..., None] ** 0.5, columns, weights)

    def resized(part: Array) -> Array:
        """The directions that are not kept come last."""
        spare = max(width - part.shape[-1], 0)
        return namespace(part).pad(part, [(0, 0)] * (part.ndim - 1) + [(0, spare)])[..., :width]

    return resized(basis), resized(kept)
