"""From a verb's arguments to a `Problem`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array
from jaxreg.inputs.convert import check_same_index, column_names, is_frame, to_array
from jaxreg.inputs.route import Route
from jaxreg.inputs.schema import Schema, log_exposure
from jaxreg.models.model import Model
from jaxreg.models.options import Newton, ProximalGradient
from jaxreg.solvers.problem import Problem

MAX_FEATURE_CELLS = 2**30


class Data(NamedTuple):
    """A verb's data as numeric arrays, each with a leading batch axis, which has length 1 if it is shared."""

    X: Array  # (B, n, p)
    y: Array  # (B, n)
    weights: Array | None
    offset: Array | None
    exposure: Array | None


def read_data(
    model: Model, X: Any, y: Any, weights: Any, offset: Any, exposure: Any, *, batch: bool
) -> tuple[Data, Schema]:
    """Convert the data and check their shapes. Only with `batch` may they have a batch axis."""
    if not isinstance(model, Model):
        raise ValueError(f"the first argument must be a jaxreg.Model, got {type(model).__name__}")
    vectors = {"y": y, "weights": weights, "offset": offset, "exposure": exposure}
    check_same_index({"X": X, **vectors})
    columns, X = column_names(X), to_array("X", X)
    if X is None or y is None:
        raise ValueError("X and y are both required")
    if not 1 <= X.ndim <= 2 + batch:
        raise ValueError(f"X must have shape {'(n, p) or (B, n, p)' if batch else '(n, p)'}, but has shape {X.shape}")
    X = X[None, :, None] if X.ndim == 1 else X[None] if X.ndim == 2 else X
    _, n, p = X.shape
    if n == 0:
        raise ValueError("X has no rows")
    schema = Schema(p, columns, model.features, bool(model.intercept), offset is not None or exposure is not None)
    return Data(X, *(read_rows(name, value, n, batch=batch) for name, value in vectors.items())), schema


def read_rows(name: str, value: Any, n: int, *, batch: bool) -> Array | None:
    """One number for each row, as (B, n) or (1, n)."""
    array = to_array(name, value)
    if array is None:
        return None
    if batch and is_frame(value):  # each column is a member
        array = array.T
    if array.ndim == 0 and name != "y":
        return array.reshape(1, 1).repeat(n, axis=1)
    if array.shape == (n,) or (array.shape == (n, 1) and (n > 1 or not batch)):
        return array.reshape(1, n)
    if batch and array.ndim == 2 and array.shape[1] == n:
        return array
    hint = ""
    if array.ndim == 2 and n in array.shape:
        hint = "; the batch axis comes first, so transpose it" if batch else "; use fit_many for a batch"
    wanted = f"({n},) or (B, {n})" if batch else f"({n},)"
    raise ValueError(f"X has {n} rows, so {name} must have shape {wanted}, but it has shape {array.shape}{hint}")


def build_problem(model: Model, data: Data, start: Array | None, route: Route, *, batch: bool) -> Problem:
    _, n, p = data.X.shape
    n_features = p if model.features is None else model.features.count(p)
    k = n_features + model.intercept
    if k == 0:
        raise ValueError("there is nothing to fit: X has no columns and the model no intercept")
    if model.features is not None and n * k > MAX_FEATURE_CELLS:
        raise ValueError(
            f"{model.features} of {p} columns gives {n_features:,} features; with {n:,} rows that is over the "
            f"limit of {MAX_FEATURE_CELLS:,} cells"
        )
    numbers = _read_numbers(model, route, batch=batch)
    start = _read_start(start, n_features, model.intercept, route, batch=batch)
    _check_batch_sizes({**data._asdict(), **numbers, "start": start})

    solver = model.solver or Newton()
    l1, l2 = _strengths(model, numbers, n_features, route)
    weights, offset = effective_rows(model.family.link, data, route)
    wide = l1 is not None and model.solver is None and k > 2 * n
    return Problem(
        X=_data_array(data.X, route),
        y=_data_array(data.y, route),
        weights=weights,
        offset=offset,
        start=start,
        l1=l1,
        l2=l2,
        tol=None if solver.tol is None else route.cast(solver.tol)[None],
        max_steps=route.cast(solver.max_steps)[None],
        family=model.family,
        features=model.features,
        intercept=bool(model.intercept),
        standardize=bool(model.standardize),
        matrix_free=isinstance(solver, ProximalGradient) or wide,
    )


def effective_rows(link: str, data: Data, route: Route) -> tuple[Array, Array]:
    """The weights and the offset, with defaults filled in and the exposure folded into them."""
    xp, shape = route.xp, (1, data.y.shape[1])
    weights = xp.ones(shape, route.dtype) if data.weights is None else _data_array(data.weights, route)
    offset = xp.zeros(shape, route.dtype) if data.offset is None else _data_array(data.offset, route)
    if data.exposure is not None:
        exposure = route.cast(data.exposure)
        offset = offset + log_exposure(exposure, link)
        if route.traced or (exposure == 0).any():  # no exposure and no events says nothing
            weights = xp.where((exposure == 0) & (route.cast(data.y) == 0), 0, weights)
    return weights, offset


def _data_array(array: Array, route: Route) -> Array:
    """NumPy data are converted tile by tile, so a large batch is never copied whole."""
    return array if route.on_host else route.cast(array)


def _read_numbers(model: Model, route: Route, *, batch: bool) -> dict[str, Array]:
    """The penalty's scalars, each as (B,) or (1,)."""
    numbers = {}
    for field in dataclasses.fields(model.penalty) if model.penalty else ():  # type: ignore[arg-type]
        if field.name != "factor":
            value = route.cast(getattr(model.penalty, field.name))
            if value.ndim > batch:
                hint = "a number or have shape (B,)" if batch else "one number (fit_many takes a batch of them)"
                raise ValueError(f"{field.name} must be {hint}, but has shape {value.shape}")
            numbers[field.name] = value.reshape(-1)
    return numbers


def _strengths(model: Model, numbers: dict[str, Array], n_features: int, route: Route) -> list[Array | None]:
    """The L1 and L2 strengths (B, k) of every coefficient."""
    if model.penalty is None:
        return [None, None]
    xp = route.xp
    factor = xp.ones(n_features, route.dtype) if model.penalty.factor is None else route.cast(model.penalty.factor)
    if factor.shape != (n_features,):
        raise ValueError(f"factor must have shape ({n_features},), one for each feature, but has shape {factor.shape}")
    factor = xp.concatenate([xp.zeros(int(model.intercept), route.dtype), factor])[None]
    penalty = jax.tree.map_with_path(lambda path, leaf: numbers.get(path[0].name, leaf), model.penalty)
    l1, l2 = penalty.strengths()
    if l1 is not None and not route.traced and not l1.any():  # smooth after all, and solved more exactly so
        l1 = None
    return [None if strength is None else strength[:, None] * factor for strength in (l1, l2)]


def _read_start(start: Array | None, n_features: int, intercept: bool, route: Route, *, batch: bool) -> Array:
    xp, k = route.xp, n_features + intercept
    if start is None:
        return xp.full((1, k), np.nan, route.dtype)
    if start.ndim == 2 and not batch:
        raise ValueError(f"start holds a batch of {len(start)}; pass one member of it, or use fit_many")
    if not 1 <= start.ndim <= 2 or start.shape[-1] not in (k, n_features):
        raise ValueError(f"start must be a Fit, or hold {k} coefficients, intercept first; it has shape {start.shape}")
    start = xp.atleast_2d(route.cast(start))
    return xp.pad(start, ((0, 0), (k - start.shape[1], 0)), constant_values=np.nan)


def _check_batch_sizes(arrays: dict[str, Array | None]) -> None:
    sizes = {name: len(array) for name, array in arrays.items() if array is not None and len(array) != 1}
    if len(set(sizes.values())) > 1 or 0 in sizes.values():
        listed = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise ValueError(f"batch sizes must agree and be at least 1, but {listed}")
