"""How well a distribution fits: its deviances and its likelihood."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array, Float, is_traced, masked, namespace
from jaxreg.fitting.result import Fit
from jaxreg.linalg.products import einsum
from jaxreg.models.families.base import GLM
from jaxreg.models.families.classical import Binomial, Gaussian
from jaxreg.models.families.negative_binomial import NegativeBinomial
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.solvers.weighted_design import WeightedDesign
from jaxreg.statistics.linearised import Linearised
from jaxreg.statistics.terms import losses_at


class Likelihood(NamedTuple):
    deviance: Float[Array, "*B"]
    null_deviance: Float[Array, "*B"]
    loglik: Float[Array, "*B"]

    @classmethod
    def of(cls, near: Linearised, intercepts: Array | None) -> "Likelihood":
        """Measure a fit, given the `intercepts` that `null_intercepts` found."""
        xp, sample, family, weights = namespace(near.eta), near.sample, near.family, near.sample.weights
        if not isinstance(family, GLM):
            return cls(*[np.nan * near.rank] * 3)
        numbers = jax.tree.map(lambda leaf: leaf[:, 0], family) if sample.y.ndim > 1 else family
        null = losses_at(numbers, _null_eta(sample, numbers, intercepts) + xp.zeros_like(near.eta), sample.y)
        deviance, null_deviance = (2 * (weights * losses).sum(-1) for losses in (near.terms.loss, null))
        if family.quadratic:  # only the weights differ from row to row
            levels = (sample.counts * family.saturated(sample.y, _unit_weights(weights, sample.counts))).sum(-1)
            return cls(deviance, null_deviance, levels - sample.size * (xp.log(deviance / sample.size) + 1) / 2)
        # As in R, these two families' weights are precisions, and the others' count their rows again.
        counts = sample.counts if isinstance(family, Gaussian | Binomial) else weights
        dispersion = deviance / counts.sum(-1) if family.dispersed else xp.ones((1,) * deviance.ndim, deviance.dtype)
        saturated = family.saturated(sample.y, _unit_weights(weights, counts) / dispersion[..., None])
        return cls(deviance, null_deviance, (counts * saturated).sum(-1) - deviance / dispersion / 2)


def null_intercepts(problem: Problem, fit: Fit, solve: Callable[[Problem], Solution]) -> Array | None:
    """Fit the model that keeps only the intercept and the offset. Return None if a closed form does as well."""
    xp, family = namespace(problem.start), fit.family
    plain = family.n_predictors == 1 and not is_traced(problem.offset) and not problem.offset.any()
    if not isinstance(family, GLM) or not problem.intercept or family.quadratic or plain:
        return None
    zeros = xp.zeros((1, problem.n_rows, 0), problem.dtype)
    start = xp.full((1, family.n_predictors), np.nan, problem.dtype)
    null = problem.replace(X=zeros, features=None, origin=None, descent=None, start=start, firth=False)
    if family.nuisance is not None:
        null = null.replace(family=NegativeBinomial(1 / xp.nan_to_num(family.nuisance).reshape(-1), family.link))
    solution = solve(null)
    intercepts = masked(solution.status == 0, solution.coef)
    return xp.broadcast_to(intercepts, (fit.status.size, family.n_predictors)).reshape(*fit.status.shape, -1)


def _null_eta(sample: WeightedDesign, family: GLM, intercepts: Array | None) -> Array:
    xp, offset = namespace(sample.y), sample.offset
    if intercepts is not None:
        return offset + (xp.moveaxis(intercepts, -1, 0)[..., None] if family.n_predictors > 1 else intercepts)
    if not sample.scaling.intercept:
        return offset
    mean = (einsum("...n,...n->...", sample.weights, sample.y - offset) / sample.weights.sum(-1))[..., None]
    return offset + (mean if family.quadratic else family.eta_of(mean))


def _unit_weights(weights: Array, counts: Array) -> Array:
    """Return the weight of one observation in each row. If all are 1, the family is spared a pass over them."""
    xp = namespace(weights)
    if weights is counts or (xp is np and np.array_equal(weights, counts)):
        return xp.ones((1,) * weights.ndim, weights.dtype)
    return xp.where(counts > 0, weights / xp.where(counts > 0, counts, 1), 1)
