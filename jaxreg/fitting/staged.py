"""Solving traced data: the walk over tiles is part of the compiled program, and a caller's `vmap` joins it."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxreg.arrays import Array, T
from jaxreg.fitting import tiles
from jaxreg.solvers.problem import Problem, Solution, Status


def map_members(function: Callable[[Array], T], size: int, width: int) -> T:
    """Call `function` on the indices of `width` members at a time, and join the results."""
    return _flatten(lax.map(function, _tile_indices(size, width)), size)


@custom_vmap
@jax.jit
def solve(problem: Problem) -> Solution:
    size = problem.size
    problem = tiles.with_tolerance(problem, batch=size > 1)
    width = tiles.tile_size(problem, size, own_design=len(problem.X) > 1)
    members = _tile_indices(size, width)
    first = problem.select(members[0])
    frame = tiles.prepare(first) if tiles.shares_design(first) else None

    def solve_tile(start: Array, members: Array) -> tuple[Array, Solution]:
        tile = problem.replace(start=start).select(members)
        solution = tiles.attempt(tile, frame)
        if frame and tiles.wants_pilot(first, size):  # a pilot of its own would have to be compiled too
            ok = (solution.status == Status.OK.value)[:, None]
            start = jnp.where(jnp.isnan(start), jnp.mean(solution.coef, 0, keepdims=True, where=ok), start)
        return start, tiles.settle(tile, solution, size - members[0])

    return _flatten(lax.scan(solve_tile, problem.start, members)[1], size)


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


def _tile_indices(size: int, width: int) -> Array:
    """(tiles, width). The last tile repeats the last member."""
    return jnp.minimum(jnp.arange(-(-size // width) * width, dtype=jnp.int32), size - 1).reshape(-1, width)


def _flatten(results: T, size: int) -> T:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:size], results)
