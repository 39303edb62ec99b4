"""From the replicates' predictions at the test rows to a `BiasVariance`."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, fresh, is_traced, namespace
from jaxreg.fitting.result import Fit
from jaxreg.inputs.mode import Mode
from jaxreg.models.families.base import GLM
from jaxreg.resampling.decomposition import Tile, Tiles, decompose, means_of, tiles_of
from jaxreg.resampling.rows import MAX_CELLS, NewRows
from jaxreg.resampling.simulation.result import Average, BiasVariance
from jaxreg.resampling.simulation.sampler import Sampler
from jaxreg.worlds import World

N_CURVES = 50


class Judge(NamedTuple):
    rows: NewRows  # whose y is the true mean
    noise: Array
    noise_se: Array
    family: GLM | None  # in whose deviance; None for squared error
    mode: Mode

    def of_fits(self, fits: Fit) -> BiasVariance:
        xp, rows = self.mode.xp, self.rows
        scale: Literal["mean", "link"] = "mean" if self.family is None else "link"

        def evaluate(some: Fit, _: Array) -> Tile:
            return Tile(rows.predict(some, scale), some.ok[:, None])

        unknown = [(fits.ok[:, None] & ~block.determined(fits)).sum(0) for block in rows.blocks(len(fits))]
        counts = zip(unknown, rows.blocks(len(fits)), strict=True)
        undetermined = xp.concatenate([xp.broadcast_to(n, len(own.X)) for n, own in counts])
        tiles = tiles_of(fits, self.rows.y.size, evaluate)
        return self._split(tiles, (~fits.ok).sum(), undetermined, fits)

    def of_predictions(self, means: Array) -> BiasVariance:
        xp, family = self.mode.xp, self.family
        step = max(MAX_CELLS // self.rows.y.size, 1)
        ok = xp.isfinite(means).reshape(len(means), -1).all(1, keepdims=True)
        if not self.mode.traced and not ok.any():
            raise ValueError("every replicate gave a prediction that is not finite")
        eta = means if family is None else family.eta_of(means)
        tiles = [Tile(eta[begin : begin + step], ok[begin : begin + step]) for begin in range(0, len(eta), step)]
        return self._split(lambda: iter(tiles), (~ok).sum(), xp.zeros(len(self.rows.X), int), None)

    def _split(self, tiles: Tiles, n_failed: Array, undetermined: Array, fits: Fit | None) -> BiasVariance:
        xp = self.mode.xp
        first = xp.asarray(next(tiles()).predictions)[:N_CURVES]
        *both, mean = decompose(tiles, self.rows.y, self.family)
        if self.family and not self.mode.traced and not xp.isfinite(both[1].bias2 + both[1].variance):
            raise ValueError(
                "some predictions are on or beyond the edge of the mean's range, where the deviance is infinite"
            )
        # The noise is given, or was simulated for each row apart.
        noises = (self.noise, self.noise_se), (self.noise.mean(), _length(self.noise_se.ravel()) / self.noise.size)
        by_row, survivors = (
            Average(
                *(parts.bias2[()], parts.variance[()], noise, parts.bias2 + parts.variance + noise),
                *(parts.bias2_se[()], parts.variance_se[()], se, _length(xp.stack([parts.error_se, se]))),
            )
            for parts, (noise, se) in zip(both, noises, strict=True)
        )
        # The replicates that fail are the wildest, so the others alone would flatter the method.
        by_row, average = (_unless(n_failed > 0, parts) for parts in (by_row, survivors))
        curves = xp.array(first if self.family is None else means_of(self.family, fresh(first)))
        loss = "squared error" if self.family is None else "deviance"
        return BiasVariance(
            *by_row, average, survivors, mean, curves, self.rows.X, self.rows.y, n_failed, undetermined, fits, loss
        )


def simulate_noise(world: World, X_test: Any, family: GLM, sampler: Sampler, size: int) -> tuple[Array, Array]:
    """Return the mean deviance of `size` new responses at each test row, and its standard error."""
    truth = world.truth(X_test)

    def deviance(key: jax.Array) -> Array:
        eta = family.eta_of(jnp.asarray(truth, float)).T
        y = world.respond(jax.random.fold_in(key, 2**31 - 2), X_test)
        return jnp.where(jnp.isinf(eta) if eta.ndim == 1 else False, 0, 2 * family.loss(eta, y))

    draw = sampler.mapped(deviance, truth)
    width = min(size, max(MAX_CELLS // truth.size, 1))
    count, sums = -(-size // width) * width, np.zeros((2, len(X_test)))
    for begin in range(0, count, width):
        drawn = draw(np.arange(begin, begin + width, dtype=np.int32))
        drawn = drawn if is_traced(drawn) else np.asarray(drawn, float)
        sums = sums + namespace(drawn).stack([drawn.sum(0), (drawn * drawn).sum(0)])
    mean, square = sums / count
    if not is_traced(mean) and not np.isfinite(mean).all():
        raise ValueError(
            f"the world's responses must be {family.support.rstrip(',')} for the deviance of {family.label}"
        )
    return mean, (namespace(mean).maximum(square - mean * mean, 0) / (count - 1)) ** 0.5


def _unless(failed: Array, parts: Average) -> Average:
    """Put NaN for all but the noise, if some replicates `failed`."""
    unknown = Average(*(namespace(failed, part).where(failed, np.nan, part)[()] for part in parts))
    return unknown._replace(noise=parts.noise, noise_se=parts.noise_se)


def _length(values: Array) -> Array:
    return (values * values).sum(0) ** 0.5
