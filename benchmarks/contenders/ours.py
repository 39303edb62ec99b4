"""jaxreg, through its public calls at default settings."""

import functools
import importlib
from typing import Any

import numpy as np

from benchmarks.contenders import general, gradients, studies, tables
from benchmarks.jobs import POWERS, TAU, Job, Run, Weights


def defaults(job: Job, weights: Weights, tol: float) -> Run:
    if job.kind in studies.KINDS:
        return studies.with_jaxreg(job)
    if job.kind in tables.KINDS:
        return tables.with_jaxreg(job)
    if job.kind == "gradient":
        return gradients.with_jaxreg(job)
    model = model_of(job)
    return lambda: params(job, model, job.X, job.y)


def through(interface: str, job: Job) -> Run:
    """The same call on JAX arrays or dataframes, under `jit`, as a `vmap` of `fit`, or by `jaxreg.sklearn`."""
    import jax

    import jaxreg

    if interface == "NumPy":
        return defaults(job, None, 0)
    if interface == "sklearn":
        return general.scikit_learn(job, None, 1e-4, library=jaxreg.sklearn)
    model, X, y = model_of(job), *jax.device_put((job.X, job.y))
    if interface in ("pandas", "polars"):
        library = importlib.import_module(interface)
        X = library.DataFrame({f"x{j}": column for j, column in enumerate(job.X.T)})
        y = library.Series(job.y)
    call = functools.partial(params, job, model)
    if interface == "vmap":
        call = jax.vmap(lambda X, y: jaxreg.fit(model, X, y).params, (0 if X.ndim == 3 else None, 0))
    call = jax.jit(call) if interface in ("jit", "vmap") else call
    return lambda: np.asarray(call(X, y))


def params(job: Job, model: Any, X: Any, y: Any) -> np.ndarray:
    import jaxreg

    if job.kind == "single":
        return jaxreg.fit(model, X, y).params[None]
    if job.kind == "bootstrap":
        return jaxreg.bootstrap(model, X, y, n_resamples=job.size, key=0).fits.params
    if job.kind == "jackknife":
        return jaxreg.jackknife(model, X, y).fits.params
    return jaxreg.fit_many(model, X, y).params


def model_of(job: Job) -> Any:
    import jaxreg
    from jaxreg import Binomial, Gaussian, Model

    return {
        "gaussian": lambda: Model(),
        "binomial": lambda: Model(Binomial()),
        "poisson": lambda: Model(jaxreg.Poisson()),
        "gamma": lambda: Model(jaxreg.Gamma()),
        "inverse-gaussian": lambda: Model(jaxreg.InverseGaussian()),
        "tweedie": lambda: Model(jaxreg.Tweedie(POWERS["tweedie"])),
        "negative-binomial": lambda: Model(jaxreg.NegativeBinomial()),
        "multinomial": lambda: Model(jaxreg.Multinomial()),
        "quantile": lambda: Model(jaxreg.Quantile(TAU)),
        "huber": lambda: Model(jaxreg.Huber()),
        "firth": lambda: Model(Binomial(), jaxreg.Firth()),
        "nnls": lambda: Model(bounds=(0, None)),
        "ridge": lambda: Model(Gaussian(), jaxreg.L2(job.alpha)),
        "lasso": lambda: Model(Gaussian(), jaxreg.L1(job.alpha)),
        "elastic-net": lambda: Model(Gaussian(), jaxreg.ElasticNet(job.alpha)),
        "group-lasso": lambda: Model(Gaussian(), jaxreg.GroupLasso(job.alpha, job.groups)),
        "ridge-logistic": lambda: Model(Binomial(), jaxreg.L2(job.alpha)),
        "lasso-logistic": lambda: Model(Binomial(), jaxreg.L1(job.alpha)),
    }[job.model]()


def resamples(job: Job) -> Weights:
    """The first resamples that `defaults` will draw, so that all contenders are checked on the same ones."""
    import jaxreg

    if job.kind == "jackknife":
        return 1 - np.eye(job.checked, len(job.y))
    if job.kind != "bootstrap":
        return None
    boot = jaxreg.bootstrap(jaxreg.Model(), job.X[:, :0], job.y, n_resamples=job.checked, key=0)
    return boot.resample_weights(np.arange(job.checked))
