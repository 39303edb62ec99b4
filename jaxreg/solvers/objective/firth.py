"""The datafit with Firth's penalty, which is minus half the log-determinant of the Fisher information."""

import dataclasses
from collections.abc import Callable

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float
from jaxreg.linalg.inverse import invert, log_determinant, with_unit_diagonal
from jaxreg.solvers.objective.datafit import Datafit

MAX_MOVE = 8.0  # of eta in one step, on a row of leverage 1


@dataclasses.dataclass(frozen=True)
class FirthDatafit(Datafit):
    """To Newton's method, the penalty is each row's leverage in extra trials, half of them successes."""

    strength: Float[Array, " B"]  # one over the total weight

    def gradient(self, coef: Array) -> Array:
        def term(datafit: Datafit, eta: Array, trials: Array) -> Array:
            halves = datafit.replace(y=xp.full_like(datafit.y, 0.5)).each("slope", eta)
            return datafit.design.rmatvec(datafit._weighted(datafit.each("slope", eta)) + trials * halves)

        return self._sum_with_trials(coef, term)

    def value(self, coef: Array) -> Array:
        # Measured from the greatest information that the design can have, the penalty does not depend on units.
        quarter = xp.full((1, 1), 0.25, self.y.dtype)
        greatest = self._sum(coef, lambda datafit, _: datafit.gram(datafit._weighted(quarter)))
        # A column whose information has underflowed must not pass for one that was dropped.
        dropped = with_unit_diagonal(greatest) - greatest
        penalty = (log_determinant(greatest + dropped) - log_determinant(Datafit.hessian(self, coef) + dropped)) / 2
        return Datafit.value(self, coef) + self.strength.astype(penalty.dtype) * penalty

    def value_and_gradient(self, coef: Array) -> tuple[Array, Array]:
        return self.value(coef), self.gradient(coef)

    def hessian(self, coef: Array, clipped: Array | None = None) -> Array:
        def term(datafit: Datafit, eta: Array, trials: Array) -> Array:
            return datafit.gram(datafit.replace(weights=datafit.weights + trials)._curvatures(eta, None))

        return self._sum_with_trials(coef, term)

    def longest(self, coef: Array, step: Array) -> Array:
        """Far down its tail, a row of high leverage would leave no information by which to steer back."""

        def term(datafit: Datafit, _: Array, trials: Array) -> Array:
            return (trials * xp.square(datafit.design.matvec(step))).sum(datafit.design.row_axis)

        return MAX_MOVE * xp.sqrt(self.strength / self._sum_with_trials(coef, term))

    def _sum_with_trials(self, coef: Array, function: Callable[[Datafit, Array, Array], Array]) -> Array:
        """Add up `function(datafit, eta, trials)`, where `trials` are the weights of the extra ones."""
        inverse = invert(with_unit_diagonal(Datafit.hessian(self, coef)))
        strength = self.strength.astype(self.y.dtype)

        def term(datafit: Datafit, eta: Array) -> Array:
            leverages = datafit._curvatures(eta, None) * datafit.design.quad_diag(inverse)
            return function(datafit, eta, xp.expand_dims(strength, datafit.design.row_axis) * leverages)

        return self._sum(coef, term)
