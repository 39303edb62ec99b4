"""The scores of one design's fits on the rows that each fold holds out."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxreg.arrays import Array, Float, is_traced, namespace
from jaxreg.fitting.paths import leave_one_out
from jaxreg.fitting.result import Fit
from jaxreg.progress import progress
from jaxreg.resampling.rows import MAX_CELLS, NewRows
from jaxreg.resampling.scoring import Metric, apply_metric
from jaxreg.resampling.selection.folds import Folds
from jaxreg.resampling.selection.searches import Search
from jaxreg.solvers import plan
from jaxreg.solvers.host.path_problem import PathProblem
from jaxreg.solvers.host.ridge_svd import Spectrum
from jaxreg.solvers.plan import Route, Spec
from jaxreg.solvers.problem import Solution

CHUNK_CELLS = 4 * MAX_CELLS


def fold_scores(search: Search, folds: Folds, rows: NewRows, scoring: Metric | None) -> Float[Array, "B R L F"]:
    """Score every fold. A metric of single rows means little, so leave-one-out pools them as one fold."""
    xp = search.paths.mode.xp
    n_responses, *grid = search.alphas.shape
    alone = folds.kind == "leave-one-out"
    cells = search.alphas[0].size * max(search.paths.problem.n_coef, len(rows.X) if alone else 1)
    step, parts = max(CHUNK_CELLS // cells, 1), []
    for begin in range(0, n_responses, step):
        some = search._replace(alphas=search.alphas[begin : begin + step])
        own = rows._replace(y=xp.atleast_2d(rows.y)[begin : begin + step])
        parts.append((_each_alone if alone else _by_fold)(some, folds, own, scoring))
    return xp.concatenate(parts).reshape(n_responses, *grid, -1)


def _solved(search: Search, folds: Folds, rows: NewRows, which: np.ndarray) -> Iterator[tuple[Solution, Array]]:
    """Yield the solution for a few of these folds at a time, with their weights (F, n) on the rows held out."""
    step = max(CHUNK_CELLS // (search.alphas.size * search.paths.problem.n_coef + len(rows.X)), 1)
    for begin in range(0, len(which), step):
        masks = folds.masks(which[begin : begin + step])
        train, test = (mask.astype(rows.weights.dtype) for mask in masks)
        yield search.paths.solve(train * rows.weights[None], rows.y, search.alphas), test


def _by_fold(search: Search, folds: Folds, rows: NewRows, scoring: Metric | None) -> Array:
    size, scores = search.alphas.size, []
    for solution, tests in _solved(search, folds, rows, np.arange(len(folds))):
        for i, test in enumerate(tests):
            fits = search.fits(jax.tree.map(lambda part, i=i: part[i * size : (i + 1) * size], solution))
            held = rows._replace(weights=test * rows.weights)
            scores.append(_score(fits, held if is_traced(test) else held.take(np.flatnonzero(test != 0)), scoring))
    return search.paths.mode.xp.stack(scores, axis=1)


def _each_alone(search: Search, folds: Folds, rows: NewRows, scoring: Metric | None) -> Array:
    xp, size = search.paths.mode.xp, search.alphas.size
    held = rows.take(np.flatnonzero(np.asarray(folds.labels) >= 0))
    y = held.y.repeat(size // len(rows.y), 0)
    residuals, parts, begin = _ridge_residuals(search, rows), [], 0
    left = np.arange(len(folds))
    if residuals is not None:
        left = np.flatnonzero(np.isnan(residuals[np.isfinite(y).all(1)]).any(0))
    for solution, tests in _solved(search, folds, rows, left):
        fits, own = search.fits(solution), left[begin : begin + len(tests)]
        X, offset = jax.tree.map(lambda part, own=own: part[own, None].repeat(size, 0), (held.X, held.offset))
        single = NewRows(X, y[:, own].T.reshape(-1, 1), xp.ones(1, y.dtype), offset)
        parts.append(single.score(fits) if scoring is None else single.predict(fits)[:, 0])
        begin += len(tests)
    values: Array = np.empty((size, 0))
    if parts:
        values = xp.moveaxis(xp.concatenate(parts).reshape(len(left), size, *parts[0].shape[1:]), 0, 1)
    if residuals is not None:
        refitted = values
        values = np.square(residuals) / 2 if scoring is None else y - residuals
        values[:, left] = refitted
    return values if scoring is None else apply_metric(scoring, y, values, held.weights)[:, None]


def _ridge_residuals(search: Search, rows: NewRows) -> np.ndarray | None:
    """Return the leave-one-out residuals (members, rows), if they have a closed form."""
    problem = search.paths.problem.replace(y=rows.y)
    if Route.SVD not in plan.plan(Spec.of(problem, "path")) or (problem.standardize and not problem.intercept):
        return None
    spectrum = Spectrum.of(PathProblem(problem, alphas := np.asarray(search.alphas)))
    if not spectrum.resolves(alphas).all():
        return None
    with progress(0) as advance:
        return leave_one_out(spectrum, advance).reshape(-1, search.alphas.size).T


def _score(fits: Fit, rows: NewRows, scoring: Metric | None) -> Array:
    """Score each fit against its own one of the responses (B, m)."""
    each = len(fits) // len(rows.y)
    if scoring is not None:
        step = max(CHUNK_CELLS // (len(rows.X) * fits.family.n_predictors), 1)
        groups = np.array_split(np.arange(len(fits)), -(-len(fits) // step))
        scores = [apply_metric(scoring, rows.y[own // each], rows.predict(fits[own]), rows.weights) for own in groups]
        return namespace(*scores).concatenate(scores)
    blocks = [rows] if is_traced(rows.weights) else [block for block in rows.blocks(len(fits)) if block.weights.any()]
    losses = (b.weights.sum() * b._replace(y=b.y if len(b.y) == 1 else b.y.repeat(each, 0)).score(fits) for b in blocks)
    return sum(losses) / rows.weights.sum()
