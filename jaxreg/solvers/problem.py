"""What goes into the solvers and what comes out."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float, Int, namespace, pytree, replaced, static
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

    X: Float[Array, "#B n p"]  # before features are computed
    y: Float[Array, "#B n"]
    weights: Float[Array, "#B n"]
    offset: Float[Array, "#B n *classes"]
    origin: Float[Array, "#B p"] | None  # taken from X before features are computed
    start: Float[Array, "#B k"]  # NaN for a cold start
    l1: Float[Array, "#B k"] | None
    l2: Float[Array, "#B k"] | None
    bounds: tuple[Float[Array, "#B k"], Float[Array, "#B k"]] | None
    tol: Float[Array, "#B"] | None  # None until the size of the batch, and so the default, is known
    max_steps: Float[Array, "#B"]  # a whole number in the dtype of the rest
    family: Family
    features: Polynomial | None = static()
    intercept: bool = static()
    standardize: bool = static()
    groups: tuple[int, ...] | None = static()  # of the coefficients; `l1` then scales them inside their group's norm
    firth: bool = static()
    has_unpenalised: bool = static()
    matrix_free: bool = static()
    interior: bool = static()  # whether the batched route uses the interior-point method too
    descent: Descent | None = static()
    automatic: bool = static()  # whether the model leaves the choice of solver open
    first_order: bool = static(default=False)  # whether the plan asks for proximal steps on a smooth problem

    @property
    def size(self) -> int:
        return max(map(len, jax.tree_util.tree_leaves(self)))

    @property
    def tolerance(self) -> Float[Array, "#B"]:
        assert self.tol is not None, "a default is chosen before any solver runs"
        return self.tol

    @property
    def n_rows(self) -> int:
        return self.X.shape[1]

    @property
    def n_coef(self) -> int:
        return self.start.shape[1]

    @property
    def n_columns(self) -> int:
        return self.n_coef // self.family.n_predictors

    @property
    def dtype(self) -> Any:
        """This is the dtype to solve in. Large NumPy inputs keep their own until they are cut into tiles."""
        return self.start.dtype

    @property
    def proximal(self) -> bool:
        """Tell whether the penalty must stay separable, so that the columns cannot be rotated."""
        return self.l1 is not None or self.bounds is not None or self.matrix_free or self.first_order

    def replace(self, **changes: Any) -> Self:
        return replaced(self, **changes)

    def select(self, members: Any) -> Self:
        """Take some of the members, by a slice or an array of indices. What is shared stays shared."""
        return jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else leaf[members], self)

    def per_class(self, values: Array) -> Array:
        """Repeat a value for each column of the design, (k, B), to give one for each coefficient."""
        return repeat_for_classes(values, self.n_coef)

    def expanded(self) -> Float[Array, "#B n features"]:
        """Return the features, without the intercept's column."""
        X = self.X if self.origin is None else self.X - self.origin[:, None]
        return X if self.features is None else self.features.expand(X)

    def design(self) -> Float[Array, "#B k n"]:
        """Return the transposed features, after a column of ones if there is an intercept."""
        columns = self.expanded().mT
        ones = namespace(columns).ones((len(columns), int(self.intercept), self.n_rows), columns.dtype)
        return namespace(columns).concatenate([ones, columns], axis=1)


class Solution(NamedTuple):
    coef: Float[Array, "B k"]
    """These are in the user's units. A separated member's limit adds an endless multiple of its `direction`."""
    objective: Float[Array, " B"]
    status: Int[Array, " B"]
    n_steps: Int[Array, " B"]
    null_vector: Float[Array, "B k"]
    """This generic direction changes no fitted value. It is 0 in every coefficient the data determine."""
    direction: Float[Array, "B k"]
    nuisance: Float[Array, " B"] | None

    def by_coefficient(self, function: Callable[..., Array]) -> "Solution":
        return self._replace(**{name: function(getattr(self, name)) for name in ("coef", "null_vector", "direction")})

    @classmethod
    def failed(cls, problem: Problem, status: Status) -> "Solution":
        nothing = xp.zeros((problem.size, problem.n_coef), problem.dtype)
        statuses = xp.full(problem.size, status.value, xp.int32)
        nuisance = nothing[:, 0] if problem.family.estimates else None
        return cls(nothing, nothing[:, 0], statuses, xp.zeros_like(statuses), nothing, nothing, nuisance)
