"""The rank-revealing fallback: one problem, at full precision, in an orthogonal basis, with a cause for any failure."""

from jaxreg.array_api import xp
from jaxreg.arrays import Array
from jaxreg.design import SharedDesign
from jaxreg.design.scaling import by_class, column_stats
from jaxreg.models.families.base import ANY
from jaxreg.solvers import plan
from jaxreg.solvers.geometry.rank import NullSpace
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.loading import load_datafit
from jaxreg.solvers.objective.null_model import NullModel, summarise
from jaxreg.solvers.objective.penalised import intercepts, onto_bounds, standard_penalties, unpenalised, with_level
from jaxreg.solvers.problem import Problem, Solution, Status
from jaxreg.solvers.restarts import Restarts, Run


def solve_by_fallback(problem: Problem) -> Solution:
    """Solve a batch of one."""
    counted = problem.weights.T != 0
    design = xp.where(counted, problem.design()[0].T, 0)
    # Weights so extreme that their sum would overflow are brought into range first. Firth's penalty needs that sum.
    weights = problem.weights if problem.firth else problem.weights / xp.abs(problem.weights).max()
    datafit = load_datafit(problem.replace(weights=weights), SharedDesign(design))
    y = xp.where(counted, datafit.y, problem.family.typical_mean)
    offset = xp.where(xp.broadcast_to_rank(counted, datafit.offset.ndim), datafit.offset, 0)
    datafit = datafit.replace(y=y, offset=offset, floored=not problem.firth)

    valid = xp.isfinite(datafit.weights).all() & xp.isfinite(design).all() & xp.all(problem.family.has_valid_numbers())
    for strength in (problem.l1, problem.l2):
        valid = valid & (True if strength is None else (xp.isfinite(strength) & (strength >= 0)).all())
    valid = valid & (True if problem.bounds is None else (problem.bounds[0] <= problem.bounds[1]).all())
    failure = Status.INVALID_INPUT
    return xp.cond(valid, lambda: _solve(problem, design, datafit), lambda: Solution.failed(problem, failure))


def _solve(problem: Problem, design: Array, datafit: Datafit) -> Solution:
    datafit, null = summarise(datafit, datafit.weights, problem.intercept, 1)
    scaling = column_stats(design, datafit.weights, problem.intercept)
    free = unpenalised(problem, *standard_penalties(problem, scaling, scaling.spread))
    restarts = Restarts(problem, design, datafit, _off_the_edge(problem, null), scaling, free)
    end = restarts.run()

    coef, null_vector = _shortest(restarts, end)
    coef = with_level(problem, onto_bounds(problem, scaling, datafit.normalised(coef)), null.level)
    causes = {
        Status.BOUNDARY: problem.family.eta_range != ANY and datafit.given(end.nuisance).reaches_edge(end.coef)[0],
        Status.SEPARATED: end.direction.any(),
        Status.ILL_CONDITIONED: ~end.resolved | ~xp.isfinite(coef).all(),
        Status.NOT_CONVERGED: ~end.converged,
    }
    status = xp.select(list(causes.values()), [xp.int32(cause.value) for cause in causes], xp.int32(Status.OK.value))
    return Solution(
        coef.T, end.objective[None], status[None], end.n_steps[None], null_vector.T, end.direction.T, end.nuisance
    )


def _off_the_edge(problem: Problem, null: NullModel) -> NullModel:
    """If the mean response is on the edge of its range, as when every count is 0, start from a typical one."""
    ones = xp.ones_like(null.magnitude)
    eta = problem.family.typical_eta(ones.dtype) * ones
    typical = NullModel(0 * ones, eta, xp.broadcast_to(eta, null.intercept.shape), ones, ones, ones, ones)
    inside = xp.isfinite(null.intercept.sum() + null.magnitude[0])
    return xp.pick(inside, null, typical)


def _shortest(restarts: Restarts, end: Run) -> tuple[Array, Array]:
    """Return the least-norm coefficients among those that fit alike, and a generic direction to the others."""
    problem, free = restarts.problem, restarts.free & ~restarts.held(end)
    free = xp.all(free.reshape(-1, problem.n_columns, 1), 0)

    def unique() -> tuple[Array, Array]:
        return end.coef, xp.zeros_like(end.coef)

    def within(space: NullSpace) -> tuple[Array, Array]:
        def shortest() -> tuple[Array, Array]:
            coef = by_class(lambda own: space.shortest(own, problem.standardize), end.coef, problem.n_columns)
            if problem.bounds is not None:
                coef = xp.where(((coef >= problem.bounds[0].T) & (coef <= problem.bounds[1].T)).all(), coef, end.coef)
            return coef, xp.broadcast_to(problem.per_class(space.generic_direction()), coef.shape)

        return xp.cond(space.whitening.kept.sum() < space.free.sum(), shortest, unique)

    if end.first_basis is not None and (problem.l2 is None or not plan.is_wide(problem)):
        # That basis took in the ridge term, and so has no null direction that is penalised.
        return within(NullSpace(restarts.scaling, end.first_basis, xp.ones_like(free)))
    return xp.cond(
        (free & ~intercepts(problem)[: len(free)]).any(),
        lambda: within(NullSpace.of(restarts.design, restarts.datafit.weights, free, problem.intercept)),
        unique,
    )
