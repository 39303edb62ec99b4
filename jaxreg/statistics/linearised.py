"""A fit as the weighted least-squares problem that it is near its optimum, in orthonormal columns."""

import dataclasses
import functools

import numpy as np

from jaxreg.arrays import Array, is_traced, namespace, special
from jaxreg.fitting.result import Fit
from jaxreg.fitting.verbs import fit_one
from jaxreg.inputs.data import Data
from jaxreg.inputs.route import Route
from jaxreg.inputs.schema import Schema
from jaxreg.linalg.products import dot
from jaxreg.models.families.base import GLM, Family
from jaxreg.models.families.robust import Huber, Quantile
from jaxreg.solvers.geometry.whitening import factorise
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.statistics.sample import Sample, root
from jaxreg.statistics.terms import Terms, terms_at

MAX_GRAM_CONDITION = 1e5


@dataclasses.dataclass(frozen=True)
class Linearised:
    """`basis @ basis.T` inverts the information, in standard coefficients."""

    fit: Fit
    family: Family  # with harmless numbers, if a traced fit failed
    sample: Sample
    eta: Array
    terms: Terms
    working: Array  # the rows' weights in the information
    columns: Array  # (n, k) or (classes, n, k), with one more for a scale that is estimated
    full_basis: Array  # with a column of zeros for each direction that the data leave open
    rank: Array

    @classmethod
    def of(cls, problem: Problem, data: Data, schema: Schema, route: Route, *, repeats: bool = False) -> "Linearised":
        """Fit the problem. Least squares needs nothing more than the basis, if that is well-conditioned."""
        plain = route.on_host and problem.family.quadratic and problem.tol is None and problem.descent is None
        if plain and problem.weights.min() >= 0 < problem.weights.max() < np.inf:
            sample = Sample.of(problem, route, repeats=repeats)
            if (
                np.isfinite(sample.y - sample.offset).all()
                and (basis := _by_gram(sample.columns, sample.weights)) is not None
            ):
                solution, eta = _least_squares(sample, basis)
                fit, rank = Fit.from_solution(solution, problem, schema, 0), np.float64(len(basis))
                return cls(
                    fit,
                    fit.family,
                    sample,
                    eta,
                    terms_at(fit.family, eta, sample.y),
                    sample.weights,
                    sample.columns,
                    basis,
                    rank,
                )
        return cls._at(fit_one(problem, data, schema, route), Sample.of(problem, route, repeats=repeats))

    @classmethod
    def _at(cls, fit: Fit, sample: Sample) -> "Linearised":
        xp, filled, columns = namespace(sample.y), fit.filled(0.0) if is_traced(fit.status) else fit, sample.columns
        family, params = filled.family, (filled.centred or filled).params
        eta = dot(sample.scaling.from_user(params.reshape(-1, 1)).reshape(params.shape), columns.T) + sample.offset
        terms = terms_at(family, eta, sample.y)
        working = terms.information
        if isinstance(family, Quantile):  # rounding must not decide the side of a row that the fit passes through
            apart = terms.loss > float(np.finfo(eta.dtype).eps) ** 0.5 * terms.loss.mean()
            terms, working = terms._replace(slope=xp.where(apart, terms.slope, 0)), _density(family, sample, eta)
        working = working * sample.weights[(None,) * (working.ndim - 1)]
        magnitude = xp.where(sample.scaling.constant, 0, abs(sample.scaling.centre) / sample.scaling.scale)
        n_classes, scaled = family.n_predictors, isinstance(family, Huber) and family.estimates
        if n_classes > 1:  # the information is the variance, over the classes, of each class's copy of the row
            shifted = xp.eye(n_classes, dtype=eta.dtype)[:, None] - terms.mean.T[None]
            columns = (shifted[..., None] * columns[None, :, None]).reshape(n_classes, len(columns), -1)
            magnitude = xp.tile(magnitude, (n_classes, 1))
        elif scaled:  # the scale enters the Hessian as one more column would
            columns, magnitude = xp.hstack([columns, -terms.slope[:, None]]), xp.vstack([magnitude, 0 * magnitude[:1]])
        basis, kept = orthonormal(columns.reshape(-1, columns.shape[-1]), working.ravel(), magnitude)
        return cls(fit, family, sample, eta, terms, working, columns, basis, kept.sum().astype(eta.dtype) - scaled)

    @property
    def basis(self) -> Array:
        return self.full_basis[: self.fit.last.size]

    @functools.cached_property
    def design(self) -> Array:
        """The columns in that basis."""
        return dot(self.columns, self.full_basis)

    @functools.cached_property
    def leverage(self) -> Array:
        squares = namespace(self.design).einsum("...r,...r->...", self.design, self.design)
        return (self.working * squares).reshape(-1, len(self.sample.y)).sum(0)

    @property
    def scores(self) -> Array:
        """Each row's gradient (n, r) in the basis, at weight 1."""
        slope = self.terms.slope
        scores = (slope[..., None] * self.design).reshape(-1, *self.design.shape[-2:]).sum(0)
        if len(self.full_basis) > len(self.basis):  # the scale's is (1 - slope**2) / 2, where its column gave -slope**2
            scores += ((1 + slope**2) / 2)[:, None] * self.full_basis[-1:]
        return scores

    def pearson(self, family: GLM) -> Array:
        """The residuals in units of their standard deviation at dispersion 1."""
        xp, sample, terms = namespace(self.working), self.sample, self.terms
        variance = terms.mean if family.n_predictors > 1 else family.unit_variance(terms.mean)
        residuals = -terms.slope if family.n_predictors > 1 else sample.y - terms.mean
        return residuals * root(
            xp.broadcast_to(sample.weights, variance.shape) / xp.where(variance > 0, variance, np.inf)
        )


def orthonormal(columns: Array, weights: Array, magnitude: Array) -> tuple[Array, Array]:
    """The matrix that makes standard `columns` orthonormal under these weights, and which of its columns are not 0."""
    if namespace(columns) is np and (basis := _by_gram(columns, weights)) is not None:
        return basis, np.ones(len(basis), bool)
    total = weights.sum()
    singular, directions, kept = factorise(columns * root(weights / total)[:, None], magnitude)
    return (directions / singular).T / total**0.5, kept


def _by_gram(columns: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
    """Far quicker; None if it would lose a digit that matters."""
    weighted = columns if (weights == 1).all() else columns * root(weights)[:, None]
    if not np.isfinite(gram := weighted.T @ weighted).all():
        return None
    values, vectors = np.linalg.eigh(gram)
    return vectors / np.sqrt(values) if values[0] * MAX_GRAM_CONDITION > values[-1] else None


def _least_squares(sample: Sample, basis: np.ndarray) -> tuple[Solution, np.ndarray]:
    """And its linear predictor."""
    y, total = sample.y - sample.offset, sample.weights.sum()
    level = sample.weights @ y / total * sample.scaling.intercept
    coef = basis @ ((sample.weights * (y - level)) @ sample.columns @ basis)
    coef[0] += level
    fitted, zeros, ok = sample.columns @ coef, np.zeros((1, len(coef))), np.zeros(1, np.int32)
    objective = np.square(y - fitted)[None] @ sample.weights / (2 * total)
    return Solution(
        sample.scaling.to_user(coef[:, None]).T, objective, ok, ok + 1, zeros, zeros, None
    ), fitted + sample.offset


def _density(family: Quantile, sample: Sample, eta: Array) -> Array:
    """Of each response at its fitted quantile, by Powell's kernel with Hall and Sheather's bandwidth."""
    xp, tau, n, residuals = namespace(sample.y), family.tau, sample.size, sample.y - eta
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
