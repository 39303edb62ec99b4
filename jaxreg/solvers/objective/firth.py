"""Rows whose loss includes Firth's penalty: minus half the log-determinant of the Fisher information."""

import dataclasses

import jax.numpy as jnp

from jaxreg.arrays import Array
from jaxreg.linalg.designs import LongDesign
from jaxreg.linalg.inverse import invert, log_determinant, with_unit_diagonal
from jaxreg.solvers.objective.rows import Rows


@dataclasses.dataclass(frozen=True)
class FirthRows(Rows):
    """To Newton's method, the penalty is each row's leverage in extra trials, half of them successes."""

    strength: Array  # (B,): one over the total weight

    def gradient(self, coef: Array) -> Array:
        return self._augmented(coef).gradient(coef)

    def value(self, coef: Array) -> Array:
        # Measured from the greatest information that the design can have, the penalty does not depend on units.
        greatest, information = (
            self._information(each)
            for each in (self._weighted(jnp.full((1, 1), 0.25, self.y.dtype)), self.curvatures(coef))
        )
        penalty = (log_determinant(greatest) - log_determinant(information)) / 2
        return Rows.value(self, coef) + self.strength.astype(penalty.dtype) * penalty

    def value_and_gradient(self, coef: Array) -> tuple[Array, Array]:
        return self.value(coef), self.gradient(coef)

    def hessian(self, coef: Array, clipped: Array | None = None) -> Array:
        return self._augmented(coef).hessian(coef)

    def _augmented(self, coef: Array) -> Rows:
        assert not isinstance(self.design, LongDesign)
        curvatures = self.curvatures(coef)
        strength = jnp.expand_dims(self.strength.astype(curvatures.dtype), self.design.row_axis)
        trials = strength * curvatures * self.design.forms(invert(self._information(curvatures)))
        weights = self.weights + trials
        y = (self.weights * self.y + trials / 2) / jnp.where(weights == 0, 1, weights)
        return Rows(self.family, self.design, y, weights, self.offset, usable=self.usable)

    def _information(self, curvatures: Array) -> Array:
        return with_unit_diagonal(self.design.gram(curvatures))
