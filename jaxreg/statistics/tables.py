"""The result of `infer_many` and `infer_groups`."""

import dataclasses
import functools
from typing import Any, Self

from jaxreg.arrays import Array, namespace, pytree
from jaxreg.distributions import Test, log_tail, tail
from jaxreg.guards import unguarded_methods
from jaxreg.statistics.corrections import counted_rates, overruled, widened
from jaxreg.statistics.effects import Effects, read_contrasts
from jaxreg.statistics.inference import Inference
from jaxreg.statistics.retesting import Retests


class _CountedTest(Test):
    """A test of each member, whose false discovery rates also count the members that failed."""

    counted: Array | None = None

    @property
    def qvalue(self) -> Array:
        return counted_rates(self.pvalue, self.counted)


@unguarded_methods
@pytree
class Tables(Inference):
    """An `Inference` with a leading axis of members, whose tests allow for sparse data and for members that fail.

    Attributes:
        corrected: For each coefficient of counts or of least squares, the normal deviate that stands in for a Wald
            test which is doubtful or missing; NaN for the others.
        counted: Whether each member counts among the tests of the false discovery rate, even without a p-value.
        outliers: (B, n): the wild counts that moderated negative binomials left out; otherwise None.
    """

    corrected: Array | None = None
    counted: Array | None = None
    outliers: Array | None = None

    __repr__ = Inference.__repr__

    @classmethod
    def of(cls, plain: Inference, retests: Retests, outliers: Array | None) -> Self:
        fields = {field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)}
        return cls(**fields, **retests._asdict(), outliers=outliers)

    @property
    def statistics(self) -> Array:
        """t or z, or the `corrected` z where there is one."""
        return overruled(super().statistics, self.corrected, lambda z: z)

    @functools.cached_property
    def pvalues(self) -> Array:
        """Two-sided, against 0."""
        return overruled(super().pvalues, self.corrected, lambda z: tail(z * z, 1, None))

    @property
    def log_pvalues(self) -> Array:
        """Natural logarithms, which stay finite where `pvalues` underflow."""
        return overruled(super().log_pvalues, self.corrected, lambda z: log_tail(z * z, 1, None))

    @property
    def qvalues(self) -> Array:
        """Benjamini and Hochberg's false discovery rates, over the members, for each coefficient."""
        return counted_rates(self.pvalues, self.counted) if self.fit.status.ndim else super().qvalues

    def interval(self, level: float = 0.95) -> Array:
        """Wald's intervals (B, k, 2), widened where they would leave out 0 and a `corrected` test would not."""
        return widened(super().interval(level), self.corrected, level)

    def wald(self, contrasts: Any, value: Any = 0.0) -> Test:
        """Test that some contrasts all equal `value` in each member, as `Inference.wald` does."""
        return self.counting(super().wald(contrasts, value))

    def contrast(self, contrast: Any) -> Effects:
        """One contrast for each member. If it is a multiple of one coefficient, it has that one's test."""
        effects = dataclasses.replace(super().contrast(contrast), counted=self.counted)
        if self.corrected is None:
            return effects
        xp = namespace(self.corrected)
        signs = xp.sign(read_contrasts(contrast, self.fit, self.root)[0])
        corrected = self.corrected[..., abs(signs).argmax()] * xp.where(abs(signs).sum() == 1, signs.sum(), xp.nan)
        return dataclasses.replace(effects, corrected=corrected)

    def counting(self, test: Test) -> Test:
        counting = _CountedTest(*test)
        counting.counted = self.counted
        return counting
