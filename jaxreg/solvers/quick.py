"""The fast path: a whole tile at once, mostly in float32. It never explains a failure, and never hides one.

Whatever is out of the ordinary, from a NaN to a collinear column, comes back as `NOT_CONVERGED`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg.linalg.products import Design, matmul
from jaxreg.solvers.basis import (
    Scaling,
    is_intercept,
    shift_intercept,
    standardise,
    standardise_exactly,
    whiten,
)
from jaxreg.solvers.newton import Limits, Stepper, minimise
from jaxreg.solvers.objective import Objective, Rows, standard_penalties, summarise, warm_start
from jaxreg.solvers.precision import is_resolved
from jaxreg.solvers.problem import Problem, Solution, Status
from jaxreg.solvers.proximal import ProximalStepper
from jaxreg.solvers.smooth import NewtonStepper

MAX_NEWTON_STEPS = 25
MAX_PROXIMAL_STEPS = 100


class Frame(NamedTuple):
    """A design made ready for the solver. When X is shared, that is done once for the whole batch."""

    scaling: Scaling
    design: Design
    rough: Design | None  # in float32
    row_length: Array  # (B,), the longest
    blanked: Array | None = None  # (n, 1): rows that were zeroed, and that no member may weight
    powers: Array | None = None  # (2 k, n): standard columns and their squares, for each member's own spread
    rotation: Design | None = None
    from_standard: Array | None = None
    amplification: Array | float = 1.0


def share_frame(problem: Problem, pooled: Array) -> Frame:
    """The frame of a shared X, for members whose weights are typically `pooled` (n,)."""
    design = problem.design()
    finite = jnp.isfinite(design[0]).all(1, keepdims=True)
    share = jnp.where(finite, pooled[:, None], 0)
    share /= share.sum()
    scaling = standardise_exactly(design, share, problem.intercept)
    standard = scaling.columns(design)
    blanked = ~(jnp.abs(standard[0]).max(1, keepdims=True) < 1e8)
    rows = standard = jnp.where(blanked[None], 0, standard)

    extras = {}
    if problem.standardize and (problem.l1 is not None or problem.l2 is not None):
        extras["powers"] = jnp.concatenate([standard[0].T, jnp.square(standard[0].T)])
    if not problem.proximal:
        # Whitened columns leave every member a Hessian near the identity, which float32 can handle.
        _, ridge = standard_penalties(problem, scaling, scaling.spread)
        whitening = whiten(standard[0], share, scaling, None if ridge is None else ridge.min(1, keepdims=True))
        rows = matmul(standard, whitening.to_standard[None])
        extras["rotation"] = Design.shared(whitening.to_standard[None], pairs=ridge is not None)
        extras.update(from_standard=whitening.from_standard, amplification=whitening.amplification)

    pairs = not problem.proximal
    rough = Design.shared(rows.astype(jnp.float32), pairs=pairs) if _starts_roughly(problem) else None
    exact = Design.shared(rows, pairs=pairs and rough is None)
    return Frame(scaling, exact, rough, _row_length(rows), blanked, **extras)


def solve_quickly(problem: Problem, frame: Frame | None) -> Solution:
    """Solve a tile, with the frame of its shared X or, given None, with one for each member."""
    family, members, k = problem.family, problem.size, problem.n_coef
    weights, y, offset = problem.weights.T, problem.y.T, problem.offset.T
    total = weights.sum(0)
    shared = frame is not None
    frame = frame or _own_frame(problem, weights / total[None])
    scaling = frame.scaling

    usable = family.in_support(y) & jnp.isfinite(offset)
    y, offset = jnp.where(usable, y, family.typical_mean), jnp.where(jnp.isfinite(offset), offset, 0)
    if frame.blanked is not None:
        usable &= ~frame.blanked
    valid = jnp.where(usable, jnp.minimum(weights, 0), -jnp.abs(weights)).min(0) == 0
    rows, response = summarise(Rows(family, frame.design, y, weights, offset, total), problem.intercept)
    valid &= jnp.isfinite(response.intercept + response.magnitude) & (total > 0)

    spread = scaling.spread
    if frame.powers is not None:
        mean, square = jnp.split(matmul(frame.powers, weights) / total[None], 2)
        variance = square - mean * mean
        spread = scaling.scale * jnp.sqrt(jnp.maximum(variance, 0))
        cancelled = variance <= jnp.finfo(y.dtype).eps ** 0.25 * square
        valid &= ~(cancelled & ~is_intercept(k, problem.intercept)).any(0)
    l1, l2 = standard_penalties(problem, scaling, spread)
    objective = Objective(rows, l1, l2, frame.rotation, jnp.asarray(frame.amplification, y.dtype))
    strengths = [part for part in (l1, l2) if part is not None]
    for part in strengths:
        valid &= (part >= 0).all(0)

    start = warm_start(problem, scaling, response)
    start = start if frame.from_standard is None else matmul(frame.from_standard, start)
    rough = None
    if frame.rough is not None:
        rough = Rows(family, frame.rough, *(part.astype(jnp.float32) for part in rows[2:]))

    stepper: Stepper
    if problem.proximal:
        stepper = ProximalStepper(objective, (k, members), problem.matrix_free, pooled=shared)
        # Nothing here would notice if unpenalised columns were collinear.
        valid &= ((sum(strengths, jnp.zeros_like(spread)) > 0) | is_intercept(k, problem.intercept)).all(0)
    else:
        stepper = NewtonStepper(objective, rough or rows, (k, members), frame.row_length)
    max_steps = jnp.minimum(problem.max_steps.min(), MAX_PROXIMAL_STEPS if problem.proximal else MAX_NEWTON_STEPS)
    limits = Limits(problem.tol, max_steps, float(jnp.finfo((rough or rows).y.dtype).eps) ** -0.65)
    start = jnp.broadcast_to(jnp.where(valid[None], start, jnp.nan), (k, members))
    outcome = minimise(objective, stepper, start, response, limits, intercept=problem.intercept, rough=rough)

    settled = outcome.converged & is_resolved(objective.amplification, outcome.condition)
    settled &= ~scaling.constant.any(0)
    coef = scaling.to_user(outcome.standard)
    coef = shift_intercept(coef, response.level) if problem.intercept else coef
    settled &= jnp.isfinite(coef).all(0)
    if family.eta_range != (-jnp.inf, jnp.inf):
        coefs = outcome.standard if frame.from_standard is None else matmul(frame.from_standard, outcome.standard)
        settled &= ~rows.reaches_edge(rows.eta(coefs))
    status = jnp.where(settled, Status.OK.value, Status.NOT_CONVERGED.value).astype(jnp.int32)
    return Solution(coef.T, outcome.objective, status, outcome.n_steps, jnp.zeros_like(coef.T))


def _own_frame(problem: Problem, share: Array) -> Frame:
    design = jnp.where(share.T[..., None] == 0, 0, problem.design())
    scaling = standardise(design, share, problem.intercept)
    rows = jnp.where(share.T[..., None] == 0, 0, scaling.columns(design))
    rough = Design(rows.astype(jnp.float32)) if _starts_roughly(problem) else None
    return Frame(scaling, Design(rows), rough, _row_length(rows))


def _starts_roughly(problem: Problem) -> bool:
    return problem.family.canonical and (problem.proximal or not problem.family.quadratic)


def _row_length(rows: Array) -> Array:
    return jnp.sqrt(jnp.square(rows).sum(2).max(1))
