"""The test of a model against a larger one that contains it."""

from typing import Literal

import numpy as np

from jaxreg.arrays import is_traced, namespace
from jaxreg.models.families.base import GLM
from jaxreg.statistics.inference import Inference
from jaxreg.tails import Test


def compare(reduced: Inference, full: Inference, test: Literal["lr", "F"] | None = None) -> Test:
    """Test the terms that `full` has and `reduced` lacks, by the change in fit. Both come from `infer`.

    Args:
        test: "lr" is the likelihood ratio, and "F" the deviance over the full model's estimate of the dispersion.
            None is F if there is such an estimate.
    """
    if not (isinstance(reduced, Inference) and isinstance(full, Inference)):
        raise ValueError("compare takes two results of infer, the smaller model first")
    family, estimated = full.fit.family, full.df is not None
    if not isinstance(family, GLM) or not reduced.cov_type == full.cov_type == "classical":
        raise ValueError("compare trusts the family's variance, and sandwich errors do not; use full.wald(names)")
    if reduced.fit.family.label != family.label:
        raise ValueError(f"the models must be of one family, but are {reduced.fit.family.label} and {family.label}")
    if test not in (None, "lr", "F") or (test == "F" and not estimated) or (test == "lr" and full.quasi):
        raise ValueError("test must be 'lr', for a likelihood, or 'F', for a dispersion that is estimated")
    df = reduced.df_resid - full.df_resid
    if not is_traced((reduced, full)):
        if reduced.n_rows != full.n_rows or not (family.estimates or _on_the_same_rows(reduced, full)):
            raise ValueError("the models were fitted to different rows or responses, as when one drops missing values")
        if df <= 0 or (not family.estimates and reduced.deviance < full.deviance * (1 - 1e-6)):
            raise ValueError("the first model must be the second with some terms removed")
    xp = namespace(df)
    if family.estimates or (test == "lr" and family.dispersed and estimated):
        return Test.of(xp.maximum(2 * (full.loglik - reduced.loglik), 0), df, None)
    return Test.of(xp.maximum(reduced.deviance - full.deviance, 0) / full.dispersion, df, full.df)


def _on_the_same_rows(reduced: Inference, full: Inference) -> bool:
    """As far as their null models can tell."""
    schemas = reduced.fit.schema, full.fit.schema
    comparable = schemas[0].intercept == schemas[1].intercept and not any(each.has_offset for each in schemas)
    return not comparable or bool(np.isclose(reduced.null_deviance, full.null_deviance, rtol=1e-4, atol=0))
