"""What one problem's rows leave undetermined."""

from typing import NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float
from jaxreg.design.scaling import Scaling, column_stats, is_intercept
from jaxreg.linalg.products import generic_vector, matmul
from jaxreg.solvers import exponents
from jaxreg.solvers.geometry.whitening import Whitening, whiten


class NullSpace(NamedTuple):
    """The directions, among the unpenalised coefficients, that change no fitted value on some set of rows."""

    scaling: Scaling
    whitening: Whitening
    free: Bool[Array, "k 1"]  # the unpenalised coefficients

    @classmethod
    def of(cls, design: Array, norm_weights: Array, free: Array, intercept: bool) -> "NullSpace":
        scaling = column_stats(design, norm_weights, intercept)
        columns = xp.where((norm_weights > 0) & free.T, scaling.rows(design), 0)
        return cls(scaling, whiten(columns, norm_weights, scaling), free)

    def project(self, standard: Float[Array, "k 1"]) -> Float[Array, "k 1"]:
        return xp.where(self.free, self.whitening.null_part(xp.where(self.free, standard, 0)), 0)

    def direction(self, standard: Array) -> Array:
        """Project, and return the result in the user's units, with exact zeros where rounding alone is left."""
        eps = xp.finfo(standard.dtype).eps
        zero = eps**exponents.ZERO_IN_DIRECTION
        noise = xp.maximum(zero, 16 * eps * self.whitening.amplification) * xp.abs(standard).max()
        part = self.project(standard)
        part = xp.where(xp.abs(part) > noise, part, 0)
        coef = self.scaling.to_user(part)
        terms = xp.abs(part).sum() + xp.abs(coef * self.scaling.centre).sum()
        cancelled = is_intercept(len(coef), self.scaling.intercept) & (xp.abs(coef) <= zero * terms)
        return xp.where(cancelled, 0, coef)

    def generic_direction(self) -> Array:
        """Return one direction that stands for the whole space: what is orthogonal to it is orthogonal to all."""
        return self.direction(generic_vector(len(self.free), self.scaling.scale.dtype))

    def shortest(self, coef: Array, standardize: bool) -> Array:
        """Return the equivalent of the user's `coef` that a vanishing ridge penalty would choose."""
        standard = self.scaling.from_user(coef)
        excess, scale, free = standard, self.scaling.scale, self.free
        if standardize and not self.scaling.intercept:  # columns were scaled about 0, but a penalty sees their spread
            scale = scale / xp.maximum(self.scaling.spread, xp.finfo(scale.dtype).eps ** exponents.MIN_SPREAD * scale)
        if not (standardize and self.scaling.intercept):
            # The shortest coefficients in those units lie in the row space in those units. Kept columns go first.
            order = xp.argsort(~self.whitening.kept, stable=True)
            raw_rows = xp.linalg.qr((self.whitening.row_space * scale)[:, order])[0]
            raw_rows = xp.where(self.whitening.kept[order][None], raw_rows, 0)
            excess = standard - scale * matmul(raw_rows, matmul(raw_rows.T, xp.where(free, standard / scale, 0)))
        return xp.where(self.scaling.constant, 0, coef - self.scaling.to_user(self.project(excess)))
