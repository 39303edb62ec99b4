"""Models fitted to every replicate of a world."""

import dataclasses
import operator
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxreg import backend
from jaxreg.arrays import Array, fresh, joined, members_from, namespace
from jaxreg.execution import threads, tiles
from jaxreg.execution.batches import Draw
from jaxreg.execution.executors import choose
from jaxreg.fitting.errors import FitError
from jaxreg.fitting.members import tally
from jaxreg.fitting.on_demand import complete, solve_drawn
from jaxreg.fitting.result import Fit
from jaxreg.inputs.assembly import about_the_middle, build_problem
from jaxreg.inputs.data import Data
from jaxreg.inputs.mode import Mode
from jaxreg.inputs.schema import Schema
from jaxreg.models.model import Model
from jaxreg.resampling.degrees import Padding
from jaxreg.resampling.simulation.sampler import Sampler
from jaxreg.solvers import plan
from jaxreg.solvers.methods.gram_schmidt import solve_nested
from jaxreg.solvers.plan import Route, Spec
from jaxreg.solvers.problem import Problem, Solution, Status

NESTED_BYTES = 2**20  # of a tile's columns, which are read twice for each of them


class NeedsFloat64(Exception):
    """Some replicates are beyond float32. They are the wildest, and so carry most of the variance."""


def fit_replicates(
    cases: Sequence[tuple[Model, int | None]],
    data: Data,
    schema: Schema,
    sampler: Sampler,
    X_test: Array,
    size: int,
    mode: Mode,
) -> Iterator[Fit]:
    """Fit a batch for each case: a model, with the number of rows that it is to see, or None for all."""
    fixed = mode.cast(sampler.design()) if sampler.fixed_design else None
    typical = X_test[None] if fixed is None else fixed
    schemas = [dataclasses.replace(schema, features=model.polynomial) for model, _ in cases]
    problems = []
    for (model, _), own in zip(cases, schemas, strict=True):
        problem = build_problem(model, data, own, None, mode, batch=False)
        problem = problem if fixed is None else problem.replace(X=fixed)
        problems.append(about_the_middle(problem, typical, mode.xp.ones(typical.shape[:2]), mode))

    widest, nested = max(problems, key=lambda each: each.n_columns), None
    if fixed is None and _are_nested(cases, problems):
        problems = [problem.replace(origin=widest.origin) for problem in problems]
        nested = _solve_nested(widest, size, sampler.draw, len(cases))

    for (model, n_rows), own, padding in zip(cases, schemas, Padding.among(problems), strict=True):
        draw = _draw(sampler, padding, n_rows)
        problem = padding.problem(own_design=fixed is None)
        if nested is None:
            solution = solve_drawn(problem, size, draw, mode, own_design=fixed is None)
        else:
            first = jax.tree.map(operator.itemgetter(padding.own.n_coef - 1), nested)
            first = first.by_coefficient(lambda part, k=problem.n_coef: part[:, :k])
            solution = complete(first, problem, draw, own_design=True)
        fits = Fit.from_solution(padding.trim(solution), padding.own, own)
        if not mode.traced and mode.dtype == np.float32 and backend.current().has_float64 and _imprecise(fits):
            raise NeedsFloat64
        if not mode.traced and not fits.ok.any():
            case = f" for {model}" * (len(cases) > 1 and n_rows is None) + f" on {n_rows} rows" * bool(n_rows)
            raise FitError(f"every replicate failed{case}: {tally(fits.status)}", Status(int(fits.status[0])))
        yield fits


def _imprecise(fits: Fit) -> bool:
    """Tell whether rounding may have made a replicate fail, or hidden a direction that the others' data determine."""
    status, identified = np.asarray(fits.status), np.asarray(fits.identified).reshape(len(fits), -1)
    deficient = ~identified[status == Status.OK.value].all(1)
    unsettled = np.isin(status, [Status.ILL_CONDITIONED.value, Status.NOT_CONVERGED.value])
    return bool(unsettled.any() or (deficient.any() and (fits.schema.features is not None or not deficient.all())))


def _draw(sampler: Sampler, padding: Padding, n_rows: int | None) -> Draw:
    def draw(replicates: Array) -> dict[str, Array]:
        drawn = sampler.draw(replicates)
        if "X" in drawn:
            drawn["X"] = padding.expand(drawn["X"])
        if n_rows is not None:
            weights = padding.own.weights
            lots = sampler.lots(replicates)
            drawn["weights"] = weights * (lots <= namespace(lots).sort(lots)[:, n_rows - 1, None]).astype(weights.dtype)
        return drawn

    return draw


def _are_nested(cases: Sequence[tuple[Model, int | None]], problems: Sequence[Problem]) -> bool:
    whole = all(model.polynomial is not None and n_rows is None for model, n_rows in cases)
    return whole and all(Route.GRAM_SCHMIDT in plan.plan(Spec.of(problem, "degrees")) for problem in problems)


def _attempt(tile: Problem) -> tuple[Array, Array, Array]:
    assert tile.tol is not None
    return jax.tree.map(lambda part: part.swapaxes(0, 1), solve_nested(tiles.cast(tile), tile.tol))


def _solve_nested(problem: Problem, size: int, draw: Draw, n_cases: int) -> Solution:
    """Solve for every number of columns at once, which leads the solution's axes."""
    work = plan.work_of(Route.GRAM_SCHMIDT, problem, size)
    executor = choose(problem, work, size, program=Route.GRAM_SCHMIDT)
    plan.log(Route.GRAM_SCHMIDT, executor.name, size * n_cases)
    each = 8 * (problem.n_rows + problem.n_coef) * (problem.n_coef + 1)
    backend.check_room(size, 4 * problem.n_coef**2, on_host=True)
    placed = executor.place(fresh(tiles.with_tolerance(problem.replace(X=None, y=None), batch=True)))
    room = max(NESTED_BYTES, backend.current().least_tile_bytes)
    width = executor.width(tiles.power_of_two(room // each, executor.share))

    def solve(begin: int) -> tuple[Array, Array, Array]:
        tile = placed.replace(**draw(members_from(begin, width, size)))
        return backend.fetched(executor.call(_attempt, tile))

    draw(members_from(0, width, size))  # compiled once, before the threads want it
    done = threads.walk(solve, size, width, 4 * each, counts=n_cases, threads=executor.threads)
    coef, objective, sound = (part.swapaxes(0, 1) for part in joined(done, size))
    status = np.where(sound, Status.OK.value, Status.NOT_CONVERGED.value).astype(np.int32)
    return Solution(coef, objective, status, np.ones_like(status), np.zeros_like(coef), np.zeros_like(coef), None)
