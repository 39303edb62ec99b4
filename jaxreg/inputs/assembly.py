"""From a model and its data to a `Problem`."""

import dataclasses
from typing import Any, cast

import jax
import numpy as np
from jax import lax

from jaxreg.arrays import Array, Float, T
from jaxreg.backend import current
from jaxreg.inputs.data import Data, effective_rows
from jaxreg.inputs.mode import Mode
from jaxreg.inputs.rounding import without_rounding
from jaxreg.inputs.schema import Schema
from jaxreg.inputs.values import check_rounding
from jaxreg.models.families.base import Family
from jaxreg.models.families.custom import Custom
from jaxreg.models.families.multinomial import Multinomial
from jaxreg.models.families.robust import Quantile
from jaxreg.models.model import Model, check_bounds
from jaxreg.models.named import Named
from jaxreg.models.options import InteriorPoint, Newton, Optax, ProximalGradient
from jaxreg.models.penalties import Firth, GroupLasso, Penalty
from jaxreg.solvers.plan import MAX_HESSIAN_SIDE, is_matrix_free
from jaxreg.solvers.problem import Descent, Problem

MAX_FEATURE_CELLS = 2**30
_DEFAULTS = Newton()


def build_problem(model: Model, data: Data, schema: Schema, start: Array | None, mode: Mode, *, batch: bool) -> Problem:
    _, n, p = data.X.shape
    n_features = p if model.polynomial is None else model.polynomial.count(p)
    family = _read_family(model.family, schema, mode, batch=batch)
    layout = _Layout(schema, n_features, schema.intercept, family.n_predictors, mode)
    _check_size(model, layout, n, p)

    penalty = _read_numbers(model.penalty, mode, batch=batch) if isinstance(model.penalty, Penalty) else None
    start = layout.start(start, batch=batch)
    numbers = _named_numbers(penalty) | ({} if isinstance(family, Custom) else _named_numbers(family))
    _check_batch_sizes({**data._asdict(), **numbers, "start": start})

    l1, l2, groups = (None, None, None) if penalty is None else layout.strengths(penalty)
    bounds = None if model.bounds is None else layout.bounds(*model.bounds)
    weights, offset = effective_rows(family, data, mode)
    if mode.on_host and not current().has_float64:
        check_rounding(data, schema, family)
    X = data.X
    if mode.on_host and mode.dtype == np.float64 and l1 is None and l2 is None:
        X = without_rounding(X, weights, schema.intercept)
    solver = model.solver or _DEFAULTS
    wide = is_matrix_free(n, layout.n_columns, family.n_predictors, proximal=l1 is not None or bounds is not None)
    problem = Problem(
        X=mode.lazily(X),
        y=mode.lazily(data.y),
        weights=weights,
        offset=offset,
        origin=None,
        start=start,
        l1=l1,
        l2=l2,
        bounds=bounds,
        tol=None if solver.tol is None else mode.cast(solver.tol)[None],
        max_steps=mode.cast(solver.max_steps)[None],
        family=family,
        features=model.polynomial,
        intercept=schema.intercept,
        standardize=bool(model.standardize),
        groups=groups,
        firth=isinstance(model.penalty, Firth),
        has_unpenalised=penalty is None or penalty.factor is not None or (l1 is None and l2 is None),
        matrix_free=isinstance(solver, ProximalGradient | Optax) or (wide and model.solver is None),
        interior=isinstance(family, Quantile) or isinstance(solver, InteriorPoint),
        descent=Descent(solver.optimizer, solver.batch_size) if isinstance(solver, Optax) else None,
        automatic=model.solver is None,
    )
    return about_the_middle(problem, problem.X, weights, mode)


def about_the_middle(problem: Problem, X: Float[Array, "B n p"], weights: Float[Array, "#B n"], mode: Mode) -> Problem:
    """Move a polynomial's origin to suit these rows, if that leaves the model the same."""
    features = problem.features
    free = problem.l1 is None and problem.l2 is None and problem.bounds is None
    if features is None or features.degree < 2 or not (free and problem.intercept):
        return problem
    counted = weights != 0 if len(weights) == len(X) else (weights != 0).any(0, keepdims=True)
    origin = features.origin(lax.stop_gradient(mode.cast(X)) if mode.traced else mode.cast(X), counted)
    if not mode.traced and not origin.any():
        return problem
    start = features.shift(problem.start.reshape(len(problem.start), -1, problem.n_columns), -origin[:, None])
    return problem.replace(origin=origin, start=start.reshape(len(start), -1))


@dataclasses.dataclass(frozen=True)
class _Layout:
    """It spreads what a model says of its features over all the coefficients."""

    schema: Schema
    n_features: int
    intercept: bool
    n_classes: int
    mode: Mode

    @property
    def n_columns(self) -> int:
        return self.n_features + self.intercept

    @property
    def n_coef(self) -> int:
        return self.n_columns * self.n_classes

    def strengths(self, penalty: Penalty) -> tuple[Array | None, Array | None, tuple[int, ...] | None]:
        """Return the L1 and L2 strengths (B, k), and the groups."""
        factor = self._spread("factor", 1 if penalty.factor is None else self._in_order("factor", penalty.factor), 0)
        groups = None
        if isinstance(penalty, GroupLasso):
            numbers: dict[Any, int] = {}
            labels = self._in_order("groups", penalty.groups)
            codes = np.array([numbers.setdefault(label, len(numbers)) for label in labels], int)
            factor = factor * self._spread("groups", np.sqrt(np.bincount(codes))[codes], 0)
            groups = ((0,) * self.intercept + tuple((codes + 1).tolist())) * self.n_classes
        l1, l2 = cast(tuple[Array | None, Array | None], penalty.strengths())  # Its numbers are arrays by now.
        if not self.mode.traced:  # a term that is zero is better left out
            l1, l2 = (strength if strength is not None and strength.any() else None for strength in (l1, l2))
            groups = None if l1 is None else groups
        l1, l2 = (None if strength is None else strength[:, None] * factor for strength in (l1, l2))
        return l1, l2, groups

    def bounds(self, lower: Any, upper: Any) -> tuple[Array, Array] | None:
        lower, upper = self._in_order("a lower bound", lower), self._in_order("an upper bound", upper)
        check_bounds(lower, upper)
        lower = self._spread("a lower bound", lower, -np.inf)
        upper = self._spread("an upper bound", upper, np.inf)
        return (lower, upper) if self.mode.traced or np.isfinite([lower, upper]).any() else None

    def start(self, start: Array | None, *, batch: bool) -> Array:
        xp, classes = self.mode.xp, (self.n_classes,) * (self.n_classes > 1)
        if start is None:
            return xp.full((1, self.n_coef), np.nan, self.mode.dtype)
        rank = len(classes) + 1
        if start.ndim == rank + 1 and not batch:
            raise ValueError(f"start holds a batch of {len(start)}; pass one member of it, or use fit_many")
        shapes = (*classes, self.n_columns), (*classes, self.n_features)
        if start.ndim > rank + 1 or start.shape[-rank:] not in shapes:
            each = f" for each of {self.n_classes} classes" * len(classes)
            raise ValueError(
                f"start must be a Fit, or hold {self.n_columns} coefficients{each}, intercept first; "
                f"it has shape {start.shape}"
            )
        missing = [(0, 0)] * (start.ndim - 1) + [(self.n_columns - start.shape[-1], 0)]
        return xp.pad(self.mode.cast(start), missing, constant_values=np.nan).reshape(-1, self.n_coef)

    def _in_order(self, name: str, option: Any) -> Any:
        return option.arranged(name, self.schema.feature_names) if isinstance(option, Named) else option

    def _spread(self, name: str, values: Any, for_intercept: float) -> Float[Array, "1 k"]:
        """Spread a number, or one for each feature, over all the coefficients."""
        xp, values = self.mode.xp, self.mode.cast(values)
        if values.shape not in ((), (self.n_features,)):
            names = ", ".join(self.schema.feature_names[:20]) + ", ..." * (self.n_features > 20)
            raise ValueError(
                f"{name} must have shape ({self.n_features},), one for each feature, but has shape {values.shape}; "
                f"the features are {names}"
            )
        first = xp.full(int(self.intercept), for_intercept, values.dtype)
        return xp.tile(xp.concatenate([first, xp.broadcast_to(values, self.n_features)]), self.n_classes)[None]


def _read_family(family: Family, schema: Schema, mode: Mode, *, batch: bool) -> Family:
    if isinstance(family, Multinomial):
        return Multinomial(len(schema.classes or ()))
    if isinstance(family, Custom):
        return jax.tree.map(lambda leaf: mode.cast(leaf)[None], family)
    return _read_numbers(family.given(None), mode, batch=batch)


def _read_numbers(part: T, mode: Mode, *, batch: bool) -> T:
    """Give each scalar of a family or a penalty a batch axis."""

    def read(path: Any, leaf: Any) -> Array:
        name, value = path[0].name, mode.cast(leaf)
        if name != "factor" and value.ndim > batch:
            hint = "a number or have shape (B,)" if batch else "one number (fit_many takes a batch of them)"
            raise ValueError(f"{name} must be {hint}, but has shape {value.shape}")
        return value if name == "factor" else value.reshape(-1)

    return jax.tree.map_with_path(read, part) if jax.tree.leaves(part) else part


def _named_numbers(part: Family | Penalty | None) -> dict[str, Array]:
    leaves = [] if part is None else jax.tree.leaves_with_path(part)
    return {path[0].name: leaf for path, leaf in leaves if path[0].name != "factor"}


def _check_size(model: Model, layout: _Layout, n: int, p: int) -> None:
    k = layout.n_columns
    if k == 0:
        raise ValueError("there is nothing to fit: X has no columns and the model no intercept")
    if model.polynomial is not None and n * k > MAX_FEATURE_CELLS:
        raise ValueError(
            f"{model.polynomial} of {p} columns gives {layout.n_features:,} features; with {n:,} rows that is over the "
            f"limit of {MAX_FEATURE_CELLS:,} cells"
        )
    sparse = isinstance(model.penalty, Penalty) and model.penalty.strengths()[0] is not None
    if k > MAX_HESSIAN_SIDE and sparse and model.family.given(np.ones(())).box:
        raise ValueError(
            f"{type(model.family).__name__} with an L1 term takes at most {MAX_HESSIAN_SIDE:,} coefficients, not {k:,}"
        )


def _check_batch_sizes(arrays: dict[str, Array | None]) -> None:
    sizes = {name: len(array) for name, array in arrays.items() if array is not None and len(array) != 1}
    if len(set(sizes.values())) > 1 or 0 in sizes.values():
        listed = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise ValueError(f"batch sizes must agree and be at least 1, but {listed}")
