"""The result of `diagnose`."""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxreg.arrays import Array, Float, is_traced, namespace, pytree, static
from jaxreg.fitting.result import Fit
from jaxreg.guards import unguarded_methods
from jaxreg.inputs.keys import Labels
from jaxreg.linalg.products import einsum
from jaxreg.linalg.roots import root
from jaxreg.models.families.base import GLM
from jaxreg.statistics.checks import Check, run_checks
from jaxreg.statistics.linearised import Linearised
from jaxreg.text import frame, table


class Residuals(NamedTuple):
    """Five kinds of residual, each with a value for each row.

    Attributes:
        response: y less its fitted mean.
        pearson: That, over its standard deviation at dispersion 1.
        deviance: The signed root of the row's deviance.
        standardized: That, over its own standard deviation, as R's `rstandard`.
        studentized: As though the row had been left out, as R's `rstudent`; exact for least squares.
    """

    response: Float[Array, " n"]
    pearson: Float[Array, " n"]
    deviance: Float[Array, " n"]
    standardized: Float[Array, " n"]
    studentized: Float[Array, " n"]


@unguarded_methods
@pytree
class Diagnostics:
    """The residuals, influence, collinearity and checks of a fit. A row of weight 0 has NaN.

    Attributes:
        fitted: The means.
        vif: For each of `fit.coef`, by how much the other columns inflate its variance. Infinite if unidentified.
        condition_number: That of the standardised, weighted columns, so that it does not depend on their units.
        standardized_coef: The slopes per standard deviation of the column; under an identity link, in those of y.
        checks: A test of each assumption that the family makes, by name.
    """

    fit: Fit
    fitted: Float[Array, " n"]
    residuals: Residuals
    leverage: Float[Array, " n"]
    cooks_distance: Float[Array, " n"]
    vif: Float[Array, " p"]
    condition_number: Float[Array, ""]
    standardized_coef: Float[Array, " p"]
    checks: dict[str, Check]
    _index: Labels | None = static(default=None)

    @classmethod
    def of(cls, near: Linearised, n_rows: int, index: Labels | None) -> "Diagnostics":
        fit, family = near.fit, near.family
        assert isinstance(family, GLM)
        xp, sample, first = namespace(near.design), near.sample, int(fit.schema.intercept)
        pearson, leverage = near.pearson(), near.leverage
        residuals, cooks = _residuals(near, pearson, dispersed=family.dispersed)

        share = near.working / near.working.sum()
        centred = sample.columns[:, first:] - (share[:, None] * sample.columns[:, first:]).sum(0, keepdims=True) * first
        sizes = einsum("n,nk,nk->k", near.working, centred, centred)
        vif = xp.where(fit.identified[first:], xp.square(near.basis[first:]).sum(1) * sizes, np.inf)
        scaled = near.basis[first:] * root(sizes)[:, None]
        lengths = xp.linalg.svd(scaled, compute_uv=False) if len(sizes) else xp.ones(1)
        regular = fit.identified.all()
        condition = xp.where(regular, lengths[0] / xp.where(regular, lengths[-1], 1), np.inf)[()]
        by_row = (near.terms.mean, *residuals, leverage, cooks)
        fitted, *kinds, leverage, cooks = (
            xp.where(fit.ok, sample.spread_over(each, n_rows), np.nan) for each in by_row
        )
        checks = run_checks(near, family, xp.where(fit.ok, pearson, np.nan), intercept=bool(first))
        return cls(
            fit, fitted, Residuals(*kinds), leverage, cooks, vif, condition, _standardized(fit, near), checks, index
        )

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Return a dataframe of the "pandas" or "polars" `backend`, with the data's rows and a pandas X's index."""
        rest = {"leverage": self.leverage, "cooks_distance": self.cooks_distance}
        rows = frame({"fitted": self.fitted, **self.residuals._asdict(), **rest}, backend)
        if self._index is None or not nw.dependencies.is_pandas_dataframe(rows):
            return rows
        return rows.set_index(list(self._index.columns)).rename_axis(list(self._index.titles))

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.fit.status):
            return f"Diagnostics({self.fit!r})"
        columns = {"coef": self.fit.coef, "standardized": self.standardized_coef, "VIF": self.vif}
        checks = [
            f"{name.capitalize()} ({c.test} {c.statistic:.3g}, p = {c.pvalue:.2g}): {c.reading}"
            for name, c in self.checks.items()
        ]
        worst = np.argsort(-np.nan_to_num(np.asarray(self.cooks_distance), nan=-1))[:3]
        rows = {
            "Cook's distance": self.cooks_distance,
            "leverage": self.leverage,
            "studentized": self.residuals.studentized,
        }
        return "\n".join(
            [
                f"Diagnostics of {self.fit.label}: condition number {self.condition_number:.3g}",
                table(self.fit.feature_names, columns),
                *checks,
                table([f"row {row}" for row in worst], {name: values[worst] for name, values in rows.items()}),
            ]
        )


def _residuals(near: Linearised, pearson: Array, *, dispersed: bool) -> tuple[Residuals, Array]:
    """Return the residuals and Cook's distances. No root is taken of 0, so that gradients stay finite."""
    xp, sample, leverage = namespace(pearson), near.sample, near.leverage
    eps = float(np.finfo(leverage.dtype).eps)
    response = sample.y - near.terms.mean
    # Near 0 a deviance residual is Pearson's, which is smooth there.
    squares = 2 * sample.weights * near.terms.loss
    size = xp.abs(response)
    tiny = (size <= eps**0.5 * xp.minimum(xp.abs(near.terms.mean), size.max())) | (squares <= 0)
    deviance = xp.where(tiny, pearson, xp.sign(response) * root(squares))
    ratio = xp.where(tiny, 1, xp.square(pearson) / xp.where(tiny, 1, squares))

    free = leverage < 1 - eps**0.6
    room, freedom = xp.where(free, 1 - leverage, 1), sample.size - near.rank
    dispersion, without = 1, 1
    if dispersed:
        dispersion = xp.square(pearson).sum() / freedom
        without = (xp.square(deviance).sum() - xp.square(deviance) / room) / (freedom - 1)
    standardized = deviance / xp.sqrt(dispersion * room)
    studentized = deviance * xp.sqrt((1 + leverage * ratio / room) / without)
    cooks = xp.square(pearson / room) * leverage / (dispersion * near.rank)
    standardized, studentized, cooks = (xp.where(free, each, np.nan) for each in (standardized, studentized, cooks))
    return Residuals(response, pearson, deviance, standardized, studentized), cooks


def _standardized(fit: Fit, near: Linearised) -> Array:
    xp, sample, first = namespace(near.design), near.sample, int(fit.schema.intercept)
    share = sample.weights / sample.weights.sum()
    spread = sample.scaling.spread[first:, 0]
    unit = (
        xp.sqrt((share * xp.square(sample.y - (share * sample.y).sum())).sum()) if fit.family.link == "identity" else 1
    )
    return xp.where(fit.identified[first:], (fit.centred or fit).params[first:] * spread / unit, np.nan)
