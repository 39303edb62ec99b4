"""`infer` and `diagnose`."""

from numbers import Real
from typing import Any, Literal

import numpy as np

from jaxreg.arrays import Array
from jaxreg.fitting.result import Fit
from jaxreg.fitting.threads import lone_blas
from jaxreg.inputs.assembly import build_problem
from jaxreg.inputs.data import Missing, WeightKind, are_repeats, read_data
from jaxreg.inputs.frames import column
from jaxreg.inputs.route import Route, in_numpy_on_a_cpu
from jaxreg.inputs.values import is_weighted
from jaxreg.linalg.products import dot
from jaxreg.models.families.base import GLM
from jaxreg.models.families.multinomial import Multinomial
from jaxreg.models.model import Model
from jaxreg.statistics.covariance import Covariance, Kind
from jaxreg.statistics.diagnostics import Diagnostics
from jaxreg.statistics.inference import Inference
from jaxreg.statistics.likelihood import Likelihood
from jaxreg.statistics.linearised import Linearised


@in_numpy_on_a_cpu
def infer(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    cov: Kind | None = None,
    clusters: Any = None,
    lags: int | None = None,
    dispersion: Literal["pearson"] | float | None = None,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
    weight_kind: WeightKind = "prior",
) -> Inference:
    """Fit `model`, with standard errors, tests and measures of fit. The data arguments and errors are those of `fit`.

    Args:
        cov: "classical", "HC0" to "HC3", "cluster" or "newey-west". None is classical for a distribution and a
            sandwich for any other loss, unless one of the next two is given.
        clusters: (n,) labels of the rows that may depend on each other.
        lags: How far apart rows may do so, for Newey and West's errors. None is `4 * (n / 100)**(2 / 9)`.
        dispersion: "pearson" estimates it, which makes a Poisson or binomial model a quasi one. A number fixes it.
        weight_kind: "frequency" if a weight is a number of repeats.
    """
    data, schema = read_data(model, X, y, weights, offset, exposure, batch=False, missing=missing, clusters=clusters)
    _refuse_penalties("infer", model)
    covariance, is_glm = Covariance.of(model.family, cov, column(X, clusters), lags), isinstance(model.family, GLM)
    if dispersion is not None and not (
        is_glm and (dispersion == "pearson" or (isinstance(dispersion, Real) and dispersion > 0))
    ):
        raise ValueError(f"dispersion must be 'pearson' or a positive number, for a distribution; got {dispersion!r}")
    route = Route.of(data, (model, clusters if hasattr(clusters, "shape") else None))
    with route.entered(), lone_blas(data.X.size):
        xp, problem = route.xp, build_problem(model, data, schema, None, route, batch=False)
        repeats = are_repeats(problem.weights[0], weight_kind)
        if repeats and covariance.kind == "newey-west":
            raise ValueError("rows in order of time cannot have frequency weights")
        with np.errstate(all="ignore"):
            near = Linearised.of(problem, data, schema, route, repeats=repeats)
            fit, family, sample = near.fit, near.family, near.sample
            n, df_resid = sample.size, sample.size * max(family.n_predictors - 1, 1) - near.rank
            estimated = dispersion == "pearson" or (dispersion is None and isinstance(family, GLM) and family.dispersed)
            scale = route.cast(np.nan if not is_glm else 1 if dispersion in (None, "pearson") else dispersion)[()]
            if isinstance(family, GLM) and estimated:
                scale = xp.where(df_resid > 0, xp.square(near.pearson(family)).sum() / df_resid, np.nan)[()]

            root, df, name = near.basis * xp.sqrt(scale), df_resid, covariance.kind
            if name != "classical":
                middle, df, lags = covariance.middle(near, family, problem.weights[0] > 0)
                values, vectors = xp.linalg.eigh(xp.nan_to_num(middle))
                root = dot(near.basis, vectors * xp.sqrt(xp.maximum(values, 0))[None]) * xp.where(
                    df_resid > 0, 1, np.nan
                )
            quasi = isinstance(family, GLM) and not family.dispersed and dispersion not in (None, 1)
            likelihood = Likelihood.of(near, problem, route)
            centred_root = sample.scaling.to_user(root)
        return Inference(
            fit=fit,
            root=_about_zero(fit, centred_root),
            centred_root=centred_root,
            df=df if estimated or family.robust else None,
            n_rows=n,
            df_resid=df_resid,
            dispersion=scale,
            **{
                key: xp.where(fit.ok & (not quasi or key != "loglik"), value, np.nan)[()]
                for key, value in likelihood._asdict().items()
            },
            n_parameters=near.rank + (family.estimates or (isinstance(family, GLM) and family.dispersed)),
            n_clusters=df + 1 if name == "cluster" else None,
            cov_type={"cluster": "clustered", "newey-west": f"Newey-West ({lags} lags)"}.get(name, name),
            quasi=quasi,
            weighted=not repeats and is_weighted(problem.weights),
        )


@in_numpy_on_a_cpu
def diagnose(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
) -> Diagnostics:
    """Fit a GLM, and check its rows, its columns and its assumptions. The arguments and errors are those of `fit`."""
    data, schema = read_data(model, X, y, weights, offset, exposure, batch=False, missing=missing)
    _refuse_penalties("diagnose", model)
    if not isinstance(model.family, GLM) or isinstance(model.family, Multinomial):
        raise ValueError(f"diagnose checks a distribution with one mean, which {model.family.label} is not")
    route = Route.of(data, model)
    with route.entered(), lone_blas(data.X.size):
        problem = build_problem(model, data, schema, None, route, batch=False)
        with np.errstate(all="ignore"):
            return Diagnostics.of(Linearised.of(problem, data, schema, route), problem.n_rows)


def _refuse_penalties(verb: str, model: Model) -> None:
    if model.penalty is not None or model.bounds is not None:
        raise ValueError(f"the theory behind {verb} does not hold under a penalty or bounds; use jaxreg.bootstrap")


def _about_zero(fit: Fit, root: Array) -> Array:
    if fit.centred is None or fit.schema.features is None:
        return root
    by_class = root.T.reshape(root.shape[1], -1, len(fit.names))
    return fit.schema.features.shift(by_class, fit.centred.origin[None, None]).reshape(root.shape[::-1]).T
