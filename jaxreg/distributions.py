"""The tails of the normal, t, chi-squared and F distributions, all of which are special cases of F."""

import math
from collections.abc import Callable
from typing import NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.arrays import Array, Float, is_traced, namespace, special

FAR_TERMS = 30


class Test(NamedTuple):
    """An F test or, if `df_resid` is None, a chi-squared one. An infinite `df_resid` also means chi-squared."""

    statistic: Array
    df: Array
    df_resid: Array | None
    pvalue: Array

    @classmethod
    def of(cls, chi2: Array, df: Array, df_resid: Array | None) -> "Test":
        return cls(chi2 if df_resid is None else chi2 / df, df, df_resid, _of_either(tail, chi2, df, df_resid))

    @property
    def log_pvalue(self) -> Array:
        """The natural logarithm of `pvalue`, which stays finite where that underflows."""
        chi2 = self.statistic * (1 if self.df_resid is None else self.df)
        return _of_either(log_tail, chi2, self.df, self.df_resid)

    @property
    def qvalue(self) -> Array:
        """For a batch, the false discovery rate at which each member is just rejected."""
        return false_discovery_rates(self.pvalue)

    def __repr__(self) -> str:
        if is_traced(self):
            return f"Test({self.statistic})"
        if self.pvalue.ndim:
            return f"{self.pvalue.size:,} {'chi2' if self.df_resid is None else 'F'} tests: {discoveries(self.qvalue)}"
        if np.isnan(self.pvalue):
            return "No test: the data do not determine these contrasts or their variance, as with too few clusters"
        name = f"chi2({self.df:g})" if self.df_resid is None else f"F({self.df:g}, {self.df_resid:g})"
        return f"{name} = {self.statistic:.5g}, p = {self.pvalue:.3g}"


def tail(chi2: Array, df: Array | int, df_resid: Array | None) -> Array:
    """Return the chance that `df` squares sum to more than `chi2`, at a known scale or one estimated on `df_resid`."""
    xp = namespace(chi2, df, df_resid)
    if is_traced(chi2):  # the slope at 0 can be infinite, and would spoil the gradients of other tests beside this one
        chi2 = jnp.where(chi2 > 0, chi2, lax.stop_gradient(chi2))
    if df_resid is None and isinstance(df, int) and df == 1:  # which is far faster
        return special(xp).erfc(xp.sqrt(chi2 / 2))
    shape = df / 2 + xp.zeros_like(chi2)
    if df_resid is None:
        return special(xp).gammaincc(shape, chi2 / 2)
    return _smooth_in(df_resid, lambda own: special(xp).betainc(own / 2 + 0 * shape, shape, own / (own + chi2)))


def log_tail(chi2: Array, df: Array | int, df_resid: Array | None) -> Array:
    """Return the logarithm of `tail`. Where that underflows, it is a series in `1 / chi2` times the density."""
    xp, direct = namespace(chi2, df, df_resid), tail(chi2, df, df_resid)
    far = direct < float(np.finfo(direct.dtype).tiny) ** 0.9
    functions = special(xp)
    half = xp.where(far & (chi2 < np.inf), chi2, 1e4) / 2
    shape = df / 2 + xp.zeros_like(chi2)
    with np.errstate(all="ignore"):
        if df_resid is None:
            leading = (shape - 1) * xp.log(half) - half - functions.gammaln(shape)
        else:
            other = df_resid / 2 + xp.zeros_like(chi2)
            leading = (1 - shape) * xp.log1p(other / half) - other * xp.log1p(half / other)
            leading -= xp.log(other) + functions.betaln(other, shape)
        series = xp.ones_like(half)
        for j in range(FAR_TERMS, 0, -1):
            series = 1 + series * (shape - j) / (half if df_resid is None else half * (1 + j / other))
        return xp.where(far, xp.where(chi2 < np.inf, leading + xp.log(series), -np.inf), xp.log(direct))[()]


def _of_either(function: Callable[..., Array], chi2: Array, df: Array, df_resid: Array | None) -> Array:
    """Take a tail of F, or of chi-squared where `df_resid` is infinite."""
    if df_resid is None or not (is_traced(df_resid) or np.isinf(df_resid).any()):
        return function(chi2, df, df_resid)
    xp, known = namespace(chi2, df_resid), df_resid == np.inf
    return xp.where(known, function(chi2, df, None), function(chi2, df, xp.where(known, 1, df_resid)))[()]


def false_discovery_rates(pvalues: Float[Array, "B ..."]) -> Float[Array, "B ..."]:
    """Make Benjamini and Hochberg's adjustment over the leading axis. A NaN does not count as a test."""
    xp = namespace(pvalues)
    if not pvalues.ndim:
        return pvalues
    order, known = xp.argsort(pvalues, axis=0), ~xp.isnan(pvalues)
    ranks = xp.arange(1, len(pvalues) + 1, dtype=pvalues.dtype).reshape(-1, *(1,) * (pvalues.ndim - 1))
    rates = xp.take_along_axis(pvalues, order, 0) * known.sum(0, keepdims=True, dtype=pvalues.dtype) / ranks
    rates = xp.minimum.accumulate(xp.fmin(rates, 1)[::-1], axis=0)[::-1]
    return xp.where(known, xp.take_along_axis(rates, xp.argsort(order, axis=0), 0), np.nan)


def discoveries(qvalues: Array) -> str:
    found, untested = (np.asarray(qvalues) < 0.05).sum(), np.isnan(qvalues).sum()
    return f"{found:,} at a false discovery rate of 5%" + f", {untested:,} without a p-value" * bool(untested)


def check_level(level: float) -> None:
    if callable(level) or not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, got {level}")


@overload
def critical(level: float, df_resid: None) -> float: ...
@overload
def critical(level: float, df_resid: Array) -> Array | float: ...
def critical(level: float, df_resid: Array | None) -> Array | float:
    """Return the number of standard errors that an interval reaches each way."""
    check_level(level)
    if df_resid is None or not (is_traced(df_resid) or np.ndim(df_resid)):
        return float(special(np).stdtrit(math.inf if df_resid is None else float(df_resid), (1 + level) / 2))
    if not is_traced(df_resid):
        freedom, places = np.unique(np.asarray(df_resid, float), return_inverse=True)
        return namespace(df_resid).asarray(special(np).stdtrit(freedom, (1 + level) / 2)[places], df_resid.dtype)

    def bisect(df: Array) -> Array:  # JAX has no inverse for it
        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = jnp.sqrt(ends[0] * ends[1])
            beyond = tail(middle * middle, 1, df) < 1 - level
            return jnp.where(beyond, ends[0], middle), jnp.where(beyond, middle, ends[1])

        return lax.fori_loop(0, 50, halve, (1e-6 * jnp.ones_like(df), 1e12 * jnp.ones_like(df)))[0]

    return _smooth_in(df_resid, bisect)


def _smooth_in(df: Array, function: Callable[[Array], Array]) -> Array:
    """Call `function(df)`. JAX has no derivative in the degrees of freedom, so a central difference stands in."""
    if not is_traced(df):
        return function(df)
    fixed = lax.stop_gradient(df)
    step = fixed * float(np.finfo(df.dtype).eps) ** 0.3
    slope = jnp.nan_to_num(lax.stop_gradient(function(fixed + step) - function(fixed - step)) / (2 * step))
    return function(fixed) + _zero_with_slope(jnp.broadcast_to(df, slope.shape), slope)


@jax.custom_jvp
def _zero_with_slope(x: Array, slope: Array) -> Array:
    """Return zeros whose derivative is `slope`, which is computed only if a derivative is."""
    return jnp.zeros_like(x)


_zero_with_slope.defjvps(lambda tangent, zero, x, slope: slope * tangent, None)
