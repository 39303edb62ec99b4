"""What a fit remembers about its data, so that it can name its results and read new rows."""

import dataclasses
from typing import Any

import numpy as np

from jaxreg.arrays import Array, is_traced, namespace
from jaxreg.inputs.convert import is_frame, select_columns, to_array
from jaxreg.inputs.keys import Labels
from jaxreg.models.features import Polynomial


@dataclasses.dataclass(frozen=True)
class Schema:
    n_columns: int
    columns: tuple[str, ...] | None  # of a dataframe
    features: Polynomial | None
    intercept: bool
    has_offset: bool
    classes: tuple[Any, ...] | None  # a classifier's labels
    terms: Any = None  # of a formula, which made the `columns`
    sources: tuple[tuple[str, Any], ...] = ()  # the arguments that were columns of X, each with its name or its terms
    members: Labels | None = None  # of a batch of groups, or of a dataframe's responses
    members_are_columns: bool = False  # whether those responses were columns of X

    @property
    def feature_names(self) -> tuple[str, ...]:
        columns = self.columns or tuple(f"x{j}" for j in range(self.n_columns))
        return columns if self.features is None else self.features.names(columns)

    @property
    def names(self) -> tuple[str, ...]:
        """Return the names of all coefficients, the intercept first."""
        return ("intercept",) * self.intercept + self.feature_names

    def places_of(self, term: str) -> list[int]:
        """Return the places among `names` of a formula's term, or of the column that has this name."""
        if term in self.names:
            return [place for place, name in enumerate(self.names) if name == term]
        return [] if self.terms is None else [self.intercept + place for place in self.terms.places_of(term)]

    def responses_of(self, members: Any) -> tuple[tuple[str, Any], ...]:
        """Return the `sources` of some members, if the batch has one for each of a formula's responses."""
        response: Any = dict(self.sources).get("y")
        several = self.members is not None and len(getattr(response, "parts", ())) > 1 and not response.is_trials
        if not several or is_traced(members):
            return self.sources
        return tuple((dict(self.sources) | {"y": response[members]}).items())

    def read(self, X: Any, counted: np.ndarray | None = None) -> Array:
        """Read new rows as an array (..., m, columns). A dataframe's columns are matched by name.

        A formula reads only the rows that are `counted`, so that the others may hold anything.
        """
        if self.terms is not None:
            return self.terms.expand(X, counted)
        if self.columns == () and is_frame(X):
            return np.empty((len(X), 0))
        X = to_array("X", X if self.columns is None else select_columns(X, self.columns))
        if X is None or X.ndim == 0:
            raise ValueError("X must have shape (rows, columns)")
        if X.ndim == 1 and self.n_columns == 1:
            X = X[:, None]
        if X.ndim == 1 or X.shape[-1] != self.n_columns:
            raise ValueError(f"X must have shape (rows, {self.n_columns}), as in the fit, but has shape {X.shape}")
        return X

    def expand(self, X: Array) -> Array:
        return X if self.features is None else self.features.expand(X)


def log_exposure(exposure: Array, link: str) -> Array:
    """Return the offset that `exposure` stands for: -inf at 0, with a finite gradient, and NaN below."""
    if link != "log":
        raise ValueError(f"exposure needs a log link, but the link is {link!r}; use offset")
    xp = namespace(exposure)
    logarithm = xp.log(xp.where(exposure > 0, exposure, 1))
    return xp.where(exposure > 0, logarithm, xp.where(exposure == 0, -xp.inf, xp.nan)).astype(exposure.dtype)
