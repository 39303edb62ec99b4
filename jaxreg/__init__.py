"""Regression on JAX: one fit, or thousands in one call."""

import importlib

from jaxreg import extend, losses, metrics, worlds
from jaxreg.execution.executors import engine
from jaxreg.fitting.errors import FitError
from jaxreg.fitting.grouped import GroupFits
from jaxreg.fitting.result import Fit
from jaxreg.fitting.verbs import fit, fit_groups, fit_many, objective
from jaxreg.models.families.classical import Binomial, Gamma, Gaussian, InverseGaussian, Poisson, Tweedie
from jaxreg.models.families.custom import Custom, ExponentialFamily
from jaxreg.models.families.multinomial import Multinomial
from jaxreg.models.families.negative_binomial import NegativeBinomial
from jaxreg.models.families.robust import Huber, Quantile, SmoothQuantile
from jaxreg.models.features import Formula, Polynomial
from jaxreg.models.model import Model
from jaxreg.models.options import InteriorPoint, Newton, Optax, ProximalGradient
from jaxreg.models.penalties import L1, L2, ElasticNet, Firth, GroupLasso
from jaxreg.resampling.boot.jackknife import Jackknife
from jaxreg.resampling.boot.result import Bootstrap
from jaxreg.resampling.boot.verbs import bootstrap, jackknife
from jaxreg.resampling.selection.results import CrossValidation, Path
from jaxreg.resampling.selection.verbs import cross_validate, path
from jaxreg.resampling.simulation.result import BiasVariance, Sweep
from jaxreg.resampling.simulation.verbs import bias_variance
from jaxreg.solvers.problem import Status
from jaxreg.statistics.batches import infer_groups, infer_many
from jaxreg.statistics.diagnostics import Diagnostics
from jaxreg.statistics.effects import Effects
from jaxreg.statistics.inference import Inference
from jaxreg.statistics.nested import compare
from jaxreg.statistics.scanning import scan
from jaxreg.statistics.tables import Tables
from jaxreg.statistics.verbs import diagnose, infer
from jaxreg.worlds import World

__version__ = "0.1.0"

__all__ = [
    "L1",
    "L2",
    "BiasVariance",
    "Binomial",
    "Bootstrap",
    "CrossValidation",
    "Custom",
    "Diagnostics",
    "Effects",
    "ElasticNet",
    "ExponentialFamily",
    "Firth",
    "Fit",
    "FitError",
    "Formula",
    "Gamma",
    "Gaussian",
    "GroupFits",
    "GroupLasso",
    "Huber",
    "Inference",
    "InteriorPoint",
    "InverseGaussian",
    "Jackknife",
    "Model",
    "Multinomial",
    "NegativeBinomial",
    "Newton",
    "Optax",
    "Path",
    "Poisson",
    "Polynomial",
    "ProximalGradient",
    "Quantile",
    "SmoothQuantile",
    "Status",
    "Sweep",
    "Tables",
    "Tweedie",
    "World",
    "bias_variance",
    "bootstrap",
    "compare",
    "cross_validate",
    "diagnose",
    "engine",
    "extend",
    "fit",
    "fit_groups",
    "fit_many",
    "infer",
    "infer_groups",
    "infer_many",
    "jackknife",
    "losses",
    "metrics",
    "objective",
    "path",
    "scan",
    "worlds",
]


def __getattr__(name: str) -> object:
    if name in ("plot", "sklearn"):  # on use, since each needs an extra
        return importlib.import_module(f"jaxreg.{name}")
    raise AttributeError(f"module 'jaxreg' has no attribute {name!r}")
