"""The regressors that make one fit."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from jaxreg import metrics
from jaxreg.fitting.result import Fit
from jaxreg.models.families.base import Family
from jaxreg.models.families.classical import Gamma, Gaussian, InverseGaussian, Poisson, Tweedie
from jaxreg.models.families.robust import Huber, Quantile
from jaxreg.models.model import Model
from jaxreg.models.penalties import L1, L2
from jaxreg.sklearn.base import Regressor, elastic_net, parameters


@parameters
class LinearRegression(Regressor):
    """Least squares. Among equal fits it gives the one of least norm, in the data's own units."""

    _: KW_ONLY
    fit_intercept: bool = True
    copy_X: bool = True
    tol: float = 1e-6
    n_jobs: int | None = None
    positive: bool = False
    multi_output: ClassVar = True

    def _build(self, total: float) -> Model:
        return self._model(Gaussian(), None)


@parameters
class Ridge(Regressor):
    """Minimises the sum of squares plus `alpha * |coef|**2`. `alpha` may hold a value for each target."""

    alpha: Any = 1.0
    _: KW_ONLY
    fit_intercept: bool = True
    copy_X: bool = True
    max_iter: int | None = None
    tol: float = 1e-4
    solver: str = "auto"
    positive: bool = False
    random_state: Any = None
    multi_output: ClassVar = True

    def _build(self, total: float) -> Model:
        return self._model(Gaussian(), L2(np.asarray(self.alpha) / total))


@parameters
class Lasso(Regressor):
    """Minimises half the mean square plus `alpha * |coef|_1`."""

    alpha: float = 1.0
    _: KW_ONLY
    fit_intercept: bool = True
    precompute: Any = False
    copy_X: bool = True
    max_iter: int = 1000
    tol: float = 1e-4
    warm_start: bool = False
    positive: bool = False
    random_state: Any = None
    selection: str = "cyclic"
    multi_output: ClassVar = True

    def _build(self, total: float) -> Model:
        return self._model(Gaussian(), elastic_net(self.alpha, getattr(self, "l1_ratio", 1)))


@parameters
class ElasticNet(Lasso):
    """Minimises half the mean square plus `jaxreg.ElasticNet(alpha, l1_ratio)`."""

    _: KW_ONLY
    l1_ratio: float = 0.5


@parameters
class _Generalised(Regressor):
    _: KW_ONLY
    alpha: float = 1.0
    l1_ratio: float = 0.0
    fit_intercept: bool = True
    solver: str = "lbfgs"
    max_iter: int = 100
    tol: float = 1e-4
    warm_start: bool = False
    verbose: int = 0

    def predict(self, X: Any) -> np.ndarray:
        eta = self._linear(X)
        return np.asarray(self._family().mean(eta))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the deviance that is explained."""
        return float(metrics.deviance_explained(np.asarray(y), self.predict(X), self._family(), weights=sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = getattr(self, "power", 1) != 0
        return tags

    def _build(self, total: float) -> Model:
        return self._model(self._family(), elastic_net(self.alpha, self.l1_ratio))

    def _family(self) -> Family:
        raise NotImplementedError


class PoissonRegressor(_Generalised):
    """Minimises half the mean Poisson deviance plus `alpha / 2 * |coef|**2`."""

    def _family(self) -> Family:
        return Poisson()


class GammaRegressor(_Generalised):
    """Minimises half the mean gamma deviance plus `alpha / 2 * |coef|**2`."""

    def _family(self) -> Family:
        return Gamma()


@parameters
class TweedieRegressor(_Generalised):
    """Minimises half the mean Tweedie deviance plus `alpha / 2 * |coef|**2`, for a `power` of 0 or at least 1."""

    _: KW_ONLY
    power: float = 0.0
    link: str = "auto"

    def _family(self) -> Family:
        link = ("identity" if self.power == 0 else "log") if self.link == "auto" else self.link
        named = {0: Gaussian, 1: Poisson, 2: Gamma, 3: InverseGaussian}.get(self.power)  # type: ignore[call-overload]
        return Tweedie(self.power, link) if named is None else named(link)


@parameters
class QuantileRegressor(Regressor):
    """Minimises the mean pinball loss plus `alpha * |coef|_1`."""

    _: KW_ONLY
    quantile: float = 0.5
    alpha: float = 1.0
    fit_intercept: bool = True
    solver: str = "highs"
    solver_options: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # the default alpha is large
        return tags

    def _build(self, total: float) -> Model:
        return self._model(Quantile(self.quantile), L1(self.alpha))


@parameters
class HuberRegressor(Regressor):
    """Huber's regression with its scale, `scale_`. `outliers_` marks the rows beyond `epsilon` times that."""

    _: KW_ONLY
    epsilon: float = 1.35
    max_iter: int = 100
    alpha: float = 1e-4
    warm_start: bool = False
    fit_intercept: bool = True
    tol: float = 1e-5

    def _build(self, total: float) -> Model:
        return self._model(Huber(epsilon=self.epsilon), L2(self.alpha / total))

    def _keep(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray, fits: Fit) -> None:
        super()._keep(X, y, weights, fits)
        self.scale_ = float(fits.scale[0])
        self.outliers_ = abs(y - X @ self.coef_ - self.intercept_) > self.epsilon * self.scale_
