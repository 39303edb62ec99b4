"""Sending a batch's unsettled members to the fallback, one at a time, on the host."""

from collections.abc import Callable

import numpy as np

from jaxreg import backend
from jaxreg.arrays import joined, members_from, put
from jaxreg.execution import single, threads, tiles
from jaxreg.execution.executors import Executor, NumPy
from jaxreg.solvers import plan
from jaxreg.solvers.plan import Route
from jaxreg.solvers.problem import Problem, Solution

MIN_THREADED_CELLS = 2**16  # On a smaller design, NumPy's threads would only wait for the interpreter's lock.


def settle(solution: Solution, tile_of: Callable[[np.ndarray], Problem], width: int) -> None:
    """Overwrite the unsettled members of a `solution`. `tile_of` gives the data of `width` members at a time."""
    pending, executor = np.flatnonzero(solution.status).astype(np.int32), None
    with backend.on_the_host():
        for begin in range(0, len(pending), width):
            members = pending[members_from(begin, width, len(pending))]
            tile = _resumed(tile_of(members), solution.coef[members])
            each = [tile.select(slice(i, i + 1)) for i in range(min(width, len(pending) - begin))]
            if executor is None:
                executor = single.executor_of(Route.FALLBACK, each[0], len(pending))
                plan.log(Route.FALLBACK, executor.name, len(pending), len(solution.status))
            put(solution, members[: len(each)], joined(_solve(each, executor)))


def _resumed(tile: Problem, coef: np.ndarray) -> Problem:
    """Start where the batched route stopped, which spares separated data most of their steps.

    Only a convex loss is sure to end in the same place.
    """
    return tile.replace(start=coef.astype(tile.dtype)) if tile.family.regular and not tile.firth else tile


def _solve(members: list[Problem], executor: Executor) -> list[Solution]:
    def work(place: int) -> Solution:
        return single.run(Route.FALLBACK, members[place], executor)

    first = members[0]
    with single.limited_blas(first, executor, Route.FALLBACK):
        if isinstance(executor, NumPy) and first.n_rows * first.n_coef < MIN_THREADED_CELLS:
            return list(map(work, range(len(members))))
        return threads.walk(work, len(members), 1, tiles.member_bytes(first, own_design=True), counts=0)
