"""Solving a batch whose members' data are drawn on demand, and never all held at once."""

import functools

import jax
import numpy as np

from jaxreg.arrays import Array, put
from jaxreg.backend import check_room, current
from jaxreg.execution import tiles, traced
from jaxreg.execution.batches import Batch, Draw
from jaxreg.fitting import implicit
from jaxreg.inputs.mode import Mode
from jaxreg.solvers.problem import Problem, Solution

CHUNK_CELLS = 2**22


def solve_drawn(
    problem: Problem, size: int, draw: Draw, mode: Mode, *, own_design: bool = False, like: int = 0
) -> Solution:
    if not mode.traced:
        return Batch(problem, size, draw, own_design=own_design, like=like).solve()
    check_room(size, tiles.result_numbers(problem.n_coef), on_host=False)
    cells = problem.n_rows * (problem.X.shape[2] if own_design else 1)
    n_chunks = -(-size // max(max(CHUNK_CELLS, current().tile_bytes // 32) // max(cells, 1), 1))

    # A gradient draws each chunk again instead of storing it.
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(implicit.SOLUTION))
    def solve_chunk(members: Array) -> Solution:
        return implicit.solve(
            problem.replace(**{name: own.astype(problem.dtype) for name, own in draw(members).items()})
        )

    return traced.map_members(solve_chunk, size, -(-size // n_chunks))


def complete(solution: Solution, problem: Problem, draw: Draw, *, own_design: bool = False) -> Solution:
    """Fill in, in place, the members of a `solution` in NumPy that a short cut left unsettled."""
    pending = np.flatnonzero(solution.status).astype(np.int32)
    if len(pending):
        batch = Batch(problem, len(pending), lambda members: draw(pending[members]), own_design=own_design, like=32)
        put(solution, pending, batch.solve())
    return solution
