"""What the short cuts take and give."""

from typing import NamedTuple

import numpy as np

from jaxreg.linalg.products import generic_vector
from jaxreg.solvers.geometry.basis import Scaling, scaling_of
from jaxreg.solvers.objective.penalised import standard_penalties
from jaxreg.solvers.problem import Problem, Solution, Status


class Lines(NamedTuple):
    """Fits with the same weights: of each response, under each mix of the penalty's terms, at each strength."""

    problem: Problem  # with weights (1, n), y (B, n), and strengths (R, k) for an alpha of 1
    alphas: np.ndarray  # (B, R, L), descending

    @property
    def tol(self) -> np.ndarray:
        return np.array(self.problem.tol)

    def strengths(self, scaling: Scaling) -> tuple[np.ndarray, np.ndarray]:
        """On standard coefficients, each (k, R)."""
        shape, terms = (
            (self.problem.n_coef, self.alphas.shape[1]),
            standard_penalties(self.problem, scaling, scaling.spread),
        )
        l1, l2 = (np.broadcast_to(0.0 if term is None else term, shape) for term in terms)
        return l1, l2

    def standardised(self) -> "Standard":
        problem, kept = self.problem, self.problem.weights[0] > 0
        X, y, offset, weights = (
            np.asarray(part if kept.all() else part[:, kept], float)
            for part in (problem.X, problem.y, problem.offset, problem.weights)
        )
        columns, share = np.ascontiguousarray(problem.replace(X=X).design()[0]), weights[0] / weights.sum()
        # In place, since `standardise_exactly` would take longer than a short path.
        anchor = columns[:, :1].copy()
        columns -= anchor
        mean = (columns @ share)[:, None]
        columns -= mean
        variance = np.einsum("kn,kn,n->k", columns, columns, share)[:, None]
        lost = (variance < 1e-280) & (mean != 0) | (variance == np.inf)  # to underflow or overflow
        scaling = scaling_of(anchor + mean, np.where(lost, np.nan, np.sqrt(variance)), problem.intercept)
        shifted = slice(int(problem.intercept) or None)
        columns[shifted] += (anchor + mean)[shifted]
        columns *= np.where(scaling.constant, 0, 1 / scaling.scale)
        return Standard(columns, y, offset[0], share, scaling)

    def solution(self, scaling: Scaling, coef: np.ndarray, objective: np.ndarray, n_steps: np.ndarray) -> Solution:
        """From standard `coef` (k, members), which are NaN where a member is unsettled."""
        unpenalised = np.add(*self.strengths(scaling)).min(1, keepdims=True) == 0
        null_vector = np.zeros_like(scaling.scale)
        if (scaling.constant & unpenalised).any():
            null_vector = scaling.to_user(np.where(scaling.constant & unpenalised, generic_vector(len(coef), float), 0))
        coef, null_vector = scaling.to_user(coef).T, null_vector.T.repeat(coef.shape[1], 0)
        settled = np.isfinite(coef.sum(1) + objective) & (self.alphas.ravel() > 0)
        status = np.where(settled, Status.OK.value, Status.NOT_CONVERGED.value).astype(np.int32)
        return Solution(
            coef,
            objective,
            status,
            np.broadcast_to(n_steps, status.shape).astype(np.int32),
            null_vector,
            np.zeros_like(coef),
            None,
        )


class Standard(NamedTuple):
    """The rows that count, in standard columns."""

    columns: np.ndarray  # (k, n)
    y: np.ndarray  # (B, n)
    offset: np.ndarray
    share: np.ndarray
    scaling: Scaling
