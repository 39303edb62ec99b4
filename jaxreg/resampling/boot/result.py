"""The result of a bootstrap."""

import functools
import warnings
from typing import Any, Literal

import numpy as np

from jaxreg.arrays import Array, is_traced, joined, masked, namespace, pytree, replaced
from jaxreg.fitting.members import tally
from jaxreg.fitting.result import Fit
from jaxreg.guards import unguarded_methods
from jaxreg.inputs.mode import Mode
from jaxreg.inputs.streams import check_count
from jaxreg.resampling.boot import bagging, intervals, statistics
from jaxreg.resampling.boot.delta_method import DeltaMethod, has_leverage
from jaxreg.resampling.boot.experiment import Experiment
from jaxreg.resampling.boot.intervals import Method
from jaxreg.resampling.boot.prediction import Predictive
from jaxreg.resampling.boot.schemes import feels_skew, shrinks_twice
from jaxreg.resampling.boot.statistics import Evaluate, Statistic, Values, over_a_stack
from jaxreg.resampling.boot.studentized import at_least_students, studentized
from jaxreg.resampling.boot.tables import ObservedBiasVariance, Summary, advice, heading
from jaxreg.resampling.rows import NewRows
from jaxreg.resampling.scoring import Metric, apply_metric

MAX_JACKKNIFE = 512  # with more units than this, BCa leaves them out in random groups


@unguarded_methods
@pytree
class Bootstrap:
    """A fit and its refits. Statistics have one entry for each coefficient, the intercept first.

    Attributes:
        fit: The fit to the full data.
        fits: The batch of refits.
    """

    fit: Fit
    fits: Fit
    experiment: Experiment

    @property
    def se(self) -> Array:
        """Return the standard errors, from the refits that succeeded and that determine the coefficient.

        One is NaN if no resample can show part of its variance, as with one treated cluster.
        """
        refits = statistics.coefficients(self.fits)
        if not is_traced(self):
            unused = (~(refits.ok & refits.determined)).sum(0)[self.fit.identified]
            if text := advice(unused, len(refits.ok)):
                warnings.warn(text, stacklevel=3)
        return namespace(refits.limits).where(
            self.fit.identified & ~self._unseen(), intervals.moments(refits)[1], np.nan
        )

    @property
    def n_failed(self) -> Array:
        """Return the number of refits that have no estimate."""
        return (~self.fits.ok).sum(-1)

    @property
    def n_left_out(self) -> Array:
        """Count the refits that do not determine each coefficient, as when a rare dummy is lost."""
        return (~statistics.coefficients(self.fits).determined).sum(0)

    @property
    def selection_frequency(self) -> Array:
        """Return the share of the refits, among those that succeeded, in which each coefficient is not 0."""
        limits, _, ok = statistics.coefficients(self.fits)
        return (ok & (limits != 0)).sum(0).astype(limits.dtype) / ok.sum(0).astype(limits.dtype)

    def interval(
        self,
        level: float = 0.95,
        method: Method | None = None,
        *,
        statistic: Statistic | None = None,
        vectorized: bool = False,
    ) -> Array:
        """Return confidence intervals (k, 2), whose ends may be infinite.

        Failed refits are not dropped, which would make intervals too short. A separated one counts with its
        limits, and any other against both tails.

        Args:
            level: The share of samples in which an interval should hold the truth.
            method: "percentile", "basic", "normal", "bca" or "studentized". None is "studentized" with clusters or
                blocks, for new responses about a penalised fit other than least squares, and for the residual scheme on
                up to 500 rows. Otherwise it is "percentile", widened to Student's interval under Bayesian weights or
                if few rows decide it.
            statistic: A function from one `Fit` to a number or an array, in place of the coefficients.
            vectorized: Whether it takes a batch of fits instead, which is faster.
        """
        return self._interval(_evaluator(statistic, vectorized), level, method)[0]

    def summary(
        self,
        statistic: Statistic | None = None,
        *,
        level: float = 0.95,
        method: Method | None = None,
        vectorized: bool = False,
    ) -> Summary:
        """Tabulate the estimate, error, bias and interval of the coefficients, or of a statistic as for `interval`."""
        ends, unseen, whole, refits = self._interval(_evaluator(statistic, vectorized), level, method)
        xp = namespace(ends)
        mean, se = intervals.moments(refits)
        estimate = whole.limits[0]
        se, bias = (xp.where(whole.determined[0] & ~unseen, each, np.nan) for each in (se, mean - estimate))
        replicates = xp.where(refits.ok & refits.determined, refits.limits, np.nan)
        places = tuple(f"statistic{list(place) or ''}" for place in np.ndindex(estimate.shape))
        n_failed, n_left_out = (~refits.ok).sum(0), (~refits.determined).sum(0)
        names = places if statistic else self.fit.all_names
        unit = "row" if self.experiment.resampler.clusters is None else "cluster"
        labels = (names, level, method or self._default_method(), unit, heading(self.fit))
        return Summary(estimate, se, bias, ends, replicates, n_failed, n_left_out, unseen, *labels)

    def band(
        self,
        X: Any,
        level: float = 0.95,
        method: Method | None = None,
        *,
        kind: Literal["confidence", "prediction"] = "confidence",
        scale: Literal["mean", "link"] = "mean",
        weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> Array:
        """Return an interval (m, 2) at each row of X: for the mean or, with `kind="prediction"`, for a new response.

        A new response has one of the fit's residuals if errors are additive, and otherwise comes from the family.
        `weights` are its prior weights, such as a binomial's trials.
        """
        if kind not in ("confidence", "prediction"):
            raise ValueError(f"kind must be 'confidence' or 'prediction', got {kind!r}")
        if kind == "prediction" and (method not in (None, "percentile") or scale != "mean"):
            raise ValueError("a prediction band needs method='percentile' and scale='mean'")
        intervals.check_interval(level, method)
        rows, mode = self._read(X, None, weights, offset, exposure)
        if not is_traced(rows.weights) and weights is not None and not rows.weights.all():
            raise ValueError("the weights of a band's rows must be positive")
        with mode.entered():
            predictive = Predictive.of(self.fit, self.experiment, rows, weights) if kind == "prediction" else None
            blocks = []
            for block in rows.blocks(len(self.fits) * self.fit.family.n_predictors):
                evaluate = functools.partial(statistics.predictions, block, scale)
                if predictive is None:
                    blocks.append(self._interval(evaluate, level, method)[0])
                    continue
                whole, refits = evaluate(statistics.as_batch(self.fit)), evaluate(self.fits)
                ends = predictive.ends(refits, block.weights, level)
                if self.experiment.resampler.clusters is not None:  # A few clusters' refits vary too little.
                    mean = mode.xp.clip(self._interval(evaluate, level, None)[0], *self.fit.family.functions.asymptotes)
                    wider = mode.xp.stack([mean[:, 0] < ends[:, 0], mean[:, 1] > ends[:, 1]], 1)
                    ends = mode.xp.where(wider, mean, ends)
                blocks.append(masked((whole.determined & whole.ok)[0], ends))
            ends = mode.xp.concatenate(blocks)
            if scale == "mean" and predictive is None:
                ends = mode.xp.clip(ends, *self.fit.family.functions.asymptotes)
            return masked(~mode.xp.isnan(rows.X).any(1), ends)

    def predict(self, X: Any, *, offset: Any = None, exposure: Any = None) -> Array:
        """Return the bagged prediction (m,): the mean of the refits' means."""
        rows, mode = self._read(X, None, None, offset, exposure)
        with mode.entered():
            return bagging.bag(self.fits, rows)

    def oob_predict(self) -> Array:
        """Return each row's bagged prediction from the refits that left it out, or NaN if none did."""
        with self.experiment.mode().entered():
            return bagging.bag(self.fits, NewRows.in_problem(self.experiment.problem), self.experiment.resampler)

    def oob_error(self, scoring: Metric | None = None) -> Array:
        """Return the weighted mean loss of `oob_predict`, on the scale of `Fit.score`; or a metric of it."""
        with self.experiment.mode().entered():
            rows = NewRows.in_problem(self.experiment.problem)
            if scoring is None:
                return bagging.bagged_loss(self.fit, self.fits, rows, self.experiment.resampler)
            bagged = self.oob_predict()
            known = ~namespace(bagged).isnan(bagged.reshape(len(bagged), -1)[:, 0])
        return apply_metric(scoring, rows.y, bagged[None], namespace(bagged).where(known, rows.weights, 0))[0]

    def bias_variance(
        self, X: Any = None, y: Any = None, *, weights: Any = None, offset: Any = None, exposure: Any = None
    ) -> ObservedBiasVariance:
        """Split the refits' squared error, on test rows or out of bag, into variance and squared bias plus noise."""
        if X is None and all(part is None for part in (y, weights, offset, exposure)):
            with self.experiment.mode().entered():
                rows = NewRows.in_problem(self.experiment.problem)
                return bagging.split_error(self.fits, rows, self.experiment.resampler)
        if X is None or y is None:
            raise ValueError("bias_variance takes both X and y of some test rows, or no arguments for out of bag")
        rows, mode = self._read(X, y, weights, offset, exposure)
        with mode.entered():
            return bagging.split_error(self.fits, rows)

    def extend(self, n_resamples: int) -> "Bootstrap":
        """Add this many more refits. The result is the same as a run of that length from the start."""
        mode, size = self.experiment.mode(), len(self.fits)
        end = check_count("the total of resamples", size + check_count("n_resamples", n_resamples))
        with mode.entered():
            fits = joined([self.fits, self.experiment.refit(size, end)])
        return Bootstrap(self.fit, fits, self.experiment)

    def resample_weights(self, i: Any) -> Array:
        """Return the weights with which `fit` reproduces refit `i`: (n,), or (T, n) for an array of indices."""
        return self.experiment.drawn("weights", i, self.fits.status.shape[-1])

    def resample_response(self, i: Any) -> Array:
        """Return the y that goes with those weights. A classifier's is the number of each class."""
        return self.experiment.drawn("y", i, self.fits.status.shape[-1])

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Return `summary()` as a "pandas" or "polars" dataframe."""
        return self.summary().to_frame(backend)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.fit.status):
            return f"Bootstrap({self.fits!r})"
        scheme = self.experiment.resampler.scheme.capitalize()
        summary = replaced(self.summary(), heading="")
        return f"{scheme} bootstrap of {self.fit.label}: {tally(self.fits.status)}\n{summary}"

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is only cached."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _read(self, *arguments: Any) -> tuple[NewRows, Mode]:
        self.experiment.mode()  # which refuses a stack
        return NewRows.read(self.fit, *arguments)

    def _default_method(self) -> Method:
        """Percentiles are too narrow if units are few, and off centre under skewed errors or a second shrinkage."""
        resampler, problem = self.experiment.resampler, self.experiment.problem
        grouped = resampler.clusters is not None or resampler.scheme == "block"
        off_centre = shrinks_twice(resampler.scheme, problem) or feels_skew(resampler.scheme, problem)
        return "studentized" if grouped or off_centre else "percentile"

    def _interval(self, evaluate: Evaluate, level: float, method: Method | None) -> tuple[Array, Array, Values, Values]:
        """Return the ends, which of them no resample can see, and the statistic at the fit and at the refits."""
        intervals.check_interval(level, method)
        if self.fit.status.ndim:
            return over_a_stack(lambda boot: boot._interval(evaluate, level, method), self)
        whole, refits = evaluate(statistics.as_batch(self.fit)), evaluate(self.fits)
        chosen, xp = method or self._default_method(), namespace(refits.limits)

        def left_out() -> Values:
            fits, real = self._jackknife
            values = evaluate(fits)
            return values._replace(ok=values.ok & Values.of(values.limits, real, real).ok)

        unseen = xp.zeros(whole.limits.shape[1:], bool)
        if chosen == "studentized":
            delta = self._delta_method(evaluate, whole)
            ends, unseen = studentized(delta, refits, level), delta.unseen
        else:
            ends = intervals.interval(whole, refits, level, chosen, left_out)
            if self._has_leverage or (method is None and self.experiment.resampler.scheme == "bayesian"):
                delta = self._delta_method(evaluate, whole)
                ends, unseen = ends if method else at_least_students(ends, delta, level), delta.unseen
        known = (whole.determined & whole.ok)[0]
        return xp.where((known & ~unseen)[..., None], ends, np.nan), unseen & known, whole, refits

    def _delta_method(self, evaluate: Evaluate, whole: Values) -> DeltaMethod:
        if evaluate is statistics.coefficients:
            return self._coefficients
        return self._coefficients.of(evaluate, whole)

    @functools.cached_property
    def _coefficients(self) -> DeltaMethod:
        """Keep the coefficients' delta method, so that the refits' own errors are found only once."""
        return DeltaMethod.of_coefficients(self.fit, self.fits, self.experiment)

    @functools.cached_property
    def _has_leverage(self) -> bool:
        return has_leverage(self.experiment)

    def _unseen(self) -> Array:
        if self.fit.status.ndim:
            return over_a_stack(Bootstrap._unseen, self)
        return self._coefficients.unseen if self._has_leverage else self.fit.identified & False

    @functools.cached_property
    def _jackknife(self) -> tuple[Fit, Array]:
        """Return the fits without each group of units, and whether each group has any."""
        mode, resampler = self.experiment.mode(), self.experiment.resampler
        count = (resampler.total - 1) // (1 if resampler.block_length is None else resampler.block_length) + 1
        most = MAX_JACKKNIFE if resampler.repeats else min(len(resampler.counts), MAX_JACKKNIFE)
        groups = mode.xp.arange(most if is_traced(count) else min(int(count), most), dtype=np.int32)
        with mode.entered():
            return self.experiment.leave_out(groups, len(groups)), groups < count.astype(np.int32)


def _evaluator(statistic: Statistic | None, vectorized: bool) -> Evaluate:
    if statistic is not None and not callable(statistic):
        raise ValueError(f"statistic must be a function of a Fit, got {statistic!r}")
    return functools.partial(statistics.of_function, statistic, vectorized) if statistic else statistics.coefficients
