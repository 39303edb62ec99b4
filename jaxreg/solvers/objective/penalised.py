"""A tile of problems as the solvers see it: in their own coordinates, with members on the last axis."""

import dataclasses
import functools
import math

import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float
from jaxreg.design import SharedDesign
from jaxreg.design.scaling import Scaling, is_intercept, shift_intercept
from jaxreg.linalg.inverse import diagonal, identity_like, invert
from jaxreg.solvers import exponents
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.group_lasso import GroupPenalty
from jaxreg.solvers.objective.null_model import NullModel
from jaxreg.solvers.objective.separable import Separable
from jaxreg.solvers.problem import Problem


@dataclasses.dataclass(frozen=True)
class Objective:
    problem: Problem
    datafit: Datafit
    l1: Float[Array, " k #B"] | None  # on standard coefficients
    l2: Float[Array, " k #B"] | None
    bounds: tuple[Float[Array, " k #B"], Float[Array, " k #B"]] | None = None
    rotation: SharedDesign | None = None  # from the solver's coefficients to standard ones
    amplification: Array | float = 1.0  # of rounding errors, by that rotation
    pinned: Bool[Array, " k #B"] | None = None  # coordinates that are absent from the design, and stay at 0
    row_length: Float[Array, "#B"] | float | None = None  # a bound on the norms of the design's rows, if one is known

    @property
    def term(self) -> Separable | GroupPenalty:
        """This is the penalty as a proximal method needs it."""
        none, groups = xp.zeros((1, 1), self.problem.dtype), self.problem.groups
        l1, l2 = (none if strength is None else strength for strength in (self.l1, self.l2))
        return Separable(l1, l2, self.bounds) if groups is None else GroupPenalty(l1, np.array(groups, np.int32))

    @functools.cached_property
    def _intercepts(self) -> Array:
        return intercepts(self.problem)

    def standard(self, coef: Array) -> Array:
        return coef if self.rotation is None else self.rotation.matvec(coef)

    def penalty_change(self, standard: Array, move: Array) -> Array:
        """Return how much the penalty grows from `standard` to `standard + move`."""
        changes = [] if self.l1 is None else [self.l1 * (xp.abs(standard + move) - xp.abs(standard))]
        if self.problem.groups is not None and isinstance(term := self.term, GroupPenalty):
            changes = [term.change(standard, move)]
        changes = changes + ([] if self.l2 is None else [self.l2 * move * (standard + move / 2)])
        return sum(changes[1:], changes[0]).sum(0) if changes else xp.zeros(move.shape[1], move.dtype)

    def penalty(self, standard: Array) -> Array:
        return penalty_value(standard, self.l1, self.l2, self.problem.groups)

    def penalty_slope(self, coef: Array, step: Array) -> Array:
        standard, move = self.standard(coef), self.standard(step)
        if self.l1 is None:
            return (self.ridge_gradient(standard) * step).sum(0)
        return self.term.slope(standard, move).sum(0)

    def better(self, coef: Array, other: Array) -> Array:
        """Return whichever has the lower objective, for a tile of one."""
        both = xp.hstack([coef, other])
        values = self.datafit.value(both) + self.penalty(self.standard(both))
        return xp.where((values[1] < values[0]) | xp.isnan(values[0]), other, coef)

    def ridge_curvature(self, step: Array) -> Array | float:
        """Return the ridge term's second derivative along `step`."""
        return 0.0 if self.l2 is None else (self.l2 * xp.square(self.standard(step))).sum(0)

    def ridge_gradient(self, standard: Array) -> Array:
        if self.l2 is None:
            return xp.zeros((1, 1), standard.dtype)
        return self.l2 * standard if self.rotation is None else self.rotation.rmatvec(self.l2 * standard)

    def completed(self, hessian: Float[Array, "k k B"]) -> Float[Array, "k k B"]:
        """Add the ridge term to the loss's `hessian`, and a diagonal for the pinned coordinates."""
        level = diagonal(hessian).max(0)
        if self.l2 is not None:
            ridge = identity_like(self.l2) * self.l2[None] if self.rotation is None else self.rotation.gram(self.l2)
            hessian = hessian + ridge.astype(hessian.dtype)
        if self.pinned is not None:
            pins = xp.where(self.pinned, xp.where(level > 0, level, 1)[None], 0)
            hessian = hessian + identity_like(hessian) * pins[None]
        return hessian

    def condition(self, hessian: Array, inverse: Array) -> Array:
        """Estimate the condition number, as infinite where rows are so far down a tail that slopes may underflow."""
        limits, weakest = xp.finfo(inverse.dtype), xp.abs(diagonal(inverse)).max(0)
        tailed = math.isfinite(self.datafit.family.functions.asymptotes[0])
        return xp.where((weakest > limits.eps / limits.tiny) & tailed, xp.inf, diagonal(hessian).max(0) * weakest)

    def invert_hessian(self, datafit: Datafit, coef: Array) -> tuple[Float[Array, "k k B"], Float[Array, " B"]]:
        """Return the inverse Hessian in the dtype of `datafit`, and an estimate of its condition number."""

        def attempt(clipped: Array | None) -> tuple[Array, Array]:
            hessian = datafit.hessian(coef, clipped)
            inverse = invert(self.completed(hessian))
            return inverse, self.condition(hessian, inverse).astype(coef.dtype)

        if not datafit.family.indefinite:
            return attempt(None)

        # The true Hessian converges faster where it is soundly positive. As a loop, the two tries compile once.
        def unreliable(condition: Array) -> Array:
            eps = float(xp.finfo(datafit.y.dtype).eps)
            return ~((condition > 0) & (condition < eps**exponents.MAX_UNCLIPPED_CONDITION))

        def unfinished(state: tuple[Array, Array, Array]) -> Array:
            _, condition, tries = state
            return (tries == 0) | ((tries == 1) & (unreliable(condition) & xp.isfinite(coef[0])).any())

        state = (xp.zeros((len(coef), *coef.shape), datafit.y.dtype), xp.ones_like(coef[0]), xp.int32(0))
        return xp.while_loop(unfinished, lambda state: (*attempt(unreliable(state[1])), state[2] + 1), state)[:2]

    def scales(self, coef: Array, null: NullModel) -> tuple[Array, Array]:
        """Return the scale of accuracy, which is mostly the largest standard coefficient, and that of rounding."""
        limits = xp.finfo(coef.dtype)
        slopes = xp.where(self._intercepts, 0, self.standard(coef))
        reach = _largest(coef) + null.magnitude + limits.tiny / limits.eps**2
        return xp.maximum(_largest(slopes), xp.maximum(1e-3 * null.spread, limits.eps * reach)), reach

    def measure(self, coef: Array, step: Array, null: NullModel) -> tuple[Array, Array]:
        """Return the sizes of a `step` to `coef` and of `coef` itself, over the largest standard coefficient."""
        scale, reach = self.scales(coef, null)
        size = _largest(self.standard(step)) / scale
        if self.rotation is not None:  # the huge coefficients of near-collinear columns must not hide a step
            size = xp.maximum(size, _largest(step) / reach)
        return size, reach / scale

    def shift(self, coef: Array, step: Array, null: NullModel) -> Array:
        """Return the most that a `step` moves any row's eta, in units over which a curvature can change much.

        Where the rows' lengths are bounded, so is the shift, and that saves a pass over them.
        """
        family = self.datafit.family
        if family.quadratic:
            return xp.zeros_like(step[0])
        unit = null.magnitude if family.robust else xp.minimum(null.magnitude, 1)
        unit = xp.where(unit > 0, unit, 1)
        if self.row_length is None or family.edges:
            return self.datafit.shift(coef, step, unit)
        return self.row_length * xp.sqrt(xp.square(step).sum(0)) / unit


def penalty_value(standard: Array, l1: Array | None, l2: Array | None, groups: tuple[int, ...] | None = None) -> Array:
    """Return each member's penalty, in a form whose derivative at a kink is 0."""
    terms = [] if l2 is None else [l2 * standard * standard / 2]
    if l1 is not None and groups is not None:
        terms.append(GroupPenalty(l1, np.array(groups, np.int32)).terms(standard))
    elif l1 is not None:
        terms.append(l1 * xp.sign(standard) * standard)
    return sum(terms[1:], terms[0]).sum(0) if terms else xp.zeros(standard.shape[1], standard.dtype)


def intercepts(problem: Problem) -> Bool[Array, "k 1"]:
    return problem.per_class(is_intercept(problem.n_columns, problem.intercept))


def standard_penalties(problem: Problem, scaling: Scaling, spread: Array) -> tuple[Array | None, Array | None]:
    """Return the strengths (k, B) on standard coefficients, for columns whose standard deviations are `spread`."""
    unit = problem.per_class((spread if problem.standardize else 1) / scaling.scale)
    l1 = None if problem.l1 is None else problem.l1.T * unit
    l2 = None if problem.l2 is None else problem.l2.T * unit * unit
    return l1, l2


def standard_bounds(problem: Problem, scaling: Scaling) -> tuple[Array, Array] | None:
    """A constant column's coefficient is held as near to 0 as its bounds allow."""
    if problem.bounds is None:
        return None
    low, high = (bound.T * problem.per_class(scaling.scale) for bound in problem.bounds)
    constant = problem.per_class(scaling.constant)
    nearest = xp.clip(xp.zeros_like(low), low, high)
    return xp.where(constant, nearest, low), xp.where(constant, nearest, high)


def onto_bounds(problem: Problem, scaling: Scaling, coef: Array) -> Array:
    """Put the user's `coef` exactly on any bound that they are within rounding of."""
    if problem.bounds is None:
        return coef
    low, high = (bound.T for bound in problem.bounds)
    if (n_classes := problem.family.n_predictors) > 1:  # an unpenalised column's sum is as near to 0 as they allow
        own, below, above = (part.reshape(n_classes, problem.n_columns, -1) for part in (coef, low, high))
        shift = xp.clip(-own.mean(0), (below - own).max(0), (above - own).min(0))
        coef = coef + xp.where(problem.l1 is None or problem.l1.T == 0, problem.per_class(shift), 0)
    scale = problem.per_class(scaling.scale)
    rounding = 16 * xp.finfo(coef.dtype).eps * _largest(xp.where(intercepts(problem), 0, coef * scale))[None] / scale
    return xp.where(coef <= low + rounding, low, xp.where(coef >= high - rounding, high, coef))


def unpenalised(problem: Problem, l1: Array | None, l2: Array | None) -> Bool[Array, " k #B"]:
    return sum((part for part in (l1, l2) if part is not None), xp.zeros((problem.n_coef, 1), problem.dtype)) == 0


def cold_start(problem: Problem, scaling: Scaling, null: NullModel) -> Float[Array, "k B"]:
    """Return standard coefficients of which only the intercepts are not zero, unless bounds say so."""
    intercept = xp.repeat(xp.atleast_2d(null.intercept), problem.n_columns, 0)
    return _feasible(problem, scaling, xp.where(intercepts(problem), intercept, 0))


def warm_start(problem: Problem, scaling: Scaling, null: NullModel) -> Float[Array, "k B"]:
    """Return the start that was asked for in standard coefficients, and the cold one where that is NaN."""
    start = with_level(problem, scaling.from_user(problem.start.T), -null.level)
    given = xp.isfinite(start) & ~problem.per_class(scaling.constant)
    return xp.where(given, _feasible(problem, scaling, start), cold_start(problem, scaling, null))


def with_level(problem: Problem, coef: Array, level: Array) -> Array:
    """Put the level that was taken out of y back in the intercept."""
    return shift_intercept(coef, level) if problem.intercept else coef


def _feasible(problem: Problem, scaling: Scaling, standard: Array) -> Array:
    bounds = standard_bounds(problem, scaling)
    return standard if bounds is None else xp.clip(standard, *bounds)


def _largest(values: Array) -> Array:
    return xp.abs(values).max(0)
