"""Designs made ready for the quick path."""

from typing import NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array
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
    """Between standard coefficients and those of whitened columns."""

    to_standard: SharedDesign
    from_standard: Array
    amplification: Array  # of rounding errors
    curvature: Array | None  # if a multiple of the identity is a fair Hessian: that at the start, or else 0


class Preconditioned(NamedTuple):
    scaling: Scaling
    share: Array  # the row weights that the scaling is for
    design: Design
    rough: Design | None  # in float32
    row_length: Array  # (B,), the longest
    blanked: Array | None = None  # (n, 1): rows that were zeroed, and that no member may weight
    # (2 k, n): standard columns and their squares, for each member's own spread. A sparse column keeps its zeros,
    # so that a member which has lost all its other values can tell.
    powers: Array | None = None
    sparse: Array | None = None  # (k, 1)
    rotation: Rotation | None = None
    aliases: Aliases | None = None


def own_frame(problem: Problem) -> Preconditioned:
    """Each member's design, standardised by its own weights."""
    share = problem.weights / problem.weights.sum(1, keepdims=True)
    if plan.is_read_in_blocks(problem):
        design, scaling, row_length = StandardisedDesign.of(problem.X[0], share.T, problem.intercept)
        return Preconditioned(scaling, share.T, design, None, row_length)
    columns, scaling = standardise(problem.expanded(), share, problem.intercept)
    design = OwnDesigns(columns)
    rough = OwnDesigns(columns.astype(xp.float32)) if plan.starts_in_float32(problem, alone=problem.size == 1) else None
    row_length = (rough or design).row_lengths().max(1).astype(columns.dtype)
    return Preconditioned(scaling, share, design, rough and rough.with_pairs(), row_length)


def shared_frame(problem: Problem, pooled: Array, aliases: Aliases | None = None) -> Preconditioned:
    """The one design of members whose weights are typically `pooled` (n, 1).

    This runs once for a batch, and so for host data on NumPy, whichever executor solves the tiles.
    """
    rows = problem.design()[0].T
    share = xp.where(xp.isfinite(rows).all(1, keepdims=True), pooled, 0)
    share = share / share.sum()
    scaling = column_stats(rows, share, problem.intercept)

    # Beyond the pooled rows, a column may not be constant or aliased after all, or may be enormous.
    odd = scaling.constant.T & (rows != rows[xp.argmax(share)][None])
    sparse = xp.broadcast_to(share, rows.shape).sum(0, keepdims=True, where=rows == 0) > 0.5
    zeros = xp.where(sparse, scaling.rows(xp.zeros_like(sparse, rows.dtype)), 0)
    rows = scaling.rows(rows)
    blanked = (odd | ~((rows < MAX_STANDARD_VALUE) & (rows > -MAX_STANDARD_VALUE))).any(1, keepdims=True)
    if aliases is not None:
        blanked = blanked | ((share == 0) & (xp.abs(matmul(rows, aliases.basis)) > 1e-12)).any(1, keepdims=True)
    rows = rows if xp.surely(~blanked) else xp.where(blanked, 0, rows)

    needs_spread = problem.standardize and any(part is not None for part in (problem.l1, problem.l2, aliases))
    powers = xp.concatenate([moved := (rows - zeros).T, moved * moved]) if needs_spread else None
    rotation = None
    if not problem.proximal:
        rows, rotation = _rotate(problem, rows, share, scaling, aliases)

    own_hessians = plan.takes_own_hessians(problem)
    exact = SharedDesign.for_many(rows, pairs=own_hessians and not plan.starts_in_float32(problem))
    rough = None
    if plan.starts_in_float32(problem):
        rough = SharedDesign.for_many(rows.astype(xp.float32), pairs=own_hessians)
    row_length = xp.sqrt(xp.square(rows).sum(1).max(keepdims=True))
    return Preconditioned(scaling, share, exact, rough, row_length, blanked, powers, sparse.T, rotation, aliases)


def _rotate(
    problem: Problem, rows: Array, share: Array, scaling: Scaling, aliases: Aliases | None
) -> tuple[Array, Rotation]:
    _, ridge = standard_penalties(problem, scaling, scaling.spread)
    curvature, absent = None, scaling.constant
    if problem.family.steady and ridge is None:
        share, curvature = _working_weights(problem, rows, scaling, share)
    if aliases is not None:
        rows, absent = xp.where(aliases.dropped.T, 0, rows), absent | aliases.dropped

    diagonal = xp.zeros_like(scaling.scale) if ridge is None else ridge[: len(absent)].min(1, keepdims=True)
    rows, to_standard, from_standard = _whiten(rows, share, xp.where(absent, 1, diagonal))
    if aliases is not None:
        from_standard = matmul(from_standard, aliases.without_dropped())
    # Where a column's spread is small beside its mean, its rounding is large beside its spread.
    amplification = xp.abs((1 + 1e-4 * xp.abs(scaling.centre) / scaling.scale) * to_standard).max()
    n_classes = problem.family.n_predictors
    from_standard = for_each_class(from_standard, n_classes)
    to_standard = SharedDesign.for_many(for_each_class(to_standard, n_classes), pairs=ridge is not None)
    return rows, Rotation(to_standard, from_standard, amplification, curvature)


def _working_weights(problem: Problem, rows: Array, scaling: Scaling, share: Array) -> tuple[Array, Array]:
    """The rows' shares in the Hessian at the first member's start, and its level; for a cold start, `share` and 0."""
    eta = (rows * scaling.from_user(problem.start[:1].T).T).sum(1, keepdims=True) + problem.offset[:1].T
    curvature, _ = evaluate(problem.select(slice(1)).family.along(0), "null_curvature", eta)
    working = xp.where(share == 0, 0, share * curvature)
    level = working.sum(0)
    warm = (level > 0) & (level < xp.inf)
    return xp.where(warm[None], working / level[None], share), xp.where(warm, level, 0)


def _whiten(rows: Array, share: Array, ridge: Array) -> tuple[Array, Array, Array]:
    """Orthonormal columns, which leave every member a Hessian that float32 can handle; and the maps to and from.

    This is shifted Cholesky QR, repeated until it holds. It keeps the intercept as the first coordinate.
    """
    n, k = rows.shape
    identity = xp.eye(k, dtype=rows.dtype)
    shift = 4 * (k + n**0.5) * float(xp.finfo(rows.dtype).eps)

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        whitened, to_standard, from_standard, _, count = state
        gram = matmul(whitened.T * share.T, whitened) + matmul(to_standard.T * xp.maximum(ridge.T, 0), to_standard)
        gram = xp.where(xp.isfinite(gram).all(), gram, 0)
        factor = xp.cholesky(gram + shift * identity * xp.maximum(gram, 1)).T
        inverse = xp.invert_lower(factor.T).T
        to_standard = matmul(to_standard, inverse)
        again = shift * xp.square(inverse).max() > 1e-3
        return matmul(rows, to_standard), to_standard, matmul(factor, from_standard), again, count + 1

    state = (rows, identity, identity, xp.asarray(True), xp.int32(0))
    return xp.while_loop(lambda state: state[3] & (state[4] < MAX_WHITENING_ROUNDS), improve, state)[:3]
