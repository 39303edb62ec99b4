"""Tests by Student's, the normal, the F and the chi-squared distribution, which are all F's."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxreg.arrays import Array, is_traced, namespace, special


class Test(NamedTuple):
    """An F test or, if `df_resid` is None, a chi-squared one."""

    statistic: Array
    df: Array
    df_resid: Array | None
    pvalue: Array

    @classmethod
    def of(cls, chi2: Array, df: Array, df_resid: Array | None) -> "Test":
        return cls(chi2 if df_resid is None else chi2 / df, df, df_resid, tail(chi2, df, df_resid))

    def __repr__(self) -> str:
        if is_traced(self):
            return f"Test({self.statistic})"
        name = f"chi2({self.df:g})" if self.df_resid is None else f"F({self.df:g}, {self.df_resid:g})"
        return f"{name} = {self.statistic:.5g}, p = {self.pvalue:.3g}"


def tail(chi2: Array, df: Array, df_resid: Array | None) -> Array:
    """The chance of a sum of `df` squares above `chi2`, if their scale is known or is estimated on `df_resid`."""
    xp = namespace(chi2, df, df_resid)
    df = df + xp.zeros_like(chi2)
    if df_resid is None:
        return special(xp).gammaincc(df / 2, chi2 / 2)
    return special(xp).betainc(df_resid / 2 + 0 * df, df / 2, df_resid / (df_resid + chi2))


def check_level(level: float) -> None:
    if callable(level) or not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, got {level}")


def critical(level: float, df_resid: Array | None) -> Array:
    """How many standard errors an interval reaches each way."""
    check_level(level)
    if not is_traced(df_resid):
        return float(special(namespace()).stdtrit(math.inf if df_resid is None else float(df_resid), (1 + level) / 2))

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:  # JAX has no inverse for it
        middle = jnp.sqrt(ends[0] * ends[1])
        beyond = tail(middle * middle, 1, df_resid) < 1 - level
        return jnp.where(beyond, ends[0], middle), jnp.where(beyond, middle, ends[1])

    ones = jnp.ones_like(jnp.asarray(df_resid))
    return lax.stop_gradient(lax.fori_loop(0, 50, halve, (1e-6 * ones, 1e12 * ones))[0])
