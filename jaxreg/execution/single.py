"""Solving one concrete problem, by each route of its plan in turn."""

import contextlib
import gc
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import backend
from jaxreg.array_api import on_numpy
from jaxreg.arrays import Array, aligned_like, as_floats
from jaxreg.execution import tiles
from jaxreg.execution.blas import MIN_LIMITED_CELLS, MIN_THREADED_SIDE, lone_blas
from jaxreg.execution.executors import Executor, NumPy, choose
from jaxreg.linalg.blocks import over_rows
from jaxreg.linalg.cholesky import MAX_SMALL_SIDE
from jaxreg.linalg.inverse import MAX_SWEEP_SIZE
from jaxreg.solvers import plan
from jaxreg.solvers.fallback import solve_by_fallback
from jaxreg.solvers.host import gram_lasso, quantile_band, row_space, working_set
from jaxreg.solvers.host.path_problem import PathProblem
from jaxreg.solvers.plan import Route, Spec
from jaxreg.solvers.problem import ROW_FIELDS, Problem, Solution

MAX_PADDED_ROWS = 2**14


def solve_one(problem: Problem, check: Callable[[], None] = lambda: None) -> Solution:
    """Solve a batch of one. `check` may refuse the data; it runs only if they are out of the ordinary."""
    problem = tiles.with_tolerance(problem, batch=False)
    routes = plan.plan(Spec.of(problem))
    if found := by_host_routes(problem, routes):
        return found
    if Route.BATCHED in routes and not np.asarray((solution := _by_newton(Route.BATCHED, problem)).status)[0]:
        return solution
    check()
    return _by_newton(Route.FALLBACK, problem)


def by_host_routes(problem: Problem, routes: tuple[Route, ...]) -> Solution | None:
    """Try those of the `routes` that only NumPy runs, and return None unless one settles the problem."""
    for route in routes:
        if route in plan.HOST_ROUTES and (solution := _on_the_host(route, problem)) and not solution.status[0]:
            return solution
    return None


def _on_the_host(route: Route, problem: Problem) -> Solution | None:
    if not (problem.weights.min() >= 0 and problem.weights.any()):
        return None
    plan.log(route, NumPy.name, 1)
    with on_numpy(), lone_blas(min(problem.X.size, plan.LARGE_CELLS), scipy=problem.n_columns > MAX_SMALL_SIDE):
        if problem.features is not None:
            X = problem.replace(X=np.asarray(problem.X, float), intercept=False).design().mT
            problem = problem.replace(X=X, features=None, origin=None)
        one = PathProblem(problem, np.ones((1, 1, 1)))
        if route in (Route.ROW_SPACE, Route.BAND):  # Each comes down to smaller problems.
            return (row_space if route is Route.ROW_SPACE else quantile_band).solve(one, solve_one)
        return gram_lasso.solve_one(one) if route is Route.GRAM else working_set.follow(one)


def executor_of(route: Route, problem: Problem, count: int = 1) -> Executor:
    """Choose the executor for so many lone fits like this one."""
    work = plan.work_of(route, problem, 1, own_design=True)
    unpadded = problem.replace(X=None, y=None, weights=None, offset=None)
    program = route, _padded_length(problem), problem.X.shape[2]
    portable = problem.dtype == np.float64 and not problem.descent
    return choose(unpadded, plan.Work(count * work.saving, work.compiling), program=program, portable=portable)


def run(route: Route, problem: Problem, executor: Executor) -> Solution:
    """Run the batched route or the fallback on a batch of one."""
    with limited_blas(problem, executor, route):
        if isinstance(executor, NumPy):
            return executor.call(_solve, problem if route is Route.BATCHED else _counted_rows(problem), route=route)
        if not isinstance(problem.start, np.ndarray):
            return jax.block_until_ready(executor.call(_solve, problem, route=route))
        if plan.is_large(problem):
            found = executor.call(_solve, as_floats(problem.replace(X=_placed(np.asarray(problem.X)))), route=route)
            return jax.tree.map(np.array, backend.fetched(found))
        leaves, structure = jax.tree.flatten(_padded(problem))
        numbers, shapes = np.concatenate(leaves, None, dtype=problem.dtype), tuple(leaf.shape for leaf in leaves)
        flat, k = np.array(executor.call(_solve_flat, numbers, route=route, layout=(structure, shapes))), problem.n_coef
        status, n_steps = flat[k + 1 : k + 3, None].astype(np.int32)
        null_vector, direction = flat[k + 3 : 3 * k + 3].reshape(2, 1, k)
        nuisance = flat[-1:] if problem.family.estimates else None
        return Solution(flat[None, :k], flat[k : k + 1], status, n_steps, null_vector, direction, nuisance)


def limited_blas(problem: Problem, executor: Executor, route: Route) -> contextlib.AbstractContextManager[None]:
    """Compiled code calls LAPACK, which may be SciPy's, only for large Hessians and in the fallback."""
    if problem.n_coef >= MIN_THREADED_SIDE:
        return contextlib.nullcontext()
    if isinstance(executor, NumPy):
        return lone_blas(min(problem.n_rows * problem.n_coef * executor.share, MIN_LIMITED_CELLS))
    wanted = route is Route.FALLBACK or problem.n_coef > MAX_SWEEP_SIZE
    return lone_blas(scipy=True) if wanted else contextlib.nullcontext()


def _by_newton(route: Route, problem: Problem) -> Solution:
    plan.log(route, (executor := executor_of(route, problem)).name, 1)
    return run(route, problem, executor)


def _solve(problem: Problem, *, route: Route) -> Solution:
    return tiles.attempt(problem, None) if route is Route.BATCHED else solve_by_fallback(tiles.cast(problem))


def _solve_flat(numbers: Array, *, route: Route, layout: tuple[Any, tuple[tuple[int, ...], ...]]) -> Array:
    """Take and give one array, since each that crosses to XLA and back costs as much as a small fit's Newton step."""
    structure, shapes = layout
    parts = jnp.split(numbers, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    problem = jax.tree.unflatten(structure, [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)])
    solution = _solve(jax.lax.optimization_barrier(problem), route=route)
    return jnp.concatenate([part.astype(numbers.dtype).ravel() for part in jax.tree.leaves(solution)])


def _counted_rows(problem: Problem) -> Problem:
    """Drop the rows of weight 0, which are a third of a resample's."""
    if (counted := problem.weights[0] != 0).all() or not counted.any():
        return problem
    return problem.replace(**{name: getattr(problem, name).compress(counted, 1) for name in ROW_FIELDS})


def _placed(X: np.ndarray) -> Array:
    """Put a large X (1, n, p) on the device. For a CPU, all the cores copy it."""
    if backend.current().accelerated:
        return jax.device_put(as_floats(X))
    gc.collect(0)  # Until then, JAX keeps the last fit's copy.
    aligned = aligned_like(X, jax.dtypes.canonicalize_dtype(float))
    over_rows(lambda rows: np.copyto(aligned[:, rows], X[:, rows]), *X.shape[1:])
    return jax.device_put(aligned)


def _padded_length(problem: Problem) -> int:
    """Round the rows up to one of two lengths in each octave, so that a new length seldom compiles."""
    n = problem.n_rows
    step = max(1 << (n - 1).bit_length() >> 2, 1)
    return n if n > MAX_PADDED_ROWS or n < problem.n_coef else max(128, -(-n // step) * step)


def _padded(problem: Problem) -> Problem:
    """Add rows of weight 0."""
    n, length = problem.n_rows, _padded_length(problem)

    def pad(array: np.ndarray) -> np.ndarray:
        result = np.zeros((1, length, *array.shape[2:]))
        result[:, :n] = array
        return result

    names = ROW_FIELDS if length > n else ()
    return problem.replace(**{name: pad(getattr(problem, name)) for name in names})
