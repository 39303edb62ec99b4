"""The one door of every verb: a user's data go in, and a `Problem` and a `Schema` come out."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxreg.arrays import Array, namespace
from jaxreg.execution.blas import lone_blas
from jaxreg.inputs.assembly import build_problem
from jaxreg.inputs.convert import check_same_index, column_names, in_order, is_frame, to_array
from jaxreg.inputs.data import Data, Missing, drop_missing, drops, read_beside, weighted_by_trials
from jaxreg.inputs.frames import column, named, read_features, ways_of
from jaxreg.inputs.mode import Mode
from jaxreg.inputs.schema import Schema
from jaxreg.inputs.values import check_values
from jaxreg.models.families.classical import Binomial
from jaxreg.models.model import Model
from jaxreg.models.named import Named, as_named
from jaxreg.solvers.problem import Problem


class Inputs(NamedTuple):
    """A verb's arguments, read once. The verb reads its own options against them, and then works inside `entered`."""

    model: Model
    data: Data
    schema: Schema
    labels: Mapping[str, Any]  # A column takes the place of its name.
    start: Array | None
    batch: bool

    def mode(self, *options: object, arrays: tuple[Array | None, ...] = ()) -> Mode:
        """Return the mode of the call. Further `arrays` count as data, and of the `options` only tracers matter."""
        labels = [own for own in self.labels.values() if hasattr(own, "shape")]
        return Mode.of((*self.data, *arrays), (self.model, self.start, labels, options))

    @contextlib.contextmanager
    def entered(self, *options: object, arrays: tuple[Array | None, ...] = (), blas_cells: int = 0) -> Iterator[Mode]:
        """Enter that mode, with BLAS limited for matrices of so many cells, and with NaN a value and not a warning."""
        mode = self.mode(*options, arrays=arrays)
        with mode.entered(), lone_blas(blas_cells), np.errstate(all="ignore"):
            yield mode

    def problem(self, mode: Mode, *, check: bool = False) -> Problem:
        """Build the problem. With `check`, a bad value in NumPy data raises at once, without waiting for a solver."""
        problem = build_problem(self.model, self.data, self.schema, self.start, mode, batch=self.batch)
        if check and mode.on_host:
            check_values(problem.family, self.data, self.schema)
        return problem


def prepare(
    model: Model,
    X: Any,
    y: Any = None,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
    *,
    batch: bool = False,
    start: Any = None,
    **labels: Any,
) -> Inputs:
    """Convert a verb's data and check their shapes. Only with `batch` may they have a batch axis.

    The verb's `labels` for the rows, such as clusters, are kept out of the features and checked for gaps.
    """
    if not isinstance(model, Model):
        raise ValueError(f"the first argument must be a jaxreg.Model, got {type(model).__name__}")
    frame, drop = X, drops(missing)
    arguments = {"y": y, "weights": weights, "offset": offset, "exposure": exposure, **labels}
    given = {name: value if value is None else column(frame, value) for name, value in arguments.items()}
    ways = ways_of(given["clusters"]) if "clusters" in given else ()
    check_same_index({"X": frame, **given, **{f"clusters[{place}]": way for place, way in enumerate(ways)}})
    options = {"intercept": model.intercept, "binomial": isinstance(model.family, Binomial), "batch": batch}
    X, columns, terms, response = read_features(frame, model.features, arguments, drop=drop, **options)
    y, weights, offset, exposure, *others = given.values()
    y = y if response is None else response[1]
    if X is None or y is None:
        raise ValueError("X and y are both required, unless a Formula names the response")
    if not 1 <= X.ndim <= 2 + batch:
        raise ValueError(f"X must have shape {'(n, p) or (B, n, p)' if batch else '(n, p)'}, but has shape {X.shape}")
    X = X[None, :, None] if X.ndim == 1 else X[None] if X.ndim == 2 else X
    if X.shape[1] == 0:
        raise ValueError("X has no rows")

    y, weights = weighted_by_trials(y, weights, batch=batch)
    if drop:
        weights = drop_missing(in_order(weights, column_names(y)), [X], [*others, *ways], X.shape[1], batch=batch)
    data, classes = read_beside(X, model.family, None, y, weights, offset, exposure, batch=batch)
    if drop:
        data = data._replace(weights=drop_missing(data.weights, [data.y, *data[3:]], [], X.shape[1], batch=True))

    sources: dict[str, Any] = {name: value for name, value in arguments.items() if isinstance(value, str)}
    if "groups" in labels and len(names := named(frame, labels["groups"])) > 1:
        sources["groups"] = names
    if response is not None:
        sources["y"] = response[0]
    intercept = bool(model.intercept) if terms is None else terms.intercept
    has_offset = offset is not None or exposure is not None
    schema = Schema(
        X.shape[2], columns, model.polynomial, intercept, has_offset, classes, terms, tuple(sources.items())
    )
    return Inputs(model, data, schema, dict(zip(labels, others, strict=True)), read_coefficients(start, schema), batch)


def read_coefficients(given: Any, schema: Schema, option: str = "start") -> Array | None:
    """Return a fit's coefficients, or the given ones, as an array. Those that have names are matched by name."""
    if given is None:
        return None
    if is_frame(given):
        by_name = Named(to_array(option, given), tuple(nw.from_native(given).columns))
    elif isinstance(getattr(given, "schema", None), Schema):  # It is a `Fit`, which is defined a layer above.
        reordered = given.names != schema.names and sorted(given.names) == sorted(set(schema.names))
        return Named(given.params, given.names).arranged(option, schema.names) if reordered else given.params
    elif isinstance(by_name := as_named(given), Named):
        values = to_array(option, by_name.values)
        by_name = Named(namespace(values).moveaxis(values, 0, -1), by_name.names)
    else:
        return to_array(option, given)
    return by_name.arranged(option, schema.names if "intercept" in by_name.names else schema.feature_names)
