"""Matrix products and reductions, in the forms that XLA runs fastest and at full precision."""

from functools import reduce
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxreg import backend
from jaxreg.arrays import Array, namespace

MAX_UNROLLED = 32


def _precision() -> lax.Precision | None:
    """Full precision, without which GPUs and TPUs round float32 operands to TF32 or bfloat16.

    A CPU always has it, and from JAX 0.12 takes slower kernels if asked. So `programs.run` does not ask.
    """
    ambient = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    waived = ambient == "default" and not backend.current().accelerated
    return None if waived else lax.Precision.HIGHEST


def einsum(subscripts: str, *operands: Array) -> Array:
    return jnp.einsum(subscripts, *operands, precision=_precision())


def contract(subscripts: str, *operands: Array) -> Array:
    """`einsum` in the operands' own namespace."""
    return (np.einsum if namespace(*operands) is np else einsum)(subscripts, *operands)


def matmul(first: Array, second: Array) -> Array:
    """`first @ second`. NumPy arrays give one back, but stay clear of BLAS, whose idle threads would slow XLA's."""
    if namespace(first, second) is jnp:
        return jnp.matmul(first, second, precision=_precision())
    if second.shape[1] == 1 or first.size * second.shape[1] <= 2**18:
        return np.einsum("ij,jk->ik", first, second)
    if backend.current().accelerated:
        return first @ second
    return np.asarray(jnp.matmul(first, second, precision=_precision()))


def fold(name: Literal["add", "maximum"], values: Array) -> Array:
    """Reduce the leading axis to length 1. If it is short, XLA's own reduction is ten times slower than this."""
    if len(values) > MAX_UNROLLED or namespace(values) is np:
        return values.sum(0, keepdims=True) if name == "add" else values.max(0, keepdims=True)
    return reduce(getattr(jnp, name), lax.split(values, [1] * len(values)))


def total(values: Array, axis: int) -> Array:
    """The sum (B,) of a matrix over its rows. As a product, it keeps costly work out of XLA's slower reductions."""
    ones = jnp.ones(values.shape[axis], values.dtype)
    return matmul(ones, values) if axis == 0 else matmul(values, ones)


def generic_vector(k: int, dtype: DTypeLike) -> Array:
    """A fixed (k, 1) that lies in no subspace that data are likely to single out."""
    return np.random.default_rng(0).standard_normal((k, 1)).astype(dtype)


def inner(first: Array, second: Array, axis: int) -> Array:
    """`(first * second).sum(axis)` for matrices. Where one is shared, a matrix product is much the faster."""
    if first.shape == second.shape:
        return (first * second).sum(axis)
    return (matmul(first.T, second) if axis == 0 else matmul(first, second.T)).ravel()


def apply(matrix: Array, vector: Array) -> Array:
    """The transpose of `matrix` (k, k, B) times `vector` (k, B)."""
    if matrix.shape[-1] == 1:
        return matmul(matrix[..., 0].T.astype(vector.dtype), vector)
    if len(matrix) > MAX_UNROLLED:
        return (matrix.astype(vector.dtype) * vector[:, None]).sum(0)
    # XLA's reductions over a leading axis are ten times slower than this.
    terms = zip(
        lax.split(matrix.astype(vector.dtype), [1] * len(matrix)), lax.split(vector, [1] * len(matrix)), strict=True
    )
    return reduce(lax.add, (lax.mul(row, entry[None]) for row, entry in terms))[0]


def dot(first: Array, second: Array) -> Array:
    """`first @ second`, by BLAS for NumPy arrays."""
    if namespace(first, second) is np:
        return first @ second
    second = lax.broadcast_to_rank(second, first.ndim) if 1 < second.ndim < first.ndim else second
    return jnp.matmul(first, second, precision=_precision())


def sum_by(codes: Array, values: Array, count: int) -> Array:
    """The sums (count, ...) of the rows of `values` that have each code."""
    if namespace(codes, values) is jnp:
        return jax.ops.segment_sum(values, codes, count)
    sums = np.zeros((count, *values.shape[1:]), values.dtype)
    np.add.at(sums, codes, values)
    return sums
