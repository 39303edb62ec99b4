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

from jaxreg.arrays import Array, Float, Int, fresh, is_traced, namespace, x64_enabled
from jaxreg.inputs.convert import column_names, to_array
from jaxreg.inputs.streams import as_keys, keys_of, threefry, words_of

Sample = Callable[[jax.Array], tuple[Any, Any]]


class Sampler:
    """It runs `sample` under the x64 setting that is in force when it is made, whatever the fit's.

    Attributes:
        blank_X, blank_y: Zeros of the shapes that `sample` returns.
        fixed_design: Whether X is the same for every key.
        columns: The names of X's columns, if it is a dataframe.
        frame: That dataframe.
        constants: What `sample` closes over, which may include tracers.
        draw: From replicates (T,) to their y (T, n), and their X (T, n, p) unless that is fixed.
    """

    def __init__(self, sample: Sample, words: Array) -> None:
        if not callable(sample):
            raise ValueError(f"sample must be a World, or a function from a key to (X, y), got {type(sample).__name__}")
        self._sample, self._words, self._x64 = sample, words, x64_enabled()
        self.columns: tuple[str, ...] | None = None
        self.frame: Any = None
        self._host_X: np.ndarray | None = None
        keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0, impl="threefry2x32")))
        try:
            program, shapes = jax.make_jaxpr(jax.vmap(self.one), return_shape=True)(keys)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError("sample must be a JAX function of its key: use jax.random and jax.numpy in it") from error
        self.constants = program.consts
        self.blank_X, self.blank_y = (np.broadcast_to(0.0, shape.shape[1:]) for shape in shapes)
        first_X, self.fixed_design = self._host_X, self._is_fixed(0, keys)
        if first_X is not None and not np.array_equal(first_X, np.asarray(self._host_X), equal_nan=True):
            raise ValueError("sample gives another X each time it is called: draw with jax.random and its key")
        if self.fixed_design and self._is_fixed(1, keys):
            raise ValueError("sample returns the same X and y for every key: draw with jax.random and that key")
        self.draw = self.mapped(lambda key: self._as_fields(key, ("y",) if self.fixed_design else ("X", "y")))

    def design(self) -> Float[Array, "1 n p"]:
        """Return the X of a fixed design."""
        if self._host_X is not None:  # JAX might round it to float32
            return self._host_X.reshape(1, len(self._host_X), -1)
        return self.mapped(lambda key: self._as_fields(key, ("X",)))(np.zeros(1, np.int32))["X"]

    def one(self, key: jax.Array) -> tuple[Array, Array]:
        drawn = self._sample(key)
        if not isinstance(drawn, tuple | list) or len(drawn) != 2:
            raise ValueError(f"sample must return (X, y), got {type(drawn).__name__}")
        X, self.columns = to_array("X", drawn[0]), column_names(drawn[0])
        self.frame = drawn[0] if self.columns else None
        self._host_X = X if isinstance(X, np.ndarray) else None
        return jnp.asarray(X), jnp.asarray(to_array("y", drawn[1]))

    def mapped(self, function: Callable[..., Any], constants: Any = None) -> Callable[..., Any]:
        """Map `function(key, ...)`, which closes over `constants`, over replicates."""
        programs: dict[object, Callable[..., Any]] = {}

        def each(words: Array, *others: Array) -> Any:
            return jax.vmap(function)(as_keys(words), *others)

        def call(replicates: Array, *others: Array) -> Any:
            with jax.enable_x64(self._x64):
                if is_traced((self._words, replicates, others, self.constants, constants)):
                    return jax.vmap(function)(keys_of(*fresh((self._words, replicates))), *fresh(others))
                arguments = words_of(self._words, replicates), *fresh(others)
                if (shapes := tuple(part.shape for part in arguments)) not in programs:
                    programs[shapes] = _compile_once(each, *arguments)
                return programs[shapes](*arguments)

        return call

    def lots(self, replicates: Int[Array, " T"]) -> Int[Array, "T n"]:
        """Draw a random number for each row, so that the rows of the least few are a fair sample of them."""
        xp = namespace(self._words, replicates)
        rows = np.arange(len(self.blank_y), dtype=np.uint32)[None]
        return threefry(~xp.asarray(self._words), xp.asarray(replicates, np.uint32)[:, None] + 0 * rows, rows)[0]

    def _is_fixed(self, part: int, keys: Array) -> bool:
        try:
            jax.eval_shape(jax.vmap(lambda key: self.one(key)[part], out_axes=None), keys)
        except ValueError:
            return False
        return True

    def _as_fields(self, key: jax.Array, names: tuple[str, ...]) -> dict[str, Array]:
        X, y = self.one(key)
        return {name: array for name, array in (("X", X.reshape(len(y), -1)), ("y", y.reshape(-1))) if name in names}


@dataclasses.dataclass(frozen=True)
class _Program:
    """It is compared by its text. By the function's identity, one that reads a variable would keep its old value."""

    digest: bytes
    compile: Callable[[], jax.stages.Compiled] = dataclasses.field(compare=False)


def _compile_once(function: Callable[..., Any], *arguments: Array) -> jax.stages.Compiled:
    jitted = jax.jit(function, keep_unused=True)
    text = (lowered := jitted.lower(*arguments)).as_text()
    if "callback" in text:  # No text says what happens on the host.
        return lowered.compile()
    # JAX may make further arguments of the arrays that a function closes over. An export's text holds their values.
    if re.search(rf"@main\(.*%arg{len(arguments)}:", text):
        try:
            text = re.sub(r"(?m)^#loc.*\n|#loc\d*", "", jax.export.export(jitted)(*arguments).mlir_module())
        except (NotImplementedError, ValueError):
            return lowered.compile()
    return _compile(_Program(hashlib.sha256(text.encode()).digest(), lowered.compile))


@functools.lru_cache(maxsize=8)
def _compile(program: _Program) -> jax.stages.Compiled:
    return program.compile()
