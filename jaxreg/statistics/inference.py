"""The result of `infer`."""

import functools
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, fresh, is_traced, namespace, pytree, special, static
from jaxreg.fitting.prediction import features_from, linear
from jaxreg.fitting.result import Fit
from jaxreg.inputs.convert import to_array
from jaxreg.inputs.data import read_new
from jaxreg.inputs.labels import is_classifier
from jaxreg.inputs.route import Route
from jaxreg.inputs.values import FORGOTTEN_WEIGHTS
from jaxreg.linalg.products import dot
from jaxreg.models.families.base import GLM
from jaxreg.tails import Test, critical, tail
from jaxreg.text import frame, table

N_DRAWS = 2**14


@pytree
class Inference:
    """A fit and its uncertainty. Statistics list the intercept first, and are NaN for an unidentified coefficient.

    Attributes:
        root: (coefficients, r), whose product with its transpose is their covariance.
        centred_root: The same for a polynomial about its origin.
        df: Of the t tests; None for z tests.
        n_rows: Those of positive weight, or the sum of frequency weights.
        dispersion: Pearson's estimate, or the value that was fixed.
        deviance, null_deviance, loglik: NaN unless the family is a distribution. The null model keeps the intercept
            and the offset.
        n_parameters: That `aic` and `bic` count.
        cov_type: The name of the covariance.
    """

    fit: Fit
    root: Array
    centred_root: Array
    df: Array | None
    n_rows: Array
    df_resid: Array
    dispersion: Array
    deviance: Array
    null_deviance: Array
    loglik: Array
    n_parameters: Array
    n_clusters: Array | None
    cov_type: str = static()
    quasi: bool = static()
    weighted: bool = static()

    @functools.cached_property
    def se(self) -> Array:
        xp = namespace(self.root)
        return xp.where(self.fit.identified, _lengths(self.root).reshape(self.fit.params.shape), np.nan)

    @property
    def cov(self) -> Array:
        """(coefficients, coefficients)."""
        xp, known = namespace(self.root), self.fit.identified.ravel()
        return xp.where(known[:, None] & known[None], dot(self.root, self.root.T), np.nan)

    @property
    def statistics(self) -> Array:
        """t or z."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.fit.params / self.se

    @property
    def pvalues(self) -> Array:
        return tail(self.statistics**2, 1, self.df)

    aic = property(lambda self: 2 * (self.n_parameters - self.loglik))
    bic = property(lambda self: namespace(self.loglik).log(self.n_rows) * self.n_parameters - 2 * self.loglik)

    @property
    def r2(self) -> Array:
        """The share of the null deviance that is explained."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return 1 - self.deviance / self.null_deviance

    @property
    def adjusted_r2(self) -> Array:
        df_null = self.n_rows - self.fit.schema.intercept * max(self.fit.family.n_predictors - 1, 1)
        return 1 - (1 - self.r2) * df_null / namespace(df_null).where(self.df_resid > 0, self.df_resid, np.nan)

    def interval(self, level: float = 0.95) -> Array:
        """Wald's intervals (k, 2)."""
        reach = critical(level, self.df) * self.se
        params = self.fit.params
        return namespace(reach).stack([params - reach, params + reach], axis=-1)

    def ratios(self, level: float = 0.95) -> Array:
        """Odds ratios under a logit link, or rate ratios under a log link: (k, 3), each followed by its interval."""
        if self.fit.family.link not in ("log", "logit") or self.fit.family.n_predictors > 1:
            raise ValueError(f"ratios need a log link or a binomial's logit, and this is {self.fit.family.label}")
        xp = namespace(self.root)
        with np.errstate(over="ignore"):
            return xp.exp(xp.concatenate([self.fit.params[:, None], self.interval(level)], axis=1))

    def wald(self, contrasts: Any, value: Any = 0.0) -> Test:
        """Test that some contrasts of the coefficients all equal `value`. NaN if the data do not determine them.

        A contrast is a coefficient's name, a dict from names to multipliers, or a multiplier for each coefficient.
        Pass one, or a list of them.
        """
        xp, matrix = namespace(self.root), self._contrasts(contrasts)
        null, eps = self.fit.null_vector.ravel(), float(np.finfo(self.root.dtype).eps)
        known = (abs(dot(matrix, null)) <= eps**0.5 * dot(abs(matrix), abs(null))).all() & self.fit.ok
        gaps, root = (
            dot(matrix, self.fit.filled(0.0).params.ravel()) - xp.asarray(value, matrix.dtype),
            dot(matrix, self.root),
        )
        se = xp.linalg.norm(root, axis=1)
        se = xp.where(se > 0, se, 1)
        left, singular, _ = xp.linalg.svd(xp.nan_to_num(root / se[:, None]), full_matrices=False)
        kept = singular > eps**0.5 * singular[0]  # a contrast may repeat others
        chi2 = xp.square(xp.where(kept, dot(gaps / se, left) / xp.where(kept, singular, 1), 0)).sum()
        # A covariance of too low a rank, as from few clusters, cannot judge all that was asked.
        scaled = matrix * xp.nan_to_num(self.se.ravel(), nan=1)[None] / se[:, None]
        known &= kept.any() & (xp.linalg.matrix_rank(scaled, rtol=eps**0.5) <= kept.sum())
        return Test.of(xp.where(known, chi2, np.nan)[()], xp.maximum(kept.sum(), 1).astype(se.dtype), self.df)

    def band(
        self,
        X: Any,
        level: float = 0.95,
        *,
        kind: Literal["confidence", "prediction"] = "confidence",
        scale: Literal["mean", "link"] = "mean",
        weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> Array:
        """An interval (m, 2) at each row of X: for the mean or, with `kind="prediction"`, for a new response.

        `weights` are the new responses' prior weights, such as a binomial's trials.
        """
        fit, family = self.fit, self.fit.family
        if kind not in ("confidence", "prediction") or scale not in ("mean", "link" * (kind == "confidence")):
            raise ValueError("kind must be 'confidence' or 'prediction', and scale 'mean' or, for the first, 'link'")
        if family.n_predictors > 1:
            raise ValueError("a multinomial's bands come from the bootstrap")
        data, reach = read_new(fit.schema, family, X, None, weights, offset, exposure, ()), critical(level, self.df)
        eta, route = fit.predict(X, offset=offset, exposure=exposure, scale="link"), Route.of([*data, self.root])
        with route.entered():
            xp, features = route.xp, features_from(fit.schema, route.cast(data.X), fit.centred and fit.centred.origin)
            se = xp.linalg.norm(linear(self.centred_root.T, features, fit.schema.intercept), axis=0)
            se = xp.where(fit.estimable(X), se, np.nan)
            if kind == "prediction":
                precision = (xp.ones_like(se) if weights is None else route.cast(data.weights)[0]) / self.dispersion
                return xp.asarray(self._predictive(eta, se, precision, level, counted=weights is not None))
            ends = xp.stack([eta - reach * se, eta + reach * se], axis=1)
            if scale == "link":
                return ends
            with np.errstate(divide="ignore", over="ignore"):
                return xp.sort(xp.asarray(family.mean(xp.clip(ends, *family.eta_range))), axis=1)

    def to_frame(self, backend: Any = "pandas") -> Any:
        """A "pandas" or "polars" dataframe, with a row for each coefficient."""
        return frame({"term": self.fit.all_names, **self._columns("statistic", "pvalue", "lower", "upper")}, backend)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.fit.status):
            return f"Inference({self.fit!r})"
        family, columns = self.fit.family, self._columns("z" if self.df is None else "t", "p", "2.5%", "97.5%")
        if family.link in ("log", "logit") and family.n_predictors == 1:
            columns["odds ratio" if family.link == "logit" else "rate ratio"] = self.ratios()[:, 0]
        cov = f"{self.cov_type} standard errors" + (
            "" if self.n_clusters is None else f" in {self.n_clusters:,.0f} clusters"
        )
        figures = {"deviance": self.deviance, "null deviance": self.null_deviance, "dispersion": self.dispersion}
        figures |= {name: getattr(self.fit, name, np.nan) for name in ("theta", "scale")}
        lines = [
            figures,
            {
                "R^2": self.r2,
                "adjusted": self.adjusted_r2,
                "log-likelihood": self.loglik,
                "AIC": self.aic,
                "BIC": self.bic,
            },
        ]
        footers = (", ".join(f"{name} {value:.6g}" for name, value in line.items() if value == value) for line in lines)
        heading = (
            f"{'Quasi-' * self.quasi}{family.label} on {self.n_rows:,.0f} rows, {self.df_resid:,.0f} residual df; {cov}"
        )
        return "\n".join(filter(None, [heading, table(self.fit.all_names, columns), *footers]))

    def _columns(self, *names: str) -> dict[str, np.ndarray]:
        parts = (self.fit.params, self.se, self.statistics, self.pvalues, *np.moveaxis(self.interval(), -1, 0))
        return dict(zip(("coef", "se", *names), map(np.ravel, parts), strict=True))

    def _contrasts(self, given: Any) -> Array:
        names = self.fit.all_names
        several = isinstance(given, list | tuple) and len(given) and not np.issubdtype(type(given[0]), np.number)

        def row(contrast: Any) -> Array:
            contrast = {contrast: 1} if isinstance(contrast, str) else contrast
            if isinstance(contrast, Mapping) and (unknown := [name for name in contrast if name not in names]):
                raise ValueError(f"no coefficient is called {unknown[0]!r}; they are {list(names)}")
            return to_array(
                "contrasts", [contrast.get(name, 0) for name in names] if isinstance(contrast, Mapping) else contrast
            )

        xp = namespace(self.root)
        rows = [xp.atleast_2d(xp.asarray(row(each), self.root.dtype)) for each in (given if several else [given])]
        if any(each.shape[1:] != (len(names),) for each in rows):
            raise ValueError(
                f"a contrast needs a multiplier for each of the {len(names)} coefficients, intercept first"
            )
        return xp.concatenate(rows)

    def _predictive(self, eta: Array, se: Array, precision: Array, level: float, *, counted: bool) -> Array:
        family, xp = self.fit.family, namespace(eta)
        if not isinstance(family, GLM) or self.quasi:
            raise ValueError("without a distribution, a prediction band comes from the bootstrap")
        if is_classifier(family) and not counted:
            raise ValueError("a label has no prediction band; for a binomial proportion, pass its trials as weights")
        if self.weighted and not counted:
            raise ValueError(FORGOTTEN_WEIGHTS)
        if family.quadratic:
            reach = critical(level, self.df) * xp.sqrt(se * se + 1 / precision)
            return xp.stack([eta - reach, eta + reach], axis=1)
        if not is_traced((family, precision)):
            family.check_drawable(precision)
        return _simulated(*fresh((family, eta, se, precision)), level)


def _lengths(root: Array) -> Array:
    """Of its rows, in whose units no square overflows."""
    xp = namespace(root)
    reach = abs(root).max(-1)
    return reach * xp.sqrt(xp.square(root / xp.where(reach > 0, reach, 1)[..., None]).sum(-1))


@functools.partial(jax.jit, static_argnums=4)
def _simulated(family: GLM, eta: Array, se: Array, precision: Array, level: float) -> Array:
    """The quantiles of responses about means that are themselves uncertain. All rows share one fixed stream."""
    normal = special(jnp).ndtri((jnp.arange(N_DRAWS, dtype=eta.dtype) + 0.5) / N_DRAWS)

    def ends(row: tuple[Array, Array, Array]) -> Array:
        mean = family.mean(jnp.clip(row[0] + row[1] * normal, *family.eta_range))
        drawn = family.draw(jax.random.key(0, impl="threefry2x32"), mean, jnp.broadcast_to(row[2], N_DRAWS))
        last = int(N_DRAWS * (1 - level) / 2)
        return jnp.where(jnp.isnan(row[0] + row[1]), jnp.nan, jnp.sort(drawn)[np.array([last, N_DRAWS - 1 - last])])

    return jax.lax.map(ends, (eta, se, precision))
