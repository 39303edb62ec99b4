"""Proximal Newton steps: accelerated proximal gradient, with restarts, on a quadratic model of the loss."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg.linalg.products import apply
from jaxreg.solvers.active_set import finish, least_subgradient
from jaxreg.solvers.newton import Point, Proposal
from jaxreg.solvers.objective import Objective, Rows

MAX_GRADIENT_STEPS = 1000


class Quadratic(NamedTuple):
    hessian: Array  # (k, k, B); or, if matrix-free, the rows' weights in it (n, B)
    stiffness: Array  # (B,): a multiplier on the Hessian, which fits a pooled one to each member
    lipschitz: Array  # the greatest curvature met so far
    bend: Array  # what the model predicted for the last step
    gain: Array  # the greatest ratio of a step to its optimality residual: one over the least curvature met
    doubt: Array


class ProximalStepper(NamedTuple):
    """
    Attributes:
        pooled: Whether all members use their mean Hessian, which makes each gradient step one matrix product.
        exact: Whether to finish each step by an active-set method. For a tile of one.
    """

    objective: Objective
    shape: tuple[int, int]
    matrix_free: bool
    pooled: bool = False
    exact: bool = False

    def blank(self) -> Quadratic:
        (k, members), y = self.shape, self.objective.rows.y
        shape = (len(y), members) if self.matrix_free else (k, k, 1 if self.pooled else members)
        zero = jnp.zeros(members, y.dtype)
        return Quadratic(jnp.zeros(shape, y.dtype), zero + 1, zero, zero, zero, zero)

    def build(self, model: Quadratic, rows: Rows, eta: Array, wanted: Array) -> Quadratic:
        shares = jnp.where(wanted[None], rows.curvatures(eta) / rows.total[None], 0)
        level = shares.sum(0).astype(model.bend.dtype)  # the Hessian's diagonal, since columns are standard
        stiffness = jnp.ones_like(level)
        if self.pooled and not self.matrix_free:
            shares = jnp.where(wanted[None], shares / shares.sum(0, keepdims=True), 0)
            shares, stiffness = shares.sum(1, keepdims=True) / wanted.sum(dtype=shares.dtype), level
        hessian = (shares if self.matrix_free else rows.design.gram(shares)).astype(level.dtype)
        return model._replace(hessian=hessian, stiffness=stiffness, lipschitz=level, bend=jnp.zeros_like(level))

    def is_stale(self, model: Quadratic, rate: Array) -> Array:
        return jnp.full(rate.shape, not self.objective.rows.family.quadratic)

    def propose(self, model: Quadratic, point: Point) -> Proposal:
        objective, design = self.objective, self.objective.rows.design
        l1, l2 = (jnp.zeros((1, 1), point.coef.dtype) if part is None else part for part in objective[1:3])
        stiffness = model.stiffness
        if self.pooled:  # Barzilai and Borwein's rule: match the curvature seen along the last step
            seen = point.wanted & (model.bend > 0) & (point.bend > 0)
            stiffness *= jnp.where(seen, jnp.clip(point.bend / model.bend, 0.5, 2), 1)

        def hessian_times(step: Array) -> Array:
            if self.matrix_free:
                return design.transposed_times(model.hessian * design.times(step))
            return stiffness[None] * apply(model.hessian, step)

        def residual(coef: Array, gradient: Array) -> Array:
            return jnp.abs(least_subgradient(coef, gradient + l2 * coef, l1)).max(0)

        before = residual(point.coef, point.gradient)
        # No arithmetic gets below this, and along a flat direction the attempt would drift.
        floor = 8 * jnp.finfo(before.dtype).eps * model.lipschitz * jnp.abs(point.coef).max(0)
        wanted = point.wanted & (before > floor)
        goal = jnp.maximum((1e-3 if self.exact else 0.1) * before, floor / 2)
        coef, gradient, lipschitz = _accelerate(hessian_times, point._replace(wanted=wanted), l1, l2, model, goal)
        if self.exact:

            def block(columns: Array) -> Array:
                if self.matrix_free:
                    return design._replace(rows=design.rows[..., columns]).gram(model.hessian)[..., 0]
                return model.hessian[columns[:, None], columns[None], 0]

            coef = lax.cond(wanted[0], lambda: finish(block, coef, gradient, l1, l2, design.rows.shape[1]), lambda: coef)
            gradient = point.gradient + hessian_times(coef - point.coef)

        step = coef - point.coef
        length, bend = jnp.abs(step).max(0), ((gradient - point.gradient) * step).sum(0)
        gain = jnp.fmax(model.gain, length / before)
        doubt = jnp.where(residual(coef, gradient) <= before / 2, gain * before / length, jnp.inf)
        doubt = jnp.where(wanted, doubt, 1)
        return Proposal(step, bend, Quadratic(model.hessian, stiffness, lipschitz, bend, gain, doubt))

    def doubt(self, model: Quadratic, rate: Array) -> Array:
        return model.doubt

    def condition(self, model: Quadratic) -> Array:
        return jnp.ones_like(model.gain)


class _Momentum(NamedTuple):
    coef: Array
    gradient: Array
    lead: Array  # the extrapolated point, from which the next step is taken
    lead_gradient: Array
    age: Array  # steps since the last restart
    lipschitz: Array
    active: Array
    count: Array


def _accelerate(
    hessian_times: Callable[[Array], Array], point: Point, l1: Array, l2: Array, model: Quadratic, goal: Array
) -> tuple[Array, Array, Array]:
    """FISTA on the quadratic model at `point`, until the optimality residual is below `goal`."""

    def advance(state: _Momentum) -> _Momentum:
        lipschitz = state.lipschitz[None]
        target = lipschitz * state.lead - state.lead_gradient
        coef = (target - jnp.clip(target, -l1, l1)) / (lipschitz + l2)
        gradient = point.gradient + hessian_times(coef - point.coef)

        move = coef - state.lead
        curvature = ((gradient - state.lead_gradient) * move).sum(0) / jnp.square(move).sum(0)
        too_long = curvature > 1.5 * state.lipschitz
        taken = (state.active & ~too_long)[None]
        uphill = (move * (coef - state.coef)).sum(0) < 0
        age = jnp.where(uphill, 0, state.age + 1)
        momentum = (age / (age + 3))[None]
        residual = jnp.abs(least_subgradient(coef, gradient + l2 * coef, l1)).max(0)
        return _Momentum(
            coef=jnp.where(taken, coef, state.coef),
            gradient=jnp.where(taken, gradient, state.gradient),
            lead=jnp.where(taken, coef + momentum * (coef - state.coef), state.lead),
            lead_gradient=jnp.where(taken, gradient + momentum * (gradient - state.gradient), state.lead_gradient),
            age=age,
            lipschitz=jnp.where(state.active, jnp.fmax(state.lipschitz, curvature), state.lipschitz),
            active=state.active & (too_long | (residual > goal)),
            count=state.count + 1,
        )

    coef, gradient = point.coef, point.gradient
    state = _Momentum(coef, gradient, coef, gradient, jnp.zeros_like(goal), model.lipschitz, point.wanted, jnp.int32(0))
    state = lax.while_loop(lambda state: state.active.any() & (state.count < MAX_GRADIENT_STEPS), advance, state)
    return state.coef, state.gradient, state.lipschitz
