"""`path` and `cross_validate`."""

import functools
from numbers import Integral
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxreg.arrays import Array, is_traced, replaced
from jaxreg.fitting.errors import FitError, raise_if_failed
from jaxreg.fitting.mesh import takes_a_mesh
from jaxreg.inputs.convert import check_same_index
from jaxreg.inputs.data import Data, Missing, with_responses
from jaxreg.inputs.keys import read_codes
from jaxreg.inputs.labels import is_classifier
from jaxreg.inputs.mode import in_numpy_on_a_cpu
from jaxreg.inputs.prepare import prepare
from jaxreg.inputs.streams import key_words
from jaxreg.models.model import Model
from jaxreg.models.penalties import Penalty
from jaxreg.progress import progress
from jaxreg.resampling.rows import NewRows
from jaxreg.resampling.scoring import Metric, finds_higher_better, read_metric
from jaxreg.resampling.selection import choosing
from jaxreg.resampling.selection.folds import read_folds
from jaxreg.resampling.selection.grids import Grid
from jaxreg.resampling.selection.held_out import fold_scores
from jaxreg.resampling.selection.results import CrossValidation, Path
from jaxreg.resampling.selection.searches import plan
from jaxreg.solvers.problem import Status

_NO_SCORE = (
    "no candidate has a score: in some fold its fit failed, as when the rows left are separated or lack a class, or "
    "the metric is undefined there. Use a penalty, other folds or another metric."
)


@takes_a_mesh
@in_numpy_on_a_cpu
def path(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    alphas: Any = None,
    n_alphas: int = 100,
    min_ratio: float | None = None,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
    mesh: Mesh | None = None,
) -> Path:
    """Fit `model` at many strengths of its penalty, whose own `alpha` is not used.

    Args:
        model, X, y, weights, offset, exposure, missing: As for `fit`.
        mesh: As for `fit_many`.
        alphas: The strengths, which are sorted. None is a geometric grid, down from the least at which every
            penalised coefficient is 0 or, for a ridge term alone, from one that leaves next to nothing.
        n_alphas: The length of that grid.
        min_ratio: Its last strength over its first. For a lasso, None is 1e-4, or 0.01 if columns outnumber rows.

    Raises:
        FitError: If every fit fails.

    Example:
        >>> jaxreg.path(jaxreg.Model(penalty=jaxreg.L1(1.0)), X, y).n_active
    """
    inputs = prepare(model, X, y, weights, offset, exposure, missing)
    if not isinstance(model.penalty, Penalty):
        raise ValueError("path needs a model with a penalty that has an alpha, such as jaxreg.L1(1.0)")
    grid = Grid(alphas, n_alphas, min_ratio)
    with inputs.entered(alphas, blas_cells=inputs.data.X.size) as mode:
        (search,) = plan(inputs, mode, grid)
        fits = search.fits(search.on_all_rows(search.alphas))
        if not mode.traced and not fits.ok.any():
            raise_if_failed(fits[0], inputs.data)
        return Path(mode.xp.array(search.alphas[0, 0]), fits)


@takes_a_mesh
@in_numpy_on_a_cpu
def cross_validate(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    folds: Any = 5,
    key: Any = 0,
    alphas: Any = None,
    l1_ratios: Any = None,
    degrees: Any = None,
    n_alphas: int = 100,
    min_ratio: float | None = None,
    scoring: Metric | None = None,
    higher_is_better: bool | None = None,
    strata: Any = None,
    groups: Any = None,
    ordered: bool = False,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
    mesh: Mesh | None = None,
) -> CrossValidation:
    """Choose the strength of the model's penalty, its mix and its degree by their scores on held-out rows.

    Each fold learns its own scaling. With y as (B, n), or a dataframe, each response gets its own choice.

    Args:
        model, X, y, weights, offset, exposure, missing: As for `fit`.
        mesh: As for `fit_many`.
        folds: Their number; "loo", to leave out one row at a time; a label for each row; `(train, test)` pairs of
            indices; or a scikit-learn splitter.
        key: An int or a JAX key, which shuffles the rows.
        alphas, n_alphas, min_ratio: As for `path`. A model without a penalty is just scored.
        l1_ratios, degrees: Lists to search too, for an `ElasticNet` and of a `Polynomial`.
        scoring: None is the mean loss, as in `Fit.score`. A metric `f(y_true, y_pred)`, or the name of one in
            `jaxreg.metrics`, sees predicted means.
        higher_is_better: Whether that metric is a gain. None finds out by trying it on good and on poor predictions.
        strata: (n,) labels, each to be spread evenly over the folds. A classifier's default is its classes.
        groups: (n,) labels, each to be kept in one fold.
        ordered: Whether the rows, or the sorted groups, are in order of time. Each fold then trains on its past.

    Raises:
        FitError: If there is one response, and no candidate has a score.

    Example:
        >>> jaxreg.cross_validate(jaxreg.Model(penalty=jaxreg.L1(1.0)), X, y, folds=10).best.fit
    """
    inputs = prepare(model, X, y, weights, offset, exposure, missing, batch=True, strata=strata, groups=groups)
    data, (strata, groups) = inputs.data, inputs.labels.values()
    if missing == "drop" and data.weights is not None and np.ndim(weights) < 2:  # one response's gap is all of theirs
        data = data._replace(weights=data.weights.min(0, keepdims=True))
    if any(part is not None and len(part) > 1 for part in (data.X, *data[2:])):
        raise ValueError("in cross_validate only y may have a batch axis; X, weights and offset are shared")
    check_same_index({"X": X, "folds": folds})
    grid = Grid(alphas, n_alphas, min_ratio)
    words = key_words(key)
    many = len(data.y) > 1
    metric = None if scoring is None else read_metric(scoring)
    if hasattr(folds, "get_n_splits"):
        codes = {} if groups is None else {"groups": read_codes("groups", groups, _counted(data))[0]}
        folds = folds.split(data.X[0], data.y[0], **codes)
        groups = None
    by_count = isinstance(folds, Integral) and strata is groups is None
    if is_classifier(model.family) and by_count and not (ordered or many):
        strata = (1.0 * data.y[0]).round()

    with inputs.entered(alphas, l1_ratios, key, blas_cells=data.X.size) as mode:
        folds = read_folds(folds, _counted(data), words, strata=strata, groups=groups, ordered=ordered)
        searches = plan(inputs._replace(data=data), mode, grid, l1_ratios, degrees, len(folds))
        problem = searches[0].padding.own
        rows = NewRows.in_problem(problem)
        flipped: Array | bool = metric is not None and bool(higher_is_better)
        if metric is not None and higher_is_better is None:
            flipped = finds_higher_better(metric, rows, problem.family.n_predictors)
        with progress(0 if mode.traced else len(searches) * searches[0].alphas.size * len(folds)):
            by_fold = mode.xp.stack([fold_scores(search, folds, rows, metric) for search in searches], axis=1)
        scores, se = choosing.mean_and_error(by_fold, folds.held_weights(rows.weights))
        axes = choosing.Axes(many, degrees, l1_ratios, isinstance(model.penalty, Penalty))
        best, one_se = choosing.choose(searches, axes, scores, se, flipped)

        if many:
            named = functools.partial(with_responses, X=X, y=y, size=len(data.y))
            best, one_se = (
                replaced(each, fit=replaced(each.fit, schema=named(each.fit.schema))) for each in (best, one_se)
            )
        if not (mode.traced or many or best.fit.ok):
            if best.fit.status != Status.NOT_CONVERGED or not np.isnan(best.score):
                raise_if_failed(best.fit, data)
            raise FitError(_NO_SCORE, Status.NOT_CONVERGED)
        tried = mode.xp.stack([search.alphas for search in searches], axis=1)
        return CrossValidation(
            alphas=axes.kept(tried) if axes.alphas else None,
            l1_ratios=None if l1_ratios is None else mode.xp.asarray(l1_ratios),
            degrees=None if degrees is None else mode.xp.asarray(degrees),
            scores=axes.kept(scores),
            se=axes.kept(se),
            fold_scores=axes.kept(by_fold),
            best=best,
            one_se=one_se,
            folds=folds,
            higher_is_better=mode.xp.asarray(flipped),
            scoring="mean loss" if metric is None else getattr(metric, "__name__", "a metric"),
        )


def _counted(data: Data) -> Array:
    """Return the rows that count. They are known, even in a traced call, unless the weights or exposures are traced."""
    counted = np.ones(data.X.shape[1], bool) if data.weights is None else data.weights[0] > 0
    if data.exposure is not None:
        counted = counted & (data.exposure[0] != 0)
    return counted if is_traced(counted) else np.asarray(counted)
