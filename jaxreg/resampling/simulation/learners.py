"""What may stand in for a `Model`: a JAX function that fits and predicts, or a scikit-learn estimator."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxreg.arrays import Array, members_from, namespace
from jaxreg.execution import threads, traced
from jaxreg.inputs.mode import Mode
from jaxreg.resampling.simulation.sampler import Sampler

MAX_KEPT_CELLS = 2**27
TILE_CELLS = 2**18
HOST_TILE = 8


def is_estimator(learner: Any) -> bool:
    return hasattr(learner, "fit") and hasattr(learner, "predict") and not isinstance(learner, type)


def closed_over(learner: Any, sampler: Sampler, X_test: Array) -> Any:
    """Return the values that a function closes over, which may include tracers."""
    if is_estimator(learner):
        return None
    key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
    everything = np.arange(len(sampler.blank_y))
    try:
        return jax.make_jaxpr(_fit_and_predict(learner, sampler, X_test))(key, everything).consts
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError("a function f(X, y, X_test) in place of the model must be written in JAX") from error


def predict_replicates(
    learner: Any, sampler: Sampler, X_test: Array, shape: tuple[int, ...], size: int, n_rows: int | None, mode: Mode
) -> Array:
    """Return the predictions (size, *shape) of the learner, fitted to `n_rows` of each replicate, or to all."""
    if size * np.prod(shape) > MAX_KEPT_CELLS:
        raise ValueError(f"{size:,} replicates of {np.prod(shape):,} predictions pass the limit of {MAX_KEPT_CELLS:,}")
    if is_estimator(learner):
        if mode.traced:
            raise ValueError("a scikit-learn estimator runs on the host, and cannot be traced")
        predict = _on_the_host(learner, sampler, np.asarray(X_test), shape)
        width = HOST_TILE
    else:
        predict = sampler.mapped(_fit_and_predict(learner, sampler, X_test), X_test if mode.traced else None)
        width = int(np.clip(TILE_CELLS // (sampler.blank_X.size + X_test.size + 1), 1, min(size, 256)))

    def tile(replicates: Array) -> Array:
        lots = sampler.lots(replicates)
        rows = namespace(lots).sort(lots.argsort(axis=1)[:, :n_rows]).astype(np.int32)
        predictions = predict(replicates, rows)
        if predictions.shape[1:] not in (shape, (*shape, 1)):
            raise ValueError(f"the predictions must have mean_test's shape, {shape}, but have {predictions.shape[1:]}")
        return mode.cast(predictions).reshape(-1, *shape)

    if mode.traced:
        return traced.map_members(tile, size, width)
    # On one thread: two of a user's programs at once might deadlock in LAPACK.
    done = threads.walk(lambda begin: tile(members_from(begin, width, size)), size, width, 2**40)
    return mode.xp.concatenate(done)[:size]


def _fit_and_predict(function: Callable[..., Array], sampler: Sampler, X_test: Array) -> Callable[..., Array]:
    """Wrap a learner. It gets X_test with as many axes as X has, and a `key` if it has such a parameter."""
    X_test = X_test.reshape(len(X_test), *sampler.blank_X.shape[1:])
    keyed = "key" in inspect.signature(function).parameters

    def run(key: jax.Array, rows: Array) -> Array:
        X, y = sampler.one(key)
        options = {"key": jax.random.fold_in(key, 2**31 - 1)} if keyed else {}
        X, y = (X, y) if len(rows) == len(y) else (X[rows], y[rows])
        return jax.numpy.asarray(function(X, y, jax.numpy.asarray(X_test[...]), **options))

    return run


def _on_the_host(estimator: Any, sampler: Sampler, X_test: np.ndarray, shape: tuple[int, ...]) -> Callable[..., Array]:
    from sklearn.base import BaseEstimator, clone, is_classifier

    fixed = np.asarray(sampler.design()[0]) if sampler.fixed_design else None

    def named(X: np.ndarray) -> Any:
        if sampler.columns is None:
            return X
        return nw.from_numpy(X, sampler.columns, backend=nw.get_native_namespace(sampler.frame)).to_native()

    def predict_one(X: np.ndarray, y: np.ndarray) -> Array:
        # Most classifiers refuse to fit one class.
        if isinstance(estimator, BaseEstimator) and is_classifier(estimator) and y.min() == y.max():
            return np.broadcast_to(y[0] > 0 if len(shape) == 1 else y[0] == np.arange(shape[1]), shape)
        fitted = clone(estimator, safe=False)
        fitted.fit(named(X.astype(float)), y.astype(float))
        if not hasattr(fitted, "predict_proba"):
            if len(shape) > 1:
                raise ValueError("to predict the chances of several classes, an estimator needs predict_proba")
            return fitted.predict(named(X_test))
        classes = np.asarray(fitted.classes_)  # a small training set may lack some
        chances = fitted.predict_proba(named(X_test))
        return chances @ (classes > 0 if len(shape) == 1 else classes[:, None] == range(shape[1]))

    def predict(replicates: Array, rows: Array) -> Array:
        drawn = jax.tree.map(np.asarray, sampler.draw(replicates))
        designs = drawn.get("X", [fixed] * len(rows))
        return np.array([predict_one(X[own], y[own]) for X, y, own in zip(designs, drawn["y"], rows, strict=True)])

    return predict
