"""What the host's routes take and give."""

from typing import NamedTuple

import numpy as np

from jaxreg.arrays import Array, Float
from jaxreg.design.scaling import Scaling, standardise
from jaxreg.linalg.products import generic_vector
from jaxreg.solvers.objective.penalised import standard_penalties
from jaxreg.solvers.problem import Problem, Solution, Status

EPS = np.finfo(float).eps


def penalty(coef: Float[Array, "... k"], l1: Float[Array, " k"], l2: Float[Array, " k"]) -> Array:
    """Return the penalty of standard coefficients. It runs in every step of a path, so BLAS takes the sums."""
    return np.abs(coef) @ l1 + np.square(coef) @ l2 / 2


class PathProblem(NamedTuple):
    """Fits with the same weights: of each response, under each mix of the penalty's terms, at each strength."""

    problem: Problem  # with plain columns, weights (1, n), y (B, n), and strengths (R, k) for an alpha of 1
    alphas: Float[Array, "B R L"]  # descending

    @property
    def tol(self) -> Array:
        return np.array(self.problem.tol)

    def strengths(self, scaling: Scaling) -> tuple[Float[Array, "k R"], Float[Array, "k R"]]:
        """Return the l1 and l2 strengths on standard coefficients."""
        zeros = np.zeros((self.problem.n_coef, self.alphas.shape[1]))
        l1, l2 = standard_penalties(self.problem, scaling, scaling.spread)
        return zeros if l1 is None else l1 + zeros, zeros if l2 is None else l2 + zeros

    def standardised(self) -> "StandardData":
        problem, kept = self.problem, self.problem.weights[0] > 0
        X, y, offset, weights = (
            np.asarray(part if kept.all() else part.compress(kept, 1), float)
            for part in (problem.X, problem.y, problem.offset, problem.weights)
        )
        columns, scaling = standardise(X, norm_weights := weights / weights.sum(), problem.intercept)
        return StandardData(columns[0], y, offset[0], norm_weights[0], scaling)

    def solution(self, scaling: Scaling, coef: Float[Array, "k members"], objective: Array, n_steps: Array) -> Solution:
        """Make a solution from standard `coef`, which are NaN where a member is unsettled."""
        coef, null_vector = scaling.to_user(coef).T, self.null_vector(scaling).T.repeat(coef.shape[1], 0)
        settled = np.isfinite(coef.sum(1) + objective) & (self.alphas.ravel() > 0)
        status = ~settled * np.int32(Status.NOT_CONVERGED.value)
        n_steps = np.full(len(status), n_steps, np.int32)
        return Solution(coef, objective, status, n_steps, null_vector, np.zeros(coef.shape), None)

    def null_vector(self, scaling: Scaling) -> Float[Array, "k 1"]:
        """Return a generic direction in the constant columns that no penalty holds."""
        if not scaling.constant.any():
            return np.zeros((self.problem.n_coef, 1))
        unpenalised = np.add(*self.strengths(scaling)).min(1, keepdims=True) == 0
        generic = generic_vector(self.problem.n_coef, float)
        return scaling.to_user(np.where(self.problem.per_class(scaling.constant) & unpenalised, generic, 0))


class StandardData(NamedTuple):
    """The rows that count, in standard columns."""

    columns: Float[Array, "k n"]
    y: Float[Array, "B n"]
    offset: Float[Array, " n"]
    norm_weights: Float[Array, " n"]
    scaling: Scaling
