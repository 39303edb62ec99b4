"""Symmetric positive definite systems, one for each member of a tile, that can be differentiated to any order."""

from collections.abc import Callable

from jax import lax

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float

GOAL_EXPONENT = 1.4  # The squared error must fall by this power of epsilon. Rounding would stall a higher one.
Map = Callable[[Array], Array]


def solve_symmetric(matvec: Map, right: Float[Array, "k B"], precondition: Map, max_steps: int) -> Float[Array, "k B"]:
    """Solve `matvec(x) = right` by conjugate gradients. `precondition` is an approximate inverse, and is held fixed."""
    goal = float(xp.finfo(right.dtype).eps) ** GOAL_EXPONENT

    def solve(matvec: Map, right: Array) -> Array:
        unit = xp.abs(right).max(0, keepdims=True)
        residual = right / xp.where(unit > 0, unit, 1)
        direction = precondition(residual)
        first = (residual * direction).sum(0, keepdims=True)

        def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
            solution, residual, direction, size, count = state
            image = matvec(direction)
            curvature = (direction * image).sum(0, keepdims=True)
            moving = (size > goal * first) & (curvature > 0)
            length = xp.where(moving, size / curvature, 0)
            residual = residual - length * image
            turned = precondition(residual)
            new_size = xp.where(moving, (residual * turned).sum(0, keepdims=True), 0)
            turned = turned + xp.where(moving, new_size / size, 0) * direction
            return solution + length * direction, residual, turned, new_size, count + 1

        state: tuple[Array, ...] = (xp.zeros_like(right), residual, direction, first, xp.int32(0))
        return unit * xp.while_loop(lambda s: (s[3] > goal * first).any() & (s[4] < max_steps), advance, state)[0]

    return solve(matvec, right) if xp.eager else lax.custom_linear_solve(matvec, right, solve, symmetric=True)
