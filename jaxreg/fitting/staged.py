"""Solving traced data: the walk over tiles is part of the compiled program, and a caller's `vmap` joins it."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxreg.arrays import Array
from jaxreg.fitting import tiles
from jaxreg.solvers.problem import Problem, Solution, Status
from jaxreg.solvers.quick import solve_quickly


def map_members(function: Callable[[Array], Solution], size: int, width: int) -> Solution:
    """Call `function` on the indices of `width` members at a time. The last call repeats the last member."""
    members = jnp.minimum(jnp.arange(-(-size // width) * width, dtype=jnp.int32), size - 1)
    solutions = lax.map(function, members.reshape(-1, width))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:size], solutions)


@custom_vmap
@jax.jit
def solve(problem: Problem) -> Solution:
    size = problem.size
    problem = tiles.with_tolerance(problem, batch=size > 1)
    width = tiles.tile_size(problem, size, own_design=len(problem.X) > 1)
    first, frame = problem.select(jnp.minimum(jnp.arange(width), size - 1)), None
    if tiles.shares_design(first):
        if tiles.wants_pilot(first, size):
            pilot = solve_quickly(first.select(slice(1)).replace(weights=tiles.pool(first)), None)
            problem = problem.replace(start=jnp.where(pilot.status[0] == Status.OK.value, pilot.coef, problem.start))
        frame = tiles.prepare(first.replace(start=problem.start[:1]))

    def solve_tile(members: Array) -> Solution:
        tile = problem.select(members)
        return tiles.settle(tile, tiles.attempt(tile, frame), size - members[0])

    return map_members(solve_tile, size, width)


@solve.def_vmap
def _solve_mapped(size: int, mapped: Sequence[Problem], problem: Problem) -> tuple[Solution, Solution]:
    leaves, structure = jax.tree.flatten(problem)
    flags = jax.tree.leaves(mapped)
    if all(leaf.shape[flag] == 1 for leaf, flag in zip(leaves, map(int, flags), strict=True)):
        # Many single problems are one batch.
        batch = structure.unflatten(leaf[:, 0] if flag else leaf for leaf, flag in zip(leaves, flags, strict=True))
        solution = jax.tree.map(lambda leaf: leaf[:, None], solve(batch))
    else:
        # Each is a batch already. Merging them would copy what is shared along one axis but not the other.
        def solve_batch(index: Array) -> Solution:
            own = (leaf[index] if flag else leaf for leaf, flag in zip(leaves, flags, strict=True))
            return solve(structure.unflatten(own))

        solution = lax.map(solve_batch, jnp.arange(size))
    return solution, Solution(*[True] * len(solution))
