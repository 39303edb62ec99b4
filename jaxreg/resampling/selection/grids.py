"""The strengths to try: those given, or a grid from the one at which the penalty leaves nothing."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array
from jaxreg.backend import check_room
from jaxreg.execution import batches, tiles
from jaxreg.execution.executors import elementwise
from jaxreg.execution.tiles import result_numbers
from jaxreg.fitting import implicit
from jaxreg.fitting.prediction import linear
from jaxreg.inputs.convert import to_array
from jaxreg.inputs.mode import Mode
from jaxreg.linalg.blocks import sum_over_rows
from jaxreg.models.families.base import GLM, Family
from jaxreg.models.numbers import NON_NEGATIVE_NUMBER, Rule, checked
from jaxreg.resampling.streams import check_count
from jaxreg.solvers.problem import Problem


@dataclasses.dataclass(frozen=True)
class Grid:
    alphas: Any
    n_alphas: int
    min_ratio: float | None

    def __post_init__(self) -> None:
        check_count("n_alphas", self.n_alphas)
        if self.min_ratio is not None:
            checked("min_ratio", self.min_ratio, Rule("between 0 and 1", lambda ratio: (ratio > 0) & (ratio < 1)))
        if self.alphas is not None and (np.ndim(self.alphas) != 1 or len(self.alphas) == 0):
            raise ValueError(f"alphas must be a list of numbers, got {self.alphas!r}; n_alphas sets a grid's length")
        if self.alphas is not None:
            checked("alphas", self.alphas, NON_NEGATIVE_NUMBER)

    def __len__(self) -> int:
        return self.n_alphas if self.alphas is None else len(self.alphas)

    def of(self, problem: Problem, n_mixes: int, mode: Mode) -> Array:
        """Descending strengths (B, R, L) for a problem with plain columns, whose own are those of an alpha of 1."""
        xp, shape = mode.xp, (len(problem.y), n_mixes, len(self))
        check_room(math.prod(shape), result_numbers(problem.n_coef), on_host=mode.on_host)
        if self.alphas is not None:
            return xp.broadcast_to(xp.sort(mode.cast(to_array("alphas", self.alphas)))[::-1], shape)
        with np.errstate(all="ignore"):
            top, bottom = _ends(problem, mode)
        bottom = bottom if self.min_ratio is None else top * self.min_ratio
        steps = mode.cast(np.linspace(0, 1, len(self)))[None, None]
        return xp.broadcast_to(mode.cast(top[..., None] * (bottom / top)[..., None] ** steps), shape)


def _ends(problem: Problem, mode: Mode) -> tuple[Array, Array]:
    """Each (B, R)."""
    xp, first, k = mode.xp, int(problem.intercept), problem.n_columns
    share = mode.cast(problem.weights) / problem.weights.sum()
    X = mode.cast(problem.X[0])
    X = X if not mode.traced and share.all() else xp.where(share.T > 0, X, 0)
    anchor = X[xp.argmax(share)][None]

    def summed(term: Callable[[Array, slice], Array]) -> Array:
        """Of the rows, measured from one of them; so a column loses nothing to a large mean."""
        if xp is not np:
            return term(X - anchor, slice(None))
        return sum_over_rows(lambda rows: term(X[rows] - anchor, rows), *X.shape)

    mean, square = summed(lambda moved, rows: xp.stack([_times(share[:, rows], each) for each in (moved, moved**2)]))
    variance = xp.maximum(square - mean * mean, 0)
    unit = xp.sqrt(variance) if problem.standardize else xp.ones_like(variance)
    l1, l2 = (
        0 * unit if term is None else term[:, first:k] * unit**power
        for power, term in ((1, problem.l1), (2, problem.l2))
    )
    idle = (variance == 0) & (problem.intercept or (X == 0).all(0, keepdims=True))
    slopes, curvature = _null_slopes(problem, X, share, ((l1 + l2 == 0).all(0, keepdims=True) & ~idle)[0], mode)

    if first:  # their mean is 0 but for rounding, which must not pass for a signal
        slopes = slopes - slopes[..., xp.argmax(share), None]
        slopes = slopes - (slopes * share[None]).sum(2, keepdims=True)
    loads = slopes * share[None]
    gradient = summed(lambda moved, rows: _times(loads[..., rows], moved)) if first else _times(loads, X)
    pull = abs(gradient)  # (B, classes, p)
    if problem.bounds is not None:
        low, high = (bound[None, :, first:k] for bound in problem.bounds)
        pull = xp.where(xp.where(gradient > 0, low < 0, high > 0), pull, 0)
    ratios = xp.where((l1 > 0)[None, :, None], pull[:, None] / xp.where(l1 > 0, l1, 1)[None, :, None], 0)
    if problem.groups is None:
        top = ratios.max((2, 3), initial=0)
    else:
        groups = np.array(problem.groups[first:k])
        top = xp.sqrt(_times(xp.square(ratios).sum(2), mode.cast(groups[:, None] == np.unique(groups))).max(2))
    # At the very threshold rounding decides, and a quantile fit is not unique.
    top *= 1 + (1e-4 if problem.family.box or mode.dtype == np.float32 else 1e-8)
    bottom = top * xp.where((share > 0).sum() > k, 1e-4, 1e-2).astype(top.dtype)

    # A ridge term never leaves nothing. Its grid runs from well above the columns' curvatures to well below.
    held = (l2 > 0) & ~idle
    sizes = xp.where(held, (variance if first else _times(share, X * X)) / xp.where(held, l2, 1), 0)
    most = curvature[:, None] * xp.maximum(10 * sizes.sum(1), 1000 * sizes.max(1, initial=0))[None]
    least = curvature[:, None] * 1e-4 * sizes.min(1, where=held, initial=np.inf)[None]
    least = xp.where(held.any(1)[None] & ((share > 0).sum() <= k), xp.maximum(least, 1e-13 * most), least)
    sparse = (l1 > 0).any(1)[None]
    top = xp.where(sparse, top, most)
    bottom = xp.where(sparse, xp.minimum(bottom, 100 * least), least)
    sound = (top > 0) & (top < np.inf)
    return xp.where(sound, top, 1), xp.where(sound, bottom, 1e-2)


def _times(values: Array, matrix: Array) -> Array:
    return linear(values, matrix.T, intercept=False)


def _null_slopes(problem: Problem, X: Array, share: Array, free: Array, mode: Mode) -> tuple[Array, Array]:
    """The loss's slopes (B, classes, n) in the fit to the `free` columns, up to a constant; and a curvature (B,)."""
    xp, family, n_classes = mode.xp, problem.family, problem.family.n_predictors
    y = xp.where(share > 0, mode.cast(problem.y), family.typical_mean)
    offset = xp.moveaxis(mode.cast(problem.offset).reshape(1, problem.n_rows, n_classes), 2, 1)
    offset = xp.where(share[None] > 0, offset, 0)
    columns = xp.where(free[None], X, 0) if mode.traced else X[:, np.asarray(free)]
    bare = mode.on_host and problem.intercept and not free.any() and n_classes == 1 and not family.estimates
    if bare and family.quadratic:
        return offset - y[:, None], np.ones(len(y))
    if bare and isinstance(family, GLM) and not offset.any():
        eta = family.eta_of((y * share).sum(1))[:, None, None] + offset
    else:
        coef, nuisance = _fit_null(problem, columns, free, mode)
        family = family.given(nuisance)
        eta = (
            offset
            + coef[..., :1] * problem.intercept
            + _times(coef[..., problem.intercept :][..., : columns.shape[1]], columns.T)
        )
    slopes, curvature = map(xp.asarray, _slopes(family, eta, y, share))
    if family.box:  # the rows that the fit passes through bear whatever load the others leave
        design = xp.concatenate([xp.ones((len(X), int(problem.intercept)), X.dtype), columns], axis=1)
        gaps = abs(eta[:, 0] - y)
        on_fit = gaps <= float(np.finfo(X.dtype).eps) ** 0.5 * (gaps * share).sum(1, keepdims=True)
        slopes = xp.where(on_fit, 0, slopes[:, 0])
        weighted = design[None] * (share * on_fit)[..., None]
        loads = xp.linalg.pinv(weighted.mT @ design[None]) @ _times(slopes * share, design)[..., None]
        slopes = xp.where(on_fit, -_times(loads[..., 0], design.T), slopes)[:, None]
    return slopes, curvature


def _fit_null(problem: Problem, columns: Array, free: Array, mode: Mode) -> tuple[Array, Array | None]:
    """The coefficients (B, classes, columns), which are NaN if it fails."""
    xp, n_classes = mode.xp, problem.family.n_predictors
    places = np.arange(problem.n_columns) if mode.traced else np.flatnonzero(np.r_[[True] * problem.intercept, free])
    if len(places) == 0:  # a family's own number must still be estimated
        columns, places = xp.zeros((len(columns), 1), columns.dtype), np.zeros(1, int)

    def chosen(values: Array) -> Array:
        return values.reshape(1, n_classes, -1)[..., places].reshape(1, -1)

    null = problem.replace(
        X=columns[None], l1=None, l2=None, groups=None, descent=None, has_unpenalised=True, matrix_free=False
    )
    null = null.replace(**jax.tree.map(chosen, {"start": problem.start, "bounds": problem.bounds}))
    null = tiles.with_tolerance(null, batch=False)
    solution = implicit.solve(null) if mode.traced else batches.Batch(null, null.size).solve()
    coef = xp.where(solution.status[:, None] == 0, solution.coef, np.nan)
    return coef.reshape(len(coef), n_classes, -1), solution.nuisance


@elementwise(passes=60)
def _slopes(family: Family, eta: Array, y: Array, share: Array) -> tuple[Array, Array]:
    family, eta = family.along(1), xp.moveaxis(eta, 1, 0) if family.n_predictors > 1 else eta[:, 0]
    slopes, losses = family.slope(eta, y), family.loss(eta, y)
    slopes = xp.where(share[None] > 0, xp.moveaxis(slopes.reshape(-1, *y.shape), 0, 1), 0)
    squares = (xp.square(slopes).mean(1) * share).sum(1)
    return slopes, squares / (2 * xp.where(share > 0, xp.abs(losses) * share, 0).sum(1))
