"""How well a distribution fits: its deviances and its likelihood."""

from typing import NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array, fresh
from jaxreg.fitting import eager, implicit
from jaxreg.inputs.route import Route
from jaxreg.models.families.base import GLM
from jaxreg.models.families.classical import Binomial, Gaussian
from jaxreg.models.families.negative_binomial import NegativeBinomial
from jaxreg.solvers.problem import Problem
from jaxreg.statistics.linearised import Linearised
from jaxreg.statistics.sample import Sample
from jaxreg.statistics.terms import terms_at


class Likelihood(NamedTuple):
    deviance: Array
    null_deviance: Array
    loglik: Array

    @classmethod
    def of(cls, near: Linearised, problem: Problem, route: Route) -> "Likelihood":
        xp, sample, family, weights = route.xp, near.sample, near.family, near.sample.weights
        if not isinstance(family, GLM):
            return cls(*[xp.asarray(np.nan, route.dtype)[()]] * 3)
        null = terms_at(family, _null_eta(sample, family, problem, route), sample.y)
        deviance, null_deviance = (2 * (weights * terms.loss).sum() for terms in (near.terms, null))
        # As in R, these two families' weights are precisions, and the others' count their rows again.
        counts = sample.counts if isinstance(family, Gaussian | Binomial) else weights
        dispersion = deviance / counts.sum() if family.dispersed else 1
        precision = xp.where(counts > 0, weights / xp.where(counts > 0, counts, 1), 1) / dispersion
        return cls(
            deviance, null_deviance, (counts * family.saturated(sample.y, precision)).sum() - deviance / dispersion / 2
        )


@jax.jit
def _eta(family: GLM, mean: Array) -> Array:
    return family.functions.eta(mean)


def _null_eta(sample: Sample, family: GLM, problem: Problem, route: Route) -> Array:
    """Of the model that keeps only the intercept and the offset."""
    xp, share, offset = route.xp, sample.weights / sample.weights.sum(), sample.offset
    if not problem.intercept:
        return offset
    if family.quadratic:
        return offset + (share * (sample.y - offset)).sum()
    if family.n_predictors == 1 and not route.traced and not offset.any():
        return offset + xp.asarray(_eta(*fresh((family, (share * sample.y).sum()))))
    # A short design of zeros takes the program that the fit itself compiled.
    short = route.on_host and problem.n_rows <= eager.MAX_PADDED_ROWS
    k = problem.n_columns if short else 1
    null = problem.replace(
        X=xp.zeros((1, problem.n_rows, k - 1), route.dtype), features=None, origin=None, descent=None
    )
    null = null.replace(start=xp.full((1, k * family.n_predictors), np.nan, route.dtype))
    if family.nuisance is not None:
        null = null.replace(family=NegativeBinomial((1 / family.nuisance)[None], family.link))
    solution = implicit.solve(null) if route.traced else eager.solve_one(null, lambda: None)
    intercepts = xp.where(solution.status == 0, solution.coef[0, ::k], np.nan)
    return offset + (intercepts[:, None] if family.n_predictors > 1 else intercepts)
