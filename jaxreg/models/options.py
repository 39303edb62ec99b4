"""The solvers that a model can ask for, and their settings."""

import dataclasses
import math
from numbers import Integral
from typing import TYPE_CHECKING

from jaxreg.arrays import pytree, static
from jaxreg.models.numbers import Number, Rule, check_number

if TYPE_CHECKING:
    import optax

_TOLERANCE = Rule("a positive number", lambda tol: (tol > 0) & (tol < math.inf) & (tol.ndim == 0))
_COUNT = Rule("a positive integer", lambda n: n.ndim == 0 and 1 <= n < math.inf and n % 1 == 0)


@pytree
class Solver:
    """Settings that all solvers share.

    Attributes:
        tol: The error allowed, relative to the largest standardised coefficient. None is 1e-8 for one fit and
            1e-6 for each member of a batch in float64, and 1e-4 in float32.
        max_steps: How many quadratic models of the loss may be tried before a fit is `NOT_CONVERGED`.
    """

    _: dataclasses.KW_ONLY
    tol: Number | None = None
    max_steps: Number = 200

    def __post_init__(self) -> None:
        if self.tol is not None:
            check_number(self, "tol", _TOLERANCE)
        check_number(self, "max_steps", _COUNT)


@pytree
class Newton(Solver):
    """Newton's method with a line search; proximal Newton under an L1 term. Least squares takes one step."""


@pytree
class ProximalGradient(Solver):
    """Accelerated proximal gradient with restarts, which works on X itself and never forms its Gram matrix."""


@pytree
class InteriorPoint(Solver):
    """A primal-dual interior-point method, stopped by the duality gap, for the quantile and Huber families."""


@pytree
class Optax(Solver):
    """Gradient descent with any optax optimiser, on standardised coefficients. `max_steps` counts its updates.

    Attributes:
        optimizer: Such as `optax.lbfgs()` or `optax.adam(0.01)`. A new one compiles anew.
        batch_size: The rows for each update, or None for all. A minibatch's gradient is corrected by a full one
            taken once an epoch (SVRG), so that its noise dies away without a schedule.
    """

    optimizer: "optax.GradientTransformation" = static()
    _: dataclasses.KW_ONLY
    batch_size: int | None = static(default=None)
    max_steps: Number = 10_000

    def __post_init__(self) -> None:
        import optax  # slow to import

        Solver.__post_init__(self)
        if not isinstance(self.optimizer, optax.GradientTransformation):
            raise ValueError(f"Optax: optimizer must be like optax.adam(0.01), got {self.optimizer!r}")
        if not (self.batch_size is None or (isinstance(self.batch_size, Integral) and self.batch_size >= 1)):
            raise ValueError(f"Optax: batch_size must be a positive integer or None, got {self.batch_size!r}")
