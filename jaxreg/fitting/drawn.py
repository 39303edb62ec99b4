"""Solving a traced batch whose members' data are drawn on demand, and never all held at once."""

import functools

import jax

from jaxreg.arrays import Array
from jaxreg.fitting import implicit, staged
from jaxreg.fitting.eager import Draw
from jaxreg.solvers.problem import Problem, Solution

CHUNK_CELLS = 2**22


def solve_drawn(problem: Problem, size: int, draw: Draw, *, own_design: bool = False) -> Solution:
    cells = problem.n_rows * (problem.X.shape[2] if own_design else 1)
    n_chunks = -(-size // max(CHUNK_CELLS // max(cells, 1), 1))

    # A gradient draws each chunk again instead of storing it.
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(implicit.SOLUTION))
    def solve_chunk(members: Array) -> Solution:
        return implicit.solve(
            problem.replace(**{name: own.astype(problem.dtype) for name, own in draw(members).items()})
        )

    return staged.map_members(solve_chunk, size, -(-size // n_chunks))
