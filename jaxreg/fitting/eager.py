"""Solving concrete data. Python walks the tiles, so it can use threads and compile only the paths it needs."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, namespace
from jaxreg.fitting import tiles
from jaxreg.solvers import careful
from jaxreg.solvers.problem import Problem, Solution

Draw = Callable[[Array], dict[str, Array]]
"""From the indices (T,) of some members to the fields of a `Problem` that are their own."""

MAX_PADDED_ROWS = 2**14
MAX_WORKING_BYTES = 2**29

_settle = jax.jit(careful.settle)
_solve_carefully = jax.jit(careful.solve_carefully)
_select = jax.jit(Problem.select)


def solve_one(problem: Problem) -> Solution:
    on_host = isinstance(problem.start, np.ndarray)
    problem = tiles.with_tolerance(problem, batch=False)
    problem = _fresh(_pad_rows(problem)) if on_host else problem
    solution = tiles.attempt(problem, None) if tiles.has_quick_path(problem) else None
    if solution is None or np.asarray(solution.status).any():
        solution = _solve_carefully(problem)
    return _gather([solution], 1, on_host)


class Batch:
    """The `size` members of `problem`. With `draw`, their own data are made tile by tile."""

    def __init__(self, problem: Problem, size: int, draw: Draw | None = None, *, own_design: bool = False) -> None:
        own_design = own_design or len(problem.X) > 1
        self.size, self.draw, self.on_host = size, draw, isinstance(problem.start, np.ndarray)
        self.width = tiles.tile_size(problem, size, own_design=own_design)
        affordable = MAX_WORKING_BYTES // (self.width * tiles.member_bytes(problem, own_design=own_design))
        self.workers = max(1, min(os.cpu_count() or 1, affordable))
        self.problem = jax.tree.map(self._place_if_shared, tiles.with_tolerance(problem, batch=True))
        self.first = self._tile(0)
        self.frame = self.pooled = None
        if tiles.shares_design(self.first):
            self.typical = self.first if draw is None else self.problem
            self.frame, self.pooled = tiles.prepare(self.typical)

    def solve_like_a_member(self, problem: Problem) -> Solution:
        """Solve a problem on the batch's own X by the program that is compiled for its tiles anyway."""
        problem = tiles.with_tolerance(problem, batch=False)
        tile = self.first.replace(weights=self._repeated(problem.weights), tol=self._place_if_shared(problem.tol))
        return _gather([self._solve(tile, 1)], 1, self.on_host)

    def solve(self, start: Array | None = None) -> Solution:
        if start is None and tiles.shares_data(self.first) and self.size > 2 * self.width:
            pilot = tiles.attempt(self.first.replace(weights=self._repeated(self.pooled)), self.frame)
            pilot = _gather([pilot], 1, self.on_host)
            start = None if pilot.status[0] else pilot.coef
        changes = {} if start is None else {"start": self._place_if_shared(start)}
        if changes and self.frame is not None and self.frame.curvature is not None:
            self.frame, _ = tiles.prepare(self.typical.replace(**changes))
        x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def work(begin: int) -> Solution:
            with jax.enable_x64(x64):  # a thread does not inherit it
                tile = self._tile(begin) if begin else self.first
                return self._solve(tile.replace(**changes), self.size - begin)

        if self.size <= self.width:
            return _gather([work(0)], self.size, self.on_host)
        with ThreadPoolExecutor(self.workers) as pool:
            return _gather(list(pool.map(work, range(0, self.size, self.width))), self.size, self.on_host)

    def _solve(self, tile: Problem, count: int) -> Solution:
        solution = tiles.attempt(tile, self.frame)
        if np.asarray(solution.status)[:count].any():
            solution = jax.block_until_ready(_settle(tile, solution, np.int32(min(count, self.width))))
        return solution

    def _tile(self, begin: int) -> Problem:
        """A tile that runs past the end repeats the last member."""
        members = np.minimum(np.arange(begin, begin + self.width, dtype=np.int32), self.size - 1)
        if self.draw is not None:
            return self.problem.replace(**self.draw(members))
        if not self.on_host:
            return _select(self.problem, members)
        whole = begin + self.width <= self.size
        return _fresh(self.problem.select(slice(begin, begin + self.width) if whole else members))

    def _repeated(self, weights: Array) -> Array:
        xp = np if self.on_host else jnp
        return xp.broadcast_to(xp.asarray(weights, self.problem.dtype), self.first.weights.shape)

    def _place_if_shared(self, leaf: Any) -> Array:
        return jax.device_put(_fresh_array(leaf)) if self.on_host and len(leaf) == 1 else leaf


def _fresh_array(leaf: Array) -> Array:
    # JAX remembers how it converted each array object, and under which x64 setting. So it gets a new one.
    return leaf.astype(np.float64, copy=False).view() if isinstance(leaf, np.ndarray) else leaf


def _fresh(problem: Problem) -> Problem:
    return jax.tree.map(_fresh_array, problem)


def _pad_rows(problem: Problem) -> Problem:
    """Add rows of weight 0 up to one of two sizes in each octave, so that a new size seldom compiles."""
    n = problem.n_rows
    step = 1 << max(n - 1, 1).bit_length() >> 2
    padded = max(128, -(-n // max(step, 1)) * step)
    if n > MAX_PADDED_ROWS or n < problem.n_coef or padded == n:
        return problem

    def pad(array: np.ndarray) -> np.ndarray:
        result = np.zeros((1, padded, *array.shape[2:]))
        result[:, :n] = array
        return result

    return problem.replace(**{name: pad(getattr(problem, name)) for name in ("X", "y", "weights", "offset")})


def _gather(solutions: list[Solution], size: int, on_host: bool) -> Solution:
    if on_host:
        return Solution(*(np.concatenate([np.asarray(part) for part in parts])[:size] for parts in zip(*solutions)))
    return _concatenate(solutions, size)


@functools.partial(jax.jit, static_argnums=1)
def _concatenate(solutions: list[Solution], size: int) -> Solution:
    return jax.tree.map(lambda *parts: namespace(*parts).concatenate(parts)[:size], *solutions)
