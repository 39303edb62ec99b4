"""One fit for each group of a long table, and predictions that go to each row's own."""

from typing import Any, Literal

import jax
import numpy as np

from jaxreg.arrays import Array, is_traced, masked, namespace, pytree, replaced, with_rank
from jaxreg.fitting import evaluation
from jaxreg.fitting.layouts import Partition
from jaxreg.fitting.result import Fit
from jaxreg.guards import unguarded_methods
from jaxreg.inputs.convert import check_same_index, column_names
from jaxreg.inputs.data import Data, Missing, effective_rows
from jaxreg.inputs.frames import column
from jaxreg.inputs.keys import check_labelled, read_groups
from jaxreg.inputs.mode import Mode
from jaxreg.inputs.prepare import Inputs
from jaxreg.inputs.schema import Schema
from jaxreg.linalg.products import sum_by
from jaxreg.solvers.problem import Problem, Status


def by_group(inputs: Inputs, mode: Mode, missing: Missing) -> tuple[Problem, Schema, Partition]:
    """Return the problem of all the rows, the schema with the groups' labels, and which rows each group has."""
    data, schema = inputs.data, inputs.schema
    codes, labels = read_groups(inputs.labels["groups"], data.X.shape[1])
    problem = inputs.problem(mode)
    if missing == "raise":
        check_labelled("groups", codes, problem.weights[0] != 0)
    if not len(labels.columns[0]):
        raise ValueError("groups holds no labels")
    if mode.on_host and data.exposure is None:  # what is the same on every row need not be gathered
        defaults = [name for name in ("weights", "offset") if getattr(data, name) is None]
        own = {name: getattr(problem, name) for name in defaults}
        problem = problem.replace(**{name: np.broadcast_to(part[:, :1], part.shape) for name, part in own.items()})
    partition = Partition.of(codes, len(labels.columns[0]), mode)
    return partition.centred(problem), replaced(schema, members=labels), partition


@unguarded_methods
@pytree
class GroupFits(Fit):
    """A batch with a member for each group.

    Given `groups=`, a label for each row, a method sends each row to its own group's fit. That is the default for a
    dataframe that has the columns by which the fit was grouped. Otherwise every group sees every row, as in any batch.
    A prediction that a group's own rows do not determine, such as one at a level that the group lacks, is NaN.
    """

    __repr__ = Fit.__repr__

    @property
    def groups(self) -> np.ndarray | None:
        """Return the labels, sorted; tuples, if several columns made them."""
        return self.members

    def predict(
        self,
        X: Any,
        *,
        groups: Any = None,
        offset: Any = None,
        exposure: Any = None,
        scale: Literal["mean", "link"] = "mean",
    ) -> Array:
        if (groups := self._groups(X, groups)) is None:
            data = evaluation.read(self, X, None, None, offset, exposure)
            return _where_determined(self, data.X, evaluation.predict(self, data, scale))
        data = evaluation.read(self, X, None, None, offset, exposure, batch=False)
        places = self._places(groups, np.zeros(data.X.shape[0], bool))
        own, data = self._of_rows(places), _one_each(data)
        return _where_determined(own, data.X, evaluation.predict(own, data, scale))[:, 0]

    def predict_labels(
        self, X: Any, *, groups: Any = None, threshold: Any = None, costs: Any = None, offset: Any = None
    ) -> Array:
        return evaluation.labels(self, self.predict(X, groups=groups, offset=offset), threshold, costs)

    def score(
        self,
        X: Any,
        y: Any = None,
        *,
        groups: Any = None,
        weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        missing: Missing = "raise",
    ) -> Array:
        """Return each group's weighted mean loss on its own rows; NaN if it has none, or cannot predict one."""
        if (groups := self._groups(X, groups)) is None:
            data = evaluation.read_scored(self, X, y, weights, offset, exposure, missing)
            return _determined_score(self, data)
        data = evaluation.read_scored(self, X, y, weights, offset, exposure, missing, batch=False)
        mode = evaluation.mode_of(self, data)
        with mode.entered(), np.errstate(invalid="ignore"):
            shares = mode.cast(effective_rows(self.family, data, mode)[0][0])
            places = self._places(groups, shares != 0)
            losses = masked(shares != 0, _determined_score(self._of_rows(places), _one_each(data)), 0)
            return sum_by(places, shares * losses, len(self)) / sum_by(places, shares, len(self))

    def estimable(self, X: Any, *, groups: Any = None) -> Array:
        if (groups := self._groups(X, groups)) is None:
            return super().estimable(X)
        X = self.schema.read(X)
        places = self._places(groups, np.zeros(len(X), bool))
        return evaluation.estimable(self[places], X[:, None])[:, 0] & (places >= 0)

    def _groups(self, X: Any, groups: Any) -> Any:
        source = dict(self.schema.sources).get("groups", ())
        names = [source] if isinstance(source, str) else list(source)
        if groups is None and names and self.schema.members is not None and set(names) <= set(column_names(X) or ()):
            groups = names
        check_same_index({"X": X, "groups": (groups := column(X, groups))})
        return groups

    def _places(self, groups: Any, counted: Array) -> np.ndarray:
        """Return each row's member; or -1 if it has no label, which a `counted` row must."""
        if self.schema.members is None:
            raise ValueError("this is the fit to one group, so it takes no groups=")
        codes, labels = read_groups(groups, len(counted))
        check_labelled("groups", codes, counted)
        return np.pad(self.schema.members.places(labels), (0, 1), constant_values=-1)[codes]

    def _of_rows(self, places: np.ndarray) -> Fit:
        """Make a batch with a member for each row, holding no more than predicting needs."""
        null_vector = None if _has_full_rank(self) else self.null_vector
        schema = replaced(self.schema, members=None)
        lean = replaced(self, last=None, direction=None, null_vector=null_vector, schema=schema)
        own = lean[namespace(self.coef).asarray(places)]
        own = replaced(own, coef=masked(places >= 0, own.coef)) if self.is_filled else own
        return replaced(own, status=masked(places >= 0, own.status, Status.INVALID_INPUT.value))


def _has_full_rank(fits: Fit) -> bool:
    """Tell whether every member is known to determine all its coefficients, and so all its predictions."""
    return fits.null_vector is None or not (is_traced(fits.null_vector) or np.asarray(fits.null_vector).any())


def _undetermined(fits: Fit, X: Array) -> Array:
    """Tell which rows a member that did not fail cannot predict."""
    with np.errstate(invalid="ignore"):
        return masked(fits.ok, ~evaluation.estimable(fits, X), False)


def _where_determined(fits: Fit, X: Array, predictions: Array) -> Array:
    return predictions if _has_full_rank(fits) else masked(~_undetermined(fits, X), predictions)


def _determined_score(fits: Fit, data: Data) -> Array:
    scores = evaluation.score(fits, data)
    if _has_full_rank(fits):
        return scores
    lacking, mode = _undetermined(fits, data.X), evaluation.mode_of(fits, data)
    with mode.entered(), np.errstate(invalid="ignore"):
        counted = effective_rows(fits.family, data, mode)[0] != 0
    counted = with_rank(counted, lacking.ndim) if fits.status.ndim else counted[0]
    return masked(~mode.xp.any(lacking & counted, -1), scores)[()]


def _one_each(data: Data) -> Data:
    """Turn the rows into a batch with one row for each member."""
    return jax.tree.map(lambda part: part[0][:, None], data._replace(X=data.X[None]))
