"""Solving a batch of concrete data. Python walks the tiles, so it can use threads and compile only what it needs."""

import copy
import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxreg import backend
from jaxreg.array_api import on_numpy
from jaxreg.arrays import Array, aligned, as_floats, joined, members_from, namespace, put, with_leaves
from jaxreg.execution import fallback, programs, single, threads, tiles
from jaxreg.execution.blas import lone_blas
from jaxreg.execution.executors import XLA, NumPy, choose
from jaxreg.linalg.cholesky import MAX_SMALL_SIDE
from jaxreg.solvers import plan
from jaxreg.solvers.aliases import find_aliases
from jaxreg.solvers.plan import Route, Spec
from jaxreg.solvers.precision import is_resolved
from jaxreg.solvers.preconditioning import Preconditioned
from jaxreg.solvers.problem import Problem, Solution

Draw = Callable[[Array], dict[str, Array]]
"""From the indices (T,) of some members to the fields of a `Problem` that are their own."""


class Batch:
    """The `size` members of `problem`. With `draw`, their own data are made tile by tile.

    Args:
        like: The size of a batch whose compiled program these tiles should share.
        total: The number of members that this batch and its `others` will solve, if it is more than `size`.
    """

    def __init__(
        self,
        problem: Problem,
        size: int,
        draw: Draw | None = None,
        *,
        own_design: bool = False,
        like: int = 0,
        total: int = 0,
    ) -> None:
        own_design, like = own_design or len(problem.X) > 1, like or size
        self.size, self.draw = size, draw
        self.on_host = isinstance(problem.start, np.ndarray)
        backend.check_room(size, tiles.result_numbers(problem.n_coef), on_host=self.on_host)
        self.problem = tiles.with_tolerance(problem, batch=True)
        self.member_bytes = tiles.member_bytes(problem, own_design=own_design)

        xla = XLA(like)
        self.singly = self.on_host and not xla.devices and plan.is_solved_singly(problem, like)
        self._width = xla.width(
            1 if self.singly else tiles.width_for(self.member_bytes, xla.share, own_design=own_design)
        )
        work = plan.work_of(Route.BATCHED, problem, total or size, own_design=own_design or self.singly)
        portable = problem.dtype == np.float64 and not problem.descent
        self.executor = choose(self.problem, work, like, program=(self._width, own_design, not draw), portable=portable)
        self.settles_on_host = self.on_host and not (xla.devices or plan.is_for_an_accelerator(problem))
        self.placed = jax.tree.map(lambda leaf: self._place(leaf) if len(leaf) == 1 else leaf, self.problem)
        self.shared = not own_design
        self.frame: Preconditioned | None = None
        self._first: Problem | None = None

    @property
    def width(self) -> int:
        if isinstance(self.executor, XLA) or self._width == 1:
            return self._width
        # The members of a tile of one would look shared.
        return max(tiles.numpy_width(self.member_bytes, self.size, self.executor.threads), 2)

    @property
    def first(self) -> Problem:
        self._first = self._first or self._tile(0)
        return self._first

    def others(self, size: int, draw: Draw, tol: Array | None) -> "Batch":
        """Return other members on the same design, which is not prepared again."""
        self.frame = self.frame or self._prepare()
        other = copy.copy(self)
        other.size, other.draw, other._first = size, draw, None
        if tol is not None:
            other.problem, other.placed = self.problem.replace(tol=tol), self.placed.replace(tol=self._place(tol))
        return other

    def solve_full(self, problem: Problem) -> Solution:
        """Solve the problem that the members resample. XLA takes the program that is compiled for the tiles anyway."""
        if isinstance(self.executor, NumPy) or self.singly:
            return single.solve_one(problem)
        return self._uniform(problem.weights, tiles.with_tolerance(problem, batch=False).tol).solve()

    def solve(self, start: Array | None = None) -> Solution:
        """Solve every member; from `start` (1, k) if that is given."""
        kinked = self.problem.interior and self.problem.family.estimates
        plan.log(Route.INTERIOR_POINT if kinked else Route.BATCHED, self.executor.name, self.size)
        with (
            lone_blas(scipy=self.problem.n_columns > MAX_SMALL_SIDE)
            if self.singly
            else single.limited_blas(self.problem, self.executor, Route.BATCHED)
        ):
            if start is None:
                self.frame = self.frame or self._prepare()
                start = self._pilot()
            changes = {} if start is None else {"start": self._place(start)}
            rotation = self.frame and self.frame.rotation
            if start is not None and (self.frame is None or (rotation and rotation.curvature is not None)):
                self.frame = self._prepare(start=start)

            def work(begin: int) -> Solution:
                return self._solve((self._tile(begin) if begin else self.first).replace(**changes), self.size - begin)

            done = threads.walk(work, self.size, self.width, self.member_bytes, threads=self.executor.threads)
        if not self.on_host:
            return _concatenate([self.executor.fetch(solution, self.problem) for solution in done], self.size)
        return self.settle(joined(done, self.size), start) if self.settles_on_host else joined(done, self.size)

    def attempt(self, tile: Problem) -> Solution:
        return self.executor.call(tiles.attempt, tile, shared=(self.frame,))

    def settle(self, solution: Solution, start: Array | None = None) -> Solution:
        """Hand the members that the tiles left unsettled to the rest of the plan, and fill in their results."""
        if not len(pending := np.flatnonzero(solution.status).astype(np.int32)):
            return solution
        problem, draw = self.problem if start is None else self.problem.replace(start=start), self.draw
        if len(pending) > 1 and Route.INTERIOR_POINT in plan.plan(Spec.of(problem, batch=True)):
            rest = problem.replace(interior=True, automatic=False).select(pending)
            batch = Batch(rest, len(pending), draw and (lambda some: draw(pending[some])), own_design=not self.shared)
            put(solution, pending, batch.solve())
        elif draw:  # A compiled draw takes a whole tile.
            fallback.settle(solution, lambda members: problem.replace(**jax.device_get(draw(members))), self.width)
        else:
            fallback.settle(solution, problem.select, min(self.width, len(pending)))
        return solution

    def _solve(self, tile: Problem, count: int) -> Solution:
        """Solve a tile of which `count` members are wanted. The host waits once, unless some need the fallback."""
        if self.singly and (solution := single.by_host_routes(own := backend.fetched(tile), plan.plan(Spec.of(own)))):
            return solution
        solution = self._fetch(attempted := self.attempt(tile))
        if self.settles_on_host or not (pending := np.count_nonzero(np.asarray(solution.status)[:count])):
            return solution
        plan.log(Route.FALLBACK, self.executor.name, int(pending), min(count, self.width))
        with single.limited_blas(tile, self.executor, Route.FALLBACK):
            settled = self.executor.call(tiles.settle, tile, attempted, np.arange(len(solution.status)) < count)
            return self._fetch(jax.block_until_ready(settled))

    def _pilot(self) -> Array | None:
        if not (self.frame and plan.wants_pilot(self.first, self.size)):
            return None
        pilot = self._fetch(self.attempt(self._uniform(self.frame.norm_weights.T, None).first))
        return None if np.asarray(pilot.status)[0] else self.executor.fetch(pilot.coef, self.problem)[:1]

    def _uniform(self, weights: Array, tol: Array | None) -> "Batch":
        """Return a batch of one member like the first, with these weights (1, n) unless all share theirs."""
        first, xp = self.first, namespace(self.problem.start)
        one = self.others(1, lambda members: {"weights": xp.asarray(weights).repeat(len(members), 0)}, tol)
        first = first if one.width == self.width else first.select(slice(one.width))
        own = xp.broadcast_to(xp.asarray(weights, first.weights.dtype), first.weights.shape)
        one._first = first.replace(weights=own if len(own) > 1 else first.weights, tol=one.placed.tol)
        return one

    def _prepare(self, **changes: Array) -> Preconditioned | None:
        if not (self.shared and tiles.shares_design(self.first)):
            return None
        # This is what the members are like, for the design that they share.
        typical = as_floats((self.problem if self.draw else self.problem.select(slice(self.width))).replace(**changes))
        if not self.on_host or plan.is_for_an_accelerator(typical):
            placed = self.placed.replace(**changes)
            given = jax.tree.map(lambda own, placed: own if len(own) > 1 else placed, typical, placed)
            frame = programs.run(tiles.prepare, self.executor.place(given, whole=True))
            if not (self.on_host and _may_be_aliased(typical, frame)):
                return frame
        with on_numpy(), lone_blas(typical.X.size * typical.n_coef):
            frame = tiles.prepare(typical)
            if _may_be_aliased(typical, frame):
                frame = tiles.prepare(typical, find_aliases(typical, np.asarray(frame.norm_weights)))
        return self.executor.place(frame, whole=True)

    def _fetch(self, solution: Solution) -> Solution:
        return backend.fetched(solution) if self.on_host else solution

    def _tile(self, begin: int) -> Problem:
        members = members_from(begin, self.width, self.size)
        if self.draw is not None:
            return self.placed.replace(**jax.tree.map(self._ready, self.draw(members)))
        leaves = jax.tree.leaves(self.placed)
        own = {place: leaf for place, leaf in enumerate(leaves) if len(leaf) > 1}
        if not self.on_host:
            return with_leaves(self.placed, _select(own, members))
        chosen = slice(begin, begin + self.width) if begin + self.width <= self.size else members
        return with_leaves(self.placed, {place: self._ready(leaf[chosen]) for place, leaf in own.items()})

    def _ready(self, leaf: Array) -> Array:
        if isinstance(self.executor, NumPy):
            return np.asarray(leaf, self.problem.dtype)
        if isinstance(leaf, np.ndarray) and not backend.current().accelerated:
            return aligned(leaf, self.problem.dtype)
        return as_floats(leaf)

    def _place(self, leaf: Array) -> Array:
        return self.executor.place(as_floats(leaf), whole=True)


def _may_be_aliased(problem: Problem, frame: Preconditioned) -> bool:
    rotation = frame.rotation
    return bool(rotation and problem.l2 is None and not is_resolved(rotation.amplification, np.ones((), problem.dtype)))


@jax.jit
def _select(arrays: dict[int, Array], members: Array) -> dict[int, Array]:
    return {place: array[members] for place, array in arrays.items()}


@functools.partial(jax.jit, static_argnums=1)
def _concatenate(solutions: list[Solution], size: int) -> Solution:
    return joined(solutions, size)
