"""The covariance of the coefficients, as the middle of a sandwich whose bread the basis has taken in."""

from numbers import Integral
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from jaxreg.arrays import Array, is_traced, namespace
from jaxreg.inputs.labels import read_codes
from jaxreg.linalg.products import dot, sum_by
from jaxreg.models.families.base import GLM, Family
from jaxreg.models.families.robust import Quantile
from jaxreg.statistics.linearised import Linearised

Kind = Literal["classical", "HC0", "HC1", "HC2", "HC3", "cluster", "newey-west"]


class Covariance(NamedTuple):
    kind: str
    clusters: Any
    lags: int | None

    @classmethod
    def of(cls, family: Family, kind: Kind | None, clusters: Any, lags: int | None) -> "Covariance":
        usual = "classical" if isinstance(family, GLM) else "HC0" if isinstance(family, Quantile) else "HC1"
        chosen = kind or ("cluster" if clusters is not None else "newey-west" if lags is not None else usual)
        if chosen not in get_args(Kind):
            raise ValueError(f"cov must be one of {list(get_args(Kind))}, got {kind!r}")
        if (clusters is not None) != (chosen == "cluster") or (lags is not None and chosen != "newey-west"):
            raise ValueError("cov='cluster' goes with clusters=, a label for each row, and cov='newey-west' with lags=")
        if lags is not None and not (isinstance(lags, Integral) and lags >= 0):
            raise ValueError(f"lags must be a non-negative integer, got {lags!r}")
        if chosen == "classical" != usual:
            raise ValueError(f"{family.label} is a loss and not a distribution, so it has only sandwich errors")
        if chosen in ("HC2", "HC3") and (family.n_predictors > 1 or isinstance(family, Quantile)):
            raise ValueError(f"{chosen} needs leverages, which {family.label} lacks; use HC0 or HC1")
        return cls(chosen, clusters, lags)

    def middle(self, near: Linearised, family: Family, counted: Array) -> tuple[Array, Array, int | None]:
        """Of a sandwich: the matrix (r, r); the degrees of freedom of its tests; and the lags, if it has any."""
        sample, xp = near.sample, namespace(near.design)
        n, freedom = sample.size, sample.size - near.rank
        scores = near.scores * sample.weights[:, None]
        if self.kind == "cluster":
            codes, count = read_codes("clusters", self.clusters, counted)
            codes = xp.asarray(codes)[sample.places]
            total = (sum_by(codes, sample.counts, count) > 0).sum().astype(scores.dtype)
            if not is_traced(total) and total < 2:
                raise ValueError("clusters must hold at least 2 different labels")
            sums = sum_by(codes, scores, count)
            return dot(sums.T, sums) * total / (total - 1) * (n - 1) / freedom, total - 1, None
        if self.kind == "newey-west":
            rows = len(scores) if is_traced(n) else float(n)
            lags = min(int(4 * (rows / 100) ** (2 / 9)) if self.lags is None else self.lags, len(scores) - 1)
            # Bartlett's weights are what the squares of moving sums give.
            totals = xp.cumsum(xp.pad(scores, ((lags + 1, lags), (0, 0))), 0)
            sums = totals[lags + 1 :] - totals[: -lags - 1]
            return dot(sums.T, sums) / (lags + 1), freedom, lags
        if isinstance(family, Quantile):  # the slope's variance is known
            scores = near.design * (sample.weights * xp.sqrt(family.tau * (1 - family.tau)))[:, None]
        counts = xp.where(sample.counts > 0, sample.counts, 1)
        factors = n / freedom / counts if self.kind == "HC1" else 1 / counts
        if self.kind in ("HC2", "HC3"):  # a row of leverage 1 has no residual, and tells nothing of its variance
            room = 1 - near.leverage / counts
            exact = room < float(np.finfo(room.dtype).eps) ** 0.6
            factors = xp.where(exact, 0, factors / xp.where(exact, 1, room) ** (1 + (self.kind == "HC3")))
        return dot(scores.T * factors[None], scores), freedom, None
