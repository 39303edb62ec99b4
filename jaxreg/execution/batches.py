"""Solving a batch of concrete data. Python walks the tiles, so it can use threads and compile only what it needs."""

import copy
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import backend
from jaxreg.arrays import Array, aligned, as_floats, fresh, joined, members_from, put, with_leaves
from jaxreg.backend import MIN_LARGE_CELLS
from jaxreg.design import MAX_PAIRED
from jaxreg.execution import threads, tiles
from jaxreg.execution.devices import Spread
from jaxreg.execution.programs import run
from jaxreg.execution.single import short_cut
from jaxreg.solvers.aliases import find_aliases
from jaxreg.solvers.host.row_space import has_short_cut
from jaxreg.solvers.precision import is_resolved
from jaxreg.solvers.preconditioning import Preconditioned
from jaxreg.solvers.problem import Problem, Solution

Draw = Callable[[Array], dict[str, Array]]
"""From the indices (T,) of some members to the fields of a `Problem` that are their own."""

HOST_TILE = 8
MAX_SINGLY = 16

_prepare = jax.jit(tiles.prepare)


class Batch:
    """The `size` members of `problem`. With `draw`, their own data are made tile by tile.

    With `like`, the tiles are those of a batch of that size, so that the two share a compiled program.
    """

    def __init__(
        self, problem: Problem, size: int, draw: Draw | None = None, *, own_design: bool = False, like: int = 0
    ) -> None:
        own_design = own_design or len(problem.X) > 1
        self.size = size
        self.draw = draw
        self.on_host = isinstance(problem.start, np.ndarray)
        backend.check_room(size, tiles.result_numbers(problem.n_coef), on_host=self.on_host)
        self.problem = tiles.with_tolerance(problem, batch=True)
        self.spread = Spread(like or size)
        self.member_bytes = tiles.member_bytes(problem, own_design=own_design)
        self.width = self.spread.width(tiles.width_for(self.member_bytes, self.spread.share, own_design=own_design))
        self.singly = self.on_host and not self.spread.devices and shares_little(problem, like or size)
        self.width = 1 if self.singly else self.width
        self.placed = jax.tree.map(lambda leaf: self._place(leaf) if len(leaf) == 1 else leaf, self.problem)
        self.first = self._tile(0)
        # What the members are like, for the design that they share.
        self.typical = None
        if tiles.shares_design(self.first):
            self.typical = self.problem if draw else self.problem.select(slice(self.width))
        with self._lone_blas():
            self.frame = self._prepare()

    def others(self, size: int, draw: Draw, tol: Array | None) -> "Batch":
        """Other members on the same design, which is not prepared again."""
        other = copy.copy(self)
        other.size, other.draw = size, draw
        other.placed = self.placed if tol is None else self.placed.replace(tol=self._place(tol))
        other.first = other._tile(0)
        return other

    def solve_like_a_member(self, problem: Problem) -> Solution:
        """Solve a problem on the batch's own X by the program that is compiled for its tiles anyway."""
        tol = self._place(tiles.with_tolerance(problem, batch=False).tol)
        with self._lone_blas():
            return self._gather([self._solve(self._uniform_tile(problem.weights).replace(tol=tol), 1)], 1)

    def solve(self, start: Array | None = None) -> Solution:
        """Solve every member; from `start` (1, k) if that is given."""
        with self._lone_blas():
            start = self._pilot() if start is None else start
            changes = {} if start is None else {"start": self._place(start)}
            if changes and self.frame and self.frame.rotation and self.frame.rotation.curvature is not None:
                self.frame = self._prepare(start=start)

            def work(begin: int) -> Solution:
                return self._solve((self._tile(begin) if begin else self.first).replace(**changes), self.size - begin)

            return self._gather(threads.walk(work, self.size, self.width, self.member_bytes), self.size)

    def _lone_blas(self) -> AbstractContextManager[None]:
        return threads.lone_blas() if self.singly else threads.lone_lapack(self.problem.n_coef)

    def _pilot(self) -> Array | None:
        if not (self.frame and tiles.wants_pilot(self.first, self.size)):
            return None
        pilot = self._gather([self._fetch(self._attempt(self._uniform_tile(self.frame.share.T)))], 1)
        return None if pilot.status[0] else pilot.coef

    def _prepare(self, **changes: Array) -> Preconditioned | None:
        if self.typical is None:
            return None
        typical = as_floats(self.typical.replace(**changes))
        if not self.on_host or (backend.current().accelerated and typical.X.size >= MIN_LARGE_CELLS):
            given = jax.tree.map(
                lambda own, placed: own if len(own) > 1 else placed, typical, self.placed.replace(**changes)
            )
            frame = run(_prepare, self.spread.place(given, whole=True))
            if not (self.on_host and _may_be_aliased(typical, frame)):
                return frame
        with np.errstate(all="ignore"):
            frame = tiles.prepare(typical)
            if _may_be_aliased(typical, frame):
                frame = tiles.prepare(typical, find_aliases(typical, frame.share))
        return self.spread.place(frame, whole=True)

    def _attempt(self, tile: Problem) -> Solution:
        return self.spread.call(tiles.attempt, tile, shared=(self.frame,))

    def _solve(self, tile: Problem, count: int) -> Solution:
        """The host waits once, unless some member needs the careful path."""
        if self.singly and (solution := short_cut(backend.fetched(tile))):
            return solution
        solution = self._fetch(attempted := self._attempt(tile))
        if not len(pending := np.flatnonzero(np.asarray(solution.status)[:count])):
            return solution
        with threads.lone_lapack(tile.n_coef, careful=True):
            if self.on_host and backend.current().accelerated and tile.n_rows * tile.n_coef < MIN_LARGE_CELLS:
                return _settle_on_the_host(tile, solution, pending)
            settled = self.spread.call(tiles.settle, tile, attempted, np.arange(len(solution.status)) < count)
            return self._fetch(jax.block_until_ready(settled))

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
        adoptable = isinstance(leaf, np.ndarray) and not backend.current().accelerated
        return aligned(leaf, self.problem.dtype) if adoptable else as_floats(leaf)

    def _place(self, leaf: Array) -> Array:
        return self.spread.place(as_floats(leaf), whole=True)

    def _gather(self, solutions: list[Solution], size: int) -> Solution:
        if self.on_host:
            return joined(solutions, size)
        return _concatenate([self.spread.fetch(solution, self.problem) for solution in solutions], size)

    def _uniform_tile(self, weights: Array) -> Problem:
        """The first tile, with these weights (1, n) for all its members, unless they share theirs."""
        xp, like = np if self.on_host else jnp, self.first.weights
        weights = xp.broadcast_to(xp.asarray(weights, like.dtype), like.shape)
        return self.first.replace(weights=weights if len(like) == self.width else like)


def shares_little(problem: Problem, size: int) -> bool:
    """Whether large members are better solved as single fits: too few to repay a shared design, or too wide."""
    if problem.X[0].size < MIN_LARGE_CELLS or backend.current().accelerated:
        return False
    wide = problem.n_columns > MAX_PAIRED and problem.own_hessians
    return size <= MAX_SINGLY or (wide and has_short_cut(problem))


def _settle_on_the_host(tile: Problem, solution: Solution, pending: np.ndarray) -> Solution:
    """The careful path takes one member at a time, in small steps. A CPU's cores do that far faster."""
    tile, solution = jax.device_get(tile), jax.tree.map(np.array, solution)

    def work(begin: int) -> Solution:
        members = pending[members_from(begin, HOST_TILE, len(pending))]
        counted = np.arange(HOST_TILE) < len(pending) - begin
        given = fresh(tile.select(members)), jax.tree.map(lambda part: part[members], solution)
        return jax.device_get(tiles.settle(*given, counted))

    with backend.on_the_host():
        done = threads.walk(work, len(pending), HOST_TILE, tiles.member_bytes(tile, own_design=True), counts=0)
    put(solution, pending, joined(done, len(pending)))
    return solution


def _may_be_aliased(problem: Problem, frame: Preconditioned) -> bool:
    return bool(
        frame.rotation
        and problem.l2 is None
        and not is_resolved(frame.rotation.amplification, np.ones((), problem.dtype))
    )


@jax.jit
def _select(arrays: dict[int, Array], members: Array) -> dict[int, Array]:
    return {place: array[members] for place, array in arrays.items()}


@functools.partial(jax.jit, static_argnums=1)
def _concatenate(solutions: list[Solution], size: int) -> Solution:
    return joined(solutions, size)
