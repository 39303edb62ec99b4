"""The one solver loop: step to the minimum of a quadratic model, backtrack if that fails, stop when certain.

Each turn makes one pass over the data. A `Stepper` supplies the model, whose Hessian is kept from turn to turn
while it serves. Given a float32 copy of the data, the loop runs on that until every member is nearly there;
only a pass at full precision can declare a member converged.
"""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from jaxreg.solvers.basis import is_intercept
from jaxreg.solvers.objective import Objective, Response, Rows

RUNNING, CONVERGED, STOPPED = 0.0, 1.0, 2.0
SMALL_STEP = 1e-3  # relative to the coefficients; such a step hardly changes the Hessian


class Point(NamedTuple):
    """Where a stepper is asked for a step."""

    coef: Array  # (k, B)
    standard: Array
    gradient: Array  # of the loss alone
    bend: Array  # (B,): the change in gradient along the step that led here, times that step
    wanted: Array  # (B,): the members that need a step


class Proposal(NamedTuple):
    step: Array
    bend: Array  # as in `Point`, but as the model predicts it
    model: Any


class Stepper(Protocol):
    def blank(self) -> Any:
        """A model of the right shapes, to be replaced on the first turn."""

    def build(self, model: Any, rows: Rows, eta: Array, wanted: Array) -> Any:
        """The model with the Hessian at `eta`."""

    def is_stale(self, model: Any, rate: Array) -> Array:
        """Whether each member needs a new Hessian, given the ratio of its last two steps."""

    def propose(self, model: Any, point: Point) -> Proposal: ...

    def doubt(self, model: Any, rate: Array) -> Array:
        """The error that may be left after a step, as a multiple of the step."""

    def condition(self, model: Any) -> Array:
        """An estimate of the Hessian's condition number."""


class Limits(NamedTuple):
    tol: Array
    max_steps: Array
    max_condition: float


class Outcome(NamedTuple):
    standard: Array  # (k, B)
    step: Array  # the last one proposed, in standard coefficients
    objective: Array
    converged: Array
    n_steps: Array
    condition: Array


class _Progress(NamedTuple):
    """One number a member for each field. They travel as one array, which compiles to one kernel, not ten."""

    phase: Array  # RUNNING, CONVERGED or STOPPED
    n_steps: Array
    value: Array  # the objective at `coef`, and in the end at `coef + step`
    decrease: Array  # what the step would gain if the loss were linear
    size: Array  # of the step, relative to the coefficients
    rate: Array  # the ratio of the last two steps
    ready: Array  # 1 once float32 passes have no more to give
    stale: Array  # 1 if the Hessian must be rebuilt
    condition: Array


class _State(NamedTuple):
    coef: Array  # the last point accepted
    step: Array  # to be tried next
    gradient: Array
    progress: Array
    model: Any
    turn: Array


def minimise(
    objective: Objective,
    stepper: Stepper,
    start: Array,
    response: Response,
    limits: Limits,
    *,
    intercept: bool,
    rough: Rows | None = None,
) -> Outcome:
    """Minimise from `start` (k, B). `rough` is the float32 data, and is only for a convex loss with no edge."""
    rows, dtype = objective.rows, start.dtype
    eps, rough_eps = float(jnp.finfo(dtype).eps), float(jnp.finfo(jnp.float32).eps)

    def evaluate(coef: Array, precise: Array) -> tuple[Array, Array, Array]:
        def exactly() -> tuple[Array, Array, Array]:
            eta = rows.eta(coef)
            return eta.astype((rough or rows).y.dtype), rows.gradient(eta), rows.value(eta)

        def roughly(rough: Rows) -> tuple[Array, Array, Array]:
            eta = rough.eta(coef)
            return eta, rough.gradient(eta).astype(dtype), jnp.zeros(coef.shape[1], dtype)

        return exactly() if rough is None else lax.cond(precise, exactly, lambda: roughly(rough))

    def measure(coef: Array, standard: Array, step: Array, move: Array) -> tuple[Array, Array]:
        """A step's size relative to the coefficients, and the size that one rounding error would have."""
        slopes = jnp.where(is_intercept(len(standard), intercept), 0, standard + move)
        scale = jnp.maximum(_largest(slopes), 1e-3 * response.spread)
        reach = _largest(coef + step) + response.magnitude + jnp.finfo(dtype).tiny / eps**2
        scale = jnp.maximum(scale, eps * reach)
        size = _largest(move) / scale
        if objective.rotation is not None:  # huge coefficients of near-collinear columns must not hide a step
            size = jnp.maximum(size, _largest(step) / reach)
        return size, reach / scale

    def advance(state: _State) -> _State:
        last = _Progress(*state.progress)
        running, first = last.phase == RUNNING, state.turn == 0
        precise = jnp.asarray(True) if rough is None else jnp.all(~running | (last.ready > 0))

        coef = state.coef + state.step
        standard = objective.standard(coef)
        eta, gradient, loss = evaluate(coef, precise)
        value = loss + objective.penalty(standard)

        # The line search. Slopes judge a step even where the objective's values differ only by rounding.
        bend = ((gradient - state.gradient) * state.step).sum(0)
        better = (bend <= 1.9 * last.decrease) | (last.ready > 0)
        if rough is None:
            better &= (value <= last.value + eps**0.5 * jnp.abs(last.value)) | (last.size < SMALL_STEP)
        accepted = running & jnp.isfinite(bend + value) & (better | first)

        model = lax.cond(
            jnp.any(accepted & (last.stale > 0)),
            lambda: stepper.build(state.model, rough or rows, eta, accepted),
            lambda: state.model,
        )
        step, predicted_bend, model = stepper.propose(model, Point(coef, standard, gradient, bend, accepted))
        move = objective.standard(step)
        decrease = -(gradient * step).sum(0) - objective.penalty_change(standard, move)
        size, rounding = measure(coef, standard, step, move)

        # Once a member is ready, float32 noise fills its steps, and their ratio says nothing.
        noisy = (last.ready == 1) & (rough is not None)
        rate = jnp.where(noisy, last.rate, jnp.where(first, 1, jnp.fmin(size / last.size, 1)))
        doubt, condition = stepper.doubt(model, rate), stepper.condition(model)
        predicted = value - decrease + predicted_bend / 2
        if rows.family.quadratic:  # after one long step to a close fit, the predicted objective has cancelled
            doubt = jnp.minimum(doubt * jnp.fmax(value / jnp.abs(predicted), 1), jnp.maximum(doubt, 1))
        at_floor = size <= 4 * eps * objective.amplification * rounding
        converged = precise & ((size * doubt <= limits.tol) | at_floor) & jnp.isfinite(doubt)
        sound = jnp.isfinite(size) & (condition <= limits.max_condition)

        stalled = (rate > 0.7) & (size < SMALL_STEP / 10)
        nearly = (size * rate * doubt <= limits.tol) | (size * rate <= 4 * rough_eps * rounding) | stalled
        ready = jnp.where(precise, 2 * (size <= 10 * limits.tol), jnp.maximum(last.ready, nearly))
        moved = _Progress(
            phase=jnp.where(sound, jnp.where(converged, CONVERGED, RUNNING), STOPPED),
            n_steps=last.n_steps + 1,
            value=jnp.where(converged, jnp.maximum(predicted, 0), value),
            decrease=decrease,
            size=size,
            rate=rate,
            ready=jnp.where(precise & (rough is not None), 2, ready),
            stale=stepper.is_stale(model, jnp.where(first, 0, rate)) & (size > SMALL_STEP),
            condition=condition,
        )

        # A refused step shrinks to where the slope would vanish if it changed linearly.
        shrink = jnp.where(jnp.isfinite(bend), jnp.clip(last.decrease / bend, 0.1, 0.5), 0.1)
        refused = last._replace(
            phase=jnp.where(first, STOPPED, last.phase),
            n_steps=last.n_steps + 1,
            decrease=shrink * last.decrease,
            size=shrink * last.size,
            stale=jnp.ones_like(shrink),
        )
        progress = jnp.where(accepted[None], _pack(moved, dtype), _pack(refused, dtype))
        return _State(
            coef=jnp.where(accepted[None], coef, state.coef),
            step=jnp.where(accepted[None], step, jnp.where(running, shrink, 1)[None] * state.step),
            gradient=jnp.where(accepted[None], gradient, state.gradient),
            progress=jnp.where(running[None], progress, state.progress),
            model=model,
            turn=state.turn + 1,
        )

    def unfinished(state: _State) -> Array:
        return jnp.any(_Progress(*state.progress).phase == RUNNING) & (state.turn < limits.max_steps)

    zero, nothing = jnp.zeros(start.shape[1], dtype), jnp.zeros_like(start)
    progress = _Progress(*[zero] * len(_Progress._fields))._replace(stale=zero + 1)
    state = _State(start, nothing, nothing, _pack(progress, dtype), stepper.blank(), jnp.zeros((), dtype))
    state = lax.while_loop(unfinished, advance, state)

    end = _Progress(*state.progress)
    converged = end.phase == CONVERGED
    standard = objective.standard(state.coef + jnp.where(converged[None], state.step, 0))
    steps = end.n_steps.astype(jnp.int32)
    return Outcome(standard, objective.standard(state.step), end.value, converged, steps, end.condition)


def _largest(values: Array) -> Array:
    return jnp.abs(values).max(0)


def _pack(progress: _Progress, dtype: Any) -> Array:
    return jnp.stack([field.astype(dtype) for field in jnp.broadcast_arrays(*progress)])
