"""Proof that one problem has no finite optimum: a direction that widens some margins and leaves all others alone.

A row's margin is its eta in the direction in which its loss keeps falling, or its own class's eta less another's.
The solver's iterates only suggest a direction. Whether it is a proof depends on the design and the response alone,
and is checked row by row against that row's own rounding, so no weight and no far-out value can decide it.
"""

from typing import NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float, Int
from jaxreg.design.scaling import column_stats, repeat_for_classes
from jaxreg.linalg.products import einsum, matmul
from jaxreg.models.families.evaluation import evaluate
from jaxreg.models.families.multinomial import indicators
from jaxreg.solvers import exponents
from jaxreg.solvers.geometry.rank import NullSpace
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.multinomial import MultinomialDatafit

SETTLED = 1e-3  # A step that moves a margin by no more than this leaves it where it is.
GONE = 15.0  # Newton's method no longer feels a margin as wide as this.
MAX_PROJECTIONS = 12


class Separation(NamedTuple):
    direction: Float[Array, "k 1"]  # in the user's units; zero if there is no proof
    settled: Bool[Array, ""]  # whether the other margins have converged, and so the finite coefficients too


class _RowMargins(NamedTuple):
    """A margin for each row. One whose loss has a finite minimum has an `outward` of 0, and must not move."""

    design: Float[Array, "n k"]
    counted: Bool[Array, "n 1"]
    outward: Float[Array, "n 1"]
    intercept: bool

    @property
    def open(self) -> Array:
        return self.counted & (self.outward != 0)

    def of(self, coef: Array) -> Array:
        return xp.where(self.outward < 0, -1, 1).astype(coef.dtype) * matmul(self.design, coef)

    def terms(self, coef: Array) -> Array:
        return matmul(xp.abs(self.design), xp.abs(coef))

    def project(self, witness: Array, rest: Array, free: Array) -> Array:
        space = NullSpace.of(self.design, _equal_weights(rest, witness), free, self.intercept)
        standard = space.scaling.from_user(witness)
        return xp.hstack([space.direction(standard), space.scaling.to_user(space.project(standard))])


class _ClassMargins(NamedTuple):
    """A margin for each class that a row does not have."""

    design: Float[Array, "n k"]
    datafit: MultinomialDatafit
    observed: Bool[Array, "classes n 1"]
    intercept: bool

    @property
    def counted(self) -> Array:
        return (self.datafit.weights[None] > 0) & ~self.observed

    @property
    def open(self) -> Array:
        return self.counted

    def of(self, coef: Array) -> Array:
        eta = self._matvec(self.design, coef)
        return xp.where(self.observed, eta, 0).sum(0, keepdims=True) - eta

    def terms(self, coef: Array) -> Array:
        sizes = self._matvec(xp.abs(self.design), xp.abs(coef))
        return xp.where(self.observed, sizes, 0).sum(0, keepdims=True) + sizes

    def project(self, witness: Array, rest: Array, free: Array) -> Array:
        norm_weights = _equal_weights(xp.any(rest, 0), witness)
        scaling = column_stats(self.design, norm_weights, self.intercept)
        columns = xp.where(norm_weights > 0, scaling.rows(self.design), 0)

        def factor(pair: Array) -> Array:
            """Return a triangle that stands for the rows that hold two classes together."""
            holding = (self.observed[pair] & rest[pair[::-1]]).any(0)
            return xp.linalg.qr(xp.where(holding, columns, 0), mode="r")

        pairs, incidence = self.datafit.pairs
        matrix = einsum("pc,pij->picj", incidence, xp.map(factor, pairs)).reshape(-1, len(witness))
        space = NullSpace.of(matrix, xp.full_like(matrix[:, :1], 1 / len(matrix)), free, False)
        raw = scaling.to_user(space.direction(space.scaling.from_user(scaling.from_user(witness))))
        centred = self.datafit.normalised(raw)
        sizes = xp.abs(centred) * repeat_for_classes(scaling.scale, len(witness))
        noise = xp.finfo(raw.dtype).eps ** exponents.ZERO_IN_DIRECTION * xp.abs(scaling.from_user(centred)).max()
        return xp.hstack([xp.where(sizes > noise, centred, 0), centred])

    def _matvec(self, design: Array, coef: Array) -> Array:
        return einsum("nj,cjb->cnb", design, coef.reshape(len(self.observed), design.shape[1], -1))


Margins = _RowMargins | _ClassMargins


class _Search(NamedTuple):
    witness: Float[Array, "k 1"]
    pushed: Array  # the margins that may widen
    direction: Float[Array, "k 1"]
    spare: Bool[Array, ""]  # whether the second witness is yet to be tried
    going: Bool[Array, ""]
    n_projections: Int[Array, ""]


def margins_of(design: Array, datafit: Datafit, intercept: bool) -> Margins | None:
    """Return the rows' margins, or None for a family that always has a finite optimum."""
    if isinstance(datafit, MultinomialDatafit):
        return _ClassMargins(design, datafit, indicators(datafit.y, datafit.family.n_predictors), intercept)
    outward = evaluate(datafit.family.along(0), "outward", datafit.y)
    return None if outward is None else _RowMargins(design, datafit.weights > 0, outward, intercept)


def find_separation(margins: Margins, coef: Array, step: Array, may_rise: Array, may_fall: Array) -> Separation:
    """Look for a proof near the last Newton `step`, and near `coef`. The masks (k, 1) say how coefficients may run off.

    A witness is projected so as to leave alone the margins that it does not widen. Any that the projection then
    fails to widen join those, until no more do.
    """
    eps = float(xp.finfo(coef.dtype).eps)
    moves, widths = margins.of(step), margins.of(coef)
    by_step = step, margins.open & ((moves > SETTLED) | (widths > GONE))
    by_coef = coef, margins.open & (widths > SETTLED)
    # If the fit itself has every row on its own side, it is the better witness.
    complete = (by_coef[1] == margins.counted).all() & (may_rise & may_fall).all()
    first, second = (
        [xp.where(complete, *parts) for parts in zip(*pair, strict=True)]
        for pair in ((by_coef, by_step), (by_step, by_coef))
    )

    def advance(last: _Search) -> _Search:
        free = xp.where(last.witness > 0, may_rise, xp.where(last.witness < 0, may_fall, may_rise & may_fall))
        # The projection with exact zeros in place of rounding errors, and without. Either may serve as the proof.
        both = margins.project(last.witness, margins.counted & ~last.pushed, free)
        gains, terms = margins.of(both), margins.terms(both)
        widened = last.pushed & (gains > SETTLED / 2 + 8 * eps * terms)
        unmoved = xp.abs(gains) <= (256 + len(margins.design) ** 0.5) * eps * terms
        holds = xp.where(last.pushed, widened, unmoved | ~margins.counted).reshape(-1, 2).all(0)
        holds = holds & xp.where(both > 0, may_rise, (both == 0) | may_fall).all(0)
        proven = holds.any() & last.pushed.any() & both[:, 0].any()

        pushed = widened[..., 1:]
        narrowing = pushed.any() & (pushed != last.pushed).any()
        return _Search(
            witness=xp.where(narrowing, last.witness, second[0]),
            pushed=xp.where(proven, last.pushed, xp.where(narrowing, pushed, second[1])),
            direction=xp.where(proven, both[:, :1], 0),
            spare=last.spare & narrowing,
            going=~proven & (narrowing | last.spare) & (last.n_projections < MAX_PROJECTIONS),
            n_projections=last.n_projections + 1,
        )

    start = _Search(first[0], first[1], xp.zeros_like(coef), xp.asarray(True), xp.asarray(True), xp.int32(1))
    end = xp.while_loop(lambda last: last.going, advance, start)
    return Separation(end.direction, ((xp.abs(moves) <= SETTLED) | end.pushed | ~margins.counted).all())


def _equal_weights(chosen: Array, like: Array) -> Array:
    return chosen.astype(like.dtype) / xp.maximum(chosen.sum(dtype=like.dtype), 1)
