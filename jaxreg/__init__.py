"""Regression on JAX: one fit, or thousands in one call."""

from jaxreg import losses
from jaxreg.fitting.errors import FitError
from jaxreg.fitting.result import Fit
from jaxreg.fitting.verbs import fit, fit_many, objective
from jaxreg.models.families.classical import Binomial, Gamma, Gaussian, InverseGaussian, Poisson, Tweedie
from jaxreg.models.families.custom import Custom, ExponentialFamily
from jaxreg.models.families.multinomial import Multinomial
from jaxreg.models.families.negative_binomial import NegativeBinomial
from jaxreg.models.families.robust import Huber, Quantile, SmoothQuantile
from jaxreg.models.features import Polynomial
from jaxreg.models.model import Model
from jaxreg.models.options import InteriorPoint, Newton, Optax, ProximalGradient
from jaxreg.models.penalties import L1, L2, ElasticNet, Firth, GroupLasso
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
    "Custom",
    "ElasticNet",
    "ExponentialFamily",
    "Firth",
    "Fit",
    "FitError",
    "Gamma",
    "Gaussian",
    "GroupLasso",
    "Huber",
    "InteriorPoint",
    "InverseGaussian",
    "Model",
    "Multinomial",
    "NegativeBinomial",
    "Newton",
    "Optax",
    "Poisson",
    "Polynomial",
    "ProximalGradient",
    "Quantile",
    "SmoothQuantile",
    "Status",
    "Tweedie",
    "bias_variance",
    "bootstrap",
    "fit",
    "fit_many",
    "losses",
    "objective",
]
