"""The refits' predictions taken together, on new rows or on those that each refit left out."""

from jaxreg.arrays import Array, namespace
from jaxreg.fitting.prediction import mean_loss
from jaxreg.fitting.result import Fit
from jaxreg.models.families.custom import Custom
from jaxreg.models.families.multinomial import indicators
from jaxreg.resampling.boot import statistics
from jaxreg.resampling.boot.draws import Resampler, draw_weights
from jaxreg.resampling.boot.schemes import NEW_RESPONSES
from jaxreg.resampling.boot.tables import ObservedBiasVariance, heading
from jaxreg.resampling.decomposition import Tile, Tiles, decompose, mean_prediction, tiles_of
from jaxreg.resampling.rows import NewRows
from jaxreg.solvers.problem import Status


def bag(fits: Fit, rows: NewRows, resampler: Resampler | None = None) -> Array:
    """Return the mean prediction. Given their `resampler`, each refit counts only on the rows that it left out."""
    return namespace(fits.coef).array(mean_prediction(_tiles(fits, rows, resampler))[0])


def bagged_loss(fit: Fit, fits: Fit, rows: NewRows, resampler: Resampler) -> Array:
    """Return the family's mean loss, of the out-of-bag predictions."""
    family, custom = fit.family, isinstance(fit.family, Custom)  # whose link is unknown
    mean, _, count = mean_prediction(_tiles(fits, rows, resampler, link=custom))
    eta = mean if custom else family.eta_of(mean.T)
    weights = namespace(count, rows.weights).where(count.reshape(len(count), -1)[:, 0] > 0, rows.weights, 0)
    return namespace(fits.coef).array(mean_loss(family.along(0), eta, rows.y, weights))[()]


def split_error(fits: Fit, rows: NewRows, resampler: Resampler | None = None) -> ObservedBiasVariance:
    xp = namespace(fits.coef)
    target = xp.where(rows.weights > 0, rows.y, 0)
    if (n_classes := fits.family.n_predictors) > 1:
        target = xp.asarray(indicators(target, n_classes).T, target.dtype)
    parts, _, mean = decompose(_tiles(fits, rows, resampler), target)
    known = ~xp.isnan(parts.variance.reshape(len(target), -1)[:, 0])
    n_failed = (~fits.ok & (fits.status != Status.SEPARATED.value)).sum()
    return ObservedBiasVariance(
        parts.bias2, parts.variance, mean, xp.where(known, rows.weights, 0), n_failed, heading(fits)
    )


def _tiles(fits: Fit, rows: NewRows, resampler: Resampler | None, *, link: bool = False) -> Tiles:
    """Predict in tiles. A separated refit counts where its limit is finite, and an undetermined one everywhere."""
    if resampler is not None and (resampler.scheme in ("bayesian", *NEW_RESPONSES) or resampler.repeats):
        cause = "frequency weights leave" if resampler.repeats else f"the {resampler.scheme} scheme leaves"
        raise ValueError(
            f"{cause} no fair share of the rows out of bag; use test rows, or scheme='pairs' on plain rows"
        )

    def evaluate(some: Fit, members: Array) -> Tile:
        limits = statistics.predictions(rows, "link" if link else "mean", some).limits
        xp = namespace(limits)
        used = xp.isfinite(limits).reshape(*limits.shape[:2], -1).all(2) & (rows.weights > 0)[None]
        return Tile(limits, used if resampler is None else used & (xp.asarray(draw_weights(resampler, members)) == 0))

    return tiles_of(fits, max(len(rows.X), 1) * fits.family.n_predictors, evaluate)
