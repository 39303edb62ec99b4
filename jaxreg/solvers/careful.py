"""The thorough path: one problem, at full precision, in its own orthogonal basis, with a cause for any failure."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg.linalg.products import SharedDesign
from jaxreg.models.families import ANY
from jaxreg.solvers.basis import is_intercept, shift_intercept, standardise_exactly
from jaxreg.solvers.objective import Response, standard_penalties, summarise, unpenalised
from jaxreg.solvers.problem import Problem, Solution, Status
from jaxreg.solvers.rank import NullSpace
from jaxreg.solvers.rounds import Round, Rounds
from jaxreg.solvers.rows import Rows


def solve_carefully(problem: Problem) -> Solution:
    """Solve a batch of one."""
    family, weights = problem.family, problem.weights.T
    counted = weights != 0
    design = jnp.where(counted, problem.design()[0].T, 0)
    y, offset = jnp.where(counted, problem.y.T, family.typical_mean), jnp.where(counted, problem.offset.T, 0)
    valid = family.in_support(y).all() & jnp.isfinite(offset).all() & jnp.isfinite(design).all() & counted.any()
    for numbers in (weights, problem.l1, problem.l2):
        if numbers is not None:
            valid &= (jnp.isfinite(numbers) & (numbers >= 0)).all()

    weights /= weights.max()
    rows = Rows(family, SharedDesign(design), y, weights / weights.sum(), offset)
    return lax.cond(
        valid, lambda: _solve(problem, design, rows), lambda: Solution.failed(problem, Status.INVALID_INPUT)
    )


def _solve(problem: Problem, design: Array, rows: Rows) -> Solution:
    rows, response = summarise(rows, rows.weights, problem.intercept)
    scaling = standardise_exactly(design, rows.weights, problem.intercept)
    free = unpenalised(scaling, *standard_penalties(problem, scaling, scaling.spread))
    rounds = Rounds(problem, design, rows, _off_the_edge(problem, response), scaling, free)
    end = rounds.run()

    coef, null_vector = _shortest(rounds, end)
    coef = shift_intercept(coef, response.level) if problem.intercept else coef
    causes = {
        Status.BOUNDARY: problem.family.eta_range != ANY and rows.reaches_edge(end.coef)[0],
        Status.SEPARATED: end.direction.any(),
        Status.ILL_CONDITIONED: ~end.resolved | ~jnp.isfinite(coef).all(),
        Status.NOT_CONVERGED: ~end.converged,
    }
    status = jnp.select(list(causes.values()), [jnp.int32(cause.value) for cause in causes], jnp.int32(Status.OK.value))
    coef = jnp.where(end.direction == 0, coef, end.direction * jnp.inf)
    return Solution(coef.T, end.objective[None], status[None], end.n_steps[None], null_vector.T)


def _off_the_edge(problem: Problem, response: Response) -> Response:
    """If the mean response is on the edge of its range, as when every count is 0, start from a typical one."""
    ones = jnp.ones_like(response.intercept)
    eta = problem.family.typical_eta(ones.dtype) * ones
    typical = Response(response.level, eta, eta, ones, ones, ones, ones)
    inside = jnp.isfinite(response.intercept + response.magnitude)
    return jax.tree.map(lambda own, other: jnp.where(inside, own, other), response, typical)


def _shortest(rounds: Rounds, end: Round) -> tuple[Array, Array]:
    """The coefficients of least norm among those that fit alike, and a generic direction in which the others lie."""
    problem, free = rounds.problem, rounds.free

    def unique() -> tuple[Array, Array]:
        return end.coef, jnp.zeros_like(end.coef)

    def within(space: NullSpace) -> tuple[Array, Array]:
        def shortest() -> tuple[Array, Array]:
            return space.shortest(end.coef, problem.standardize), space.generic_direction()

        return lax.cond(space.whitening.kept.sum() < space.free.sum(), shortest, unique)

    if end.first_basis is not None and (problem.l2 is None or not problem.wide):
        # That basis took in the ridge term, and so has no null direction that is penalised.
        return within(NullSpace(rounds.scaling, end.first_basis, jnp.ones_like(free)))
    return lax.cond(
        (free & ~is_intercept(problem.n_coef, problem.intercept)).any(),
        lambda: within(NullSpace.of(rounds.design, rounds.rows.weights, free, problem.intercept)),
        unique,
    )
