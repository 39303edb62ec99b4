"""Exact quantile regression on long data, from the few rows that lie near the fit.

Newton's method on a smoothed loss finds the fit roughly. The rows far from that keep their sign, and so add only a
linear term; the interior-point method gets the rest. If every far row has indeed kept its sign, that is the optimum.
The idea is Portnoy and Koenker's (1997).
"""

import dataclasses
import math
from typing import ClassVar, NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array, pytree
from jaxreg.design import HeldDesign
from jaxreg.models.families.base import ANY, Average, Family
from jaxreg.solvers.methods.interior_point import solve_by_interior_point
from jaxreg.solvers.methods.newton import Limits, Outcome, Point, Proposal, Verdict, minimise
from jaxreg.solvers.methods.newton_step import Inverse, NewtonStepper
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.null_model import NullModel
from jaxreg.solvers.objective.penalised import Objective
from jaxreg.solvers.plan import band_size

MAX_SMOOTHING_STEPS = 40
FAR_CURVATURE = 0.3  # as a fraction of a row's weight in IRLS
NEAR_ENOUGH = 0.2  # a step that moves the fit by this fraction of the band's half-width ends the smoothing


def solve_by_preprocessing(
    objective: Objective, datafit32: Datafit, start: Array, null: NullModel, limits: Limits, size: int
) -> Outcome:
    datafit, axis = objective.datafit, objective.datafit.design.row_axis
    box = datafit.family.along(axis).box
    assert box is not None
    assert isinstance(datafit.design, HeldDesign)
    assert isinstance(datafit32.design, HeldDesign)
    smoothed = _smooth(objective, datafit32, start, null, limits)

    residual = datafit.y - datafit.eta(smoothed.coef)
    # In a direction that m rows hold, their lengths go as m**-0.5, and the smoothed fit's error as m**-0.75.
    lengths = datafit32.design.row_lengths()
    doubt = lengths * xp.sqrt(lengths)
    distance = xp.where(datafit.weights > 0, xp.abs(residual).astype(xp.float32) / doubt, xp.inf)
    nearness, near = xp.top_k(-xp.moveaxis(distance, axis, 1), size)

    def in_band(values: Array) -> Array:
        return xp.take_along_axis(xp.moveaxis(values, axis, 1), near, 1, mode="promise_in_bounds")

    design, weights = datafit.design.take_rows(near), in_band(datafit.weights)
    dual = xp.where(residual > 0, box.high, box.low)
    outside = datafit.design.rmatvec(datafit.weights * dual) - design.rmatvec(weights * in_band(dual))
    few = Datafit(datafit.family, design, in_band(datafit.y), weights, datafit.offset)
    reduced = dataclasses.replace(objective, datafit=few)
    outcome = solve_by_interior_point(reduced, smoothed.coef, null, limits, outside=outside)

    eta = datafit.eta(outcome.coef)
    loss = datafit.each("loss", eta)
    far = distance >= xp.expand_dims(-nearness.min(1), axis)
    value = (datafit.weights * loss).sum(axis) + objective.penalty(objective.standard(outcome.coef))
    crossed = far & (dual * (datafit.y - eta) < 0)
    unforeseen = xp.where(crossed, datafit.weights * xp.abs(datafit.y - eta), 0).sum(axis)
    # An outlier's loss must not hide a row that has crossed.
    typical = (datafit.weights * xp.minimum(loss, xp.expand_dims(null.spread, axis))).sum(axis)
    return outcome._replace(
        objective=value,
        converged=outcome.converged & (unforeseen <= 16 * xp.finfo(value.dtype).eps * typical),
        n_steps=smoothed.n_steps + outcome.n_steps,
    )


@pytree
class _Smoothed(Family):
    """The pinball loss under Epanechnikov's kernel, whose half-width is kept covering a `fraction` of the rows."""

    tau: Array
    fraction: Array
    nuisance: Array
    link = "identity"
    links: ClassVar = {"identity": ANY}

    def loss(self, eta: Array, y: Array) -> Array:
        raise NotImplementedError("only its slopes are used")

    def slope(self, eta: Array, y: Array) -> Array:
        u = xp.clip((eta - y) * (1 / self.nuisance), -1, 1)
        return u * (0.75 - 0.25 * u * u) + (0.5 - self.tau)

    def curvature(self, eta: Array, y: Array) -> Array:
        # The floor keeps a column that has no row in the band, such as a rare dummy, from stepping far past its rows.
        size = xp.abs(eta - y) * (1 / self.nuisance)
        floor = FAR_CURVATURE * xp.abs((eta >= y).astype(y.dtype) - self.tau) / (1 + size)
        return xp.maximum(0.75 * (1 - size * size), floor) * (1 / self.nuisance)

    @property
    def estimates(self) -> bool:
        return True

    def estimate(self, average: Average) -> Array:
        """A width that nearly serves is left alone, or the objective would never hold still."""

        def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            width, _, count = state
            covered = average(lambda eta, y: (xp.abs(eta - y) < width).astype(eta.dtype))
            factor = xp.clip(self.fraction / covered, 1 / 16, 4)
            error = xp.maximum(factor, 1 / factor)
            return xp.where(error > 1.4, width * factor, width), (error > 3).any(), count + 1

        state = (self.nuisance, xp.asarray(True), xp.int32(0))
        return xp.while_loop(lambda state: state[1] & (state[2] < 4), advance, state)[0]


class _UntilNear(NamedTuple):
    """A Newton stepper that measures its steps against the band, whose half-width times `fraction` is `width`."""

    newton: NewtonStepper
    fraction: Array

    def first_model(self, start: Array) -> tuple[tuple[Inverse, Array, Array], bool]:
        return (self.newton.first_model(start)[0], start[0], start[0]), True

    def build(self, model: tuple[Inverse, Array, Array], point: Point) -> tuple[Inverse, Array, Array]:
        return self.newton.build(model[0], point), *model[1:]

    def propose(self, model: tuple[Inverse, Array, Array], point: Point) -> Proposal:
        assert point.nuisance is not None
        step, curvature, inverse = self.newton.propose(model[0], point)
        return Proposal(step, curvature, (inverse, curvature, point.nuisance * self.fraction))

    def judge(self, model: tuple[Inverse, Array, Array], size: Array, rate: Array, tol: Array) -> Verdict:
        inverse, curvature, width = model
        error = xp.where(2 * curvature <= NEAR_ENOUGH**2 * width, xp.zeros_like(size), xp.inf)
        return Verdict(error, error, xp.full(size.shape, True), inverse.condition)


def _smooth(objective: Objective, datafit32: Datafit, start: Array, null: NullModel, limits: Limits) -> Outcome:
    box, k, n = datafit32.family.box, len(start), datafit32.y.shape[datafit32.design.row_axis]
    assert box is not None
    fraction = xp.clip(1.5 * xp.minimum(box.high, -box.low), 2.5 * k / n, band_size(n, k) / n)
    width = xp.broadcast_to(null.spread.astype(fraction.dtype) * fraction, start.shape[1:])
    datafit = datafit32.replace(family=_Smoothed(box.high, fraction, width))
    stepper = _UntilNear(NewtonStepper(objective, datafit), fraction.astype(start.dtype))
    limits = Limits(limits.tol, xp.minimum(limits.max_steps, MAX_SMOOTHING_STEPS), math.inf)
    # This fit is only a start, so no row's shift need be small.
    smoothed = dataclasses.replace(objective, datafit=datafit, row_length=0.0)
    return minimise(smoothed, stepper, start, null, limits, datafit, valued=False)
