"""A convex GLM, one strength after another, by proximal Newton steps on the columns that can be active.

Under a lasso those are chosen by the strong rule (Tibshirani et al., 2012), and every other is checked afterwards.
"""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxreg.array_api import on_numpy
from jaxreg.arrays import Array
from jaxreg.cancellation import checkpoint
from jaxreg.models.families.evaluation import evaluate
from jaxreg.solvers.host.block_pivoting import ActiveSet, SubgradientBounds, pivot
from jaxreg.solvers.host.hessians import KeptGram, KeptHessian
from jaxreg.solvers.host.path_problem import EPS, PathProblem, StandardData, penalty
from jaxreg.solvers.precision import ROW_SLACK
from jaxreg.solvers.problem import Solution

DAMPING = 1e-11  # of the Hessian, which makes duplicate columns harmless
LEAST_GROWTH = 32  # so many columns may join the set at once, or half as many as are active
RUNGS = 0.02 * 0.6 ** np.arange(30)  # of the strength that leaves nothing
TIGHT = 1e-7  # a tolerance for which the Hessian's condition is estimated, which would slow a whole path
MAX_CANCELLATION = 10  # of the coefficients in eta, among copies of a column
MIN_FREE_PIVOT = 1e-7  # An unpenalised column with less of the first curvature is collinear, or separates the data.
ALLOWED_RISE = 1e-9  # The line search forgives this relative rise in the objective, which rounding could explain.
FLOAT32_ERROR = 1e-4  # A float32 gradient this near to entering is taken again in float64.
MAX_STEPS = 60
MAX_STALLS = 3  # steps that only rounding is left to steer


@on_numpy()
def follow(path: PathProblem) -> Solution:
    data, size = path.standardised(), path.alphas.size
    l1, l2 = path.strengths(data.scaling)
    gram = KeptGram(data)
    coef, objective, n_steps = np.zeros((size, path.problem.n_coef)), np.full(size, np.nan), np.zeros(size, int)
    for walk_index, (response, mix) in enumerate(np.ndindex(path.alphas.shape[:2])):
        walk = _Walk(path, data, gram, data.y[response], l1[:, mix], l2[:, mix])
        for member, found in enumerate(walk.along(path.alphas[response, mix]), walk_index * path.alphas.shape[2]):
            coef[member], objective[member], n_steps[member] = found
    return path.solution(data.scaling, coef.T, objective, n_steps)


class _Walk:
    """One response's path. `coef`, and the loss and its derivatives there, are those of the last point reached."""

    def __init__(self, path: PathProblem, data: StandardData, gram: KeptGram, y: Array, l1: Array, l2: Array) -> None:
        self.problem, self.data, self.gram, self.l1, self.l2 = path.problem, data, gram, l1, l2
        self.family = jax.tree.map(lambda leaf: leaf[0], path.problem.family)
        self.present = ~data.scaling.constant[:, 0]
        self.level: Array | float = 0.0
        coef = np.zeros(len(l1))
        self.offset: Array | int = 0 if self.family.quadratic else data.offset
        self.y = y - data.offset if self.family.quadratic else y
        self.tol = path.tol[0]
        self.kept = KeptHessian(data, steady=self.family.steady)
        if self.problem.intercept and self.family.quadratic:
            self.level = data.norm_weights @ self.y
            self.y = self.y - self.level
        elif self.problem.intercept:
            coef[0] = self.family.eta_of(data.norm_weights @ y) - data.norm_weights @ data.offset
        self._move(coef, np.arange(len(coef)), 0)
        self.first_curvature = data.norm_weights @ self.curvature
        self.spread = float(np.sqrt(data.norm_weights @ np.square(self.slope)) / self.first_curvature)

    def along(self, alphas: Array) -> Iterator[tuple[Array, float, int]]:
        """Yield the coefficients, objective and steps at each strength, up to the first that is not settled."""
        if not (np.isfinite(self.loss + self.data.offset.sum()) and self.family.in_support(self.y).all()):
            return
        if not self.family.quadratic and np.ptp(self.y) == 0:  # the intercept alone may run off
            return
        self._try_the_start(float(alphas[0]))
        trail = [(np.abs(self.gradient / self.l1).max(initial=0, where=self.l1 > 0), self.coef, self.gradient)]
        # As wide data approach an exact fit, a long stride would change too many signs at once.
        rungs = RUNGS * trail[0][0] * (len(self.coef) > len(self.y))
        for target in alphas[alphas > 0]:
            for alpha in (*rungs[(rungs > 1.2 * target) & (rungs < trail[-1][0] / 1.2)], target):
                if (n_steps := self._solve(alpha, trail)) is None:
                    return
                trail = [trail[-1], (alpha, self.coef, self.gradient)]
            coef = self.coef.copy()
            coef[0] += self.level
            yield coef, self._objective(target), n_steps or 0

    def _try_the_start(self, alpha: float) -> None:
        start = self.data.scaling.from_user(self.problem.start[:1].T)[:, 0] * self.present
        start[0] -= self.level
        if np.isfinite(start).all():
            cold, before, everything = self.coef, self._objective(alpha), np.arange(len(start))
            self._move(start, everything, alpha)
            if not self._objective(alpha) < before:
                self._move(cold, everything, alpha)

    def _solve(self, alpha: float, trail: Sequence[tuple[float, Array, Array]]) -> int | None:
        l1, l2 = alpha * self.l1, alpha * self.l2
        free = self.present & (l1 == 0)
        # Carrying the last stretch of the path on tells which columns will be active, and with which sign.
        before, *older = trail[0]
        last, *newer = trail[-1]
        reach = min((last - alpha) / (before - last), 2) if before > last else 0
        coef, gradient = (new + reach * (new - old) for new, old in zip(newer, older, strict=True))
        entering = -np.sign(gradient) * (np.abs(gradient) > l1)
        signs = np.where(self.coef != 0, np.sign(self.coef) * (coef * self.coef > 0), entering)
        candidates = (signs != 0) | (np.abs(self.gradient) > (2 * alpha - max(last, alpha)) * self.l1)

        active_set, held, stride, stalls = None, np.empty(0, int), np.inf, 0
        for n_steps in range(MAX_STEPS):
            checkpoint()
            total = self.gradient + l2 * self.coef  # the gradient of both smooth terms
            residual = np.where(self.coef == 0, np.abs(total) - l1, np.abs(total + l1 * np.sign(self.coef)))
            level = self.data.norm_weights @ self.curvature
            rounding = 64 * EPS * level * (self.spread + np.abs(self.coef).sum())
            if active_set and self._is_near(active_set, residual.max(), rounding, stride, ridged=bool(l2.any())):
                pivots = np.square(active_set.factor.diagonal()[: free.sum()])
                return n_steps if (pivots > MIN_FREE_PIVOT * self.first_curvature).all() else None
            if (stalls := stalls + (residual.max() <= rounding)) > MAX_STALLS:
                return None
            candidates |= (self.coef != 0) | (residual > 0)
            (waiting,) = (candidates & self.present & ~free & (self.coef == 0)).nonzero()
            if (spare := len(waiting) - max(int(np.count_nonzero(self.coef)) // 2, LEAST_GROWTH)) > 0:
                candidates[waiting[np.argpartition(abs(total[waiting]) / l1[waiting], spare)[:spare]]] = False
            chosen = np.concatenate([np.flatnonzero(free), np.flatnonzero(candidates & self.present & ~free)])
            if n_steps:
                signs = np.where(self.coef != 0, np.sign(self.coef), -np.sign(total) * (residual > 0))
            if not (active_set and np.array_equal(chosen, held) and self.kept.serves(chosen, self.eta)):
                active_set, held, hessian = None, chosen, self._hessian(chosen)
                hessian.flat[:: len(chosen) + 1] += l2[chosen] + DAMPING * level
            room = len(self.y) if not l2.any() else len(chosen)
            start, subgradients = self.coef[chosen], SubgradientBounds(*[l1[chosen]] * 2)
            linear = total[chosen] - hessian @ start
            active_set = pivot(hessian, linear, subgradients, start, signs[chosen], room, rounding / 2, active_set)
            if active_set is None or not self._advance(alpha, chosen, active_set.coef):
                return None
            stride = np.abs(active_set.coef - start).max(initial=0)
        return None

    def _hessian(self, chosen: np.ndarray) -> np.ndarray:
        return self.gram.block(chosen) if self.family.quadratic else self.kept.block(chosen, self.eta, self.curvature)

    def _is_near(self, active_set: ActiveSet, residual: float, rounding: float, stride: float, *, ridged: bool) -> bool:
        """Tell whether the optimum is within the tolerance, after a step of this `stride` on this active set."""
        from scipy.linalg import lapack  # slow to import

        scale = np.abs(self.coef[self.problem.intercept :]).max(initial=1e-3 * self.spread)
        if not self.family.quadratic:  # A far-out row inflates the coefficients, so each row's eta is bounded too.
            scale = min(scale, ROW_SLACK / self.gram.reach)
        if not len(active_set.active):
            return residual <= rounding
        weakest, allowed = active_set.factor.diagonal().min() ** 2, self.tol * scale
        if residual > max(allowed * weakest, rounding):
            return False
        if self.tol < TIGHT:  # the least pivot may be far above the least curvature
            return residual + rounding / 64 <= allowed * lapack.dpocon(active_set.factor, 1, "L")[0] / 2
        if weakest < 100 * DAMPING * (self.data.norm_weights @ self.curvature):
            # Exact copies of a column are harmless. Near ones with huge coefficients are not, nor a swamped ridge term.
            huge = scale > MAX_CANCELLATION * np.sqrt(self.data.norm_weights @ np.square(self.eta - self.offset))
            return residual <= rounding and not (ridged or huge)
        return residual <= allowed * weakest / 100 or (residual <= rounding and stride <= allowed / 2)

    def _advance(self, alpha: float, chosen: np.ndarray, goal: np.ndarray) -> bool:
        start, before = self.coef, self._objective(alpha)
        coef: Array = np.zeros_like(self.coef)
        coef[chosen] = goal
        for _ in range(30):
            self._move(coef, chosen, alpha)
            if self._objective(alpha) <= before + ALLOWED_RISE * abs(before):
                return True
            coef = (start + coef) / 2
        return False

    def _move(self, coef: Array, chosen: np.ndarray, alpha: float) -> None:
        """Move to `coef`, which is 0 outside the `chosen` columns."""
        columns, norm_weights = self.data.columns, self.data.norm_weights
        whole = 4 * len(chosen) > len(coef)  # and then to gather them would cost more than it saves
        own = columns if whole else columns[chosen]
        self.eta = eta = (coef if whole else coef[chosen]) @ own + self.offset
        if self.family.quadratic:
            losses = np.square(eta - self.y) / 2
            self.slope = eta - self.y
            self.curvature = np.ones(len(eta))
        else:
            losses, self.slope, self.curvature = (
                evaluate(self.family, method, eta, self.y) for method in ("loss", "slope", "curvature")
            )
        self.coef, self.loss, loads = coef, norm_weights @ losses, norm_weights * self.slope
        if whole:
            self.gradient = columns @ loads
            return
        size = np.sqrt(loads @ self.slope) or 1
        self.gradient = size * (self.gram.columns32 @ (loads / size).astype(np.float32)).astype(float)
        near = np.abs(self.gradient) + FLOAT32_ERROR * size > alpha * self.l1
        near[chosen] = False
        self.gradient[chosen] = own @ loads
        self.gradient[near] = columns[near] @ loads

    def _objective(self, alpha: float) -> float:
        return float(self.loss + alpha * penalty(self.coef, self.l1, self.l2))
