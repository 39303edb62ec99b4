"""Rows at which many refits are judged."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array, Bool, Float, is_traced, masked, namespace, replaced, rows_at
from jaxreg.fitting.result import Fit
from jaxreg.inputs.data import effective_rows, read_new
from jaxreg.inputs.mode import Mode
from jaxreg.inputs.values import check_values
from jaxreg.linalg.blocks import sum_over_rows
from jaxreg.solvers.problem import Problem

MAX_CELLS = 2**20  # of predictions at a time
MAX_CANCELLATION = 1e5


class NewRows(NamedTuple):
    """These rows are read already: classes are numbered, and a row of weight 0 has zeros for its X and offset."""

    X: Float[Array, "m p"]
    y: Float[Array, "*B m"]  # None if the rows are only predicted
    weights: Float[Array, " m"]
    offset: Float[Array, "m ..."] | None

    @classmethod
    def read(cls, fit: Fit, X: Any, y: Any, weights: Any, offset: Any, exposure: Any) -> tuple["NewRows", Mode]:
        data = read_new(fit.schema, fit.family, X, y, weights, offset, exposure, ())
        mode = Mode.of([*data, fit.coef])
        if len(data.X) == 0:
            raise ValueError("X has no rows")
        if not mode.traced:
            known = np.full((1, len(data.X)), fit.family.typical_mean) if data.y is None else data.y
            X = data.X if data.y is not None else np.where(data.X == data.X, data.X, 0)  # a gap only predicts NaN
            check_values(fit.family, data._replace(X=X[None], y=known), fit.schema)
        weights, offset = effective_rows(fit.family, data, mode)
        return cls._of(mode, data.X, None if data.y is None else data.y[0], weights[0], offset[0]), mode

    @classmethod
    def in_problem(cls, problem: Problem) -> "NewRows":
        y = problem.y[0] if len(problem.y) == 1 else problem.y
        return cls._of(Mode.of([problem.start]), problem.X[0], y, problem.weights[0], problem.offset[0])

    @classmethod
    def _of(cls, mode: Mode, X: Array, y: Array | None, weights: Array, offset: Array) -> "NewRows":
        X, y, weights, offset = jax.tree.map(mode.cast, (X, y, weights, offset))
        if is_traced(weights) or not weights.all():
            X, offset = (masked(weights != 0, part, 0) for part in (X, offset))
        return cls(X, y, weights, offset if is_traced(offset) or offset.any() else None)

    def take(self, rows: Any) -> "NewRows":
        y = self.y if self.y is None else self.y[..., rows]
        return NewRows(rows_at(self.X, rows), y, self.weights[rows], None if self.offset is None else self.offset[rows])

    def blocks(self, size: int) -> Iterator["NewRows"]:
        """Split the rows into blocks small enough for `size` refits' predictions to be held."""
        step = max(4 * MAX_CELLS // size, 1)
        return (self.take(slice(begin, begin + step)) for begin in range(0, max(len(self.X), 1), step))

    def predict(self, fit: Fit, scale: Literal["mean", "link"] = "mean") -> Array:
        return _plain(fit).predict(self.X, offset=self.offset, scale=scale)

    def score(self, fit: Fit) -> Array:
        if fit.family.quadratic and namespace(fit.coef, self.X) is np:  # far quicker than a round trip through JAX
            if (scores := self._by_moments(fit)) is not None:
                return scores
            residuals = np.asarray(self.predict(fit))
            residuals -= np.where(self.weights > 0, self.y, 0)
            return np.square(residuals, out=residuals) @ self.weights / (2 * self.weights.sum())
        return _plain(fit).score(self.X, self.y, weights=self.weights, offset=self.offset)

    def determined(self, fits: Fit) -> Bool[Array, " B #m"]:
        """Tell whether each fit's data determine each prediction, or would have if it had not failed."""
        if not is_traced(fits) and not fits.null_vector.any():
            return namespace(fits.status).ones((*fits.status.shape, 1), bool)
        return replaced(_plain(fits), status=0 * fits.status).estimable(self.X)

    def _by_moments(self, fits: Fit) -> np.ndarray | None:
        """Find squared errors from one Gram matrix about the last fit, if that is quicker and keeps their digits."""
        n, p = self.X.shape[-2:]
        plain = fits.schema.features is None and fits.status.ndim == 1 and self.X.ndim == 2 and self.y.size == n
        if not (plain and 2 * p <= len(fits) <= n // 4):  # else to predict is as quick
            return None
        anchor, last = self.X[self.weights.argmax()], fits.coef[-1]
        levels = fits.intercept + fits.coef @ anchor
        y = np.where(self.weights > 0, self.y.ravel() - (0 if self.offset is None else self.offset) - levels[-1], 0)

        def gram(rows: slice) -> np.ndarray:
            columns = np.ones((p + 2, len(y[rows])))
            np.subtract(self.X[rows].T, anchor[:, None], out=columns[2:])
            columns[1] = last @ columns[2:] - y[rows]
            columns *= np.sqrt(self.weights[rows])
            return columns @ columns.T

        matrix = sum_over_rows(gram, n, p) / (2 * self.weights.sum())
        ways = np.column_stack([levels - levels[-1], np.ones(len(levels)), fits.coef - last])
        scores = np.vecdot(ways @ matrix, ways)
        sizes = np.square(abs(ways) @ np.sqrt(matrix.diagonal()))
        return scores if (sizes <= MAX_CANCELLATION * scores).all() else None


def _plain(fit: Fit) -> Fit:
    classes = fit.schema.classes and tuple(range(len(fit.schema.classes)))
    return replaced(
        fit, schema=dataclasses.replace(fit.schema, classes=classes, has_offset=False, terms=None, sources=())
    )
