"""Solving one concrete problem."""

import gc
from collections.abc import Callable

import jax
import numpy as np
from jaxreg.execution.blas import lone_blas, lone_lapack

from jaxreg import backend
from jaxreg.arrays import Array, aligned_like, as_floats
from jaxreg.backend import MIN_LARGE_CELLS
from jaxreg.execution import tiles
from jaxreg.execution.programs import compiled, run
from jaxreg.linalg.blocks import over_rows
from jaxreg.solvers.fallback import solve_by_fallback
from jaxreg.solvers.host.row_space import has_short_cut, solve_alone
from jaxreg.solvers.problem import Problem, Solution

MAX_PADDED_ROWS = 2**14

_solve_carefully = compiled(solve_by_fallback)


def solve_one(problem: Problem, check: Callable[[], None]) -> Solution:
    """`check` may refuse the data. It runs only if they are out of the ordinary, before anything more compiles."""
    on_host = isinstance(problem.start, np.ndarray)
    problem = tiles.with_tolerance(problem, batch=False)
    if on_host and (found := short_cut(problem)):
        return found
    if not on_host:
        return _solve(problem, check)
    problem = _pad_rows(problem) if problem.X.size < MIN_LARGE_CELLS else problem.replace(X=_placed(problem.X))
    solution = backend.fetched(_solve(as_floats(problem), check))
    return Solution(*(part if part is None else np.array(part) for part in solution))


def short_cut(problem: Problem) -> Solution | None:
    """In NumPy, unless an accelerator would be faster."""
    if not has_short_cut(problem) or (problem.X.size >= MIN_LARGE_CELLS and backend.current().accelerated):
        return None
    with lone_blas(min(problem.X.size, MIN_LARGE_CELLS)):
        return solve_alone(tiles.with_tolerance(problem, batch=False), lambda smaller: solve_one(smaller, lambda: None))


def _solve(problem: Problem, check: Callable[[], None]) -> Solution:
    if tiles.has_quick_path(problem):
        with lone_lapack(problem.n_coef):
            solution = run(tiles.attempt, problem, None)
            if not np.asarray(solution.status)[0]:
                return solution
    check()
    with lone_lapack(problem.n_coef, careful=True):
        return jax.block_until_ready(run(_solve_carefully, problem))


def _placed(X: np.ndarray) -> Array:
    """A large X (1, n, p) on the device. For a CPU, all the cores copy it."""
    if backend.current().accelerated:
        return jax.device_put(as_floats(X))
    gc.collect(0)  # until which JAX keeps the last fit's copy
    aligned = aligned_like(X, jax.dtypes.canonicalize_dtype(float))
    over_rows(lambda rows: np.copyto(aligned[:, rows], X[:, rows]), *X.shape[1:])
    return jax.device_put(aligned)


def _pad_rows(problem: Problem) -> Problem:
    """Add rows of weight 0 up to one of two sizes in each octave, so that a new size seldom compiles."""
    n = problem.n_rows
    step = max(1 << (n - 1).bit_length() >> 2, 1)
    padded = max(128, -(-n // step) * step)
    if n > MAX_PADDED_ROWS or n < problem.n_coef or padded == n:
        return problem

    def pad(array: np.ndarray) -> np.ndarray:
        result = np.zeros((1, padded, *array.shape[2:]))
        result[:, :n] = array
        return result

    return problem.replace(**{name: pad(getattr(problem, name)) for name in ("X", "y", "weights", "offset")})
