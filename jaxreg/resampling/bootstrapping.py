"""The bootstrap."""

import warnings
from typing import Any, Literal

import jax
import numpy as np

from jaxreg.arrays import Array, is_traced, namespace, pytree
from jaxreg.fitting import eager, implicit
from jaxreg.fitting.drawn import solve_drawn
from jaxreg.fitting.errors import raise_if_failed
from jaxreg.fitting.result import Fit, read_start, tally
from jaxreg.inputs.assembly import build_problem
from jaxreg.inputs.data import read_data
from jaxreg.inputs.route import Route
from jaxreg.inputs.values import check_values
from jaxreg.models.model import Model
from jaxreg.resampling.draws import Resampler, Scheme, WeightKind, check_count, key_words
from jaxreg.resampling.summaries import mean_and_spread, quantile
from jaxreg.text import table

MAX_SHARE_UNUSED = 0.01


@pytree
class Bootstrap:
    """A fit and its refits. Statistics have one entry for each coefficient, the intercept first.

    Attributes:
        fit: The fit to the full data.
        fits: The batch of refits.
    """

    fit: Fit
    fits: Fit
    resampler: Resampler

    @property
    def se(self) -> Array:
        """Standard errors, from the refits that succeeded and that determine the coefficient."""
        if not is_traced(self) and (advice := self._advice()):
            warnings.warn(advice, stacklevel=2)
        return self._se()

    @property
    def n_failed(self) -> Array:
        return (~self.fits.ok).sum(-1)

    @property
    def n_left_out(self) -> Array:
        """For each coefficient, the number of refits that do not determine it, as when a rare dummy is lost."""
        return (self._by_refit(self.fits.null_vector) != 0).sum(0)

    def interval(self, level: float = 0.95, method: Literal["percentile"] = "percentile") -> Array:
        """Confidence intervals (k, 2), whose ends may be infinite.

        Failed refits are not dropped, which would make intervals too short. A separated one counts with its
        limits, and any other against both tails.
        """
        if method != "percentile":
            raise ValueError(f"method must be 'percentile', got {method!r}")
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95, got {level}")
        limits, used = self._by_refit(self.fits.limit), self._by_refit(self.fits.null_vector) == 0
        xp = namespace(limits)
        lower = quantile(xp.where(xp.isnan(limits), -xp.inf, limits), used, (1 - level) / 2)
        upper = quantile(xp.where(xp.isnan(limits), xp.inf, limits), used, (1 + level) / 2)
        return xp.where(self.fit.identified[..., None], xp.stack([lower, upper], axis=-1), xp.nan)

    def resample_weights(self, i: Any) -> Array:
        """The weights with which `fit` reproduces refit `i`: (n,), or (T, n) for an array of T indices."""
        route = Route.of([self.resampler.weights], (self, i))
        i, size = namespace(i).asarray(i), len(self.fits)
        if not is_traced(i) and (i.dtype.kind not in "iu" or ((i < -size) | (i >= size)).any()):
            raise IndexError(f"resample {i} is not an index into a bootstrap of {size}")
        with route.entered():
            resampler = jax.tree.map(lambda leaf: leaf[...], self.resampler)  # JAX must see new array objects
            weights = resampler.draw((i % size).astype(np.int32).reshape(-1))
            return route.xp.array(weights, route.dtype).reshape(*i.shape, -1)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.fit.status):
            return f"Bootstrap({self.fits!r})"
        lower, upper = np.reshape(self.interval(), (-1, 2)).T
        columns = {"coef": np.ravel(self.fit.params), "se": np.ravel(self._se()), "2.5%": lower, "97.5%": upper}
        if self.n_left_out.any():
            columns["left out"] = np.ravel(self.n_left_out)
        scheme = self.resampler.scheme.capitalize()
        heading = f"{scheme} bootstrap of {self.fit.family.label}: {tally(self.fits.status)}"
        return "\n".join(filter(None, [heading, table(self.fit.all_names, columns), self._advice()]))

    def _by_refit(self, values: Array) -> Array:
        """With the refits on the first axis, where a caller's `vmap` may have put others."""
        return namespace(values).moveaxis(values, self.fit.status.ndim, 0)

    def _se(self) -> Array:
        _, se, _ = mean_and_spread(self._by_refit(self.fits.filled(0.0).params), self._by_refit(self.fits.identified))
        return namespace(se).where(self.fit.identified, se, np.nan)

    def _advice(self) -> str:
        unused = int((~self._by_refit(self.fits.identified) & self.fit.identified[None]).sum(0).max())
        size = self.fits.status.shape[-1]
        if unused <= MAX_SHARE_UNUSED * size:
            return ""
        return (
            f"Up to {unused:,} of {size:,} refits failed or left a coefficient undetermined, and se ignores "
            f"them, so it may be too small. The Bayesian bootstrap, scheme='bayesian', keeps every row in every refit."
        )


def bootstrap(
    model: Model,
    X: Any,
    y: Any,
    *,
    n_resamples: int = 2000,
    key: Any = 0,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    start: Any = None,
    scheme: Scheme = "pairs",
    weight_kind: WeightKind = "prior",
) -> Bootstrap:
    """Fit `model`, then refit it to resamples of the rows. The data arguments and errors are those of `fit`.

    Args:
        n_resamples: The number of refits.
        key: An int or a JAX key. Two models bootstrapped with one key see the same resamples.
        scheme: "pairs" draws rows with replacement, and multiplies each weight by its row's count.
            "bayesian" multiplies each by an exponential variate.
        weight_kind: "frequency" if a weight is a number of repeats, each of which is then drawn on its own.
    """
    data, schema = read_data(model, X, y, weights, offset, exposure, batch=False)
    size, words, start = check_count("n_resamples", n_resamples), key_words(key), read_start(start)
    route = Route.of(data, (model, key, start))
    with route.entered():
        problem = build_problem(model, data, schema, start, route, batch=False)
        if route.on_host:
            check_values(problem.family, data, schema)
        resampler = Resampler.of(
            route.xp.array(words), route.xp.array(problem.weights[0], route.dtype), scheme, weight_kind
        )
        placed = jax.device_put(jax.tree.map(lambda leaf: leaf[...], resampler))

        def draw(resamples: Array) -> dict[str, Array]:
            return {"weights": placed.draw(resamples)}

        if route.traced:
            solution = implicit.solve(problem)
            full = Fit.from_solution(solution, problem, schema, 0)
            refits = solve_drawn(problem.replace(start=route.xp.where(full.ok, solution.coef, np.nan)), size, draw)
        else:
            batch = eager.Batch(problem, size, draw)
            solution = batch.solve_like_a_member(problem)
            full = Fit.from_solution(solution, problem, schema, 0)
            raise_if_failed(full, data)
            refits = batch.solve(solution.coef)
        return Bootstrap(full, Fit.from_solution(refits, problem, schema), resampler)
