"""Options that give a value for each feature by name, as a dict or a pandas series does."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxreg.arrays import Array, pytree, static
from jaxreg.text import listed


@pytree
class Named:
    """Values that wait for the data, whose features decide their order."""

    values: Any  # one for each name: an array's last axis, or a tuple of labels
    names: tuple[Any, ...] = static()

    def arranged(self, option: str, features: Sequence[str]) -> Array:
        """Return the values in the order of the `features`, each of which must be named exactly once."""
        names = [str(name) for name in self.names]
        values = np.fromiter(self.values, object) if isinstance(self.values, tuple) else self.values
        if self.names == tuple(range(len(names))) and set(names) != set(features):
            return values  # A default index names nothing.
        counts, known = collections.Counter(names), set(features)
        faults = {
            "has the unknown names": [name for name in names if name not in known],
            "lacks": [name for name in features if name not in counts],
            "repeats": [name for name, count in counts.items() if count > 1],
        }
        if found := [f"{fault} {listed(culprits)}" for fault, culprits in faults.items() if culprits]:
            raise ValueError(
                f"{option} is matched to the features by name, but {' and '.join(found)}; the features are "
                f"{listed(features, 20)}. To match by position, pass a list"
            )
        places = {name: place for place, name in enumerate(names)}
        return values[..., np.array([places[name] for name in features], np.int32)]


def as_named(option: Any) -> Any:
    """Make a dict or a pandas series `Named`, with a list of its values. Anything else is returned as it is."""
    if isinstance(option, Mapping):
        return Named(list(option.values()), tuple(option))
    if option is not None and nw.dependencies.is_pandas_series(option):
        return Named(option.tolist(), tuple(option.index))
    return option
