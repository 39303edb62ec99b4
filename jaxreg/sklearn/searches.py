"""The regressors that choose their own penalty."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import check_scoring
from sklearn.model_selection import GridSearchCV, check_cv

from jaxreg.fitting.paths import leave_one_out
from jaxreg.inputs.prepare import prepare
from jaxreg.models import penalties
from jaxreg.models.families.classical import Gaussian
from jaxreg.models.numbers import POSITIVE_NUMBER, checked
from jaxreg.resampling.selection.grids import Grid
from jaxreg.resampling.selection.searches import plan
from jaxreg.resampling.selection.verbs import cross_validate, path
from jaxreg.sklearn.base import Regressor, parameters
from jaxreg.sklearn.regressors import Ridge
from jaxreg.solvers.host.path_problem import PathProblem
from jaxreg.solvers.host.ridge_svd import Spectrum


@parameters
class RidgeCV(Regressor):
    """`Ridge` at the best of `alphas`, by exact leave-one-out unless `cv` is given."""

    alphas: Any = (0.1, 1.0, 10.0)
    _: KW_ONLY
    fit_intercept: bool = True
    scoring: Any = None
    cv: Any = None
    gcv_mode: str | None = None
    store_cv_results: bool = False
    alpha_per_target: bool = False
    multi_output: ClassVar = True

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._read(X, y, sample_weight, y_numeric=True, ensure_min_samples=2)
        alphas = np.atleast_1d(self.alphas).astype(float)
        ridge = Ridge(fit_intercept=self.fit_intercept)
        if self.cv is None:
            scores = self._leave_one_out(X, y, weights, np.asarray(checked("alphas", alphas, POSITIVE_NUMBER)))
            self.alpha_, self.best_score_ = alphas[scores.argmax(-1)], scores.max(-1)
        elif self.store_cv_results or self.alpha_per_target:
            raise ValueError("store_cv_results and alpha_per_target need cv=None")
        else:
            search = GridSearchCV(ridge, {"alpha": alphas}, cv=self.cv, scoring=self.scoring, refit=False)
            search.fit(X, y, **({} if sample_weight is None else {"sample_weight": weights}))
            self.alpha_, self.best_score_ = search.best_params_["alpha"], search.best_score_
        ridge.set_params(alpha=self.alpha_).fit(X, y, weights)
        self.coef_, self.intercept_ = ridge.coef_, ridge.intercept_
        return self

    def _leave_one_out(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray, alphas: np.ndarray) -> np.ndarray:
        """Return the scores (alphas,) or (targets, alphas). The penalty on the sum of squares stays as a row leaves."""
        model = self._model(Gaussian(), penalties.L2(1.0))
        targets = y.reshape(len(y), -1)
        kept = weights > 0
        inputs = prepare(model, X, targets.T, weights, batch=True)
        with inputs.entered() as mode:
            (search,) = plan(inputs, mode, Grid(alphas, 1, None))
            ridge = PathProblem(search.paths.problem, np.broadcast_to(alphas / weights.sum(), search.alphas.shape))
            residuals = np.zeros((*targets.shape, len(alphas)))
            residuals[kept] = leave_one_out(Spectrum.of(ridge), lambda count: None, rescale=False)
        errors = weights[:, None, None] * residuals**2
        predictions = targets[..., None] - residuals
        if self.store_cv_results:
            self.cv_results_ = (errors if self.scoring is None else predictions).reshape(*y.shape, -1)
        each = self.alpha_per_target and targets.shape[1] > 1
        if self.scoring is None:
            return -errors.mean(0 if each else (0, 1))
        whole = predictions.reshape(*y.shape, -1)
        scorer = check_scoring(self, self.scoring)
        options = {} if (weights == 1).all() else {"sample_weight": weights}
        pairs = list(zip(predictions.swapaxes(0, 1), targets.T, strict=True)) if each else [(whole, y)]
        scores = [[scorer(_Given(), own[..., j], truth, **options) for j in range(len(alphas))] for own, truth in pairs]
        return np.array(scores if each else scores[0])


class _Given(RegressorMixin, BaseEstimator):
    """It hands a scorer predictions that are already made."""

    def predict(self, predictions: np.ndarray) -> np.ndarray:
        return predictions


@parameters
class LassoCV(Regressor):
    """`Lasso` at the alpha of least mean square error over the folds."""

    _: KW_ONLY
    eps: float = 1e-3
    alphas: Any = 100
    fit_intercept: bool = True
    precompute: Any = "auto"
    max_iter: int = 1000
    tol: float = 1e-4
    copy_X: bool = True
    cv: Any = None
    verbose: Any = False
    n_jobs: int | None = None
    positive: bool = False
    random_state: Any = None
    selection: str = "cyclic"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._read(X, y, sample_weight, y_numeric=True)
        ratios = np.atleast_1d(getattr(self, "l1_ratio", 1.0))
        automatic = np.ndim(self.alphas) == 0
        grid = {"n_alphas": self.alphas, "min_ratio": self.eps} if automatic else {"alphas": self.alphas}
        model = self._model(Gaussian(), penalties.ElasticNet(1.0))
        folds = list(check_cv(self.cv).split(X, y))
        search = cross_validate(model, X, y, weights=weights, folds=folds, l1_ratios=ratios, **grid)
        alphas, errors = np.asarray(search.alphas), 2 * search.fold_scores

        # scikit-learn gives each fold the same say, whatever its size.
        mix, place = np.unravel_index(np.nanargmin(errors.mean(2)), alphas.shape)
        self.alpha_, best = float(alphas[mix, place]), search.fit
        if (self.alpha_, ratios[mix]) != (search.best_alpha, search.best_l1_ratio):
            model = self._model(Gaussian(), penalties.ElasticNet(1.0, ratios[mix]))
            best = path(model, X, y, weights=weights, alphas=[self.alpha_]).fits[0]
        self.alphas_ = alphas if automatic and len(ratios) > 1 else alphas[0]
        self.mse_path_ = errors.squeeze()
        self.coef_, self.intercept_ = best.coef, best.intercept
        self.n_iter_ = int(max(best.n_steps, 1))
        if hasattr(self, "l1_ratio"):
            self.l1_ratio_ = float(ratios[mix])
        return self


@parameters
class ElasticNetCV(LassoCV):
    """`ElasticNet` at the best alpha, and the best `l1_ratio` if that is a list."""

    _: KW_ONLY
    l1_ratio: Any = 0.5
