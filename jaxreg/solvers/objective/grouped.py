"""The group lasso: the sum over groups of the norm of `l1 * coef`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from jax.typing import DTypeLike

from jaxreg.linalg.products import matmul
from jaxreg.solvers.objective.separable import Map, Prox

MAX_FINISHED_COLUMNS = 1024
MAX_FINISHING_STEPS = 150


class Grouped(NamedTuple):
    l1: Array  # (k, B), on standard coefficients
    groups: np.ndarray  # (k,), numbered from 0

    def shares(self, coef: Array) -> Array:
        """The penalty, in shares (k, B) whose derivatives are 0 in a group of zeros."""
        squares = jnp.square(self.l1 * coef)
        total = self._sum(squares)
        return squares * lax.rsqrt(jnp.where(total > 0, total, 1))

    def change(self, coef: Array, move: Array) -> Array:
        """How much the penalty grows, in shares (k, B) that do not cancel when the move is small."""
        both = self._norm(self.l1 * coef) + self._norm(self.l1 * (coef + move))
        return jnp.where(both == 0, 0, self.l1 * move * self.l1 * (2 * coef + move) / both)

    def slope(self, coef: Array, move: Array) -> Array:
        """The penalty's slope along a `move`, in shares (k, B)."""
        outward = self.l1 * jnp.where(self._norm(self.l1 * coef) > 0, coef, move)
        return jnp.where(outward == 0, 0, outward / self._norm(outward) * self.l1 * move)

    def residual(self, coef: Array, gradient: Array) -> Array:
        """A subgradient that is zero exactly at the minimum."""
        norm, scaled = self._norm(self.l1 * coef), self._over_l1(gradient)
        return jnp.abs(gradient + self.l1 * jnp.where(norm > 0, self.l1 * coef / norm, -self._into_ball(scaled)))

    def prox(self, origin: Array, gradient: Array, unit: Array, lipschitz: Array, dtype: DTypeLike) -> Prox:
        """As for `Separable`. The map is a plain shrinkage if, within a group, steps go as one over `l1` squared."""
        least = jax.ops.segment_min(jnp.where(self.l1 > 0, self.l1, jnp.inf), self.groups, self._count)[self.groups]
        stiffness = jnp.where(self.l1 > 0, jnp.square(self.l1 / least), 1)
        length = jnp.where(unit < jnp.inf, unit / lipschitz, 0)
        rate = 1 / (lipschitz * stiffness)

        def land(pull: Array) -> Array:
            goal = origin + (pull * lipschitz * length - gradient) * rate
            shrink = 1 - jnp.square(least) / (lipschitz * self._norm(self.l1 * goal))
            return goal * jnp.where(self.l1 > 0, jnp.maximum(shrink, 0), 1)

        def apply(target: Array, current: Array) -> Array:
            # The gradient step that led from `current` to `target` is shortened by the stiffness.
            pull = target.astype(origin.dtype) + (stiffness - 1) * current.astype(origin.dtype)
            return jnp.where(length > 0, (land(pull) - origin) / length, 0).astype(dtype)

        def to_step(found: Array) -> Array:
            removed = found == (-origin / length).astype(dtype)
            return jnp.where(removed, -origin, found.astype(origin.dtype) * length)

        return Prox(apply, stiffness.astype(dtype), to_step)

    def finish(self, block: Map, coef: Array, gradient: Array, n_rows: int) -> tuple[Array, Array]:
        """As for `Separable`, by primal-dual Newton steps while a smoothing of the norms shrinks to nothing.

        The method is Chan, Golub and Mulet's (1999), with Hintermüller and Stadler's symmetric matrix (2006).
        """
        if len(coef) > MAX_FINISHED_COLUMNS:
            return coef, jnp.ones(1, coef.dtype)
        hessian, eps = block(jnp.arange(len(coef))), jnp.finfo(coef.dtype).eps
        top = jnp.diagonal(hessian).max()
        l1 = self.l1
        together = self.groups[:, None] == self.groups[None]
        reach = jnp.abs(coef).max() + jnp.abs(gradient).max() / top
        scale = jnp.where(self._norm(l1) > 0, self._norm(l1), 1) * reach
        least, lengths = eps**1.25, 0.5 ** jnp.arange(24, dtype=coef.dtype)[None]

        def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
            new, dual, smoothing, _, _, count = state
            radius = jnp.hypot(self._norm(l1 * new), smoothing * scale)
            outward = l1 * new / radius
            bend = jnp.where(together, dual * outward.T + outward * dual.T, 0) / 2
            matrix = hessian + (jnp.eye(len(coef), dtype=coef.dtype) - bend) * (l1 * l1.T / radius)
            factor = lax.linalg.cholesky(matrix + jnp.diag(jnp.full(len(coef), eps ** (2 / 3) * top)))
            pull = gradient + matmul(hessian, new - coef)
            step = -cho_solve((factor, True), pull + l1 * outward)
            dual = self._into_ball(outward + (l1 * step - dual * self._sum(outward * l1 * step)) / radius)

            tried, moves = l1 * (new + step * lengths), l1 * step * lengths
            rises = moves * (2 * l1 * new + moves) / (jnp.hypot(self._norm(tried), smoothing * scale) + radius)
            rises += step * lengths * (pull + matmul(hessian, step) * lengths / 2)
            step *= lengths[0, jnp.argmax(rises.sum(0) <= 0)]
            moving = (smoothing > least) | (jnp.abs(step).max() > eps**0.75 * reach)
            # The smoothing shrinks only while the dual keeps up with it.
            landed = l1 * (new + step) / jnp.hypot(self._norm(l1 * (new + step)), smoothing * scale)
            smoothing = jnp.where(jnp.abs(landed - dual).max() < 0.3, jnp.maximum(smoothing / 8, least), smoothing)
            pivot = jnp.square(jnp.diagonal(factor)).min()
            return new + step, dual, smoothing, pivot, moving, count + 1

        dual = self._into_ball(self._over_l1(-gradient))
        state: tuple[Array, ...] = (coef, dual, jnp.asarray(1e-2, coef.dtype), top, jnp.asarray(True), jnp.int32(0))
        new, _, _, pivot, *_ = lax.while_loop(lambda state: state[4] & (state[5] < MAX_FINISHING_STEPS), advance, state)
        new = jnp.where((l1 > 0) & (self._norm(l1 * new) <= eps**0.75 * scale), 0, new)
        return jnp.where(jnp.isfinite(new).all(), new, coef), (top / pivot)[None]

    @property
    def _count(self) -> int:
        return int(self.groups.max()) + 1

    def _sum(self, values: Array) -> Array:
        """Over each coefficient's group."""
        return jax.ops.segment_sum(values, self.groups, self._count)[self.groups]

    def _norm(self, values: Array) -> Array:
        return jnp.sqrt(self._sum(values * values))

    def _into_ball(self, values: Array) -> Array:
        return values / jnp.maximum(self._norm(values), 1)

    def _over_l1(self, values: Array) -> Array:
        return jnp.where(self.l1 > 0, values / self.l1, 0)
