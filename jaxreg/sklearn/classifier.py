"""Logistic regression."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from jaxreg.models.families.classical import Binomial
from jaxreg.models.families.multinomial import Multinomial
from jaxreg.models.numbers import Rule, checked
from jaxreg.sklearn.base import Estimator, elastic_net, parameters


@parameters
class LogisticRegression(ClassifierMixin, Estimator):
    """Minimises `C` times the summed log loss, plus the penalty; by softmax for more than two classes.

    The penalty is given by `l1_ratio`, or by its older name in `penalty`, and `alpha` is one over `C`. The intercept
    is never penalised.
    """

    penalty: str | None = "deprecated"
    _: KW_ONLY
    C: float = 1.0
    alpha: float = 1.0
    l1_ratio: float | None = 0.0
    dual: bool = False
    tol: float = 1e-4
    fit_intercept: bool = True
    intercept_scaling: float = 1
    class_weight: Any = None
    random_state: Any = None
    solver: str = "lbfgs"
    max_iter: int = 100
    verbose: int = 0
    warm_start: bool = False
    n_jobs: int | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._read(X, y, sample_weight)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if self.class_weight is not None:
            by_class = compute_class_weight(self.class_weight, classes=self.classes_, y=y, sample_weight=weights)
            weights = np.where(weights > 0, weights * by_class[codes], 0)
        present = np.unique(codes[weights > 0])
        if len(present) < 2:
            raise ValueError("y must have rows of at least 2 classes, but has only one class")

        many = len(self.classes_) > 2
        family = Multinomial(len(present)) if many else Binomial()
        result = self._solve(self._model(family, self._penalty(weights.sum())), X, present.searchsorted(codes), weights)
        self.coef_, self.intercept_ = np.atleast_2d(result.coef), np.atleast_1d(result.intercept)
        if many:  # A class whose rows all have weight 0 is never predicted.
            self.coef_ = np.zeros((len(self.classes_), X.shape[1]))
            self.intercept_ = np.full(len(self.classes_), -np.inf)
            self.coef_[present], self.intercept_[present] = result.coef, result.intercept
        self.n_iter_ = np.array([max(result.n_steps, 1)])
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        scores = self._linear(X)
        return scores if scores.shape[1] > 1 else scores[:, 0]

    def predict_log_proba(self, X: Any) -> np.ndarray:
        scores = self._linear(X)
        return special.log_softmax(scores if scores.shape[1] > 1 else np.hstack([0 * scores, scores]), axis=1)

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]

    def _penalty(self, total: float) -> Any:
        ratios = {"deprecated": self.l1_ratio or 0, "elasticnet": self.l1_ratio, "l1": 1, "l2": 0, None: 0}
        if ratios.get(self.penalty) is None:
            raise ValueError(
                f"penalty must be 'l1', 'l2', None, or 'elasticnet' with an l1_ratio; got {self.penalty!r}"
            )
        if self.C != 1 != self.alpha:
            raise ValueError("alpha is one over C, so set only one of them")
        strength = self.alpha / checked("C", self.C, Rule("positive", lambda C: C > 0)) / total
        return None if self.penalty is None or strength == 0 else elastic_net(strength, ratios[self.penalty])
