"""The score test of one more column, for each member of a tile. It needs only the fit without that column."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, Bool, Float, T, is_traced, masked, namespace
from jaxreg.linalg.products import dot, einsum
from jaxreg.linalg.roots import held
from jaxreg.models.families.base import Family
from jaxreg.models.families.classical import Binomial, Poisson
from jaxreg.models.families.negative_binomial import NegativeBinomial
from jaxreg.solvers.normal_equations import orthonormal
from jaxreg.statistics.saddlepoint import count_deviate
from jaxreg.statistics.terms import Terms, terms_at

MAX_STEPS = 30
MAX_STEP = 3.0  # in the linear predictor
NOTABLE = 1.9  # No test at the 5% level rejects below this z, so its exact tail is not worth finding.


class Rows(NamedTuple):
    """The data of a tile."""

    family: Family
    columns: Float[Array, "#B n k"]  # in standard form
    y: Float[Array, "#B n"]
    weights: Float[Array, "#B n"]
    offset: Float[Array, "#B n"]

    def fitted(self, values: Float[Array, "#B n"], working: Array) -> Float[Array, "B n"]:
        """Regress `values` on the columns, with `working` weights, and return the fitted values."""
        basis = self.basis(working)
        coef = dot(basis, dot(basis.mT, _times(working * values, self.columns)[..., None]))
        return _times(coef[..., 0], self.columns.mT)

    def variances(self, working: Array) -> Float[Array, "#B n"]:
        """Return the variance of each fitted value, which times the row's `working` weight is its leverage."""
        design = dot(self.columns, self.basis(working))
        return einsum("bnr,bnr->bn", design, design)

    def basis(self, working: Array) -> Array:
        xp = namespace(working)
        magnitude = xp.zeros((1, self.columns.shape[2], 1), working.dtype)
        return orthonormal(self.columns, xp.nan_to_num(working, posinf=0), magnitude)[0]

    @property
    def dispersion(self) -> Float[Array, "#B 1"]:
        """The number for which the variance of a count is `mean + dispersion * mean**2`."""
        family = self.family
        if isinstance(family, NegativeBinomial):
            dispersion = family.nuisance if family.theta is None else 1 / family.theta
            assert dispersion is not None
            return dispersion[:, None]
        return namespace(self.y).full((1, 1), -isinstance(family, Binomial), self.y.dtype)

    def terms(self, eta: Array) -> Terms:
        """Return the terms, with a loss of NaN. The usual links of counts have closed forms, which are faster."""
        xp, family = namespace(eta), self.family
        unknown = xp.full((1, 1), np.nan, eta.dtype)
        if not (is_count(family) and family.link in ("log", "logit")):
            family = jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (len(eta), *leaf.shape[1:])), family)
            return terms_at(family, eta, self.y)._replace(loss=unknown)
        mean = family.mean(eta)
        inflation = 1 + self.dispersion * mean
        if family.link == "logit":
            return Terms(unknown, mean - self.y, mean * inflation, mean)
        return Terms(unknown, (mean - self.y) / inflation, mean / inflation, mean)

    def guess(self) -> Array:
        """Return a linear predictor to start from: that of means halfway between each response and their average."""
        xp, link = namespace(self.y), self.family.link
        average = (self.weights * self.y).sum(1, keepdims=True) / self.weights.sum(1, keepdims=True)
        mean = xp.maximum(xp.where(self.weights > 0, (self.y + average) / 2, average), 1e-10)
        if link in ("log", "logit"):
            return xp.log(mean if link == "log" else mean / (1 - mean))
        return self.family.eta_of(mean)

    def refit(self, guess: Array) -> Array:
        """Find the linear predictor by Fisher scoring from a `guess` (B, n); NaN if that does not settle.

        A score test needs the limit of a separated fit, so this stops near it, where the solvers would only say so.
        """
        xp = namespace(guess)
        eta = self._scored(guess, observed=False)  # The guess need not lie in the model, so the step is whole.
        if self.family.quadratic:
            return eta
        moving = xp.ones(len(eta), bool)
        if xp is np:
            for _ in range(MAX_STEPS):
                if len(members := np.flatnonzero(moving)):
                    eta[members], moving[members] = picked(self, members)._damped(eta[members])
        else:
            fixed = held(self)
            eta, moving, _ = jax.lax.while_loop(
                lambda state: state[1].any() & (state[2] < MAX_STEPS),
                lambda state: (*fixed._damped(state[0]), state[2] + 1),
                (held(eta), moving, 0),
            )
            eta = self._scored(eta)  # One more step carries the derivatives.
        return masked(~moving, eta)

    def _working(self, eta: Array, *, observed: bool = True) -> tuple[Array, Array]:
        """Return the working residuals and weights."""
        terms = self.terms(eta)
        if observed and isinstance(self.family, NegativeBinomial) and self.family.link == "log":  # Newton's step
            ratio = (1 + self.dispersion * self.y) / (1 + self.dispersion * terms.mean)
            terms = terms._replace(information=terms.information * ratio)
        return terms.residuals, self.weights * terms.information

    def _scored(self, eta: Array, *, observed: bool = True) -> Array:
        residuals, working = self._working(eta, observed=observed)
        return self.offset + self.fitted(eta - self.offset + residuals, working)

    def _damped(self, eta: Array) -> tuple[Array, Array]:
        """Take a step of limited length, and tell whether each member still moves."""
        xp, tolerance = namespace(eta), float(np.finfo(eta.dtype).eps) ** 0.5
        residuals, working = self._working(eta)
        if xp is np and len(self.columns) > 1:  # The next step mends this one's error, so a ridge may settle the rank.
            weighted = self.columns.mT * working[:, None]
            gram = weighted @ self.columns
            diagonal = np.einsum("bkk->bk", gram)
            diagonal += tolerance**1.7 * diagonal.max(1, keepdims=True) + np.finfo(eta.dtype).tiny
            step = (self.columns @ np.linalg.solve(gram, weighted @ residuals[..., None]))[..., 0]
        else:
            step = self.fitted(residuals, working)
        longest = xp.where(self.weights > 0, xp.abs(step), 0).max(1, keepdims=True)
        moving = (working * step * step).sum(1) > tolerance * (1 + tolerance * working.sum(1))
        return eta + step / xp.maximum(longest / MAX_STEP, 1), moving

    def adjusted(self, column: Float[Array, "B n"], working: Array) -> Float[Array, "B n"]:
        """Return the part of `column` that the others do not explain, or NaN if that is only rounding."""
        xp = namespace(column)
        reach = held(xp.abs(column).max(1, keepdims=True))
        column = column / xp.where(reach > 0, reach, 1)
        rest = xp.where(self.weights > 0, column - self.fitted(column, working), 0)
        left, size = ((working * own * own).sum(1, keepdims=True) for own in (rest, column))
        return xp.where(left > float(np.finfo(rest.dtype).eps) ** 1.2 * size, rest, np.nan)


class CountScore(NamedTuple):
    """A score that is a sum of `jumps * (count - mean)`, scaled to variance 1. The fields are `count_deviate`'s."""

    score: Float[Array, " B"]
    jumps: Float[Array, "B n"]
    mean: Float[Array, "#B n"]
    weights: Float[Array, "#B n"]
    dispersion: Float[Array, "#B 1"]

    @classmethod
    def of(cls, rows: Rows, terms: Terms, column: Array) -> "CountScore":
        xp, dispersion = namespace(column), rows.dispersion
        working = rows.weights * terms.information
        column = rows.adjusted(column, working)
        column = column / xp.sqrt((working * column * column).sum(1, keepdims=True))
        variance = terms.mean * (1 + dispersion * terms.mean)
        jumps = column * xp.sqrt(terms.information / xp.where(variance > 0, variance, np.inf))
        return cls(-(rows.weights * terms.slope * column).sum(1), jumps, terms.mean, rows.weights, dispersion)

    def cumulants(self) -> tuple[Array, Array]:
        """Return the skewness, and a bound on the excess kurtosis that also grows with the size of the jumps."""
        ratio, squares = self.dispersion * self.mean, self.jumps * self.jumps
        shares = squares * (self.weights * self.mean * (1 + ratio))
        fourth = 1 + 6 * namespace(ratio).maximum(ratio * (1 + ratio), 0)
        return (shares * self.jumps * (1 + 2 * ratio)).sum(1), (shares * squares * fourth).sum(1)

    def deviate(self, doubtful: Array) -> Array:
        """Return the saddlepoint approximation for the members that are `doubtful`, and NaN for the others."""
        return where_needed(doubtful, count_deviate, *self)


def is_count(family: Family) -> bool:
    return isinstance(family, Binomial | Poisson | NegativeBinomial)


def where_needed(needed: Bool[Array, " B"], function: Callable[..., Array], *tile: Any) -> Array:
    """Call a function on the members of a `tile` for which it is `needed`, and give the others NaN.

    Concrete members are picked out and go to NumPy, in which their number compiles nothing.
    """
    xp, leaves = namespace(needed), jax.tree.leaves(tile)
    blank = xp.full(len(needed), np.nan, xp.result_type(*leaves))
    if is_traced((needed, tile)):
        # The others' numbers may be NaN, which would spoil the gradients of what all share. So a copy stands in.
        places = jnp.where(needed, jnp.arange(len(needed)), jnp.argmax(needed))
        copies = jax.tree.map(lambda leaf: jnp.asarray(leaf)[places if len(leaf) > 1 else ...], tile)
        return jax.lax.cond(
            needed.any(), lambda: jnp.where(needed, function(*copies), blank), lambda: jnp.asarray(blank)
        )
    results = np.array(blank)
    if len(members := np.flatnonzero(np.asarray(needed))):
        results[members] = function(*picked(tile, members))
    return xp.asarray(results)


def picked(tile: T, members: np.ndarray) -> T:
    """Take some members of a tile, in NumPy. What they all share stays shared."""
    return jax.tree.map(lambda leaf: np.asarray(leaf)[members if len(leaf) > 1 else ...], tile)


def _times(vectors: Array, matrices: Array) -> Array:
    return dot(vectors, matrices[0]) if len(matrices) == 1 else dot(vectors[:, None], matrices)[:, 0]
