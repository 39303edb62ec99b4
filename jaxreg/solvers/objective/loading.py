"""From a problem's arrays to the kind of `Datafit` that its model needs."""

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool
from jaxreg.design import Design
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.firth import FirthDatafit
from jaxreg.solvers.objective.multinomial import MultinomialDatafit
from jaxreg.solvers.problem import Problem


def load_datafit(problem: Problem, design: Design, blanked: Array | None = None) -> Datafit:
    """Load the data, so that a bad value is NaN for the members that weight it and harmless for the others."""
    datafit, valid = harmless_datafit(problem, design)
    valid = valid if blanked is None else valid & ~blanked
    if xp.surely(valid) and datafit.weights.min() >= 0:
        return datafit
    spoilt = (datafit.weights < 0) | (~valid & (datafit.weights != 0))
    # The NaN goes in whichever array is the members' own already.
    if datafit.weights.shape == spoilt.shape:
        return datafit.replace(weights=xp.where(spoilt, xp.nan, datafit.weights))
    return datafit.replace(y=xp.where(spoilt, xp.nan, datafit.y))


def harmless_datafit(problem: Problem, design: Design, counted: Array | None = None) -> tuple[Datafit, Array]:
    """Load the data with stand-ins for a bad response or offset, and mark the rows that needed none.

    Weights outside `counted`, which has the rows' layout, do not even reach the total.
    """
    family, axis = problem.family, design.row_axis
    supported = family.along(1).in_support(problem.y)
    offset = problem.offset if family.n_predictors == 1 else xp.moveaxis(problem.offset, 2, 0)
    valid = supported & (xp.isfinite(offset) if offset.ndim == 2 else xp.isfinite(offset).all(0))
    y = problem.y
    if not xp.surely(valid):
        y, offset = xp.where(supported, y, family.typical_mean), xp.where(xp.isfinite(offset), offset, 0)
    y, weights, offset, valid = (part.mT if axis == 0 else part for part in (y, problem.weights, offset, valid))
    offset = offset[..., :1, :1] if xp.surely(offset == 0) else offset
    weights = weights if counted is None else xp.where(counted, weights, 0)
    total = xp.abs(problem.weights.sum(1) if counted is None else weights.sum(axis))
    weights = weights * xp.expand_dims(1 / total, axis)

    if family.n_predictors > 1:
        return MultinomialDatafit(family, design, y, weights, offset, _centred(problem)), valid
    if problem.firth:
        return FirthDatafit(family, design, y, weights, offset, 1 / total), valid
    return Datafit(family, design, y, weights, offset), valid


def _centred(problem: Problem) -> Bool[Array, "#k #B"]:
    """Mark the columns on which no lasso term or bound decides the classes' sum."""
    k = problem.n_columns
    # Without a proximal term, one value stands for all columns, since a wide design is rotated into fewer of them.
    free = xp.full((1, k if problem.proximal else 1), True)
    if problem.l1 is not None:
        free = free & (problem.l1[:, :k] == 0)
    for bound in problem.bounds or ():
        free = free & xp.isinf(bound[:, :k])
    return free.T
