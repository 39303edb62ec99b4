"""The columns of a scan, which are read a few at a time and stay in the dtype that they have."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np

from jaxreg.arrays import Array, Int, aligned, namespace
from jaxreg.inputs.convert import is_frame, to_array
from jaxreg.inputs.keys import Labels


class Candidates(NamedTuple):
    source: Any  # (n, m): anything that gives an array when it is sliced, such as a memmap or a sparse matrix
    missing_code: float | None
    labels: Labels | None

    @classmethod
    def of(cls, given: Any, n: int, missing_code: float | None) -> "Candidates":
        labels = Labels.of_columns("candidate", given)
        types = set(nw.from_native(given).schema.dtypes()) if is_frame(given) else set()
        if len(types) == 1 and types.pop().is_numeric():
            plain = nw.from_native(given).to_numpy()
            given = given if plain.dtype == object else plain
        if hasattr(given, "tocsc"):
            given = given.tocsc()
        elif is_frame(given) or len(getattr(given, "shape", ())) != 2:
            given = to_array("candidates", given)
            given = given[:, None] if given.ndim == 1 else given
        shape: Any = getattr(given, "shape", ())
        if len(shape) != 2 or shape[0] != n or not shape[1]:
            hint = "; each candidate is a column, so transpose it" * (shape[1:] == (n,))
            raise ValueError(f"X has {n} rows, so candidates must have shape ({n}, m), but it has shape {shape}{hint}")
        if missing_code is not None and not isinstance(missing_code, int | float | np.number):
            raise ValueError(f"missing_code must be a number, got {missing_code!r}")
        return cls(given, missing_code, labels)

    @property
    def size(self) -> int:
        return self.source.shape[1]

    def take(self, members: Int[Array, " T"]) -> Array:
        """Return the columns of these ascending `members`. Integers stay so, unless some are missing."""
        if isinstance(self.source, jax.Array) or isinstance(members, jax.Array):
            return self._blanked(jnp.asarray(to_array("candidates", self.source))[:, members])
        distinct, places = np.unique(members, return_inverse=True)  # a tile may repeat its last
        scattered = distinct[-1] - distinct[0] >= len(distinct)
        columns = distinct if scattered else slice(distinct[0], distinct[-1] + 1)
        own = to_array("candidates", self.source[:, columns])
        return self._blanked(own if len(distinct) == len(members) else own[:, places])

    def _blanked(self, values: Array) -> Array:
        # JAX would misread another byte order.
        dtype = values.dtype.newbyteorder("=") if values.dtype.itemsize <= 8 else np.dtype(float)
        if self.missing_code is None:
            return aligned(values, dtype) if isinstance(values, np.ndarray) else values
        narrow = np.float32 if dtype.itemsize <= 2 else dtype if dtype.kind == "f" else float
        if not isinstance(values, np.ndarray):
            return namespace(values).where(values == self.missing_code, np.nan, values.astype(narrow))
        np.putmask(widened := aligned(values, narrow), values == self.missing_code, np.nan)
        return widened
