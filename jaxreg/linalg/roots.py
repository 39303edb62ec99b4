"""Square roots of positive semidefinite matrices, with derivatives that stay finite where eigenvalues tie or vanish.

A root is fixed only up to a rotation, on which nothing that is computed from it depends. So the factorisation is held
fixed, and a correction in its basis carries the derivatives. They are those along changes that keep the rank.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.arrays import Array, Float, T, is_traced, namespace
from jaxreg.linalg.products import dot


def held(values: T) -> T:
    """Stop gradients, but leave NumPy arrays as they are."""
    return lax.stop_gradient(values) if is_traced(values) else values


def kept_orthonormal(
    basis: Float[Array, "... k r"], matrix: Float[Array, "... n k"], weights: Array | None = None
) -> Array:
    """Give a `basis` the derivatives that keep the columns of `matrix @ basis` orthonormal.

    The basis comes from a factorisation that was `held`. Its columns of zeros stay so.
    """
    if not is_traced((matrix, weights)):
        return basis
    columns = dot(matrix, basis)
    return dot(basis, _correction(dot(columns.mT if weights is None else columns.mT * weights[..., None, :], columns)))


def square_root(matrix: Float[Array, "... r r"], floor: Float[Array, "..."]) -> Float[Array, "... r r"]:
    """Return a matrix whose product with its transpose is `matrix`, with no eigenvalue below `floor`."""
    xp = namespace(matrix)
    fixed, floor = held((matrix, floor[..., None]))
    values, vectors = xp.linalg.eigh(fixed)
    root = vectors * xp.sqrt(xp.maximum(values, floor))[..., None, :]
    if not is_traced(matrix):
        return root
    kept = values > xp.maximum(floor, values.shape[-1] * float(np.finfo(values.dtype).eps) * values[..., -1:])
    basis = vectors * xp.where(kept, lax.rsqrt(xp.where(kept, values, 1)), 0)[..., None, :]
    # The root is `matrix @ basis`, for any basis in which the matrix is the identity.
    return dot(root + dot(matrix - fixed, basis), _correction(dot(basis.mT, dot(matrix, basis))))


def row_lengths(root: Array) -> Array:
    """Return the lengths of a matrix's rows, found in units in which no square overflows."""
    xp = namespace(root)
    reach = xp.abs(held(root)).max(-1)
    squares = xp.square(root / xp.where(reach > 0, reach, 1)[..., None]).sum(-1)
    return reach * xp.sqrt(xp.where(reach > 0, squares, 1))


def positive_part(matrix: Float[Array, "... r r"]) -> Float[Array, "... r r"]:
    """Put a symmetric matrix's negative eigenvalues to 0. The result has first derivatives only."""
    xp, fixed = namespace(matrix), held(matrix)
    finite = xp.isfinite(fixed).all((-2, -1), keepdims=True)
    values, vectors = xp.linalg.eigh(xp.where(finite, fixed, 0))
    positive, sizes = xp.maximum(values, 0), abs(values)[..., None] + abs(values)[..., None, :]
    slopes = (positive[..., None] + positive[..., None, :]) / xp.where(sizes > 0, sizes, 1)  # the divided differences
    return dot(dot(vectors, slopes * dot(dot(vectors.mT, matrix), vectors)), vectors.mT)


@jax.custom_jvp
def _correction(gram: Array) -> Array:
    """Return an inverse square root of `gram`, which is the identity here. Only its derivatives cost anything."""
    return jnp.broadcast_to(jnp.eye(gram.shape[-1], dtype=gram.dtype), gram.shape)


_correction.defjvps(lambda tangent, root, gram: -dot(root, dot(root.mT, dot(tangent, root))) / 2)


def root(values: Array) -> Array:
    """Take a square root whose gradient is finite at 0."""
    xp = namespace(values)
    if xp is np:
        return np.sqrt(np.maximum(values, 0))
    return xp.where(values > 0, xp.sqrt(xp.where(values > 0, values, 1)), 0)
