"""Linear algebra within each of many segments of the rows, such as clusters, in time linear in the rows.

NumPy gathers segments of like size into padded blocks. JAX, whose shapes cannot follow the sizes, scatters instead.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg import backend
from jaxreg.arrays import Array, Bool, Float, Int, is_traced, namespace, rows_at
from jaxreg.linalg.products import dot, einsum, sum_by

BLOCK_CELLS = 2**18
SIZES_PER_OCTAVE = 3


class Padded(NamedTuple):
    """Some segments. Their rows are held as (segments, length, columns), with zeros after each one's last."""

    slots: Int[np.ndarray, " segments"]
    rows: Int[np.ndarray, "segments length"]
    present: Bool[np.ndarray, "segments length"]
    run: slice | None = None  # the rows, if they are consecutive and need no padding, and so no copy

    def take(self, values: Array) -> Array:
        if self.run is not None:
            return values[self.run].reshape(*self.rows.shape, -1)
        taken = rows_at(values, self.rows)
        taken[~self.present] = 0
        return taken

    def put(self, values: np.ndarray, taken: Array) -> None:
        if self.run is None:
            values[self.rows[self.present]] = taken[self.present]
        else:
            values[self.run] = taken.reshape(self.rows.size, -1)

    def gram(self, left: Array, right: Array) -> Array:
        return left.mT @ right

    def times(self, rows: Array, matrices: Array) -> Array:
        return rows @ matrices

    def total(self, values: Array) -> Array:
        """Sum over each segment's rows and columns, in a shape that broadcasts against them."""
        return values.sum((1, 2), keepdims=True)

    def largest(self, values: Array) -> Array:
        return values.max((1, 2), keepdims=True)


class Scattered(NamedTuple):
    """All the segments, with their rows held as (rows, columns). The methods are those of `Padded`."""

    slots: Int[Array, " rows"]  # of each row
    size: int

    def gram(self, left: Array, right: Array) -> Array:
        return sum_by(self.slots, left[:, :, None] * right[:, None], self.size)

    def times(self, rows: Array, matrices: Array) -> Array:
        return einsum("np,npq->nq", rows, matrices[self.slots])

    def total(self, values: Array) -> Array:
        return sum_by(self.slots, values.sum(1), self.size)[self.slots, None]

    def largest(self, values: Array) -> Array:
        return jax.ops.segment_max(values.max(1), self.slots, self.size)[self.slots, None]


Part = Padded | Scattered


@dataclasses.dataclass(frozen=True)
class Segments:
    """A code below `count` for each row. Each member of the leading axes has its own segments, some perhaps empty."""

    codes: Int[Array, "... n"]
    count: int

    @classmethod
    def of(cls, *labels: Array) -> "Segments":
        """Make a segment for each distinct combination of the labels."""
        xp = namespace(*labels)
        order = xp.lexsort(labels, axis=-1)
        ordered = xp.stack([xp.take_along_axis(each, order, -1) for each in labels])
        steps = (xp.diff(ordered, axis=-1, prepend=ordered[..., :1]) != 0).any(0)
        codes = xp.take_along_axis(xp.cumsum(steps, -1), xp.argsort(order, axis=-1), -1)
        return cls(codes.astype(np.int32), codes.shape[-1] if is_traced(codes) else int(codes.max()) + 1)

    def broadcast_to(self, shape: tuple[int, ...]) -> "Segments":
        """Repeat these segments for each member of this shape."""
        shape = np.broadcast_shapes(shape, self.codes.shape)
        if shape == self.codes.shape:
            return self
        return Segments(namespace(self.codes).broadcast_to(self.codes, shape), self.count)

    def sums(self, values: Float[Array, "... n p"]) -> Float[Array, "... count p"]:
        flat = self._flat(values)
        if namespace(self.codes, values) is jnp:
            sums = sum_by(self._slots, flat, self._size)
        else:
            sums = np.stack([np.bincount(self._slots, own, self._size) for own in flat.T], -1).astype(flat.dtype)
        return sums.reshape(*self.codes.shape[:-1], self.count, -1)

    def grams(self, left: Float[Array, "... n p"], right: Float[Array, "... n q"]) -> Float[Array, "... count p q"]:
        """Return each segment's `left.T @ right`."""
        left, right = self._flat(left), self._flat(right)
        if namespace(self.codes, left, right) is jnp:
            grams = Scattered(self._slots, self._size).gram(left, right)
        else:
            grams = np.zeros((self._size, left.shape[1], right.shape[1]), left.dtype)
            for part in self._padded(left.shape[1] + right.shape[1]):
                grams[part.slots] = part.gram(part.take(left), part.take(right))
        return grams.reshape(*self.codes.shape[:-1], self.count, *grams.shape[1:])

    def transform(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Make new rows in the shape of the first of the `arrays` (..., n, p), by `function(part, *their rows)`."""
        flat = [self._flat(each) for each in arrays]
        if namespace(self.codes, *arrays) is jnp:
            result = function(Scattered(self._slots, self._size), *flat)
        else:
            result = np.empty(flat[0].shape, flat[0].dtype)
            for part in self._padded(max(each.shape[1] for each in flat)):
                part.put(result, function(part, *map(part.take, flat)))
        return result.reshape(*self.codes.shape, -1)

    @property
    def _size(self) -> int:
        return math.prod(self.codes.shape[:-1]) * self.count

    @functools.cached_property
    def _slots(self) -> Array:
        firsts = np.arange(0, self._size, self.count, dtype=np.int32)
        return (self.codes + firsts.reshape(*self.codes.shape[:-1], 1)).ravel()

    @functools.cached_property
    def order(self) -> np.ndarray:
        """This sorts the rows by member and segment. NumPy sorts 16-bit keys by radix, which is far faster."""
        low = np.argsort(self._slots.astype(np.uint16), kind="stable")
        return (
            low if self._size <= 2**16 else low[np.argsort((self._slots[low] >> 16).astype(np.uint16), kind="stable")]
        )

    @functools.cached_property
    def _blocks(self) -> list[Padded]:
        order, sizes = self.order, np.bincount(self._slots)
        starts, used = np.cumsum(sizes) - sizes, np.flatnonzero(sizes)
        classes, blocks = np.ceil(SIZES_PER_OCTAVE * np.log2(sizes[used])), []
        for slots in (used[classes == own] for own in np.unique(classes)):
            steps, ends = np.arange(sizes[slots].max()), sizes[slots, None]
            blocks.append(Padded(slots, order[starts[slots, None] + np.minimum(steps, ends - 1)], steps < ends))
        return blocks

    def _padded(self, width: int) -> Iterator[Padded]:
        for block in self._blocks:
            step = max(BLOCK_CELLS // (block.rows.shape[1] * width), 1)
            for begin in range(0, len(block.slots), step):
                slots, rows, present = (each[begin : begin + step] for each in block[:3])
                run = slice(rows[0, 0], rows[-1, -1] + 1)
                whole = run.stop - run.start == rows.size and (np.diff(rows.ravel()) == 1).all()
                yield Padded(slots, rows, present, run if whole else None)

    def _flat(self, values: Array) -> Array:
        shape = (*self.codes.shape, values.shape[-1])
        return namespace(values).broadcast_to(values, shape).reshape(self.codes.size, -1)


def each_matrix(function: Callable[..., Array], *stacks: Array) -> Array:
    """Factorise stacked matrices. JAX hands a CPU's LAPACK no batch, on which 0.10 can deadlock."""
    if namespace(*stacks) is np or backend.current().accelerated:
        return function(*stacks)
    lead = stacks[0].shape[:-2]
    results = lax.map(lambda each: function(*each), [stack.reshape(-1, *stack.shape[-2:]) for stack in stacks])
    return jax.tree.map(lambda result: result.reshape(*lead, *result.shape[1:]), results)


def in_pieces(function: Callable[[Array], Array], items: Array, cells: int) -> Array:
    """Apply a `function` that keeps the leading axis, and needs so many `cells` an item, a few items at a time."""
    step = max(16 * BLOCK_CELLS // cells, 1)
    if step >= len(items):
        return function(items)
    if namespace(items) is np:
        return np.concatenate([function(items[begin : begin + step]) for begin in range(0, len(items), step)])
    return lax.map(lambda item: function(item[None])[0], items, batch_size=step)


def squares(rows: Array) -> Array:
    return dot(rows.mT, rows)
