"""A fit as the weighted least-squares problem that it is near its optimum, in orthonormal columns.

The shapes given are one fit's. A tile's members are on a further leading axis, which follows that of any classes.
"""

import dataclasses
import functools

import numpy as np

from jaxreg.arrays import Array, Bool, Float, is_traced, masked, namespace, with_rank
from jaxreg.fitting.result import Fit
from jaxreg.fitting.verbs import fit_one
from jaxreg.inputs.data import Data
from jaxreg.inputs.mode import Mode
from jaxreg.inputs.schema import Schema
from jaxreg.linalg.products import dot, einsum
from jaxreg.linalg.roots import held, root
from jaxreg.models.families.base import GLM, Family
from jaxreg.models.families.classical import Binomial, Poisson
from jaxreg.models.families.robust import Huber, Quantile
from jaxreg.solvers.normal_equations import least_squares, orthonormal
from jaxreg.solvers.plan import is_direct
from jaxreg.solvers.problem import Problem, Status
from jaxreg.solvers.weighted_design import WeightedDesign
from jaxreg.statistics.density import density
from jaxreg.statistics.terms import Terms, terms_at


@dataclasses.dataclass(frozen=True)
class Linearised:
    """A fit and its rows. The product `basis @ basis.T` inverts the information, in standard coefficients."""

    fit: Fit
    family: Family  # ready for arrays of rows, and with harmless numbers where a fit failed
    sample: WeightedDesign
    eta: Float[Array, "... n"]
    terms: Terms
    working: Float[Array, "... n"]  # the rows' weights in the information
    columns: Float[Array, "... n k"]  # with one more for a scale that is estimated
    full_basis: Float[Array, "... k r"]  # with a column of zeros for each direction that the data leave open
    rank: Array

    @classmethod
    def of(cls, problem: Problem, data: Data, schema: Schema, mode: Mode, *, repeats: bool = False) -> "Linearised":
        """Fit one problem."""
        if not (is_direct(problem) and problem.weights.any()):
            return cls.at(fit_one(problem, data, schema, mode), WeightedDesign.of(problem, repeats=repeats))
        sample = WeightedDesign.of(problem, repeats=repeats)
        solution, eta, basis = least_squares(sample)
        if solution.status[0]:
            return cls.at(fit_one(problem, data, schema, mode), sample)
        return cls.direct(Fit.from_solution(solution, problem, schema, 0), sample, eta, basis)

    @classmethod
    def direct(cls, fit: Fit, sample: WeightedDesign, eta: Array, basis: Array) -> "Linearised":
        """Linearise a fit from what `least_squares` found."""
        terms = terms_at(fit.family, eta, sample.y)
        rank = basis.any(-2).sum(-1, dtype=float)
        return cls(fit, fit.family, sample, eta, terms, sample.weights, sample.columns, basis, rank)

    @classmethod
    def at(cls, fit: Fit, sample: WeightedDesign, max_rank: int | None = None) -> "Linearised":
        """Linearise a fit. A separated one is taken at its limit, and with the rank that its design has."""
        xp, columns, tile = namespace(sample.y), sample.columns, fit.status.ndim > 0
        separated, eta = fit.status == Status.SEPARATED.value, eta_of(fit, sample)
        terms = terms_at(family := family_of(fit), eta, sample.y)
        family = family.along(1) if tile else family
        working = terms.information
        if isinstance(family, Quantile):
            terms = terms._replace(slope=xp.where(apart := are_apart(terms), terms.slope, 0))
            working = density(xp.asarray(family.tau, eta.dtype), sample, eta, apart)
        elif not isinstance(family, GLM):  # Rows on which the loss is linear may be all that a column has.
            secant = abs(terms.slope) / xp.where(eta == sample.y, 1, abs(eta - sample.y))
            working = xp.where(working > 0, working, float(np.finfo(eta.dtype).eps) ** 0.5 * secant)
        n_classes = family.n_predictors
        scaled = isinstance(family, Huber) and family.estimates
        chances = terms.mean
        if is_traced(separated) or separated.any():
            even = with_rank(separated[..., None], working.ndim)
            working, chances = (xp.where(even, 1 / n_classes, each) for each in (working, chances))
        working = working * with_rank(sample.weights, working.ndim)
        magnitude = sample.magnitude
        stacked, weights = columns, working
        if n_classes > 1:  # the information is the variance, over the classes, of each class's copy of the row
            columns = class_columns(chances, columns)
            stacked = xp.concatenate(list(columns), axis=-2)
            weights = xp.concatenate(list(working), axis=-1)
            magnitude = xp.concatenate([magnitude] * n_classes, axis=-2)
        elif scaled:  # the scale enters the Hessian as one more column would
            columns = xp.broadcast_to(columns, (*eta.shape, columns.shape[-1]))
            stacked = columns = xp.concatenate([columns, -terms.slope[..., None]], axis=-1)
            magnitude = xp.concatenate([magnitude, 0 * magnitude[..., :1, :]], axis=-2)
        basis, kept = orthonormal(stacked, weights, magnitude, max_rank)
        return cls(fit, family, sample, eta, terms, working, columns, basis, kept.sum(-1).astype(eta.dtype) - scaled)

    @property
    def basis(self) -> Array:
        return self.full_basis[..., : len(self.fit.all_names), :]

    @property
    def repeats(self) -> Array:
        """The number of observations in each row, with 1 in place of 0 so that it can divide."""
        return namespace(self.eta).where(self.sample.counts > 0, self.sample.counts, 1)

    @functools.cached_property
    def design(self) -> Float[Array, "... n r"]:
        """The columns in the basis."""
        return dot(self.columns, self.full_basis)

    @functools.cached_property
    def leverage(self) -> Array:
        squares = einsum("...r,...r->...", self.design, self.design)
        return self.over_classes(self.working * squares)

    @property
    def scores(self) -> Float[Array, "... n r"]:
        """Each row's gradient in the basis, at weight 1."""
        scores, rest = self.over_classes(self.terms.slope[..., None] * self.design), self.scale_scores
        return scores if rest is None else scores + rest

    @property
    def scale_scores(self) -> Array | None:
        """The rest of an estimated scale's gradient: that is `(1 - slope**2) / 2`, and its column gives `-slope**2`."""
        if self.full_basis.shape == self.basis.shape:
            return None
        return ((1 + self.terms.slope**2) / 2)[..., None] * self.full_basis[..., -1:, :]

    @functools.cached_property
    def whitened(self) -> Array:
        """The `stacked` design times the roots of the working weights, which is orthonormal. A failed fit's is 0."""
        xp, columns = namespace(self.design), self.stacked(self.design * root(self.working)[..., None])
        finite = xp.square(held(columns)).sum((-2, -1)) <= 2 * columns.shape[-1]
        return columns if xp is np and finite.all() else masked(finite, columns, 0)

    @functools.cached_property
    def variances(self) -> Array:
        """The variances of the whitened responses, as small-sample corrections assume them.

        A GLM's weights are precisions. Those of least squares and of other losses are taken to be sampling weights.
        """
        xp, weights = namespace(self.eta), self.sample.weights
        if isinstance(self.family, GLM) and not self.family.quadratic:
            return (weights > 0).astype(weights.dtype)
        each = weights / self.repeats
        each = each / held(each).max(-1, keepdims=True)
        return xp.where(each > 0, each, 0)

    @property
    def canonical(self) -> bool:
        """Whether the information that the basis inverts is known to be the observed."""
        family = self.family
        usual = "logit" if isinstance(family, Binomial) else "log" if isinstance(family, Poisson) else None
        return not isinstance(family, GLM) or family.quadratic or family.n_predictors > 1 or family.link == usual

    def stacked(self, values: Array) -> Array:
        """Lay out a multinomial's `values` (n, p) or (classes, n, p) with the rows of one class after another's."""
        if (count := self.family.n_predictors) == 1:
            return values
        classes = list(values) if values.ndim > self.eta.ndim else [values] * count
        return namespace(values).concatenate(classes, axis=-2)

    def over_classes(self, values: Array) -> Array:
        return values.sum(0) if self.family.n_predictors > 1 else values

    def rounding(self, squares: Array) -> Array:
        """Return the sum of squared Pearson residuals that rounding explains if the fit is exact, and otherwise 0."""
        xp, eta, eps = namespace(self.eta), self.eta, float(np.finfo(self.eta.dtype).eps)
        working, total = self.working, self.working.sum(-1)
        size = (working * eta * eta).sum(-1) + (0 if self.family.link == "identity" else total)
        if not is_traced(squares) and not (squares <= eps**1.4 * size).any():
            return xp.zeros_like(squares)
        centred = eta - ((working * eta).sum(-1) / total)[..., None]
        noise = (16 * eps) ** 2 * size + eps**1.6 * (working * centred * centred).sum(-1)
        return xp.where(squares <= noise, noise, 0)

    def pearson(self) -> Array:
        """Return the residuals in units of their standard deviation at dispersion 1."""
        xp, family, sample, terms = namespace(self.working), self.family, self.sample, self.terms
        assert isinstance(family, GLM)
        if family.quadratic:
            return -terms.slope * root(sample.weights)
        variance = terms.mean if family.n_predictors > 1 else family.unit_variance(terms.mean)
        residuals = -terms.slope if family.n_predictors > 1 else sample.y - terms.mean
        return residuals * root(with_rank(sample.weights, variance.ndim) / xp.where(variance > 0, variance, np.inf))


def family_of(fit: Fit) -> Family:
    """Return the family with the number that the fit estimated, or with a harmless one if it failed."""
    family = fit.family
    return family.given(namespace(family.nuisance).nan_to_num(family.nuisance)) if family.estimates else family


def are_apart(terms: Terms) -> Bool[Array, "... n"]:
    """Mark the rows that a quantile fit does not pass through. Rounding must not decide the side of the others."""
    return terms.loss > float(np.finfo(terms.loss.dtype).eps) ** 0.5 * terms.loss.mean(-1, keepdims=True)


def eta_of(fit: Fit, sample: WeightedDesign) -> Array:
    """Return the linear predictor. It is far out where a separated fit runs off, and the offset if a fit failed."""
    xp, own, batch = namespace(sample.y), fit.centred or fit, fit.status.shape

    def times(params: Array) -> Array:
        standard = sample.from_user(params.reshape(*batch, -1, 1)).reshape(*batch, -1, sample.columns.shape[-1])
        if batch and len(sample.columns) == 1:
            eta = dot(standard.reshape(-1, standard.shape[-1]), sample.columns[0].T).reshape(*standard.shape[:2], -1)
        else:
            eta = dot(standard, sample.columns.mT)
        return xp.moveaxis(eta, -2, 0) if fit.family.n_predictors > 1 else eta[..., 0, :]

    separated = fit.status == Status.SEPARATED.value
    eta = times(masked(fit.ok | separated, fit.last if fit.centred is None else fit.centred.params, 0)) + sample.offset
    if is_traced(separated) or separated.any():
        push = times(masked(separated, own.direction, 0))
        longest = xp.abs(push).max((0, -1) if fit.family.n_predictors > 1 else -1, keepdims=True)
        eta += push * (float(np.finfo(eta.dtype).eps) ** -0.375 / xp.where(longest > 0, longest, 1))
    return eta


def class_contrasts(chances: Float[Array, "classes ... n"]) -> Float[Array, "classes ... n classes"]:
    """Return the slopes of each class's log-probability in each linear predictor."""
    xp, count = namespace(chances), len(chances)
    own = xp.eye(count, dtype=chances.dtype).reshape(count, *(1,) * (chances.ndim - 1), count)
    return own - xp.moveaxis(chances, 0, -1)[None]


def class_columns(chances: Array, columns: Float[Array, "... n k"]) -> Float[Array, "classes ... n classes*k"]:
    """Return the slopes of each class's log-probability in the coefficients of all the classes."""
    shifted = class_contrasts(chances)
    return (shifted[..., None] * columns[None, ..., None, :]).reshape(*shifted.shape[:-1], -1)
