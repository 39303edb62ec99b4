"""Two ways in which a batch's data are held: one member after another, or as groups of the rows of a long table."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np

from jaxreg import backend
from jaxreg.arrays import Array, T, joined, members_from, rows_at
from jaxreg.execution import threads, traced
from jaxreg.execution.batches import Batch
from jaxreg.execution.blas import lone_blas
from jaxreg.execution.devices import over_the_mesh
from jaxreg.execution.executors import NumPy
from jaxreg.execution.tiles import MIN_SHARED_TILE, power_of_two, result_numbers, with_tolerance
from jaxreg.fitting import implicit
from jaxreg.inputs.assembly import about_the_middle
from jaxreg.inputs.mode import Mode
from jaxreg.progress import progress
from jaxreg.solvers import plan
from jaxreg.solvers.normal_equations import least_squares
from jaxreg.solvers.plan import is_direct
from jaxreg.solvers.problem import ROW_FIELDS, Problem, Solution
from jaxreg.solvers.weighted_design import WeightedDesign

HOST_CELLS = 2**19  # of a tile's designs, for NumPy to work on in cache
PROGRAM_CELLS = 2**23  # so much padding is preferred to compiling for one more length
MIN_LENGTH = 8

Work = Callable[[Problem, Array], T]
"""Of a tile, and the indices of its members."""


@dataclasses.dataclass(frozen=True)
class Stack:
    """Members of one length, as in `fit_many`. With `like`, they are solved in the tiles of a batch of that size."""

    size: int
    mode: Mode
    like: int = 0

    def solve(self, problem: Problem) -> Solution:
        if self.mode.traced:
            backend.check_room(problem.size, result_numbers(problem.n_coef), on_host=False)
            return over_the_mesh(implicit.solve, problem, problem.size)
        return Batch(problem, problem.size, like=self.like).solve()

    def map(self, work: Work[T], problem: Problem) -> T:
        """The results of `work` on each tile, joined."""
        shared = len(problem.X) == len(problem.weights) == 1
        cells = problem.n_rows * (min(problem.n_coef, 4) if shared else problem.n_coef) + problem.n_coef**2
        return self.walk(lambda members: work(problem.select(members), members), cells * problem.family.n_predictors)

    def walk(self, each: Callable[[Array], T], cells: int, width: int = 0) -> T:
        """The same for a function of the members' indices alone, which works on so many cells for each."""
        room = HOST_CELLS if self.mode.on_host else backend.current().tile_bytes // 64
        width = width or power_of_two(room // cells, max(self.size, self.like))
        if self.mode.traced:
            return traced.map_members(each, self.size, width)
        fetch = backend.fetched if self.mode.on_host else lambda results: results
        done = threads.walk(lambda at: fetch(each(members_from(at, width, self.size))), self.size, width, 16 * cells)
        return joined(done, self.size)

    def rows_of(self, values: Array, members: Array, length: int) -> Array:
        return values

    def only(self, members: np.ndarray) -> "Stack":
        return Stack(len(members), self.mode, self.like or MIN_SHARED_TILE)

    def sampler(self, problem: Problem) -> Callable[[Problem, bool], WeightedDesign]:
        """What makes the `WeightedDesign` of a tile, given whether its weights are repeats."""
        return lambda tile, repeats: WeightedDesign.of(tile, repeats=repeats, tile=True)


@dataclasses.dataclass(frozen=True)
class Partition:
    """Groups of the rows of a problem whose X, y, weights and offset are shared. Groups of like size go together."""

    order: np.ndarray  # of the rows, by group
    starts: np.ndarray  # of each group in that order
    sizes: np.ndarray
    mode: Mode
    tried: bool = False  # whether direct least squares has left these groups

    @classmethod
    def of(cls, codes: np.ndarray, count: int, mode: Mode) -> Self:
        """A row whose code is -1 is in no group."""
        keys = (codes + 1).astype(np.min_scalar_type(count))  # NumPy sorts 16 bits by radix
        sizes = np.bincount(codes + 1, minlength=count + 1)
        return cls(np.argsort(keys, kind="stable"), np.cumsum(sizes)[:-1], sizes[1:], mode)

    @property
    def size(self) -> int:
        return len(self.sizes)

    def solve(self, problem: Problem) -> Solution:
        pending, parts = np.arange(self.size), []
        if not self.tried and is_direct(problem, int(self.sizes.max())):
            plan.log(plan.Route.NORMAL_EQUATIONS, NumPy.name, self.size)
            with np.errstate(all="ignore"):
                sample_of = self.sampler(problem)
                solution = self.map(lambda tile, _: least_squares(sample_of(tile, False))[0], problem)
            pending = np.flatnonzero(solution.status)
            parts.append((np.arange(self.size), solution))
        with progress(0 if self.mode.traced else len(pending)):
            for members, length in self._buckets(pending, problem.n_coef):
                parts.append((members, self._solve_bucket(problem, members, length)))
        return in_order(parts, self.size)

    def map(self, work: Work[T], problem: Problem) -> T:
        """The results of `work` on each tile, in the order of the groups. NumPy's tiles need hardly any padding."""
        cells = problem.n_coef * problem.family.n_predictors
        tiles = self._buckets(np.arange(self.size), cells) if not self.mode.on_host else self._close_fitting(cells)

        def each(place: int) -> tuple[np.ndarray, T]:
            members, length = tiles[place]
            return members, work(self.take(problem, members, length), members)

        if self.mode.traced:
            return in_order([each(place) for place in range(len(tiles))], self.size)
        most = max(len(members) * length for members, length in tiles)
        return in_order(threads.walk(each, len(tiles), 1, 64 * cells * most, counts=0), self.size)

    def take(self, problem: Problem, members: np.ndarray, length: int) -> Problem:
        """These groups, each padded to this length with rows of weight 0."""
        rows, xp = self._rows(members, length), self.mode.xp
        own = {name: rows_at(getattr(problem, name)[0], rows) for name in ROW_FIELDS}
        own["weights"] = xp.where(np.arange(length) < self.sizes[members, None], own["weights"], False)
        return problem.select(members).replace(**own)

    def rows_of(self, values: Array, members: Array, length: int) -> Array:
        """A tile's share of the `values` (1, n) of all the rows."""
        return values[0][self._rows(members, length)]

    def only(self, members: np.ndarray) -> "Partition":
        return Partition(self.order, self.starts[members], self.sizes[members], self.mode, tried=True)

    def sampler(self, problem: Problem) -> Callable[[Problem, bool], WeightedDesign]:
        tidy = self.mode.on_host and bool(problem.weights.all())  # then only the padding has weight 0
        return lambda tile, repeats: WeightedDesign.of(tile, repeats=repeats, tile=True, tidy=tidy)

    def centred(self, problem: Problem) -> Problem:
        """With a polynomial's origin moved to suit each group."""

        def origin(tile: Problem, _: Array) -> Array:
            own = about_the_middle(tile, tile.X, tile.weights, self.mode).origin
            return self.mode.xp.zeros(tile.X.shape[::2], problem.dtype) if own is None else own

        if problem.features is None:
            return problem
        origins = self.map(origin, problem.replace(origin=None))
        return problem.replace(origin=origins if self.mode.traced or origins.any() else None)

    def _solve_bucket(self, problem: Problem, members: np.ndarray, length: int) -> Solution:
        if not self.mode.on_host:
            return Stack(len(members), self.mode).solve(self.take(problem, members, length))
        own = (*ROW_FIELDS, "origin", "family")

        def draw(places: Array) -> dict[str, Array]:
            tile = self.take(problem, members[places], length)
            return {name: getattr(tile, name) for name in own}

        batch = Batch(self.take(problem, members[:1], length), len(members), draw, own_design=True)
        if not isinstance(batch.executor, NumPy) or batch.singly:
            return batch.solve()
        plan.log(plan.Route.BATCHED, NumPy.name, len(members))
        problem = with_tolerance(problem, batch=True).select(members)
        with lone_blas():  # NumPy's tiles can each have their own length.
            return batch.settle(self.only(members).map(lambda tile, _: batch.attempt(tile), problem))

    def _rows(self, members: Array, length: int) -> np.ndarray:
        return self.order[self.starts[members, None] + np.minimum(np.arange(length), self.sizes[members, None] - 1)]

    def _buckets(self, members: np.ndarray, n_coef: int) -> list[tuple[np.ndarray, int]]:
        """The groups that share a length, and so a compiled program: the split that costs least, padding included."""
        lengths, ranks = np.unique(_rounded_up(self.sizes[members]), return_inverse=True)
        below = np.concatenate([[0], np.cumsum(np.bincount(ranks))])
        best: list[tuple[int, list[int]]] = [(0, [0])]  # the cost and the cuts, for each number of the shortest
        for end, length in enumerate(lengths, 1):
            costs = [cost + (below[end] - below[cuts[-1]]) * length * n_coef + PROGRAM_CELLS for cost, cuts in best]
            best.append((min(costs), [*best[int(np.argmin(costs))][1], end]))
        spans = itertools.pairwise(best[-1][1])
        return [(members[(ranks >= begin) & (ranks < end)], int(lengths[end - 1])) for begin, end in spans]

    def _close_fitting(self, cells: int) -> list[tuple[np.ndarray, int]]:
        """Tiles, the longest first, so that no thread is left with one at the end."""
        order, tiles = np.argsort(-self.sizes, kind="stable"), []
        descending, begin = self.sizes[order], 0
        while begin < self.size:
            length = int(descending[begin])
            # Padding may double a small tile, which is cheaper than another; but add only a third to a large one.
            loose, close = np.searchsorted(-descending, [-(length // 2), -(3 * length // 4)])
            alike = max(close, min(loose, begin + HOST_CELLS // (4 * cells * length)))
            end = min(begin + max(HOST_CELLS // (cells * (length + cells)), 1), max(int(alike), begin + 1))
            tiles.append((order[begin:end], length))
            begin = end
        return tiles


Layout = Stack | Partition


def _rounded_up(sizes: np.ndarray) -> np.ndarray:
    return np.maximum(1 << np.ceil(np.log2(sizes)).astype(np.int64), MIN_LENGTH)


def in_order(parts: Sequence[tuple[np.ndarray, T]], size: int) -> T:
    """Join the results of some members each. Of two for one member, the later holds."""
    places = np.empty(size, np.int32)
    members = np.concatenate([own for own, _ in parts])
    places[members] = np.arange(len(members))
    return jax.tree.map(lambda leaf: leaf[places], joined(result for _, result in parts))
