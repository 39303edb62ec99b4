"""A tile of problems as the solvers see it: in their own coordinates, with members on the last axis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.arrays import pytree, static
from jaxreg.linalg.inverse import diagonal, identity_like, invert
from jaxreg.linalg.products import SharedDesign, inner
from jaxreg.models.families import ANY, derivative
from jaxreg.solvers.basis import Scaling, is_intercept, shift_intercept
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.rows import Rows


class Response(NamedTuple):
    """What the fit with an intercept alone says about each member. All are (B,)."""

    level: Array  # taken out of y beforehand, so that a large mean costs least squares no digits
    eta: Array  # of the mean response
    intercept: Array  # a feasible start; not finite if the mean response is on the edge of its range
    curvature: Array  # the mean weight of a row in the Hessian
    skew: Array  # its derivative in eta, over its square
    spread: Array  # of the working response
    magnitude: Array  # its root mean square


@pytree
class Objective:
    rows: Rows
    l1: Array | None  # (k, B), on standard coefficients
    l2: Array | None
    intercept: bool = static()
    rotation: SharedDesign | None = None  # from the solver's coefficients to standard ones
    amplification: Array | float = 1.0  # of rounding errors, by that rotation
    pinned: Array | None = None  # (k, B): coordinates that are absent from the design, and stay at 0

    def standard(self, coef: Array) -> Array:
        return coef if self.rotation is None else self.rotation.times(coef)

    def penalty_change(self, standard: Array, move: Array) -> Array:
        """How much the penalty grows from `standard` to `standard + move`."""
        changes = [] if self.l1 is None else [self.l1 * (jnp.abs(standard + move) - jnp.abs(standard))]
        changes += [] if self.l2 is None else [self.l2 * move * (standard + move / 2)]
        return sum(changes[1:], changes[0]).sum(0) if changes else jnp.zeros(move.shape[1], move.dtype)

    def penalty(self, standard: Array) -> Array:
        return self.penalty_change(jnp.zeros_like(standard), standard)

    def better(self, coef: Array, other: Array) -> Array:
        """Whichever has the lower objective, for a tile of one."""
        both = jnp.hstack([coef, other])
        values = self.rows.value_and_gradient(both)[0] + self.penalty(self.standard(both))
        return jnp.where((values[1] < values[0]) | jnp.isnan(values[0]), other, coef)

    def ridge_gradient(self, standard: Array) -> Array:
        if self.l2 is None:
            return jnp.zeros((1, 1), standard.dtype)
        return self.l2 * standard if self.rotation is None else self.rotation.transposed_times(self.l2 * standard)

    def invert_hessian(self, rows: Rows, coef: Array) -> tuple[Array, Array]:
        """The inverse (k, k, B), in the dtype of `rows`, and an estimate (B,) of the condition number."""
        hessian = rows.hessian(coef)
        level = diagonal(hessian).max(0)
        if self.l2 is not None:
            ridge = identity_like(self.l2) * self.l2[None] if self.rotation is None else self.rotation.gram(self.l2)
            hessian += ridge.astype(hessian.dtype)
        if self.pinned is not None:
            level = jnp.where(level > 0, level, 1)
            hessian += identity_like(hessian) * jnp.where(self.pinned, level[None], 0)[None]
        inverse = invert(hessian)
        return inverse, (level * jnp.abs(diagonal(inverse)).max(0)).astype(self.rows.y.dtype)

    def measure(self, coef: Array, step: Array, response: Response) -> tuple[Array, Array]:
        """The size of a `step` to `coef`, relative to the largest standard coefficient; and that of `coef` itself."""
        limits = jnp.finfo(coef.dtype)
        standard = self.standard(coef)
        slopes = jnp.where(is_intercept(len(standard), self.intercept), 0, standard)
        reach = _largest(coef) + response.magnitude + limits.tiny / limits.eps**2
        scale = jnp.maximum(_largest(slopes), jnp.maximum(1e-3 * response.spread, limits.eps * reach))
        size = _largest(self.standard(step)) / scale
        if self.rotation is not None:  # the huge coefficients of near-collinear columns must not hide a step
            size = jnp.maximum(size, _largest(step) / reach)
        return size, reach / scale


def summarise(rows: Rows, share: Array, intercept: bool) -> tuple[Rows, Response]:
    """Describe the response. For least squares, also take out its offset, and its mean under the weights `share`."""
    family, axis = rows.family, rows.design.row_axis
    if family.quadratic:
        y = rows.y - rows.offset
        level = inner(share, y, axis) if intercept else jnp.zeros(1, y.dtype)
        rows = rows._replace(y=y - jnp.expand_dims(level, axis), offset=jnp.zeros((1, 1), y.dtype))
        mean, square = rows.averages(rows.y, jnp.square(rows.y))
        return rows, Response(
            level, mean, mean, jnp.ones_like(mean), jnp.zeros_like(mean), _root(square - mean * mean), _root(square)
        )

    shifts, counted = rows.offset, rows.weights > 0 if rows.weights.shape == rows.offset.shape else True
    if family.link == "log":
        top = jnp.where(counted, rows.offset, -jnp.inf).max(axis, keepdims=True)
        shifts = jnp.exp(jnp.minimum(rows.offset - top, 0))
    mean, square, shift = rows.averages(rows.y, jnp.square(rows.y), shifts)
    if family.eta_range != ANY:  # start inside the range on every row
        inward = 1 if family.eta_range[0] == 0 else -1
        shift = inward * jnp.where(rows.weights > 0, inward * rows.offset, jnp.inf).min(axis)
    elif family.link == "log":
        shift = jnp.log(shift) + top.squeeze(axis)
    eta, stretch = family.functions.eta(mean), jnp.abs(derivative(family.functions.eta, mean))
    spread, magnitude = stretch * _root(square - mean * mean), stretch * _root(square)
    curvature, rise = jax.jvp(lambda eta: family.curvature(eta, mean), (eta,), (jnp.ones_like(eta),))
    return rows, Response(
        jnp.zeros_like(mean), eta, eta - shift, curvature, rise / curvature / curvature, spread, magnitude
    )


def standard_penalties(problem: Problem, scaling: Scaling, spread: Array) -> tuple[Array | None, Array | None]:
    """The strengths (k, B) on standard coefficients, for columns whose standard deviations are `spread`."""
    unit = (spread if problem.standardize else 1) / scaling.scale
    l1 = None if problem.l1 is None else problem.l1.T * unit
    l2 = None if problem.l2 is None else problem.l2.T * unit * unit
    return l1, l2


def unpenalised(scaling: Scaling, l1: Array | None, l2: Array | None) -> Array:
    """A mask (k, B)."""
    return sum((part for part in (l1, l2) if part is not None), jnp.zeros_like(scaling.scale)) == 0


def cold_start(problem: Problem, response: Response) -> Array:
    """Standard coefficients (k, B), of which only the intercept is not zero."""
    return jnp.where(is_intercept(problem.n_coef, problem.intercept), response.intercept[None], 0)


def warm_start(problem: Problem, scaling: Scaling, response: Response) -> Array:
    """The start that was asked for, in standard coefficients, and the cold one where that is NaN."""
    start = scaling.from_user(problem.start.T)
    start = shift_intercept(start, -response.level) if problem.intercept else start
    return jnp.where(jnp.isfinite(start) & ~scaling.constant, start, cold_start(problem, response))


def _largest(values: Array) -> Array:
    return jnp.abs(values).max(0)


def _root(values: Array) -> Array:
    return jnp.sqrt(jnp.maximum(values, 0))
