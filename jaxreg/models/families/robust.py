"""Families whose loss grows only linearly in a large residual."""

import dataclasses
import math
from typing import ClassVar, cast

from jaxreg.array_api import xp
from jaxreg.arrays import Array, pytree, replaced
from jaxreg.linalg import deviances
from jaxreg.linalg.elementary import logistic_slope
from jaxreg.models.families.base import ANY, Average, Box, Family
from jaxreg.models.numbers import POSITIVE_NUMBER, Number, Rule

SCALE_STOP_EXPONENT = 0.4  # A change in Huber's scale by this power of epsilon leaves an error of about its square.
MAX_ESTIMATION_STEPS = 40
OUTLIER_CURVATURE = 0.01  # as a fraction of their weights in IRLS: without any, a column of outliers would have no step


@pytree
class Quantile(Family):
    """Exact regression for the `tau` quantile of the response. In `fit_many`, `tau` may be (B,)."""

    tau: Number = 0.5
    link = "identity"
    links: ClassVar = {"identity": ANY}
    rules: ClassVar = {"tau": Rule("strictly between 0 and 1", lambda tau: (tau > 0) & (tau < 1))}

    def loss(self, eta: Array, y: Array) -> Array:
        return deviances.pinball(y - eta, self.tau)

    @property
    def box(self) -> Box:
        tau = cast(Array, self.tau)  # A problem's numbers are all arrays.
        return Box(tau - 1, tau, None)


@pytree
class SmoothQuantile(Family):
    """Quantile regression with the kink smoothed by a logistic kernel, so that it has gradients in tau and the weights.

    Attributes:
        bandwidth: The kernel's scale, in y's units. As it shrinks, the fit nears the exact one.
    """

    tau: Number
    bandwidth: Number
    link = "identity"
    links: ClassVar = {"identity": ANY}
    rules: ClassVar = {**Quantile.rules, "bandwidth": POSITIVE_NUMBER}

    def loss(self, eta: Array, y: Array) -> Array:
        return self.bandwidth * deviances.cross_entropy(*self._as_logistic(eta, y))

    def slope(self, eta: Array, y: Array) -> Array:
        return logistic_slope(*self._as_logistic(eta, y))

    def curvature(self, eta: Array, y: Array) -> Array:
        floor = OUTLIER_CURVATURE * self.tau * (1 - self.tau) / (self.bandwidth + xp.abs(eta - y))
        return xp.maximum(self.second_derivative(eta, y), floor)

    def sharpened(self) -> Quantile:
        return replaced(Quantile(), tau=self.tau)

    @property
    def robust(self) -> bool:
        return True

    def _as_logistic(self, eta: Array, y: Array) -> tuple[Array, Array]:
        logit = (eta - y) / self.bandwidth
        return logit, xp.broadcast_to(xp.asarray(self.tau, logit.dtype), logit.shape)


@pytree
class Huber(Family):
    """Least squares for small residuals, and least absolute deviations for those beyond a threshold.

    Attributes:
        delta: The threshold, in y's units. None makes it `epsilon` times a scale that is fitted along with the
            coefficients, as `fit.scale`; the loss is then `scale / 2 + huber(r, epsilon * scale) / scale`.
        epsilon: Used if `delta` is None.
    """

    delta: Number | None = None
    epsilon: Number = 1.35
    nuisance: Array | None = dataclasses.field(default=None, init=False, repr=False)
    link = "identity"
    links: ClassVar = {"identity": ANY}
    rules: ClassVar = {
        "delta": POSITIVE_NUMBER,
        "epsilon": Rule("finite and at least 1", lambda epsilon: (epsilon >= 1) & (epsilon < math.inf)),
    }

    def loss(self, eta: Array, y: Array) -> Array:
        slope = self.slope(eta, y)
        loss = slope * (eta - y - self._softness * slope / 2)
        return loss + self._softness / 2 if self.estimates else loss

    def slope(self, eta: Array, y: Array) -> Array:
        if xp.surely(self._softness > 0):
            return xp.clip((eta - y) * self._stiffness, -self._limit, self._limit)
        return xp.where(self._inside(eta, y), (eta - y) * self._stiffness, self._limit * xp.sign(eta - y))

    def curvature(self, eta: Array, y: Array) -> Array:
        return xp.where(self._inside(eta, y), self._stiffness, OUTLIER_CURVATURE * self._limit / xp.abs(eta - y))

    @property
    def box(self) -> Box:
        limit = cast(Array, self._limit)
        return Box(-limit, limit, self._softness)

    @property
    def estimates(self) -> bool:
        return self.delta is None

    def nuisance_slope(self, eta: Array, y: Array) -> Array:
        return (1 - xp.square(self.slope(eta, y))) / 2

    def estimate(self, average: Average) -> Array:
        """Solve `mean(min(r**2, (epsilon * scale)**2)) = scale**2`, which is piecewise linear in `scale**2`."""
        precision = float(xp.finfo(self._softness.dtype).eps) ** SCALE_STOP_EXPONENT

        def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            old, _, count = state
            inside = self.given(old)._inside
            squares = average(
                lambda eta, y: xp.weighted(inside(eta, y).astype(y.dtype), xp.square((eta - y) * (1 / old)))
            )
            room = 1 - xp.square(self.epsilon) * average(lambda eta, y: (~inside(eta, y)).astype(eta.dtype))
            factor = xp.where(4 * room > squares, xp.sqrt(squares / room), 2)
            return old * factor, (xp.abs(factor - 1) > precision).any(), count + 1

        state = (self._softness, xp.asarray(True), xp.int32(0))
        return xp.while_loop(lambda state: state[1] & (state[2] < MAX_ESTIMATION_STEPS), advance, state)[0]

    def _inside(self, eta: Array, y: Array) -> Array:
        return xp.abs(eta - y) < self._limit * self._softness

    @property
    def _limit(self) -> Number:
        return self.epsilon if self.delta is None else self.delta

    @property
    def _softness(self) -> Array:
        return cast(Array, self.nuisance if self.delta is None else 1 + 0 * self.delta)

    @property
    def _stiffness(self) -> Array:
        return 1 / xp.where(self._softness == 0, 1, self._softness)
