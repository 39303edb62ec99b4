"""The coordinates that the solvers work in.

Coefficients come in three kinds: the user's; standard ones, for centred and scaled columns, in which penalties
and accuracy are stated; and the solver's own, which are the standard ones or a rotation that whitens the design.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxreg.arrays import Array, Bool, Float, namespace, pytree, static
from jaxreg.linalg.products import dot
from jaxreg.linalg.roots import held, root

SQUARABLE_EXPONENT = 0.4  # Within this power of the dtype's range, a sum of squares neither overflows nor underflows.
TRANSPOSED_CELLS = 2**15  # A transposition is far faster within the cache.


@pytree
class Scaling:
    """How the columns are standardised. The intercept's has centre 0 and scale 1."""

    centre: Float[Array, " k #B"]
    scale: Float[Array, " k #B"]
    spread: Float[Array, " k #B"]  # the weighted standard deviation; it differs from `scale` if nothing is centred
    constant: Bool[Array, " k #B"]  # columns that hold nothing beyond the intercept, and are zeroed
    intercept: bool = static()

    def columns(self, design: Float[Array, "B k n"], absent: Array | bool = False) -> Float[Array, "B k n"]:
        """Standardise the user's transposed design, with zeros where it is `absent`."""
        zeroed = self.constant.T[..., None] | absent
        columns = namespace(design).where(zeroed, 0, design - self.centre.T[..., None])
        columns /= self.scale.T[..., None]
        return columns

    def rows(self, design: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.columns(design.T[None])[0].T

    def to_user(self, standard: Array) -> Array:
        def convert(standard: Array) -> Array:
            coef = standard / self.scale
            return shift_intercept(coef, -(coef * self.centre).sum(0)) if self.intercept else coef

        return by_class(convert, standard, len(self.scale))

    def from_user(self, coef: Array) -> Array:
        def convert(coef: Array) -> Array:
            standard = coef * self.scale
            return shift_intercept(standard, (coef * self.centre).sum(0)) if self.intercept else standard

        return by_class(convert, coef, len(self.scale))


def by_class(function: Callable[[Array], Array], coef: Array, k: int) -> Array:
    """Apply a function of coefficients to each class's, if several are stacked."""
    if len(coef) == k:
        return function(coef)
    classes = coef.reshape(-1, k, coef.shape[1])
    if namespace(coef) is np:
        each = [function(own) for own in classes]
        return namespace(*each).concatenate(each)
    results = jax.vmap(function)(classes)
    return results.reshape(-1, results.shape[2])


def repeat_for_classes(values: Array, length: int) -> Array:
    return values if len(values) in (1, length) else namespace(values).tile(values, (length // len(values), 1))


def for_each_class(matrix: Array, n_classes: int) -> Array:
    """Return the block-diagonal matrix that applies this one to each class's coefficients."""
    return matrix if n_classes == 1 else namespace(matrix).kron(np.eye(n_classes, dtype=matrix.dtype), matrix)


@functools.lru_cache(maxsize=16)
def is_intercept(k: int, intercept: bool) -> Bool[Array, "k 1"]:
    return np.arange(k)[:, None] < int(intercept)


def shift_intercept(coef: Array, shift: Array) -> Array:
    return coef + namespace(coef, shift).where(is_intercept(len(coef), True), shift[None], 0)


def standardise(
    features: Float[Array, "#B n p"], norm_weights: Float[Array, "#B n"], intercept: bool
) -> tuple[Float[Array, "B k n"], Scaling]:
    """Standardise the features by weights that sum to 1, and return the transposed design with its scaling.

    A row of weight 0 may hold anything, and becomes a copy of the heaviest. No square overflows, and no constant column
    seems to vary. NumPy works in place on its one new array, since fresh memory costs it more than the arithmetic.
    """
    xp, first, (_, n, p) = namespace(features, norm_weights), int(intercept), features.shape
    members, heaviest, dtype = max(len(features), len(norm_weights)), norm_weights.argmax(1), norm_weights.dtype
    # Measured from one of its own values, a column loses nothing to a large mean, and a constant one is all zeros.
    anchor = features[np.arange(len(features)), heaviest][..., None]
    if xp is np:
        columns = np.empty((members, first + p, n), dtype)
        columns[:, :first] = 1
        step = max(TRANSPOSED_CELLS // (first + p), 256)
        for rows in (slice(begin, begin + step) for begin in range(0, n, step)):
            np.subtract(features[:, rows].mT, anchor, out=columns[:, first:, rows])
        if not norm_weights.all():
            np.copyto(columns[:, first:], 0, where=norm_weights[:, None] == 0)
    else:
        moved = xp.where(norm_weights[:, None] == 0, 0, features.mT - anchor)
        columns = xp.pad(moved, ((0, 0), (first, 0), (0, 0)), constant_values=1)
    mean = dot(columns, norm_weights[..., None]) * (~is_intercept(first + p, intercept)[None]).astype(dtype)
    columns -= mean
    mean += xp.concatenate([xp.zeros((members, first, 1), dtype), xp.broadcast_to(anchor, (members, p, 1))], axis=1)
    scaling = scaling_of(mean[..., 0].T, _root_mean_square(columns, norm_weights).T, intercept)
    if not intercept:
        columns += mean
    columns *= xp.where(scaling.constant, 0, 1 / scaling.scale).T[..., None]
    return columns, scaling


def column_stats(design: Float[Array, "n k"], norm_weights: Float[Array, "n 1"], intercept: bool) -> Scaling:
    """Return the scaling of one design that already has its column of ones."""
    return standardise(design[None, :, int(intercept) :], norm_weights.T, intercept)[1]


def _root_mean_square(columns: Array, norm_weights: Array) -> Array:
    """Where squares would leave the range of the dtype, take them in units of each column's largest value."""
    xp, limits = namespace(columns), np.finfo(norm_weights.dtype)

    def plainly(columns: Array) -> Array:
        if xp is np:  # A copy of a long design would cost more than the arithmetic.
            return root(np.einsum("...kn,...kn,...n->...k", columns, columns, norm_weights))
        return root(dot(xp.square(columns), norm_weights[..., None])[..., 0])

    if xp is np:
        spread = plainly(columns)
        large, small = limits.max**SQUARABLE_EXPONENT, limits.tiny**SQUARABLE_EXPONENT
        if (spread < large).all() and not columns[spread < small].any():
            return spread
    reach = xp.abs(held(columns)).max(2, keepdims=True)
    reach = xp.where(reach > limits.tiny, reach, 1)
    return reach[..., 0] * plainly(columns / reach)


def scaling_of(mean: Array, spread: Array, intercept: bool) -> Scaling:
    xp = namespace(mean)
    # Differences in the last bit are rounding, not data.
    spread = xp.where(spread <= xp.finfo(mean.dtype).eps * xp.abs(mean), 0, spread)
    ones = is_intercept(len(mean), intercept)
    scale = spread if intercept else xp.hypot(spread, mean)
    constant = ~ones & (scale == 0)
    centre = xp.where(ones | (not intercept), 0, mean)
    return Scaling(centre, xp.where(ones | constant, 1, scale), spread, constant, intercept)
