"""The group lasso: the sum over groups of the norm of `l1 * coef`."""

from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float, Int
from jaxreg.linalg.products import matmul
from jaxreg.solvers import exponents
from jaxreg.solvers.objective.separable import Map, Prox

MAX_FINISHED_COLUMNS = 1024
MAX_FINISHING_STEPS = 150


class GroupPenalty(NamedTuple):
    l1: Float[Array, "k B"]  # on standard coefficients
    groups: Int[np.ndarray, " k"]  # numbered from 0

    def terms(self, coef: Array) -> Array:
        """Return the penalty in terms (k, B) whose derivatives are 0 in a group of zeros."""
        squares = xp.square(self.l1 * coef)
        total = self._sum(squares)
        return squares * xp.rsqrt(xp.where(total > 0, total, 1))

    def change(self, coef: Array, move: Array) -> Array:
        """Return the penalty's growth in terms (k, B) that do not cancel when the move is small."""
        both = self._norm(self.l1 * coef) + self._norm(self.l1 * (coef + move))
        return xp.where(both == 0, 0, self.l1 * move * self.l1 * (2 * coef + move) / both)

    def slope(self, coef: Array, move: Array) -> Array:
        outward = self.l1 * xp.where(self._norm(self.l1 * coef) > 0, coef, move)
        return xp.where(outward == 0, 0, outward / self._norm(outward) * self.l1 * move)

    def residual(self, coef: Array, gradient: Array) -> Array:
        """Return the KKT residual, which is zero exactly at the minimum."""
        norm, scaled = self._norm(self.l1 * coef), self._over_l1(gradient)
        return xp.abs(gradient + self.l1 * xp.where(norm > 0, self.l1 * coef / norm, -self._into_ball(scaled)))

    def prox(self, origin: Array, gradient: Array, unit: Array, lipschitz: Array, dtype: DTypeLike) -> Prox:
        """See `Separable`. The map is a plain shrinkage if, within a group, steps go as one over `l1` squared."""
        least = xp.segment_min(xp.where(self.l1 > 0, self.l1, xp.inf), self.groups, self._count)[self.groups]
        stiffness = xp.where(self.l1 > 0, xp.square(self.l1 / least), 1)
        length = xp.where(unit < xp.inf, unit / lipschitz, 0)
        rate = 1 / (lipschitz * stiffness)

        def land(step: Array) -> Array:
            goal = origin + (step * lipschitz * length - gradient) * rate
            shrink = 1 - xp.square(least) / (lipschitz * self._norm(self.l1 * goal))
            return goal * xp.where(self.l1 > 0, xp.maximum(shrink, 0), 1)

        def apply(target: Array, current: Array) -> Array:
            # The gradient step that led from `current` to `target` is shortened by the stiffness.
            step = target.astype(origin.dtype) + (stiffness - 1) * current.astype(origin.dtype)
            return xp.where(length > 0, (land(step) - origin) / length, 0).astype(dtype)

        def to_step(found: Array) -> Array:
            removed = found == (-origin / length).astype(dtype)
            return xp.where(removed, -origin, found.astype(origin.dtype) * length)

        return Prox(apply, stiffness.astype(dtype), to_step)

    def finish(self, block: Map, coef: Array, gradient: Array, n_rows: int) -> tuple[Array, Array]:
        """Do as `Separable` does, by primal-dual Newton steps while a smoothing of the norms shrinks to nothing.

        The method is Chan, Golub and Mulet's (1999), with Hintermüller and Stadler's symmetric matrix (2006).
        """
        if len(coef) > MAX_FINISHED_COLUMNS:
            return coef, xp.ones(1, coef.dtype)
        hessian, eps = block(xp.arange(len(coef))), xp.finfo(coef.dtype).eps
        top, l1 = xp.diagonal(hessian).max(), self.l1
        together = self.groups[:, None] == self.groups[None]
        reach = xp.abs(coef).max() + xp.abs(gradient).max() / top
        scale = xp.where(self._norm(l1) > 0, self._norm(l1), 1) * reach
        least, lengths = eps**exponents.GROUP_SMOOTHING, 0.5 ** xp.arange(24, dtype=coef.dtype)[None]

        def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
            new, dual, smoothing, _, _, count = state
            radius = xp.hypot(self._norm(l1 * new), smoothing * scale)
            outward = l1 * new / radius
            correction = xp.where(together, dual * outward.T + outward * dual.T, 0) / 2
            matrix = hessian + (xp.eye(len(coef), dtype=coef.dtype) - correction) * (l1 * l1.T / radius)
            factor = xp.cholesky(matrix + xp.diag(xp.full(len(coef), eps**exponents.GROUP_DAMPING * top)))
            smooth_gradient = gradient + matmul(hessian, new - coef)
            step = -xp.cho_solve(factor, smooth_gradient + l1 * outward)
            dual = self._into_ball(outward + (l1 * step - dual * self._sum(outward * l1 * step)) / radius)

            tried, moves = l1 * (new + step * lengths), l1 * step * lengths
            rises = moves * (2 * l1 * new + moves) / (xp.hypot(self._norm(tried), smoothing * scale) + radius)
            rises = rises + step * lengths * (smooth_gradient + matmul(hessian, step) * lengths / 2)
            step = step * lengths[0, xp.argmax(rises.sum(0) <= 0)]
            moving = (smoothing > least) | (xp.abs(step).max() > eps**exponents.GROUP_STEP * reach)
            # The smoothing shrinks only while the dual keeps up with it.
            landed = l1 * (new + step) / xp.hypot(self._norm(l1 * (new + step)), smoothing * scale)
            smoothing = xp.where(xp.abs(landed - dual).max() < 0.3, xp.maximum(smoothing / 8, least), smoothing)
            pivot = xp.square(xp.diagonal(factor)).min()
            return new + step, dual, smoothing, pivot, moving, count + 1

        dual = self._into_ball(self._over_l1(-gradient))
        state: tuple[Array, ...] = (coef, dual, xp.asarray(1e-2, coef.dtype), top, xp.asarray(True), xp.int32(0))
        new, _, _, pivot, *_ = xp.while_loop(lambda state: state[4] & (state[5] < MAX_FINISHING_STEPS), advance, state)
        new = xp.where((l1 > 0) & (self._norm(l1 * new) <= eps**exponents.ZERO_GROUP * scale), 0, new)
        return xp.where(xp.isfinite(new).all(), new, coef), (top / pivot)[None]

    @property
    def _count(self) -> int:
        return int(self.groups.max()) + 1

    def _sum(self, values: Array) -> Array:
        """Sum over each coefficient's group."""
        return xp.segment_sum(values, self.groups, self._count)[self.groups]

    def _norm(self, values: Array) -> Array:
        return xp.sqrt(self._sum(values * values))

    def _into_ball(self, values: Array) -> Array:
        return values / xp.maximum(self._norm(values), 1)

    def _over_l1(self, values: Array) -> Array:
        return xp.where(self.l1 > 0, values / self.l1, 0)
