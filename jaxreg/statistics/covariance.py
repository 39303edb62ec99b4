"""The covariance of the coefficients, as the middle of a sandwich whose bread the basis has taken in."""

import math
from numbers import Integral
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from jaxreg.arrays import Array, is_traced, namespace
from jaxreg.inputs.keys import read_codes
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

    def codes(self, weights: Array) -> Array | None:
        """Each row's cluster, (1, n), given the members' `weights` (B, n)."""
        if self.clusters is None:
            return None
        codes, _ = read_codes("clusters", self.clusters, counted := (weights != 0).any(0))
        if not is_traced((codes, counted)) and len(np.unique(codes[np.asarray(counted)])) == 1:
            raise ValueError("clusters must hold at least 2 different labels")
        return codes[None]

    def label(self, n_rows: Array) -> str:
        if self.kind != "newey-west" or is_traced(n_rows) or len(lags := np.unique(self._lags(np.asarray(n_rows)))) > 1:
            return {"cluster": "clustered", "newey-west": "Newey-West"}.get(self.kind, self.kind)
        return f"Newey-West ({lags[0]} lags)"

    def middle(self, near: Linearised, family: Family, clusters: Array | None) -> tuple[Array, Array]:
        """Of a sandwich: the matrix (r, r), and the degrees of freedom of its tests."""
        sample, xp = near.sample, namespace(near.design)
        n, freedom = sample.size, sample.size - near.rank
        scores = near.scores * sample.weights[..., None]
        if clusters is not None:
            codes = xp.take_along_axis(xp.asarray(clusters if n.ndim else clusters[0]), sample.places, -1)
            sums, total = _by_cluster(scores, sample.counts, codes)
            return dot(sums.mT, sums) * (total / (total - 1) * (n - 1) / freedom)[..., None, None], total - 1
        if self.kind == "newey-west":  # Bartlett's weights are what the squares of moving sums give
            rows = scores.shape[-2]
            lags, most = self._lags(n)[..., None, None], int(self._lags(np.asarray(rows)))
            totals = xp.cumsum(xp.pad(scores, [(0, 0)] * n.ndim + [(1, most), (0, 0)]), -2)
            ends = xp.arange(rows + most).reshape((1,) * n.ndim + (-1, 1))
            sums = totals[..., 1:, :] - xp.take_along_axis(totals, xp.maximum(ends - lags, 0), -2)
            return dot(sums.mT, sums) / (lags + 1).astype(sums.dtype), freedom
        if isinstance(family, Quantile):  # the slope's variance is known
            scores = near.design * (sample.weights * xp.sqrt(family.tau * (1 - family.tau)))[..., None]
        counts = xp.where(sample.counts > 0, sample.counts, 1)
        factors = (n / freedom)[..., None] / counts if self.kind == "HC1" else 1 / counts
        if self.kind in ("HC2", "HC3"):  # a row of leverage 1 has no residual, and tells nothing of its variance
            room = 1 - near.leverage / counts
            exact = room < float(np.finfo(room.dtype).eps) ** 0.6
            factors = xp.where(exact, 0, factors / xp.where(exact, 1, room) ** (1 + (self.kind == "HC3")))
        return dot(scores.mT * factors[..., None, :], scores), freedom

    def _lags(self, n: Array) -> Array:
        xp = namespace(n)
        return xp.maximum(xp.minimum(4 * (n / 100) ** (2 / 9) if self.lags is None else self.lags, n - 1), 0).astype(
            int
        )


def _by_cluster(scores: Array, counts: Array, codes: Array) -> tuple[Array, Array]:
    """The clusters' sums of `scores`, among rows of zeros; and how many clusters count."""
    xp = namespace(scores)
    *members, n, r = scores.shape
    order = xp.argsort(codes, axis=-1)
    steps = xp.diff(ordered := xp.take_along_axis(codes, order, -1), axis=-1, prepend=ordered[..., :1]) > 0
    ranks = xp.take_along_axis(xp.cumsum(steps, -1), xp.argsort(order, axis=-1), -1)  # which are below n
    size = math.prod(members)
    slots = (ranks + n * xp.arange(size).reshape(*members, 1)).ravel()
    sums = sum_by(slots, scores.reshape(-1, r), size * n).reshape(scores.shape)
    sizes = sum_by(slots, xp.broadcast_to(counts, scores.shape[:-1]).ravel(), size * n).reshape(*members, n)
    return sums, (sizes > 0).sum(-1).astype(scores.dtype)
