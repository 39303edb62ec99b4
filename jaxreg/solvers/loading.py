"""From a problem's arrays to the kind of `Rows` that its model needs."""

import jax.numpy as jnp

from jaxreg.arrays import Array
from jaxreg.linalg.products import Design
from jaxreg.solvers.classes import ClassRows
from jaxreg.solvers.firth import FirthRows
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.rows import Rows


def load_rows(problem: Problem, design: Design, blanked: Array | None = None) -> Rows:
    """The rows, where a bad value is NaN for the members that weight it and harmless for the others."""
    family, axis = problem.family, design.row_axis
    total = jnp.abs(problem.weights.sum(1))
    supported = family.along(1).in_support(problem.y)
    offset = problem.offset if family.n_predictors == 1 else jnp.moveaxis(problem.offset, 2, 0)
    usable = supported & (jnp.isfinite(offset) if offset.ndim == 2 else jnp.isfinite(offset).all(0))
    y, offset = jnp.where(supported, problem.y, family.typical_mean), jnp.where(jnp.isfinite(offset), offset, 0)
    parts = (y, problem.weights * (1 / total[:, None]), offset, usable)
    y, weights, offset, usable = (part.mT if axis == 0 else part for part in parts)

    spoilt = (weights < 0) | (~(usable if blanked is None else usable & ~blanked) & (weights != 0))
    # The NaN goes in whichever array is the members' own already.
    if weights.shape == spoilt.shape:
        weights = jnp.where(spoilt, jnp.nan, weights)
    else:
        y = jnp.where(spoilt, jnp.nan, y)

    if family.n_predictors > 1:
        free = jnp.full((1, problem.n_columns), True)
        if problem.l1 is not None:
            free &= (problem.l1[:, : problem.n_columns] == 0).all(0, keepdims=True)
        for bound in problem.bounds or ():
            free &= jnp.isinf(bound[:, : problem.n_columns]).all(0, keepdims=True)
        return ClassRows(family, design, y, weights, offset, free.T)
    if problem.firth:
        return FirthRows(family, design, y, weights, offset, 1 / total)
    return Rows(family, design, y, weights, offset)
