"""Newton steps for a smooth objective, which for a GLM are those of IRLS.

A Hessian costs several passes over the data, so for a `steady` family it is kept for as long as it serves. That
is safe because moving eta by `d` then changes a row's curvature by a factor of at most `exp(d)`.
"""

from typing import NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float
from jaxreg.design.scaling import shift_intercept
from jaxreg.linalg.products import apply, total
from jaxreg.solvers.methods.newton import SMALL_STEP, Point, Proposal, Verdict
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.penalised import Objective
from jaxreg.solvers.precision import RATE_SAFETY

MAX_DRIFT = 5.0  # in eta. Without it, a long step into the flat tail of separated data would pass for convergence
RATE_PER_COLUMN = 0.005  # a new Hessian pays if the kept one converges more slowly than this, times k
MAX_OPTIMISM = 50  # The rate of convergence that was seen is never believed to beat the proven one by more than this.


class Inverse(NamedTuple):
    matrix: Float[Array, "k k B"]
    condition: Float[Array, " B"]
    drift: Float[Array, " B"]  # how far the coefficients will be, after this step, from where the Hessian was taken
    lag: Float[Array, " B"]  # the same, halfway through the step
    sensitivity: Float[Array, " B"]  # the rate of convergence that was seen, for each unit of lag


class Reuse(NamedTuple):
    """What is known that saves taking Hessians."""

    row_length: Float[Array, "#B"]  # a bound on the design's row norms
    guess: Float[Array, " B"] | None  # a multiple of the identity that will do for the first step
    skew: Float[Array, " B"]  # for a start at the null model, the curvature's derivative over its square; otherwise 0


class NewtonStepper(NamedTuple):
    objective: Objective
    datafit: Datafit  # that Hessians are taken from, which may be the float32 copy
    reuse: Reuse | None = None
    thrifty: bool = False  # without `reuse`: whether to keep a Hessian over small steps that are shrinking fast
    reach: float | None = None  # the longest step
    joint: bool = False  # whether steps allow for how a number that the family estimates will follow them

    def first_model(self, start: Array) -> tuple[Inverse, bool]:
        ones = xp.ones_like(start[0])
        guess = self.reuse and self.reuse.guess
        matrix = xp.eye(len(start), dtype=ones.dtype)[..., None] / (ones if guess is None else guess * ones)[None, None]
        return Inverse(matrix.astype(self.datafit.y.dtype), ones, *[xp.inf * ones] * 3), guess is None

    def build(self, model: Inverse, point: Point) -> Inverse:
        matrix, condition = self.objective.invert_hessian(self.datafit.given(point.nuisance), point.coef)
        return model._replace(matrix=matrix, condition=condition, drift=xp.zeros_like(model.drift))

    def propose(self, model: Inverse, point: Point) -> Proposal:
        objective = self.objective
        gradient = point.gradient + objective.ridge_gradient(point.standard)
        step = -apply(model.matrix, gradient)
        if self.joint:
            step = self._on_the_profile(model.matrix, point, step)
        if self.reach is not None:
            step = step * xp.minimum(self.reach / xp.linalg.norm(step, axis=0, keepdims=True), 1)
        curvature = -total(gradient * step, 0)  # a plain sum would work the step out again, one number at a time
        if self.reuse is None:
            return Proposal(step, curvature, model)

        # From the null model, Newton's step gets the slopes about right, but ignores that spreading eta out
        # moves the mean. Correcting the intercept for that saves a step or two.
        if not xp.surely(~point.first):
            step = shift_intercept(step, xp.where(point.first, -self.reuse.skew * curvature / 2, 0))
        length, last_length = (xp.sqrt(xp.square(each).sum(0)) for each in (step, point.step))
        seen = xp.where(model.lag < xp.inf, length / last_length / model.lag, xp.inf)
        sensitivity = xp.where(model.sensitivity < xp.inf, xp.fmax(seen, model.sensitivity / 2), seen)
        model = Inverse(*model[:2], model.drift + length, model.drift + length / 2, sensitivity)
        return Proposal(step, curvature, model)

    def _on_the_profile(self, inverse: Array, point: Point, step: Array) -> Array:
        """The profile's Hessian is this one less a term of rank one, which Sherman and Morrison's formula takes in."""
        assert point.nuisance is not None
        coupling, curvature = self.datafit.given(point.nuisance).nuisance_hessian(point.coef)
        carried = apply(inverse, coupling)
        pivot = xp.maximum(curvature - (coupling * carried).sum(0), 1e-6 * curvature)
        correction = carried * ((coupling * step).sum(0) / pivot)[None]
        return step + xp.where(((point.nuisance > 0) & (pivot > 0))[None] & xp.isfinite(correction), correction, 0)

    def judge(self, model: Inverse, size: Array, rate: Array, tol: Array) -> Verdict:
        if self.reuse is None:
            # Firth's Hessian is only a stand-in, so a slow direction may hide behind a fast one.
            least = 15 if self.objective.problem.firth else 0.1
            error = size * xp.maximum(2 * rate / (1 - xp.minimum(rate, 0.9)), least)
            stale = (size > SMALL_STEP) | (rate > 0.3) | (not self.thrifty)
            return Verdict(error, size * rate * xp.maximum(2 * rate, 0.1), stale, model.condition)

        bound = self.reuse.row_length
        rounding = 16 * float(xp.finfo(self.datafit.y.dtype).eps) * model.condition
        likely = xp.fmin(model.sensitivity, bound / RATE_SAFETY**2)
        safe = xp.fmin(xp.maximum(RATE_SAFETY * model.sensitivity, bound / MAX_OPTIMISM), bound)
        holds = bound * model.drift <= MAX_DRIFT
        contraction = xp.minimum(safe * model.lag + rounding, 0.9)
        error = xp.where(holds, size * contraction / (1 - contraction), xp.inf)
        kept_rate = likely * model.drift + rounding
        outlook = xp.where(holds, size * (likely * model.lag + rounding) * (safe * model.drift + rounding), xp.inf)
        worst_rate = xp.maximum(kept_rate, xp.where(model.lag > model.drift / 1.5, rate, 0))
        slow = (worst_rate > min(RATE_PER_COLUMN * len(model.matrix), 0.4)) & (outlook * kept_rate > tol)
        # The kept Hessian may overstate a row's curvature, and so understate its shift, by the drift's exponential.
        return Verdict(error, outlook, ~holds | slow, model.condition, xp.exp(-bound * model.drift) / 2)
