"""The two executors of the one solver source, and the choice between them.

NumPy answers at once. XLA is some times faster, but first compiles for a second or two. So a program is compiled once
the work that it would have saved, in this call and earlier ones, passes that cost.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxreg import backend, cancellation, machine
from jaxreg.array_api import numpy_api, on_numpy
from jaxreg.arrays import T, beside, fresh, is_jax
from jaxreg.execution import devices, programs
from jaxreg.solvers.plan import Work, elementwise_work, pays_to_compile

MAX_BRIEF = 128  # members, which make only a few tiles
MIN_PLACED = 2**14  # numbers

_pinned: ContextVar[str | None] = ContextVar("engine", default=None)


@contextlib.contextmanager
def engine(name: Literal["numpy", "xla"]) -> Iterator[None]:
    """Pin the executor for NumPy data inside a `with` block, in this thread.

    By default a job runs on NumPy until compiling it would have paid. JAX arrays, traced calls, meshes, accelerators
    and `Optax` always need XLA, and the few algorithms whose shapes change as they go always run on NumPy.

    Args:
        name: "numpy" never waits for a solver to compile. "xla" compiles at once, and is faster from then on.

    Example:
        >>> with jaxreg.engine("xla"):
        ...     fits = [jaxreg.fit(model, X, y) for X, y in datasets]
    """
    if name not in ("numpy", "xla"):
        raise ValueError(f"engine must be 'numpy' or 'xla', got {name!r}")
    token = _pinned.set(name)
    try:
        yield
    finally:
        _pinned.reset(token)


class NumPy:
    """Runs a function at once, with Python's loops. Its methods are those of `XLA`."""

    name = "NumPy"
    devices = ()

    def __init__(self, size: int, savings: programs.Savings | None = None) -> None:
        self.share, self.savings = size, savings or programs.Savings()
        self.threads = machine.cores() if size > 1 else 1

    def width(self, own: int) -> int:
        return own

    def place(self, tree: T, *, whole: bool = False) -> T:
        return tree

    def fetch(self, results: T, data: object) -> T:
        return results

    def call(
        self, function: Callable[..., T], *own: Any, shared: tuple[Any, ...] = (), axis: int = 0, **static: Any
    ) -> T:
        before = numpy_api.taken.steps
        with on_numpy():
            results = function(*own, *shared, **static)
        self.savings.add_steps(numpy_api.taken.steps - before)
        return results


class XLA:
    """Compiles a function for this process's devices. Arrays that lead with more than 1 member are split among them."""

    name = "XLA"

    def __init__(self, size: int) -> None:
        self.devices = devices.for_a_batch() if size > 1 else ()
        self.brief = size <= MAX_BRIEF and not self.devices and not backend.current().accelerated
        self.share = -(-size // len(devices.chosen())) if size > 1 else 1  # of the batch, for one device
        self.threads = backend.current().threads

    def width(self, own: int) -> int:
        """Return that of a tile that gives each device so many members; but at least 2, or they would look shared."""
        return own if len(self.devices) < 2 else max(own, 2) * len(self.devices)

    def place(self, tree: T, *, whole: bool = False, axis: int = 0) -> T:
        if self.brief:  # To hand a small array over with each call is quicker.
            return jax.tree.map(lambda leaf: leaf if leaf.size < MIN_PLACED else jax.device_put(leaf), tree)
        if not self.devices:
            return jax.device_put(tree)
        mesh = devices.mesh_of(self.devices)
        specs = jax.tree.map(lambda _: PartitionSpec(), tree) if whole else devices.specs(tree, mesh, axis)
        return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))

    def fetch(self, results: T, data: object) -> T:
        """Put the results where the caller's own arrays can meet them."""
        return beside(data, results) if self.devices else results

    def call(
        self, function: Callable[..., T], *own: Any, shared: tuple[Any, ...] = (), axis: int = 0, **static: Any
    ) -> T:
        """Run `function(*own, *shared)` on each device, for its members on that `axis`. They lead its results."""
        if not self.devices:
            return programs.run(function, *own, *shared, **static)
        own, shared = self.place(own, axis=axis), self.place(shared, whole=True)
        where = {"mesh": devices.mesh_of(self.devices), "axis": axis, "static": tuple(static.items())}
        return programs.run(devices.on_each_device, own, shared, function=function, **where)


Executor = NumPy | XLA


def choose(data: object, work: Work, size: int = 1, *, program: Hashable = (), portable: bool = True) -> Executor:
    """Choose the executor for a job of `size` members, whose `data` have the shapes that `program` is compiled for.

    A job that is not `portable` needs JAX.
    """
    leaves, structure = jax.tree.flatten(data)
    if (
        not portable
        or any(map(is_jax, leaves))
        or backend.current().accelerated
        or (size > 1 and devices.for_a_batch())
    ):
        return XLA(size)
    if (pinned := _pinned.get()) is not None:
        return (NumPy if pinned == "numpy" else XLA)(size)
    key = program, structure, tuple((leaf.shape[1:], leaf.shape[:1] > (1,)) for leaf in leaves)
    # A batch's threads run in no fixed order, so their choices must not count.
    saved = programs.counted(key, work.saving, keep=cancellation.scope.get() is None)
    return XLA(size) if pays_to_compile(saved.seconds, saved.steps, saved.calls, work) else NumPy(size, saved)


def elementwise(passes: int, cells: Callable[..., int] | None = None) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Run a small function on whichever executor its work calls for. Its keyword arguments are static.

    That work is so many `passes` over its largest argument, or over as many `cells` as its arguments imply.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def call(*arguments: Any, **static: Any) -> T:
            leaves, structure = jax.tree.flatten(arguments)
            arguments = jax.tree.unflatten(structure, [leaf if is_jax(leaf) else np.asarray(leaf) for leaf in leaves])
            work = elementwise_work(cells(*arguments) if cells else max(map(np.size, leaves)), passes)
            portable = all(getattr(argument, "portable", True) for argument in arguments)
            program = function, tuple(static.items()), tuple(map(np.shape, leaves))
            if isinstance(executor := choose(arguments, work, program=program, portable=portable), NumPy):
                return executor.call(function, *arguments, **static)
            return programs.compiled(function)(*fresh(arguments), **static)

        return call

    return decorate
