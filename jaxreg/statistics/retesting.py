"""Better tests for the members of a batch in which few events or few rows bear on a coefficient.

Wald's z is skewed where few events bear on a coefficient, and does not exist where the fit is separated. Such a
coefficient is held at 0, the member is refitted, and its score gets a saddlepoint tail. In least squares, the t of a
rare column is no more normal than the errors are, so its score is compared with those of residuals drawn at random.
"""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array, is_traced, masked, namespace
from jaxreg.linalg.products import dot, einsum
from jaxreg.linalg.roots import root
from jaxreg.models.families.base import ANY
from jaxreg.solvers.problem import Status
from jaxreg.statistics.corrections import has_failed
from jaxreg.statistics.linearised import Linearised
from jaxreg.statistics.saddlepoint import Residuals, are_normal, resampled_deviate
from jaxreg.statistics.scores import NOTABLE, CountScore, Rows, count_loss, is_count, picked, where_needed
from jaxreg.statistics.uncertainty import Figures, Method

Retest = Literal["saddlepoint", "lr"]
"""The test that takes over. Moderated counts get the likelihood ratio, to which their corrections of theta apply."""

# The error in z, relative to z, below which Wald's test stays. Without moderation, that is the test of `infer`.
MAX_ERROR = {"saddlepoint": 0.06, "lr": 0.03}
MIN_RARITY = 5.0  # the kurtosis of a rare column, such as a dummy for a seventh of the rows
MAX_REFITS = 256  # that are made together
MAX_Z = 6.0  # No threshold lies beyond this, so a larger z is judged as if it were this.


class Retests(NamedTuple):
    """The `corrected` and `counted` of a tile's `Tables`."""

    corrected: Array | None
    counted: Array

    @classmethod
    def of(cls, near: Linearised, figures: Figures, method: Method, which: Retest | None) -> "Retests":
        xp, fit, sample = namespace(near.eta), near.fit, near.sample
        counted = has_failed(fit.status)
        if is_traced(counted) or counted.any():  # A response that never varies, as a gene without counts, is no test.
            counted &= ((sample.y != sample.y[:, :1]) & (sample.weights > 0)).any(1)
        first, k = int(sample.scaling.intercept), fit.last.shape[1]
        if not (which and method.covariance.kind == "classical" and fit.centred is None):
            return cls(None, counted)
        if fit.family.quadratic and method.estimated:
            test = _of_least_squares(near, figures)
        elif is_count(fit.family) and fit.family.eta_range == ANY and not (method.estimated or method.quasi):
            test = _of_counts(near, method, counted & (fit.status == Status.SEPARATED.value), which)
        else:
            return cls(None, counted)

        corrected = xp.full(fit.last.shape, np.nan, near.eta.dtype)
        if first == k or test is None:
            return cls(corrected, counted)
        slopes = np.arange(first, k)
        found = jax.lax.map(test, slopes) if is_traced(near.eta) else xp.stack([test(j) for j in slopes])
        return cls(xp.concatenate([corrected[:, :first], found.T], axis=1), counted)


def _directions(near: Linearised) -> tuple[Array, Array]:
    """Return each coefficient's unit vector (B, k, r) in the orthonormal basis, and its z at dispersion 1."""
    xp = namespace(near.eta)
    axes = near.sample.to_user(near.basis)
    se = xp.sqrt(xp.maximum(xp.square(axes).sum(2), np.finfo(axes.dtype).tiny))
    return axes / se[..., None], near.fit.filled(0.0).params / se


def _of_counts(near: Linearised, method: Method, separated: Array, which: Retest) -> Callable[[Array], Array]:
    """Return the test of the coefficient at a given place. It gives NaN for the members whose Wald test stays."""
    xp, fit, sample = namespace(near.eta), near.fit, near.sample
    directions, z = _directions(near)
    directions = xp.broadcast_to(directions, (len(z), *directions.shape[1:]))
    z = xp.minimum(abs(z), MAX_Z)
    columns = dot(dot(directions, near.basis.mT), sample.columns.mT)  # each one's part that the others leave
    skewness = einsum("bkn,bkn->bk", columns * columns, columns * near.working[:, None])
    needed = separated[:, None] & (fit.null_vector == 0)
    if not method.allows_for_theta(fit.family):  # That t test is better than one which takes theta for known.
        needed |= fit.identified & (z > NOTABLE) & (abs(skewness) * z / 6 > MAX_ERROR[which])
    loss = (sample.weights * near.terms.loss).sum(1)
    rows = Rows(fit.family, sample.columns, sample.y, sample.weights, sample.offset)
    if fit.family.estimates:
        rows = rows._replace(family=fit.family.given(xp.nan_to_num(fit.family.nuisance)))
    held_at_zero = functools.partial(_held_at_zero, which=which)
    if xp is not np:
        return lambda j: where_needed(needed[:, j], held_at_zero, rows, near.basis, directions[:, j], loss)

    # All the slopes are refitted together, the shortest members first, so that few rows of padding are worked on.
    needed[:, : int(sample.scaling.intercept)] = False
    lengths = np.broadcast_to((sample.weights > 0).sum(1), len(needed))
    pairs = np.argwhere(needed)
    pairs = pairs[lengths[pairs[:, 0]].argsort(kind="stable")]
    found, width = np.full(needed.shape, np.nan, near.eta.dtype), min(len(needed), MAX_REFITS)
    for begin in range(0, len(pairs), width):
        members, slopes = pairs[begin : begin + width].T
        own, basis, own_loss = picked((rows, near.basis, loss), members)
        own = Rows(own.family, *(part[:, : lengths[members[-1]]] for part in own[1:]))
        found[members, slopes] = held_at_zero(own, basis, directions[members, slopes], own_loss)
    return lambda j: found[:, j]


def _of_least_squares(near: Linearised, figures: Figures) -> Callable[[Array], Array] | None:
    """Return the same for least squares, or None if no member needs it.

    Normal residuals are independent of t, so to judge normality by those of the full fit keeps that test exact.
    """
    xp, sample = namespace(near.eta), near.sample
    counts = sample.counts
    plain = xp is np and np.array_equal(counts, sample.weights)
    factors = counts > 0 if plain else root(sample.weights / xp.where(counts > 0, counts, 1))
    spread = root(figures.dispersion)[:, None]
    spread = xp.where(spread > 0, spread, 1)
    residuals = near.terms.slope * (-1 / spread)
    residuals *= factors
    squares = residuals * residuals
    weighted = squares * (counts / sample.size[:, None])
    second, third, fourth = weighted.sum(1), *(einsum("bn,bn->b", weighted, own) for own in (residuals, squares))
    skewness, kurtosis = third / second**1.5, fourth / second**2 - 3
    suspected = near.fit.ok & ~figures.exact & ~are_normal(sample.size, skewness, kurtosis)
    if not is_traced(suspected) and not suspected.any():
        return None
    directions, effects = _directions(near)
    effects = effects / spread
    z = xp.minimum(abs(effects), MAX_Z)
    needed = suspected[:, None] & near.fit.identified & (z > NOTABLE)
    standard = dot(directions, near.basis.mT)

    def test(j: Array) -> Array:
        parts = (factors, counts, residuals, effects[:, j], z[:, j], skewness, kurtosis, figures.df_resid)
        return where_needed(needed[:, j], _if_rare, sample.columns, standard[:, j], *parts)

    return test


def _if_rare(
    columns: Array,
    combination: Array,
    factors: Array,
    counts: Array,
    residuals: Array,
    effect: Array,
    z: Array,
    skewness: Array,
    kurtosis: Array,
    df: Array,
) -> Array:
    """Test a coefficient whose own `combination` of the columns is rare, if Cornish and Fisher's terms doubt its t."""
    multipliers = dot(columns, combination[..., None])[..., 0] * factors
    cubes = counts * multipliers * multipliers * multipliers
    third, fourth = cubes.sum(1), (cubes * multipliers).sum(1)
    error = abs(skewness * third) * z / 6 + abs(kurtosis) * fourth * z * z / 24
    doubtful = (counts.sum(1) * fourth > MIN_RARITY) & (error > MAX_ERROR["saddlepoint"])
    return where_needed(doubtful, _resampled, multipliers, counts, residuals, effect, df)


def _resampled(multipliers: Array, counts: Array, residuals: Array, effect: Array, df: Array) -> Array:
    xp = namespace(residuals)
    residuals = residuals + effect[:, None] * multipliers  # those of the fit without the column
    score = effect / xp.sqrt((counts * residuals * residuals).sum(1) / (df + 1))
    multipliers = xp.broadcast_to(multipliers, residuals.shape)
    return resampled_deviate(score, multipliers, counts, Residuals.of_each(residuals, counts))


def _held_at_zero(rows: Rows, basis: Array, direction: Array, loss: Array, which: Retest) -> Array:
    """Test the coefficient that is a multiple of `direction` (B, r), a unit vector in the orthonormal `basis`."""
    xp = namespace(direction)
    design = dot(rows.columns, basis)
    column = dot(design, direction[..., None])[..., 0]

    # Householder's reflection turns that direction into one of the axes. The other axes span the smaller model.
    axis = xp.arange(direction.shape[1])[None] == abs(direction).argmax(1)[:, None]
    normal = direction + axis * xp.sign(direction)
    normal = normal / xp.sqrt((normal * normal).sum(1, keepdims=True) / 2)
    others = xp.where(axis[:, None], 0, design - dot(design, normal[..., None]) * normal[:, None])
    rows = rows._replace(columns=others)

    eta = rows.refit(xp.broadcast_to(rows.guess(), column.shape))
    test = CountScore.of(rows, terms := rows.terms(eta), column)
    if which == "lr":
        return xp.sign(test.score) * xp.sqrt(
            xp.maximum(2 * ((rows.weights * count_loss(rows.dispersion, terms.mean, rows.y)).sum(1) - loss), 1e-12)
        )
    notable = abs(test.score) > 1
    return masked(notable, test.deviate(notable), test.score)
