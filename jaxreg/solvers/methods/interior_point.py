"""Mehrotra's primal-dual interior-point method, for losses that are piecewise linear or quadratic."""

from typing import Any, NamedTuple

import jax

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float, Int
from jaxreg.solvers import exponents
from jaxreg.solvers.methods.kkt import Iterate, Program, System, evenness, program_of
from jaxreg.solvers.methods.newton import Limits, Outcome
from jaxreg.solvers.objective.null_model import NullModel
from jaxreg.solvers.objective.penalised import Objective
from jaxreg.solvers.precision import ROW_SLACK

REACH = 0.9995  # of the way to the boundary
GAP = 1e-3  # relative to the objective, as a multiple of the tolerance
MAX_STRAY = 100  # from the start, in units of the response's spread
LIGHT = 0.25  # of the mean weight. A lighter row has as much of the barrier as this, or it would block every step


class _State(NamedTuple):
    point: Iterate
    running: Bool[Array, " B"]
    converged: Bool[Array, " B"]
    condition: Float[Array, " B"]
    n_steps: Int[Array, " B"]


def solve_by_interior_point(
    objective: Objective,
    start: Array,
    null: NullModel,
    limits: Limits,
    *,
    outside: Array | None = None,
    exact: bool = False,
) -> Outcome:
    """Minimise from `start` (k, B). `outside` is minus the gradient of rows left out as being far from the fit.

    With `exact`, a tile of one is factorised by QR, which float32 needs on a nearly flat edge.
    """
    program, family = program_of(objective), objective.datafit.family
    axis, limits_of = program.design.row_axis, xp.finfo(start.dtype)
    linear = program.soft is None and objective.l2 is None

    counted = program.weights > 0
    light = LIGHT * program.weights.sum(axis, keepdims=True) / counted.sum(axis, keepdims=True, dtype=start.dtype)
    barrier = xp.where(counted, xp.maximum(light / program.weights, 1), 1)

    spread = xp.expand_dims(null.spread, axis)
    force = (program.high - program.low).min(axis, keepdims=True) / 2  # a typical dual
    force = force if program.soft is None or family.estimates else xp.minimum(force, spread)
    unit = spread * force
    tied = exact and objective.l2 is not None and program.soft is None
    balance = limits_of.eps ** (exponents.TIED_DUAL_RESIDUAL if tied else exponents.DUAL_RESIDUAL) * force.squeeze(axis)
    # In standard columns, a light row's force is as the root of its weight.
    balance = balance * xp.maximum(xp.sqrt(evenness(objective)), limits_of.eps**exponents.MIN_ROOT_WEIGHT)

    def gap(point: Iterate) -> Array:
        products = program.total(point.over * point.headroom + point.under * point.legroom)
        return products + point.softness * point.slack

    def advance(state: _State) -> _State:
        point, first = state.point, state.n_steps.max() == 0
        before = gap(point)
        if outside is None:
            early = before > limits_of.eps**exponents.RECOMPUTE_GAP * unit
            point = point._replace(residual=xp.where(early, _residual(program, point.coef), point.residual))
        system = System(objective, program, point, before.squeeze(axis), outside, exact)

        def turn(_: Array, last: tuple[Iterate, Any, Array]) -> tuple[Iterate, Any, Array]:
            """Take the predictor, which aims at a gap of zero, and then the corrector. As a loop, they compile once."""
            step, _, reached = last
            goal = (reached / before) ** 3 * before / (2 * program.total(barrier) + int(family.estimates))
            step = system.step(
                goal * barrier - step.over * step.headroom,
                goal * barrier - step.under * step.legroom,
                goal - step.softness * step.slack,
            )
            lengths = _lengths(program, point, step, linear)
            return step, lengths, gap(_moved(point, step, lengths, axis))

        nothing, no_step = xp.zeros_like(before), jax.tree.map(xp.zeros_like, point)
        step, lengths, after = xp.fori_loop(0, 2, turn, (no_step, (nothing, nothing), nothing))
        new = _moved(point, step, lengths, axis)

        after = after.squeeze(axis)
        value = program.total(new.dual * new.residual).squeeze(axis)
        size, _ = objective.measure(new.coef, step.coef, null)
        size = xp.maximum(size, objective.shift(point.coef, step.coef, null) / ROW_SLACK)
        stalled = after > before.squeeze(axis) / 2  # as rounding makes it, where the optimum is not unique
        exhausted = after <= limits_of.eps * unit.squeeze(axis) * xp.where(stalled, 4, xp.full_like(after, 1 / 16))
        closed = (after <= GAP * limits.tol * value) & (size <= limits.tol)
        condition = xp.where(first, system.condition, state.condition)
        # Outside an orthogonal basis, a nearly collinear direction shows only that much of its imbalance.
        balanced = system.imbalance <= balance * (1 if exact else xp.rsqrt(xp.maximum(condition, 1)))
        converged = state.running & balanced & (closed | exhausted) & ~system.clouded
        reliable = xp.isfinite(after + size)
        if outside is not None:  # the rows that are left may be too few to hold the fit
            reliable = reliable & (xp.abs(new.coef - start).max(0) < MAX_STRAY * null.spread)

        moving = state.running & reliable
        rows_moving = xp.expand_dims(moving, axis)
        point = Iterate(
            xp.where(moving[None], new.coef, point.coef),
            *(xp.where(rows_moving, *pair) for pair in zip(new[1:], point[1:], strict=True)),
        )
        usable = reliable & (condition <= limits.max_condition)
        running = state.running & usable & ~converged
        n_steps = state.n_steps + state.running.astype(xp.int32)
        return _State(point, running, state.converged | (converged & usable), condition, n_steps)

    def unfinished(state: _State) -> Array:
        return state.running.any() & (state.n_steps.max().astype(start.dtype) < limits.max_steps)

    point = _first_point(program, start, barrier, null, family.estimates, centred=outside is not None)
    everyone = xp.full(point.coef.shape[1], True)
    state = _State(point, everyone, ~everyone, xp.ones_like(point.coef[0]), xp.zeros(len(everyone), xp.int32))
    state = xp.while_loop(unfinished, advance, state)
    return _outcome(objective, state, null, limits)


def _first_point(
    program: Program, start: Array, barrier: Array, null: NullModel, estimates: bool, *, centred: bool
) -> Iterate:
    """A dual of zero is feasible. With rows left out, the rest lie evenly on both sides, and the centre is nearer."""
    axis, residual = program.design.row_axis, _residual(program, start)
    size = program.total(xp.abs(residual)) / program.weights.sum(axis, keepdims=True)
    size = xp.maximum(size, 1e-3 * xp.expand_dims(null.spread, axis) * int(not centred)) + 0 * program.low
    dual = (program.low + program.high) / 2 * int(centred)
    over, under = (xp.maximum(sign * residual, 0) + size * barrier for sign in (1, -1))
    residual, dual, over, under = xp.broadcast_arrays(residual, dual, over, under)
    size = size.max(axis, keepdims=True)
    softness, slack = (size, xp.full_like(size, 0.5)) if estimates else (xp.ones_like(size), xp.zeros_like(size))
    start = xp.broadcast_to(start, (len(start), size.size))
    return Iterate(start, residual, dual, program.high - dual, dual - program.low, over, under, softness, slack)


def _residual(program: Program, coef: Array) -> Array:
    return xp.where(program.weights == 0, 0, program.y - program.design.matvec(coef))


def _lengths(program: Program, point: Iterate, step: Iterate, linear: bool) -> tuple[Array, Array]:
    """Return the primal and the dual step lengths. Only a linear program can let them differ."""

    def steepest(*names: str) -> Array:
        rates = [-getattr(step, name) / getattr(point, name) for name in names]
        return xp.fmax(*rates).max(program.design.row_axis, keepdims=True)

    primal, dual = steepest("over", "under"), steepest("headroom", "legroom")
    if not linear:
        primal = dual = xp.maximum(xp.maximum(primal, dual), steepest("softness", "slack"))
    # After a short step, to go nearly all the way to the boundary would make the next one shorter still.
    least = max(1 - REACH, float(xp.finfo(primal.dtype).eps) ** exponents.BOUNDARY_CLEARANCE)
    rooms = (1 / xp.maximum(each, 0.5) for each in (primal, dual))
    primal, dual = (xp.minimum(room * (1 - xp.maximum(least, (1 - room) / (30 if linear else 5))), 1) for room in rooms)
    return primal, dual


def _moved(point: Iterate, step: Iterate, lengths: tuple[Array, Array], axis: int) -> Iterate:
    primal, dual = lengths
    each = Iterate(primal.squeeze(axis)[None], primal, dual, dual, dual, primal, primal, primal, primal)
    return jax.tree.map(lambda old, length, change: old + length * change, point, each, step)


def _outcome(objective: Objective, state: _State, null: NullModel, limits: Limits) -> Outcome:
    """An interior point only nears a zero, so what is within the tolerance of one is put there."""
    coef, datafit, softness = state.point.coef, objective.datafit, None
    if objective.l1 is not None:
        scale, _ = objective.scales(coef, null)
        slight = xp.where((objective.l1 > 0) & (xp.abs(coef) <= (limits.tol * scale / 4)[None]), coef, 0)
        coef = coef - xp.where((objective.shift(coef, slight, null) <= ROW_SLACK * limits.tol)[None], slight, 0)
    if datafit.family.estimates:
        softness, slack = (part.squeeze(datafit.design.row_axis) for part in state.point[-2:])
        softness = xp.where(softness < limits.tol * xp.maximum(slack, 0.1) * null.spread, 0, softness)
    value = datafit.given(softness).value(coef) + objective.penalty(objective.standard(coef))
    return Outcome(coef, xp.zeros_like(coef), value, state.converged, state.n_steps, state.condition, softness)
