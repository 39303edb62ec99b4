"""A lasso of many columns, one strength after another, by proximal Newton steps on the few that can be active.

Those are chosen by the strong rule (Tibshirani et al., 2012), and every other column is checked afterwards.
"""

import math
from collections.abc import Iterator

import jax
import numpy as np

from jaxreg.arrays import Array, fresh
from jaxreg.models.families.base import ANY, GLM, Family
from jaxreg.solvers.paths.lines import Lines, Standard
from jaxreg.solvers.problem import Solution

LEAST_RATIO = 0.85  # from one strength to the next; more are put in between if need be
DAMPING = 1e-11  # of the Hessian, which makes duplicate columns harmless
MAX_STEPS = 25
MAX_PIVOTS = 60
PATIENCE = 2
EPS = np.finfo(float).eps


def can_follow(family: Family) -> bool:
    smooth = isinstance(family, GLM) and family.eta_range == ANY and not (family.indefinite or family.estimates)
    return smooth and family.n_predictors == 1


def follow(lines: Lines) -> Solution:
    rows, size = lines.standardised(), lines.alphas.size
    (l1, l2), gram = lines.strengths(rows.scaling), _KeptGram(rows)
    coef, objective, n_steps = np.zeros((size, lines.problem.n_coef)), np.full(size, np.nan), np.zeros(size, int)
    for line, (response, mix) in enumerate(np.ndindex(lines.alphas.shape[:2])):
        walk = _Walk(lines, rows, gram, rows.y[response], l1[:, mix], l2[:, mix])
        for member, found in enumerate(walk.along(lines.alphas[response, mix]), line * lines.alphas.shape[2]):
            coef[member], objective[member], n_steps[member] = found
    return lines.solution(rows.scaling, coef.T, objective, n_steps)


class _KeptGram:
    """What the paths on one design share: least squares' Hessian, on the columns that have been asked for so far."""

    def __init__(self, rows: Standard) -> None:
        self.rough = rows.columns.astype(np.float32)  # enough to show that most columns are far from entering
        self.rows, self.slots, self.count = rows, np.full(len(rows.columns), -1), 0
        self.weighted, self.matrix = np.empty((0, len(rows.share))), np.empty((0, 0))

    def block(self, chosen: np.ndarray) -> np.ndarray:
        new = chosen[self.slots[chosen] < 0]
        old, end = self.count, self.count + len(new)
        if end > len(self.matrix):
            more = min(2 * end, len(self.slots)) - len(self.matrix)
            self.weighted, self.matrix = np.pad(self.weighted, ((0, more), (0, 0))), np.pad(self.matrix, (0, more))
        columns, self.slots[new], self.count = self.rows.columns[new], np.arange(old, end), end
        self.weighted[old:end] = columns * self.rows.share
        self.matrix[old:end, :end] = columns @ self.weighted[:end].T
        self.matrix[:old, old:end] = self.matrix[old:end, :old].T
        return self.matrix[:, :end][self.slots[chosen]].take(self.slots[chosen], 1)


class _Walk:
    """One response's path. `coef`, and the loss and its derivatives there, are those of the last point reached."""

    def __init__(self, lines: Lines, rows: Standard, gram: _KeptGram, y: Array, l1: Array, l2: Array) -> None:
        self.problem, self.rows, self.gram, self.l1, self.l2 = lines.problem, rows, gram, l1, l2
        self.family = jax.tree.map(lambda leaf: leaf[0], lines.problem.family)
        self.present, self.level, coef = ~rows.scaling.constant[:, 0], 0.0, np.zeros(len(l1))
        self.offset: Array = 0 if self.family.quadratic else rows.offset
        self.y = y - rows.offset if self.family.quadratic else y
        self.tol = lines.tol[0]
        if self.problem.intercept and self.family.quadratic:
            self.level = rows.share @ self.y
            self.y = self.y - self.level
        elif self.problem.intercept:
            coef[0] = float(self.family.functions.eta(rows.share @ y)) - rows.share @ rows.offset
        self._move(coef, np.arange(len(coef)), 0)
        self.first_curvature = rows.share @ self.curvature
        self.spread = np.sqrt(rows.share @ np.square(self.slope)) / self.first_curvature

    def along(self, alphas: np.ndarray) -> Iterator[tuple[np.ndarray, float, int]]:
        """The coefficients, objective and steps at each strength, up to the first that is not settled."""
        if not (np.isfinite(self.loss) and self.family.in_support(self.y).all() and self.l1.any()):
            return
        if not self.family.quadratic and np.ptp(self.y) == 0:  # the intercept alone may run off
            return
        last = np.abs(self.gradient[self.l1 > 0] / self.l1[self.l1 > 0]).max()
        trail = [(last, self.coef, self.gradient)]
        for target in alphas[alphas > 0]:
            count = math.ceil(math.log(target / last) / math.log(LEAST_RATIO)) if target < last else 1
            for alpha in target * (last / target) ** (np.arange(count)[::-1] / count):
                if (n_steps := self._solve(alpha, trail)) is None:
                    return
                trail = [trail[-1], (alpha, self.coef, self.gradient)]
            last, coef = min(last, target), self.coef.copy()
            coef[0] += self.level
            yield coef, self._objective(target), n_steps or 0

    def _solve(self, alpha: float, trail: list[tuple[float, Array, Array]]) -> int | None:
        l1, l2, pivots = alpha * self.l1, alpha * self.l2, np.zeros(1)
        free = self.present & (l1 == 0)
        # Carrying the last stretch of the path on tells which columns will be active, and with which sign.
        (before, *older), (last, *newer) = trail[0], trail[-1]
        reach = min((last - alpha) / (before - last), 2) if before > last else 0
        coef, gradient = (new + reach * (new - old) for new, old in zip(newer, older, strict=True))
        signs = np.where(
            self.coef != 0, np.sign(self.coef) * (coef * self.coef > 0), -np.sign(gradient) * (abs(gradient) > l1)
        )
        candidates = (signs != 0) | (np.abs(self.gradient) > (2 * alpha - max(last, alpha)) * self.l1)

        for n_steps in range(MAX_STEPS):
            pull = self.gradient + l2 * self.coef
            residual = np.where(self.coef == 0, np.abs(pull) - l1, np.abs(pull + l1 * np.sign(self.coef)))
            scale = max(np.abs(self.coef[self.problem.intercept :]).max(), 1e-3 * self.spread)
            rounding = 64 * EPS * (self.rows.share @ self.curvature) * (self.spread + np.abs(self.coef).sum())
            if n_steps and residual.max() <= max(self.tol * scale * pivots.min() / 100, rounding):
                # A free column without curvature of its own is collinear, or separates the data.
                return n_steps if (pivots[: free.sum()] > 1e-7 * self.first_curvature).all() else None
            candidates |= (self.coef != 0) | (residual > 0)
            chosen = np.concatenate([np.flatnonzero(free), np.flatnonzero(candidates & self.present & ~free)])
            if n_steps:
                signs = np.where(self.coef != 0, np.sign(self.coef), -np.sign(pull) * (residual > 0))
            hessian, room = self._hessian(chosen), len(self.y) if not l2.any() else len(chosen)
            hessian.flat[:: len(chosen) + 1] += l2[chosen] + DAMPING * (self.rows.share @ self.curvature)
            found = _pivot(hessian, pull[chosen], self.coef[chosen], l1[chosen], signs[chosen], room, rounding / 2)
            if found is None or not self._advance(alpha, chosen, found[0]):
                return None
            pivots = found[1]
        return None

    def _advance(self, alpha: float, chosen: np.ndarray, goal: np.ndarray) -> bool:
        start, before, coef = self.coef, self._objective(alpha), np.zeros_like(self.coef)
        coef[chosen] = goal
        for _ in range(30):
            self._move(coef, chosen, alpha)
            if self._objective(alpha) <= before + 1e-9 * abs(before):
                return True
            coef = (start + coef) / 2
        return False

    def _move(self, coef: np.ndarray, chosen: np.ndarray, alpha: float) -> None:
        """To `coef`, which is 0 outside the `chosen` columns."""
        columns, share = self.rows.columns, self.rows.share
        own = columns if len(chosen) == len(coef) and alpha == 0 else columns[chosen]
        eta = coef[chosen] @ own + self.offset
        if self.family.quadratic:
            losses, self.slope, self.curvature = np.square(eta - self.y) / 2, eta - self.y, np.ones(len(eta))
        else:
            losses, self.slope, self.curvature = np.asarray(_terms(self.family, eta, fresh(self.y)))
        loads, size = share * self.slope, np.sqrt(share @ np.square(self.slope)) or 1
        gradient = size * (self.gram.rough @ (loads / size).astype(np.float32)).astype(float)
        near = np.abs(gradient) + 1e-4 * size > alpha * self.l1
        near[chosen] = False
        gradient[chosen], gradient[near] = own @ loads, columns[near] @ loads
        self.coef, self.loss, self.gradient = coef, share @ losses, gradient

    def _objective(self, alpha: float) -> float:
        return self.loss + alpha * (self.l1 @ np.abs(self.coef) + self.l2 @ np.square(self.coef) / 2)

    def _hessian(self, chosen: np.ndarray) -> np.ndarray:
        if self.family.quadratic:
            return self.gram.block(chosen)
        weighted = self.rows.columns[chosen] * np.sqrt(self.rows.share * self.curvature)
        return weighted @ weighted.T


@jax.jit
def _terms(family: Family, eta: Array, y: Array) -> Array:
    return jax.numpy.stack([family.loss(eta, y), family.slope(eta, y), family.curvature(eta, y)])


def _pivot(
    hessian: Array, gradient: Array, start: Array, l1: Array, signs: Array, room: int, slack: float
) -> tuple[Array, Array] | None:
    """The minimum of a quadratic with `gradient` at `start`, plus an L1 term; and its squared Cholesky pivots.

    This is block principal pivoting (Júdice and Pires, 1994) from a guess at the `signs`, of which at most `room` can
    be other than 0. It changes all wrong signs at once. If that stops helping, it begins again and changes one at a
    time, never going uphill.
    """
    from scipy.linalg import lapack  # slow to import

    linear, excess, point = gradient - hessian @ start, np.abs(gradient) - l1, start
    fewest, patience = math.inf, 0
    for _ in range(MAX_PIVOTS + 2 * len(start)):
        active = np.flatnonzero((signs != 0) | (l1 == 0))
        if len(active) > room and patience >= 0:
            rank = np.where((l1 == 0) | (start != 0), np.inf, excess)[active]
            signs[active[np.argsort(-rank)[room:]]] = 0
            active = np.flatnonzero((signs != 0) | (l1 == 0))
        coef, pivots = np.zeros(len(start)), np.ones(1)
        if len(active):
            face = hessian[active].take(active, 1).T
            factor, coef[active], failed = lapack.dposv(face, -(linear + l1 * signs)[active], 1, overwrite_a=True)
            if failed:
                return None
            pivots = np.square(np.diagonal(factor))
        pull = linear + hessian @ coef
        excess = np.abs(pull) - l1
        leaving, entering = (l1 > 0) & (coef * signs < 0), (l1 > 0) & (signs == 0) & (excess > slack)
        if (n_wrong := leaving.sum() + entering.sum()) == 0:
            return coef, pivots
        if patience >= 0:
            fewest, patience = min(fewest, n_wrong), PATIENCE if n_wrong < fewest else patience - 1
            signs = np.where(entering, -np.sign(pull), signs * ~leaving) if patience >= 0 else np.sign(start)
        elif leaving.any():
            lengths = np.where(leaving, point / (point - coef), np.inf)
            signs[lengths.argmin()] = 0
            point = point + lengths.min() * (coef - point)
        else:
            point, steepest = coef, np.where(entering, excess, 0).argmax()
            signs[steepest] = -np.sign(pull[steepest])
    return None
