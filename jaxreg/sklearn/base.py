"""What the estimators share. Their parameters are the fields of dataclasses."""

import dataclasses
import warnings
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxreg.arrays import T
from jaxreg.fitting.errors import FitError
from jaxreg.fitting.result import Fit
from jaxreg.fitting.verbs import fit, fit_many
from jaxreg.inputs.convert import to_array
from jaxreg.inputs.data import read_rows
from jaxreg.models.families.base import Family
from jaxreg.models.model import Model
from jaxreg.models.penalties import L1, L2, ElasticNet, Penalty
from jaxreg.solvers.problem import Status

MAX_LOOPED = 16  # More targets than this are fitted as a batch.
LAST_RESORT = 1e-6


@dataclass_transform()
def parameters(cls: type[T]) -> type[T]:
    return dataclasses.dataclass(repr=False, eq=False)(cls)


def elastic_net(alpha: Any, l1_ratio: Any) -> Penalty:
    return L2(alpha) if l1_ratio == 0 else L1(alpha) if l1_ratio == 1 else ElasticNet(alpha, l1_ratio)


class Estimator(BaseEstimator):
    fit_intercept: bool
    multi_output: ClassVar = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.multi_output = self.multi_output
        return tags

    def _model(self, family: Family, penalty: Penalty | None) -> Model:
        bounds = (0, None) if getattr(self, "positive", False) else None
        return Model(family, penalty, intercept=self.fit_intercept, standardize=False, bounds=bounds)

    def _read(self, X: Any, y: Any, sample_weight: Any, **options: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        X, y = validate_data(
            self, X, y, accept_sparse="csr", dtype=np.float64, multi_output=self.multi_output, **options
        )
        weights = read_rows("sample_weight", 1.0 if sample_weight is None else sample_weight, len(y), batch=False)
        if not weights.any():  # type: ignore[union-attr]
            raise ValueError("sample_weight must contain at least one non-zero number")
        return np.asarray(to_array("X", X)), y, np.asarray(weights, float)[0]

    def _solve(self, model: Model, X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Fit:
        """Where no fit exists, scikit-learn still gives one, and so must this."""
        try:
            result = fit(model, X, y, weights=weights)
        except FitError as error:
            if error.status is not Status.SEPARATED or y.min() == y.max():
                raise
            warnings.warn(f"{error} These coefficients have a slight penalty.", ConvergenceWarning, stacklevel=4)
            return fit(dataclasses.replace(model, penalty=L2(LAST_RESORT), standardize=True), X, y, weights=weights)
        if (getattr(self, "max_iter", None) or np.inf) < result.n_steps:
            message = f"The fit took {result.n_steps} steps, which is more than max_iter; it was finished all the same."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return result

    def _linear(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "coef_")
        return validate_data(self, X, accept_sparse="csr", reset=False) @ self.coef_.T + self.intercept_


class Regressor(RegressorMixin, Estimator):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._read(X, y, sample_weight, y_numeric=True)
        self._keep(X, y, weights, self._fit(self._build(weights.sum()), X, y, weights))
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._linear(X)

    def _build(self, total: float) -> Model:
        """Return the model, for weights that sum to `total`."""
        raise NotImplementedError

    def _fit(self, model: Model, X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Fit:
        alphas = None if model.penalty is None else np.ravel(model.penalty.alpha)  # type: ignore[union-attr]
        targets = y.reshape(len(y), -1).T
        if alphas is not None and len(alphas) not in (1, len(targets)):
            raise ValueError(f"alpha must be one number, or one for each of the {len(targets)} targets")
        if len(targets) > MAX_LOOPED and (fits := fit_many(model, X, targets, weights=weights)).ok.all():
            return fits
        each = []
        for i, target in enumerate(targets):
            own = model.penalty if alphas is None else dataclasses.replace(model.penalty, alpha=alphas[i % len(alphas)])  # type: ignore[type-var]
            each.append(self._solve(dataclasses.replace(model, penalty=own), X, target, weights))
        return jax.tree.map(lambda *leaves: np.stack(leaves), *each)

    def _keep(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray, fits: Fit) -> None:
        flat = y.ndim == 1 or (y.shape[1] == 1 and hasattr(self, "max_iter"))  # as scikit-learn's do
        self.coef_ = fits.coef[0] if flat else fits.coef
        self.intercept_ = fits.intercept[0] if y.ndim == 1 else fits.intercept
        self.n_iter_ = int(max(fits.n_steps.max(), 1))
