"""From a linearised fit, or a tile of them, to the figures that an `Inference` holds."""

from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxreg.arrays import Array, masked, namespace
from jaxreg.fitting.result import Fit
from jaxreg.inputs.data import Data, WeightKind, are_repeats
from jaxreg.linalg.products import dot
from jaxreg.linalg.roots import square_root
from jaxreg.models.families.base import GLM
from jaxreg.models.model import Model
from jaxreg.solvers.problem import Status
from jaxreg.solvers.sample import root
from jaxreg.statistics.covariance import Covariance, Kind
from jaxreg.statistics.inference import Inference
from jaxreg.statistics.likelihood import Likelihood
from jaxreg.statistics.linearised import Linearised

Dispersion = Literal["pearson"] | float | None


class Figures(NamedTuple):
    """As in `Inference`."""

    centred_root: Array
    df: Array
    n_rows: Array
    df_resid: Array
    dispersion: Array
    deviance: Array
    null_deviance: Array
    loglik: Array
    n_parameters: Array
    exact: Array


class Method(NamedTuple):
    """How the uncertainty is to be measured."""

    covariance: Covariance
    dispersion: Dispersion
    estimated: bool  # whether the dispersion is
    quasi: bool
    repeats: bool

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
        dispersed = isinstance(family, GLM) and family.dispersed
        estimated = dispersion == "pearson" or (dispersion is None and dispersed)
        return cls(covariance, dispersion, estimated, not dispersed and dispersion not in (None, 1), repeats)

    def measure(self, near: Linearised, intercepts: Array | None, clusters: Array | None) -> Figures:
        """`clusters` are the codes of all the rows that the sample was taken from."""
        xp = namespace(near.eta)
        fit = near.fit
        family = near.family
        sample = near.sample
        df_resid = sample.size * max(family.n_predictors - 1, 1) - near.rank
        fixed: Any = np.nan if not isinstance(family, GLM) else self.dispersion or 1
        floor = xp.zeros_like(df_resid)
        if isinstance(family, GLM) and self.estimated:
            squares = near.over_classes(xp.square(near.pearson())).sum(-1)
            # In an exact fit, a coefficient's rounding error must not pass for an effect.
            floor = near.rounding(squares) if family.n_predictors == 1 else floor
            scale = xp.where(df_resid > 0, xp.maximum(squares / xp.where(df_resid > 0, df_resid, 1), floor), np.nan)
        else:
            scale = xp.full_like(df_resid, fixed)
        if self.covariance.kind == "classical":
            known, df = scale == scale, df_resid
            factor = masked(known, near.basis * root(scale)[..., None, None])
        else:
            middle, df = self.covariance.middle(near, family, clusters)
            known = (df_resid > 0) & (df > 0) & xp.isfinite(middle).all((-2, -1))
            factor = masked(known, dot(near.basis, square_root(masked(known, middle, 0), floor)))
        zeros = xp.zeros(fit.status.shape, factor.dtype)
        factor = sample.to_user(factor + zeros[..., None, None])
        reached = masked(fit.ok | (fit.status == Status.SEPARATED.value), zeros)  # NaN for the others
        deviance, null_deviance, loglik = (part + reached for part in Likelihood.of(near, intercepts))
        n_parameters = near.rank + (family.estimates or (isinstance(family, GLM) and family.dispersed))
        loglik = loglik * np.nan if self.quasi else loglik
        figures = (df, sample.size, df_resid, scale + reached, deviance, null_deviance, loglik, n_parameters)
        return Figures(factor, *((part + zeros)[()] for part in figures), (floor + zeros > 0)[()])  # type: ignore[call-arg]

    def report(self, fit: Fit, figures: Figures, *, weighted: bool) -> Inference:
        return Inference(
            fit=fit,
            root=_about_zero(fit, figures.centred_root),
            **figures._asdict() | {"df": figures.df if self.estimated or fit.family.robust else None},
            n_clusters=figures.df + 1 if self.covariance.kind == "cluster" else None,
            lr=None,
            cov_type=self.covariance.label(figures.n_rows),
            quasi=self.quasi,
            weighted=weighted and not self.repeats,
        )


def refuse_penalties(verb: str, model: Model) -> None:
    if model.penalty is not None or model.bounds is not None:
        raise ValueError(f"the theory behind {verb} does not hold under a penalty or bounds; use jaxreg.bootstrap")


def _about_zero(fit: Fit, root: Array) -> Array:
    if fit.centred is None or fit.schema.features is None:
        return root
    by_class = root.mT.reshape(*root.mT.shape[:-1], -1, len(fit.names))
    return fit.schema.features.shift(by_class, fit.centred.origin[..., None, None, :]).reshape(root.mT.shape).mT
