"""A long, well-conditioned lasso, from its Gram matrix alone: all strengths descend together."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.arrays import Array
from jaxreg.linalg.products import matmul
from jaxreg.solvers.geometry.basis import scaling_of
from jaxreg.solvers.methods.proximal import accelerate
from jaxreg.solvers.objective.separable import Separable
from jaxreg.solvers.paths.lines import Lines
from jaxreg.solvers.problem import Problem, Solution

MAX_CONDITION = 1e3
MAX_ROUNDS = 8
MAX_TILE = 256
LEAST_VARIANCE = 1e-6  # of a column's mean square, below which it has lost too many digits


class _Sums(NamedTuple):
    """Weighted sums over some rows."""

    total: Array
    x: Array  # (p,)
    y: Array  # (B,)
    xx: Array
    xy: Array  # (B, p)
    yy: Array

    @classmethod
    def of(cls, X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> "_Sums":
        scaled, firsts = (
            X if (weights == 1).all() else X * np.sqrt(weights)[:, None],
            np.vstack([weights, y * weights]) @ X,
        )
        return cls(weights.sum(), firsts[0], y @ weights, scaled.T @ scaled, firsts[1:], np.square(y) @ weights)


class Moments:
    """Of a problem's rows, and so cheaply of any weights that lack only a few of them."""

    def __init__(self, problem: Problem) -> None:
        self.weights, y = np.asarray(problem.weights[0], float), problem.y - problem.offset
        # Measured from one of its own values, a column loses nothing to a large mean, and a constant one is all zeros.
        first, absent = np.argmax(self.weights), self.weights == 0
        self.anchor, self.level = (
            part.astype(float) * problem.intercept for part in (problem.X[0, first], y[:, first])
        )
        self.X, self.y = problem.X[0] - self.anchor, y - self.level[:, None]
        self.X[absent], self.y[:, absent] = 0, 0
        self.sums = _Sums.of(self.X, self.y, self.weights)
        self.varying = np.diagonal(self.sums.xx) > 1e-280
        self.usable = self.varying.any() and not self.X[:, ~self.varying].any()  # or else their squares underflow

    def begin(self, lines: Lines) -> Callable[[], Solution] | None:
        """Set the descent going, and return what waits for it; or None, if too many digits would be lost."""
        problem, first, varying = lines.problem, int(lines.problem.intercept), self.varying
        sums = self._sums(np.asarray(problem.weights[0], float))
        _, mean, level, gram, moments, squares = (part / sums.total for part in sums)
        variance, squares = np.diagonal(gram) - mean * mean, squares - first * level * level
        kept = variance * sums.total > LEAST_VARIANCE * np.diagonal(self.sums.xx)
        if not (self.usable and kept[varying].all()) or (squares * sums.total < LEAST_VARIANCE * self.sums.yy).any():
            return None
        centre, spread = np.r_[[1.0] * first, self.anchor + mean], np.r_[[0.0] * first, np.sqrt(variance)]
        scaling, places = (
            scaling_of(centre[:, None], spread[:, None], problem.intercept),
            np.flatnonzero(varying) + first,
        )
        if scaling.constant[places].any():
            return None
        scale = scaling.scale[places]
        gram = (gram - first * np.outer(mean, mean))[varying][:, varying] / (scale * scale.T)
        moments = (moments - first * np.outer(level, mean)).T[varying] / scale
        curve = (gram, *np.linalg.eigvalsh(gram)[[0, -1]])
        if not curve[2] < MAX_CONDITION * curve[1]:
            return None

        size, (l1, l2) = lines.alphas.size, (term[places] for term in lines.strengths(scaling))
        width, tiles = min(-(-size // 8) * 8, MAX_TILE), []
        for begin in range(0, size, width):
            own = np.unravel_index(np.minimum(np.arange(begin, begin + width), size - 1), lines.alphas.shape)
            with jax.default_matmul_precision("default"):  # see `linalg.products`
                tiles.append(_descend(curve, moments, squares, l1, l2, *own[:2], lines.alphas[own], lines.tol))

        def finish() -> Solution:
            slopes, objective, n_steps = (np.concatenate(parts, -1)[..., :size] for parts in zip(*tiles, strict=True))
            coef = np.zeros((problem.n_coef, size))
            coef[0], coef[places] = first * (self.level + level).repeat(size // len(level)), slopes
            return lines.solution(scaling, coef, objective, n_steps)

        return finish

    def _sums(self, weights: np.ndarray) -> _Sums:
        changed = np.flatnonzero(weights != self.weights)
        lost = self.weights[changed] - weights[changed]
        if (lost < 0).any() or 2 * lost.sum() > self.sums.total:
            return _Sums.of(self.X, self.y, weights)
        return _Sums(*map(np.subtract, self.sums, _Sums.of(self.X[changed], self.y[:, changed], lost)))


@jax.jit
def _descend(
    curve: tuple[Array, ...], moments: Array, squares: Array, l1: Array, l2: Array, *members: Array
) -> tuple[Array, ...]:
    """By rounds of FISTA in float32. The error is at most the optimality residual over the least eigenvalue."""
    (gram, least, greatest), (response, mix, alphas, tol) = curve, members
    term = Separable(l1[:, mix] * alphas[None], l2[:, mix] * alphas[None], None)
    moments, squares = moments[:, response], squares[response]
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
