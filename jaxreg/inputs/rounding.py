"""Columns that are collinear but for float32's rounding, such as a, b and a + b.

Solved in float64, that rounding would pass for data, and get huge coefficients. So such a column is replaced by the
combination that it was rounded from, and every solver and test then finds it collinear.
"""

import numpy as np

from jaxreg.arrays import Array, Bool, Float

ROUNDING = 4 * float(np.finfo(np.float32).eps)  # what a few float32 operations leave, relative to their terms
SUSPECT = 1e-9  # A column is looked at in full if, on a sample, others explain all but this share of its mean square.


def is_rounded(X: Float[Array, "... n p"]) -> Bool[Array, "... p"]:
    """Mark the columns that hold float32 values, whatever their dtype. Small integers are exact."""
    spare_bits = np.bitwise_or.reduce(np.asarray(X, float).view(np.int64), -2) & (2**29 - 1)
    if spare_bits.all():
        return spare_bits == 0
    return (spare_bits == 0) & (((np.rint(X) != X) | (np.abs(X, dtype=float) > 2**24)) & np.isfinite(X)).any(-2)


def null_tolerance(X: Array, dtype: np.dtype) -> float:
    """Return how far from orthogonal to a null vector an estimable row of X may be, relative to its terms."""
    rounded = isinstance(X, np.ndarray) and X.dtype.kind == "f" and is_rounded(X).any()
    return max(float(np.finfo(dtype).eps) ** 0.5, 4 * ROUNDING * bool(rounded))


def without_rounding(X: Float[Array, "#B n p"], weights: Float[Array, "#B n"], intercept: bool) -> Array:
    """Return X, or a copy in which such columns are exact on the rows that have weight."""
    _, n, p = X.shape
    some = slice(None, None, max(n // (2 * p + 16), 1))
    if X.dtype.kind != "f" or n <= p + intercept or not (rounded := is_rounded(X[0, some])).any():
        return X
    counted = np.broadcast_to(weights != 0 if len(X) > 1 else (weights != 0).any(0), X.shape[:2])
    sample = np.concatenate([np.ones_like(X[:, some, :intercept]), X[:, some, np.argsort(rounded)]], 2, dtype=float)
    sample = _unit_columns(np.where(counted[:, some, None] & np.isfinite(sample), sample, 0))[0]
    factor = np.linalg.cholesky(sample.mT @ sample + SUSPECT / 100 * np.eye(sample.shape[2]))
    pivots = factor.diagonal(0, 1, 2)[:, -rounded.sum() :]

    given = X
    for member in np.flatnonzero((pivots**2 < SUSPECT).any(1)):
        rows = counted[member] & np.isfinite(given[member]).all(1)
        for column, values in _combinations(np.asarray(given[member, rows], float), intercept).items():
            X = X.astype(float) if X is given else X
            X[member, rows, column] = values
    return X


def _combinations(X: Float[np.ndarray, "n p"], intercept: bool) -> dict[int, np.ndarray]:
    """Map each column that is a rounded combination of others to that combination."""
    from scipy import linalg  # slow to import, and seldom needed

    if len(X) <= X.shape[1] + intercept:
        return {}
    # Centring takes the intercept out, but a column's rounding still goes with the size that it had.
    columns = _unit_columns(X)[0]
    factor, order = linalg.qr(columns - intercept * columns.mean(0), mode="raw", pivoting=True)[1:]
    rank = np.count_nonzero(np.abs(factor.diagonal()) > 4 * ROUNDING)
    inverse = np.linalg.inv(factor[:rank, :rank])
    involved = np.abs(inverse @ factor[:rank, rank:]) > ROUNDING * np.linalg.norm(inverse, axis=1, keepdims=True)

    found = {}
    for column, others in zip(order[rank:], involved.T, strict=True):
        sources = X[:, order[:rank][others]]
        for terms in (sources, np.column_stack([sources, np.ones(len(X))]))[: 1 + intercept]:
            if (values := _combination(terms, X[:, column])) is not None:
                found[int(column)] = values
                break
    return found


def _combination(terms: Float[np.ndarray, "n m"], column: Float[np.ndarray, " n"]) -> np.ndarray | None:
    """Combine the `terms` to give the column within each row's own rounding, or return None."""
    size = np.abs(column)
    if not size.any():
        return None
    for _ in range(2):  # A far-out row has more rounding than the others, and must not be what decides.
        allowed = ROUNDING * (size + np.median(size[size > 0]))
        scaled, lengths = _unit_columns(terms / allowed[:, None])
        multipliers = np.linalg.lstsq(scaled, column / allowed)[0] / lengths[0]
        size = np.abs(terms) @ np.abs(multipliers) + np.abs(column)
    # A multiplier such as 1 is put back exactly, so that contrasts which are estimable are seen to be so.
    fraction, exponent = np.frexp(multipliers)
    simple = np.ldexp(np.round(fraction * 2**12), exponent - 12)
    values = terms @ np.where(np.abs(simple - multipliers) <= ROUNDING / 2 * np.abs(simple), simple, multipliers)
    return values if (np.abs(values - column) <= allowed).all() else None


def _unit_columns(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scale the columns to length 1, and also return the lengths that they had, or 1 for zeros."""
    reach = np.abs(X).max(-2, keepdims=True, initial=np.finfo(float).tiny)
    lengths = np.linalg.norm(X / reach, axis=-2, keepdims=True) * reach
    lengths[lengths == 0] = 1
    return X / lengths, lengths
