"""Least squares with a ridge term on every column, at all strengths from one singular value decomposition."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float, Int, members_from
from jaxreg.backend import CACHED_CELLS
from jaxreg.linalg.conjugate import solve_symmetric
from jaxreg.linalg.products import matmul
from jaxreg.solvers.host.path_problem import PathProblem, StandardData
from jaxreg.solvers.problem import Solution

MAX_STEPS = 100


class Spectrum(NamedTuple):
    """The SVD of the slopes' weighted columns, in units in which the penalty is the same on each."""

    path: PathProblem
    data: StandardData
    places: Int[np.ndarray, " m"]  # of those columns
    unit: Float[np.ndarray, " m"]
    left: Float[np.ndarray, "n r"]
    singular: Float[np.ndarray, " r"]
    right: Float[np.ndarray, "r m"]
    level: Float[Array, " B"]
    y: Float[Array, "B n"]  # less the level and the offset

    @classmethod
    def of(cls, path: PathProblem) -> "Spectrum":
        data, first = path.standardised(), path.problem.intercept
        places = np.flatnonzero(~data.scaling.constant[first:, 0]) + first
        unit = np.sqrt(path.strengths(data.scaling)[1][places, 0])
        weighted = data.columns[places] / unit[:, None] * np.sqrt(data.norm_weights)
        if not np.isfinite(weighted).all():  # a column is not penalised after all, so nothing will be resolved
            weighted, unit = np.zeros_like(weighted), np.nan * unit
        right, singular, left = np.linalg.svd(weighted, full_matrices=False)
        y = data.y - data.offset
        level = y @ data.norm_weights * first
        return cls(path, data, places, unit, left.T, singular, right.T, level, y - level[:, None])

    def solve(self) -> Solution:
        alphas, norm_weights = self.path.alphas, self.data.norm_weights
        along = ((self.y * np.sqrt(norm_weights)) @ self.left)[:, None]
        outside = np.square(self.y * np.sqrt(norm_weights) - along[:, 0] @ self.left.T).sum(1, keepdims=True)
        shrink = 1 / (np.square(self.singular) + alphas.mT)
        objective = (outside + (np.square(along) * alphas.mT * shrink).sum(2)) / 2
        coef = np.zeros((self.path.problem.n_coef, alphas.size))
        coef[0] = self.level.repeat(alphas.shape[2])
        rotated = (along * self.singular * shrink).reshape(alphas.size, len(self.singular))
        coef[self.places] = (rotated @ self.right / self.unit).T
        objective = np.where(self.resolves(alphas[:, 0]), objective, np.nan)
        return self.path.solution(self.data.scaling, coef, objective.ravel(), np.ones(()))

    def resolves(self, alphas: Array) -> np.ndarray:
        return (alphas > 1e-13 * self.singular.max(initial=0) ** 2) & np.isfinite(self.unit).all()

    def leave_one_out(
        self, run: Callable[..., Array], advance: Callable[[int], object], *, rescale: bool = True
    ) -> np.ndarray:
        """Return the residuals (n, B, L) of the rows that count, each under the fit without it.

        Its absence changes the total weight, and so the penalty, unless that is not to `rescale`. With
        `standardize` it also changes each column's spread; a row that holds nearly all of one gets NaN.
        """
        problem, norm_weights, singular = self.path.problem, self.data.norm_weights, self.singular
        places = self.left * singular / np.sqrt(norm_weights)[:, None]
        along = (self.y * np.sqrt(norm_weights)) @ self.left * singular
        # Taking a row from centred sums removes more than its weight, since the centre moves away from it.
        removed = norm_weights / (1 - norm_weights * problem.intercept)
        kept = 1 + 0 * norm_weights if problem.standardize or not rescale else 1 - norm_weights
        width = min(max(CACHED_CELLS // max(len(self.places), 1), 8), len(norm_weights))
        residuals = np.empty((len(norm_weights), *self.path.alphas.shape[::2]))
        for begin in range(0, len(norm_weights), width):
            block = members_from(begin, width, len(norm_weights))
            portions = None
            if problem.standardize:  # of each column's variance
                portions = removed[block] * np.square(self.data.columns[:, block][self.places])
                portions = np.sqrt(np.where(portions < 1 - 1e-6, portions, np.nan))
            shared = (singular**2, self.right, places[block].T, removed[block], kept[block], portions)
            for response, alphas in enumerate(self.path.alphas[:, 0]):
                own = run(_residuals, *shared, along[response], self.y[response, block], np.array(alphas))
                residuals[block, response] = np.asarray(own).T * (removed / norm_weights)[block, None]
            advance(min(width, len(norm_weights) - begin) * self.path.alphas.size)
        return residuals


def _residuals(
    squares: Array, right: Array, rows: Array, removed: Array, kept: Array, portions: Array | None, *own: Array
) -> Array:
    """Return the leave-one-out residuals (L, rows), for `rows` (r, rows) in the singular basis."""
    moments, y, alphas = own

    def at(alpha: Array) -> Array:
        inverse = 1 / (squares[:, None] + alpha * kept[None])
        image = inverse * rows
        gain = 1 / (1 - removed * (image * rows).sum(0))  # by Sherman and Morrison's formula
        residual = (y - matmul(moments, image)) * gain
        if portions is None:
            return residual

        # The penalty on each column is less by its portion: a correction, solved for in those portions' square roots.
        def correction(vector: Array) -> Array:
            turned = matmul(right, portions * vector)
            change = (inverse - 1 / alpha) * turned + image * (removed * gain * (image * turned).sum(0))[None]
            return vector - portions * (alpha * matmul(right.T, change) + portions * vector)

        coef = inverse * moments[:, None] - image * (removed * residual)[None]
        solved = solve_symmetric(correction, portions * matmul(right.T, coef), lambda vector: vector, MAX_STEPS)
        return residual - alpha * gain * (portions * matmul(right.T, image) * solved).sum(0)

    return xp.map(at, xp.asarray(alphas))
