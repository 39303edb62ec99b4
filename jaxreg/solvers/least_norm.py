"""The derivative of a fit that is not unique.

The condition at the optimum settles how the fitted values change, and leaves open which of the coefficients that give
them are chosen. The solvers choose those of least norm. Their condition is that the norm's gradient is a combination
of the rows, and this module finds the move along the null space that keeps it true.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import solve_triangular

from jaxreg.arrays import Array, Float
from jaxreg.design.scaling import Scaling
from jaxreg.linalg.products import matmul
from jaxreg.solvers import exponents
from jaxreg.solvers.geometry.whitening import factorise
from jaxreg.solvers.problem import Problem


class Point(NamedTuple):
    """A tile's fits, in standard columns and coefficients."""

    columns: Float[Array, "#B k n"]  # standard
    norm_weights: Float[Array, "#B n"]
    standard: Float[Array, "B classes*k"]


def may_move(problem: Problem) -> bool:
    """Tell whether to compile `null_move`. A penalty on every column makes a fit unique, unless a ridge term is 0."""
    return problem.has_unpenalised or (problem.l1 is None and problem.n_columns > problem.n_rows)


def null_move(at: Point, moved: Point, free: Array, scaling: Scaling, *, standardize: bool) -> Array:
    """Return a function of `moved` whose derivative at `at` is that move, in standard coefficients (B, classes * k).

    `free` (B, k) marks the columns that may take part, and has none for a fit that is unique. The rank is held fixed,
    so the derivative is the one along changes that preserve it.
    """
    scaling = jax.tree.map(jnp.transpose, scaling)

    @jax.checkpoint
    def of_member(member: Array) -> Array:
        own = jax.tree.map(lambda leaf: leaf[member if len(leaf) > 1 else 0], (at, moved, free, scaling))
        return _move(*own, standardize=standardize)

    def of_all() -> Array:
        return lax.map(of_member, jnp.arange(len(free), dtype=jnp.uint32)) if len(free) > 1 else of_member(0)[None]

    return lax.cond(_anywhere(free), of_all, lambda: jnp.zeros_like(at.standard))


def _move(at: Point, moved: Point, free: Array, scaling: Scaling, *, standardize: bool) -> Array:
    k, free, scale, norm_weights = len(free), free[:, None], scaling.scale[:, None], at.norm_weights[:, None]
    standard, moved_standard = (point.standard.reshape(-1, k).T for point in (at, moved))
    mean = matmul(at.columns, norm_weights)
    centred = at.columns - mean
    columns = jnp.where(free, centred if scaling.intercept else at.columns, 0)

    # The norm is that of `unit * standard`, as in `NullSpace.shortest`. Its gradient is written linear in `moved`.
    if standardize:
        squares, least = jnp.square(centred), float(jnp.finfo(norm_weights.dtype).eps) ** (2 * exponents.MIN_SPREAD)
        variance = matmul(squares, norm_weights)
        unit: Array = jnp.sqrt(jnp.maximum(variance, least))
        growth = matmul(squares, moved.norm_weights[:, None]) + 2 * matmul(centred * moved.columns, norm_weights)
        gradient = unit * unit * moved_standard + jnp.where(variance > least, growth, 0) * standard
    else:
        unit = 1 / scale
        gradient = unit * unit * moved_standard

    # Fixed combinations of the rows span the row space for all nearby data, so no SVD is differentiated.
    root = jnp.sqrt(lax.stop_gradient(norm_weights))
    matrix = lax.stop_gradient(columns).T * root
    singular, directions, kept = factorise(matrix, jnp.abs(scaling.centre[:, None]) / scale)
    combinations = root * matmul(matrix, (directions / singular).T)
    spanning = jnp.vstack([matmul(columns, combinations) / unit, jnp.diag(~kept).astype(norm_weights.dtype)])
    basis, triangle = jnp.linalg.qr(spanning)
    basis = basis[:k]
    multipliers = matmul(combinations, solve_triangular(triangle, matmul(basis.T, unit * standard)))

    violation = jnp.where(free, (gradient - matmul(moved.columns, multipliers)) / unit, 0)
    move = jnp.where(free, (matmul(basis, matmul(basis.T, violation)) - violation) / unit, 0)
    return (jnp.vstack([-matmul(mean.T, move), move[1:]]) if scaling.intercept else move).T.ravel()


@custom_vmap
def _anywhere(mask: Array) -> Array:
    """Reduce over a caller's `vmap` too, under which a conditional would otherwise run both branches."""
    return jnp.any(mask)


_anywhere.def_vmap(lambda size, mapped, mask: (_anywhere(mask), False))
