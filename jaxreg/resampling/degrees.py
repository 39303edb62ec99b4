"""Polynomials of many degrees by few compiled programs: a lower degree is a higher one with columns of zeros."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array, namespace
from jaxreg.models.features import Formula, Polynomial
from jaxreg.models.model import Model
from jaxreg.solvers.problem import Problem, Solution

NARROW = 16  # up to this many columns, compiling costs more than solving for the zeros


def of_degrees(model: Model, degrees: Any) -> list[Model]:
    if np.ndim(degrees) != 1 or len(degrees) == 0:
        raise ValueError(f"degrees must be a list of integers, such as range(1, 10), got {degrees!r}")
    if isinstance(model.features, Formula):
        raise ValueError("degrees are those of a Polynomial, and cannot be searched with a Formula")
    return [dataclasses.replace(model, features=Polynomial(degree)) for degree in np.asarray(degrees).tolist()]


class Padding(NamedTuple):
    own: Problem
    like: Problem  # of the degree whose shape it takes

    @classmethod
    def among(cls, problems: Sequence[Problem]) -> list["Padding"]:
        likes, like = {}, None
        for problem in sorted(problems, key=lambda each: -each.n_columns):
            k, n = problem.n_columns, problem.n_rows
            if like is None or like.n_columns > max(2 * k, NARROW) or k < n <= like.n_columns:
                like = problem
            likes[k] = like
        return [cls(problem, likes[problem.n_columns]) for problem in problems]

    def problem(self, *, own_design: bool = False) -> Problem:
        """Return the problem with its features as plain columns. Drawn designs must go through `expand`."""
        own = self.own
        if own.features is None:
            return own
        widened = jax.tree.map(self._widen, {name: getattr(own, name) for name in ("start", "l1", "l2", "bounds")})
        return own.replace(X=own.X if own_design else self.expand(own.X), features=None, origin=None, **widened)

    def expand(self, X: Array) -> Array:
        if (features := self.like.features) is None:
            return X
        origin = np.zeros((1, X.shape[2]), self.own.dtype) if self.own.origin is None else self.own.origin[...]
        count = np.array(self.own.n_columns - self.own.intercept, np.int32)
        with np.errstate(over="ignore", invalid="ignore"):
            return (_expand if namespace(X, origin) is np else _expand_compiled)(features, X, origin, count)

    def trim(self, solution: Solution) -> Solution:
        def own(coef: Array) -> Array:
            return coef.reshape(len(coef), -1, self.like.n_columns)[..., : self.own.n_columns].reshape(len(coef), -1)

        return solution.by_coefficient(own)

    def untrim(self, solution: Solution) -> Solution:
        return solution.by_coefficient(lambda part: self._widen(part, "constant"))

    def _widen(self, values: Array, mode: str = "edge") -> Array:
        by_class = values.reshape(len(values), -1, self.own.n_columns)
        spare = self.like.n_columns - self.own.n_columns
        return namespace(values).pad(by_class, ((0, 0), (0, 0), (0, spare)), mode=mode).reshape(len(values), -1)


def _expand(features: Polynomial, X: Array, origin: Array, count: Array) -> Array:
    columns = features.expand(X.astype(origin.dtype) - origin[:, None])
    return namespace(columns).where(np.arange(columns.shape[2], dtype=np.int32)[None, None] < count, columns, 0)


_expand_compiled = jax.jit(_expand, static_argnums=0)
