"""A fitted model with one more column, for each of a tile of candidates (n, B), in which NaN is missing.

The design is never stacked: the fit's columns are shared, in a basis that is orthonormal under its working weights.
Whatever is out of the ordinary comes back as `NOT_CONVERGED`.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float, Int
from jaxreg.design import ExtendedDesign, SharedDesign
from jaxreg.linalg.blocks import Block, count_blocks, sum_blocks
from jaxreg.linalg.inverse import inverse_factor, with_unit_diagonal
from jaxreg.linalg.products import apply, matmul, total
from jaxreg.models.families.base import GLM
from jaxreg.models.families.evaluation import evaluate
from jaxreg.solvers import exponents
from jaxreg.solvers.methods.newton import Limits, Outcome, minimise
from jaxreg.solvers.methods.newton_step import NewtonStepper, Reuse
from jaxreg.solvers.objective.datafit import Datafit
from jaxreg.solvers.objective.loading import load_datafit
from jaxreg.solvers.objective.null_model import NullModel
from jaxreg.solvers.objective.penalised import Objective
from jaxreg.solvers.problem import Problem, Status

MAX_STEPS = 25
MAX_FIRTH_STEPS = 200
MAX_SHIFT = 0.01  # in the linear predictor, relative to the working residuals
MAX_FIRST_STEP = 1.0  # in the linear predictor. It is taken without a line search
MAX_FLOAT32_CONDITION = 4
RIGID = 1e14  # a ridge term that holds a coefficient at 0


class Base(NamedTuple):
    """The fit without a candidate. A row that does not count has zeros throughout."""

    problem: Problem  # whose offset is the fit's linear predictor, and whose start has room for the candidate
    design: SharedDesign  # orthonormal under `norm_weights`
    design32: SharedDesign | None  # in float32
    weighted: Float[Array, "k+1 n"]  # its columns and the residuals, times `norm_weights`
    longest: Float[Array, ""]  # of its rows' squared lengths
    dropped: Bool[Array, "k 1"]  # its columns of zeros
    norm_weights: Float[Array, "n 1"]  # the working weights, over their total
    residuals: Float[Array, "n 1"]  # the working ones
    counts: Float[Array, "n 1"]  # how many observations each row stands for
    information: Float[Array, ""]  # the total of the working weights
    dispersed: Bool[Array, ""]  # whether the dispersion is estimated
    anchors: Int[Array, "3"] | None  # rows that count, if a candidate may be measured from its median on them


class Added(NamedTuple):
    """At dispersion 1, the variance of `coef` is `1 / precision`. The precision is 0 if it is not determined."""

    coef: Float[Array, " B"]
    precision: Float[Array, " B"]
    squares: Float[Array, " B"]  # of the Pearson residuals
    gain: Float[Array, " B"]  # for an "lr" test, the fall in deviance, with the sign of the effect
    n_rows: Float[Array, " B"]
    status: Int[Array, " B"]


def project(candidates: Float[Array, "n B"], base: Base) -> Added:
    """Regress the working residuals, which is the exact fit for least squares and the score test for any other."""
    (n, width), k = candidates.shape, base.design.n_columns
    dtype, weighted = base.norm_weights.dtype, base.weighted
    anchor = _anchor(base, candidates)

    def whole() -> tuple[Array, ...]:
        def term(block: Block) -> tuple[Array, Array]:
            own = block.once(block.of(candidates, 0).astype(dtype) - anchor)
            return matmul(block.of(weighted, 1), own), matmul(block.of(base.norm_weights, 0).T, own * own)[0]

        products, size = sum_blocks(term, n, count_blocks(n, width))
        ones, left = xp.ones_like(size), size - xp.square(products[:k]).sum(0)
        return size, left, products[k], matmul(weighted[k], base.residuals[:, 0]) * ones, base.counts.sum() * ones

    def with_gaps() -> tuple[Array, ...]:
        shared = SharedDesign.for_many(xp.hstack([base.design.rows, base.residuals]), pairs=False)

        def term(block: Block) -> tuple[Array, Array]:
            counts = block.once(block.of(base.counts, 0))
            own, seen = _observed(block.of(candidates, 0), anchor, counts)
            gram = ExtendedDesign(shared.block(block), own).gram(block.of(base.norm_weights, 0) * seen)
            return gram, matmul(counts.T, seen)[0]

        gram, n_rows = sum_blocks(term, n, count_blocks(n, width))
        factor = inverse_factor(with_unit_diagonal(gram[:k, :k]))
        residuals, own = (apply(factor.swapaxes(0, 1), gram[:k, j]) for j in (k, k + 1))
        reliable = xp.abs(factor).max((0, 1)) < xp.finfo(dtype).eps ** exponents.MAX_GAP_FACTOR
        if not base.problem.family.quadratic:  # the working weights hold only if the gaps hardly move the null fit
            reliable = reliable & (xp.square(residuals).sum(0) <= MAX_SHIFT**2 * gram[k, k])
        size = xp.where(reliable, gram[-1, -1], xp.nan)
        pairs = ((-1, -1, own, own), (k, -1, residuals, own), (k, k, residuals, residuals))
        return size, *(gram[i, j] - (a * b).sum(0) for i, j, a, b in pairs), n_rows

    floating = xp.issubdtype(candidates.dtype, xp.floating)
    sums = xp.cond(xp.isnan(candidates).any(), with_gaps, whole) if floating else whole()
    size, left, product, squares, n_rows = sums
    coef, least = product / left, float(xp.finfo(dtype).eps) ** exponents.MIN_UNEXPLAINED
    unexplained = squares - coef * product
    settled = (left > least * size) & (unexplained > least * squares) & (size > xp.finfo(dtype).tiny ** 0.5)
    absent = (size == 0) & (n_rows > 0)
    status = xp.where(settled | absent, Status.OK.value, Status.NOT_CONVERGED.value).astype(xp.int32)
    precision, scale = xp.where(absent, 0, left), base.information
    return Added(coef, precision * scale, unexplained * scale, xp.zeros_like(coef), n_rows, status)


def refit(candidates: Float[Array, "n B"], base: Base, *, test: str) -> Added:
    """Fit by Newton's method with the candidate, or for "score" without it on its rows, or for "lr" both ways."""
    problem, dtype = base.problem, base.norm_weights.dtype
    if xp.eager:  # Its products are laid out by columns, and mixing the two orders is slow.
        candidates = np.asfortranarray(candidates)
    own, seen = _observed(candidates, _anchor(base, candidates), base.counts)
    datafit = load_datafit(problem, base.design)

    # Made orthonormal to the other columns, the candidate leaves the Hessian near a multiple of the identity.
    products = matmul(base.weighted, own)
    own = own - base.design.matvec(products[:-1])
    left = matmul(base.norm_weights.T, own * own)[0]
    size = left + xp.square(products[:-1]).sum(0)

    way, kept = xp.zeros_like(size), seen
    may_separate = not (problem.firth or test == "score")
    if may_separate and (outward := evaluate(problem.family.along(0), "outward", datafit.y)) is not None:
        way, rest = _separation(candidates.astype(dtype), seen, outward, size)
        kept = rest if test == "lr" else seen  # only that test needs the limit, and shared weights are faster

    eps = float(xp.finfo(dtype).eps)
    idle = left <= eps**exponents.COLLINEAR_CANDIDATE * size
    absent = idle | (way != 0)
    unit = xp.where(absent, 0, xp.rsqrt(left))
    own = own * unit[None]
    datafit = datafit.replace(design=ExtendedDesign(base.design, own))
    reach = xp.abs(own.astype(xp.float32)).max(0).astype(dtype)
    lengths = xp.sqrt(base.longest + reach * reach)
    last = xp.arange(problem.n_coef)[:, None] == problem.n_coef - 1
    pinned = last & absent[None] | xp.pad(base.dropped, ((0, 1), (0, 0)))
    first_step = xp.clip(products[-1] * unit, -MAX_FIRST_STEP / reach, MAX_FIRST_STEP / reach)

    def fit(restricted: Array) -> Outcome:
        data = datafit.replace(weights=datafit.weights * (seen if kept is seen else xp.where(restricted, seen, kept)))
        ridge = xp.where(last & restricted, RIGID, 0).astype(dtype) if test != "wald" else None
        objective = Objective(problem, data, None, ridge, pinned=pinned, row_length=lengths)
        start = xp.where(last & ~restricted, first_step[None], 0)
        return _minimise(base, objective, start, lengths, valued=test == "lr")

    if test == "lr":  # as two turns of a loop, the two fits compile once
        both = xp.map(fit, xp.array([True, False]))
        outcome = jax.tree.map(lambda part: part[1], both)._replace(converged=both.converged.all(0))
        gain = 2 * problem.weights.sum() * xp.maximum(both.objective[0] - both.objective[1], 0)
    else:
        outcome, gain = fit(xp.asarray(test == "score")), xp.zeros_like(size)

    coef, precision, squares = _measure(base, datafit, problem.weights.T * kept, outcome, left, test)
    distinct = (left > eps**exponents.DISTINCT_CANDIDATE * size) & (size > xp.finfo(dtype).tiny ** 0.5)
    n_rows = matmul(base.counts[:, 0], seen) + xp.zeros_like(size)
    settled = outcome.converged & (absent | distinct & (precision > 0))
    status = xp.where(way != 0, Status.SEPARATED.value, Status.OK.value)
    status = xp.where(settled, status, Status.NOT_CONVERGED.value)
    invalid = (n_rows == 0) | (xp.isinf(candidates.astype(dtype)) & (base.counts > 0)).any(0)
    status = xp.where(invalid, Status.INVALID_INPUT.value, status).astype(xp.int32)
    gain = xp.where(idle, xp.nan, gain * xp.where(way != 0, way, xp.sign(outcome.coef[-1])))
    return Added(coef, xp.where(absent, 0, precision), squares, gain, n_rows, status)


def _separation(candidates: Array, seen: Array, outward: Array, size: Array) -> tuple[Array, Array]:
    """A candidate that is 0 but on rows that it can push outward proves separation; its limit is the fit to the rest.

    Returns the way in which each runs off, or 0; and the rows that its fit keeps.
    """
    signs = xp.weighted(seen, xp.sign(candidates))
    carriers, agreeing = total(signs * signs, 0), matmul(outward[:, 0], signs)
    way = xp.where((xp.abs(agreeing) == carriers) & (size > 0) & (size < xp.inf), xp.sign(agreeing), 0)
    return way, seen if xp.surely(way == 0) else xp.where(way[None] * signs == 0, seen, 0)


def _measure(base: Base, datafit: Datafit, weights: Array, fit: Outcome, left: Array, test: str) -> tuple[Array, ...]:
    """Return the `coef`, `precision` and `squares` of `Added`, for candidates divided by the root of `left`."""
    family, dtype = base.problem.family.along(0), weights.dtype
    assert isinstance(family, GLM)
    assert isinstance(datafit.design, ExtendedDesign)
    eta, own = datafit.eta(fit.coef), datafit.design.own
    working = weights * evaluate(family, "information", eta)
    design32 = base.design32 or base.design
    # The candidate is nearly orthogonal to the other columns, so their own Hessian's rounding hardly reaches its error.
    corner = xp.cond(
        (fit.condition <= MAX_FLOAT32_CONDITION).all(),
        lambda: design32.gram(working.astype(design32.rows.dtype)).astype(dtype),
        lambda: base.design.gram(working),
    )
    edge = datafit.design.rmatvec(working * own)
    factor = inverse_factor(with_unit_diagonal(corner))
    precision = (edge[-1] - xp.square(apply(factor.swapaxes(0, 1), edge[:-1])).sum(0)) * left

    def pearson() -> Array:
        mean = evaluate(family, "mean", eta)
        variance = xp.maximum(family.unit_variance(mean), xp.finfo(dtype).tiny)
        return total(weights * xp.square(datafit.y - mean) / variance, 0)

    squares = xp.cond(base.dispersed, pearson, lambda: xp.zeros_like(left))
    if test != "score":
        return fit.coef[-1] * xp.rsqrt(left), precision, squares
    coef = -total(weights * own * datafit.each("slope", eta), 0) * xp.sqrt(left) / precision
    return coef, precision, squares - coef * coef * precision


def _minimise(base: Base, objective: Objective, start: Array, lengths: Array, *, valued: bool) -> Outcome:
    problem, datafit, zeros = base.problem, objective.datafit, xp.zeros_like(lengths)
    assert isinstance(datafit.design, ExtendedDesign)
    shared, own = base.design32, datafit.design.own
    datafit32 = shared and datafit.in_float32(ExtendedDesign(shared, own.astype(xp.float32)))
    if problem.family.steady and not problem.firth:
        stepper = NewtonStepper(objective, datafit32 or datafit, Reuse(lengths, None, zeros))
    else:
        stepper = NewtonStepper(objective, datafit32 or datafit, thrifty=True)
    spread = zeros + xp.sqrt((base.norm_weights * xp.square(base.residuals)).sum())
    max_steps = xp.minimum(problem.max_steps[0], MAX_FIRTH_STEPS if problem.firth else MAX_STEPS)
    eps = float(xp.finfo((datafit32 or datafit).y.dtype).eps)
    limits = Limits(problem.tolerance, max_steps, eps**exponents.MAX_CONDITION)
    null = NullModel.plain(zeros, zeros, spread, spread)
    return minimise(objective, stepper, start, null, limits, datafit32, valued=valued)


def _anchor(base: Base, candidates: Float[Array, "n B"]) -> Float[Array, "1 #B"]:
    """Return the middle of three values. From it a constant candidate is all zeros, and sums seldom cancel."""
    if base.anchors is None:
        return xp.zeros((1, 1), base.norm_weights.dtype)
    first, second, third = candidates[base.anchors].astype(base.norm_weights.dtype)
    middle = xp.fmax(xp.fmin(first, second), xp.fmin(xp.fmax(first, second), third))
    return xp.where(xp.isnan(middle), 0, middle)[None]


def _observed(candidates: Array, anchor: Array, counts: Array) -> tuple[Array, Array]:
    """Zero the candidates on the rows that they lack or that do not count. Also return 1 for each other row."""
    seen = (counts > 0) & (~xp.isnan(candidates) if xp.issubdtype(candidates.dtype, xp.floating) else True)
    if xp.surely(seen):
        return candidates.astype(anchor.dtype) - anchor, xp.ones_like(counts)
    return xp.where(seen, candidates.astype(anchor.dtype) - anchor, 0), seen.astype(anchor.dtype)
