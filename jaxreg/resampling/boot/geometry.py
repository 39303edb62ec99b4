"""A fit in orthonormal columns, and what its design says of any sandwich error: leverage, bias and degrees of freedom.

A unit is what a scheme draws: a cluster, a row, or one repeat of a row. A contrast (r,) is a linear function of the
coefficients in these columns. Arrays of rows lead with the classes, of which only a multinomial has more than one.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from jaxreg.arrays import Array, is_traced, joined, namespace, with_rank
from jaxreg.fitting.result import Fit
from jaxreg.linalg.products import dot
from jaxreg.models.families.robust import Quantile
from jaxreg.resampling.boot.clusters import has_room, summed_products, widened
from jaxreg.resampling.boot.draws import Resampler
from jaxreg.resampling.boot.schemes import ALIKE, shrinks_twice
from jaxreg.resampling.boot.summaries import sparsity
from jaxreg.solvers.direct import orthonormal
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.sample import Sample, root
from jaxreg.statistics.linearised import eta_of
from jaxreg.statistics.terms import terms_at

MAX_CELLS = 2**20  # of an array that is made for many refits or contrasts at a time
MAX_UNSEEN = 1e-3  # of a contrast's variance; any less may be rounding
CLUSTER_EFFECT = 0.2  # its variance over a row's, in the model under which degrees of freedom are found


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The rows are those of `sample`. A coefficient that a lasso or a bound holds in place has no column."""

    sample: Sample  # as a tile of one
    resampler: Resampler
    basis: Array  # (k, r), in standard coefficients
    dual: Array  # (r, k), from a change in those to one in the basis
    design: Array  # (classes, n, r)
    working: Array  # (classes, n): the rows' weights in the Hessian
    ridge: Array  # (r, r): the penalty's part of the Hessian, which in all is the identity
    density: Array | None  # of a quantile fit's residuals at 0

    @classmethod
    def of(cls, fits: Fit, problem: Problem, resampler: Resampler) -> "Geometry":
        """From the fit as a batch of one, and the problem whose `start` is that fit."""
        sample = Sample.of(problem, repeats=resampler.repeats, tile=True)
        xp, n_classes, density = namespace(sample.y), fits.family.n_predictors, None
        if isinstance(fits.family, Quantile):
            spacing = sparsity((sample.y - eta_of(fits, sample))[0], sample.weights[0] > 0, fits.family.tau[0])
            density = 1 / xp.where(spacing > 0, spacing, 1)
        curvature = derivatives(fits, sample, sample.y, sample.weights, density)[1][:, 0]
        working, columns = curvature * sample.weights, sample.columns
        if n_classes > 1:  # the Hessian is the variance, over the classes, of each class's copy of the row
            shifted = xp.eye(n_classes, dtype=working.dtype)[:, None] - curvature.T[None]
            columns = (shifted[..., None] * columns[:, :, None]).reshape(*working.shape, -1)
        free = _free(problem, resampler.scheme)
        columns = xp.where(free[None], columns, 0)
        stacked, l2 = columns.reshape(working.size, -1), _ridge(problem, sample)
        units = xp.ones_like(l2)
        if problem.l2 is not None and problem.n_rows < problem.n_columns:
            # The fit lies in the span of the rows, in units in which all columns have the same penalty.
            units = xp.maximum(l2 / xp.where(l2.any(), l2.max(), 1), float(np.finfo(l2.dtype).eps) ** 0.5) ** -0.5
        magnitude = xp.tile(sample.magnitude[0], (n_classes, 1))
        basis, kept = orthonormal(stacked * units[None], working.ravel(), magnitude)
        basis = xp.where(free.T, basis * units[:, None], 0)
        basis = basis[:, kept | (not kept.any())] if xp is np else basis
        if problem.l2 is not None:
            augmented = xp.concatenate([dot(stacked, basis), basis])
            basis = dot(basis, orthonormal(augmented, xp.concatenate([working.ravel(), l2]), 0 * basis[:1].T)[0])
        design = dot(columns, basis)
        weighted = (design * working[..., None]).reshape(working.size, -1)
        dual = dot(weighted.T, stacked) + basis.T * l2[None]
        return cls(sample, resampler, basis, dual, design, working, dot(basis.T * l2[None], basis), density)

    @functools.cached_property
    def codes(self) -> Array | None:
        """Each row's cluster."""
        return None if self.resampler.clusters is None else self.resampler.clusters[self.sample.places[0]]

    @functools.cached_property
    def repeats(self) -> Array:
        """The number (n,) of units in each row, and 1 where there are none."""
        return namespace(self.working).maximum(self.sample.counts[0], 1)

    @functools.cached_property
    def leverage(self) -> Array:
        """Of each row's units, (n,)."""
        return (self.working * (self.design * self.design).sum(-1)).sum(0) / self.repeats

    @property
    def adjusted(self) -> Array:
        """The design as the bias-reduced sandwich has it, which is HC2 by rows and CR2 by clusters."""
        return self._widened[0]

    @property
    def n_units(self) -> Array:
        return self.resampler.total.astype(self.working.dtype)

    def widen(self, values: Array) -> tuple[Array, Array]:
        """Apply `(1 - H) ** -1/2` to `values` (classes, n, j), where H is each unit's own block of the hat matrix.

        Also returns the part of them in which H is 1, and which therefore cannot be widened.
        """
        xp = namespace(values)
        if self.codes is None:
            seen = has_room(leverage := self.leverage[None, :, None])
            return values * xp.where(seen, xp.where(seen, 1 - leverage, 1) ** -0.5, 0), xp.where(seen, 0, values)
        codes = xp.tile(self.codes, len(values))
        rows = [part.reshape(len(codes), -1) for part in (values, self.design, self.working)]
        wide, lost = widened(rows[0], rows[1], rows[2], codes, len(self.resampler.counts))
        return wide.reshape(values.shape), lost.reshape(values.shape)

    def unseen(self, contrasts: Array) -> Array:
        """Whether part of the variance of each contrast (r, m) comes from a unit that the fit passes through."""
        if self.resampler.scheme in ALIKE:
            return namespace(contrasts).zeros(contrasts.shape[1], bool)
        return (contrasts * dot(self._widened[1], contrasts)).sum(0) > MAX_UNSEEN * (contrasts * contrasts).sum(0)

    def freedom(self, contrasts: Array) -> tuple[Array, Array]:
        """Satterthwaite's degrees of freedom for each contrast's error, and the factor that makes that unbiased."""
        xp, resampler = namespace(contrasts, self.design), self.resampler
        ones = xp.ones_like(contrasts[0])
        if resampler.scheme in ALIKE:
            return ones * xp.maximum(self.n_units - self.leverage.sum(), 1), ones
        measure = self._by_rows if self.codes is None else self._by_clusters()
        rows, r = self.working.size, len(contrasts)
        step = max(MAX_CELLS // (rows if self.codes is None else max(rows, r * len(resampler.counts))), 1)
        true, mean, square = joined(measure(contrasts[:, at : at + step]) for at in range(0, len(ones), step))
        known, n_strata = (mean > 0) & (square > 0), 1
        df = xp.where(known, mean * mean / xp.where(known, square, 1), np.inf)
        bias = xp.where(known, true / xp.where(known, mean, 1), 1)
        if resampler.strata is not None:
            n_strata = (resampler.sizes() > 0).sum().astype(df.dtype)
        df = xp.minimum(df, self.n_units - n_strata)
        if resampler.block_length is not None:  # these are the figures of Bartlett's kernel
            length = resampler.block_length.astype(df.dtype)
            df, bias = xp.minimum(df, 1.5 * df / length), bias / (1 - (length - 1) / self.n_units)
        return xp.maximum(df, 1), root(bias)

    @functools.cached_property
    def _widened(self) -> tuple[Array, Array]:
        """The adjusted design, and the projection (r, r) on the directions in which some unit has leverage 1."""
        adjusted, lost = self.widen(self.design)
        lost = lost.reshape(self.working.size, -1)
        return adjusted, dot(lost.T * self.working.reshape(1, -1), lost)

    def _by_rows(self, contrasts: Array) -> tuple[Array, Array, Array]:
        """A contrast's variance; and the mean, and half the variance, of its estimate if errors are all alike.

        The last leaves little out, and nothing where the columns are the levels of a category.
        """
        xp = namespace(contrasts, self.design)
        shares = (self.working[..., None] * xp.square(dot(self.design, contrasts))).sum(0)
        room = xp.maximum(1 - self.leverage, MAX_UNSEEN)
        return shares.sum(0), shares.sum(0), dot(1 / (self.repeats * room), shares * shares)

    def _by_clusters(self) -> Callable[[Array], tuple[Array, Array, Array]]:
        """The same if each cluster has a random effect too, as Imbens and Kolesar (2016) propose.

        The clusters' terms in the sandwich then have the covariance `diag(own) + other @ pulls.T + pulls @ other.T`,
        which is never formed.
        """
        count, working = len(self.resampler.counts), self.working[..., None]
        sums = [summed_products(rows, self.codes, count) for rows in self.design]
        totals = [summed_products(rows, self.codes, count) for rows in working]
        loads = [total(rows.T)[..., 0].T for total, rows in zip(totals, self.design, strict=True)]
        effect = CLUSTER_EFFECT * len(working) * self.sample.size[0] / working.sum()
        shared = effect * sum(dot(load.T, load) for load in loads)
        shared = (shared - namespace(shared).eye(len(shared), dtype=shared.dtype)) / 2

        def measure(contrasts: Array) -> tuple[Array, Array, Array]:
            xp = namespace(contrasts, shared)
            true = own = pulls = other = xp.zeros((), contrasts.dtype)
            for c, (by_column, total, load) in enumerate(zip(sums, totals, loads, strict=True)):
                plain, adjusted = (dot(contrasts.T, rows[c].T) for rows in (self.design, self.adjusted))
                true = true + dot(plain * plain, self.working[c]) + effect * xp.square(dot(load, contrasts)).sum(0)
                weight = total(adjusted)
                own = own + (total(adjusted * adjusted) + effect * weight * weight)[..., 0]
                pulls = pulls + by_column(adjusted * self.working[c][None])
                other = other - effect * weight * load[None]
            other = other + dot(pulls, shared)
            diagonal, cross = (other * pulls).sum(-1), dot(other.mT, pulls)
            products = dot(other.mT, other) * dot(pulls.mT, pulls) + cross * cross.mT
            return true, (own + 2 * diagonal).sum(1), (own * (own + 4 * diagonal)).sum(1) + 2 * products.sum((1, 2))

        return measure


def derivatives(fits: Fit, sample: Sample, y: Array, weights: Array, density: Array | None) -> tuple[Array, Array]:
    """The slope and the curvature (classes, T, n) of each row's loss, at a tile of fits with these weights."""
    xp, family, eta = namespace(sample.y), fits.family, eta_of(fits, sample)
    terms = terms_at(family.given(xp.nan_to_num(family.nuisance)) if family.estimates else family, eta, y)
    slope, curvature = terms.slope, terms.information
    if density is not None:  # rounding must not decide the side of a row that a quantile fit passes through
        apart = terms.loss > float(np.finfo(eta.dtype).eps) ** 0.5 * terms.loss.mean(-1, keepdims=True)
        slope, curvature = xp.where(apart, slope, 0), density
    elif family.robust:  # a few rows may have next to none of their own
        curvature = (curvature * weights).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)
    slope, curvature = with_rank(slope, 3), with_rank(xp.asarray(curvature), 3)
    # A separated refit may overflow on a row that it did not draw.
    if is_traced(slope) or not (np.isfinite(slope).all() and np.isfinite(curvature).all()):
        slope, curvature = (xp.where((weights[None] > 0) | xp.isfinite(part), part, 0) for part in (slope, curvature))
    return slope, xp.broadcast_to(curvature, (*curvature.shape[:2], slope.shape[2]))


def _ridge(problem: Problem, sample: Sample) -> Array:
    """The penalty's curvature (k,) in each standard coefficient, on the scale of the summed loss."""
    xp, scaling = namespace(problem.start), sample.scaling
    if problem.l2 is None:
        return xp.zeros_like(problem.start[0])
    units = xp.square((scaling.spread if problem.standardize else 1) / scaling.scale)
    return problem.l2[0] * problem.per_class(units)[:, 0] * sample.weights.sum()


def _free(problem: Problem, scheme: str) -> Array:
    """Which coefficients (1, k) would move if the data changed a little."""
    start = problem.start
    free = namespace(start).ones(start.shape, bool)
    # Refits that are shrunk twice never show how a lasso's zeros vary. The unpenalised errors are a bound on that.
    if problem.l1 is not None and not (shrinks_twice(scheme, problem) and 2 * problem.n_columns < problem.n_rows):
        free &= (problem.l1 == 0) | (start != 0)
    if problem.bounds is not None:
        free &= (problem.bounds[0] < start) & (start < problem.bounds[1])
    return free
