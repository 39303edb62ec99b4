"""Mehrotra's primal-dual interior-point method, for losses that are piecewise linear or quadratic.

Each row has a dual value: the loss's slope in its residual, which lies in the family's `Box`. At the optimum

    X' (w dual) = ridge * coef,   residual = softness * dual + over - under,   over * headroom = under * legroom = 0,

where headroom and legroom are the dual's distances from the box's ends. Those products, weighted and summed, are
the duality gap. An L1 term is one more row for each coefficient. An estimated softness is the multiplier of the
constraint `mean(dual**2) <= 1`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxreg.arrays import Array
from jaxreg.linalg.inverse import diagonal, identity_like, inverse_factor
from jaxreg.linalg.products import Design, SharedDesign, apply, total
from jaxreg.solvers.newton import Limits, Outcome
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.response import Response

REACH = 0.9995  # of the way to the boundary
GAP = 1e-3  # relative to the objective, as a multiple of the tolerance
DAMPING = 1e-14  # where the optimum is not unique the equations become singular; this holds the fit still there
LIGHT = 0.25  # of the mean weight. A lighter row has as much of the barrier as this, or it would block every step


class _Program(NamedTuple):
    """Everything has the rows' layout, so that a number for each member has a row axis of length 1."""

    design: Design
    y: Array
    weights: Array
    low: Array
    high: Array
    soft: Array | None  # 1 on rows whose loss has a quadratic piece

    def total(self, values: Array) -> Array:
        return jnp.expand_dims(total(self.weights * values, self.design.row_axis), self.design.row_axis)


class _Point(NamedTuple):
    """An iterate, or a step from one."""

    coef: Array
    residual: Array  # kept up step by step, so that ties stay consistent once the gap is below their rounding
    dual: Array
    headroom: Array
    legroom: Array
    over: Array
    under: Array
    softness: Array
    slack: Array  # in the constraint on an estimated softness; otherwise 0


class _State(NamedTuple):
    point: _Point
    running: Array
    converged: Array
    condition: Array
    n_steps: Array


def solve_by_interior_point(
    objective: Objective,
    start: Array,
    response: Response,
    limits: Limits,
    *,
    pull: Array | None = None,
    exact: bool = False,
) -> Outcome:
    """Minimise from `start` (k, B). `pull` is minus the gradient of rows that are left out, being far from the fit.

    With `exact`, a tile of one is factorised by QR, which float32 needs on a nearly flat edge.
    """
    program, family = _program(objective), objective.rows.family
    axis, limits_of = program.design.row_axis, jnp.finfo(start.dtype)
    linear = program.soft is None and objective.l2 is None

    counted = program.weights > 0
    light = (
        LIGHT * program.total(1.0 * counted.astype(start.dtype)) / counted.sum(axis, keepdims=True, dtype=start.dtype)
    )
    barrier = jnp.where(counted, jnp.maximum(light / program.weights, 1), 1)

    def gap(point: _Point) -> Array:
        products = program.total(point.over * point.headroom + point.under * point.legroom)
        return products + point.softness * point.slack

    def advance(state: _State) -> _State:
        point, first = state.point, state.n_steps.max() == 0
        before, unit = gap(point), jnp.expand_dims(response.spread, axis) * jnp.abs(point.dual).max(axis, keepdims=True)
        if pull is None:  # while outliers make the iterates huge, so are their rounding errors
            fresh = _residual(program, point.coef)
            point = point._replace(residual=jnp.where(before > limits_of.eps**0.25 * unit, fresh, point.residual))
        system = _System(objective, program, point, pull, exact)

        def turn(
            index: Array, last: tuple[_Point, tuple[Array, Array], Array]
        ) -> tuple[_Point, tuple[Array, Array], Array]:
            """The predictor, which aims at a gap of zero, and then the corrector. As a loop, they compile once."""
            step, _, reached = last
            goal = (reached / before) ** 3 * before / (2 * program.total(barrier) + family.estimates)
            step = system.step(
                goal * barrier - step.over * step.headroom,
                goal * barrier - step.under * step.legroom,
                goal - step.softness * step.slack,
            )
            lengths = _lengths(program, point, step, linear)
            return step, lengths, gap(_moved(point, step, lengths, axis))

        nothing = jnp.zeros_like(before)
        step, lengths, after = lax.fori_loop(
            0, 2, turn, (jax.tree.map(jnp.zeros_like, point), (nothing, nothing), nothing)
        )
        new = _moved(point, step, lengths, axis)

        after = after.squeeze(axis)
        value = program.total(new.dual * new.residual).squeeze(axis)
        size, _ = objective.measure(new.coef, step.coef, response)
        stalled = after > before.squeeze(axis) / 2  # as rounding makes it, where the optimum is not unique
        exhausted = after <= limits_of.eps * unit.squeeze(axis) * jnp.where(stalled, 4, 1 / 16).astype(after.dtype)
        closed = (after <= GAP * limits.tol * value) & (size <= limits.tol)
        balanced = system.imbalance <= limits_of.eps**0.55 * jnp.abs(point.dual).max(axis)
        converged = state.running & balanced & (closed | exhausted) & ~system.clouded
        sound = jnp.isfinite(after + size)
        condition = jnp.where(first, system.condition, state.condition)

        moving = state.running & sound
        rows_moving = jnp.expand_dims(moving, axis)
        point = _Point(
            jnp.where(moving[None], new.coef, point.coef),
            *(jnp.where(rows_moving, *pair) for pair in zip(new[1:], point[1:], strict=True)),
        )
        usable = sound & (condition <= limits.max_condition)
        running = state.running & usable & ~converged
        n_steps = state.n_steps + state.running.astype(jnp.int32)
        return _State(point, running, state.converged | (converged & usable), condition, n_steps)

    def unfinished(state: _State) -> Array:
        return state.running.any() & (state.n_steps.max().astype(start.dtype) < limits.max_steps)

    point = _first_point(program, start, barrier, response, family.estimates, centred=pull is not None)
    everyone = jnp.full(point.coef.shape[1], True)
    state = _State(point, everyone, ~everyone, jnp.ones_like(point.coef[0]), jnp.zeros(len(everyone), jnp.int32))
    state = lax.while_loop(unfinished, advance, state)
    return _outcome(objective, state, response, limits)


class _System:
    """Newton's equations at one point, reduced to the coefficients and factorised."""

    def __init__(self, objective: Objective, program: _Program, point: _Point, pull: Array | None, exact: bool) -> None:
        self.program, self.point, self.estimates = program, point, objective.rows.family.estimates
        design, weights = program.design, program.weights
        give = point.over / point.headroom + point.under / point.legroom
        self.stiffness = jnp.where(weights > 0, 1 / (give + point.softness * _or_zero(program.soft)), 0)

        matrix, eps = design.gram(weights * self.stiffness), float(jnp.finfo(weights.dtype).eps)
        level, matrix = diagonal(matrix).max(0), objective.completed(matrix)
        damping = DAMPING if exact else max(DAMPING, 8 * eps)
        if exact:
            self.factor = _factor_by_qr(objective, design, weights * self.stiffness, damping * diagonal(matrix))
        else:
            self.factor = inverse_factor(matrix * (1 + damping * identity_like(matrix)))
        inverse = jnp.square(self.factor).sum(0)
        self.condition = level * inverse.max(0)
        self.clouded = (damping > DAMPING) & ((damping * diagonal(matrix) * inverse).max(0) > 0.2)

        self.force = design.transposed_times(weights * point.dual) + _or_zero(pull)
        self.force -= objective.ridge_gradient(objective.standard(point.coef))
        self.imbalance = jnp.abs(self.force).max(0)
        if self.estimates:  # the softness is one more coefficient, whose column is the dual
            self.column = point.dual * program.soft
            coupling = design.transposed_times(weights * self.stiffness * self.column)
            self.carried = self._solve(coupling)
            pivot = program.total(self.stiffness * self.column**2) + point.slack / point.softness
            self.pivot = pivot - jnp.expand_dims((coupling * self.carried).sum(0), design.row_axis)

    def step(self, over_goal: Array, under_goal: Array, softness_goal: Array) -> _Point:
        """To where each variable times its complement would meet these goals."""
        program, point, design = self.program, self.point, self.program.design
        over, under = over_goal / point.headroom, under_goal / point.legroom
        target = point.residual - over + under
        if program.soft is not None:
            target -= point.softness * program.soft * point.dual
        force = self.force + design.transposed_times(program.weights * self.stiffness * target)
        coef, softness, slack = self._solve(force), jnp.zeros_like(point.softness), jnp.zeros_like(point.slack)
        if self.estimates:
            need = softness_goal / point.softness - 0.5
            need += program.total(self.column * (self.column / 2 + self.stiffness * target))
            softness = (need - jnp.expand_dims((self.carried * force).sum(0), design.row_axis)) / self.pivot
            slack = (softness_goal - point.slack * softness) / point.softness - point.slack
            coef -= self.carried * softness.squeeze(design.row_axis)[None]
            target -= self.column * softness
        residual = jnp.where(program.weights > 0, -design.times(coef), 0)
        dual = self.stiffness * (target + residual)
        over = jnp.where(program.weights > 0, over + point.over * (dual / point.headroom - 1), 0)
        under = jnp.where(program.weights > 0, under - point.under * (dual / point.legroom + 1), 0)
        return _Point(coef, residual, dual, -dual, dual, over, under, softness, slack)

    def _solve(self, right: Array) -> Array:
        return apply(self.factor, apply(self.factor.swapaxes(0, 1), right))


def _factor_by_qr(objective: Objective, design: Design, weights: Array, damping: Array) -> Array:
    assert isinstance(design, SharedDesign)
    held = damping if objective.pinned is None else jnp.where(objective.pinned, damping.max() / DAMPING, damping)
    blocks, identity = (
        [design.rows * jnp.sqrt(weights), jnp.diag(jnp.sqrt(held[:, 0]))],
        jnp.eye(len(held), dtype=held.dtype),
    )
    if objective.l2 is not None:
        blocks.append(jnp.sqrt(objective.l2) * objective.standard(identity))
    return solve_triangular(jnp.linalg.qr(jnp.concatenate(blocks), mode="r").T, identity, lower=True)[..., None]


def _program(objective: Objective) -> _Program:
    rows, axis = objective.rows, objective.rows.design.row_axis
    box = rows.family.along(axis).box
    assert box is not None
    soft = None if box.softness is None else jnp.ones((1, 1), rows.y.dtype)
    program = _Program(rows.design, rows.y, rows.weights, box.low, box.high, soft)
    if objective.l1 is None:
        return program._replace(design=rows.design.with_pairs())

    def extend(data: Array, extra: Array) -> Array:
        data, extra = (jnp.moveaxis(part, axis, 0) for part in (data, jnp.full((1, 1), extra, data.dtype)))
        data = jnp.broadcast_to(data, (rows.y.shape[axis], data.shape[1]))
        return jnp.moveaxis(jnp.concatenate([data, jnp.broadcast_to(extra, (len(l1), data.shape[1]))]), 0, axis)

    # No column's gradient can exceed the box, so a stronger penalty than that would only slow the start.
    width = (box.high - box.low).squeeze(axis)
    l1, weights = jnp.minimum(objective.l1 / width[None], 1e3), jnp.moveaxis(rows.weights, axis, 0)
    members = max(l1.shape[1], weights.shape[1])
    weights = jnp.concatenate([jnp.broadcast_to(part, (len(part), members)) for part in (weights, l1)])
    is_data = extend(jnp.ones((1, 1), rows.y.dtype), 0)
    low, high = (
        jnp.where(is_data > 0, end, sign * (box.high - box.low)) for end, sign in ((box.low, -1), (box.high, 1))
    )
    design = rows.design.with_identity().with_pairs()
    return _Program(
        design, extend(rows.y, 0), jnp.moveaxis(weights, 0, axis), low, high, None if soft is None else is_data
    )


def _first_point(
    program: _Program, start: Array, barrier: Array, response: Response, estimates: bool, *, centred: bool
) -> _Point:
    """A dual of zero is feasible. With rows left out, the rest lie evenly on both sides, and the centre is nearer."""
    axis, residual = program.design.row_axis, _residual(program, start)
    size = program.total(jnp.abs(residual)) / program.weights.sum(axis, keepdims=True)
    size = jnp.maximum(size, 1e-3 * jnp.expand_dims(response.spread, axis) * (not centred)) + 0 * program.low
    dual = (program.low + program.high) / 2 * centred
    rows = (residual, dual, program.high - dual, dual - program.low)
    rows += (jnp.maximum(residual, 0) + size * barrier, jnp.maximum(-residual, 0) + size * barrier)
    size = size.max(axis, keepdims=True)
    softness, slack = (size, jnp.full_like(size, 0.5)) if estimates else (jnp.ones_like(size), jnp.zeros_like(size))
    return _Point(jnp.broadcast_to(start, (len(start), size.size)), *jnp.broadcast_arrays(*rows), softness, slack)


def _residual(program: _Program, coef: Array) -> Array:
    return jnp.where(program.weights == 0, 0, program.y - program.design.times(coef))


def _lengths(program: _Program, point: _Point, step: _Point, linear: bool) -> tuple[Array, Array]:
    """How far the primal and the dual variables may go. Only a linear program can let them differ."""

    def steepest(*names: str) -> Array:
        rates = [-getattr(step, name) / getattr(point, name) for name in names]
        return jnp.fmax(*rates).max(program.design.row_axis, keepdims=True)

    primal, dual = steepest("over", "under"), steepest("headroom", "legroom")
    if not linear:
        primal = dual = jnp.maximum(jnp.maximum(primal, dual), steepest("softness", "slack"))
    # After a short step, to go nearly all the way to the boundary would make the next one shorter still.
    least = max(1 - REACH, float(jnp.finfo(primal.dtype).eps) ** 0.35)
    rooms = (1 / jnp.maximum(each, 0.5) for each in (primal, dual))
    primal, dual = (
        jnp.minimum(room * (1 - jnp.maximum(least, (1 - room) / (30 if linear else 5))), 1) for room in rooms
    )
    return primal, dual


def _moved(point: _Point, step: _Point, lengths: tuple[Array, Array], axis: int) -> _Point:
    primal, dual = lengths
    each = _Point(primal.squeeze(axis)[None], primal, dual, dual, dual, primal, primal, primal, primal)
    return jax.tree.map(lambda old, length, change: old + length * change, point, each, step)


def _outcome(objective: Objective, state: _State, response: Response, limits: Limits) -> Outcome:
    """An interior point only nears a zero, so what is within the tolerance of one is put there."""
    coef, rows, softness = state.point.coef, objective.rows, None
    if objective.l1 is not None:
        scale, _ = objective.scales(coef, response)
        coef = jnp.where((objective.l1 > 0) & (jnp.abs(coef) <= (limits.tol * scale / 4)[None]), 0, coef)
    if rows.family.estimates:
        softness, slack = (part.squeeze(rows.design.row_axis) for part in state.point[-2:])
        softness = jnp.where(softness < limits.tol * jnp.maximum(slack, 0.1) * response.spread, 0, softness)
    value = rows.given(softness).value(coef) + objective.penalty(objective.standard(coef))
    return Outcome(coef, jnp.zeros_like(coef), value, state.converged, state.n_steps, state.condition, softness)


def _or_zero(array: Array | None) -> Array:
    return 0 if array is None else array
