"""Proximal Newton steps: accelerated proximal gradient, with restarts, on a quadratic model of the loss."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg.linalg.products import SharedDesign, apply
from jaxreg.solvers.active_set import finish, least_subgradient
from jaxreg.solvers.newton import Point, Proposal, Verdict
from jaxreg.solvers.objective import Objective, Rows

POWER_STEPS = 20
STEPS_PER_CHECK = 4
MAX_CHECKS = 250


class Quadratic(NamedTuple):
    hessian: Array  # (k, k, B); or, if matrix-free, the rows' weights in it
    norm: Array  # (B,): its largest eigenvalue
    stiffness: Array  # (B,): a multiplier on it, which fits a pooled Hessian to each member
    bend: Array  # what the model predicted for the last step
    gain: Array  # the greatest ratio of a step to its optimality residual: one over the least curvature met
    doubt: Array


class ProximalStepper(NamedTuple):
    """
    Attributes:
        rows: The data that the model is made from and solved in, which may be the float32 copy.
        pooled: Whether all members use their mean Hessian, which makes each gradient step one matrix product.
        exact: Whether to finish each step by an active-set method. For a tile of one.
    """

    objective: Objective
    rows: Rows
    matrix_free: bool
    pooled: bool = False
    exact: bool = False

    def first_model(self, start: Array) -> tuple[Quadratic, bool]:
        (k, members), dtype = start.shape, self.rows.y.dtype
        width = 1 if self.pooled else members
        shape = self.rows.design.times(start.astype(dtype)).shape if self.matrix_free else (k, k, width)
        zero = jnp.zeros(members, start.dtype)
        return Quadratic(jnp.zeros(shape, dtype), jnp.zeros(width, dtype), zero, zero, zero, zero), True

    def build(self, model: Quadratic, rows: Rows, product: Array, wanted: Array) -> Quadratic:
        axis, k = rows.design.row_axis, rows.design.n_columns
        shares = rows.curvatures(product)
        totals = shares.sum(axis)
        shares = jnp.where(jnp.expand_dims(wanted & (totals > 0), axis), shares / jnp.expand_dims(totals, axis), 0)
        if self.pooled:
            shares = shares.sum(1, keepdims=True) / wanted.sum(dtype=shares.dtype)
        hessian = shares if self.matrix_free else rows.design.gram(shares)

        def power_step(_: Array, vector: Array) -> Array:
            return self._times(hessian, vector / jnp.sqrt(jnp.square(vector).sum(0, keepdims=True)))

        generic = jnp.asarray(np.random.default_rng(0).standard_normal((k, 1)), shares.dtype)
        vector = lax.fori_loop(0, POWER_STEPS, power_step, jnp.broadcast_to(generic, (k, len(model.norm))))
        stiffness = (totals / rows.total).astype(model.stiffness.dtype)
        norm = 1.1 * jnp.sqrt(jnp.square(vector).sum(0))
        return model._replace(hessian=hessian, norm=norm, stiffness=stiffness, bend=jnp.zeros_like(stiffness))

    def propose(self, model: Quadratic, point: Point) -> Proposal:
        origin, stiffness, dtype = point.coef, model.stiffness, model.hessian.dtype
        l1, l2 = (jnp.zeros((1, 1), origin.dtype) if l is None else l for l in (self.objective.l1, self.objective.l2))
        if self.pooled:  # Barzilai and Borwein's rule: match the curvature seen along the last step
            bend = (point.change * point.step).sum(0)
            stiffness *= jnp.where(point.wanted & (model.bend > 0) & (bend > 0), jnp.clip(bend / model.bend, 0.5, 2), 1)

        def residual(step: Array, change: Array) -> Array:
            coef = origin + step
            return jnp.abs(least_subgradient(coef, point.gradient + change + l2 * coef, l1)).max(0)

        before = residual(jnp.zeros_like(origin), jnp.zeros_like(origin))
        lipschitz = stiffness * model.norm.astype(origin.dtype)
        # No arithmetic gets below this, and along a flat direction the attempt would drift.
        floor = 4 * jnp.finfo(origin.dtype).eps * lipschitz * jnp.abs(origin).max(0)
        wanted = point.wanted & (before > floor)

        # The step is found in units of the residual and of the Hessian's norm, which suit any dtype.
        unit, sign = jnp.where(wanted, before, jnp.inf)[None], jnp.sign(origin)
        slope = point.gradient + l2 * origin + l1 * sign
        kink = -origin * lipschitz[None] / jnp.where(wanted, before, 1)[None]
        parts = ((slope - l1 * (1 + sign)) / unit, (slope + l1 * (1 - sign)) / unit, kink, l2 / lipschitz[None])
        scaled = _Kinked(*(jnp.broadcast_to(part, origin.shape).astype(dtype) for part in parts))
        found = _accelerate(lambda step: self._times(model.hessian, step) / model.norm[None], scaled, 1e-3 if self.exact else 0.1)
        step = jnp.where(found == scaled.kink, -origin, found.astype(origin.dtype) * (before / lipschitz)[None])

        def change_by(step: Array) -> Array:
            return stiffness[None] * self._times(model.hessian, step.astype(dtype)).astype(step.dtype)

        if self.exact:
            design = self.rows.design
            assert isinstance(design, SharedDesign)

            def block(columns: Array) -> Array:
                if self.matrix_free:
                    return stiffness[0] * SharedDesign(design.rows[:, columns]).gram(model.hessian)[..., 0]
                return stiffness[0] * model.hessian[columns[:, None], columns[None], 0]

            coef, gradient = origin + step, point.gradient + change_by(step)
            step = lax.cond(wanted[0], lambda: finish(block, coef, gradient, l1, l2, len(design.rows)) - origin, lambda: step)

        change, length = change_by(step), jnp.abs(step).max(0)
        bend, gain = (change * step).sum(0), jnp.fmax(model.gain, length / before)
        doubt = jnp.where(wanted, jnp.where(residual(step, change) <= before / 2, gain * before / length, jnp.inf), 1)
        return Proposal(step, bend, model._replace(stiffness=stiffness, bend=bend, gain=gain, doubt=doubt))

    def judge(self, model: Quadratic, size: Array, rate: Array, tol: Array) -> Verdict:
        stale = (size > (0 if self.exact else 1e-2)) & (not self.rows.family.quadratic)
        return Verdict(size * model.doubt, size * model.doubt * rate, stale, jnp.ones_like(size))

    def _times(self, hessian: Array, vector: Array) -> Array:
        design = self.rows.design
        return design.transposed_times(hessian * design.times(vector)) if self.matrix_free else apply(hessian, vector)


class _Kinked(NamedTuple):
    """The separable part of the model, as a function of the step: two slopes that meet at a kink, and a ridge."""

    left: Array
    right: Array
    kink: Array  # the step that takes a coefficient to zero
    ridge: Array

    def prox(self, target: Array) -> Array:
        return jnp.clip(self.kink, (target - self.right) / (1 + self.ridge), (target - self.left) / (1 + self.ridge))


def _accelerate(hessian_times: Callable[[Array], Array], separable: _Kinked, goal: float) -> Array:
    """FISTA from a step of zero, for a Hessian of norm 1, until the optimality residual has fallen to `goal`."""

    def advance(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step, lead, age = state
        new = separable.prox(lead - hessian_times(lead))
        return new, new + (age / (age + 3))[None] * (new - step), age + 1

    def check(state: tuple[Array, ...]) -> tuple[Array, ...]:
        step, lead, age = lax.fori_loop(0, STEPS_PER_CHECK - 1, advance, state[:3])
        new = separable.prox(lead - hessian_times(lead))
        age = jnp.where(((new - lead) * (new - step)).sum(0) < 0, 0, age)  # restart if momentum leads uphill
        unfinished = (jnp.abs((new - lead) * (1 + separable.ridge)) > goal).any()
        return new, new + (age / (age + 3))[None] * (new - step), age + 1, unfinished, state[4] + 1

    zero = jnp.zeros_like(separable.kink)
    state = (zero, zero, zero[0], jnp.asarray(True), jnp.int32(0))
    return lax.while_loop(lambda state: state[3] & (state[4] < MAX_CHECKS), check, state)[0]
