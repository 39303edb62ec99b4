"""Regression on JAX: one fit, or thousands in one call."""

from jaxreg import losses
from jaxreg.fitting.errors import FitError
from jaxreg.fitting.result import Fit
from jaxreg.fitting.verbs import fit, fit_many
from jaxreg.models.families import Binomial, Gaussian, Poisson
from jaxreg.models.features import Polynomial
from jaxreg.models.model import Model
from jaxreg.models.options import Newton, ProximalGradient
from jaxreg.models.penalties import L1, L2, ElasticNet
from jaxreg.resampling.bootstrapping import Bootstrap, bootstrap
from jaxreg.resampling.decomposition import BiasVariance, bias_variance
from jaxreg.solvers.problem import Status

__version__ = "0.1.0"

__all__ = [
    "L1",
    "L2",
    "BiasVariance",
    "Binomial",
    "Bootstrap",
    "ElasticNet",
    "Fit",
    "FitError",
    "Gaussian",
    "Model",
    "Newton",
    "Poisson",
    "Polynomial",
    "ProximalGradient",
    "Status",
    "bias_variance",
    "bootstrap",
    "fit",
    "fit_many",
    "losses",
]
