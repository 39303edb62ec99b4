"""How each unit moves a fit: its leverage, and the degrees of freedom of a sandwich error, as `infer` finds them.

A unit is what a scheme draws: a cluster, a row, or one repeat of a row. A contrast (r,) is a linear function of the
coefficients of orthonormal columns. Arrays of rows lead with the classes, of which only a multinomial has several.
"""

import dataclasses
import functools
from typing import cast

import numpy as np

from jaxreg.arrays import Array, Bool, Float, is_traced, namespace, with_rank
from jaxreg.fitting.result import Fit
from jaxreg.linalg.products import dot
from jaxreg.linalg.roots import root
from jaxreg.linalg.segments import Segments
from jaxreg.models.families.robust import Quantile
from jaxreg.resampling.boot.draws import Resampler
from jaxreg.resampling.boot.schemes import ALIKE, shrinks_twice
from jaxreg.resampling.boot.summaries import sparsity
from jaxreg.solvers.normal_equations import orthonormal
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.weighted_design import WeightedDesign
from jaxreg.statistics import clustering, covariance
from jaxreg.statistics.bias_reduction import adjusted_residuals
from jaxreg.statistics.linearised import Linearised, are_apart, class_columns, eta_of, family_of
from jaxreg.statistics.satterthwaite import Variability, degrees_of_freedom, is_seen
from jaxreg.statistics.terms import Terms, terms_at


@dataclasses.dataclass(frozen=True)
class Influence:
    """The rows are those of `sample`. A coefficient that a lasso or a bound holds in place has no column."""

    near: Linearised  # as a tile of one, in a basis that allows for the penalty
    resampler: Resampler
    dual: Float[Array, "r k"]  # from a change in the standard coefficients to one in the basis
    ridge: Float[Array, "r r"]  # the penalty's part of the Hessian, which in all is the identity
    density: Array | None  # of a quantile fit's residuals at 0

    @classmethod
    def of(cls, fits: Fit, problem: Problem, resampler: Resampler) -> "Influence":
        """Take the fit as a batch of one, and the problem whose `start` is that fit."""
        sample = WeightedDesign.of(problem, repeats=resampler.repeats, tile=True)
        xp, n_classes, density = namespace(sample.y), fits.family.n_predictors, None
        eta = eta_of(fits, sample)
        if isinstance(fits.family, Quantile):
            spacing = sparsity((sample.y - eta)[0], sample.weights[0] > 0, cast(Array, fits.family.tau)[0])
            density = 1 / xp.where(spacing > 0, spacing, 1)
        terms = smoothed_terms(fits, eta, sample.y, sample.weights, density)
        working = terms.information * with_rank(sample.weights, eta.ndim)
        columns = class_columns(terms.mean, sample.columns) if n_classes > 1 else sample.columns
        free = _free(problem, resampler.scheme)
        columns = xp.where(with_rank(free, columns.ndim), columns, 0)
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
        rank = basis.any(0).sum(dtype=eta.dtype)[None]
        near = Linearised(fits, family_of(fits).along(1), sample, eta, terms, working, columns, basis[None], rank)
        weighted = (near.design * working[..., None]).reshape(working.size, -1)
        dual = dot(weighted.T, stacked) + basis.T * l2[None]
        return cls(near, resampler, dual, dot(basis.T * l2[None], basis), density)

    @property
    def sample(self) -> WeightedDesign:
        return self.near.sample

    @property
    def basis(self) -> Float[Array, "k r"]:
        """Return the basis in standard coefficients."""
        return self.near.basis[0]

    @property
    def design(self) -> Float[Array, "classes n r"]:
        """Return the design in that basis."""
        return self.near.design.reshape(-1, *self.near.design.shape[-2:])

    @functools.cached_property
    def clusters(self) -> Segments | None:
        if (codes := self.resampler.clusters) is None:
            return None
        return Segments(codes[self.sample.places], len(self.resampler.counts))

    @functools.cached_property
    def adjusted(self) -> Array:
        """Return the design as the bias-reduced sandwich has it, which is HC2 by rows and CR2 by clusters."""
        if self.clusters is None:
            return self.design * covariance.room_of_rows(self.near)[..., None] ** -0.5
        return self._unwhitened(self._adjusted_columns.reshape(self.design.shape))

    @property
    def df_resid(self) -> Array:
        """Return the residual degrees of freedom, as they are if the rows are independent."""
        return self.sample.size[0] - self.near.leverage.sum()

    def widen(self, residuals: Array) -> Array:
        """Give `residuals` (n,) back what the fit took from their clusters."""
        assert self.clusters is not None
        whitened = (residuals[None] * root(self.near.working))[..., None]
        return self._unwhitened(adjusted_residuals(self.clusters, self.near.whitened, whitened))[0, :, 0]

    def sees(self, contrasts: Array, tolerance: float) -> Array:
        """Tell whether resamples show the variance of each contrast (r, m), or all but this share of it."""
        if self.resampler.scheme in ALIKE:
            return namespace(contrasts).ones(contrasts.shape[1], bool)
        return is_seen(contrasts.T, self._unseen, tolerance)

    def freedom(self, contrasts: Array, seen: Array) -> tuple[Array, Array]:
        """Return the degrees of freedom of each contrast's error, and the factor that makes that error unbiased."""
        xp, resampler = namespace(contrasts, self.design), self.resampler
        contrasts, n_units = xp.asarray(contrasts), resampler.total.astype(contrasts.dtype)
        ones = xp.ones_like(contrasts[0])
        if resampler.scheme in ALIKE:
            return ones * xp.maximum(self.df_resid, 1), ones
        n_strata = 1 if resampler.strata is None else (resampler.sizes() > 0).sum().astype(ones.dtype)
        most = xp.maximum(n_units - n_strata, 1)[None]
        df = degrees_of_freedom(contrasts.T[None], (self._variability,), most, seen)[0]
        df = xp.where(contrasts.any(0), df, most)
        if resampler.block_length is None:
            return df, ones
        length = resampler.block_length.astype(df.dtype)  # These are the figures of Bartlett's kernel.
        return xp.maximum(xp.minimum(df, 1.5 * df / length), 1), ones / root(1 - (length - 1) / n_units)

    @functools.cached_property
    def _adjusted_columns(self) -> Array:
        assert self.clusters is not None
        return clustering.adjusted(self.near, self.clusters)

    @functools.cached_property
    def _variability(self) -> Variability:
        if self.clusters is None:
            return covariance.variability_of_rows(self.near)
        return clustering.variability(self.near, self.clusters, self._adjusted_columns)

    @functools.cached_property
    def _unseen(self) -> Array:
        near = self.near
        unseen = covariance.unseen_rows(near) if self.clusters is None else clustering.unseen(near, [self.clusters])
        return unseen.reshape(self.ridge.shape)

    def _unwhitened(self, values: Array) -> Array:
        unit = root(self.near.working).reshape(*values.shape[:2], 1)
        return values / namespace(unit).where(unit > 0, unit, np.inf)


def smoothed_terms(fits: Fit, eta: Array, y: Array, weights: Array, density: Array | None) -> Terms:
    """Evaluate the terms at a tile of fits. A robust loss has one curvature for all rows, as some have none."""
    xp, terms = namespace(eta, y), terms_at(family_of(fits), eta, y)
    slope, curvature = terms.slope, terms.information
    if density is not None:
        slope, curvature = xp.where(are_apart(terms), slope, 0), density
    elif fits.family.robust:
        curvature = (curvature * weights).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)
    curvature = with_rank(xp.asarray(curvature), slope.ndim)
    # A separated refit may overflow on a row that it did not draw.
    if is_traced(slope) or not (np.isfinite(slope).all() and np.isfinite(curvature).all()):
        drawn = with_rank(weights, slope.ndim) > 0
        slope, curvature = (xp.where(drawn | xp.isfinite(part), part, 0) for part in (slope, curvature))
    return terms._replace(slope=slope, information=xp.broadcast_to(curvature, (*curvature.shape[:-1], slope.shape[-1])))


def _ridge(problem: Problem, sample: WeightedDesign) -> Float[Array, " k"]:
    """Return the penalty's curvature in each standard coefficient, on the scale of the summed loss."""
    xp, scaling = namespace(problem.start), sample.scaling
    if problem.l2 is None:
        return xp.zeros_like(problem.start[0])
    units = xp.square((scaling.spread if problem.standardize else 1) / scaling.scale)
    return problem.l2[0] * problem.per_class(units)[:, 0] * sample.weights.sum()


def _free(problem: Problem, scheme: str) -> Bool[Array, "1 k"]:
    """Mark the coefficients that would move if the data changed a little."""
    start = problem.start
    free = namespace(start).ones(start.shape, bool)
    # Refits that are shrunk twice never show how a lasso's zeros vary. The unpenalised errors are a bound on that.
    if problem.l1 is not None and not (shrinks_twice(scheme, problem) and 2 * problem.n_columns < problem.n_rows):
        free &= (problem.l1 == 0) | (start != 0)
    if problem.bounds is not None:
        free &= (problem.bounds[0] < start) & (start < problem.bounds[1])
    return free
