"""Preconditioned designs for the batched route: standardised, and where the penalty allows it, whitened."""

from typing import NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float
from jaxreg.design import Design, OwnDesigns, SharedDesign, StandardisedDesign
from jaxreg.design.scaling import Scaling, column_stats, for_each_class, standardise
from jaxreg.linalg.products import matmul
from jaxreg.models.families.evaluation import evaluate
from jaxreg.solvers import plan
from jaxreg.solvers.aliases import Aliases
from jaxreg.solvers.objective.penalised import standard_penalties
from jaxreg.solvers.problem import Problem

MAX_STANDARD_VALUE = 1e8
MAX_WHITENING_ROUNDS = 3


class Rotation(NamedTuple):
    """The maps between standard coefficients and those of whitened columns."""

    to_standard: SharedDesign
    from_standard: Float[Array, "k k"]
    amplification: Float[Array, ""]  # of rounding errors
    curvature: Float[Array, "1"] | None  # if a multiple of the identity is a fair Hessian: that at the start, or else 0


class Preconditioned(NamedTuple):
    scaling: Scaling
    norm_weights: Array  # the row weights that the scaling is for
    design: Design
    design32: Design | None
    row_length: Float[Array, "#B"]  # the longest
    blanked: Bool[Array, "n 1"] | None = None  # rows that were zeroed, and that no member may weight
    # The standard columns and their squares give each member's own spread. A sparse column keeps its zeros,
    # so that a member which weights none of its other values can tell.
    powers: Float[Array, "2*k n"] | None = None
    sparse: Bool[Array, "k 1"] | None = None
    rotation: Rotation | None = None
    aliases: Aliases | None = None


def precondition_each(problem: Problem) -> Preconditioned:
    """Standardise each member's design by its own weights."""
    norm_weights = problem.weights / problem.weights.sum(1, keepdims=True)
    if plan.is_read_in_blocks(problem):
        design, scaling, row_length = StandardisedDesign.of(problem.X[0], norm_weights.T, problem.intercept)
        return Preconditioned(scaling, norm_weights.T, design, None, row_length)
    columns, scaling = standardise(problem.expanded(), norm_weights, problem.intercept)
    own = OwnDesigns(columns)
    staged = plan.starts_in_float32(problem, alone=problem.size == 1)
    design32 = OwnDesigns(columns.astype(xp.float32)) if staged else None
    row_length = (design32 or own).row_lengths().max(1).astype(columns.dtype)
    return Preconditioned(scaling, norm_weights, own, design32 and design32.with_pairs(), row_length)


def precondition_shared(problem: Problem, pooled: Array, aliases: Aliases | None = None) -> Preconditioned:
    """Precondition the one design of members whose weights are typically `pooled` (n, 1).

    This runs once for a batch, and so for host data on NumPy, whichever executor solves the tiles.
    """
    rows = problem.design()[0].T
    norm_weights = xp.where(xp.isfinite(rows).all(1, keepdims=True), pooled, 0)
    norm_weights = norm_weights / norm_weights.sum()
    scaling = column_stats(rows, norm_weights, problem.intercept)

    # Beyond the pooled rows, a column may not be constant or aliased after all, or may be enormous.
    odd = scaling.constant.T & (rows != rows[xp.argmax(norm_weights)][None])
    sparse = xp.broadcast_to(norm_weights, rows.shape).sum(0, keepdims=True, where=rows == 0) > 0.5
    zeros = xp.where(sparse, scaling.rows(xp.zeros_like(sparse, rows.dtype)), 0)
    rows = scaling.rows(rows)
    blanked = xp.any(odd | ~((rows < MAX_STANDARD_VALUE) & (rows > -MAX_STANDARD_VALUE)), 1, keepdims=True)
    if aliases is not None:
        blanked = blanked | ((norm_weights == 0) & (xp.abs(matmul(rows, aliases.basis)) > 1e-12)).any(1, keepdims=True)
    rows = rows if xp.surely(~blanked) else xp.where(blanked, 0, rows)

    needs_spread = problem.standardize and any(part is not None for part in (problem.l1, problem.l2, aliases))
    powers = xp.concatenate([moved := (rows - zeros).T, moved * moved]) if needs_spread else None
    rotation = None
    if not problem.proximal:
        rows, rotation = _rotate(problem, rows, norm_weights, scaling, aliases)

    own_hessians = plan.takes_own_hessians(problem)
    exact = SharedDesign.for_many(rows, pairs=own_hessians and not plan.starts_in_float32(problem))
    design32 = None
    if plan.starts_in_float32(problem):
        design32 = SharedDesign.for_many(rows.astype(xp.float32), pairs=own_hessians)
    row_length = xp.sqrt(xp.square(rows).sum(1).max(keepdims=True))
    return Preconditioned(
        scaling, norm_weights, exact, design32, row_length, blanked, powers, sparse.T, rotation, aliases
    )


def _rotate(
    problem: Problem, rows: Array, norm_weights: Array, scaling: Scaling, aliases: Aliases | None
) -> tuple[Array, Rotation]:
    _, ridge = standard_penalties(problem, scaling, scaling.spread)
    curvature, absent = None, scaling.constant
    if problem.family.steady and ridge is None:
        norm_weights, curvature = _working_weights(problem, rows, scaling, norm_weights)
    if aliases is not None:
        rows, absent = xp.where(aliases.dropped.T, 0, rows), absent | aliases.dropped

    diagonal = xp.zeros_like(scaling.scale) if ridge is None else ridge[: len(absent)].min(1, keepdims=True)
    rows, to_standard, from_standard = _whiten(rows, norm_weights, xp.where(absent, 1, diagonal))
    if aliases is not None:
        from_standard = matmul(from_standard, aliases.without_dropped())
    # Where a column's spread is small beside its mean, its rounding is large beside its spread.
    amplification = xp.abs((1 + 1e-4 * xp.abs(scaling.centre) / scaling.scale) * to_standard).max()
    n_classes = problem.family.n_predictors
    from_standard = for_each_class(from_standard, n_classes)
    rotation = SharedDesign.for_many(for_each_class(to_standard, n_classes), pairs=ridge is not None)
    return rows, Rotation(rotation, from_standard, amplification, curvature)


def _working_weights(problem: Problem, rows: Array, scaling: Scaling, norm_weights: Array) -> tuple[Array, Array]:
    """Return the normalised IRLS weights at the first member's start, and their total, which is 0 if it is cold."""
    eta = (rows * scaling.from_user(problem.start[:1].T).T).sum(1, keepdims=True) + problem.offset[:1].T
    curvature, _ = evaluate(problem.select(slice(1)).family.along(0), "null_curvature", eta)
    working = xp.where(norm_weights == 0, 0, norm_weights * curvature)
    level = working.sum(0)
    warm = (level > 0) & (level < xp.inf)
    return xp.where(warm[None], working / level[None], norm_weights), xp.where(warm, level, 0)


def _whiten(rows: Array, norm_weights: Array, ridge: Array) -> tuple[Array, Array, Array]:
    """Return orthonormal columns, which leave every member a Hessian that float32 can handle, and the two maps.

    This is shifted Cholesky QR, repeated until it holds. It keeps the intercept as the first coordinate.
    """
    n, k = rows.shape
    identity = xp.eye(k, dtype=rows.dtype)
    shift = 4 * (k + n**0.5) * float(xp.finfo(rows.dtype).eps)

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        whitened, to_standard, from_standard, _, count = state
        gram = matmul(whitened.T * norm_weights.T, whitened)
        gram = gram + matmul(to_standard.T * xp.maximum(ridge.T, 0), to_standard)
        gram = xp.where(xp.isfinite(gram).all(), gram, 0)
        factor = xp.cholesky(gram + shift * identity * xp.maximum(gram, 1)).T
        inverse = xp.invert_lower(factor.T).T
        to_standard = matmul(to_standard, inverse)
        again = shift * xp.square(inverse).max() > 1e-3
        return matmul(rows, to_standard), to_standard, matmul(factor, from_standard), again, count + 1

    state = (rows, identity, identity, xp.asarray(True), xp.int32(0))
    return xp.while_loop(lambda state: state[3] & (state[4] < MAX_WHITENING_ROUNDS), improve, state)[:3]
