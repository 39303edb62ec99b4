"""A piecewise linear or quadratic loss as a primal-dual pair, and its KKT system.

Each row has a dual value: the loss's slope in its residual, which lies in the family's `Box`. At the optimum

    X' (w dual) = ridge * coef,   residual = softness * dual + over - under,   over * headroom = under * legroom = 0,

where headroom and legroom are the dual's distances from the box's ends. Those products, weighted and summed, are
the duality gap. An L1 term is one more row for each coefficient. An estimated softness is the multiplier of the
constraint `mean(dual**2) <= 1`.
"""

from typing import NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float
from jaxreg.design import Design, HeldDesign, SharedDesign
from jaxreg.linalg.inverse import diagonal, identity_like, inverse_factor
from jaxreg.linalg.products import apply, total
from jaxreg.solvers.objective.penalised import Objective

DAMPING = 1e-14  # where the optimum is not unique the equations become singular; this holds the fit still there


class Program(NamedTuple):
    """Everything has the rows' layout, so that a number for each member has a row axis of length 1."""

    design: Design
    y: Array
    weights: Array
    low: Array
    high: Array
    soft: Array | None  # 1 on rows whose loss has a quadratic piece

    def total(self, values: Array) -> Array:
        return xp.expand_dims(total(self.weights * values, self.design.row_axis), self.design.row_axis)


class Iterate(NamedTuple):
    """An iterate, or a step from one."""

    coef: Float[Array, "k B"]
    residual: Array  # kept up step by step, so that ties stay consistent once the gap is below their rounding
    dual: Array
    headroom: Array
    legroom: Array
    over: Array
    under: Array
    softness: Array
    slack: Array  # in the constraint on an estimated softness; otherwise 0


class System:
    """The KKT system at one point, reduced to the coefficients and factorised."""

    def __init__(
        self, objective: Objective, program: Program, point: Iterate, gap: Array, outside: Array | None, exact: bool
    ) -> None:
        self.program, self.point, self.estimates = program, point, objective.datafit.family.estimates
        design, weights = program.design, program.weights
        give = point.over / point.headroom + point.under / point.legroom
        self.stiffness = xp.where(weights > 0, 1 / (give + point.softness * _or_zero(program.soft)), 0)

        matrix = design.gram(weights * self.stiffness)
        eps = float(xp.finfo(weights.dtype).eps)
        level, matrix = diagonal(matrix).max(0), objective.completed(matrix)
        # A penalty holds the fit itself, and may need every digit that QR can give.
        penalised = objective.l2 is not None or objective.l1 is not None
        damping = (DAMPING**1.5 if penalised else DAMPING) if exact else max(DAMPING, 8 * eps)
        # Where no row is yet on the fit, the stiffness that one would have at this gap sets the scale.
        scale = level if program.soft is not None else xp.maximum(level, 1e-2 / gap / weights.shape[design.row_axis])
        held = damping * scale[None]
        if exact:
            # A row on the fit is as stiff as the square of its weight, and the lightest must not be swamped.
            held = held * xp.maximum(xp.square(evenness(objective)), DAMPING)[None]
            held = xp.broadcast_to(held, (len(matrix), 1))
            self.factor = _factor_by_qr(objective, design, weights * self.stiffness, held)
        else:
            self.factor = inverse_factor(matrix + held[None] * identity_like(matrix))
        inverse = xp.square(self.factor).sum(0)
        self.condition = level * inverse.max(0)
        self.clouded = (damping > DAMPING) & (damping * self.condition > 0.2)

        self.force = design.rmatvec(weights * point.dual) + _or_zero(outside)
        self.force = self.force - objective.ridge_gradient(objective.standard(point.coef))
        self.imbalance = xp.abs(self.force).max(0)
        if self.estimates:  # the softness is one more coefficient, whose column is the dual
            assert program.soft is not None
            self.column = point.dual * program.soft
            coupling = design.rmatvec(weights * self.stiffness * self.column)
            self.carried = self._solve(coupling)
            pivot = program.total(self.stiffness * self.column**2) + point.slack / point.softness
            self.pivot = pivot - xp.expand_dims((coupling * self.carried).sum(0), design.row_axis)

    def step(self, over_goal: Array, under_goal: Array, softness_goal: Array) -> Iterate:
        """Return Newton's step to where each variable times its complement would meet these goals."""
        program, point, design = self.program, self.point, self.program.design
        over, under = over_goal / point.headroom, under_goal / point.legroom
        target = point.residual - over + under
        if program.soft is not None:
            target = target - point.softness * program.soft * point.dual
        force = self.force + design.rmatvec(program.weights * self.stiffness * target)
        coef = self._solve(force)
        softness, slack = xp.zeros_like(point.softness), xp.zeros_like(point.slack)
        if self.estimates:
            need = softness_goal / point.softness - 0.5
            need = need + program.total(self.column * (self.column / 2 + self.stiffness * target))
            softness = (need - xp.expand_dims((self.carried * force).sum(0), design.row_axis)) / self.pivot
            slack = (softness_goal - point.slack * softness) / point.softness - point.slack
            coef = coef - self.carried * softness.squeeze(design.row_axis)[None]
            target = target - self.column * softness
        residual = xp.where(program.weights > 0, -design.matvec(coef), 0)
        dual = self.stiffness * (target + residual)
        over = xp.where(program.weights > 0, over + point.over * (dual / point.headroom - 1), 0)
        under = xp.where(program.weights > 0, under - point.under * (dual / point.legroom + 1), 0)
        return Iterate(coef, residual, dual, -dual, dual, over, under, softness, slack)

    def _solve(self, right: Array) -> Array:
        return apply(self.factor, apply(self.factor.swapaxes(0, 1), right))


def _factor_by_qr(objective: Objective, design: Design, weights: Array, damping: Array) -> Array:
    assert isinstance(design, SharedDesign)
    held = damping if objective.pinned is None else xp.where(objective.pinned, 1, damping)
    blocks = [design.rows * xp.sqrt(weights), xp.diag(xp.sqrt(held[:, 0]))]
    identity = xp.eye(len(held), dtype=held.dtype)
    if objective.l2 is not None:
        blocks.append(xp.sqrt(objective.l2) * objective.standard(identity))
    return xp.invert_lower(xp.linalg.qr(xp.concatenate(blocks), mode="r").T)[..., None]


def evenness(objective: Objective) -> Float[Array, " B"]:
    """Return the least weight that counts over the greatest."""
    weights, axis = objective.datafit.weights, objective.datafit.design.row_axis
    return xp.where(weights > 0, weights, xp.inf).min(axis) / weights.max(axis)


def program_of(objective: Objective) -> Program:
    datafit, axis = objective.datafit, objective.datafit.design.row_axis
    box = datafit.family.along(axis).box
    assert box is not None
    assert isinstance(datafit.design, HeldDesign)
    soft = None if box.softness is None else xp.ones((1, 1), datafit.y.dtype)
    program = Program(datafit.design, datafit.y, datafit.weights, box.low, box.high, soft)
    if objective.l1 is None:
        return program._replace(design=datafit.design.with_pairs())

    def extend(data: Array, number: int) -> Array:
        data, extra = (xp.moveaxis(part, axis, 0) for part in (data, xp.full((1, 1), number, data.dtype)))
        data = xp.broadcast_to(data, (datafit.y.shape[axis], data.shape[1]))
        return xp.moveaxis(xp.concatenate([data, xp.broadcast_to(extra, (len(l1), data.shape[1]))]), 0, axis)

    # No column's gradient can exceed the box, so a stronger penalty than that would only slow the start.
    width = (box.high - box.low).squeeze(axis)
    l1 = xp.minimum(objective.l1 / width[None], 1e3)
    weights = xp.moveaxis(datafit.weights, axis, 0)
    members = max(l1.shape[1], weights.shape[1])
    weights = xp.concatenate([xp.broadcast_to(part, (len(part), members)) for part in (weights, l1)])
    is_data = extend(xp.ones((1, 1), datafit.y.dtype), 0)
    low, high = (
        xp.where(is_data > 0, end, sign * (box.high - box.low)) for end, sign in ((box.low, -1), (box.high, 1))
    )
    design = datafit.design.with_identity().with_pairs()
    soft = None if soft is None else is_data
    return Program(design, extend(datafit.y, 0), xp.moveaxis(weights, 0, axis), low, high, soft)


def _or_zero(array: Array | None) -> Array | int:
    return 0 if array is None else array
