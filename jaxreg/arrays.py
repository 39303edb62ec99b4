"""What every layer needs to treat NumPy arrays, JAX arrays and pytrees of them alike."""

import dataclasses
import importlib
import operator
from collections.abc import Iterable
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool as Bool
from jaxtyping import Float as Float
from jaxtyping import Int as Int

Array: TypeAlias = jax.Array | np.ndarray
"""A NumPy or JAX array. Which one a caller gets back follows from the data passed in.

Where its shape matters it is annotated in jaxtyping's way, as in `Float[Array, "k #B"]`. There are n rows, p columns of
X, k coefficients and B members, and `#` marks an axis that has length 1 if it is shared.
"""

T = TypeVar("T")

_ON_THE_HOST = (np.ndarray, np.generic, type(None), str, int, float)


def namespace(*values: object) -> Any:
    """Return `jax.numpy` if any value is a JAX array, and otherwise `numpy`."""
    for value in values:
        if is_jax(value):
            return jnp
    return np


def is_jax(value: object) -> bool:
    """Tell whether this is a JAX array or a tracer. To ask JAX is slow, so the commonest other types go first."""
    return not isinstance(value, _ON_THE_HOST) and isinstance(value, jax.Array)


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def masked(ok: Array, values: Array, fill: Any = np.nan) -> Array:
    """Replace `values` with `fill` wherever `ok`, which has their leading axes, is false."""
    return namespace(ok, values).where(ok.reshape(ok.shape + (1,) * (values.ndim - ok.ndim)), values, fill)


def with_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def joined(parts: Iterable[T], size: int | None = None) -> T:
    """Concatenate pytrees of members, and cut the result to `size`."""
    return jax.tree.map(lambda *each: namespace(*each).concatenate(each)[:size], *parts)


def special(xp: Any) -> Any:
    """Return the special functions that go with a `namespace`. SciPy's are slow to import, and seldom needed."""
    return importlib.import_module("scipy.special" if xp is np else "jax.scipy.special")


def fresh(tree: T) -> T:
    """Make new array objects, since JAX remembers how it converted each one, and under which x64 setting."""
    return jax.tree.map(lambda leaf: leaf[...] if isinstance(leaf, np.ndarray) else leaf, tree)


def as_floats(tree: T) -> T:
    """Make NumPy's arrays `fresh`, in the widest float that JAX has in this thread."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    return jax.tree.map(
        lambda leaf: leaf.astype(dtype, copy=False).view() if isinstance(leaf, np.ndarray) else leaf, tree
    )


def aligned_like(array: np.ndarray, dtype: Any) -> np.ndarray:
    """Allocate an array on a cache line. JAX on a CPU adopts such memory, and is slow to copy any other."""
    spare = np.empty(array.size * np.dtype(dtype).itemsize + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][: len(spare) - 64].view(dtype).reshape(array.shape)


def aligned(array: np.ndarray, dtype: Any) -> np.ndarray:
    np.copyto(copy := aligned_like(array, dtype), array, "unsafe")
    return copy


def beside(data: object, results: T) -> T:
    """Move the results to the device to which the caller committed some of the `data`, or else uncommit them."""
    homes = [leaf.devices() for leaf in jax.tree.leaves(data) if isinstance(leaf, jax.Array) and leaf.committed]
    if homes:
        return jax.device_put(results, min(homes[0], key=lambda device: device.id))
    return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)) if leaf.committed else leaf, results)


def x64_enabled() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def static(**options: Any) -> Any:
    """Declare a field of a `pytree` to be a choice and not a number, so that changing it recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


def with_leaves(tree: T, changes: dict[int, Any]) -> T:
    """Put new leaves at these places in `jax.tree.leaves(tree)`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [changes.get(place, leaf) for place, leaf in enumerate(leaves)])


def members_from(begin: int, width: int, size: int) -> np.ndarray:
    """Return a tile's indices. One that runs past the end repeats the last member."""
    return np.minimum(np.arange(begin, begin + width, dtype=np.int32), size - 1)


def rows_at(values: Array, rows: Any) -> Array:
    """Select rows by indices or a slice. NumPy's `take` is faster, but copies an array that is not contiguous."""
    if not (isinstance(values, np.ndarray) and isinstance(rows, np.ndarray)):
        return values[rows]
    if not values.strides[0] and len(values):  # as default weights are
        return np.broadcast_to(values[0], rows.shape + values.shape[1:])
    return values.take(rows, axis=0) if values.flags.c_contiguous else values[rows]


def put(tree: T, members: np.ndarray, new: T) -> None:
    """Overwrite these members of a pytree of NumPy arrays, in place."""
    for part, own in zip(jax.tree.leaves(tree), jax.tree.leaves(new), strict=True):
        part[members] = own


def replaced(tree: T, **changes: Any) -> T:
    """Do as `dataclasses.replace` does without its checks, which would slow a small fit."""
    new = object.__new__(type(tree))
    new.__dict__.update(tree.__dict__, **changes)
    return new


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
def pytree(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a JAX pytree.

    Unlike with `jax.tree_util.register_dataclass`, rebuilding skips `__post_init__`. So a class may check
    its numbers there, and still hold the gradients or axis specifications that JAX puts in their place.
    """
    cls = dataclasses.dataclass(frozen=True)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    choices = tuple(field.name for field in fields if field.metadata.get("static"))
    numbers = tuple(field.name for field in fields if field.name not in choices)

    read = operator.attrgetter(*numbers, *choices, "__class__", "__class__")  # Only two or more names give a tuple.

    def flatten(self: T) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        values = read(self)
        return values[: len(numbers)], values[len(numbers) : -2]

    def flatten_with_keys(self: T) -> tuple[list[Any], tuple[Any, ...]]:
        leaves, chosen = flatten(self)
        return list(zip(map(jax.tree_util.GetAttrKey, numbers), leaves, strict=True)), chosen

    def unflatten(chosen: tuple[Any, ...], leaves: Any) -> T:
        self = object.__new__(cls)
        self.__dict__.update(zip(choices + numbers, (*chosen, *leaves), strict=True))
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls
