"""The one solver loop: step to the minimum of a quadratic model, backtrack if that fails, stop when certain.

Each turn makes one pass over the data. A `Stepper` supplies the model, whose Hessian is kept from turn to turn
while it serves. Given a float32 copy of the data, the loop runs on that until every member is nearly there;
only a pass at full precision can declare a member converged. A number that the family estimates is put at its best
for each point tried, so the loop minimises the profile of the objective.

What convergence guarantees
---------------------------
A short Newton step proves nothing alone. One far-out or heavy row can supply nearly all the curvature and lose it
within the step, and it also inflates the standard coefficients, against which steps are measured. So a step must
pass two tests, and both look at its `shift`: the most that it moves any one row's eta, however light that row is.

1. The shift lies within the stepper's `trust`, over which no row's curvature changes much. The quadratic model then
   holds for every row. For a logistic or Poisson loss this proves that an optimum exists: the slopes that the model
   predicts balance exactly, and each keeps a value that the loss's slope can take, so they are a feasible dual point.
   Its duality gap is about the decrease that the step promises. On separated data the shift never falls below 1.
2. The error left after the step is within the tolerance, both in the standard coefficients and, to `ROW_SLACK` times
   that, in each row's eta; or else the step is no larger than rounding. That error is the step times `r / (1 - r)`,
   where `r` is the stepper's cautious estimate of the rate of convergence.

Neither test depends on the columns' units or on the weights. Rounding could still fake a balance in a direction that
has next to no curvature, so the Hessian's condition is limited here, and the basis's by `precision.is_resolved`.
"""

from typing import Any, NamedTuple, Protocol

import jax

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float, Int
from jaxreg.models.families.base import ANY
from jaxreg.solvers import exponents
from jaxreg.solvers.methods.line_search import search
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.null_model import NullModel
from jaxreg.solvers.objective.penalised import Objective
from jaxreg.solvers.precision import FLOAT32_SAFETY, ROW_SLACK

RUNNING, CONVERGED, STOPPED = 0.0, 1.0, 2.0
SMALL_STEP = 1e-3  # relative to the coefficients; such a step hardly changes the Hessian
MAX_STRETCH = 4.0  # of a searched step. On separated data there is no minimum along it.
TRUST = 0.01  # Far down a tail, Newton steps shift a row by 1 for a logit, and by no less than this for a cloglog link.


class Point(NamedTuple):
    """Where a stepper is asked for a step."""

    coef: Float[Array, "k B"]
    standard: Float[Array, "k B"]
    gradient: Float[Array, "k B"]  # of the loss alone
    step: Float[Array, "k B"]  # that led here
    change: Float[Array, "k B"]  # in the gradient, over that step
    wanted: Bool[Array, " B"]  # the members that need a step
    first: Bool[Array, ""]  # whether this is the start
    nuisance: Float[Array, " B"] | None


class Proposal(NamedTuple):
    step: Float[Array, "k B"]
    curvature: Float[Array, " B"]  # the predicted change in the smooth terms' gradient over the step, times the step
    model: Any


class Verdict(NamedTuple):
    error: Float[Array, " B"]  # what may be left after this step, relative to the coefficients
    outlook: Float[Array, " B"]  # what that is likely to be after the next
    stale: Bool[Array, " B"]  # whether the next step needs a new Hessian
    condition: Float[Array, " B"]  # an estimate of the Hessian's condition number
    trust: Float[Array, " B"] | float = TRUST  # the greatest shift over which the model holds
    amplification: Float[Array, " B"] | float = 1.0  # of rounding errors, beyond that by the basis


class Stepper(Protocol):
    def first_model(self, start: Array) -> tuple[Any, bool]:
        """Return a model to begin with, and whether it must be built before it is used."""

    def build(self, model: Any, point: Point) -> Any:
        """Return the model with the Hessian at this point."""

    def propose(self, model: Any, point: Point) -> Proposal: ...

    def judge(self, model: Any, size: Array, rate: Array, tol: Array) -> Verdict:
        """Judge a step of this relative `size`, which is `rate` times the last."""


class Limits(NamedTuple):
    tol: Float[Array, "#B"]
    max_steps: Float[Array, ""]
    max_condition: float


class Outcome(NamedTuple):
    coef: Float[Array, "k B"]
    step: Float[Array, "k B"]  # the last one proposed
    objective: Float[Array, " B"]
    converged: Bool[Array, " B"]
    n_steps: Int[Array, " B"]
    condition: Float[Array, " B"]
    nuisance: Float[Array, " B"] | None


class _Progress(NamedTuple):
    """Each field is (B,). They travel as one array, which compiles to one kernel and not ten."""

    phase: Array  # RUNNING, CONVERGED or STOPPED
    n_steps: Array
    value: Array  # the objective at `coef`, and in the end at `coef + step`
    decrease: Array  # what the step would gain if the smooth terms were linear
    size: Array  # of the step, relative to the coefficients
    ready: Array  # 1 once float32 passes have no more to give
    stale: Array  # 1 if the Hessian must be rebuilt
    condition: Array


class _State(NamedTuple):
    coef: Float[Array, "k B"]  # the last point accepted
    step: Float[Array, "k B"]  # to be tried next
    gradient: Float[Array, "k B"]
    nuisance: Float[Array, " B"] | None
    progress: Float[Array, "fields B"]
    model: Any
    turn: Float[Array, ""]


def minimise(
    objective: Objective,
    stepper: Stepper,
    start: Float[Array, "k B"],
    null: NullModel,
    limits: Limits,
    datafit32: Datafit | None = None,
    *,
    valued: bool = True,
    searching: bool = False,
) -> Outcome:
    """Minimise the objective from `start`.

    `datafit32` is a `tame` family's datafit in float32. Passes over it find slopes alone, and if it is the
    objective's own there are no others. Unless the outcome must be `valued`, the others do the same. A tile of
    one may be `searching`: each step that is beyond the model's trust then goes to the minimum along its line.
    """
    datafit, dtype = objective.datafit, start.dtype
    eps, eps32 = float(xp.finfo(dtype).eps), float(xp.finfo(xp.float32).eps)
    staged = datafit32 is not None and datafit32 is not datafit
    convex = not (datafit.family.indefinite or objective.problem.firth)
    by_value = datafit32 is None and not (searching and convex)

    def searched(
        coef: Array, step: Array, gradient: Array, nuisance: Array | None, wanted: Array, turn: Array
    ) -> Array:
        def slope(length: Array) -> Array:
            moved = coef + length * step
            data = datafit.given(nuisance).profiled(moved)
            value, gradient = data.value_and_gradient(moved) if datafit.family.edges else (0, data.gradient(moved))
            return ((gradient * step).sum(0) + objective.penalty_slope(moved, step) + 0 * value)[0]

        first = (gradient * step).sum(0) + objective.penalty_slope(coef, step)
        # A stretched step overshoots in the coefficients that have already converged, so the next is not stretched.
        longest = xp.where((turn % 2 == 0) & (convex and not objective.problem.proximal), MAX_STRETCH, 1.0)
        return step * search(slope, xp.where(wanted, first, 0)[0], xp.fmin(longest, datafit.longest(coef, step)[0]))

    def evaluate(coef: Array, nuisance: Array | None, precise: Array) -> tuple[Array, Array, Array | None]:
        def on(data: Datafit, *, valued: bool) -> tuple[Array, Array, Array | None]:
            data = data.given(nuisance).profiled(coef)
            both = data.value_and_gradient(coef) if valued else (xp.zeros_like(coef[0]), data.gradient(coef))
            found = data.family.nuisance
            return both[0].astype(dtype), both[1].astype(dtype), None if found is None else found.astype(dtype)

        if datafit32 is None or not staged:
            return on(datafit, valued=datafit32 is None)
        return xp.cond(precise, lambda: on(datafit, valued=valued), lambda: on(datafit32, valued=False))

    def advance(state: _State) -> _State:
        last = _Progress(*state.progress)
        running, first = last.phase == RUNNING, state.turn == 0
        precise = (~running | (last.ready > 0)).all() if staged else xp.asarray(True)

        coef = state.coef + state.step
        standard = objective.standard(coef)
        loss, gradient, nuisance = evaluate(coef, state.nuisance, precise)
        value = loss + objective.penalty(standard)

        # This is the line search. Slopes judge a step even where the objective's values differ only by rounding.
        change = gradient - state.gradient
        curvature = (change * state.step).sum(0) + objective.ridge_curvature(state.step)
        better = (curvature <= 1.9 * last.decrease) | (last.ready > 0)
        if by_value:
            # Losses can be compared only under one nuisance.
            rise = value - last.value + (0 if nuisance is None else datafit.given(state.nuisance).value(coef) - loss)
            better = better & ((rise <= eps**exponents.ALLOWED_RISE * xp.abs(last.value)) | (last.size < SMALL_STEP))
        accepted = running & xp.isfinite(curvature + value) & (better | first)

        point = Point(coef, standard, gradient, state.step, change, accepted, first, nuisance)
        model = xp.cond((accepted & (last.stale > 0)).any(), stepper.build, lambda same, _: same, state.model, point)
        step, predicted, model = stepper.propose(model, point)
        stride, rounding = objective.measure(coef + step, step, null)
        shift = objective.shift(coef, step, null)
        size = xp.maximum(stride, shift / ROW_SLACK)

        rate = xp.where(first, 1, xp.fmin(size / last.size, 1))
        verdict = stepper.judge(model, size, rate, limits.tol)
        if searching:
            step = searched(coef, step, gradient, nuisance, accepted & (shift > verdict.trust), state.turn)
        decrease = -(gradient * step).sum(0) - objective.penalty_change(standard, objective.standard(step))
        decrease = decrease + objective.ridge_curvature(step) / 2

        converged = precise & (shift <= verdict.trust)
        if not xp.surely(~converged):
            amplification = objective.amplification * verdict.amplification
            at_floor = (stride <= 4 * eps * amplification * rounding) & (verdict.error <= 20 * size)
            if searching:  # A light row may still be on its way, while the others hold only rounding.
                at_floor = at_floor & ((shift <= limits.tol) | ((rate > 0.5) & ~first))
            # The objective is extrapolated over the last step, which must therefore gain only a small fraction of it.
            slight = (decrease <= 1e-4 * xp.abs(value)) | (size < eps**exponents.NEGLIGIBLE_STEP) | (not valued)
            converged = converged & (((verdict.error <= limits.tol / 2) & slight) | at_floor)
            value = xp.where(converged, xp.maximum(value - decrease + predicted / 2, xp.minimum(value, 0)), value)
        reliable = xp.isfinite(size) & (verdict.condition <= limits.max_condition)
        if not staged:
            ready = size <= 10 * limits.tol
        else:
            stalled = (stride * rate <= 4 * eps32 * rounding) | ((rate > 0.7) & (size < SMALL_STEP / 10))
            ready = (last.ready > 0) | (verdict.outlook <= limits.tol / FLOAT32_SAFETY) | stalled
        moved = _Progress(
            phase=xp.where(reliable, converged.astype(dtype) * CONVERGED, STOPPED),
            n_steps=last.n_steps + 1,
            value=value,
            decrease=decrease,
            size=size,
            ready=ready,
            stale=verdict.stale,
            condition=verdict.condition,
        )

        if xp.surely(accepted):
            return _State(coef, step, gradient, nuisance, _pack(moved, dtype), model, state.turn + 1)

        # A refused step shrinks to where the slope would vanish if it changed linearly.
        shrink = last.decrease / (xp.maximum(curvature, 2 * (rise + last.decrease)) if by_value else curvature)
        blind = 0.1 if datafit.family.eta_range == ANY else 0.4  # past an edge, a step is seldom far too long
        shrink = xp.where(xp.isfinite(curvature + value), xp.fmin(xp.maximum(shrink, 0.1), 0.5), blind)
        refused = last._replace(
            phase=xp.where(first, STOPPED, last.phase),
            n_steps=last.n_steps + 1,
            decrease=shrink * last.decrease,
            size=shrink * last.size,
            stale=xp.ones_like(shrink),
        )
        progress = xp.where(accepted[None], _pack(moved, dtype), _pack(refused, dtype))
        return _State(
            coef=xp.where(accepted[None], coef, state.coef),
            step=xp.where(accepted[None], step, xp.where(running, shrink, 1)[None] * state.step),
            gradient=xp.where(accepted[None], gradient, state.gradient),
            nuisance=jax.tree.map(lambda new, old: xp.where(accepted, new, old), nuisance, state.nuisance),
            progress=xp.where(running[None], progress, state.progress),
            model=model,
            turn=state.turn + 1,
        )

    def unfinished(state: _State) -> Array:
        return (state.progress[0] == RUNNING).any() & (state.turn < limits.max_steps)

    zero, nothing = xp.zeros(start.shape[1], dtype), xp.zeros_like(start)
    model, unbuilt = stepper.first_model(start)
    progress = _Progress(*[zero] * len(_Progress._fields))._replace(stale=zero + int(unbuilt))
    nuisance = None if datafit.family.nuisance is None else zero + datafit.family.nuisance.astype(dtype)
    state = _State(start, nothing, nothing, nuisance, _pack(progress, dtype), model, xp.zeros((), dtype))
    state = xp.while_loop(unfinished, advance, state)

    end = _Progress(*state.progress)
    converged = end.phase == CONVERGED
    coef = state.coef + xp.where(converged[None], state.step, 0)
    return Outcome(coef, state.step, end.value, converged, end.n_steps.astype(xp.int32), end.condition, state.nuisance)


def _pack(progress: _Progress, dtype: Any) -> Array:
    if not xp.eager:
        return xp.stack([field.astype(dtype) for field in xp.broadcast_arrays(*progress)])
    packed = xp.empty((len(progress), len(progress.phase)), dtype)
    for place, field in enumerate(progress):
        packed[place] = field
    return packed
