"""scikit-learn's linear estimators, with its parameters and its models, fitted by jaxreg.

Parameters that only tune its solvers, such as `tol` and `solver`, are accepted and not used.
"""

from jaxreg.sklearn.classifier import LogisticRegression
from jaxreg.sklearn.regressors import (
    ElasticNet,
    GammaRegressor,
    HuberRegressor,
    Lasso,
    LinearRegression,
    PoissonRegressor,
    QuantileRegressor,
    Ridge,
    TweedieRegressor,
)
from jaxreg.sklearn.searches import ElasticNetCV, LassoCV, RidgeCV

__all__ = [
    "ElasticNet",
    "ElasticNetCV",
    "GammaRegressor",
    "HuberRegressor",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LogisticRegression",
    "PoissonRegressor",
    "QuantileRegressor",
    "Ridge",
    "RidgeCV",
    "TweedieRegressor",
]
