"""What a bootstrap reports, as results of their own."""

from typing import Any

import numpy as np

from jaxreg.arrays import Array, Bool, Float, Int, is_traced, namespace, pytree, static
from jaxreg.fitting.result import Fit
from jaxreg.guards import unguarded_methods
from jaxreg.text import frame, listed, table

MAX_SHARE_UNUSED = 0.01


@unguarded_methods
@pytree
class Summary:
    """A statistic and its uncertainty. Each array has the statistic's shape, unless it is said otherwise.

    Attributes:
        estimate: Its value at the fit to the full data.
        se, bias: Its standard error and bias, from the refits that succeeded and that determine the statistic.
        interval: The two ends, on a further axis.
        replicates: Its value at each refit, on a leading axis; NaN where one failed or does not determine it.
        n_failed: The refits that gave no finite value. They still count in `interval`.
        n_left_out: The refits that do not determine it.
        unseen: Whether part of its variance comes from a row or cluster that the fit passes through, as a dummy for
            one cluster does. No resample shows that part, so `se`, `bias` and `interval` are NaN.
    """

    estimate: Float[Array, " *s"]
    se: Float[Array, " *s"]
    bias: Float[Array, " *s"]
    interval: Float[Array, "*s 2"]
    replicates: Float[Array, " B *s"]
    n_failed: Int[Array, " *s"]
    n_left_out: Int[Array, " *s"]
    unseen: Bool[Array, " *s"]
    names: tuple[str, ...] = static()
    level: float = static()
    method: str = static()
    unit: str = static(repr=False)
    heading: str = static()

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Return a "pandas" or "polars" dataframe, with a row for each element."""
        return frame({"term": self.names, **self._columns("lower", "upper")}, backend)

    def __repr__(self) -> str:
        if is_traced(self):
            return f"Summary({self.estimate})"
        columns = self._columns(*(f"{50 + way * 50 * self.level:g}%" for way in (-1, 1)))
        shown = {name: column for name, column in columns.items() if not name.startswith("n_") or column.any()}
        unused = np.isnan(self.replicates).sum(0)[~np.isnan(self.interval[..., 0])]
        notes = ["The intervals are studentized."] if self.method == "studentized" else []
        notes.append(advice(unused, len(self.replicates)))
        if unseen := [name for name, hidden in zip(self.names, np.ravel(self.unseen), strict=True) if hidden]:
            notes.append(
                f"NaN for {listed(unseen)}: part of the variance comes from a single {self.unit} that the fit passes "
                f"through, such as the only {self.unit} of a level or a treatment, and no resample can show it."
            )
        return "\n".join(filter(None, [self.heading, table(self.names, shown), *notes]))

    def _columns(self, lower: str, upper: str) -> dict[str, np.ndarray]:
        columns = {"estimate": self.estimate, "se": self.se, "bias": self.bias}
        columns |= {lower: self.interval[..., 0], upper: self.interval[..., 1]}
        columns |= {"n_failed": self.n_failed, "n_left_out": self.n_left_out}
        return {name: np.ravel(column) for name, column in columns.items()}


def heading(fit: Fit) -> str:
    """A classifier's table needs a heading, to say which class its numbers are about."""
    return f"Bootstrap of {fit.label}" if fit.schema.classes else ""


def advice(unused: Array, size: int) -> str:
    most = int(np.max(unused, initial=0))
    if most <= MAX_SHARE_UNUSED * size:
        return ""
    return (
        f"Up to {most:,} of {size:,} refits failed or left a value undetermined, and se ignores them, so it may be "
        f"too small. The Bayesian bootstrap, scheme='bayesian', keeps every row in every refit."
    )


@unguarded_methods
@pytree
class ObservedBiasVariance:
    """The refits' squared error on real rows, where bias cannot be told from noise. Arrays have a value for each row.

    Attributes:
        bias2_plus_noise: The squared error of the mean prediction, less what is due to having finitely many refits.
        variance: The variance of the prediction, from one refit to the next.
        weights: The rows' own. It is 0, and the parts are NaN, where fewer than two refits count.
        n_failed: The refits that are left out.
    """

    bias2_plus_noise: Float[Array, "m ..."]
    variance: Float[Array, "m ..."]
    mean_prediction: Float[Array, "m ..."]
    weights: Float[Array, " m"]
    n_failed: Int[Array, ""]
    heading: str = static()

    @property
    def error(self) -> Array:
        """Return the sum of the two parts."""
        return self.bias2_plus_noise + self.variance

    @property
    def average(self) -> dict[str, Array]:
        """Return the weighted means over the rows."""
        xp, share = namespace(self.weights), self.weights / self.weights.sum()
        parts = {name: part.reshape(len(share), -1).mean(1) for name, part in self._parts.items()}
        return {name: (share * xp.where(share > 0, part, 0)).sum() for name, part in parts.items()}

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Return a "pandas" or "polars" dataframe, with a row for each of the rows, or for each of their classes."""
        places = dict(zip(("row", "class"), np.indices(self.variance.shape), strict=False))
        return frame({**places, "mean_prediction": self.mean_prediction, **self._parts}, backend)

    def __repr__(self) -> str:
        if is_traced(self):
            return f"ObservedBiasVariance({self.variance})"
        headings = "bias^2 + noise", "variance", "error"
        means = {name: [mean] for name, mean in zip(headings, self.average.values(), strict=True)}
        note = f"\n{self.n_failed:,} refits failed, and are left out." * bool(self.n_failed)
        body = table([f"mean of {(self.weights > 0).sum():,} rows"], means) + note
        return "\n".join(filter(None, [self.heading, body]))

    @property
    def _parts(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in ("bias2_plus_noise", "variance", "error")}
