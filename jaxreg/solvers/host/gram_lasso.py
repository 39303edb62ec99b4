"""Penalised least squares from a Gram matrix: exactly, one strength after another, or all together by FISTA."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.arrays import Array, members_from
from jaxreg.linalg.products import matmul
from jaxreg.solvers.host.block_pivoting import SubgradientBounds, pivot
from jaxreg.solvers.host.gram import Gram, Moments
from jaxreg.solvers.host.path_problem import EPS, PathProblem, penalty
from jaxreg.solvers.methods.proximal_newton import fista
from jaxreg.solvers.objective.penalised import penalty_value
from jaxreg.solvers.objective.separable import Separable
from jaxreg.solvers.plan import MAX_FISTA_CONDITION, MIN_FISTA_FITS
from jaxreg.solvers.precision import GRAM_SAFETY
from jaxreg.solvers.problem import Solution

LEAST_OBJECTIVE = 1e-5  # of the response's mean square. Below it, the sums have lost too many of its digits.
MAX_ROUNDS = 8
MAX_TILE = 256


def begin(gram: Gram, run: Callable[..., Any] | None) -> Callable[[], Solution | None]:
    """Set the work going, and return what waits for it. That gives None if the matrix is too ill-conditioned.

    FISTA pays only when it is compiled, so it is used only if there is something to `run` it.
    """
    n_responses, n_mixes, length = gram.path.alphas.shape
    many = n_responses * n_mixes * min(length, len(gram.matrix)) > MIN_FISTA_FITS
    if run and many and gram.path.problem.bounds is None:
        least, greatest = np.linalg.eigvalsh(gram.matrix)[[0, -1]]
        if greatest < MAX_FISTA_CONDITION * least:
            return _together(gram, least, greatest, run)
    return lambda: exactly(gram)


def solve_one(path: PathProblem) -> Solution | None:
    if (gram := Moments(path.problem).gram(path)) is None or (solution := exactly(gram)) is None:
        return None
    if solution.objective[0] > LEAST_OBJECTIVE * gram.squares[0] or solution.status[0]:
        return solution
    # The fit is nearly exact, so its residuals give the objective.
    data, standard = path.standardised(), gram.scaling.from_user(solution.coef.T)
    l1, l2 = path.strengths(gram.scaling)
    residuals = data.y - data.offset - standard.T @ data.columns
    loss = np.square(residuals) @ data.norm_weights / 2
    return solution._replace(objective=loss + penalty(standard.T, l1[:, 0], l2[:, 0]))


def exactly(gram: Gram) -> Solution | None:
    from scipy.linalg import lapack  # slow to import

    path, k = gram.path, len(gram.matrix)
    l1, l2 = (term[gram.places] for term in path.strengths(gram.scaling))
    weakest = np.array(gram.matrix, order="C")
    weakest.flat[:: k + 1] += path.alphas.min() * l2.min(1)
    norm = lapack.dlange("1", weakest.T)
    factor, failed = lapack.dpotrf(weakest.T, 1, overwrite_a=True, clean=False)
    if failed or not GRAM_SAFETY * EPS * gram.cancellation < path.tol[0] * lapack.dpocon(factor, norm, "L")[0]:
        return None
    if path.problem.l1 is None and path.problem.bounds is None and path.alphas.size == 1:
        slopes = lapack.dpotrs(factor, gram.moments, 1)[0]
        return gram.solution(slopes, np.maximum(gram.squares - gram.moments.T @ slopes[:, 0], 0) / 2, np.ones(()))
    sign_costs = [np.where(bound[0, gram.places] == 0, np.inf, 0) for bound in path.problem.bounds or ()]
    down, up = sign_costs or np.zeros((2, k))
    walks = [
        _walk(gram, response, l1[:, mix], l2[:, mix], SubgradientBounds(up, down), path.alphas[response, mix])
        for response, mix in np.ndindex(path.alphas.shape[:2])
    ]
    slopes, objective = map(np.concatenate, zip(*walks, strict=True))
    return gram.solution(slopes.T, objective, np.ones(()))


def _walk(
    gram: Gram, response: int, l1: Array, l2: Array, sign_costs: SubgradientBounds, alphas: Array
) -> tuple[Array, Array]:
    """Return the slopes (L, m) and objectives of a path. Each active set's tangent predicts the next one's signs.

    Without a ridge term the path is that tangent, for as long as no sign changes.
    """
    from scipy.linalg import lapack

    linear, k, place = -gram.moments[:, response], len(l1), 0
    slopes = np.full((len(alphas), k), np.nan)
    slack = 32 * EPS * float(gram.squares[response]) ** 0.5
    curved = l2.any()
    coef = np.zeros(k)
    signs = -np.sign(linear) * (SubgradientBounds(*(alphas[0] * l1 + wall for wall in sign_costs)).excess(linear) > 0)
    while place < len(alphas):
        alpha, place = alphas[place], place + 1
        subgradients = SubgradientBounds(alpha * l1 + sign_costs.up, alpha * l1 + sign_costs.down)
        hessian = gram.matrix + np.diag(alpha * l2) if curved else gram.matrix
        active_set = pivot(hessian, linear, subgradients, coef, signs, k, slack)
        if active_set is None:
            break
        slopes[place - 1] = coef = active_set.coef
        if place == len(alphas):
            break
        signs, way = np.sign(coef), np.zeros(k)
        if len(active_set.active):
            way[active_set.active] = lapack.dpotrs(active_set.factor, (l1 * signs + l2 * coef)[active_set.active], 1)[0]
        turn = gram.matrix @ way
        # How far alpha may fall before each coefficient reaches 0, or its gradient reaches the kink.
        rising = (subgradients.up + active_set.gradient) / (l1 - turn)
        falling = (subgradients.down - active_set.gradient) / (l1 + turn)
        reach = np.stack([-coef / way, np.where(signs, -1, rising), np.where(signs, -1, falling)])
        reach[~(reach > 0)] = np.inf
        if not curved:
            count = np.searchsorted(alpha - alphas[place:], reach.min())
            slopes[place : place + count] = coef + (alpha - alphas[place : place + count, None]) * way
            place = place + count
        passed = reach < alpha - alphas[min(place, len(alphas) - 1)]
        signs = np.where(passed[1] != passed[2], 1.0 * passed[1] - passed[2], signs * ~passed[0])
    loss = gram.squares[response] + np.vecdot(slopes, slopes @ gram.matrix + 2 * linear)
    return slopes, np.maximum(loss, 0) / 2 + alphas * penalty(slopes, l1, l2)


def _together(gram: Gram, least: float, greatest: float, run: Callable[..., Any]) -> Callable[[], Solution]:
    path, size = gram.path, gram.path.alphas.size
    given = (gram.matrix, least, greatest), gram.moments, gram.squares
    l1, l2 = (term[gram.places] for term in path.strengths(gram.scaling))
    width, tiles = min(-(-size // 8) * 8, MAX_TILE), []
    for first in range(0, size, width):
        own = np.unravel_index(members_from(first, width, size), path.alphas.shape)
        tiles.append(run(_descend, *given, l1, l2, *own[:2], path.alphas[own], path.tol))
    return lambda: gram.solution(*(np.concatenate(parts, -1)[..., :size] for parts in zip(*tiles, strict=True)))


def _descend(
    curve: tuple[Array, ...], moments: Array, squares: Array, l1: Array, l2: Array, *members: Array
) -> tuple[Array, ...]:
    """Run rounds of FISTA in float32. The error is at most the KKT residual over the least eigenvalue."""
    gram, least, greatest = curve
    response, mix, alphas, tol = members
    term = Separable(l1[:, mix] * alphas[None], l2[:, mix] * alphas[None], None)
    moments, squares = moments[:, response], squares[response]
    gram32 = (gram / greatest).astype(jnp.float32)
    zero = jnp.zeros(moments.shape, jnp.float32)

    def assess(coef: Array, count: Array) -> tuple[Array, ...]:
        gradient = matmul(gram, coef) - moments
        residual = term.residual(coef, gradient)
        allowed = tol * jnp.maximum(jnp.abs(coef).max(0), 1e-3 * jnp.sqrt(squares))
        excess = jnp.where(residual.any(0), jnp.linalg.norm(residual, axis=0) / (least * allowed), 0)
        return coef, gradient, residual.max(0), excess, count

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        coef, gradient, residual, excess, count = state
        unit = jnp.where(excess > 1, residual, jnp.inf)[None]
        prox = term.prox(coef, gradient, unit, greatest[None, None], jnp.float32)
        goal = jnp.clip(0.3 / excess, 1e-4, 0.1).astype(jnp.float32)[None]
        step = prox.to_step(fista(lambda step: matmul(gram32, step), prox, zero, goal))
        return assess(coef + jnp.where(unit < jnp.inf, step, 0), count + 1)

    state = assess(jnp.zeros_like(moments), jnp.int32(0))
    coef, gradient, _, excess, count = lax.while_loop(lambda s: (s[3] > 1).any() & (s[4] < MAX_ROUNDS), advance, state)
    loss = squares + (coef * (gradient - moments)).sum(0)
    objective = jnp.maximum(loss, 0) / 2 + penalty_value(coef, term.l1, term.l2)
    return coef, jnp.where(excess <= 1, objective, jnp.nan), jnp.full(len(objective), count)
