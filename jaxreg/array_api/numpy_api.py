"""What `xp` has beyond NumPy's own functions, when it is NumPy. `jax_api` says what each is for.

Some of NumPy's own are replaced, since on small arrays their checks cost several times their work.
"""

# ruff: noqa: F401

import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxreg.array_api import dual
from jaxreg.array_api.dual import derivative, stop_gradient
from jaxreg.cancellation import checkpoint

__all__ = """
    add_at broadcast_arrays broadcast_to broadcast_to_rank cho_solve cholesky clip cond derivative dynamic_index_in_dim
    eager expand_dims fori_loop invert_lower log1mexp log_ndtr log_sigmoid logit map moveaxis ndtr ndtri patch pick
    placeholder rsqrt scan segment_min segment_sum set_at sigmoid stack stop_gradient surely take_along_axis top_k vmap
    weighted while_loop
""".split()  # noqa: SIM905

T = TypeVar("T")

eager = True
MAX_DIRECT_SIDE = 48  # of a triangle that is inverted as any matrix would be


class _Taken(threading.local):
    steps = 0


taken = _Taken()
"""Counts the steps of each thread's loops, which XLA would have run without Python."""


def while_loop(unfinished: Callable[[T], Any], advance: Callable[[T], T], state: T) -> T:
    while unfinished(state):
        checkpoint()
        taken.steps += 1
        state = advance(state)
    return state


def fori_loop(begin: Any, end: Any, advance: Callable[[Any, T], T], state: T) -> T:
    for index in np.arange(begin, end, dtype=np.result_type(begin, end)):
        state = advance(index, state)
    return state


def cond(condition: Any, if_true: Callable[..., T], if_false: Callable[..., T], *operands: Any) -> T:
    return (if_true if condition else if_false)(*operands)


def map(function: Callable[[Any], T], items: Any) -> T:
    return _stacked([function(item) for item in items])


def vmap(function: Callable[[Any], T]) -> Callable[[Any], T]:
    return lambda items: map(function, items)


def scan(advance: Callable[[T, Any], tuple[T, Any]], state: T, items: Any) -> tuple[T, Any]:
    results = []
    for item in items:
        state, result = advance(state, item)
        results.append(result)
    return state, _stacked(results)


def _stacked(results: list[T]) -> T:
    return jax.tree.map(lambda *parts: np.stack(parts), *results)


def surely(mask: Any) -> bool:
    return bool(mask) if mask.size == 1 else bool(mask.all())


def pick(condition: Any, if_true: T, if_false: T) -> T:
    return if_true if condition else if_false


def placeholder(function: Callable[[], Any]) -> Any:
    return ()


def weighted(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    # A selection by scattered zeros takes ten times as long as the product, so it is made only where it matters.
    product = weights * values
    return np.where(weights == 0, 0, product) if np.isnan(product).any() else product


def patch(values: Any, mask: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    if not mask.any():
        return values
    if not mask.ndim or mask.shape != values.shape or not isinstance(values, np.ndarray):
        return np.where(mask, function(*arguments), values)
    places = np.nonzero(mask.T)[::-1] if mask.flags.f_contiguous else np.nonzero(mask)
    return set_at(values, places, function(*(broadcast_to(each, mask.shape)[places] for each in arguments)))


def set_at(array: np.ndarray, index: Any, values: np.ndarray) -> np.ndarray:
    array = array.copy("K")
    array[index] = values
    return array


def add_at(totals: np.ndarray, places: np.ndarray, amounts: Any) -> np.ndarray:
    added = np.bincount(places, amounts if np.ndim(amounts) else None, len(totals) + 1)[:-1]
    return totals + added.astype(totals.dtype, copy=False)


def segment_sum(values: np.ndarray, codes: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros((count, *values.shape[1:]), values.dtype)
    np.add.at(sums, codes, values)
    return sums


def segment_min(values: np.ndarray, codes: np.ndarray, count: int) -> np.ndarray:
    least = np.full((count, *values.shape[1:]), np.inf, values.dtype)
    np.minimum.at(least, codes, values)
    return least


def top_k(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Unlike JAX's, the results are in no particular order."""
    places = np.argpartition(-values, count - 1, axis=-1)[..., :count]
    return np.take_along_axis(values, places, -1), places


def take_along_axis(values: np.ndarray, places: np.ndarray, axis: int, mode: str | None = None) -> np.ndarray:
    return np.take_along_axis(values, np.minimum(places, values.shape[axis] - 1) if mode == "clip" else places, axis)


def dynamic_index_in_dim(values: np.ndarray, index: Any, axis: int = 0, keepdims: bool = True) -> np.ndarray:
    index = min(int(index), values.shape[axis] - 1)
    return values[(slice(None),) * axis + (slice(index, index + 1) if keepdims else index,)]


def cholesky(matrix: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def cho_solve(factor: np.ndarray, right: np.ndarray) -> np.ndarray:
    return _scipy("linalg").lapack.dpotrs(factor.T, right)[0]


def invert_lower(factor: np.ndarray) -> np.ndarray:
    """Invert by halves, since NumPy has no triangular solve, and SciPy's takes longer to import than most fits."""
    if len(factor) <= MAX_DIRECT_SIDE:
        try:
            return np.linalg.inv(factor.T).T  # An upper triangle is never pivoted.
        except np.linalg.LinAlgError:
            return np.full_like(factor, np.nan)
    half, inverse = len(factor) // 2, np.zeros_like(factor)
    inverse[:half, :half] = first = invert_lower(factor[:half, :half])
    inverse[half:, half:] = second = invert_lower(factor[half:, half:])
    inverse[half:, :half] = -second @ (factor[half:, :half] @ first)
    return inverse


def broadcast_to_rank(values: Any, rank: int) -> Any:
    return values if values.ndim == rank else values[(None,) * (rank - values.ndim)]


def broadcast_to(values: Any, shape: Any) -> Any:
    return values if getattr(values, "shape", None) == shape else np.broadcast_to(values, shape)


def broadcast_arrays(*arrays: Any) -> Sequence[Any]:
    return arrays if len({getattr(array, "shape", None) for array in arrays}) == 1 else np.broadcast_arrays(*arrays)


def expand_dims(values: Any, axis: int) -> Any:
    return values[(slice(None),) * (axis % (values.ndim + 1)) + (None,)]


def moveaxis(values: np.ndarray, source: int, destination: int) -> np.ndarray:
    return values.swapaxes(source, destination) if values.ndim <= 2 else np.moveaxis(values, source, destination)


def stack(arrays: Sequence[Any]) -> np.ndarray:
    return np.array(arrays)


def clip(values: Any, low: Any, high: Any) -> Any:
    return np.minimum(np.maximum(values, low), high)


def rsqrt(x: Any) -> Any:
    return 1 / np.sqrt(x)


def sigmoid(x: Any) -> Any:
    return dual.apply(lambda x: 1 / (1 + np.exp(-x)), [lambda tangent, value, x: tangent * value * sigmoid(-x)], [x])


def log_sigmoid(x: Any) -> Any:
    def function(x: np.ndarray) -> np.ndarray:
        return np.minimum(x, 0) - np.log1p(np.exp(-abs(x)))

    return dual.apply(function, [lambda tangent, _, x: tangent * sigmoid(-x)], [x])


def log1mexp(x: Any) -> Any:
    def function(x: np.ndarray) -> np.ndarray:
        return np.where(x < 0.693, np.log(-np.expm1(-x)), np.log1p(-np.exp(-x)))

    return dual.apply(function, [lambda tangent, _, x: tangent / np.expm1(x)], [x])


def logit(chance: Any) -> Any:
    return np.log(chance / (1 - chance))


def ndtr(x: Any) -> Any:
    return dual.apply(_scipy("special").ndtr, [lambda tangent, _, x: tangent * _normal_density(x)], [x])


def ndtri(chance: Any) -> Any:
    return dual.apply(_scipy("special").ndtri, [lambda tangent, x, _: tangent / _normal_density(x)], [chance])


def log_ndtr(x: np.ndarray) -> np.ndarray:
    return _scipy("special").log_ndtr(x)


def _normal_density(x: Any) -> Any:
    return np.exp(-x * x / 2) / (2 * np.pi) ** 0.5


def _scipy(package: str) -> Any:
    """Import on use, since it is slow and few fits need it."""
    return importlib.import_module(f"scipy.{package}")
