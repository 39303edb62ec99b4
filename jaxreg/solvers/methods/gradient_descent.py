"""Gradient descent by an optax optimiser, for one problem. Only a Newton step can declare it converged."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg.arrays import Array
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
    coef: Array
    nuisance: Array | None
    memory: Any  # the optimiser's
    step: Array  # Newton's, when it was last taken
    error: Array
    threshold: Array  # an optimality residual at which it is worth taking again
    n_steps: Array


def descend(objective: Objective, descent: Descent, start: Array, response: NullModel, limits: Limits) -> Outcome:
    import optax  # slow to import

    term = objective.term
    optimizer = optax.with_extra_args_support(descent.optimizer)
    n = len(objective.rows.y)
    assert isinstance(term, Separable)
    size = n if descent.batch_size is None else min(descent.batch_size, n)
    unit, force = _units(objective.rows.family, response)
    budget = jnp.minimum(limits.max_steps, 2**30).astype(jnp.int32)

    def update(coef: Array, memory: Any, rows: Datafit, gradient: Array, drift: Array | float) -> tuple[Array, Any]:
        def value_at(scaled: Array) -> Array:
            coef = scaled * unit
            return ((rows.value(coef) + objective.penalty(coef))[0] + (drift * coef).sum()) / (unit * force)

        slope = term.steepest(coef, gradient)
        scaled, pull = coef / unit, slope / force
        with jax.numpy_dtype_promotion("standard"):  # which optax assumes
            move, memory = optimizer.update(pull, memory, scaled, value=value_at(scaled), grad=pull, value_fn=value_at)
        return term.confined(coef, slope, coef + unit * move.astype(coef.dtype)), memory

    def epoch(state: _State) -> _State:
        rows = objective.rows.given(state.nuisance).profiled(state.coef)
        gradient = rows.gradient(state.coef)
        residual = term.residual(state.coef, gradient).max()

        def judge() -> tuple[Array, Array, Array]:
            step = _newton_step(rows, term, state.coef, gradient)
            shift = objective.shift(state.coef, step, response)[0]
            error = jnp.maximum(objective.measure(state.coef, step, response)[0][0], shift / ROW_SLACK)
            error = jnp.maximum(error, limits.tol[0] * shift / TRUST)  # See `newton` for what these tests guarantee.
            return step, error, residual * jnp.clip(limits.tol[0] / error, 1e-3, 0.5)

        def on_minibatch(count: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            some = _minibatch(rows, jax.random.fold_in(jax.random.key(0), count), size)
            drift = gradient - some.gradient(state.coef)
            return update(*carry, some, some.gradient(carry[0]) + drift, drift)

        scale = objective.scales(state.coef, response)[0] * force / unit
        due = (residual <= jnp.minimum(state.threshold, 10 * limits.tol * scale)[0]) | (state.n_steps >= budget)
        step, error, threshold = lax.cond(due, judge, lambda: (state.step, state.error, state.threshold))
        end = jnp.minimum(state.n_steps + -(-n // size), budget)
        if size == n:
            coef, memory = update(state.coef, state.memory, rows, gradient, 0.0)
        else:
            coef, memory = lax.fori_loop(state.n_steps, end, on_minibatch, (state.coef, state.memory))
        finished = (error <= limits.tol[0]) | (state.n_steps >= budget) | ~jnp.isfinite(coef).all()
        # A negative threshold ends the loop.
        coef, threshold = jnp.where(finished, state.coef, coef), jnp.where(finished, -1, threshold)
        n_steps = jnp.where(finished, state.n_steps, end)
        return _State(coef, rows.family.nuisance, memory, step, error, threshold, n_steps)

    endless, nuisance = jnp.full((), jnp.inf, start.dtype), objective.rows.family.nuisance
    state = _State(start, nuisance, optimizer.init(start), 0 * start, endless, endless, jnp.int32(0))
    state = lax.while_loop(lambda state: state.threshold >= 0, epoch, state)
    value = objective.rows.given(state.nuisance).value(state.coef) + objective.penalty(state.coef)
    converged = state.error <= limits.tol
    coef = jnp.where(jnp.isfinite(value)[None], state.coef, start)
    return Outcome(coef, state.step, value, converged, state.n_steps[None], jnp.ones_like(value), state.nuisance)


def _units(family: Family, response: NullModel) -> tuple[Array, Array]:
    """Of the coefficients and of the gradient, in which a learning rate does not depend on y's units."""
    spread, one = response.spread[0], jnp.ones_like(response.spread[0])
    unitless = family.link == "log" or family.outward(response.level) is not None
    unit = one if unitless else jnp.where(spread > 0, spread, 1)
    if family.box and not family.estimates:
        return unit, jnp.minimum(family.box.high[0], unit)
    return unit, one if family.robust else unit * response.curvature[0]


def _minibatch(rows: Datafit, key: Array, size: int) -> Datafit:
    assert isinstance(rows.design, SharedDesign)
    n = len(rows.y)
    chosen = jax.random.randint(key, (size,), 0, n, jnp.int32)
    offset = rows.offset if rows.offset.shape[-2] == 1 else rows.offset[..., chosen, :]
    design = SharedDesign(rows.design.rows[chosen])
    weights = rows.weights[chosen] * (n / size)
    return rows.replace(design=design, y=rows.y[chosen], weights=weights, offset=offset)


def _newton_step(rows: Datafit, term: Separable, coef: Array, gradient: Array) -> Array:
    """On the coefficients that are free to move."""
    slope, curvatures = term.steepest(coef, gradient), rows.curvatures(coef)
    moving = ~term.stopped(coef) | (slope != 0)
    damping = jnp.finfo(coef.dtype).eps ** exponents.CG_DAMPING * rows.per_row(curvatures).sum()

    def times(vector: Array) -> Array:
        product = rows.gram_times(curvatures, jnp.where(moving, vector, 0)) + (term.l2 + damping) * vector
        return jnp.where(moving, product, vector)

    return solve_symmetric(times, -slope, lambda vector: vector, min(4 * len(coef), MAX_CONJUGATE_STEPS))
