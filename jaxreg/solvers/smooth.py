"""Newton steps for a smooth objective. For least squares the first is exact, and any more refine it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg.linalg.inverse import diagonal, identity_like, invert
from jaxreg.linalg.products import apply
from jaxreg.solvers.newton import Point, Proposal
from jaxreg.solvers.objective import Objective, Rows

MAX_DRIFT = 5.0
SLOW_RATE = 0.15


class Inverse(NamedTuple):
    matrix: Array  # (k, k, B)
    condition: Array  # (B,)
    drift: Array  # (B,): how far the coefficients have gone since the Hessian was taken


class NewtonStepper(NamedTuple):
    """
    Attributes:
        rows: The data that Hessians are taken from, which may be the float32 copy.
        row_length: A bound on the design's row norms, or None to take a new Hessian at every step.
        pinned: Coordinates (k,) that are absent from the design and stay at 0.
    """

    objective: Objective
    rows: Rows
    shape: tuple[int, int]
    row_length: Array | None = None
    pinned: Array | None = None

    def blank(self) -> Inverse:
        k, members = self.shape
        if self.rows.family.quadratic:  # members that differ only in y share one Hessian
            ridge = 1 if self.objective.l2 is None else self.objective.l2.shape[1]
            members = max(len(self.rows.design.rows), self.rows.weights.shape[1], ridge)
        dtype = self.objective.rows.y.dtype
        matrix = jnp.zeros((k, k, members), self.rows.y.dtype)
        return Inverse(matrix, jnp.zeros(members, dtype), jnp.zeros(self.shape[1], dtype))

    def build(self, model: Inverse, rows: Rows, eta: Array, wanted: Array) -> Inverse:
        curvatures = rows.curvatures(eta)
        curvatures = jnp.broadcast_to(curvatures, (len(curvatures), max(curvatures.shape[1], len(rows.design.rows))))
        hessian = rows.design.gram(curvatures) / rows.total[None, None]
        level = diagonal(hessian).max(0)
        ridge, rotation = self.objective.l2, self.objective.rotation
        if ridge is not None:
            term = identity_like(ridge) * ridge[None] if rotation is None else rotation.gram(ridge)
            hessian += term.astype(hessian.dtype)
        if self.pinned is not None:
            level = jnp.where(level > 0, level, 1)
            hessian += identity_like(hessian) * jnp.where(self.pinned[:, None], level[None], 0)[None]
        inverse = invert(hessian)
        condition = level * jnp.abs(diagonal(inverse)).max(0)
        return Inverse(inverse, condition.astype(model.condition.dtype), jnp.zeros_like(model.drift))

    def is_stale(self, model: Inverse, rate: Array) -> Array:
        family = self.rows.family
        if family.quadratic or self.row_length is None or not family.canonical:
            return jnp.full(rate.shape, not family.quadratic)
        # Under a canonical link, moving eta by d changes a row's curvature by at most exp(d). Without this
        # bound, a long step into the flat tail of separated data would pass for convergence.
        return (rate > SLOW_RATE) | (model.drift * self.row_length > MAX_DRIFT)

    def propose(self, model: Inverse, point: Point) -> Proposal:
        gradient, ridge, rotation = point.gradient, self.objective.l2, self.objective.rotation
        if ridge is not None:
            pull = ridge * point.standard
            gradient += pull if rotation is None else rotation.transposed_times(pull)
        step = -apply(model.matrix, gradient.astype(model.matrix.dtype)).astype(gradient.dtype)
        bend = -(gradient * step).sum(0)
        if ridge is not None:
            bend -= (ridge * jnp.square(self.objective.standard(step))).sum(0)
        return Proposal(step, bend, model._replace(drift=model.drift + jnp.sqrt(jnp.square(step).sum(0))))

    def doubt(self, model: Inverse, rate: Array) -> Array:
        if self.rows.family.quadratic:
            # The model is exact but for rounding. The wide margin refines until only rounding is left.
            return jnp.minimum(1e5 * jnp.finfo(model.matrix.dtype).eps * model.condition, 1)
        return jnp.maximum(2 * rate / (1 - jnp.minimum(rate, 0.9)), 0.05)

    def condition(self, model: Inverse) -> Array:
        return model.condition
