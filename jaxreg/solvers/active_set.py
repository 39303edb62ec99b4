"""The exact minimum of a quadratic plus an L1 term, by Osborne's active-set method, for one problem."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxreg.linalg.products import matmul


def least_subgradient(coef: Array, gradient: Array, l1: Array) -> Array:
    """The optimality residual: zero exactly at the minimum."""
    return gradient + jnp.where(coef == 0, jnp.clip(-gradient, -l1, l1), l1 * jnp.sign(coef))


def finish(
    block: Callable[[Array], Array], coef: Array, gradient: Array, l1: Array, l2: Array, n_rows: int
) -> tuple[Array, Array]:
    """Improve `coef` (k, 1), at which the loss has `gradient`. `block(columns)` is the Hessian on those columns.

    A lasso has no more non-zeros than rows. So on wide data only that many columns, and a margin, take part.
    Also returns an estimate of the active columns' condition number.
    """
    coef, gradient, l1, l2 = (jnp.broadcast_to(part, coef.shape)[:, 0] for part in (coef, gradient, l1, l2))
    gradient += l2 * coef
    priority = jnp.where(coef == 0, jnp.abs(gradient) - l1, jnp.abs(gradient).max() + jnp.abs(coef))
    columns = lax.top_k(priority, min(len(coef), n_rows + n_rows // 4 + 16))[1]
    hessian = block(columns)
    damping = jnp.finfo(coef.dtype).eps ** (2 / 3) * jnp.diagonal(hessian).max()
    best, pivot = _walk(hessian + jnp.diag(l2[columns] + damping), coef[columns], gradient[columns], l1[columns])
    return coef.at[columns].set(best)[:, None], jnp.diagonal(hessian).max(keepdims=True) / pivot


def _walk(hessian: Array, start: Array, start_gradient: Array, l1: Array) -> tuple[Array, Array]:
    """Go to the minimum for the current signs, dropping a column that reaches zero; once there, add the best."""

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        coef, _, arrived, _, count = state
        gradient = start_gradient + matmul(hessian, coef - start)
        active = (coef != 0) | (l1 == 0)
        excess = jnp.where(active, 0, jnp.abs(gradient) - l1 * (1 + 8 * jnp.finfo(coef.dtype).eps))
        entering = arrived & (excess > 0) & (jnp.arange(len(coef)) == jnp.argmax(excess))
        sign = jnp.where(entering, -jnp.sign(gradient), jnp.sign(coef))
        active |= entering

        face = jnp.where(active[:, None] & active[None], hessian, jnp.eye(len(coef), dtype=coef.dtype))
        factor = lax.linalg.cholesky(face, symmetrize_input=False)
        step = -cho_solve((factor, True), jnp.where(active, gradient + l1 * sign, 0))
        pivot = jnp.where(active, jnp.square(jnp.diagonal(factor)), jnp.inf).min()
        room = jnp.where((l1 > 0) & (sign * step < 0), -coef / step, jnp.inf)
        length = jnp.minimum(room.min(), 1)
        moved = jnp.where(room <= length, 0, coef + length * step)
        sound = jnp.isfinite(moved).all()
        gradient += matmul(hessian, moved - coef)
        optimal = (length == 1) & jnp.all((moved != 0) | (jnp.abs(gradient) <= l1)) | (arrived & ~entering.any())
        return jnp.where(sound, moved, coef), pivot, length == 1, sound & (length > 0) & ~optimal, count + 1

    state: tuple[Array, ...] = (start, jnp.ones((), start.dtype), jnp.asarray(False), jnp.asarray(True), jnp.int32(0))
    coef, pivot, *_ = lax.while_loop(lambda state: state[3] & (state[4] < 4 * len(start) + 20), advance, state)
    return coef, pivot
