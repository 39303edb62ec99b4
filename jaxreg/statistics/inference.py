"""The result of `infer`, `infer_many` and `infer_groups`."""

import dataclasses
import functools
from typing import Any, Literal, Self

import jax
import numpy as np

from jaxreg.arrays import Array, Bool, Float, is_traced, masked, namespace, pytree, replaced, static
from jaxreg.distributions import Test, critical, false_discovery_rates, log_tail, tail
from jaxreg.fitting.members import by_member, place_of
from jaxreg.fitting.result import Fit
from jaxreg.guards import unguarded_methods
from jaxreg.linalg.products import dot
from jaxreg.linalg.roots import row_lengths
from jaxreg.statistics.bands import band
from jaxreg.statistics.contrasts import effect, wald
from jaxreg.statistics.corrections import overruled, statistic_name, two_sided, wald_intervals
from jaxreg.statistics.effects import Effects
from jaxreg.statistics.profile import Profile
from jaxreg.statistics.satterthwaite import Sandwich
from jaxreg.statistics.scatter import Scatter
from jaxreg.text import frame, listed, table


@unguarded_methods
@pytree
class Inference:
    """A fit and its uncertainty. Statistics list the intercept first, and are NaN for an unidentified coefficient.

    For a batch every array has a leading axis, and `tables[i]` is one member.

    Attributes:
        root: A matrix whose product with its transpose is the coefficients' covariance.
        centred_root: The same for a polynomial about its origin.
        df: The degrees of freedom of the t tests, or None for z tests. With CR2 or robust errors, each has its own.
        n_rows: The number of rows of positive weight, or the sum of frequency weights.
        df_resid: The residual degrees of freedom.
        dispersion: Pearson's estimate, or the value that was fixed.
        deviance, null_deviance, loglik: NaN unless the family is a distribution. The null model keeps the intercept
            and the offset. A separated member of a batch has their limits.
        n_parameters: The number that `aic` and `bic` count.
        exact: Whether only rounding is left of the residuals. Then `se` is 0, and tests allow for that rounding.
        n_clusters: The number of clusters that hold a row, for each way of clustering.
        sandwich, profile: What the tests of contrasts need, with sandwich errors and under `Firth()`.
        scatter: What a prediction band needs with sandwich errors: the spread that the family leaves out.
        undetermined: For a separated member of a batch, a change in its coefficients that changes no finite limit.
        lr: The likelihood-ratio test against a batch's `reduced` design.
        corrected: For each coefficient of counts or of least squares, the normal deviate that stands in for a Wald
            test which is doubtful or missing; NaN for the others. It may be None if there is no such test.
        cov_type: The name of the covariance.
    """

    fit: Fit
    root: Float[Array, "*B k r"]
    centred_root: Float[Array, "*B k r"]
    df: Array | None
    n_rows: Float[Array, "*B"]
    df_resid: Float[Array, "*B"]
    dispersion: Float[Array, "*B"]
    deviance: Float[Array, "*B"]
    null_deviance: Float[Array, "*B"]
    loglik: Float[Array, "*B"]
    n_parameters: Float[Array, "*B"]
    exact: Bool[Array, "*B"]
    n_clusters: Array | None
    sandwich: Sandwich | None
    profile: Profile | None
    scatter: Scatter | None
    undetermined: Float[Array, "*B k"] | None
    lr: Test | None
    corrected: Float[Array, "*B k"] | None
    cov_type: str = static()
    quasi: bool = static()
    weighted: bool = static()

    @functools.cached_property
    def se(self) -> Array:
        """The standard errors."""
        return masked(~self.exact, self._se, 0 * self._se)

    @functools.cached_property
    def _se(self) -> Array:
        lengths = row_lengths(self.root).reshape(self.fit.params.shape)
        return namespace(lengths).where(self.fit.identified & ~self.unseen, lengths, np.nan)

    @functools.cached_property
    def unseen(self) -> Array:
        """Whether part of each coefficient's variance rests on one row or cluster, where a sandwich cannot see it."""
        if self.sandwich is None:
            return namespace(self.root).zeros_like(self.fit.identified)
        return self.fit.identified & ~self.sandwich.sees(self._axes).reshape(self.fit.params.shape)

    @property
    def cov(self) -> Float[Array, "*B k k"]:
        """The covariance matrix of the coefficients."""
        xp, known = namespace(self.root), self._flat(self.fit.identified & ~self.unseen)
        return xp.where(
            known[..., None] & known[..., None, :], masked(~self.exact, dot(self.root, self.root.mT), 0), np.nan
        )

    @functools.cached_property
    def statistics(self) -> Array:
        """The t, z or `corrected` z statistics; under `Firth()`, the signed roots of penalised likelihood ratios."""
        if self.profile is not None:
            return self.profile.signed_roots(self._axes, self._params)
        with np.errstate(divide="ignore", invalid="ignore"):
            return overruled(self._params / self._se, self.corrected, lambda z: z)

    @functools.cached_property
    def pvalues(self) -> Array:
        """The two-sided p-values, for the hypothesis that each coefficient is 0."""
        return two_sided(tail, self.statistics, self._df, self.corrected)

    @property
    def log_pvalues(self) -> Array:
        """The natural logarithms of `pvalues`, which stay finite where those underflow."""
        return two_sided(log_tail, self.statistics, self._df, self.corrected)

    @property
    def qvalues(self) -> Array:
        """Benjamini and Hochberg's false discovery rates over the members of a batch, for each coefficient."""
        if not self.fit.status.ndim:
            raise ValueError("qvalues adjust over the members of a batch, and this is one fit")
        return false_discovery_rates(self.pvalues)

    @property
    def groups(self) -> np.ndarray | None:
        """The labels of the members, for a result of `infer_groups`."""
        return getattr(self.fit, "groups", None)

    aic = property(lambda self: 2 * (self.n_parameters - self.loglik), doc="Akaike's criterion.")
    bic = property(
        lambda self: namespace(self.loglik).log(self.n_rows) * self.n_parameters - 2 * self.loglik,
        doc="Schwarz's criterion.",
    )

    @property
    def r2(self) -> Array:
        """The share of the null deviance that is explained."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return 1 - self.deviance / self.null_deviance

    @property
    def adjusted_r2(self) -> Array:
        """`r2`, less what so many coefficients explain by chance."""
        df_null = (self.n_rows - self.fit.schema.intercept) * max(self.fit.family.n_predictors - 1, 1)
        return 1 - (1 - self.r2) * df_null / namespace(df_null).where(self.df_resid > 0, self.df_resid, np.nan)

    def interval(self, level: float = 0.95) -> Float[Array, "*B k 2"]:
        """Return Wald's intervals, widened if a `corrected` test accepts 0, or profile ones under `Firth()`."""
        if self.profile is not None:
            return self._params[..., None] + self.profile.reaches(self._axes, self._params, critical(level, None))
        return wald_intervals(self._params, self.se, self._df, self.corrected, level)

    def ratios(self, level: float = 0.95) -> Float[Array, "*B k 3"]:
        """Return odds ratios under a logit link, or rate ratios under a log link, each with its interval at `level`."""
        if self.fit.family.link not in ("log", "logit") or self.fit.family.n_predictors > 1:
            raise ValueError(f"ratios need a log link or a binomial's logit, and this is {self.fit.family.label}")
        xp = namespace(self.root)
        with np.errstate(over="ignore"):
            return xp.exp(xp.concatenate([self.fit.params[..., None], self.interval(level)], axis=-1))

    def wald(self, contrasts: Any, value: Any = 0.0) -> Test:
        """Test that some contrasts of the coefficients all equal `value`. NaN if the data do not determine them.

        A contrast is a coefficient's name, a dict from names to multipliers, or a multiplier for each coefficient.
        Pass one, or a list of them. The name of a formula's category or spline stands for all its columns.
        `value` is a number, one for each contrast, or a dict or a series that is matched to them by name.

        With CR2 or robust errors, this is the approximate Hotelling test. Under `Firth()` it is the penalised
        likelihood ratio. A test of one coefficient agrees with `pvalues` and `interval`, even if they are `corrected`.
        """
        return wald(self, contrasts, value)

    def contrast(self, contrast: Any) -> Effects:
        """Estimate and test one `contrast`, written as in `wald`. A batch gets a table with a row for each member.

        A multiple of one coefficient has that one's `corrected` test.
        """
        return effect(self, contrast)

    def member(self, label: Any) -> Self:
        """Return the table of the group, or the response, that has this `label`."""
        return self[place_of(self.fit.schema.members, label)]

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
    ) -> Float[Array, "m 2"]:
        """Return an interval at each row of X, for the mean or for a new response.

        Args:
            X: The new rows, as in `Fit.predict`, which also takes their `offset` and `exposure`.
            level: The share of the time that an interval is to cover.
            kind: "confidence" for the mean, or "prediction" for a new response, which is from a new cluster.
            scale: "link" puts a confidence band on the linear predictor.
            weights: The new responses' prior weights, such as a binomial's trials.
        """
        return band(self, X, level, kind, scale, weights, offset, exposure)

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Return a dataframe of the "pandas" or "polars" `backend`, with a row for each coefficient of each member."""
        columns: dict[str, Any] = {"term": self.fit.all_names, **self._columns("statistic", "pvalue", "lower", "upper")}
        if self.fit.status.ndim:
            columns |= {"log_pvalue": self._flat(self.log_pvalues), "qvalue": self._flat(self.qvalues)}
            tested = ("statistic", "pvalue", "log_pvalue", "qvalue") if self.lr else ()
            each = {f"lr_{name}": getattr(self.lr, name) for name in tested} | {"n_rows": self.n_rows}
            columns |= {name: np.reshape(values, (-1, 1)) for name, values in each.items()}
        return frame(by_member(columns, self.fit.status, self.fit.schema.members), backend)

    def __len__(self) -> int:
        return len(self.fit)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, members: Any) -> Self:
        fit = self.fit[members]
        return dataclasses.replace(jax.tree.map(lambda leaf: leaf[members], replaced(self, fit=None)), fit=fit)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.fit.status) > 1:
            return f"Inference({self.fit!r})"
        if self.fit.status.ndim:
            return self._overview()
        family = self.fit.family
        columns = self._columns(statistic_name(self.df, self.corrected), "p", "2.5%", "97.5%")
        if family.link in ("log", "logit") and family.n_predictors == 1:
            columns["odds ratio" if family.link == "logit" else "rate ratio"] = self.ratios()[:, 0]
        counts = () if self.n_clusters is None else np.atleast_1d(self.n_clusters)
        clusters = f" in {' and '.join(f'{count:,.0f}' for count in counts)} clusters" * bool(len(counts))
        heading = (
            f"{'Quasi-' * self.quasi}{self.fit.label} on {self.n_rows:,.0f} rows, {self.df_resid:,.0f} residual df"
        )
        heading += f"; {self.cov_type} standard errors{clusters}"
        heading += "; Firth's penalised likelihood-ratio tests" * (self.profile is not None)
        sizes = {"deviance": self.deviance, "null deviance": self.null_deviance, "dispersion": self.dispersion}
        sizes |= {name: own for name in family.rules if (own := getattr(family, name)) is not None}
        sizes |= {name: getattr(self.fit, name, np.nan) for name in ("theta", "scale")}
        merits = {"R^2": self.r2, "adjusted": self.adjusted_r2, "log-likelihood": self.loglik}
        merits |= {"AIC": self.aic, "BIC": self.bic}
        footers = [
            ", ".join(f"{name} {value:.6g}" for name, value in line.items() if value == value)
            for line in (sizes, merits)
        ]
        return "\n".join(filter(None, [heading, table(self.fit.all_names, columns), *footers, *self._notes()]))

    def _overview(self) -> str:
        columns: dict[str, Any] = {f"median {name}": _medians(part) for name, part in self._columns().items()}
        for name, values in (("p", self.pvalues), ("q", self.qvalues)):
            columns[f"{name} < 0.05"] = [f"{count:,}" for count in (self._flat(values) < 0.05).sum(0).tolist()]
        lines = [f"{self.fit}; {self.cov_type} standard errors", table(self.fit.all_names, columns)]
        return "\n".join(lines + [f"Against the reduced design, {self.lr}"] * bool(self.lr) + self._notes())

    def _notes(self) -> list[str]:
        """Say why an error is missing, or is not the usual one."""
        notes = []
        if not self.fit.status.ndim and self.fit.ok and not self.fit.identified.all():
            notes.append("Coefficients without an error are not identified: their columns are collinear or constant.")
        if not self.fit.status.ndim and self.corrected is not None and not np.isnan(self.corrected).all():
            names = [name for name, z in zip(self.fit.all_names, self.corrected, strict=True) if z == z]
            notes.append(f"Few rows or events bear on {listed(names)}, so z is from the score's own distribution.")
        if self.unseen.any():
            names = [name for name, own in zip(self.fit.all_names, self._flat(self.unseen).T, strict=True) if own.any()]
            members = f" in {self._flat(self.unseen).any(-1).sum():,} fits" * self.fit.status.ndim
            unit = "row, of leverage 1" if self.n_clusters is None else "cluster"
            notes.append(
                f"No error for {listed(names)}{members}: part of the variance rests on a single {unit}, "
                "where no residual can show it."
            )
        if self.sandwich is not None and self.sandwich.observed.any():
            members = f" in {self.sandwich.observed.sum():,} fits" * self.fit.status.ndim
            notes.append(f"The data refute the form of the mean{members}, so the errors use the observed information.")
        return notes

    @property
    def _axes(self) -> Array:
        """The direction (k, r) of each coefficient, among those of orthonormal columns."""
        return self.root if self.sandwich is None else about_zero(self.fit, self.sandwich.axes)

    @property
    def _params(self) -> Array:
        """The coefficients, with NaN for one that has no error, which keeps that NaN out of the others' gradients."""
        return namespace(self.root).where(self._se == self._se, self.fit.params, np.nan)

    @property
    def _df(self) -> Array | None:
        """The degrees of freedom, in a shape that broadcasts against the coefficients."""
        if self.df is None or not self.fit.status.ndim:
            return self.df
        return self.df.reshape(self.df.shape + (1,) * (self.fit.last.ndim - self.df.ndim))

    def _flat(self, values: Array) -> Array:
        """Put a multinomial's classes and coefficients on one axis."""
        return values.reshape(*self.fit.status.shape, -1)

    def _columns(self, *names: str) -> dict[str, Array]:
        tests = (self.statistics, self.pvalues, *np.moveaxis(np.asarray(self.interval()), -1, 0)) if names else ()
        columns = dict(zip(("coef", "se", *names), (self.fit.params, self.se, *tests), strict=True))
        if names and self.sandwich is not None and self.sandwich.variabilities:
            columns["df"] = np.where(np.isnan(self._se), np.nan, np.asarray(self.df))
        return {name: self._flat(values) for name, values in columns.items()}


def about_zero(fit: Fit, root: Float[Array, "*B k r"]) -> Float[Array, "*B k r"]:
    """Convert the rows of a `root` from a polynomial about its origin to the coefficients as they are reported."""
    if fit.centred is None or fit.schema.features is None:
        return root
    by_class = root.mT.reshape(*root.mT.shape[:-1], -1, len(fit.names))
    return fit.schema.features.shift(by_class, fit.centred.origin[..., None, None, :]).reshape(root.mT.shape).mT


def _medians(values: Array) -> np.ndarray:
    """Take each column's median without its NaNs. `np.nanmedian` would warn of a column that holds nothing else."""
    empty = np.isnan(values).all(0)
    return np.where(empty, np.nan, np.nanmedian(np.where(empty, 0, values), 0))
