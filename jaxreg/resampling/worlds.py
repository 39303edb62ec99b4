"""A user's `sample`, as a source of training sets for a tile at a time."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, is_traced, x64_enabled
from jaxreg.inputs.convert import column_names, to_array

Sample = Callable[[jax.Array], tuple[Any, Any]]


class World:
    """Runs `sample` under the x64 setting in force when this is made, whatever the fit's.

    Attributes:
        blank_X, blank_y: Zeros of the shapes that `sample` returns.
        fixed_design: Whether X is the same for every key.
        columns: The names of X's columns, if it is a dataframe.
        constants: What `sample` closes over, which may include tracers.
    """

    def __init__(self, sample: Sample, words: Array) -> None:
        self._sample, self._words, self._x64 = sample, words, x64_enabled()
        self.columns: tuple[str, ...] | None = None
        self._host_X: np.ndarray | None = None
        keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0, impl="threefry2x32")))
        try:
            program, shapes = jax.make_jaxpr(jax.vmap(self._checked), return_shape=True)(keys)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError("sample must be a JAX function of its key: use jax.random and jax.numpy in it") from error
        self.constants = program.consts
        self.blank_X, self.blank_y = (np.broadcast_to(0.0, shape.shape[1:]) for shape in shapes)
        self.fixed_design = self._is_fixed(0, keys)
        if self.fixed_design and self._is_fixed(1, keys):
            raise ValueError("sample returns the same X and y for every key: draw with jax.random and that key")
        self._programs: dict[tuple[object, ...], Callable[..., dict[str, Array]]] = {}

    def design(self) -> Array:
        """The X (1, n, p) of a fixed design."""
        if self._host_X is not None:  # JAX might round it to float32
            return self._host_X.reshape(1, len(self._host_X), -1)
        return self._draw(("X",), np.zeros(1, np.int32))["X"]

    def draw(self, replicates: Array) -> dict[str, Array]:
        """The y (T, n) of these replicates, and their X (T, n, p) unless that is fixed."""
        return self._draw(("y",) if self.fixed_design else ("X", "y"), replicates)

    def _is_fixed(self, part: int, keys: Array) -> bool:
        try:
            jax.eval_shape(jax.vmap(lambda key: self._checked(key)[part], out_axes=None), keys)
        except ValueError:
            return False
        return True

    def _draw(self, names: tuple[str, ...], replicates: Array) -> dict[str, Array]:
        def sample_each(words: Array, replicates: Array) -> dict[str, Array]:
            key = jax.random.wrap_key_data(words, impl="threefry2x32")
            X, y = jax.vmap(lambda i: self._checked(jax.random.fold_in(key, i)))(replicates)
            y = y.reshape(len(replicates), -1)
            return {name: array for name, array in (("X", X.reshape(*y.shape, -1)), ("y", y)) if name in names}

        with jax.enable_x64(self._x64):
            words = self._words[...]
            if is_traced((words, replicates, self.constants)):
                return sample_each(words, replicates)
            if (which := (names, len(replicates))) not in self._programs:
                self._programs[which] = _compile_once(jax.jit(sample_each), words, replicates)
            return self._programs[which](words, replicates)

    def _checked(self, key: jax.Array) -> tuple[Array, Array]:
        drawn = self._sample(key)
        if not isinstance(drawn, tuple | list) or len(drawn) != 2:
            raise ValueError(f"sample must return (X, y), got {type(drawn).__name__}")
        X, self.columns = to_array("X", drawn[0]), column_names(drawn[0])
        self._host_X = X if isinstance(X, np.ndarray) else None
        return jnp.asarray(X), jnp.asarray(to_array("y", drawn[1]))


@dataclasses.dataclass(frozen=True)
class _Program:
    """Compared by its text. By the function's identity, one that reads a variable would keep its old value."""

    digest: bytes
    compile: Callable[[], jax.stages.Compiled] = dataclasses.field(compare=False)


def _compile_once(function: Any, *arguments: Array) -> Callable[..., dict[str, Array]]:
    try:  # unlike a lowering's text, an export's holds every array that the function closes over
        text = jax.export.export(function)(*arguments).mlir_module()
    except (NotImplementedError, ValueError):  # it calls the host, and no text says what happens there
        return function
    text = re.sub(r"^#loc.*\n|#loc\d*", "", text, flags=re.MULTILINE)  # where it was called from
    return _compile(_Program(hashlib.sha256(text.encode()).digest(), lambda: function.lower(*arguments).compile()))


@functools.lru_cache(maxsize=8)
def _compile(program: _Program) -> jax.stages.Compiled:
    return program.compile()
