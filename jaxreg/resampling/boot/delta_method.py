"""A statistic as a linear function of the coefficients, which gives it a standard error in each refit."""

import dataclasses
import functools

import jax
import numpy as np

from jaxreg.arrays import Array, Float, T, is_traced, joined, masked, namespace
from jaxreg.fitting.result import Fit
from jaxreg.linalg.products import dot
from jaxreg.linalg.roots import held
from jaxreg.models.families.base import GLM
from jaxreg.resampling.boot import statistics
from jaxreg.resampling.boot.experiment import Experiment
from jaxreg.resampling.boot.influence import Influence
from jaxreg.resampling.boot.refit_errors import RefitErrors
from jaxreg.resampling.boot.schemes import ALIKE, is_penalised
from jaxreg.resampling.boot.statistics import Evaluate, Values
from jaxreg.solvers import plan
from jaxreg.solvers.leverage import leverages
from jaxreg.solvers.problem import Solution

FEW = 15  # with fewer degrees of freedom, a 95% interval that takes its error as known covers less than 92%
N_POINTS = 4  # at which a statistic is followed towards each end of its interval
MAX_FOLLOWED = 256  # of its elements at a time
MAX_UNSEEN = 1e-3  # of its variance; any less may be the error of a numerical gradient


def has_leverage(experiment: Experiment) -> bool:
    """Tell whether some statistic may have `FEW` degrees of freedom. This spares most bootstraps all the rest."""
    problem, resampler = experiment.problem, experiment.resampler
    if resampler.clusters is not None:
        return True
    if plan.is_wide(problem) or problem.matrix_free:
        return False
    if is_traced(experiment):
        return True
    problem, resampler = jax.device_get((problem, resampler))
    if resampler.scheme in ALIKE:
        return bool(int(resampler.total) - problem.n_columns < FEW)
    repeats = np.maximum(resampler.counts, 1) if resampler.repeats else 1
    return bool((leverages(problem) / repeats).max() > 1 / (FEW + 1))


@dataclasses.dataclass(frozen=True)
class DeltaMethod:
    """The statistic's m elements lie along one axis. `evaluate` is None for the coefficients, which are linear."""

    fit: Fit
    fits: Fit
    experiment: Experiment
    influence: Influence
    evaluate: Evaluate | None
    estimate: Array  # in the statistic's own shape

    @classmethod
    def of_coefficients(cls, fit: Fit, fits: Fit, experiment: Experiment) -> "DeltaMethod":
        return cls(fit, fits, experiment, experiment.influence(fit), None, fetched(fit).params)

    def of(self, evaluate: Evaluate, whole: Values) -> "DeltaMethod":
        """Apply the method to another statistic of the same fits."""
        return dataclasses.replace(self, evaluate=evaluate, estimate=whole.limits[0])

    @functools.cached_property
    def contrasts(self) -> Float[Array, "r m"]:
        """Return the gradients by central differences, since a statistic need not be written in JAX."""
        xp, basis = namespace(self.influence.basis), self._directions
        if self.evaluate is None:
            with self.experiment.mode().entered():
                return fetched(self._at(basis).params).reshape(len(basis), -1)
        eps, start = float(np.finfo(basis.dtype).eps), self._start
        step = xp.maximum(
            eps ** (1 / 6) * xp.abs(self._moves[0]).mean(), eps**0.6 * xp.abs(self._coordinates(start)).max()
        )
        step = held(xp.where(step > 0, step, 1))
        above, below = (self._values(start + way * step * basis) for way in (1, -1))
        slopes = (above - below) / (2 * step)
        return namespace(slopes).where(namespace(slopes).isfinite(slopes).all(0)[None], slopes, 0)

    @property
    def unseen(self) -> Array:
        return namespace(self.estimate).asarray(~self._seen).reshape(self.estimate.shape)

    @functools.cached_property
    def freedom(self) -> tuple[Array, Array]:
        """Return the degrees of freedom of `se`, and the factor that makes it unbiased."""
        df, factor = self.influence.freedom(self.contrasts, self._seen)
        family = self.fit.family
        known = self.influence.resampler.scheme in ALIKE and isinstance(family, GLM) and not family.dispersed
        return df * (1e6 if known else 1), factor

    @functools.cached_property
    def se(self) -> Float[Array, " m"]:
        """Return the fit's own standard errors."""
        return self._errors(statistics.as_batch(fetched(self.fit)), {})[0]

    @functools.cached_property
    def refit_se(self) -> Float[Array, "B m"]:
        """Return each refit's own standard errors."""
        fits = fetched(self.fits)

        def errors(members: Array, drawn: dict[str, Array]) -> Array:
            return self._errors(jax.tree.map(lambda leaf: leaf[members], fits), drawn)

        return self.experiment.map_resamples(errors, len(fits), self._refit_errors.tile_size(self.estimate.size))

    def changes(self, limits: Array) -> Float[Array, "B m"]:
        """Return the linear part of the statistic's change in each refit, given its `limits` there."""
        xp = namespace(limits, self.contrasts)
        if self.evaluate is None:
            return limits - fetched(self.estimate).reshape(1, -1)
        moves, runs = self._moves
        way, size = dot(runs, self.contrasts), xp.outer(xp.abs(runs).sum(1), xp.abs(self.contrasts).sum(0))
        endless = xp.abs(way) > float(np.finfo(way.dtype).eps) ** 0.25 * size
        changes = xp.where(endless, xp.where(way > 0, np.inf, -np.inf), dot(moves, self.contrasts))
        return xp.where(xp.isnan(limits), np.nan, changes)

    def ends(self, reaches: Float[Array, "2 m"]) -> Float[Array, "2 m"]:
        """Return the statistic where its linear part has fallen, and has risen, by the `reaches`.

        It is followed along the line on which the refits change it, so the ends for `exp(coef)` are the exponentials of
        those for `coef`. An end is infinite if the statistic fails on the way, or comes back round as at a pole.
        """
        xp, estimate = namespace(reaches, self.contrasts), fetched(self.estimate).reshape(1, -1)
        ways = xp.asarray([[-1], [1]], reaches.dtype)
        if self.evaluate is None:
            return estimate + ways * reaches
        moves, finite = self._moves[0], xp.isfinite(reaches)
        changes = dot(moves, self.contrasts)
        squares = (changes * changes).sum(0)[:, None]
        lines = dot(dot(changes.T, moves) / xp.where(squares > 0, squares, 1), self._directions)
        steps = xp.linspace(0, 1, N_POINTS + 1, dtype=lines.dtype)[1:, None, None]
        steps = steps * (ways * xp.where(finite, reaches, 0))[None]

        def follow(first: int) -> Array:
            some = slice(first, first + MAX_FOLLOWED)
            points = self._start[None, None] + steps[..., some, None] * lines[None, None, some]
            values = self._values(points.reshape(-1, points.shape[-1])).reshape(*points.shape[:3], -1)
            return xp.diagonal(values[..., some], axis1=2, axis2=3).T

        values = joined(map(follow, range(0, len(lines), MAX_FOLLOWED))).T
        gains = xp.sign(steps) * (values - estimate[None])
        sound = finite & (gains >= -(float(np.finfo(gains.dtype).eps) ** 0.5) * xp.abs(estimate[None])).all(0)
        return xp.where(sound, estimate + ways * xp.sign(reaches) * gains.max(0), ways * np.inf)

    @functools.cached_property
    def _seen(self) -> Array:
        return self.influence.sees(self.contrasts, 0 if self.evaluate is None else MAX_UNSEEN)

    @functools.cached_property
    def _refit_errors(self) -> RefitErrors:
        return RefitErrors(self.influence, penalised=is_penalised(self.experiment.problem))

    @functools.cached_property
    def _directions(self) -> Float[Array, "r k"]:
        """Return the basis in the solver's coefficients."""
        return self.influence.sample.to_user(self.influence.basis).T

    @property
    def _start(self) -> Array:
        return fetched(self.experiment.problem.start)

    @functools.cached_property
    def _moves(self) -> tuple[Array, Array]:
        """Return each refit's change (B, r) in the basis, or 0 if it failed; and the way in which it runs off."""
        fits = fetched(self.fits)
        last = (fits.last if fits.centred is None else fits.centred.params).reshape(len(fits), -1)
        moves = masked(namespace(last).isfinite(last).all(1), last - self._start, 0)
        return self._coordinates(moves), self._coordinates((fits.centred or fits).direction.reshape(last.shape))

    def _coordinates(self, coef: Array) -> Array:
        return dot(self.influence.dual, self.influence.sample.from_user(coef.T)).T

    def _errors(self, fits: Fit, drawn: dict[str, Array]) -> Array:
        with self.experiment.mode().entered():
            parts = self._refit_errors.parts(fits, drawn)
        return parts.standard_errors(self.contrasts)

    def _at(self, coef: Float[Array, "T k"]) -> Fit:
        """Make fits that have these coefficients, and are otherwise like the fit."""
        fit, xp = self.fit, namespace(coef, self.fit.coef)
        coef, nuisance = xp.asarray(coef), fit.family.nuisance
        objective, status, n_steps = (xp.full(len(coef), own) for own in (fit.objective, fit.status, fit.n_steps))
        nuisance = None if nuisance is None else xp.full(len(coef), nuisance)
        zeros = xp.zeros_like(coef)
        return self.experiment.fits_of(Solution(coef, objective, status, n_steps, zeros, zeros, nuisance))

    def _values(self, coef: Array) -> Array:
        assert self.evaluate is not None
        return fetched(self.evaluate(self._at(coef)).limits).reshape(len(coef), -1)


def fetched(tree: T) -> T:
    """Convert to NumPy, unless the value is traced."""
    return tree if is_traced(tree) else jax.device_get(tree)
