"""The choice of a covariance, and the middle of its sandwich, whose bread the basis has taken in."""

from numbers import Integral
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from jaxreg.array_api import following
from jaxreg.arrays import Array, Float, Int, is_traced, namespace
from jaxreg.inputs.frames import ways_of
from jaxreg.inputs.keys import read_codes
from jaxreg.linalg.products import dot
from jaxreg.linalg.roots import held, root
from jaxreg.linalg.segments import Segments, each_matrix, squares
from jaxreg.models.families.base import GLM, Family
from jaxreg.models.families.evaluation import evaluate
from jaxreg.models.families.robust import Quantile
from jaxreg.statistics import clustering
from jaxreg.statistics.autocorrelation import newey_west
from jaxreg.statistics.bias_reduction import is_one
from jaxreg.statistics.linearised import Linearised
from jaxreg.statistics.satterthwaite import ByRow, Middle

Kind = Literal["classical", "robust", "HC0", "HC1", "HC2", "HC3", "CR2", "cluster", "newey-west"]
SHORTFALL, SIGNIFICANT = 0.1, 3.0  # of the observed information: as a share of the expected, and in standard errors


class Covariance(NamedTuple):
    kind: str
    ways: tuple[Any, ...]  # of clustering: each has a label for each row
    lags: int | None

    @classmethod
    def of(cls, family: Family, kind: Kind | None, clusters: Any, lags: int | None) -> "Covariance":
        usual = "classical" if isinstance(family, GLM) else "robust"
        chosen = kind or ("CR2" if clusters is not None else "newey-west" if lags is not None else usual)
        if chosen not in get_args(Kind):
            raise ValueError(f"cov must be one of {list(get_args(Kind))}, got {kind!r}")
        if (clusters is not None) != (chosen in ("CR2", "cluster")) or (lags is not None and chosen != "newey-west"):
            raise ValueError(
                "cov='CR2' or 'cluster' goes with clusters=, a label for each row, and cov='newey-west' with lags="
            )
        if lags is not None and not (isinstance(lags, Integral) and lags >= 0):
            raise ValueError(f"lags must be a non-negative integer, got {lags!r}")
        if chosen == "classical" != usual:
            raise ValueError(f"{family.label} is a loss and not a distribution, so it has only sandwich errors")
        if chosen in ("HC2", "HC3") and (family.n_predictors > 1 or isinstance(family, Quantile)):
            raise ValueError(f"{chosen} is not defined for {family.label}; use cov='robust'")
        return cls(chosen, () if clusters is None else ways_of(clusters), lags)

    @property
    def arrays(self) -> list[Any]:
        """The labels that could be traced."""
        return [way for way in self.ways if hasattr(way, "shape")]

    @property
    def has_df(self) -> bool:
        """Whether the tests allow for the sandwich's own noise, whatever the family."""
        return self.kind in ("robust", "CR2", "cluster") or (self.kind == "newey-west" and self.lags is None)

    def codes(self, weights: Float[Array, "#B n"]) -> Int[Array, "1 n ways"] | None:
        """Number each row's clusters. Only rows to which some member gives weight need a label."""
        if not self.ways:
            return None
        counted = (weights != 0).any(0)
        ways = [read_codes("clusters", way, counted)[0] for way in self.ways]
        if not is_traced((ways, counted)) and any(np.count_nonzero(np.bincount(own, counted)) == 1 for own in ways):
            raise ValueError("clusters must hold at least 2 different labels")
        return namespace(*ways).stack(ways, -1)[None]

    def label(self, n_rows: Array) -> str:
        if self.lags is None or is_traced(n_rows) or len(lags := np.unique(np.clip(n_rows - 1, 0, self.lags))) > 1:
            return {"cluster": "clustered", "newey-west": "Newey-West"}.get(self.kind, self.kind)
        return f"Newey-West ({lags[0]:.0f} lags)"

    def middle(self, near: Linearised, ways: list[Segments]) -> Middle:
        if ways:
            middle = clustering.bias_reduced(near, ways) if self.kind == "CR2" else clustering.plain(near, ways)
        elif self.kind == "newey-west":
            middle = Middle(*newey_west(near, self.lags), unseen_rows(near))
        else:
            middle = self._by_row(near)
        if isinstance(near.family, Quantile) and self.has_df:
            middle = middle._replace(variabilities=(*middle.variabilities, _density_noise(near)))
        return middle if near.canonical else _with_observed_bread(middle, near, ways)

    def _by_row(self, near: Linearised) -> Middle:
        sample, family, xp = near.sample, near.family, namespace(near.design)
        freedom = sample.size - near.rank
        factors = (sample.size / freedom)[..., None] / near.repeats if self.kind == "HC1" else 1 / near.repeats
        if isinstance(family, Quantile):  # The slope's variance is known, whatever the leverage.
            scores = near.design * (sample.weights * xp.sqrt(family.tau * (1 - family.tau)))[..., None]
            return Middle(dot(scores.mT * factors[..., None, :], scores), freedom, unseen_rows(near))
        factors = factors / room_of_rows(near) ** {"robust": 1, "HC2": 1, "HC3": 2}.get(self.kind, 0)
        scores = near.scores * sample.weights[..., None]
        middle = Middle(dot(scores.mT * factors[..., None, :], scores), freedom, unseen_rows(near))
        return middle._replace(variabilities=(variability_of_rows(near),)) if self.kind == "robust" else middle


def room_of_rows(near: Linearised) -> Float[Array, "*B n"]:
    """Return one less the leverage of each row, or of each of its repeats, with infinity in place of 0."""
    xp = namespace(near.design)
    # A multinomial's row has a leverage for each class but one, and their mean stands for all.
    leverage = near.leverage / near.repeats / max(near.family.n_predictors - 1, 1)
    return xp.where(is_one(leverage), np.inf, 1 - leverage)


def variability_of_rows(near: Linearised) -> ByRow:
    """Describe how HC2 varies from sample to sample."""
    rows = near.whitened * near.stacked(root(near.variances)[..., None])
    spread = near.stacked((near.repeats * room_of_rows(near))[..., None] ** -0.25)
    return ByRow(squares(rows), rows * spread * max(near.family.n_predictors - 1, 1) ** 0.25)


def unseen_rows(near: Linearised) -> Float[Array, "*B r r"]:
    """Return the projection on the directions that one row alone determines."""
    xp = namespace(near.design)
    alone = is_one(held(near.leverage) / near.repeats)
    if xp is np and not alone.any():
        return np.zeros((near.design.shape[-1],) * 2, near.design.dtype)
    if near.family.n_predictors > 1:
        return clustering.unseen(near, [Segments(xp.cumsum(xp.ones(alone.shape, np.int32), -1) - 1, alone.shape[-1])])
    return squares(held(near.whitened) * alone[..., None].astype(near.design.dtype))


def _density_noise(near: Linearised) -> ByRow:
    """A quantile's variance goes as one over the square of a density, which is a sum over the rows near the fit."""
    return ByRow(squares(near.whitened), near.whitened * ((2 / near.repeats) ** 0.25)[..., None])


def _with_observed_bread(middle: Middle, near: Linearised, ways: list[Segments]) -> Middle:
    """The expected information stands for the observed, unless the data show that it claims too much."""
    xp, design, sample = namespace(near.design), near.design, near.sample
    with following(near.eta):
        curvature = evaluate(near.family, "second_derivative", near.eta, xp.broadcast_to(sample.y, near.eta.shape))
    excess = sample.weights * curvature - near.working
    change = xp.nan_to_num(dot(design.mT * excess[..., None, :], design))
    axes = held(near.basis) / xp.maximum(xp.linalg.norm(held(near.basis), axis=-1, keepdims=True), 1e-30)
    parts = held(excess)[..., None] * xp.square(dot(held(design), axes.mT))  # for each standard coefficient
    spread = ways[0].broadcast_to(excess.shape).sums(parts) if ways else parts / xp.sqrt(near.repeats)[..., None]
    noise = xp.linalg.norm(spread, axis=-2)
    refuted = near.fit.ok & (parts.sum(-2) < -xp.maximum(SHORTFALL, SIGNIFICANT * noise)).any(-1)
    identity = xp.broadcast_to(xp.eye(design.shape[-1], dtype=design.dtype), change.shape)
    bread = each_matrix(xp.linalg.inv, identity + xp.where(refuted[..., None, None], change, 0))
    return middle._replace(matrix=dot(dot(bread, middle.matrix), bread), observed=refuted)
