"""Gradient descent by an optax optimiser, for one problem. Only a Newton step can declare it converged."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg.arrays import Array, Float, Int
from jaxreg.design import SharedDesign
from jaxreg.linalg.conjugate import solve_symmetric
from jaxreg.models.families.base import Family
from jaxreg.solvers import exponents
from jaxreg.solvers.methods.newton import TRUST, Limits, Outcome
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.null_model import NullModel
from jaxreg.solvers.objective.penalised import Objective
from jaxreg.solvers.objective.separable import Separable
from jaxreg.solvers.precision import ROW_SLACK
from jaxreg.solvers.problem import Descent

MAX_CONJUGATE_STEPS = 500


class _State(NamedTuple):
    coef: Float[Array, "k 1"]
    nuisance: Float[Array, "1"] | None
    memory: Any  # the optimiser's
    step: Float[Array, "k 1"]  # Newton's, when it was last taken
    error: Float[Array, ""]
    threshold: Float[Array, ""]  # a KKT residual at which it is worth taking again
    n_steps: Int[Array, ""]


def descend(objective: Objective, descent: Descent, start: Array, null: NullModel, limits: Limits) -> Outcome:
    import optax  # slow to import

    term, n = objective.term, len(objective.datafit.y)
    optimizer = optax.with_extra_args_support(descent.optimizer)
    assert isinstance(term, Separable)
    size = n if descent.batch_size is None else min(descent.batch_size, n)
    unit, force = _units(objective.datafit.family, null)
    budget = jnp.minimum(limits.max_steps, 2**30).astype(jnp.int32)

    def update(coef: Array, memory: Any, datafit: Datafit, gradient: Array, drift: Array | float) -> tuple[Array, Any]:
        def value_at(scaled: Array) -> Array:
            coef = scaled * unit
            return ((datafit.value(coef) + objective.penalty(coef))[0] + (drift * coef).sum()) / (unit * force)

        slope = term.steepest(coef, gradient)
        scaled, grad = coef / unit, slope / force
        with jax.numpy_dtype_promotion("standard"):  # which optax assumes
            move, memory = optimizer.update(grad, memory, scaled, value=value_at(scaled), grad=grad, value_fn=value_at)
        return term.confined(coef, slope, coef + unit * move.astype(coef.dtype)), memory

    def epoch(state: _State) -> _State:
        datafit = objective.datafit.given(state.nuisance).profiled(state.coef)
        gradient = datafit.gradient(state.coef)
        residual = term.residual(state.coef, gradient).max()

        def judge() -> tuple[Array, Array, Array]:
            step = _newton_step(datafit, term, state.coef, gradient)
            shift = objective.shift(state.coef, step, null)[0]
            error = jnp.maximum(objective.measure(state.coef, step, null)[0][0], shift / ROW_SLACK)
            error = jnp.maximum(error, limits.tol[0] * shift / TRUST)  # See `newton` for what these tests guarantee.
            return step, error, residual * jnp.clip(limits.tol[0] / error, 1e-3, 0.5)

        def on_minibatch(count: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            some = _minibatch(datafit, jax.random.fold_in(jax.random.key(0), count), size)
            drift = gradient - some.gradient(state.coef)
            return update(*carry, some, some.gradient(carry[0]) + drift, drift)

        scale = objective.scales(state.coef, null)[0] * force / unit
        due = (residual <= jnp.minimum(state.threshold, 10 * limits.tol * scale)[0]) | (state.n_steps >= budget)
        step, error, threshold = lax.cond(due, judge, lambda: (state.step, state.error, state.threshold))
        end = jnp.minimum(state.n_steps + -(-n // size), budget)
        if size == n:
            coef, memory = update(state.coef, state.memory, datafit, gradient, 0.0)
        else:
            coef, memory = lax.fori_loop(state.n_steps, end, on_minibatch, (state.coef, state.memory))
        finished = (error <= limits.tol[0]) | (state.n_steps >= budget) | ~jnp.isfinite(coef).all()
        # A negative threshold ends the loop.
        coef, threshold = jnp.where(finished, state.coef, coef), jnp.where(finished, -1, threshold)
        n_steps = jnp.where(finished, state.n_steps, end)
        return _State(coef, datafit.family.nuisance, memory, step, error, threshold, n_steps)

    endless, nuisance = jnp.full((), jnp.inf, start.dtype), objective.datafit.family.nuisance
    state = _State(start, nuisance, optimizer.init(start), 0 * start, endless, endless, jnp.int32(0))
    state = lax.while_loop(lambda state: state.threshold >= 0, epoch, state)
    value = objective.datafit.given(state.nuisance).value(state.coef) + objective.penalty(state.coef)
    converged = state.error <= limits.tol
    coef = jnp.where(jnp.isfinite(value)[None], state.coef, start)
    return Outcome(coef, state.step, value, converged, state.n_steps[None], jnp.ones_like(value), state.nuisance)


def _units(family: Family, null: NullModel) -> tuple[Array, Array]:
    """Return units of the coefficients and of the gradient in which a learning rate does not depend on y's."""
    spread, one = null.spread[0], jnp.ones_like(null.spread[0])
    unitless = family.link == "log" or family.outward(null.level) is not None
    unit = one if unitless else jnp.where(spread > 0, spread, 1)
    if family.box and not family.estimates:
        return unit, jnp.minimum(family.box.high[0], unit)
    return unit, one if family.robust else unit * null.curvature[0]


def _minibatch(datafit: Datafit, key: Array, size: int) -> Datafit:
    assert isinstance(datafit.design, SharedDesign)
    n = len(datafit.y)
    chosen = jax.random.randint(key, (size,), 0, n, jnp.int32)
    offset = datafit.offset if datafit.offset.shape[-2] == 1 else datafit.offset[..., chosen, :]
    design = SharedDesign(datafit.design.rows[chosen])
    weights = datafit.weights[chosen] * (n / size)
    return datafit.replace(design=design, y=datafit.y[chosen], weights=weights, offset=offset)


def _newton_step(datafit: Datafit, term: Separable, coef: Array, gradient: Array) -> Array:
    """Take Newton's step on the coefficients that are free to move, by conjugate gradients."""
    slope, curvatures = term.steepest(coef, gradient), datafit.curvatures(coef)
    moving = ~term.stopped(coef) | (slope != 0)
    damping = jnp.finfo(coef.dtype).eps ** exponents.CG_DAMPING * datafit.per_row(curvatures).sum()

    def matvec(vector: Array) -> Array:
        product = datafit.gram_matvec(curvatures, jnp.where(moving, vector, 0)) + (term.l2 + damping) * vector
        return jnp.where(moving, product, vector)

    return solve_symmetric(matvec, -slope, lambda vector: vector, min(4 * len(coef), MAX_CONJUGATE_STEPS))
