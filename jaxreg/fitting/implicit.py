"""The one derivative rule: differentiate the condition that holds at the optimum, not the steps that led there."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jaxreg.arrays import Array, is_traced, with_leaves
from jaxreg.execution import tiles, traced
from jaxreg.execution.programs import compiled
from jaxreg.linalg.conjugate import solve_symmetric
from jaxreg.solvers.least_norm import may_move
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.solvers.sensitivity import Optimum

SOLUTION = "jaxreg.solution"  # for a checkpoint to keep, so that it need not solve again

Tangents = tuple[Array, Array, Array | None]
"""Of the coefficients, the objective and the nuisance."""


@jax.custom_jvp
def solve(problem: Problem) -> Solution:
    """`traced.solve`, with derivatives of any order in every number of the problem."""
    return traced.solve(problem)


def _solve_jvp(primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Solution, Solution]:
    (problem,), (change,) = primals, tangents
    solution = solve(problem)  # not a stopped gradient, or second derivatives would be silently wrong
    solution = jax.tree.map(lambda leaf: checkpoint_name(leaf, SOLUTION), solution)
    changes = {i: leaf for i, leaf in enumerate(jax.tree.leaves(change)) if not isinstance(leaf, SymbolicZero)}
    shortest = may_move(problem) and (is_traced(solution) or bool(solution.null_vector.any()))
    coef, objective, nuisance = _tangents(problem, changes, solution, shortest=shortest)
    discrete = np.zeros(problem.size, jax.dtypes.float0)
    still = jnp.zeros_like(coef)
    return solution, Solution(coef, objective, discrete, discrete, still, still, nuisance)


solve.defjvp(_solve_jvp, symbolic_zeros=True)


@compiled
def _tangents(problem: Problem, changes: dict[int, Array], solution: Solution, *, shortest: bool) -> Tangents:
    width = tiles.tile_size(problem, problem.size, own_design=len(problem.X) > 1)
    tangent = jax.checkpoint(functools.partial(_tangent, shortest=shortest))
    return traced.map_tiles(tangent, (problem, changes, solution), width)


def _tangent(tile: Problem, changes: dict[int, Array], solution: Solution, *, shortest: bool) -> Tangents:
    """How a tile's results respond to `changes` in some leaves of its problem. A failed member's do not."""
    leaves = jax.tree.leaves(tile)
    changing, optimum = {i: leaves[i] for i in changes}, Optimum(tile, solution, shortest=shortest)
    precondition, regularise = optimum.preconditioner(tile)
    unknowns = optimum.unknowns
    if tile.family.box and tile.l2 is not None:  # stretch the springs until they bear their rows' share of the load
        for _ in range(2):
            unknowns -= precondition(optimum.condition(tile, unknowns))

    _, push = jax.jvp(lambda own: optimum.condition(with_leaves(tile, own), unknowns), (changing,), (changes,))
    _, jacobian = jax.linearize(lambda each: optimum.condition(tile, each), unknowns)
    steps = 20 + 4 * min(tile.n_coef, tile.n_rows * tile.family.n_predictors)
    response = solve_symmetric(lambda each: jacobian(each) + regularise(each), -push, precondition, steps)
    point, way = (changing, optimum.unknowns), (changes, response)
    return jax.jvp(lambda own, unknowns: optimum.results(with_leaves(tile, own), unknowns), point, way)[1]
