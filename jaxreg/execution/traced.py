"""Solving traced data: the walk over tiles is part of the compiled program, and a caller's `vmap` joins it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxreg.arrays import Array, T, with_leaves
from jaxreg.execution import tiles
from jaxreg.execution.devices import over_the_mesh
from jaxreg.execution.programs import compiled
from jaxreg.solvers import plan
from jaxreg.solvers.problem import Problem, Solution, Status


def map_members(function: Callable[[Array], T], size: int, width: int) -> T:
    """Call `function` on the indices of `width` members at a time, and join the results."""

    def walk(members: Array) -> T:
        count = len(members)
        return _flatten(lax.map(function, jnp.asarray(members)[_tile_indices(count, min(width, count))]), count)

    return over_the_mesh(walk, jnp.arange(size, dtype=jnp.int32), size)


def map_tiles(function: Callable[..., T], arguments: tuple[Any, ...], width: int) -> T:
    """Call `function` on `width` members at a time of arguments whose arrays lead with the batch's size, or with 1."""
    leaves = jax.tree.leaves(arguments)
    size = max(map(len, leaves))
    if size <= width:
        return function(*arguments)

    def cut(leaf: Array) -> Array:
        padding = jnp.broadcast_to(leaf[-1:], (-size % width, *leaf.shape[1:]))
        return jnp.concatenate([leaf, padding]).reshape(-1, width, *leaf.shape[1:])

    # Cut beforehand, so that the transpose of a tile touches only its own members.
    own = {i: cut(leaf) for i, leaf in enumerate(leaves) if len(leaf) > 1}
    return _flatten(lax.map(lambda own: function(*with_leaves(arguments, own)), own), size)


@custom_vmap
@compiled
def solve(problem: Problem) -> Solution:
    size = problem.size
    # Without the barrier, XLA would fold sums over constants, such as default weights, by slow interpretation.
    problem = lax.optimization_barrier(tiles.with_tolerance(problem, batch=size > 1))
    width = tiles.tile_size(problem, size, own_design=len(problem.X) > 1)
    members = _tile_indices(size, width)
    first = problem.select(members[0])
    frame = tiles.prepare(first) if tiles.shares_design(first) else None

    def solve_tile(start: Array, members: Array) -> tuple[Array, Solution]:
        tile = problem.replace(start=start).select(members)
        solution = tiles.attempt(tile, frame)
        if frame and plan.wants_pilot(first, size):  # a pilot of its own would have to be compiled too
            ok = (solution.status == Status.OK.value)[:, None]
            start = jnp.where(jnp.isnan(start), jnp.mean(solution.coef, 0, keepdims=True, where=ok), start)
        return start, tiles.settle(tile, solution, members[0] + jnp.arange(width, dtype=jnp.int32) < size)

    return _flatten(lax.scan(solve_tile, problem.start, members)[1], size)


@solve.def_vmap
def _solve_mapped(size: int, mapped: Sequence[Problem], problem: Problem) -> tuple[Solution, Solution]:
    def take(index: Any) -> Problem:
        return jax.tree.map(lambda leaf, is_mapped: leaf[index] if is_mapped else leaf, problem, mapped[0])

    if jax.eval_shape(lambda: take(0)).size == 1:  # many single problems are one batch
        solution = jax.tree.map(lambda leaf: leaf[:, None], solve(take((slice(None), 0))))
    else:  # each is a batch already; merging them would copy what is shared along one axis but not the other
        solution = lax.map(lambda index: solve(take(index)), jnp.arange(size))
    return solution, jax.tree.map(lambda _: True, solution)


def _tile_indices(size: int, width: int) -> Array:
    """(tiles, width). The last tile repeats the last member."""
    return jnp.minimum(jnp.arange(-(-size // width) * width, dtype=jnp.int32), size - 1).reshape(-1, width)


def _flatten(results: T, size: int) -> T:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:size], results)
