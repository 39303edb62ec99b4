"""Intervals for the mean, and for a new response, at new rows."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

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
            return xp.asarray(_predictive(table, eta, se, precision, level, df, counted=weights is not None))
        ends = xp.stack([eta - reach * se, eta + reach * se], axis=1)
        if scale == "link":
            return ends
        with np.errstate(divide="ignore", over="ignore"):
            return xp.sort(xp.asarray(family.mean(xp.clip(ends, *family.eta_range))), axis=1)


def _predictive(
    table: "Inference", eta: Array, se: Array, precision: Array, level: float, df: Array | None, *, counted: bool
) -> Array:
    family, xp = table.fit.family, namespace(eta)
    if not isinstance(family, GLM) or table.quasi:
        raise ValueError("without a distribution, a prediction band comes from the bootstrap")
    if is_classifier(family) and not counted:
        raise ValueError("a label has no prediction band; for a binomial proportion, pass its trials as weights")
    if table.weighted and not counted:
        raise ValueError(FORGOTTEN_WEIGHTS)
    if family.quadratic:
        own = xp.where(se == se, 1 / precision, np.nan)
        if table.sandwich is not None and table.sandwich.variabilities:  # Welch's, for a sum of two variances
            share = xp.nan_to_num(se * se / (se * se + own))
            df = 1 / (share**2 / df + (1 - share) ** 2 / table.df_resid)
        reach = critical(level, df) * xp.sqrt(se * se + own)
        return xp.stack([eta - reach, eta + reach], axis=1)
    if not is_traced((family, precision)):
        family.check_drawable(precision)
    effect, beyond = None, xp.asarray((1 - level) / 2, eta.dtype)
    if (scatter := table.scatter) is not None:
        family, effect = without_effect(family, scatter.effect), scatter.effect
        precision = precision * table.dispersion / scatter.dispersion if family.dispersed else precision
        if table.n_clusters is not None:  # The effect is learnt from few clusters, so the band reaches as far as a t.
            beyond = special(xp).ndtr(-xp.asarray(critical(level, scatter.df), eta.dtype))
    return _simulated(*fresh((family, eta, se, precision, effect, beyond)))


@jax.jit
def _simulated(
    family: GLM, eta: Array, se: Array, precision: Array, effect: Array | None, beyond: Array
) -> Float[Array, "m 2"]:
    """Find the quantiles of responses about uncertain means, with this chance `beyond` each. Rows share one stream."""
    normal = special(jnp).ndtri((jnp.arange(N_DRAWS, dtype=eta.dtype) + 0.5) / N_DRAWS)
    last = (N_DRAWS * beyond).astype(np.int32)

    def ends(row: tuple[Array, Array, Array]) -> Array:
        mean = family.mean(jnp.clip(row[0] + row[1] * normal, *family.eta_range))
        if effect is not None:
            mean = shifted(family, mean, normal[np.arange(N_DRAWS) * LATTICE % N_DRAWS], effect)
        drawn = family.draw(jax.random.key(0, impl="threefry2x32"), mean, jnp.broadcast_to(row[2], N_DRAWS))
        return jnp.where(jnp.isnan(row[0] + row[1]), jnp.nan, jnp.sort(drawn)[jnp.stack([last, N_DRAWS - 1 - last])])

    return jax.lax.map(ends, (eta, se, precision))
