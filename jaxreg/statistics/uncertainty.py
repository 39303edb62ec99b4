"""The figures that an `Inference` holds, as measured on a linearised fit or a tile of them."""

from numbers import Real
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array, is_traced, masked, namespace, with_rank
from jaxreg.fitting.result import Fit
from jaxreg.inputs.data import Data, WeightKind, are_repeats
from jaxreg.linalg.products import dot
from jaxreg.linalg.roots import held, root, square_root
from jaxreg.models.families.base import GLM, Family
from jaxreg.models.families.robust import Quantile
from jaxreg.models.model import Model
from jaxreg.models.penalties import Firth
from jaxreg.solvers.normal_equations import orthonormal
from jaxreg.solvers.problem import Status
from jaxreg.statistics.clustering import segments
from jaxreg.statistics.covariance import Covariance, Kind
from jaxreg.statistics.inference import Inference, about_zero
from jaxreg.statistics.likelihood import Likelihood
from jaxreg.statistics.linearised import Linearised
from jaxreg.statistics.profile import Profile
from jaxreg.statistics.satterthwaite import Sandwich, kept_numbers, lengthened
from jaxreg.statistics.scatter import Scatter

Dispersion = Literal["pearson"] | float | None


class Figures(NamedTuple):
    """The fields of an `Inference` that each member of a batch has for itself."""

    centred_root: Array
    df: Array | None
    n_rows: Array
    df_resid: Array
    dispersion: Array
    deviance: Array
    null_deviance: Array
    loglik: Array
    n_parameters: Array
    exact: Array
    n_clusters: Array | None
    sandwich: Sandwich | None
    profile: Profile | None
    scatter: Scatter | None
    undetermined: Array | None


class Method(NamedTuple):
    """How the uncertainty is to be measured."""

    covariance: Covariance
    dispersion: Dispersion
    estimated: bool  # whether the dispersion is
    quasi: bool
    repeats: bool
    firth: bool

    @classmethod
    def of(
        cls,
        model: Model,
        data: Data,
        dispersion: Dispersion,
        weight_kind: WeightKind,
        cov: Kind | None = None,
        clusters: Any = None,
        lags: int | None = None,
    ) -> "Method":
        covariance = Covariance.of(model.family, cov, clusters, lags)
        family = model.family
        fixed = isinstance(dispersion, Real) and float(dispersion) > 0
        if dispersion is not None and not (isinstance(family, GLM) and (dispersion == "pearson" or fixed)):
            raise ValueError(
                f"dispersion must be 'pearson' or a positive number, for a distribution; got {dispersion!r}"
            )
        repeats = are_repeats(np.ones(1) if data.weights is None else data.weights, weight_kind)
        if repeats and covariance.kind == "newey-west":
            raise ValueError("rows in order of time cannot have frequency weights")
        firth = isinstance(model.penalty, Firth) and dispersion is None
        if isinstance(model.penalty, Firth) and covariance.kind != "classical":
            raise ValueError("Firth's tests come from its likelihood, so it has no sandwich; use jaxreg.bootstrap")
        dispersed = isinstance(family, GLM) and family.dispersed
        estimated = dispersion == "pearson" or (dispersion is None and dispersed)
        return cls(covariance, dispersion, estimated, not dispersed and dispersion not in (None, 1), repeats, firth)

    @property
    def fixed_dispersion(self) -> float:
        return 1 if self.dispersion is None or self.dispersion == "pearson" else self.dispersion

    def kept_numbers(self, family: Family, k: int, length: int) -> int:
        """Count the numbers that a member of a batch keeps for its contrasts, given `length` as in `measure`."""
        covariance, rank = self.covariance, min(k, length)
        if covariance.kind == "classical":
            return length * (rank + 3) * self.firth
        by_row = (covariance.kind == "robust") + (isinstance(family, Quantile) and covariance.has_df)
        by_cluster = len(covariance.ways) * (covariance.kind == "CR2")
        for_rows, for_clusters = (kept_numbers(rank, length, clustered=own) for own in (False, True))
        return (k + rank) * rank + by_row * for_rows + by_cluster * for_clusters

    def allows_for_theta(self, family: Family) -> bool:
        """Tell whether the errors take an estimate of theta for the truth, so that the tests must not."""
        return family.estimates and self.covariance.kind == "classical" and self.dispersion is None

    def measure(self, near: Linearised, intercepts: Array | None, clusters: Array | None, length: int = 0) -> Figures:
        """Measure a fit. The `clusters` are the codes of all the rows that the sample was taken from.

        A tile is given the `length` of the batch's longest member, in rows times classes, so that all have one shape.
        """
        xp, fit, family, sample = namespace(near.eta), near.fit, near.family, near.sample
        df_resid = sample.size * max(family.n_predictors - 1, 1) - near.rank
        floor = xp.zeros_like(df_resid)
        if isinstance(family, GLM) and self.estimated:
            squares = near.over_classes(xp.square(near.pearson())).sum(-1)
            # In an exact fit, a coefficient's rounding error must not pass for an effect.
            floor = near.rounding(squares) if family.n_predictors == 1 else floor
            scale = xp.where(df_resid > 0, xp.maximum(squares / xp.where(df_resid > 0, df_resid, 1), floor), np.nan)
        else:
            scale = xp.full_like(df_resid, self.fixed_dispersion if isinstance(family, GLM) else np.nan)
        zeros = xp.zeros(fit.status.shape, near.eta.dtype)

        def each(matrix: Array) -> Array:
            return with_rank(matrix, zeros.ndim + 2) + zeros[..., None, None]

        n_clusters = sandwich = profile = scatter = undetermined = None
        if self.covariance.kind == "classical":
            known, df = scale == scale, _df_of_theta(near) if self.allows_for_theta(family) else df_resid
            basis, undetermined = _at_the_limit(near) if length and family.n_predictors == 1 else (near.basis, None)
            factor = masked(known, basis * root(scale)[..., None, None])
        else:
            ways = [] if clusters is None else segments(sample, clusters)
            middle = self.covariance.middle(near, ways)
            if isinstance(family, GLM) and not family.quadratic and family.n_predictors == 1:
                scatter = Scatter(*((part + zeros)[()] for part in Scatter.of(near, ways, df_resid)))
            df = middle.df + zeros
            known = (df_resid > 0) & (df > 0) & xp.isfinite(middle.matrix).all((-2, -1))
            factor = masked(known, dot(near.basis, square_root(masked(known, middle.matrix, 0), floor)))
            n_clusters = None if middle.n_clusters is None else middle.n_clusters + zeros[..., None]
            variabilities = jax.tree.map(lambda part: _for_each(part, zeros.shape), middle.variabilities)
            observed = xp.logical_or(middle.observed, zeros > 0)
            sandwich = Sandwich(sample.to_user(each(near.basis)), each(middle.unseen), variabilities, df[()], observed)
            sandwich = sandwich.for_a_batch(length) if length else sandwich
            if variabilities:
                df = sandwich.df(about_zero(fit, sandwich.axes)).reshape(fit.last.shape)
        factor = sample.to_user(each(factor))
        if self.firth:
            profile = jax.tree.map(lambda part: _for_each(part, zeros.shape), Profile.of(near, length))
        reached = masked(fit.ok | (fit.status == Status.SEPARATED.value), zeros)  # NaN for the others
        deviance, null_deviance, loglik = (part + reached for part in Likelihood.of(near, intercepts))
        n_parameters = near.rank + (family.estimates or (isinstance(family, GLM) and family.dispersed))
        loglik = loglik * np.nan if self.quasi else loglik
        df = df if df.ndim > zeros.ndim else (df + zeros)[()]
        figures = (sample.size, df_resid, scale + reached, deviance, null_deviance, loglik, n_parameters)
        rest = ((floor + zeros > 0)[()], n_clusters, sandwich, profile, scatter, undetermined)
        return Figures._make((factor, df, *((part + zeros)[()] for part in figures), *rest))

    def report(self, fit: Fit, figures: Figures, corrected: Array | None, *, weighted: bool) -> Inference:
        students = self.estimated or fit.family.robust or self.covariance.has_df or self.allows_for_theta(fit.family)
        counts = figures.n_clusters
        if counts is not None and counts.shape[-1] == 1:
            figures = figures._replace(n_clusters=counts[..., 0][()])
        return Inference(
            fit=fit,
            root=about_zero(fit, figures.centred_root),
            **figures._replace(df=figures.df if students else None)._asdict(),
            lr=None,
            corrected=corrected,
            cov_type=self.covariance.label(figures.n_rows),
            quasi=self.quasi,
            weighted=weighted and not self.repeats,
        )


def refuse_penalties(verb: str, model: Model, *, firth: bool = False) -> None:
    """Raise for a model with a penalty or bounds. With `firth`, that one penalty is allowed."""
    if (model.penalty is not None and not (firth and isinstance(model.penalty, Firth))) or model.bounds is not None:
        raise ValueError(f"the theory behind {verb} does not hold under a penalty or bounds; use jaxreg.bootstrap")


def _at_the_limit(near: Linearised) -> tuple[Array, Array]:
    """Return a tile's basis and its `undetermined`. The rows on which a separated member runs off have no say."""
    xp, separated = namespace(near.eta), near.fit.status == Status.SEPARATED.value
    if near.family.quadratic or not (is_traced(separated) or separated.any()):
        return near.basis, xp.zeros_like(near.fit.last)
    least = float(np.finfo(near.eta.dtype).eps) ** 0.5
    working = masked(separated, near.sample.weights * near.terms.information, 0)
    basis, design, working = held((near.basis, near.design, xp.where(working > least**1.5, working, 0)))
    weights = masked(separated, working, held(near.working))
    turn, _ = orthonormal(design, weights, 0 * basis.mT[..., :1], basis.shape[-1])
    arbitrary = with_rank(xp.sqrt(xp.arange(2, basis.shape[-1] + 2, dtype=basis.dtype))[:, None], 3)
    seen = dot(turn, dot(turn.mT, dot(design.mT, working[..., None] * dot(design, arbitrary))))
    free = dot(basis, arbitrary - seen)
    free = near.sample.to_user(xp.where(xp.abs(free) > least * xp.abs(free).max(1, keepdims=True), free, 0))
    return masked(separated, dot(basis, turn), near.basis), masked(separated, free[..., 0], 0)


def _df_of_theta(near: Linearised) -> Array:
    """Return degrees of freedom for variances that rest on theta's estimate by maximum likelihood.

    Like a normal model's, they are too small by the residuals' share of the rows. A row counts for as much as its
    variance depends on theta, so that a few large counts among many small ones count as a few rows.
    """
    xp, counts, family = namespace(near.eta), near.sample.counts, near.family
    reliance = 1 - 1 / (1 + xp.maximum(family.nuisance, 1e-6) * near.terms.mean)
    reliance = xp.where(counts > 0, reliance, 0)
    typical = (near.leverage * reliance).sum(-1) / near.rank
    size = xp.fmin((counts * reliance**2).sum(-1) / typical**2, near.sample.size)
    df = xp.maximum(size - near.rank, 1)
    return lengthened(df, 1 + near.rank / df)


def _for_each(values: Array, members: tuple[int, ...]) -> Array:
    """Broadcast a tile's `values`, which lead with its members or with 1, to all its members."""
    return namespace(values).broadcast_to(values, members + values.shape[len(members) :])
