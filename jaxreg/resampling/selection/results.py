"""The results of `path` and `cross_validate`."""

from typing import Any

import numpy as np

from jaxreg.arrays import Array, Bool, Float, Int, is_traced, pytree, static
from jaxreg.fitting.members import tally
from jaxreg.fitting.result import Fit
from jaxreg.guards import unguarded_methods
from jaxreg.resampling.selection.folds import Folds
from jaxreg.solvers.problem import Status
from jaxreg.text import frame, table

SHOWN = 12


@unguarded_methods
@pytree
class Path:
    """A batch of `fits`, one for each of the descending `alphas`."""

    alphas: Float[Array, " L"]
    fits: Fit

    @property
    def n_active(self) -> Array:
        """Count the coefficients of each fit that are not 0, the intercept apart."""
        return (self.fits.filled(0.0).coef != 0).reshape(*self.alphas.shape, -1).sum(-1)

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Return a "pandas" or "polars" dataframe, with a row for each coefficient at each alpha."""
        coef = self.fits.params.reshape(len(self.alphas), -1)
        return frame({"alpha": self.alphas[:, None], "term": self.fits.all_names, "coef": coef}, backend)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.alphas) != 1:
            return f"Path({self.fits!r})"
        shown = _evenly(len(self.alphas))
        columns = {"alpha": self.alphas, "active": self.n_active, "objective": self.fits.objective}
        columns[""] = np.array([Status(status).name if status else "" for status in np.asarray(self.fits.status)])
        body = table([str(i) for i in shown], {name: column[shown] for name, column in columns.items()})
        return f"Path of {self.fits.label}: {tally(self.fits.status)}\n{body}"


@pytree
class Choice:
    """One candidate, or one for each response. What was not searched is None.

    Attributes:
        score: Its cross-validated score. Having been chosen for it, it will do a little worse on new data.
        fit: The fit to all the rows.
    """

    alpha: Array | None
    l1_ratio: Array | None
    degree: Array | None
    score: Array
    fit: Fit


@unguarded_methods
@pytree
class CrossValidation:
    """Scores have an axis for each of these that there is: responses, `degrees`, `l1_ratios` and alphas.

    Attributes:
        alphas: The strengths, in the shape of the scores, since each search has its own grid.
        scores: The folds' mean, by their weights. NaN if a fit failed, and then that candidate is never chosen.
        se: The standard error of that mean.
        fold_scores: The scores with a further axis for the folds.
        best: The candidate of best score.
        one_se: The simplest within a standard error of it: of the lowest degree, and then the greatest alpha.
        folds: A sequence of the `(train, test)` rows.
    """

    alphas: Float[Array, " *grid"] | None
    l1_ratios: Float[Array, " R"] | None
    degrees: Int[Array, " D"] | None
    scores: Float[Array, " *grid"]
    se: Float[Array, " *grid"]
    fold_scores: Float[Array, "*grid folds"]
    best: Choice
    one_se: Choice
    folds: Folds
    higher_is_better: Bool[Array, ""]
    scoring: str = static()

    fit = property(lambda self: self.best.fit, doc="The best candidate, fitted to all the rows.")
    best_alpha = property(lambda self: self.best.alpha, doc="`best.alpha`.")
    best_l1_ratio = property(lambda self: self.best.l1_ratio, doc="`best.l1_ratio`.")
    best_degree = property(lambda self: self.best.degree, doc="`best.degree`.")

    def candidates(self) -> dict[str, np.ndarray]:
        """Return what tells the scores apart, each in their shape."""
        axes = {"response": self._responses, "degree": self.degrees, "l1_ratio": self.l1_ratios}
        places = iter(np.indices(np.shape(self.scores)))
        columns = {name: np.asarray(values)[next(places)] for name, values in axes.items() if values is not None}
        return columns | ({} if self.alphas is None else {"alpha": np.asarray(self.alphas)})

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Return a "pandas" or "polars" dataframe, with a row for each candidate."""
        return frame(self._columns(), backend)

    def __repr__(self) -> str:
        if is_traced(self):
            return f"CrossValidation({self.fit!r})"
        folds = f"{len(self.folds):,} {self.folds.kind} folds"
        heading = f"Cross-validation of {self.fit.label} by {self.scoring}, in {folds}"
        heading += f"; {'higher' if self.higher_is_better else 'lower'} is better"
        least = self.alphas[..., -1] if self.alphas is not None and self.alphas.shape[-1] > 2 else None
        if least is not None and np.isin(np.asarray(self.best.alpha), least).any():
            heading += "\nThe best alpha is the least that was tried; a smaller min_ratio may do better"
        if failed := int(np.isnan(self.scores).sum()):
            heading += f"\n{failed:,} candidates have no score, since a fit or the metric failed"
        names = [name for name in self.candidates() if name != "response"]
        if self.fit.status.ndim:
            columns = {name: getattr(self.best, name) for name in (*names, "score")}
            return f"{heading}\n{table([f'best for response {name}' for name in self._responses], columns)}"
        columns = {name: np.ravel(part) for name, part in self._columns().items()}
        marks = np.full(np.size(self.scores), "", object)
        for choice, mark in ((self.one_se, "<- one se"), (self.best, "<- best")):
            matches = np.all([columns[name] == getattr(choice, name) for name in names], 0)
            marks[matches.argmax()] = mark
        shown = np.union1d(_evenly(len(marks)), np.flatnonzero(marks))
        body = table([str(i) for i in shown], {name: part[shown] for name, part in (columns | {"": marks}).items()})
        return f"{heading}\n{body}"

    def _columns(self) -> dict[str, Array]:
        return {**self.candidates(), "score": self.scores, "se": self.se}

    @property
    def _responses(self) -> Array:
        """Return the responses' names, or else their places."""
        return np.arange(len(self.fit)) if self.fit.status.ndim and self.fit.members is None else self.fit.members


def _evenly(count: int) -> np.ndarray:
    return np.arange(count) if count <= 2 * SHOWN else np.linspace(0, count - 1, SHOWN).round().astype(int)
