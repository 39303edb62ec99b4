"""A least-squares problem as its Gram matrix, after which its rows are not needed."""

from typing import NamedTuple

import numpy as np

from jaxreg.arrays import Array, Float, Int, rows_at
from jaxreg.backend import CACHED_CELLS
from jaxreg.design.scaling import Scaling, scaling_of
from jaxreg.linalg.blocks import sum_over_rows
from jaxreg.solvers.host.path_problem import PathProblem
from jaxreg.solvers.problem import Problem, Solution

LEAST_VARIANCE = 1e-6  # of a column's mean square, below which it has lost too many digits


class Gram(NamedTuple):
    """The Gram matrix of the standard columns that vary, about their means if there is an intercept."""

    path: PathProblem
    matrix: Float[Array, "m m"]
    moments: Float[Array, "m B"]  # their products with each response
    squares: Float[Array, " B"]  # of the responses
    level: Float[Array, " B"]  # the standard intercepts
    scaling: Scaling
    places: Int[Array, " m"]  # of those columns among the coefficients
    cancellation: Array | float  # by which rounding in the sums was magnified

    def solution(self, slopes: Array, objective: Array, n_steps: Array) -> Solution:
        coef = np.zeros((self.path.problem.n_coef, len(objective)))
        coef[0] = self.level.repeat(len(objective) // len(self.level))
        coef[self.places] = slopes
        return self.path.solution(self.scaling, coef, objective, n_steps)


class _Sums(NamedTuple):
    """Weighted sums over some rows."""

    total: Float[Array, ""]
    x: Float[Array, " p"]
    y: Float[Array, " B"]
    xx: Float[Array, "p p"]
    xy: Float[Array, "B p"]
    yy: Float[Array, " B"]


class Moments:
    """The weighted sums of a problem's rows, which are cheap to downdate for weights that lack a few of them."""

    def __init__(self, problem: Problem) -> None:
        self.X, self.given = problem.X[0], problem.weights
        self.y = np.subtract(problem.y, problem.offset, dtype=float)
        self.heaviest = float(problem.weights.max())  # in units of which no sum overflows or underflows
        self.weights = np.divide(problem.weights[0], self.heaviest, dtype=float)
        # Measured from one of its own values, a column loses nothing to a large mean, and a constant one is all zeros.
        first = self.weights.argmax()
        self.anchor, self.level = (part.astype(float) * problem.intercept for part in (self.X[first], self.y[:, first]))
        if self.X.size > CACHED_CELLS // 8:  # 0 serves a column that lies about it, and may spare a pass
            sample = self.X[:: len(self.X) // 64 + 1].astype(float)
            self.anchor[abs(sample.mean(0)) <= 2 * sample.std(0)] = 0
        self.y -= self.level[:, None]
        self.sums = self._over(self.weights)
        self.varying = self.sums.xx.diagonal() > 1e-280
        self.usable = self.varying.any() and (self.varying.all() or self._rest_are_constant())

    def gram(self, path: PathProblem) -> Gram | None:
        """Return the Gram matrix for this path's weights, or None if too many digits would be lost."""
        problem, first = path.problem, int(path.problem.intercept)
        sums = self.sums if problem.weights is self.given else self._reweighted(problem.weights[0])
        places = np.flatnonzero(self.varying)
        _, mean, level, matrix, moments, squares = (part / sums.total for part in sums)
        variance = matrix.diagonal() - mean * mean
        squares = squares - first * level * level
        kept = ((variance if first else matrix.diagonal()) * sums.total / self.sums.xx.diagonal())[places]
        kept = min(kept.min(initial=1), (squares * sums.total / self.sums.yy).min(initial=1, where=self.sums.yy != 0))
        spread_known = first or (variance >= LEAST_VARIANCE * matrix.diagonal()).all()
        if not (self.usable and spread_known and kept > LEAST_VARIANCE):
            return None
        centre, spread = np.zeros((2, problem.n_coef, 1))
        centre[first:, 0], spread[first:, 0] = self.anchor + mean, np.sqrt(variance)
        scaling = scaling_of(centre, spread, problem.intercept)
        if first:
            matrix = matrix - mean[:, None] * mean
            moments = moments - level[:, None] * mean
        if len(places) < len(matrix):
            matrix, moments = matrix[places][:, places], moments[:, places]
        if scaling.constant[places := places + first].any():
            return None
        unit = 1 / scaling.scale[places]
        matrix *= unit
        matrix *= unit.T
        return Gram(path, matrix, moments.T * unit, squares, first * (self.level + level), scaling, places, 1 / kept)

    def _rest_are_constant(self) -> bool:
        """Tell whether the columns without a sum of squares are constant, and have not underflowed or held NaN."""
        return bool((self.X[:, ~self.varying][self.weights != 0] == self.anchor[~self.varying]).all())

    def _reweighted(self, weights: Array) -> _Sums:
        weights = np.divide(weights, self.heaviest, dtype=float)
        if not (removed := self.weights - weights).any():
            return self.sums
        if (removed < 0).any() or 2 * removed.sum() > self.sums.total:
            return self._over(weights)
        return _Sums(*map(np.subtract, self.sums, self._over(removed)))

    def _over(self, weights: Array) -> _Sums:
        """Sum in blocks that stay in cache, so that X is never copied whole."""
        rows = None if weights.all() else np.flatnonzero(weights != 0)

        def block(places: slice) -> _Sums:
            some = places if rows is None else rows[places]
            X, y, own = rows_at(self.X, some), rows_at(self.y.T, some).T, weights[some]
            X = X - self.anchor if self.anchor.any() or X.dtype != float else X
            scaled, loads = X if (own == 1).all() else X * np.sqrt(own)[:, None], y * own
            return _Sums(own.sum(), own @ X, y @ own, scaled.T @ scaled, loads @ X, np.vecdot(loads, y))

        return sum_over_rows(block, len(weights if rows is None else rows), len(self.anchor))
