"""Intervals for the mean, and for a new response, at new rows."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxreg.array_api import on_numpy
from jaxreg.arrays import Array, Float, fresh, is_traced, namespace, special
from jaxreg.distributions import check_level, critical
from jaxreg.fitting.prediction import features_from, linear
from jaxreg.inputs.data import read_new
from jaxreg.inputs.labels import is_classifier
from jaxreg.inputs.mode import Mode
from jaxreg.inputs.values import FORGOTTEN_WEIGHTS
from jaxreg.linalg.roots import root
from jaxreg.models.families.base import GLM
from jaxreg.statistics.scatter import shifted, without_effect

if TYPE_CHECKING:
    from jaxreg.statistics.inference import Inference

N_DRAWS = 2**14
LATTICE = 10_125  # This stride, near N_DRAWS over the golden ratio, pairs each mean with an unrelated effect.


def band(
    table: "Inference", X: Any, level: float, kind: str, scale: str, weights: Any, offset: Any, exposure: Any
) -> Float[Array, "m 2"]:
    """Compute `Inference.band`."""
    fit, family = table.fit, table.fit.family
    if kind not in ("confidence", "prediction") or scale not in ("mean", "link" * (kind == "confidence")):
        raise ValueError("kind must be 'confidence' or 'prediction', and scale 'mean' or, for the first, 'link'")
    if fit.status.ndim:
        raise ValueError("a band is of one fit; take a member of the batch first, as in tables[0].band(X)")
    if family.n_predictors > 1:
        raise ValueError("a multinomial's bands come from the bootstrap")
    data = read_new(fit.schema, family, X, None, weights, offset, exposure, ())
    check_level(level)
    eta = fit.predict(X, offset=offset, exposure=exposure, scale="link")
    mode = Mode.of([*data, table.root])
    with mode.entered():
        xp = mode.xp
        features = features_from(fit.schema, mode.cast(data.X), fit.centred and fit.centred.origin)
        parts = linear(table.centred_root.T, features, fit.schema.intercept)
        variance = xp.square(parts).sum(0)
        # Masking both keeps a row without an answer from passing NaN to the others' gradients.
        known = fit.estimable(X) & (variance == variance)
        df = table.df if table.sandwich is None or table.df is None else table.sandwich.most_df
        if table.sandwich is not None and len(eta):
            directions = linear(table.sandwich.axes.T, features, fit.schema.intercept).T
            known &= table.sandwich.sees(directions)
            df = table.sandwich.df(directions) if table.sandwich.variabilities else df
        eta, se = (xp.where(known, part, np.nan) for part in (eta, root(variance)))
        reach = critical(level, df)
        if kind == "prediction":
            precision = (xp.ones_like(se) if weights is None else mode.cast(data.weights)[0]) / table.dispersion
            return xp.asarray(_predictive(table, eta, se, precision, level, reach, counted=weights is not None))
        ends = xp.stack([eta - reach * se, eta + reach * se], axis=1)
        if scale == "link":
            return ends
        with np.errstate(divide="ignore", over="ignore"):
            return xp.sort(xp.asarray(family.mean(xp.clip(ends, *family.eta_range))), axis=1)


def _predictive(
    table: "Inference", eta: Array, se: Array, precision: Array, level: float, reach: Array | float, *, counted: bool
) -> Array:
    """Return the band for a new response, where that for the mean would `reach` so many standard errors each way."""
    family, xp = table.fit.family, namespace(eta)
    if not isinstance(family, GLM) or table.quasi:
        raise ValueError("without a distribution, a prediction band comes from the bootstrap")
    if is_classifier(family) and not counted:
        raise ValueError("a label has no prediction band; for a binomial proportion, pass its trials as weights")
    if table.weighted and not counted:
        raise ValueError(FORGOTTEN_WEIGHTS)
    if family.quadratic:
        own = xp.where(se == se, 1 / precision, np.nan)
        # Each variance is widened for its own degrees of freedom (Banerjee, 1961). Welch's pooled ones could make
        # the band narrower than that for the mean.
        apart = table.sandwich is not None and table.sandwich.variabilities
        half = xp.sqrt((reach * se) ** 2 + (critical(level, table.df_resid) if apart else reach) ** 2 * own)
        return xp.stack([eta - half, eta + half], axis=1)
    if not is_traced((family, precision)):
        family.check_drawable(precision)
    effect, beyond = None, xp.asarray((1 - level) / 2, eta.dtype)
    if (scatter := table.scatter) is not None:
        family, effect = without_effect(family, scatter.effect), scatter.effect
        precision = precision * table.dispersion / scatter.dispersion
        if table.n_clusters is not None:  # The effect is learnt from few clusters, so the band reaches as far as a t.
            beyond = special(xp).ndtr(-xp.asarray(critical(level, scatter.df), eta.dtype))
    last = (N_DRAWS * beyond).astype(np.int32)
    # The means are drawn as normal, so they are spread until those at the band's ends span the confidence band.
    se = se * xp.maximum(reach / -special(xp).ndtri((last.astype(eta.dtype) + 0.5) / N_DRAWS), 1)
    if xp is not np or not family.portable:
        return _compiled(*fresh((family, effect, last, (eta, se, precision))))
    with on_numpy():
        family, normal = jax.tree.map(np.asarray, family), _normal_scores(eta)
        rows = zip(eta, se, precision, strict=True)
        return np.reshape([_ends(family, effect, last, normal, np.random.default_rng(0), row) for row in rows], (-1, 2))


@jax.jit
def _compiled(family: GLM, effect: Array | None, last: Array, rows: tuple[Array, ...]) -> Float[Array, "m 2"]:
    key = jax.random.key(0, impl="threefry2x32")
    return jax.lax.map(functools.partial(_ends, family, effect, last, _normal_scores(rows[0]), key), rows)


def _normal_scores(like: Array) -> Float[Array, " draws"]:
    xp = namespace(like)
    return special(xp).ndtri((xp.arange(N_DRAWS, dtype=like.dtype) + 0.5) / N_DRAWS)


def _ends(
    family: GLM, effect: Array | None, last: Array, normal: Array, key: Any, row: tuple[Array, ...]
) -> Float[Array, " 2"]:
    """Draw responses about one row's uncertain mean, and return those with `last` others beyond them.

    Every row starts from the same `key`, so that its band does not depend on which other rows are asked for.
    """
    xp, (eta, se, precision) = namespace(normal), row
    mean = family.mean(xp.clip(eta + se * normal, *family.eta_range))
    if effect is not None:
        mean = shifted(family, mean, normal[np.arange(N_DRAWS) * LATTICE % N_DRAWS], effect)
    drawn = xp.sort(family.draw(key, mean, xp.broadcast_to(precision, N_DRAWS)))
    return xp.where(xp.isnan(eta + se), np.nan, drawn[xp.stack([last, N_DRAWS - 1 - last])])
