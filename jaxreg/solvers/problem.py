"""What goes into the solvers and what comes out."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax

from jaxreg.array_api import xp
from jaxreg.arrays import Array, namespace, pytree, replaced, static
from jaxreg.design.scaling import repeat_for_classes
from jaxreg.models.families.base import Family
from jaxreg.models.features import Polynomial

ROW_FIELDS = ("X", "y", "weights", "offset")


class Status(enum.IntEnum):
    """How a fit ended. Only `OK` is an estimate.

    The others are `INVALID_INPUT`, `SEPARATED`, `BOUNDARY`, `NOT_CONVERGED` and `ILL_CONDITIONED`.
    """

    OK = 0
    INVALID_INPUT = 1
    """NaN, infinite or out-of-range data, or negative or all-zero weights."""
    SEPARATED = 2
    """No finite optimum: the fit improves without end as some coefficients grow."""
    BOUNDARY = 3
    """The optimum is on the edge of the mean's range."""
    NOT_CONVERGED = 4
    ILL_CONDITIONED = 5
    """The answer is beyond the dtype's precision."""


class Descent(NamedTuple):
    optimizer: Any  # one of optax's
    batch_size: int | None


@pytree
class Problem:
    """A batch of problems. Every array leads with an axis of the batch's size, or of 1 where it is shared.

    There are `k` coefficients: the intercept, if any, and then one for each feature; and all that again for each
    further class of a multinomial.
    """

    X: Array  # (B, n, p), before features are computed
    y: Array  # (B, n)
    weights: Array  # (B, n)
    offset: Array  # (B, n), or (B, n, classes)
    origin: Array | None  # (B, p): taken from X before features are computed
    start: Array  # (B, k), NaN for a cold start
    l1: Array | None  # (B, k)
    l2: Array | None  # (B, k)
    bounds: tuple[Array, Array] | None  # each (B, k)
    tol: Array | None  # (B,); None until the size of the batch, and so the default, is known
    max_steps: Array  # (B,), a whole number in the dtype of the rest
    family: Family
    features: Polynomial | None = static()
    intercept: bool = static()
    standardize: bool = static()
    groups: tuple[int, ...] | None = static()  # of the coefficients; `l1` then scales them inside their group's norm
    firth: bool = static()
    spares: bool = static()  # whether the model leaves any feature unpenalised
    matrix_free: bool = static()
    interior: bool = static()  # whether the quick path uses the interior-point method too
    descent: Descent | None = static()
    automatic: bool = static()  # whether the model leaves the choice of solver open
    first_order: bool = static(default=False)  # whether the plan asks for proximal steps on a smooth problem

    @property
    def size(self) -> int:
        return max(map(len, jax.tree_util.tree_leaves(self)))

    @property
    def n_rows(self) -> int:
        return self.X.shape[1]

    @property
    def n_coef(self) -> int:
        return self.start.shape[1]

    @property
    def n_columns(self) -> int:
        """Of the design."""
        return self.n_coef // self.family.n_predictors

    @property
    def dtype(self) -> Any:
        """What to solve in. Large NumPy inputs keep their own dtype until they are cut into tiles."""
        return self.start.dtype

    @property
    def proximal(self) -> bool:
        """Whether the penalty must stay separable, so that the columns cannot be rotated."""
        return self.l1 is not None or self.bounds is not None or self.matrix_free or self.first_order

    def replace(self, **changes: Any) -> Self:
        return replaced(self, **changes)

    def select(self, members: Any) -> Self:
        """Some of the members, by a slice or an array of indices. What is shared stays shared."""
        return jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else leaf[members], self)

    def per_class(self, values: Array) -> Array:
        """From a value for each column of the design, (k, B), to one for each coefficient."""
        return repeat_for_classes(values, self.n_coef)

    def expanded(self) -> Array:
        """Return the features (B, n, k), without the intercept's column."""
        X = self.X if self.origin is None else self.X - self.origin[:, None]
        return X if self.features is None else self.features.expand(X)

    def design(self) -> Array:
        """The features, after a column of ones if there is an intercept, transposed: (B, k, n)."""
        columns = self.expanded().mT
        ones = namespace(columns).ones((len(columns), int(self.intercept), self.n_rows), columns.dtype)
        return namespace(columns).concatenate([ones, columns], axis=1)


class Solution(NamedTuple):
    coef: Array
    """(B, k), in the user's units. A separated member's limit is these plus an endless multiple of its `direction`."""
    objective: Array
    status: Array
    n_steps: Array
    null_vector: Array
    """(B, k): a generic direction that changes no fitted value. It is 0 in every coefficient the data determine."""
    direction: Array
    nuisance: Array | None

    def by_coefficient(self, function: Callable[..., Array]) -> "Solution":
        """With a function applied to each array (B, k)."""
        return self._replace(**{name: function(getattr(self, name)) for name in ("coef", "null_vector", "direction")})

    @classmethod
    def failed(cls, problem: Problem, status: Status) -> "Solution":
        nothing = xp.zeros((problem.size, problem.n_coef), problem.dtype)
        statuses = xp.full(problem.size, status.value, xp.int32)
        nuisance = nothing[:, 0] if problem.family.estimates else None
        return cls(nothing, nothing[:, 0], statuses, xp.zeros_like(statuses), nothing, nothing, nuisance)
