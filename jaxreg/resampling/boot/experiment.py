"""The data of a bootstrap and its way of drawing: all that it takes to make more refits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, fresh, is_traced, joined, members_from, pytree, replaced, static
from jaxreg.execution import batches, tiles, traced
from jaxreg.execution.executors import choose
from jaxreg.fitting import implicit
from jaxreg.fitting.errors import raise_if_failed
from jaxreg.fitting.on_demand import solve_drawn
from jaxreg.fitting.result import Fit
from jaxreg.inputs.data import Data
from jaxreg.inputs.mode import Mode
from jaxreg.inputs.schema import Schema
from jaxreg.resampling.boot.draws import DRAWING_PASSES, Resampler, weights_without
from jaxreg.resampling.boot.influence import Influence
from jaxreg.resampling.boot.responses import Noise, check_scheme
from jaxreg.resampling.boot.schemes import NEW_RESPONSES
from jaxreg.resampling.boot.statistics import as_batch
from jaxreg.solvers.plan import elementwise_work
from jaxreg.solvers.problem import Problem, Solution


@pytree
class Experiment:
    problem: Problem  # whose start is the fit to the full data
    resampler: Resampler
    noise: Noise | None  # for a scheme that draws responses
    schema: Schema = static()
    planned: int = static()  # the size that tiles are cut for, so that all batches share one compiled program

    @classmethod
    def begin(
        cls, problem: Problem, data: Data, schema: Schema, resampler: Resampler, mode: Mode, size: int
    ) -> tuple["Experiment", Fit, batches.Batch | None]:
        """Fit the full data. Also return the batch of `size` resamples, if that took setting it up."""
        responses, batch = resampler.scheme in NEW_RESPONSES, None
        if responses:
            check_scheme(resampler.scheme, problem)
        if mode.traced:
            solution = implicit.solve(problem)
        else:

            def same(members: Array) -> dict[str, Array]:
                return {"y": mode.cast(problem.y).repeat(len(members), 0)}

            batch = batches.Batch(problem, size, same if responses else _draw(resampler, None, size, size))
            solution = batch.solve_full(problem)
        fit = Fit.from_solution(solution, problem, schema, 0)
        if not mode.traced:
            raise_if_failed(fit, data)
        problem = problem.replace(start=mode.xp.where(fit.ok, solution.coef, np.nan))
        if mode.on_host:  # the caller may change theirs
            problem = jax.tree.map(np.array, problem)
        experiment = cls(problem, resampler, None, schema, size)
        if not responses:
            return experiment, fit, batch
        clustered = None if resampler.clusters is None else experiment.influence(fit)
        noise = Noise.of(fit, problem, resampler.scheme, clustered=clustered).unshrunk(problem)
        return replaced(experiment, noise=noise), fit, None

    def influence(self, fit: Fit) -> Influence:
        """Return the rows' influence on the full fit. Unless it is traced, it is in NumPy and compiles nothing."""
        parts = (fit, self.problem, self.resampler)
        with self.mode().entered(), np.errstate(all="ignore"):
            fit, problem, resampler = jax.tree.map(jnp.asarray, parts) if is_traced(parts) else jax.device_get(parts)
            return Influence.of(as_batch(fit), problem, resampler)

    def mode(self, *others: Any) -> Mode:
        if self.problem.start.ndim > 2:
            raise ValueError("this is a stack of bootstraps; call the method inside the function that vmap maps")
        return Mode.of([self.problem.start], (self, others))

    def refit(self, begin: int, end: int) -> Fit:
        draw = _draw(self.resampler, self.noise, 1 if self.mode().traced else self.planned, end - begin)
        return self.solve(end - begin, lambda members: draw(members + np.int32(begin)))

    def map_resamples(self, function: Callable[[Array, dict[str, Array]], Array], size: int, most: int) -> Array:
        """Join `function(members, drawn)` over `size` resamples, which are drawn again, at `most` so many at a time."""
        if (mode := self.mode()).traced:
            draw = _draw(self.resampler, self.noise)
            return traced.map_members(lambda members: function(members, draw(members)), size, most)
        with mode.entered():
            draw = _draw(self.resampler, self.noise, count=size)
        width, parts = tiles.tile_size(self.problem, self.planned, own_design=False), []  # as was compiled already
        for begin in range(0, size, width):
            with mode.entered():
                drawn = jax.device_get(draw(members := members_from(begin, width, size)))
            for at in range(0, min(width, size - begin), most):
                some = slice(at, min(at + most, size - begin))
                parts.append(function(members[some], {name: own[some] for name, own in drawn.items()}))
        return joined(parts)

    def leave_out(self, groups: Array, n_groups: Any, tol: Array | None = None) -> Fit:
        """Refit without each of these groups of units."""
        n_groups = self.mode().xp.asarray(n_groups, np.uint32)
        return self.solve(
            len(groups), lambda members: {"weights": weights_without(self.resampler, groups[members], n_groups)}, tol
        )

    def solve(self, size: int, draw: batches.Draw, tol: Array | None = None) -> Fit:
        mode = self.mode()
        problem = self.problem if tol is None else self.problem.replace(tol=tol)
        return self.fits_of(solve_drawn(problem, size, draw, mode, like=self.planned))

    def fits_of(self, solution: Solution) -> Fit:
        return Fit.from_solution(solution, self.problem, self.schema)

    def drawn(self, name: str, i: Any, size: int) -> Array:
        """Return the "weights" or "y" of resample `i` among `size`."""
        mode = self.mode(i)
        i = i if is_traced(i) else np.asarray(i)
        if not is_traced(i) and (i.dtype.kind not in "iu" or ((i < -size) | (i >= size)).any()):
            raise IndexError(f"resample {i} is not an index into a bootstrap of {size}")
        with mode.entered():
            own = _draw(self.resampler, self.noise)((i % size).astype(np.int32).reshape(-1))
            values = mode.xp.broadcast_to(own.get(name, getattr(self.problem, name)), (i.size, self.problem.n_rows))
            return mode.xp.array(values, mode.dtype).reshape(*i.shape, -1)


def _draw(resampler: Resampler, noise: Noise | None, size: int = 1, count: int = 1) -> batches.Draw:
    """Prepare to draw `count` resamples. For a batch that is cut for this `size`, each device draws its own members."""
    work = elementwise_work(count * len(resampler.weights), DRAWING_PASSES)
    portable = noise is None or noise.scheme != "parametric"  # A family draws with `jax.random`.
    executor = choose(
        (resampler, noise), work, size, program=(len(resampler.weights), size.bit_length()), portable=portable
    )
    shared = executor.place(fresh((resampler, noise)), whole=True)
    return lambda members: executor.call(_drawn, members, shared=shared)


def _drawn(members: Array, resampler: Resampler, noise: Noise | None) -> dict[str, Array]:
    return {"weights": resampler.draw(members)} if noise is None else {"y": noise.draw(resampler, members)}
