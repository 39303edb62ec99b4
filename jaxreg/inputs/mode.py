"""The precision rule: NumPy data get float64, if the device has it, and NumPy results; JAX data keep their dtype."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import backend
from jaxreg.arrays import Array, T, beside, is_jax, is_traced
from jaxreg.guards import P, refuse_if_forked, unguarded

_DATA = ("X", "y", "weights", "offset", "exposure", "candidates")
_ROWS = ("y", "y_true", "weights", "exposure")  # whose values say which classes there are, and which rows count
_UNCHANGED = contextlib.nullcontext()


class Mode(NamedTuple):
    on_host: bool
    traced: bool
    dtype: Any

    @classmethod
    def of(cls, data: Sequence[Array | None], others: object = None) -> "Mode":
        """Choose the mode for `data`, X first. Of the `others`, such as a model or a key, only tracers matter."""
        traced = is_traced((data, others))
        given = [array for array in data if is_jax(array)]
        if not traced and not given:
            return cls(
                on_host=True, traced=False, dtype=np.dtype(np.float64 if backend.current().has_float64 else np.float32)
            )
        dtypes = [jax.dtypes.canonicalize_dtype(array.dtype) for array in (data[0], *given) if array is not None]
        widths = [dtype.itemsize for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
        double = max(widths, default=jax.dtypes.canonicalize_dtype(float).itemsize) == 8
        return cls(on_host=False, traced=traced, dtype=np.dtype(np.float64 if double else np.float32))

    @property
    def xp(self) -> Any:
        return np if self.on_host else jnp

    def cast(self, value: Any) -> Array:
        return self.xp.asarray(value, self.dtype)

    def lazily(self, data: Array) -> Array:
        """NumPy data are cast tile by tile, so that a large batch is never copied whole."""
        return data if self.on_host else self.cast(data)

    @contextlib.contextmanager
    def entered(self, *, numpy_only: bool = False) -> Iterator[None]:
        """Concrete data are fitted at once, even inside a caller's `jax.jit`, and NumPy data in float64.

        A forked process may enter only for work that is `numpy_only` on the host.
        """
        if not (numpy_only and self.on_host):
            refuse_if_forked()
        if self.traced:
            yield
            return
        # The caller's mesh would clash with a batch's.
        with (
            jax.core.eval_context(),
            _UNCHANGED if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None),
            jax.enable_x64(self.dtype == np.float64) if self.on_host else _UNCHANGED,
        ):
            yield


def entry_point(function: Callable[P, T]) -> Callable[P, T]:
    """Prepare a call of a verb or a metric: suspend JAX's guards, and keep concrete data readable under `jit`.

    There, any JAX operation on an array that the caller closes over gives a tracer, from which no labels can be found.
    So such arrays are read in NumPy, and the design or the predictions carry the dtype that they would have chosen.
    """

    @unguarded
    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        if not (any(map(_is_concrete, (*arguments, *options.values()))) and _is_staging()):
            return function(*arguments, **options)
        given = inspect.signature(function).bind(*arguments, **options).arguments
        main = "y_pred" if "y_pred" in given else "X"
        rows = {name: given[name] for name in _ROWS if _is_concrete(given.get(name))}
        if rows and isinstance(given.get(main), jax.Array):
            dtype = Mode.of([given[main], *rows.values()]).dtype
            given[main] = given[main] if Mode.of([given[main]]).dtype == dtype else given[main].astype(dtype)
        readable: Callable[..., T] = function
        return readable(**given | jax.device_get(rows))

    return call


def in_numpy_on_a_cpu(verb: Callable[P, T]) -> Callable[P, T]:
    """Run a verb of many small steps, each of which JAX would compile, on NumPy's views of a CPU's arrays."""
    signature = inspect.signature(verb)

    @entry_point
    @functools.wraps(verb)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        if not any(isinstance(given, jax.Array) for given in (*arguments, *options.values())):
            return verb(*arguments, **options)
        given = signature.bind(*arguments, **options).arguments
        data = {name: given[name] for name in _DATA if isinstance(given.get(name), jax.Array)}
        if not data or backend.current().accelerated or is_traced(given):
            return verb(*arguments, **options)
        dtype = Mode.of([given["X"] if hasattr(given["X"], "dtype") else None, *data.values()]).dtype
        on_host: Callable[..., T] = verb
        return in_jax(on_host(**given | {name: np.asarray(array) for name, array in data.items()}), dtype, data)

    return call


def in_jax(result: T, dtype: Any, data: object) -> T:
    """Convert NumPy's result to JAX arrays, with floats of this dtype, on the device of the caller's `data`."""
    floats = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype if np.asarray(leaf).dtype.kind == "f" else None), result)
    return beside(data, floats)


def _is_concrete(value: object) -> bool:
    return is_jax(value) and not isinstance(value, jax.core.Tracer)


def _is_staging() -> bool:
    """Tell whether operations on concrete arrays are traced, as they are under `jit` but not under `grad` or `vmap`."""
    return is_traced(jax.lax.stop_gradient(0.0))
