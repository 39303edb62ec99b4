"""How a batch is cut into tiles, and the programs that solve one."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg import backend
from jaxreg.array_api import xp
from jaxreg.arrays import Array, namespace
from jaxreg.solvers import plan
from jaxreg.solvers.aliases import Aliases
from jaxreg.solvers.batched import solve_batched
from jaxreg.solvers.fallback import solve_by_fallback
from jaxreg.solvers.precision import default_tol
from jaxreg.solvers.preconditioning import Preconditioned, precondition_shared
from jaxreg.solvers.problem import Problem, Solution, Status

MIN_SHARED_TILE = 32  # Narrower matrix products are inefficient.
MIN_TILES = 6  # With fewer, cores idle while the first fit and the last tile are solved.


def tile_size(problem: Problem, size: int, *, own_design: bool) -> int:
    return width_for(member_bytes(problem, own_design=own_design), size, own_design=own_design)


def width_for(each: int, size: int, *, own_design: bool = False) -> int:
    """Size a tile for members of so many bytes each. A power of two lets batches of many sizes share one program."""
    device = backend.current()
    wanted = max(device.tile_bytes // each, 1 if own_design else MIN_SHARED_TILE)
    wanted = min(wanted, max(size // MIN_TILES, MIN_SHARED_TILE, device.least_tile_bytes // each))
    return power_of_two(min(wanted, device.max_tile, device.most_tile_bytes // each), size)


def numpy_width(each: int, size: int, threads: int) -> int:
    """Size NumPy's tiles, which need no padding. They are larger than XLA's, since each costs thousands of calls."""
    device = backend.current()
    most = max(min(max(2 * device.tile_bytes // each, MIN_SHARED_TILE), device.most_tile_bytes // each), 1)
    count = -(-size // min(most, 8 * device.max_tile))
    return -(-size // (count if each * size < device.tile_bytes else -(-count // threads) * threads))


def power_of_two(most: int, size: int) -> int:
    """Return the greatest up to `most`, but no greater than `size` members need."""
    return 1 << (max(min(most, 2 * size - 1), 1).bit_length() - 1)


def result_numbers(n_coef: int) -> int:
    """Count, roughly, the numbers that a member's results take at their peak."""
    return 9 * n_coef + 6


def member_bytes(problem: Problem, *, own_design: bool) -> int:
    """Estimate the working memory of one member of a tile."""
    n, k = problem.n_rows, problem.n_coef
    if problem.proximal:
        has_hessian = not problem.matrix_free and (own_design or plan.takes_own_hessians(problem))
    else:
        has_hessian = not plan.is_wide(problem)
    arrays = 16 if problem.interior and not plan.preprocessed_size(problem) else 6 * problem.family.n_predictors
    designs = 8 * problem.n_columns * own_design + problem.n_columns * problem.firth
    return problem.dtype.itemsize * (n * (arrays + designs) + 20 * k + 4 * k * k * (has_hessian or problem.interior))


def with_tolerance(problem: Problem, *, batch: bool) -> Problem:
    if problem.tol is not None:
        return problem
    return problem.replace(tol=namespace(problem.start).full(1, default_tol(problem.dtype, batch=batch), problem.dtype))


def is_batched(tile: Problem) -> bool:
    return plan.Route.BATCHED in plan.plan(plan.Spec.of(tile, batch=tile.size > 1))


def shares_design(tile: Problem) -> bool:
    return len(tile.X) == 1 < tile.size and is_batched(tile)


def prepare(tile: Problem, aliases: Aliases | None = None) -> Preconditioned:
    """Precondition a shared X, for the mean weights of the tile's sound members."""
    shares = tile.weights / tile.weights.sum(1, keepdims=True)
    return precondition_shared(tile, xp.where((shares >= 0).all(1, keepdims=True), shares, 0).mean(0)[:, None], aliases)


def attempt(tile: Problem, frame: Preconditioned | None) -> Solution:
    return solve_batched(cast(tile), frame) if is_batched(tile) else Solution.failed(tile, Status.NOT_CONVERGED)


def settle(tile: Problem, solution: Solution, counted: Array) -> Solution:
    """Inside a program, send to the fallback each of the tile's `counted` members (B,) that `attempt` left."""

    def redo(state: tuple[Solution, Array]) -> tuple[Solution, Array]:
        solution, pending = state
        member = jnp.argmax(pending)
        own = solve_by_fallback(cast(tile.select(member[None])))
        solution = jax.tree.map(lambda batch, new: batch.at[member].set(new[0]), solution, own)
        return solution, pending.at[member].set(False)

    pending = (solution.status != Status.OK.value) & counted
    # For a tile of one, XLA would hoist the whole solve out of a bare loop, and run it even if nothing were pending.
    return lax.cond(
        pending.any(),
        lambda: lax.while_loop(lambda state: state[1].any(), redo, (solution, pending))[0],
        lambda: solution,
    )


def cast(tile: Problem) -> Problem:
    """Drawn data arrive as they were drawn, as counts or in float32, which saves a pass over them."""
    dtype = tile.dtype
    return jax.tree.map(lambda leaf: xp.asarray(leaf, dtype), tile)
