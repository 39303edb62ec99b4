"""Better tests for the sparse and the separated members of a batch of counts.

Wald's z is skewed where few events bear on a coefficient, and does not exist where the fit is separated. Such a
coefficient is held at 0, the member is refitted, and its score gets a saddlepoint tail.
"""

import functools
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array, is_traced, masked, namespace
from jaxreg.linalg.products import dot
from jaxreg.models.families.base import ANY
from jaxreg.solvers.problem import Status
from jaxreg.statistics.corrections import has_failed
from jaxreg.statistics.linearised import Linearised
from jaxreg.statistics.scores import NOTABLE, CountScore, Rows, count_loss, is_count, where_needed
from jaxreg.statistics.uncertainty import Method

Retest = Literal["saddlepoint", "lr"]
"""The test that takes over. Moderated counts get the likelihood ratio, to which their corrections of theta apply."""

# The error in z, relative to z, below which Wald's test stays. Without moderation, that is the test of `infer`.
MAX_ERROR = {"saddlepoint": 0.06, "lr": 0.03}
MAX_Z = 6.0  # No threshold lies beyond this, so a larger z is judged as if it were this.


class Retests(NamedTuple):
    """The `corrected` and `counted` of a tile's `Tables`."""

    corrected: Array | None
    counted: Array

    @classmethod
    def of(cls, near: Linearised, method: Method, which: Retest | None) -> "Retests":
        xp, fit, sample = namespace(near.eta), near.fit, near.sample
        counted = has_failed(fit.status)
        if is_traced(counted) or counted.any():  # A response that never varies, as a gene without counts, is no test.
            counted &= ((sample.y != sample.y[:, :1]) & (sample.weights > 0)).any(1)
        known = method.covariance.kind == "classical" and not (method.estimated or method.quasi)
        if not (which and known and is_count(fit.family) and fit.family.eta_range == ANY and fit.centred is None):
            return cls(None, counted)

        separated = counted & (fit.status == Status.SEPARATED.value)
        corrected = xp.full(fit.last.shape, np.nan, near.eta.dtype)
        first, k = int(sample.scaling.intercept), fit.last.shape[1]
        if first == k:
            return cls(corrected, counted)
        root = sample.to_user(near.basis + xp.zeros((len(counted), 1, 1), near.eta.dtype))
        se = xp.sqrt(xp.maximum(xp.square(root).sum(2), np.finfo(root.dtype).tiny))
        directions = root / se[..., None]
        needed = separated[:, None] & (fit.null_vector == 0)
        z = xp.minimum(abs(fit.filled(0.0).params) / se, MAX_Z)
        columns = dot(dot(directions, near.basis.mT), sample.columns.mT)  # each one's part that the others leave
        skewness = dot(columns * columns * columns, near.working[..., None])[..., 0]
        if not method.allows_for_theta(fit.family):  # That t test is better than one which takes theta for known.
            needed |= fit.identified & (z > NOTABLE) & (abs(skewness) * z / 6 > MAX_ERROR[which])
        loss = (sample.weights * near.terms.loss).sum(1)
        rows = Rows(fit.family, sample.columns, sample.y, sample.weights, sample.offset)
        if fit.family.estimates:
            rows = rows._replace(family=fit.family.given(xp.nan_to_num(fit.family.nuisance)))

        def test(j: Array) -> Array:
            held_at_zero = functools.partial(_held_at_zero, which=which)
            return where_needed(needed[:, j], held_at_zero, rows, near.basis, directions[:, j], loss)

        slopes = np.arange(first, k)
        found = jax.lax.map(test, slopes) if is_traced(needed) else xp.stack([test(j) for j in slopes])
        return cls(xp.concatenate([corrected[:, :first], found.T], axis=1), counted)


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
