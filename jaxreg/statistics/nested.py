"""The test of a model against a larger one that contains it."""

from typing import Literal

import jax
import numpy as np

from jaxreg.arrays import is_traced, namespace
from jaxreg.distributions import Test
from jaxreg.guards import unguarded
from jaxreg.models.families.base import GLM
from jaxreg.statistics.inference import Inference


@unguarded
def compare(reduced: Inference, full: Inference, test: Literal["lr", "F"] | None = None) -> Test:
    """Test the terms that `full` has and `reduced` lacks, by the change in fit. Both come from `infer`.

    Two batches are compared member by member.

    Args:
        reduced: The table of the smaller model.
        full: The table of a model that contains it, fitted to the same rows.
        test: "lr" is the likelihood ratio, and "F" the deviance over the full model's estimate of the dispersion.
            None is F if there is such an estimate. If theta is estimated, F is a function of the likelihood ratio.

    Example:
        >>> jaxreg.compare(jaxreg.infer(model, X[:, :2], y), jaxreg.infer(model, X, y)).pvalue
    """
    if not (isinstance(reduced, Inference) and isinstance(full, Inference)):
        raise ValueError("compare takes two results of infer, the smaller model first")
    family, estimated = full.fit.family, full.df is not None
    if not isinstance(family, GLM) or not reduced.cov_type == full.cov_type == "classical":
        raise ValueError("compare trusts the family's variance, and sandwich errors do not; use full.wald(names)")
    if reduced.fit.family.label != family.label:
        raise ValueError(f"the models must be of one family, but are {reduced.fit.family.label} and {family.label}")
    numbers = zip(*(jax.tree.leaves(each.fit.family) for each in (reduced, full)), strict=False)
    if not (family.estimates or is_traced((reduced, full)) or all(np.array_equal(*pair) for pair in numbers)):
        raise ValueError("the families' numbers differ, as moderated thetas do; use infer_many(..., reduced=)")
    if test not in (None, "lr", "F") or (test == "F" and not estimated) or (test == "lr" and full.quasi):
        raise ValueError("test must be 'lr', for a likelihood, or 'F', for a dispersion that is estimated")
    if reduced.fit.status.shape != full.fit.status.shape:
        raise ValueError("the two batches must have the same members")
    if not (is_traced((reduced, full)) or _on_the_same_rows(reduced, full)):
        raise ValueError("the models were fitted to different rows or responses, as when one drops missing values")
    return checked(likelihood_ratio(reduced, full, test), full)


def likelihood_ratio(reduced: Inference, full: Inference, test: Literal["lr", "F"] | None = None) -> Test:
    """Test nested fits. The test is NaN for a member to which the larger model adds nothing that is determined."""
    if reduced.profile is not None or full.profile is not None:
        raise ValueError("two designs have different Firth penalties; wald(names) gives the penalised likelihood ratio")
    xp = namespace(full.df_resid)
    family = full.fit.family
    df = reduced.df_resid - full.df_resid
    noise = float(np.finfo(df.dtype).eps) ** 0.375 * (full.deviance + full.dispersion)
    nested = (df > 0) & (family.estimates | ~(reduced.deviance < full.deviance - noise))
    nested &= reduced.fit.ok | (reduced.deviance > noise)  # a response that is all zeros tests nothing
    with np.errstate(all="ignore"):
        if family.estimates and full.df is not None and test != "lr":  # In a normal model, this is the F test exactly.
            chi2, df_resid = full.df_resid * xp.expm1(2 * (full.loglik - reduced.loglik) / full.n_rows), full.df_resid
        elif family.estimates or (
            test == "lr" and isinstance(family, GLM) and family.dispersed and full.df is not None
        ):
            chi2, df_resid = 2 * (full.loglik - reduced.loglik), None
        else:
            chi2, df_resid = (reduced.deviance - full.deviance) / full.dispersion, full.df
        return Test.of(xp.where(nested, xp.maximum(chi2, 0), np.nan)[()], xp.maximum(df, 1), df_resid)


def checked(test: Test, full: Inference) -> Test:
    """Refuse a test that no member has, though some have a fit with residuals to judge it by."""
    if not is_traced(test) and np.isnan(test.statistic).all() and (full.fit.ok & (full.dispersion > 0)).any():
        raise ValueError("the reduced model must be the full one with some terms removed")
    return test


def _on_the_same_rows(reduced: Inference, full: Inference) -> bool:
    """Tell whether two fits have the same rows and responses, as far as their null models show."""
    schemas = reduced.fit.schema, full.fit.schema
    comparable = schemas[0].intercept == schemas[1].intercept and not any(each.has_offset for each in schemas)
    apart = np.abs(reduced.null_deviance - full.null_deviance) > 1e-4 * np.abs(full.null_deviance)
    apart &= comparable and not full.fit.family.estimates
    return np.array_equal(reduced.n_rows, full.n_rows, equal_nan=True) and not apart.any()
