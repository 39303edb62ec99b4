"""The result of a jackknife."""

from typing import Any

import numpy as np

from jaxreg.arrays import Array, Float, is_traced, namespace, pytree
from jaxreg.distributions import critical
from jaxreg.fitting.members import tally
from jaxreg.fitting.result import Fit
from jaxreg.guards import unguarded_methods
from jaxreg.resampling.boot import statistics
from jaxreg.resampling.boot.delta_method import FEW, DeltaMethod, has_leverage
from jaxreg.resampling.boot.experiment import Experiment
from jaxreg.text import frame, table


@unguarded_methods
@pytree
class Jackknife:
    """A fit, and its refits without each row or cluster. Statistics list the intercept first.

    They are NaN for a coefficient that some refit does not give, since the row that it lacks is the one that matters.

    Attributes:
        fit: The fit to the full data.
        fits: One refit for each row, or for each cluster in the sorted order of the labels.
        counts: How many deletions each refit stands for: 1, a frequency weight, or 0 for a row of weight 0.
    """

    fit: Fit
    fits: Fit
    counts: Float[Array, " B"]
    experiment: Experiment

    @property
    def se(self) -> Array:
        """Return the standard errors."""
        return self._moments()[1]

    @property
    def bias(self) -> Array:
        """Return the bias, to subtract from the estimates. It is NaN where rounding would pass a twentieth of `se`."""
        return self._moments()[0]

    def interval(self, level: float = 0.95) -> Float[Array, "k 2"]:
        """Return Student's intervals, on one degree of freedom fewer than there are deletions.

        A coefficient that only a few rows or clusters decide has as few degrees of freedom as those give it.
        """
        reach = critical(level, self._freedom()) * self.se
        return namespace(reach).stack([self.fit.params - reach, self.fit.params + reach], axis=-1)

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Return a "pandas" or "polars" dataframe, with a row for each coefficient."""
        return frame({"term": self.fit.all_names, **self._columns("lower", "upper")}, backend)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.fit.status):
            return f"Jackknife({self.fits!r})"
        heading = f"Jackknife of {self.fit.label}: {tally(self.fits.status[self.counts > 0])}"
        return f"{heading}\n{table(self.fit.all_names, self._columns('2.5%', '97.5%'))}"

    def _freedom(self) -> Array:
        if self.fit.status.ndim:
            return statistics.over_a_stack(Jackknife._freedom, self)
        xp = namespace(self.counts)
        usual = xp.broadcast_to(self.counts.sum() - 1, self.fit.params.shape)
        if not has_leverage(self.experiment):
            return usual
        df = DeltaMethod.of_coefficients(self.fit, self.fits, self.experiment).freedom[0].reshape(usual.shape)
        return xp.where(df < FEW, df, usual)

    def _moments(self) -> tuple[Array, Array]:
        xp = namespace(self.counts)
        limits, determined, _ = statistics.coefficients(self.fits)
        counts = xp.moveaxis(self.counts, -1, 0)
        counts = counts.reshape(counts.shape + (1,) * (limits.ndim - counts.ndim))
        sound, total = determined & xp.isfinite(limits), counts.sum(0)
        changes = xp.where(sound, limits - self.fit.params[None], 0)
        mean = (counts * changes).sum(0) / total
        se = xp.sqrt((counts * xp.square(changes - mean[None])).sum(0) * (total - 1) / total)
        known = (sound | (counts == 0)).all(0)
        resolved = total * float(np.finfo(se.dtype).eps) * abs(self.fit.params) <= se / 20
        return xp.where(known & (resolved | (se == 0)), (total - 1) * mean, np.nan), xp.where(known, se, np.nan)

    def _columns(self, lower: str, upper: str) -> dict[str, np.ndarray]:
        ends = dict(zip((lower, upper), np.moveaxis(np.asarray(self.interval()), -1, 0), strict=True))
        columns = {"estimate": self.fit.params, "se": self.se, "bias": self.bias, **ends}
        return {name: np.ravel(column) for name, column in columns.items()}
