"""Matrix products and reductions, at full precision and in the form that each namespace runs fastest.

They follow their operands, so code outside the solvers may call them on NumPy arrays too.
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxreg import backend
from jaxreg.array_api import numpy_api
from jaxreg.arrays import Array, Float, Int, namespace

MAX_UNROLLED = 32


def _precision() -> lax.Precision | None:
    """Ask for full precision, without which GPUs and TPUs round float32 operands to TF32 or bfloat16.

    A CPU always has it, and from JAX 0.12 takes slower kernels if asked. So a program for concrete data does not ask.
    """
    ambient = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    waived = ambient == "default" and not backend.current().accelerated
    return None if waived else lax.Precision.HIGHEST


def einsum(subscripts: str, *operands: Array) -> Array:
    if namespace(*operands) is jnp:
        return jnp.einsum(subscripts, *operands, precision=_precision())
    return _BY_BLAS[subscripts](*operands) if subscripts in _BY_BLAS else np.einsum(subscripts, *operands)


def matmul(first: Array, second: Array) -> Array:
    """Return `first @ second`. NumPy lays a tall result out by columns, so that its inner loops are the long ones."""
    if namespace(first, second) is jnp:
        return jnp.matmul(first, second, precision=_precision())
    return (second.T @ first.T).T if second.ndim == 2 and len(first) > max(second.shape) else first @ second


# NumPy's `einsum` would not use BLAS for these.
_BY_BLAS = {
    "nk,nb->kb": lambda rows, values: rows.T @ values,
    "bk,bkn->bn": lambda coef, columns: (coef[:, None] @ columns)[:, 0],
    "bkn,bn->bk": lambda columns, values: (columns @ values[..., None])[..., 0],
    "bin,bjn->ijb": lambda first, second: (first @ second.mT).transpose(1, 2, 0),
    "ijb,bjn->bin": lambda matrices, columns: np.ascontiguousarray(matrices.transpose(2, 0, 1)) @ columns,
}


def fold(name: Literal["add", "maximum"], values: Array) -> Array:
    """Reduce the leading axis to length 1. If it is short, XLA's own reduction is ten times slower than this."""
    if len(values) > MAX_UNROLLED or namespace(values) is np:
        return values.sum(0, keepdims=True) if name == "add" else values.max(0, keepdims=True)
    return functools.reduce(getattr(jnp, name), lax.split(values, [1] * len(values)))


def total(values: Array, axis: int) -> Float[Array, " B"]:
    """Sum a matrix over its rows. As a product, this keeps costly work out of XLA's slower reductions."""
    if namespace(values) is np:
        return np.add.reduce(values, axis)
    ones = jnp.ones(values.shape[axis], values.dtype)
    return matmul(ones, values) if axis == 0 else matmul(values, ones)


@functools.lru_cache(maxsize=16)
def generic_vector(k: int, dtype: DTypeLike) -> Float[Array, "k 1"]:
    """Return a fixed vector that lies in no subspace that data are likely to single out."""
    vector = np.random.default_rng(0).standard_normal((k, 1)).astype(dtype)
    vector.flags.writeable = False
    return vector


def inner(first: Array, second: Array, axis: int) -> Array:
    """Return `(first * second).sum(axis)` for matrices. Where one is shared, a matrix product is much the faster."""
    if first.shape != second.shape:
        return (matmul(first.T, second) if axis == 0 else matmul(first, second.T)).ravel()
    if namespace(first, second) is np:
        return np.einsum("ij,ij->i" if axis else "ij,ij->j", first, second)
    return (first * second).sum(axis)


def apply(matrix: Float[Array, "k k #B"], vector: Float[Array, "k B"]) -> Float[Array, "k B"]:
    """Multiply each member's `vector` by the transpose of its `matrix`."""
    if matrix.shape[-1] == 1:
        return matmul(matrix[..., 0].T.astype(vector.dtype), vector)
    if namespace(matrix, vector) is np:
        return np.einsum("ijb,ib->jb", matrix, vector)
    if len(matrix) > MAX_UNROLLED:
        return (matrix.astype(vector.dtype) * vector[:, None]).sum(0)
    # XLA's reductions over a leading axis are ten times slower than this.
    ones = [1] * len(matrix)
    terms = zip(lax.split(matrix.astype(vector.dtype), ones), lax.split(vector, ones), strict=True)
    return functools.reduce(lax.add, (lax.mul(row, entry[None]) for row, entry in terms))[0]


def dot(first: Array, second: Array) -> Array:
    """Return `first @ second`, for stacks of matrices too."""
    if namespace(first, second) is np:
        return first @ second
    second = lax.broadcast_to_rank(second, first.ndim) if 1 < second.ndim < first.ndim else second
    return jnp.matmul(first, second, precision=_precision())


def sum_by(codes: Int[Array, " n"], values: Float[Array, "n ..."], count: int) -> Float[Array, "count ..."]:
    """Sum the rows of `values` that have each code."""
    return (jax.ops if namespace(codes, values) is jnp else numpy_api).segment_sum(values, codes, count)
