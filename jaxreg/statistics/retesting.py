"""Better tests where few events or few rows bear on a coefficient, for one fit or for the members of a tile.

Wald's z is skewed where few events bear on a coefficient, and does not exist where the fit is separated. Such a
coefficient is held at 0, the model is refitted, and its score gets a saddlepoint tail. In least squares, the t of a
rare column is no more normal than the errors are, so its score is compared with those of residuals drawn at random.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from jaxreg.arrays import Array, Bool, Float, is_traced, masked, namespace, with_rank
from jaxreg.linalg.products import dot, einsum
from jaxreg.linalg.roots import root
from jaxreg.models.families.base import ANY
from jaxreg.solvers.problem import Status
from jaxreg.statistics.corrections import has_failed
from jaxreg.statistics.linearised import Linearised, family_of
from jaxreg.statistics.saddlepoint import Residuals, are_normal, resampled_deviate
from jaxreg.statistics.scores import NOTABLE, CountScore, Rows, is_count, picked, where_needed
from jaxreg.statistics.terms import losses_at
from jaxreg.statistics.uncertainty import Figures, Method

Retest = Literal["single", "batch", "moderated"]
"""Whose tests are redone. Moderated counts get the likelihood ratio, to which their corrections of theta apply."""

# Wald's test stays unless the error in z, relative to z, passes the first number. A z beyond the second is judged as
# if it were that. One fit is read near the 5% level, but a batch's discoveries are made far out in the tail.
DOUBT = {"single": (0.12, 2.0), "batch": (0.06, 6.0), "moderated": (0.03, 6.0)}
DECISIVE = 4.0  # Beyond this z both tests reject at any usual level, so a single fit keeps the familiar one.
MIN_RARITY = 5.0  # the kurtosis of a rare column, such as a dummy for a seventh of the rows
MAX_REFITS = 256  # that are made together

_Test = tuple[Array, Callable[..., Array], tuple[Any, ...], tuple[Array, ...]]
"""Which coefficients (B, k) need a test; its function; and that one's arguments, by member and by coefficient."""


def are_counted(near: Linearised) -> Array:
    """Tell which members count as tests though they failed. One whose response never varies does not."""
    sample, failed = near.sample, has_failed(near.fit.status)
    if is_traced(failed) or failed.any():
        return failed & ((sample.y != sample.y[..., :1]) & (sample.weights > 0)).any(-1)
    return failed


def retested(near: Linearised, figures: Figures, method: Method, which: Retest | None) -> Array | None:
    """Return the `corrected` deviates of one fit or of a tile. A tile has them even if no test was redone."""
    xp, fit, family = namespace(near.eta), near.fit, near.fit.family
    if not which or method.covariance.kind != "classical" or fit.centred is not None:
        return None
    if family.quadratic and method.estimated:
        test = _of_least_squares(near, figures, method, which)
    elif is_count(family) and family.eta_range == ANY and not (method.estimated or method.quasi):
        test = _of_counts(near, method, which)
    else:
        return None
    if test is None:
        return xp.full(fit.last.shape, np.nan, near.eta.dtype) if fit.status.ndim else None

    needed, function, *arguments = test
    if not fit.status.ndim:
        needed, arguments = jax.tree.map(lambda leaf: xp.asarray(leaf)[None], (needed, arguments))
    found = (_together if xp is np and not family.quadratic else _in_turn)(needed, function, *arguments)
    found = found.reshape(fit.last.shape)
    if which != "single":
        return found
    # Wald's z of counts mostly claims too little, and then it stays.
    ceiling = DECISIVE if family.quadratic else xp.minimum(xp.abs(_directions(near)[1]), DECISIVE)
    return masked(xp.abs(found) < ceiling, found)


def _in_turn(needed: Array, function: Callable[..., Array], by_member: Any, by_coefficient: Any) -> Array:
    def one(j: Array | int) -> Array:
        return where_needed(needed[:, j], function, *by_member, *(part[:, j] for part in by_coefficient))

    places = np.arange(needed.shape[1])
    return (
        jax.lax.map(one, places) if is_traced(needed) else namespace(needed).stack([one(j) for j in places.tolist()])
    ).T


def _together(needed: Array, function: Callable[..., Array], by_member: Any, by_coefficient: Any) -> Array:
    """Refit for all the slopes at once, the shortest members first, so that few rows of padding are worked on."""
    lengths = np.broadcast_to((by_member[0].weights > 0).sum(1), len(needed))
    directions = np.broadcast_to(by_coefficient[0], (*needed.shape, by_coefficient[0].shape[-1]))
    pairs = np.argwhere(needed)
    pairs = pairs[lengths[pairs[:, 0]].argsort(kind="stable")]
    found, width = np.full(needed.shape, np.nan, directions.dtype), min(len(needed), MAX_REFITS)
    for begin in range(0, len(pairs), width):
        members, slopes = pairs[begin : begin + width].T
        own, *rest = picked(by_member, members)
        own = Rows(own.family, *(part[:, : lengths[members[-1]]] for part in own[1:]))
        found[members, slopes] = function(own, *rest, directions[members, slopes])
    return found


def _directions(near: Linearised) -> tuple[Array, Array]:
    """Return each coefficient's unit vector (..., k, r) in the orthonormal basis, and its z at dispersion 1.

    The z is 0 for the intercept, which is never retested, and for a coefficient that has no estimate.
    """
    xp, axes = namespace(near.eta), near.sample.to_user(near.basis)
    se = xp.sqrt(xp.maximum(xp.square(axes).sum(-1), np.finfo(axes.dtype).tiny))
    return axes / se[..., None], xp.where(near.fit.identified & _slopes(near), near.fit.last, 0) / se


def _slopes(near: Linearised) -> Array:
    return with_rank(np.arange(near.fit.last.shape[-1]) >= near.sample.scaling.intercept, near.fit.last.ndim)


def _own_parts(columns: Array, basis: Array, directions: Array) -> Float[Array, "*B k n"]:
    """Return the part of each column that the others leave."""
    return dot(dot(directions, basis.mT), columns.mT)


def _reach(columns: Array, basis: Array, directions: Array) -> Float[Array, "*B k"]:
    """Bound those parts in one pass over the rows, which spares most large fits any more."""
    squares = einsum("...nk,...nk->...n", columns, columns).max(-1, keepdims=True)
    return (squares * (dot(directions, basis.mT) ** 2).sum(-1)) ** 0.5


def _among(possible: Array, judge: Callable[..., Array], *tile: Array) -> Bool[Array, "*B k"]:
    """Tell which coefficients are in doubt. NumPy shows the `judge` only the members of which that is `possible`."""
    if _nowhere(possible):
        return possible
    if not isinstance(possible, np.ndarray) or possible.ndim == 1:
        return possible & judge(*tile)
    needed, members = np.zeros_like(possible), np.flatnonzero(possible.any(1))
    needed[members] = judge(*picked(tile, members))
    return possible & needed


def _in_doubt(z: Array, skewness: Array, kurtosis: Array | float, which: Retest) -> Array:
    """Judge a statistic that has these cumulants, by Cornish and Fisher's terms."""
    xp, (max_error, max_z) = namespace(z), DOUBT[which]
    z = xp.minimum(xp.abs(z), max_z)
    return (z > NOTABLE) & (xp.abs(skewness) * z / 6 + xp.abs(kurtosis) * z * z / 24 > max_error)


def _nowhere(needed: Array) -> bool:
    return not is_traced(needed) and not needed.any()


def _of_counts(near: Linearised, method: Method, which: Retest) -> _Test | None:
    fit, sample = near.fit, near.sample
    directions, z = _directions(near)
    separated = (fit.status == Status.SEPARATED.value) & are_counted(near)
    needed = separated[..., None] & (fit.null_vector == 0) & _slopes(near)

    def judge(z: Array, working: Array, *design: Array) -> Array:
        if _nowhere(possible := _in_doubt(z, _reach(*design), 0, which)):
            return possible
        parts = _own_parts(*design)
        return _in_doubt(z, einsum("...kn,...kn->...k", parts * parts, parts * working[..., None, :]), 0, which)

    # The t test that allows for theta is better than one which takes theta for known.
    if not method.allows_for_theta(fit.family):
        needed |= _among(namespace(z).abs(z) > NOTABLE, judge, z, near.working, sample.columns, near.basis, directions)
    if _nowhere(needed):
        return None
    rows = Rows(family_of(fit), sample.columns, sample.y, sample.weights, sample.offset)
    loss = (sample.weights * near.terms.loss).sum(-1)
    return needed, functools.partial(_held_at_zero, which=which), (rows, near.basis, loss), (directions,)


def _of_least_squares(near: Linearised, figures: Figures, method: Method, which: Retest) -> _Test | None:
    """Normal residuals are independent of t, so to judge normality by those of the full fit keeps that test exact."""
    xp, sample = namespace(near.eta), near.sample
    counts = sample.counts
    plain = xp is np and (counts == sample.weights).all()
    factors = counts > 0 if plain else root(sample.weights / xp.where(counts > 0, counts, 1))
    spread = (figures.dispersion + (figures.dispersion == 0))[..., None] ** 0.5
    residuals = near.terms.slope * (factors / -spread)
    squares = residuals * residuals
    weighted = squares if plain and not method.repeats else squares * counts
    second = weighted.sum(-1) / sample.size
    third, fourth = (einsum("...n,...n->...", weighted, own) / sample.size for own in (residuals, squares))
    skewness, kurtosis = third / second**1.5, fourth / second**2 - 3
    if _nowhere(suspected := ~(figures.exact | are_normal(sample.size, skewness, kurtosis))):
        return None

    def judge(z: Array, skewness: Array, kurtosis: Array, counts: Array, factors: Array, *design: Array) -> Array:
        reach = _reach(*design) * factors.max(-1, keepdims=True)
        if _nowhere(possible := _in_doubt(z, skewness * reach, kurtosis * reach * reach, which)):
            return possible
        multipliers = _own_parts(*design) * factors[..., None, :]
        cubes = counts[..., None, :] * multipliers * multipliers * multipliers
        third, fourth = cubes.sum(-1), einsum("...kn,...kn->...k", cubes, multipliers)
        rare = counts.sum(-1, keepdims=True) * fourth > MIN_RARITY
        return rare & _in_doubt(z, skewness * third, kurtosis * fourth, which)

    directions, z = _directions(near)
    z, design = masked(suspected, z / spread, 0), (sample.columns, near.basis)
    shape = skewness[..., None], kurtosis[..., None]
    if _nowhere(needed := _among(xp.abs(z) > NOTABLE, judge, z, *shape, counts, factors, *design, directions)):
        return None
    return needed, _resampled, (counts, factors, residuals, figures.df_resid, *design), (directions, z)


def _resampled(
    counts: Array,
    factors: Array,
    residuals: Array,
    df: Array,
    columns: Array,
    basis: Array,
    direction: Array,
    effect: Array,
) -> Array:
    xp = namespace(residuals)
    multipliers = _own_parts(columns, basis, direction[:, None])[:, 0] * factors
    residuals = residuals + effect[:, None] * multipliers  # those of the fit without the column
    score = effect / xp.sqrt((counts * residuals * residuals).sum(1) / (df + 1))
    multipliers = xp.broadcast_to(multipliers, residuals.shape)
    return resampled_deviate(score, multipliers, counts, Residuals.of_each(residuals, counts))


def _held_at_zero(rows: Rows, basis: Array, loss: Array, direction: Float[Array, "B r"], which: Retest) -> Array:
    """Test the coefficient that is a multiple of `direction`, a unit vector in the orthonormal `basis`."""
    xp = namespace(direction)
    design = dot(rows.columns, basis)
    column = dot(design, direction[..., None])[..., 0]

    # Householder's reflection turns that direction into one of the axes. The other axes span the smaller model.
    axis = xp.arange(direction.shape[1])[None] == xp.abs(direction).argmax(1)[:, None]
    normal = direction + axis * xp.sign(direction)
    normal = normal / xp.sqrt((normal * normal).sum(1, keepdims=True) / 2)
    others = xp.where(axis[:, None], 0, design - dot(design, normal[..., None]) * normal[:, None])
    rows = rows._replace(columns=others)

    eta = rows.refit(xp.broadcast_to(rows.guess(), column.shape))
    test = CountScore.of(rows, rows.terms(eta), column)
    if which == "moderated":
        rise = (rows.weights * losses_at(rows.family, eta, rows.y)).sum(1) - loss
        return xp.sign(test.score) * xp.sqrt(xp.maximum(2 * rise, 1e-12))
    notable = xp.abs(test.score) > 1
    return masked(notable, test.deviate(notable), test.score)
