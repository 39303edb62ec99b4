"""The result of a bias-variance study, and of a sweep of them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array, Float, Int, is_traced, namespace, pytree, static
from jaxreg.fitting.members import tally
from jaxreg.fitting.result import Fit
from jaxreg.guards import unguarded_methods
from jaxreg.text import frame, table

HEADINGS = {"bias2": "bias^2", "variance": "variance", "noise": "noise", "error": "error"}


class Average(NamedTuple):
    """The means over the test rows, and their Monte Carlo standard errors."""

    bias2: Array
    variance: Array
    noise: Array
    error: Array
    bias2_se: Array
    variance_se: Array
    noise_se: Array
    error_se: Array

    def columns(self) -> dict[str, list[str]]:
        """Return the parts as the columns of a table."""
        pairs = {heading: (getattr(self, name), getattr(self, f"{name}_se")) for name, heading in HEADINGS.items()}
        return {
            heading: [f"{mean:.5g}" + f" ± {se:.2g}" * bool(se > 0) for mean, se in np.column_stack(pair)]
            for heading, pair in pairs.items()
        }


@unguarded_methods
@pytree
class BiasVariance:
    """The expected loss of a prediction, in three parts that sum to `error`. Arrays have a value for each test row.

    If any replicate fails, the method has no bias, variance or error, and those are NaN.

    Attributes:
        bias2: The squared bias. The share that is due to averaging finitely many replicates has been removed,
            so where there is no bias it may be slightly negative.
        variance: The variance of the prediction, from one training set to the next.
        noise: The loss of predicting a new response by its true mean.
        bias2_se, variance_se, noise_se, error_se: Monte Carlo standard errors.
        average: All of those, for the mean over the rows.
        survivors: `average` over the replicates that did not fail, which understates the error if some did.
        mean_prediction: The mean over the replicates that did not fail.
        curves: The predictions of the first replicates, for a picture.
        n_failed: How many replicates failed.
        n_undetermined: How many replicates' data do not determine this prediction. Those count with the
            prediction of their minimum-norm fit.
        fits: The batch of replicates, if a `Model` was fitted.
    """

    bias2: Float[Array, "m ..."]
    variance: Float[Array, "m ..."]
    noise: Float[Array, "m ..."]
    error: Float[Array, "m ..."]
    bias2_se: Float[Array, "m ..."]
    variance_se: Float[Array, "m ..."]
    noise_se: Float[Array, "m ..."]
    error_se: Float[Array, "m ..."]
    average: Average
    survivors: Average
    mean_prediction: Float[Array, "m ..."]
    curves: Float[Array, "T m ..."]
    X_test: Float[Array, "m p"]
    mean_test: Float[Array, "m ..."]
    n_failed: Int[Array, ""]
    n_undetermined: Int[Array, " m"]
    fits: Fit | None
    loss: str = static()

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Return a "pandas" or "polars" dataframe, with a row for each test row, or for each of its classes."""
        places = dict(zip(("row", "class"), np.indices(self.bias2.shape), strict=False))
        return frame(places | {name: getattr(self, name) for name in Average._fields}, backend)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.n_failed):
            return f"BiasVariance({self.fits!r})"
        subject = "" if self.fits is None else f" of {self.fits.family.label}: {tally(self.fits.status)}"
        means = table([f"mean of {len(self.bias2):,} rows"], self.average.columns())
        return "\n".join([f"Bias and variance, in {self.loss},{subject}".rstrip(","), means, *_notes([self])])


@unguarded_methods
@pytree
class Sweep:
    """A `BiasVariance` for each of some `values`, all from the same replicates. `sweep[i]` is one of them.

    `bias2`, `variance`, `noise` and `error` are (values, test rows), and each part of `average` is (values,).

    Attributes:
        over: "degree", "alpha" or "size".
    """

    values: Array
    splits: tuple[BiasVariance, ...]
    over: str = static()

    bias2 = property(lambda self: self._stacked("bias2"))
    variance = property(lambda self: self._stacked("variance"))
    noise = property(lambda self: self._stacked("noise"))
    error = property(lambda self: self._stacked("error"))

    @property
    def average(self) -> Average:
        """Return each part's mean over the test rows, and its Monte Carlo error."""
        return self._stacked("average")

    @property
    def survivors(self) -> Average:
        """Return `average` over the replicates that did not fail."""
        return self._stacked("survivors")

    @property
    def best(self) -> Array:
        """Return the value of least average error, among those at which no replicate failed.

        If there is none it is NaN or, for traced integers, -1.
        """
        error = self.average.error
        xp, known = namespace(error), error == error
        best = xp.asarray(self.values)[xp.where(known, error, np.inf).argmin()]
        if is_traced(known):  # whose dtype cannot depend on the outcome
            return xp.where(known.any(), best, np.nan if best.dtype.kind == "f" else -1)
        return best if known.any() else xp.asarray(np.nan)[()]

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Return `average`, as a "pandas" or "polars" dataframe."""
        return frame({self.over: self.values, **self.average._asdict(), "n_failed": self._stacked("n_failed")}, backend)

    def __len__(self) -> int:
        return len(self.splits)

    def __getitem__(self, index: int) -> BiasVariance:
        return self.splits[index]

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self[0].n_failed):
            return f"Sweep(over={self.over!r})"
        marks = {"failed": failed} if (failed := self._stacked("n_failed")).any() else {}
        marks[""] = np.where(np.asarray(self.values) == self.best, "<- least", "")
        means = table([f"{self.over} {value:g}" for value in self.values], self.average.columns() | marks)
        heading = f"Bias and variance, in {self[0].loss}, over {len(self[0].bias2):,} test rows"
        return "\n".join([heading, means, *_notes(self.splits)])

    def _stacked(self, name: str) -> Any:
        parts = (getattr(split, name) for split in self.splits)
        return jax.tree.map(lambda *each: namespace(*each).stack(each, np.ndim(self[0].n_failed)), *parts)


def _notes(splits: Any) -> list[str]:
    failed, undetermined = (max(int(getattr(s, name).max()) for s in splits) for name in ("n_failed", "n_undetermined"))
    notes = []
    if failed:
        notes.append(f"Up to {failed:,} replicates failed, so the error is unknown. `survivors` has the others'.")
    if undetermined:
        notes.append(f"Up to {undetermined:,} replicates do not determine a prediction; their minimum-norm fits count.")
    return notes
