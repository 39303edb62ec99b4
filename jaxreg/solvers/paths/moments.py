"""A long, well-conditioned lasso, from its Gram matrix alone: all strengths descend together."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.arrays import Array
from jaxreg.linalg.products import matmul
from jaxreg.solvers.geometry.basis import Scaling, scaling_of
from jaxreg.solvers.methods.proximal import accelerate
from jaxreg.solvers.objective.separable import Separable
from jaxreg.solvers.paths.lines import Lines
from jaxreg.solvers.problem import Problem, Solution

MAX_CONDITION = 1e3
MAX_ROUNDS = 8
MAX_TILE = 256
LEAST_VARIANCE = 1e-6  # of a column's mean square, below which it has lost too many digits


class Moments:
    """Of a problem's rows, and so cheaply of any weights that differ from its own on few of them."""

    def __init__(self, problem: Problem) -> None:
        self.weights, X = np.asarray(problem.weights[0], float), problem.X[0]
        # Measured from one of its own values, a column loses nothing to a large mean, and a constant one is all zeros.
        self.first = np.argmax(self.weights)
        self.anchor = X[self.first].astype(float) * problem.intercept
        self.rows = X - self.anchor
        self.rows[self.weights == 0] = 0
        self.gram = _gram(self.rows, self.weights)

    def solve(self, lines: Lines) -> Solution | None:
        problem, weights = lines.problem, np.asarray(lines.problem.weights[0], float)
        changed, total, first = np.flatnonzero(weights != self.weights), weights.sum(), int(problem.intercept)
        lost = self.weights[changed] - weights[changed]
        if (lost > 0).all() and 2 * lost.sum() < self.weights.sum():
            gram = (self.gram - _gram(self.rows[changed], lost)) / total
        else:
            gram = _gram(self.rows, weights) / total
        share, y = weights / total, np.where(weights > 0, problem.y - problem.offset, 0)
        level = y @ share * first
        y = y - level[:, None]
        mean, moments = np.split(np.vstack([share, y * share]) @ self.rows, [1])
        squares, varying = np.diagonal(self.gram) / total, np.diagonal(self.gram) > 0
        variance = np.diagonal(gram) - mean[0] ** 2
        if not (np.isfinite(gram).all() and (variance > LEAST_VARIANCE * squares)[varying].all() and varying.any()):
            return None
        if (np.abs(self.rows[:, ~varying]) > 0).any() or squares[varying].min() < 1e-280:  # their squares underflow
            return None

        centre, spread = np.r_[[1.0] * first, self.anchor + mean[0]], np.r_[[0.0] * first, np.sqrt(variance)]
        scaling = scaling_of(centre[:, None], spread[:, None], problem.intercept)
        scale, places = scaling.scale[first:, 0][varying], np.flatnonzero(varying) + first
        gram = (gram - first * mean.T * mean)[np.ix_(varying, varying)] / scale / scale[:, None]
        least, *_, greatest = np.linalg.eigvalsh(gram)[[0, -1]]
        if not greatest < MAX_CONDITION * least or scaling.constant[places].any():
            return None
        squares = np.square(y) @ share
        return _solve(lines, scaling, places, (gram, least, greatest), moments[:, varying] / scale, squares, level)


def _gram(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    rows = rows if (weights == 1).all() else rows * np.sqrt(weights)[:, None]
    return rows.T @ rows


def _solve(
    lines: Lines,
    scaling: Scaling,
    places: Array,
    curve: tuple[Array, ...],
    moments: Array,
    squares: Array,
    level: Array,
) -> Solution:
    size, (l1, l2) = lines.alphas.size, (term[places] for term in lines.strengths(scaling))
    width, done = min(-(-size // 8) * 8, MAX_TILE), []
    for begin in range(0, size, width):
        members = np.minimum(np.arange(begin, begin + width), size - 1)
        (response, mix, _), alphas = np.unravel_index(members, lines.alphas.shape), lines.alphas.ravel()[members]
        term = Separable(l1[:, mix] * alphas, l2[:, mix] * alphas, None)
        with jax.default_matmul_precision("default"):  # see `linalg.products`
            done.append(_descend(*curve, moments.T[:, response], squares[response], term, lines.problem.tol[...]))
    slopes, objective, n_steps = (np.concatenate(parts, axis=-1)[..., :size] for parts in zip(*done, strict=True))
    coef = np.zeros((lines.problem.n_coef, size))
    coef[0], coef[places] = level.repeat(size // len(level)), slopes
    return lines.solution(scaling, coef, objective, n_steps)


@jax.jit
def _descend(
    gram: Array, least: Array, greatest: Array, moments: Array, squares: Array, term: Separable, tol: Array
) -> tuple[Array, Array, Array]:
    """By rounds of FISTA in float32. The error is at most the optimality residual over the least eigenvalue."""
    rough, zero = (gram / greatest).astype(jnp.float32), jnp.zeros(moments.shape, jnp.float32)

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
        step = prox.to_step(accelerate(lambda step: matmul(rough, step), prox, zero, goal))
        return assess(coef + jnp.where(unit < jnp.inf, step, 0), count + 1)

    state = assess(jnp.zeros_like(moments), jnp.int32(0))
    coef, gradient, _, excess, count = lax.while_loop(lambda s: (s[3] > 1).any() & (s[4] < MAX_ROUNDS), advance, state)
    loss = squares + (coef * (gradient - moments)).sum(0)
    objective = jnp.maximum(loss, 0) / 2 + (term.l1 * jnp.abs(coef) + term.l2 * coef * coef / 2).sum(0)
    return coef, jnp.where(excess <= 1, objective, jnp.nan), jnp.full(len(objective), count)
