"""How a batch is cut into tiles, and what the tiles share."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array
from jaxreg.solvers.frames import Frame, shared_frame
from jaxreg.solvers.precision import default_tol
from jaxreg.solvers.problem import Problem, Solution, Status
from jaxreg.solvers.quick import solve_quickly

CACHED_CELLS = 2**18  # a tile's largest arrays then stay in a CPU's cache
MIN_SHARED_TILE = 32  # narrower matrix products are inefficient
MAX_TILE = 1024
MAX_TILE_BYTES = 2**28


def tile_size(problem: Problem, size: int, *, own_design: bool) -> int:
    """A power of two, so that batches of many sizes share one compiled program."""
    n, k = problem.n_rows, problem.n_coef
    cells = n * k if own_design else n
    wanted = max(CACHED_CELLS // cells, 1 if own_design else MIN_SHARED_TILE)
    limit = min(wanted, MAX_TILE, MAX_TILE_BYTES // member_bytes(problem, own_design=own_design), 2 * size - 1)
    return 1 << (max(limit, 1).bit_length() - 1)


def member_bytes(problem: Problem, *, own_design: bool) -> int:
    """Roughly the working memory of one member of a tile."""
    n, k = problem.n_rows, problem.n_coef
    has_hessian = not problem.proximal or (own_design and not problem.matrix_free)
    return problem.dtype.itemsize * (6 * n + 20 * k + 4 * n * k * own_design + 4 * k * k * has_hessian)


def with_tolerance(problem: Problem, *, batch: bool) -> Problem:
    if problem.tol is not None:
        return problem
    return problem.replace(tol=np.full(1, default_tol(problem.dtype, batch=batch), problem.dtype))


def shares_design(tile: Problem) -> bool:
    return len(tile.X) == 1 < tile.size and has_quick_path(tile)


def shares_data(tile: Problem) -> bool:
    """Whether members differ only in weights or penalty, so that one's answer is a good start for the rest."""
    iterative = tile.proximal or not tile.family.quadratic
    return shares_design(tile) and len(tile.y) == len(tile.offset) == len(tile.start) == 1 and iterative


def has_quick_path(tile: Problem) -> bool:
    """One lasso is as fast the careful way. With more columns than rows and no penalty, there is no other."""
    return tile.size > 1 if tile.proximal else tile.l2 is not None or tile.n_coef <= tile.n_rows


def pool(tile: Problem) -> Array:
    """The mean weights (1, n) of a tile's sound members."""
    shares = tile.weights / tile.weights.sum(1, keepdims=True)
    return jnp.where((shares >= 0).all(1, keepdims=True), shares, 0).mean(0, keepdims=True)


@jax.jit
def prepare(tile: Problem) -> tuple[Frame, Array]:
    pooled = pool(tile)
    return shared_frame(tile, pooled), pooled


@jax.jit
def attempt(tile: Problem, frame: Frame | None) -> Solution:
    return solve_quickly(tile, frame) if has_quick_path(tile) else Solution.failed(tile, Status.NOT_CONVERGED)
