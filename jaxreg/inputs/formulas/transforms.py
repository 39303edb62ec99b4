"""The functions that a formula can call: formulaic's, and a few that take their place."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.materializers.types.factor_values import FactorValuesMetadata
from formulaic.transforms import TRANSFORMS, stateful_transform

from jaxreg.inputs.levels import ROUNDING


@dataclasses.dataclass
class Categories(FactorValuesMetadata):
    """What `C` was told. formulaic's own `C` hides this in a closure, and meets an unknown level with a warning."""

    contrasts: Any = None
    levels: tuple[Any, ...] | None = None


def C(data: Any, contrasts: Any = None, *, levels: Iterable[Any] | None = None, spans_intercept: bool = True) -> Any:
    """Mark values as a category, with the arguments of formulaic's `C`."""
    listed = None if levels is None else tuple(pd.Index(list(levels), tupleize_cols=False).tolist())
    if listed is not None and len(set(listed)) < len(listed):
        raise ValueError("its levels must differ from each other")
    return FactorValues(data, Categories(spans_intercept=spans_intercept, contrasts=contrasts, levels=listed))


def hashed(data: Any, levels: int, contrasts: Any = None, *, spans_intercept: bool = False) -> Any:
    """Hash labels into this many levels."""
    codes = TRANSFORMS["hashed"](data, levels).__wrapped__
    return C(codes, contrasts, levels=range(levels), spans_intercept=spans_intercept)


@stateful_transform
def cut(values: Any, bins: Any, _state: Any = None) -> pd.Categorical:
    """Bin at these edges, or into this many bins of equal counts. The outer ones are open, so every value has one."""
    if "edges" not in _state:
        inner = np.quantile(values, np.arange(1, bins) / bins) if np.ndim(bins) == 0 else bins
        edges = np.unique([-np.inf, *inner, np.inf])
        _state["names"] = [str(interval) for interval in pd.cut(np.empty(0), edges).categories]
        # A quantile is often one of the values, which must keep its bin after a trip through a file.
        _state["edges"] = edges[1:-1] + (np.ndim(bins) == 0) * slack(edges[1:-1], np.ptp(np.asarray(values)))
    return pd.Categorical.from_codes(np.searchsorted(_state["edges"], values), _state["names"], ordered=True)


def slack(edge: Any, extent: float) -> Any:
    """Tell how far past an edge a value may lie by rounding alone, among values that span this extent."""
    return ROUNDING * np.minimum(np.maximum(np.abs(edge), min(extent, 1e-3)), 1e4 * extent)


FUNCTIONS = {**TRANSFORMS, "C": C, "cut": cut, "hashed": hashed}
