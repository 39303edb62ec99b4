"""One design, fitted for every combination of some weights, responses, mixes of the penalty, and strengths."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxreg.array_api import on_numpy
from jaxreg.arrays import Array, joined
from jaxreg.backend import check_room
from jaxreg.execution import threads, tiles
from jaxreg.execution.batches import Batch, Draw
from jaxreg.execution.blas import lone_blas
from jaxreg.execution.executors import XLA, NumPy, choose
from jaxreg.fitting.layouts import in_order
from jaxreg.fitting.on_demand import complete, solve_drawn
from jaxreg.inputs.mode import Mode
from jaxreg.progress import progress
from jaxreg.solvers import plan
from jaxreg.solvers.host import gram_lasso
from jaxreg.solvers.host.gram import Moments
from jaxreg.solvers.host.path_problem import PathProblem
from jaxreg.solvers.host.ridge_svd import Spectrum
from jaxreg.solvers.host.working_set import follow
from jaxreg.solvers.plan import Route, Spec
from jaxreg.solvers.problem import Problem, Solution


class Paths:
    """The solver for one design, which keeps what its calls can share.

    Args:
        problem: With plain columns for features, and strengths (R, k) or (1, k) for an alpha of 1.
        planned: The number of members that tiles are cut for.
        reweighted: Whether several weights will come, so that even one is best solved as they are.
    """

    def __init__(self, problem: Problem, mode: Mode, planned: int, *, reweighted: bool) -> None:
        self.problem = problem
        self.mode = mode
        self.planned = planned
        self.reweighted = reweighted
        self._batch: Batch | None = None
        self._moments: Moments | None = None

    def solve(self, weights: Array, y: Array, alphas: Array, *, tight: bool = False) -> Solution:
        """For `weights` (F, n), `y` (B, n) and descending `alphas` (B, R, L); the members are in that order."""
        problem = tiles.with_tolerance(self.problem.replace(y=y), batch=not tight)
        check_room(len(weights) * alphas.size, tiles.result_numbers(problem.n_coef), on_host=self.mode.on_host)
        with progress(0 if self.mode.traced else len(weights) * alphas.size):
            found: list[Any] = [None] * len(weights)
            for route in plan.plan(Spec.of(problem, "path", batch=True)):
                left = [i for i, solution in enumerate(found) if solution is None]
                if left and route in plan.HOST_ROUTES:
                    each = [PathProblem(problem.replace(weights=weights[i, None]), alphas) for i in left]
                    for i, solution in zip(left, self._on_the_host(route, problem, each), strict=True):
                        found[i] = solution
            members = self._members(problem, weights, alphas)
            if all(found):
                return complete(joined(found), *members)
            return self._in_batches(*members, len(weights) * alphas.size, alphas.shape[2], tight)

    def _on_the_host(self, route: Route, problem: Problem, each: list[PathProblem]) -> Sequence[Solution | None]:
        size = each[0].alphas.size
        with lone_blas(problem.X.size, scipy=route is not Route.SVD), on_numpy(), progress(0) as advance:
            if route is not Route.GRAM:
                plan.log(route, NumPy.name, len(each) * size)
                solve = on_numpy()(follow if route is Route.WORKING_SET else lambda own: Spectrum.of(own).solve())
                return threads.walk(lambda i: solve(each[i]), len(each), 1, 64 * problem.X.size, counts=size)
            executor = choose(problem.l1, plan.work_of(route, problem, len(each) * size), program=(route, size))
            plan.log(route, executor.name, len(each) * size)
            if self._moments is None or len(self.problem.y) > 1:  # The responses may be others.
                self._moments = Moments(problem)
            run = executor.call if isinstance(executor, XLA) else None
            begun = [
                gram and gram_lasso.begin(gram, run) for gram in map(self._moments.gram, each)
            ]  # XLA works meanwhile.
            found = [
                solution if finish and (solution := finish()) and not solution.status.all() else None
                for finish in begun
            ]
            advance(size * sum(map(bool, found)))
            return found

    def _members(self, problem: Problem, weights: Array, alphas: Array) -> tuple[Problem, Draw]:
        """A typical member, and what each has of its own."""
        xp, shape = self.mode.xp, (len(weights), *alphas.shape)
        problem = plan.for_a_path(problem)
        terms = {name: term for name in ("l1", "l2") if (term := getattr(problem, name)) is not None}

        def draw(members: Array) -> dict[str, Array]:
            fold, response, mix, _ = (members // math.prod(shape[i + 1 :]) % shape[i] for i in range(4))
            alpha = alphas.reshape(-1, 1)[members % alphas.size]
            own = {name: alpha * term[mix % len(term)] for name, term in terms.items()}
            own |= {"weights": weights[fold]} if self.reweighted else {}
            return own | ({"y": xp.asarray(problem.y[response], problem.dtype)} if len(problem.y) > 1 else {})

        least = {name: alphas.min() * term.min(0, keepdims=True) for name, term in terms.items()}
        return problem.replace(y=problem.y[:1], **least), draw

    def _in_batches(self, problem: Problem, draw: Draw, size: int, length: int, tight: bool) -> Solution:
        if self.mode.traced:
            return solve_drawn(problem, size, draw, self.mode)

        def solve(size: int, draw: Draw) -> Solution:
            if tight and plan.is_solved_singly(problem, size):
                return Batch(problem, size, draw).solve()
            if self._batch is None or len(self.problem.y) > 1:  # the responses may be others
                self._batch = Batch(problem, size, draw, like=self.planned, total=self.planned)
            return self._batch.others(size, draw, problem.tol).solve()

        xp, members = self.mode.xp, np.arange(size, dtype=np.int32)
        place, stride = members % length, plan.WARM_START_STRIDE
        nearest = members - place + np.minimum(place // stride * stride + stride // 2, length - 1)
        leaders = np.unique(nearest) if length > 2 * stride else members
        cold = xp.full((1, problem.n_coef), np.nan, problem.dtype)
        first = solve(len(leaders), lambda i: {**draw(leaders[i]), "start": cold.repeat(len(i), 0)})
        if len(leaders) == size:
            return first
        others = np.setdiff1d(members, leaders)
        starts = xp.where(first.status[:, None] == 0, first.coef, cold)
        source = np.searchsorted(leaders, nearest[others])
        rest = solve(len(others), lambda i: {**draw(others[i]), "start": starts[source[i]]})
        return in_order([(leaders, first), (others, rest)], size)


def leave_one_out(spectrum: Spectrum, advance: Callable[[int], object], *, rescale: bool = True) -> np.ndarray:
    """Run `Spectrum.leave_one_out` on the executor that its work calls for."""
    alphas = spectrum.path.alphas
    work = plan.elementwise_work(alphas.size * spectrum.left.size, 60 if spectrum.path.problem.standardize else 8)
    executor = choose(spectrum.right, work, program=(Route.SVD, alphas.shape, spectrum.left.shape))
    plan.log(Route.SVD, executor.name, alphas.size * len(spectrum.left))
    return spectrum.leave_one_out(executor.call, advance, rescale=rescale)
