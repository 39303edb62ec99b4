"""One design, fitted for every combination of some weights, responses, mixes of the penalty, and strengths."""

import math
from typing import Any

import numpy as np

from jaxreg.arrays import Array, joined
from jaxreg.backend import check_room
from jaxreg.execution import threads, tiles
from jaxreg.execution.batches import Batch, Draw, shares_little
from jaxreg.fitting.layouts import in_order
from jaxreg.fitting.on_demand import complete, solve_drawn
from jaxreg.inputs.mode import Mode
from jaxreg.linalg.products import MAX_UNROLLED
from jaxreg.progress import progress
from jaxreg.solvers.host import gram_lasso
from jaxreg.solvers.host.gram import Moments
from jaxreg.solvers.host.path_problem import PathProblem, is_open
from jaxreg.solvers.host.ridge_svd import Spectrum, is_uniform
from jaxreg.solvers.host.working_set import follow
from jaxreg.solvers.problem import Problem, Solution

STRIDE = 8  # one strength in so many is solved cold, and starts its neighbours
MANY_COLUMNS = 200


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
            if is_open(problem) and (solution := self._short_cut(problem, weights, alphas)) is not None:
                return complete(solution, *self._members(problem, weights, alphas))
            return self._in_batches(
                *self._members(problem, weights, alphas), len(weights) * alphas.size, alphas.shape[2], tight
            )

    def _short_cut(self, problem: Problem, weights: Array, alphas: Array) -> Solution | None:
        n, k, quadratic = problem.n_rows, problem.n_coef, problem.family.quadratic
        sparse, long = problem.l1 is not None, quadratic and k < n
        if sparse and not (long or (problem.family.regular and k > min(n // 2, MANY_COLUMNS))):
            return None
        if not sparse and not (quadratic and is_uniform(problem)):
            return None
        if problem.bounds is not None and not (sparse and long):
            return None
        each = [PathProblem(problem.replace(weights=own[None]), alphas) for own in weights]
        found: list[Any] = [None] * len(each)
        if sparse and long:
            with np.errstate(all="ignore"), progress(0) as advance:
                if self._moments is None or len(self.problem.y) > 1:  # the responses may be others
                    self._moments = Moments(problem)
                grams = (self._moments.gram(lines) for lines in each)
                for i, finish in enumerate([gram and gram_lasso.begin(gram) for gram in grams]):  # JAX works meanwhile
                    if finish and (solution := finish()) and not solution.status.all():
                        found[i] = solution
                        advance(alphas.size)
        if (left := [i for i, solution in enumerate(found) if solution is None]) and problem.bounds is not None:
            return None

        def work(place: int) -> Solution:
            with np.errstate(all="ignore"):
                return follow(each[left[place]]) if sparse else Spectrum.of(each[left[place]]).solve()

        for place, solution in zip(left, threads.walk(work, len(left), 1, 64 * n * k, counts=alphas.size), strict=True):
            found[place] = solution
        return joined(found)

    def _members(self, problem: Problem, weights: Array, alphas: Array) -> tuple[Problem, Draw]:
        """A typical member, and what each has of its own."""
        xp, shape = self.mode.xp, (len(weights), *alphas.shape)
        roomy = problem.n_coef > MAX_UNROLLED and problem.family.tame and not (problem.family.box or problem.spares)
        if problem.automatic and roomy and problem.l1 is None and problem.l2 is not None:
            # Proximal steps share one Hessian among a tile's members, where Newton's would take one for each.
            problem = problem.replace(l1=0 * problem.l2, matrix_free=problem.n_columns > 2 * problem.n_rows)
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
            if tight and shares_little(problem, size):
                return Batch(problem, size, draw).solve()
            if self._batch is None or len(self.problem.y) > 1:  # the responses may be others
                self._batch = Batch(problem, size, draw, like=self.planned)
            return self._batch.others(size, draw, problem.tol).solve()

        xp, members = self.mode.xp, np.arange(size, dtype=np.int32)
        place = members % length
        nearest = members - place + np.minimum(place // STRIDE * STRIDE + STRIDE // 2, length - 1)
        leaders = np.unique(nearest) if length > 2 * STRIDE else members
        cold = xp.full((1, problem.n_coef), np.nan, problem.dtype)
        first = solve(len(leaders), lambda i: {**draw(leaders[i]), "start": cold.repeat(len(i), 0)})
        if len(leaders) == size:
            return first
        others = np.setdiff1d(members, leaders)
        starts = xp.where(first.status[:, None] == 0, first.coef, cold)
        source = np.searchsorted(leaders, nearest[others])
        rest = solve(len(others), lambda i: {**draw(others[i]), "start": starts[source[i]]})
        return in_order([(leaders, first), (others, rest)], size)
