"""Rows whose loss includes Firth's penalty: minus half the log-determinant of the Fisher information."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp

from jaxreg.arrays import Array
from jaxreg.linalg.inverse import invert, log_determinant, with_unit_diagonal
from jaxreg.solvers.objective.rows import Rows


@dataclasses.dataclass(frozen=True)
class FirthRows(Rows):
    """To Newton's method, the penalty is each row's leverage in extra trials, half of them successes."""

    strength: Array  # (B,): one over the total weight

    def gradient(self, coef: Array) -> Array:
        return self._augmented_sum(coef, Rows._gradient)

    def value(self, coef: Array) -> Array:
        # Measured from the greatest information that the design can have, the penalty does not depend on units.
        quarter = jnp.full((1, 1), 0.25, self.y.dtype)
        greatest = self._sum(coef, lambda rows, _: rows.gram(rows._weighted(quarter)))
        # A column whose information has underflowed must not pass for one that was dropped.
        dropped = with_unit_diagonal(greatest) - greatest
        penalty = (log_determinant(greatest + dropped) - log_determinant(Rows.hessian(self, coef) + dropped)) / 2
        return Rows.value(self, coef) + self.strength.astype(penalty.dtype) * penalty

    def value_and_gradient(self, coef: Array) -> tuple[Array, Array]:
        return self.value(coef), self.gradient(coef)

    def hessian(self, coef: Array, clipped: Array | None = None) -> Array:
        return self._augmented_sum(coef, lambda rows, eta: rows.gram(rows._curvatures(eta, None)))

    def _information(self, coef: Array) -> Array:
        return with_unit_diagonal(Rows.hessian(self, coef))

    def _augmented_sum(self, coef: Array, function: Callable[[Rows, Array], Array]) -> Array:
        inverse = invert(self._information(coef))
        strength = self.strength.astype(self.y.dtype)

        def term(rows: Rows, eta: Array) -> Array:
            leverages = rows._curvatures(eta, None) * rows.design.forms(inverse)
            trials = jnp.expand_dims(strength, rows.design.row_axis) * leverages
            weights = rows.weights + trials
            y = (rows.weights * rows.y + trials / 2) / jnp.where(weights == 0, 1, weights)
            return function(rows.replace(y=y, weights=weights), eta)

        return self._sum(coef, term)
