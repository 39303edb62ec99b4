"""Symmetric positive definite systems, one for each member of a tile, that can be differentiated to any order."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

Map = Callable[[Array], Array]


def solve_symmetric(times: Map, right: Array, precondition: Map, max_steps: int) -> Array:
    """Solve `times(x) = right` (k, B) by conjugate gradients. `precondition` is a rough inverse, and is held fixed."""
    goal = float(jnp.finfo(right.dtype).eps) ** 1.4  # of the squared error

    def solve(times: Map, right: Array) -> Array:
        unit = jnp.abs(right).max(0, keepdims=True)
        residual = right / jnp.where(unit > 0, unit, 1)
        direction = precondition(residual)
        first = (residual * direction).sum(0, keepdims=True)

        def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
            solution, residual, direction, size, count = state
            image = times(direction)
            bend = (direction * image).sum(0, keepdims=True)
            moving = (size > goal * first) & (bend > 0)
            length = jnp.where(moving, size / bend, 0)
            residual -= length * image
            turned = precondition(residual)
            new_size = jnp.where(moving, (residual * turned).sum(0, keepdims=True), 0)
            turned += jnp.where(moving, new_size / size, 0) * direction
            return solution + length * direction, residual, turned, new_size, count + 1

        state: tuple[Array, ...] = (jnp.zeros_like(right), residual, direction, first, jnp.int32(0))
        return unit * lax.while_loop(lambda s: (s[3] > goal * first).any() & (s[4] < max_steps), advance, state)[0]

    return lax.custom_linear_solve(times, right, solve, symmetric=True)
