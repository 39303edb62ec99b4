"""Bell and McCaffrey's adjustment of clustered residuals (CR2), under the working models of R's clubSandwich.

A cluster's residuals are multiplied by the inverse square root of their covariance, which is a diagonal matrix plus one
of low rank. That root is a short sum of shifted inverses (Hale, Higham and Trefethen, 2008), and each of those follows
from Woodbury's identity. So the cost is linear in a cluster's rows, and the derivatives need no eigenvectors.
"""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from jax import lax

from jaxreg.arrays import Array, Float, is_traced, namespace, special
from jaxreg.linalg.products import dot
from jaxreg.linalg.roots import held, root
from jaxreg.linalg.segments import Padded, Part, Segments, each_matrix, squares

DIGITS = 12  # of the inverse square root
TRACED_NODES = 24  # which give eight digits at a condition number of 1e10
MAX_OCTAVES = 48  # of the condition number
MAX_DENSE = 24  # rows, of a cluster with unequal variances that is factorised whole


def is_one(leverage: Array) -> Array:
    """Tell whether a leverage is 1 to within rounding. The fit then leaves no residual to show the variance."""
    return 1 - leverage < float(np.finfo(leverage.dtype).eps) ** 0.6


def unseen_directions(clusters: Segments, columns: Float[Array, "*B n r"]) -> Float[Array, "*B r r"]:
    """Return the projection on the combinations of orthonormal `columns` that are 0 outside one cluster."""
    xp, columns = namespace(columns), held(columns)
    if xp is np and not is_one(clusters.sums(np.vecdot(columns, columns)[..., None])).any():
        return np.zeros((*columns.shape[:-2], columns.shape[-1], columns.shape[-1]), columns.dtype)

    return squares(clusters.transform(_unseen_part, columns))


def adjusted_residuals(clusters: Segments, columns: Array, residuals: Float[Array, "*B n 1"]) -> Array:
    """Widen `residuals` of equal variance by what the fit took from each cluster.

    A lasso's can have a part along a direction of leverage 1, which is dropped.
    """

    def adjust(part: Part, values: Array, own: Array) -> Array:
        unseen = _unseen_part(part, held(own))
        values = values - part.times(unseen, part.gram(unseen, values))
        return _inverse_root_times(part, None, -own, own, values, _room(part, own))

    return clusters.transform(adjust, residuals, columns)


def adjusted_columns(clusters: Segments, columns: Array, variances: Array | None, weights: Array | None) -> Array:
    """Return columns whose products with a cluster's residuals are its adjusted score. All are whitened.

    Args:
        columns: The orthonormal columns (n, r).
        variances: Those of a GLM's responses (n,), which decide which of the square roots is taken.
        weights: Sampling weights (n,), under which the unscaled responses are of equal variance.
    """
    xp = namespace(columns)
    if weights is not None:
        unit = root(weights)[..., None]
        plain, weighted = columns / xp.where(unit > 0, unit, 1), columns * unit
        other = dot(plain, squares(weighted)) / 2 - weighted
        return clusters.transform(_sampled, columns, unit, plain, other) / xp.where(unit > 0, unit, 1)
    if variances is None:
        return clusters.transform(_equal, columns)
    return clusters.transform(_unequal, columns, variances[..., None])


def _equal(part: Part, columns: Array) -> Array:
    return _inverse_root_times(part, None, -columns, columns, columns, _room(part, columns))


def _unequal(part: Part, columns: Array, variances: Array) -> Array:
    # Any positive scales remove the bias. A floor on them bounds the condition number.
    xp = namespace(columns)
    variances = xp.where(xp.isfinite(variances), variances, 0)
    largest = part.largest(held(variances))
    scales = xp.where(variances > 0, variances / xp.where(largest > 0, largest, 1), 1)
    scales = xp.maximum(scales, float(np.finfo(scales.dtype).eps) ** 0.42)
    low = _room(part, columns) / part.largest(1 / held(scales)) ** 2
    return scales * _inverse_root_times(part, scales**2, -scales * columns, scales * columns, columns, low)


def _sampled(part: Part, columns: Array, unit: Array, plain: Array, other: Array) -> Array:
    xp = namespace(columns)
    span = part.largest(held(unit)) * part.largest(1 / xp.where(unit > 0, held(unit), np.inf))
    change = 2 * xp.sqrt(part.total(held(plain) ** 2) * part.total(held(other) ** 2))
    low = xp.maximum(1 - change, (_room(part, columns) / xp.maximum(span, 1)) ** 2)
    left, right = xp.concatenate([plain, other], -1), xp.concatenate([other, plain], -1)
    return _inverse_root_times(part, None, left, right, columns * unit, low, 1 + change)


def _spectrum(part: Part, columns: Array) -> tuple[Array, Array]:
    """Return each cluster's leverages (clusters, j) and their directions (clusters, r, j). NumPy skips light ones."""
    if not isinstance(part, Padded):
        values, vectors = each_matrix(namespace(columns).linalg.eigh, part.gram(columns, columns))
        return values, vectors
    total, width = part.total(columns * columns)[:, 0], min(columns.shape[1:])
    leverages, directions = total.repeat(width, 1), np.zeros((len(columns), columns.shape[2], width), columns.dtype)
    if (heavy := total[:, 0] > 0.5).any():
        _, singular, rows = np.linalg.svd(columns[heavy], full_matrices=False)
        leverages[heavy], directions[heavy] = singular**2, rows.mT
    return leverages, directions


def _unseen_part(part: Part, columns: Array) -> Array:
    leverages, directions = _spectrum(part, columns)
    unseen = directions * is_one(leverages)[:, None].astype(directions.dtype)
    return part.times(part.times(columns, unseen), directions.mT)


def _room(part: Part, columns: Array) -> Array:
    """Return one less a cluster's greatest leverage that is not 1."""
    leverages = _spectrum(part, held(columns))[0]
    room = 1 - namespace(columns).where(is_one(leverages), 0, leverages).max(1, keepdims=True)
    return room[..., None] if isinstance(part, Padded) else room[part.slots]


def _inverse_root_times(
    part: Part, diagonal: Array | None, left: Array, right: Array, values: Array, low: Array, high: Array | float = 1.0
) -> Array:
    """Apply `(diagonal + left @ right.T) ** -0.5`, whose base has eigenvalues of 0 or from `low` to `high`.

    No diagonal is the identity. The result's part along an eigenvalue of 0 is arbitrary, since no residual has one.
    """
    xp, eps, width = namespace(values), float(np.finfo(values.dtype).eps), left.shape[-1]
    low = xp.maximum(low, eps**0.85 * high)
    # A short cluster's own matrix is smaller than Woodbury's, or quicker where each shift would read the rows again.
    quicker = isinstance(part, Padded) and diagonal is not None and low.min() > eps**0.5
    if isinstance(part, Padded) and (length := left.shape[1]) < max(width, MAX_DENSE * quicker):
        matrix = left @ right.mT + np.eye(length, dtype=left.dtype) * (1 if diagonal is None else diagonal)
        spectrum, vectors = np.linalg.eigh(matrix)
        return (vectors / np.sqrt(np.where(spectrum[:, None] > low / 2, spectrum[:, None], np.inf))) @ (
            vectors.mT @ values
        )

    identity, both = xp.eye(width, dtype=values.dtype)[None], xp.concatenate([left, values], -1)
    rule = _rule(low.min(), xp.max(xp.asarray(high, values.dtype)))

    def solved(gram: Array) -> Array:
        return each_matrix(xp.linalg.solve, identity + gram[..., :width], gram[..., width:])

    if diagonal is None:  # The rows are then read only twice.
        gram = part.gram(right, both)
        inner = _summed(lambda shift, weight: weight / (1 + shift) * solved(gram / (1 + shift)), rule)
        return values - part.times(left, inner)

    def term(shift: Array, weight: Array) -> Array:
        inverse = 1 / (diagonal + shift)
        return weight * inverse * part.times(left, solved(part.gram(right * inverse, both)))

    return values / xp.sqrt(diagonal) - _summed(term, rule)


def _summed(term: Callable[[Array, Array], Array], rule: Array) -> Array:
    if namespace(rule) is np:
        return functools.reduce(np.add, (term(*node) for node in rule))
    shape = jax.eval_shape(term, *rule[0])
    add = jax.checkpoint(lambda total, node: (total + term(*node), None))
    return lax.scan(add, namespace(rule).zeros(shape.shape, shape.dtype), rule)[0]


def _rule(low: Array, high: Array) -> Float[Array, "nodes 2"]:
    """Return shifts and weights for which `sum(weight / (x + shift))` is `x ** -0.5` from `low` to `high`."""
    xp = namespace(low)
    octaves = xp.clip(xp.ceil(xp.log2(high / low)), 1, MAX_OCTAVES)
    if is_traced(low):
        table = np.stack([_nodes(each, TRACED_NODES) for each in range(1, MAX_OCTAVES + 1)])
        nodes = xp.asarray(table, low.dtype)[octaves.astype(np.int32) - 1]
    else:
        octaves = float(octaves) if high > 2 * low else max(math.log2(high / low), 1e-6)
        rate = math.pi * special(np).ellipk(2.0**-octaves) / special(np).ellipkm1(2.0**-octaves)
        nodes = xp.asarray(_nodes(octaves, math.ceil(DIGITS * math.log(10) / (2 * rate))), low.dtype)
    return nodes * xp.stack([low, xp.sqrt(low)])[None]


@functools.lru_cache(256)
def _nodes(octaves: float, count: int) -> np.ndarray:
    """Return the rule for `low = 1`: midpoints for the integral of `2 / (pi * (t**2 + x))`, with t as Jacobi's sc."""
    functions, ratio = special(np), 2.0**-octaves
    period, places = functions.ellipkm1(ratio), (np.arange(count) + 0.5) / count
    # The second half mirrors the first, which is the more accurate.
    sn, cn, dn, _ = functions.ellipj(period * np.minimum(places, 1 - places), 1 - ratio)
    points = np.where(places < 0.5, sn / cn, cn / sn / ratio**0.5)
    return np.column_stack([points**2, 2 / np.pi * period / count * points * dn / (sn * cn)])
