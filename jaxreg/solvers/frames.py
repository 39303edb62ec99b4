"""Designs made ready for the quick path. When X is shared, that is done once for the whole batch."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg.linalg.inverse import cholesky_pair
from jaxreg.linalg.products import Design, OwnDesigns, SharedDesign, inner, matmul
from jaxreg.solvers.basis import Scaling, standardise
from jaxreg.solvers.objective import standard_penalties
from jaxreg.solvers.problem import Problem

MAX_STANDARD_VALUE = 1e8
MAX_WHITENING_ROUNDS = 3


class Frame(NamedTuple):
    scaling: Scaling
    share: Array  # the row weights that the scaling is for
    design: Design
    rough: Design | None  # in float32
    row_length: Array  # (B,), the longest
    blanked: Array | None = None  # (n, 1): rows that were zeroed, and that no member may weight
    powers: Array | None = None  # (2 k, n): standard columns and their squares, for each member's own spread
    rotation: SharedDesign | None = None
    from_standard: Array | None = None
    amplification: Array | float = 1.0
    curvature: Array | None = None  # if a multiple of the identity is a fair Hessian: that at the start, or else 0


def own_frame(problem: Problem) -> Frame:
    """Each member's design, standardised by its own weights."""
    share = problem.weights / problem.weights.sum(1, keepdims=True)
    absent = share[:, None] == 0
    columns = jnp.where(absent, 0, problem.design())
    scaling = standardise(OwnDesigns(columns), share, problem.intercept)
    columns = jnp.where(absent, 0, scaling.columns(columns))
    rough = OwnDesigns(columns.astype(jnp.float32)) if _starts_roughly(problem) else None
    return Frame(scaling, share, OwnDesigns(columns), rough, jnp.sqrt(jnp.square(columns).sum(1).max(1)))


def shared_frame(problem: Problem, pooled: Array) -> Frame:
    """The one design of members whose weights are typically `pooled` (1, n)."""
    columns = problem.design()
    finite = jnp.isfinite(columns[0]).all(0, keepdims=True)
    share = jnp.where(finite, pooled, 0)
    share /= share.sum()
    scaling = standardise(OwnDesigns(jnp.where(share[None] == 0, 0, columns)), share, problem.intercept)
    columns = scaling.columns(columns)[0]
    blanked = ~(jnp.abs(columns) < MAX_STANDARD_VALUE).all(0, keepdims=True)
    columns = jnp.where(blanked, 0, columns)

    rows, powers, whitening = columns.T, None, {}
    if problem.standardize and (problem.l1 is not None or problem.l2 is not None):
        powers = jnp.concatenate([columns, jnp.square(columns)])
    if not problem.proximal:
        _, ridge = standard_penalties(problem, scaling, scaling.spread)
        working, curvature = share, None
        if _starts_roughly(problem) and ridge is None:
            working, curvature = _working_weights(problem, columns, scaling, share)
        rows, to_standard, from_standard = _whiten(rows, working.T, None if ridge is None else ridge.min(1))
        # Where a column's spread is small beside its mean, its rounding is large beside its spread.
        coarseness = 1 + 1e-4 * jnp.abs(scaling.centre) / scaling.scale
        whitening = {
            "rotation": SharedDesign.for_many(to_standard, pairs=ridge is not None),
            "from_standard": from_standard,
            "curvature": curvature,
            "amplification": jnp.abs(coarseness * to_standard).max(),
        }

    pairs = not problem.proximal
    rough = SharedDesign.for_many(rows.astype(jnp.float32), pairs=pairs) if _starts_roughly(problem) else None
    exact = SharedDesign.for_many(rows, pairs=pairs and rough is None)
    row_length = jnp.sqrt(inner(rows, rows, 1).max(keepdims=True))
    return Frame(scaling, share.T, exact, rough, row_length, blanked.T, powers, **whitening)


def _working_weights(problem: Problem, columns: Array, scaling: Scaling, share: Array) -> tuple[Array, Array]:
    """The rows' shares in the Hessian at the first member's start, and its level; for a cold start, `share` and 0."""
    eta = matmul(scaling.from_user(problem.start[:1].T).T, columns) + problem.offset[:1]
    working = jnp.where(share == 0, 0, share * problem.family.curvature(eta, jnp.zeros_like(eta)))
    level = working.sum(1)
    warm = (level > 0) & (level < jnp.inf)
    return jnp.where(warm[None], working / level[None], share), jnp.where(warm, level, 0)


def _whiten(rows: Array, share: Array, ridge: Array | None) -> tuple[Array, Array, Array]:
    """Orthonormal columns, which leave every member a Hessian that float32 can handle; and the maps to and from.

    This is shifted Cholesky QR, repeated until it holds. LAPACK would be slower here, since its threads go on
    spinning for as long as a small batch takes.
    """
    identity = jnp.eye(rows.shape[1], dtype=rows.dtype)
    shift = 8 * len(identity) * jnp.finfo(rows.dtype).eps

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        whitened, to_standard, from_standard, _, count = state
        gram = SharedDesign(whitened).gram(share)
        if ridge is not None:
            gram += SharedDesign(to_standard).gram(ridge[:, None])
        factor, inverse = cholesky_pair(gram[..., 0] * (1 + shift * identity))
        to_standard = matmul(to_standard, inverse)
        again = shift * jnp.square(inverse).max() > 1e-3
        return matmul(rows, to_standard), to_standard, matmul(factor, from_standard), again, count + 1

    state = (rows, identity, identity, jnp.asarray(True), jnp.int32(0))
    return lax.while_loop(lambda state: state[3] & (state[4] < MAX_WHITENING_ROUNDS), improve, state)[:3]


def _starts_roughly(problem: Problem) -> bool:
    return problem.family.canonical and (problem.proximal or not problem.family.quadratic)
