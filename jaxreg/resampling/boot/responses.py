"""New responses about a fit: for the residual, wild and parametric schemes, and for prediction bands."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float, Int, fresh, is_traced, namespace, pytree, replaced, static
from jaxreg.execution.executors import elementwise
from jaxreg.fitting.result import Fit
from jaxreg.inputs.streams import as_keys, keys_of, multiply_high
from jaxreg.linalg.products import dot
from jaxreg.linalg.variates import open_uniform
from jaxreg.models.families.base import GLM, Family
from jaxreg.models.families.classical import Gaussian
from jaxreg.resampling.boot.draws import Resampler
from jaxreg.resampling.boot.influence import Influence
from jaxreg.resampling.boot.schemes import is_penalised
from jaxreg.resampling.boot.summaries import sparsity
from jaxreg.resampling.rows import NewRows
from jaxreg.solvers.leverage import leverages
from jaxreg.solvers.normal_equations import orthonormal
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.weighted_design import WeightedDesign

WEBB = np.sqrt([1.5, 1, 0.5, 0.5, 1, 1.5]) * [-1, -1, -1, 1, 1, 1]  # a few clusters have too few patterns of signs


def is_additive(family: Family) -> bool:
    """Tell whether a residual may be moved to another row, or have its sign changed."""
    return isinstance(family, Gaussian) or family.robust


def check_scheme(scheme: str, problem: Problem) -> None:
    family = problem.family
    if scheme != "parametric" and not is_additive(family):
        other = "'parametric' or " * isinstance(family, GLM)
        raise ValueError(f"the {scheme} scheme needs additive errors, which {family.label} lacks; use {other}'pairs'")
    if scheme == "parametric" and not isinstance(family, GLM):
        raise ValueError(f"{family.label} is a loss and not a distribution, so no response can be drawn from it")
    if scheme == "parametric" and isinstance(family, GLM) and not is_traced((family, problem.weights)):
        family.check_drawable(problem.weights)


def _quantile_pull(residuals: Array, counted: Array, tau: Array) -> Array:
    """Tell how far a row of leverage 1 draws a quantile fit: its slope, over the density of the residuals at 0."""
    spacing = sparsity(residuals, counted, tau)
    return spacing * namespace(residuals).where(residuals < -1e-6 * spacing, tau - 1, tau)


@pytree
class Noise:
    """This is how the responses scatter about a fit. Its arrays are harmless on the rows that do not count."""

    family: Family
    mean: Float[Array, "*classes n"]
    residuals: Float[Array, " n"]  # at weight 1, and widened by what fitting took from them
    counts: Float[Array, " n"]  # of the observations that each row stands for
    weights: Float[Array, " n"]  # those that are precisions
    dispersion: Float[Array, ""]
    scheme: str = static()

    @classmethod
    def of(
        cls, fit: Fit, problem: Problem, scheme: str, *, repeats: bool = False, clustered: Influence | None = None
    ) -> "Noise":
        """Residuals are widened for the leverage of their rows or, if they are `clustered`, of their clusters.

        A penalised fit may pass near every row, so its residuals are about those of fits without their own rows.
        """
        held_out = is_penalised(problem)
        rows, family = NewRows.in_problem(problem), fit.filled(0.0).family
        xp = namespace(rows.X)
        counted = rows.weights > 0
        n_classes = family.n_predictors
        mean = xp.where(counted[None], xp.atleast_2d(rows.predict(fit).T), family.typical_mean / n_classes)
        mean = mean if n_classes > 1 else mean[0]
        weights = xp.where(counted & (not (family.robust or repeats)), rows.weights, 1)
        counts = rows.weights if repeats else counted.astype(weights.dtype)
        residuals, dispersion = xp.zeros_like(weights), xp.ones((), weights.dtype)
        if is_additive(family) or (isinstance(family, GLM) and family.dispersed):
            residuals = xp.where(counted, rows.y - mean, 0) * xp.sqrt(weights)
            room = xp.maximum(1 - leverages(problem) / xp.maximum(counts, 1), float(np.finfo(mean.dtype).eps) ** 0.5)
            if not is_traced(room) and (counts * room).sum() < 0.01 and not held_out:
                raise ValueError("the fit passes through every row, so it has no residuals to learn the noise from")
            if isinstance(family, GLM):
                squares = (counts * xp.square(residuals) / family.unit_variance(mean)).sum()
                dispersion = squares / (counts * room ** (1 + held_out)).sum()
            if scheme == "wild" and (tau := getattr(family, "tau", None)) is not None:
                residuals = residuals + (1 - room) * _quantile_pull(residuals, counted, tau)
            elif clustered is not None:
                places = clustered.sample.places[0]
                raw = (residuals / xp.sqrt(weights))[places]
                for _ in range(1 + held_out):
                    raw = clustered.widen(raw)
                residuals = xp.where(counted, raw[xp.argsort(places)], 0) * xp.sqrt(weights)
            else:
                residuals = residuals / (room if held_out else xp.sqrt(room))
        if scheme == "residual" and not family.robust:  # a robust fit has centred them in its own sense
            residuals = residuals - (counts * residuals).sum() / counts.sum()
        return cls(family, mean, residuals, counts, weights, xp.asarray(dispersion), scheme)

    def unshrunk(self, problem: Problem) -> "Noise":
        """Move to the least-squares fit in place of a penalised one, whose refits would be shrunk twice."""
        if not (is_penalised(problem) and self.family.quadratic):
            return self
        sample = WeightedDesign.of(problem)
        design = dot(sample.columns, orthonormal(sample.columns, sample.weights, sample.magnitude)[0])
        taken = dot(design, dot(sample.weights * (sample.y - self.mean[sample.places]), design))
        return replaced(self, mean=self.mean + sample.spread_over(taken, problem.n_rows, 0))

    def draw(self, resampler: Resampler, resamples: Int[Array, " T"]) -> Float[Array, "T n"]:
        """Draw the responses of these resamples."""
        if isinstance(family := self.family, GLM) and self.scheme == "parametric":
            # With the rows that count first, those that do not change no draw.
            order = slice(None) if resampler.order is None else resampler.order
            mean, precision = self.mean[..., order], self.weights[order] / self.dispersion
            drawn = jax.vmap(lambda key: family.draw(key, mean, precision))(keys_of(resampler.words, resamples))
            return jnp.asarray(drawn).at[:, order].set(drawn)
        bits = resampler.bits(resamples)
        if self.scheme == "residual":
            errors = self.residuals[resampler.slot_of(multiply_high(bits, resampler.total))]
        elif (tau := getattr(family, "tau", None)) is not None:
            # Feng, He and Hu's multipliers (2011), whose tau quantile is 0.
            below = open_uniform(bits).astype(self.mean.dtype) < tau
            errors = 2 * xp.where(below, -tau, 1 - tau) * xp.abs(self.residuals)[None]
        else:
            factors = xp.asarray([-1, 1] if resampler.clusters is None else WEBB, self.mean.dtype)
            errors = factors[multiply_high(bits, np.array(len(factors), np.uint32))] * self.residuals[None]
        return self.mean[None] + errors / xp.sqrt(self.weights)[None]

    def about(self, words: Array, means: Float[Array, "B m"], weights: Float[Array, " m"]) -> Float[Array, "B m"]:
        """Draw a new response for each of the means. The rows share their random numbers, to keep a band smooth."""
        if isinstance(self.family, GLM) and self.scheme == "parametric":
            return _from_the_family(*fresh((self.family, self.dispersion, words, means, weights)))
        return _with_residuals(self.residuals, self.counts, means, None if self.family.robust else weights)


@jax.jit
def _from_the_family(family: GLM, dispersion: Array, words: Array, means: Array, weights: Array) -> Array:
    def column(mean: Array, weight: Array) -> Array:
        return family.draw(as_keys(~words), mean, jnp.broadcast_to(weight / dispersion, len(means)))

    usable = jnp.isfinite(means)
    drawn = jax.vmap(column, (1, 0), 1)(jnp.where(usable, means, family.typical_mean), weights)
    return jnp.where(usable, drawn, means)


@elementwise(passes=3)
def _with_residuals(residuals: Array, counts: Array, means: Array, weights: Array | None) -> Array:
    """Add evenly spaced quantiles of the residuals, which add no error of their own. The refits are in random order."""
    order = xp.argsort(residuals)
    levels = (xp.arange(len(means), dtype=means.dtype) + 0.5) / len(means) * counts.sum()
    errors = residuals[order[xp.searchsorted(xp.cumsum(counts[order]), levels)]]
    return means + errors[:, None] / (1 if weights is None else xp.sqrt(weights)[None])
