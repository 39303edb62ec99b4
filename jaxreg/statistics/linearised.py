"""A fit as the weighted least-squares problem that it is near its optimum, in orthonormal columns."""

from typing import NamedTuple

import numpy as np

from jaxreg.arrays import Array, is_traced, namespace, special
from jaxreg.fitting.result import Fit
from jaxreg.inputs.route import Route
from jaxreg.linalg.products import dot
from jaxreg.models.families.base import GLM
from jaxreg.models.families.robust import Huber, Quantile
from jaxreg.solvers.geometry.basis import Scaling, scaling_of
from jaxreg.solvers.geometry.whitening import factorise
from jaxreg.solvers.problem import Problem
from jaxreg.statistics.terms import Terms, terms_at

MAX_GRAM_CONDITION = 1e5


class Sample(NamedTuple):
    """The rows that count, in their order. If which those are is traced, the others follow, with harmless values."""

    places: Array  # of these rows among all
    columns: Array  # (n, k), centred and scaled
    scaling: Scaling
    y: Array
    weights: Array
    counts: Array  # how many observations each row stands for
    offset: Array  # (n,), or (classes, n)
    eta: Array
    terms: Terms

    @classmethod
    def of(cls, problem: Problem, fit: Fit, route: Route, *, repeats: bool = False) -> "Sample":
        xp, first, fit = route.xp, problem.intercept, fit.filled(0.0)
        places, parts = (
            xp.arange(problem.n_rows),
            [route.cast(getattr(problem, name)[0]) for name in ("weights", "X", "y", "offset")],
        )
        if is_traced(parts[0]) or not parts[0].all():
            places = xp.argsort(parts[0] == 0, stable=True) if is_traced(parts[0]) else xp.flatnonzero(parts[0])
            weights = parts[0][places]
            parts = [weights, *(part[xp.where(weights == 0, places[0], places)] for part in parts[1:])]
        weights, X, y, offset = parts
        X = X if problem.origin is None else X - problem.origin
        features = X if problem.features is None else problem.features.expand(X)

        share, columns = (
            weights / weights.sum(),
            xp.concatenate([xp.ones((len(y), int(first)), X.dtype), features], axis=1),
        )
        anchor = columns[:1] * route.cast(np.arange(problem.n_columns) >= first)[None]
        columns -= anchor
        mean = dot(share[None], columns) * route.cast(np.arange(problem.n_columns) >= first)[None]
        columns -= mean
        reach = xp.maximum(columns.max(0), -columns.min(0))[None]  # in units of which no square overflows
        reach = xp.where(reach > 0, reach, 1)
        columns /= reach
        variance = xp.einsum("n,nk,nk->k", share, columns, columns)[None]
        spread = reach * xp.where(variance > 0, xp.sqrt(xp.where(variance > 0, variance, 1)), 0)
        scaling = scaling_of((anchor + mean).T, spread.T, first)
        if not first:
            columns += (anchor + mean) / reach
        columns *= xp.where(scaling.constant.T, 0, reach / scaling.scale.T)

        params = (fit.centred or fit).params
        standard = scaling.from_user(params.reshape(-1, 1)).reshape(params.shape)
        eta = dot(standard, columns.T) + offset.T
        counts = weights if repeats else (weights > 0).astype(weights.dtype)
        terms = terms_at(fit.family, eta, y)
        if isinstance(fit.family, Quantile):  # rounding must not decide the side of a row that the fit passes through
            terms = terms._replace(
                slope=xp.where(terms.loss > float(np.finfo(y.dtype).eps) ** 0.5 * terms.loss.mean(), terms.slope, 0)
            )
        return cls(places, columns, scaling, y, weights, counts, offset.T, eta, terms)

    @property
    def size(self) -> Array:
        return self.counts.sum()

    def spread_over(self, values: Array, n_rows: int) -> Array:
        """To all the rows, with NaN for those that do not count."""
        xp = namespace(values)
        if xp is np:
            spread = np.full(n_rows, np.nan)
            spread[self.places] = values
            return spread
        return xp.full(n_rows, np.nan, values.dtype).at[self.places].set(xp.where(self.weights > 0, values, np.nan))


class Linearised(NamedTuple):
    """`basis @ basis.T` inverts the information, in standard coefficients."""

    sample: Sample
    basis: Array  # (k, r), with a column of zeros for each direction that the data leave open
    design: Array  # (n, r) in that basis; (classes, n, r) for a multinomial
    working: Array  # the rows' weights in the information
    rank: Array
    extra_scores: Array  # (n, r) or None, due to a scale that is estimated with the coefficients

    @classmethod
    def of(cls, sample: Sample, fit: Fit) -> "Linearised":
        family, xp, design, terms = fit.filled(0.0).family, namespace(sample.y), sample.columns, sample.terms
        working = _density(family, sample) if isinstance(family, Quantile) else terms.information
        working = working * xp.broadcast_to(sample.weights, working.shape)
        magnitude = xp.where(sample.scaling.constant, 0, abs(sample.scaling.centre) / sample.scaling.scale)
        n_classes, k, scaled = family.n_predictors, design.shape[1], isinstance(family, Huber) and family.estimates
        if n_classes > 1:  # the information is the variance, over the classes, of each class's copy of the row
            shifted = xp.eye(n_classes, dtype=design.dtype)[:, None] - terms.mean.T[None]
            design = (shifted[..., None] * design[None, :, None]).reshape(n_classes, len(design), -1)
            magnitude = xp.tile(magnitude, (n_classes, 1))
        elif scaled:  # the scale enters the Hessian as one more column would
            design, magnitude = xp.hstack([design, -terms.slope[:, None]]), xp.vstack([magnitude, 0 * magnitude[:1]])
        basis, kept = orthonormal(design.reshape(-1, design.shape[-1]), working.ravel(), magnitude)
        design, extra = dot(design, basis), None
        if scaled:
            extra = ((1 - terms.slope**2) / 2 + terms.slope**2)[:, None] * basis[k:]
        return cls(sample, basis[: k * n_classes], design, working, kept.sum().astype(design.dtype) - scaled, extra)

    @property
    def leverage(self) -> Array:
        squares = namespace(self.design).einsum("...r,...r->...", self.design, self.design)
        return (self.working * squares).reshape(-1, len(self.sample.y)).sum(0)

    @property
    def scores(self) -> Array:
        """Each row's gradient (n, r) in the basis, at weight 1."""
        scores = self.sample.terms.slope[..., None] * self.design
        scores = scores.sum(0) if scores.ndim > 2 else scores
        return scores if self.extra_scores is None else scores + self.extra_scores

    def pearson(self, family: GLM) -> Array:
        """The residuals in units of their standard deviation at dispersion 1."""
        xp, sample = namespace(self.working), self.sample
        variance = sample.terms.mean if family.n_predictors > 1 else family.unit_variance(sample.terms.mean)
        residuals = -sample.terms.slope if family.n_predictors > 1 else sample.y - sample.terms.mean
        return residuals * _root(
            xp.broadcast_to(sample.weights, variance.shape) / xp.where(variance > 0, variance, np.inf)
        )


def orthonormal(columns: Array, weights: Array, magnitude: Array) -> tuple[Array, Array]:
    """The matrix that makes standard `columns` orthonormal under these weights, and which of its columns are not 0."""
    xp, total = namespace(columns), weights.sum()
    weighted = columns if xp is np and (weights == 1).all() else columns * _root(weights)[:, None]
    if xp is np:  # far quicker, where it loses no digit that matters
        values, vectors = np.linalg.eigh(weighted.T @ weighted)
        if values[0] * MAX_GRAM_CONDITION > values[-1]:
            return vectors / np.sqrt(values), np.ones(len(values), bool)
    singular, directions, kept = factorise(weighted / xp.sqrt(total), magnitude)
    return (directions / singular).T / xp.sqrt(total), kept


def _root(values: Array) -> Array:
    xp = namespace(values)
    return xp.where(values > 0, xp.sqrt(xp.where(values > 0, values, 1)), 0)


def _density(family: Quantile, sample: Sample) -> Array:
    """Of each response at its fitted quantile, by Powell's kernel with Hall and Sheather's bandwidth."""
    xp, tau, n, residuals = namespace(sample.y), family.tau, sample.size, sample.y - sample.eta
    ndtri = special(xp).ndtri
    height = xp.exp(-(ndtri(tau) ** 2)) / (2 * np.pi)
    reach = xp.minimum(
        xp.cbrt(1.959964**2 / n * 1.5 * height / (2 * ndtri(tau) ** 2 + 1)), 0.99 * xp.minimum(tau, 1 - tau)
    )
    order = xp.argsort(residuals)
    ends = xp.cumsum(sample.counts[order])
    low, high = (residuals[order[xp.searchsorted(ends, share * n)]] for share in (0.25, 0.75))
    deviation = xp.sqrt((sample.counts * (residuals - (sample.counts * residuals).sum() / n) ** 2).sum() / (n - 1))
    spread = xp.where(high > low, xp.minimum(deviation, (high - low) / 1.34), deviation)
    width = (ndtri(tau + reach) - ndtri(tau - reach)) * spread
    return xp.exp(-((residuals / width) ** 2) / 2) / (width * (2 * np.pi) ** 0.5)
