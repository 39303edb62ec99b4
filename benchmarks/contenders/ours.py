"""jaxreg, through its public calls at default settings."""

import numpy as np

from benchmarks.contenders import gradients, studies, tables
from benchmarks.jobs import POWERS, TAU, Job, Run, Weights


def defaults(job: Job, weights: Weights, tol: float) -> Run:
    import jaxreg

    if job.kind in studies.KINDS:
        return studies.with_jaxreg(job)
    if job.kind in tables.KINDS:
        return tables.with_jaxreg(job)
    if job.kind == "gradient":
        return gradients.with_jaxreg(job)
    model = {
        "gaussian": lambda: jaxreg.Model(jaxreg.Gaussian()),
        "binomial": lambda: jaxreg.Model(jaxreg.Binomial()),
        "poisson": lambda: jaxreg.Model(jaxreg.Poisson()),
        "gamma": lambda: jaxreg.Model(jaxreg.Gamma()),
        "inverse-gaussian": lambda: jaxreg.Model(jaxreg.InverseGaussian()),
        "tweedie": lambda: jaxreg.Model(jaxreg.Tweedie(POWERS["tweedie"])),
        "negative-binomial": lambda: jaxreg.Model(jaxreg.NegativeBinomial()),
        "multinomial": lambda: jaxreg.Model(jaxreg.Multinomial()),
        "quantile": lambda: jaxreg.Model(jaxreg.Quantile(TAU)),
        "huber": lambda: jaxreg.Model(jaxreg.Huber()),
        "firth": lambda: jaxreg.Model(jaxreg.Binomial(), jaxreg.Firth()),
        "nnls": lambda: jaxreg.Model(jaxreg.Gaussian(), bounds=(0, None)),
        "lasso": lambda: jaxreg.Model(jaxreg.Gaussian(), jaxreg.L1(job.alpha)),
        "group-lasso": lambda: jaxreg.Model(jaxreg.Gaussian(), jaxreg.GroupLasso(job.alpha, job.groups)),
    }[job.model]()
    if job.kind == "single":
        return lambda: jaxreg.fit(model, job.X, job.y).params[None]
    if job.kind == "bootstrap":
        return lambda: jaxreg.bootstrap(model, job.X, job.y, n_resamples=job.size, key=0).fits.params
    return lambda: jaxreg.fit_many(model, job.X, job.y).params


def resamples(job: Job) -> Weights:
    """The first resamples that `defaults` will draw, so that all contenders are checked on the same ones."""
    import jaxreg

    if job.kind != "bootstrap":
        return None
    boot = jaxreg.bootstrap(jaxreg.Model(), job.X[:, :0], job.y, n_resamples=job.checked, key=0)
    return boot.resample_weights(np.arange(job.checked))
