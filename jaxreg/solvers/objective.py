"""A tile of problems as the Newton loop sees it: in the solver's coordinates, with members on the last axis."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg.linalg.products import Design
from jaxreg.models.families import ANY, Family, derivative
from jaxreg.solvers.basis import Scaling, is_intercept, shift_intercept
from jaxreg.solvers.problem import Problem


class Rows(NamedTuple):
    """The data. A row of weight 0 counts for nothing, whatever its loss."""

    family: Family
    design: Design
    y: Array  # (n, B)
    weights: Array  # (n, B)
    offset: Array  # (n, B)
    total: Array  # (B,), the sum of the weights

    def eta(self, coef: Array) -> Array:
        return self.design.times(coef.astype(self.y.dtype)) + self.offset

    def value(self, eta: Array) -> Array:
        return self._weigh(self.family.loss(eta, jnp.broadcast_to(self.y, eta.shape))).sum(0) / self.total

    def gradient(self, eta: Array) -> Array:
        slopes = self._weigh(self.family.slope(eta, jnp.broadcast_to(self.y, eta.shape)))
        return self.design.transposed_times(slopes) / self.total[None]

    def curvatures(self, eta: Array) -> Array:
        """The rows' weights in the Hessian, times `total`. For least squares they are shared if the weights are."""
        if self.family.quadratic:
            return self.weights
        return self._weigh(self.family.curvature(eta, jnp.broadcast_to(self.y, eta.shape)))

    def reaches_edge(self, eta: Array) -> Array:
        """Whether any row's mean is on or beyond the edge of its range."""
        low, high = self.family.eta_range
        eta = jnp.where(self.weights == 0, jnp.nan, eta)
        margin = 8 * jnp.finfo(eta.dtype).eps ** 0.65 * jnp.nanmax(jnp.abs(eta), 0, keepdims=True)
        return ((eta <= low + margin) | (eta >= high - margin)).any(0)

    def _weigh(self, values: Array) -> Array:
        return jnp.where(self.weights == 0, 0, self.weights * values)


class Objective(NamedTuple):
    rows: Rows
    l1: Array | None  # (k, B), on standard coefficients
    l2: Array | None
    rotation: Design | None  # from the solver's coefficients to standard ones
    amplification: Array  # of rounding errors by that rotation

    def standard(self, coef: Array) -> Array:
        return coef if self.rotation is None else self.rotation.times(coef)

    def penalty_change(self, standard: Array, move: Array) -> Array:
        """How much the penalty grows from `standard` to `standard + move`, free of cancellation."""
        change = jnp.zeros_like(move)
        if self.l1 is not None:
            change += self.l1 * (jnp.abs(standard + move) - jnp.abs(standard))
        if self.l2 is not None:
            change += self.l2 * move * (standard + move / 2)
        return change.sum(0)

    def penalty(self, standard: Array) -> Array:
        return self.penalty_change(jnp.zeros_like(standard), standard)


class Response(NamedTuple):
    """What the fit with an intercept alone says about each member. All are (B,)."""

    level: Array  # taken out of y beforehand, so that a large mean costs least squares no digits
    intercept: Array  # a feasible start; not finite if the mean response is on the edge of its range
    spread: Array  # of the working response
    magnitude: Array  # likewise, but about zero


def summarise(rows: Rows, intercept: bool) -> tuple[Rows, Response]:
    """Describe the response, and centre it if the fit is least squares."""
    family = rows.family

    def average(values: Array) -> Array:
        return (rows.weights * values).sum(0) / rows.total

    y = rows.y - rows.offset if family.quadratic else rows.y
    mean = average(y)
    spread = jnp.sqrt(average(jnp.square(y - mean[None])))
    zero = jnp.zeros_like(mean)
    if family.quadratic:
        level = mean if intercept else zero
        centred = rows._replace(y=y - level[None], offset=jnp.zeros((1, 1), y.dtype))
        return centred, Response(level, zero, spread, spread + jnp.abs(mean - level))

    low, _ = family.eta_range
    if family.eta_range != ANY:  # start inside the range on every row
        inward = 1 if low == 0 else -1
        offset = inward * jnp.where(rows.weights > 0, inward * rows.offset, jnp.inf).min(0)
    elif family.link == "log":
        offset = jnp.log(average(jnp.exp(rows.offset)))
    else:
        offset = average(rows.offset)
    stretch = jnp.abs(derivative(family.functions.eta, mean))
    start = family.functions.eta(mean) - offset
    return rows, Response(zero, start, stretch * spread, stretch * (spread + jnp.abs(mean)))


def standard_penalties(problem: Problem, scaling: Scaling, spread: Array) -> tuple[Array | None, Array | None]:
    """The strengths (k, B) on standard coefficients, for columns whose standard deviations are `spread`."""
    unit = (spread if problem.standardize else 1) / scaling.scale
    l1 = None if problem.l1 is None else problem.l1.T * unit
    l2 = None if problem.l2 is None else problem.l2.T * unit * unit
    return l1, l2


def cold_start(problem: Problem, response: Response) -> Array:
    """Standard coefficients (k, B), of which only the intercept is not zero."""
    return jnp.where(is_intercept(problem.n_coef, problem.intercept), response.intercept[None], 0)


def warm_start(problem: Problem, scaling: Scaling, response: Response) -> Array:
    """The start that was asked for, in standard coefficients, and the cold one where that is NaN."""
    start = scaling.from_user(problem.start.T)
    start = shift_intercept(start, -response.level) if problem.intercept else start
    return jnp.where(jnp.isfinite(start), start, cold_start(problem, response))
