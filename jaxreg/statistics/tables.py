"""The result of `infer_many` and `infer_groups`."""

import dataclasses
from typing import Any

from jaxreg.arrays import Array, Bool, Float, pytree
from jaxreg.distributions import Test
from jaxreg.guards import unguarded_methods
from jaxreg.statistics.corrections import counted_rates
from jaxreg.statistics.effects import Effects
from jaxreg.statistics.inference import Inference


class _CountedTest(Test):
    """A test of each member, whose false discovery rates also count the members that failed."""

    counted: Array | None = None
    q_weights: Array | None = None

    @property
    def qvalue(self) -> Array:
        return counted_rates(self.pvalue, self.counted, self.q_weights)


@unguarded_methods
@pytree
class Tables(Inference):
    """An `Inference` with a leading axis of members, whose tests allow for sparse data and for members that fail.

    Attributes:
        counted: Whether each member counts among the tests of the false discovery rate, even without a p-value.
        q_weights: Each moderated negative binomial's share of that rate, which is less if it has few counts.
        outliers: The wild counts that moderated negative binomials left out; otherwise None.
    """

    counted: Bool[Array, "*B"] | None = None
    q_weights: Float[Array, "*B"] | None = None
    outliers: Bool[Array, "*B n"] | None = None

    __repr__ = Inference.__repr__

    @property
    def qvalues(self) -> Array:
        """Benjamini and Hochberg's false discovery rates, over the members, for each coefficient."""
        return counted_rates(self.pvalues, self.counted, self.q_weights) if self.fit.status.ndim else super().qvalues

    def wald(self, contrasts: Any, value: Any = 0.0) -> Test:
        """Test that some contrasts all equal `value` in each member, as `Inference.wald` does."""
        return self.counting(super().wald(contrasts, value))

    def contrast(self, contrast: Any) -> Effects:
        """Estimate and test one `contrast` in each member, as `Inference.contrast` does."""
        return dataclasses.replace(super().contrast(contrast), counted=self.counted, q_weights=self.q_weights)

    def counting(self, test: Test) -> Test:
        counting = _CountedTest(*test)
        counting.counted, counting.q_weights = self.counted, self.q_weights
        return counting
