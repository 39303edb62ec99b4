"""One estimate for each member of a batch, with its test: a contrast's, or a candidate's in a scan."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxreg.arrays import Array, Bool, Float, Int, is_traced, namespace, pytree, replaced, static
from jaxreg.distributions import discoveries, log_tail, tail
from jaxreg.fitting.members import by_member, check_member, labels_of, place_of, tally
from jaxreg.fitting.result import Fit
from jaxreg.guards import unguarded_methods
from jaxreg.inputs.convert import column_names, to_array
from jaxreg.inputs.keys import Labels
from jaxreg.solvers.problem import Status
from jaxreg.statistics.corrections import counted_rates, overruled, statistic_name, two_sided, wald_intervals
from jaxreg.text import frame, table

N_SHOWN = 10


@unguarded_methods
@pytree
class Effects:
    """An estimate, its standard error and its test, for each member of a batch.

    An effect is NaN if the data do not determine it, or its fit failed and gives it no limit.

    Attributes:
        signed_root: The signed root of the likelihood-ratio statistic, if that is the test; otherwise None.
        df: The degrees of freedom of the t tests; None for z tests.
        n_rows: The number of rows that each fit used.
        status: The value of a `Status`.
        corrected: The normal deviate that stands in for a test which is doubtful or missing; NaN for the others.
        counted: Whether each member counts among the tests of the false discovery rate, even without a p-value.
        q_weights: Each member's share of that rate, if the shares are not equal.
    """

    coef: Float[Array, "*B"]
    se: Float[Array, "*B"]
    signed_root: Float[Array, "*B"] | None
    df: Float[Array, "*B"] | None
    n_rows: Float[Array, "*B"]
    status: Int[Array, "*B"]
    labels: Labels | None = static()
    classifier: str = static(default="")  # its `Fit.label`, which says which class is modelled
    corrected: Float[Array, "*B"] | None = None
    counted: Bool[Array, "*B"] | None = None
    q_weights: Float[Array, "*B"] | None = None

    @property
    def ok(self) -> Array:
        """Whether each fit is an estimate."""
        return self.status == Status.OK.value

    @property
    def members(self) -> np.ndarray | None:
        """The names of the candidates or the responses, or the labels of the groups."""
        return None if self.labels is None else self.labels.values

    @property
    def statistics(self) -> Array:
        """The t or z statistics, with the `corrected` z where there is one."""
        with np.errstate(divide="ignore", invalid="ignore"):
            plain = self.coef / self.se if self.signed_root is None else self.signed_root
        return overruled(plain, self.corrected, lambda z: z)

    @functools.cached_property
    def pvalues(self) -> Array:
        """The two-sided p-values."""
        return two_sided(tail, self.statistics, self.df, self.corrected)

    @property
    def log_pvalues(self) -> Array:
        """The natural logarithms of `pvalues`, which stay finite where those underflow."""
        return two_sided(log_tail, self.statistics, self.df, self.corrected)

    @property
    def qvalues(self) -> Array:
        """Benjamini and Hochberg's false discovery rates."""
        return counted_rates(self.pvalues, self.counted, self.q_weights)

    def interval(self, level: float = 0.95) -> Float[Array, "*B 2"]:
        """Return Wald's intervals at this `level`, widened where one leaves out 0 and the `corrected` test does not."""
        return wald_intervals(self.coef, self.se, self.df, self.corrected, level)

    def member(self, label: Any) -> Self:
        """Return the effect that has this name or `label`."""
        return self[place_of(self.labels, label)]

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Return a dataframe of the "pandas" or "polars" `backend`, with a row for each member."""
        lower, upper = np.moveaxis(np.asarray(self.interval()), -1, 0)
        columns = self._columns("statistic", "pvalue") | {"lower": lower, "upper": upper}
        columns |= {"log_pvalue": self.log_pvalues, "qvalue": self.qvalues, "n_rows": self.n_rows}
        columns = {name: np.reshape(values, (-1, 1)) for name, values in columns.items()}
        return frame(by_member(columns, self.status, self.labels), backend)

    def __len__(self) -> int:
        return len(self.status)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, members: Any) -> Self:
        check_member(members, len(self))
        chosen = jax.tree.map(lambda leaf: leaf[members], self)
        return replaced(chosen, labels=labels_of(self.labels, members, chosen.status))

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.status) > 1:
            return f"Effects({self.coef})"
        columns = self._columns(statistic_name(self.df, self.corrected), "p")
        subject = self.classifier and f" in {self.classifier}"
        if not self.status.ndim:
            return ", ".join(f"{name} {value:.5g}" for name, value in columns.items()) + subject
        best = np.argsort(np.asarray(self.log_pvalues), kind="stable")[:N_SHOWN]
        names = [str(name) for name in (best if self.labels is None else self.labels[best].values)]
        shown = {name: np.asarray(values)[best] for name, values in (columns | {"q": self.qvalues}).items()}
        heading = f"{len(self):,} effects{subject}: {tally(self.status)}; {discoveries(self.qvalues)}"
        return f"{heading}\n{table(names, shown)}"

    def _columns(self, statistic: str, pvalue: str) -> dict[str, Array]:
        return {"coef": self.coef, "se": self.se, statistic: self.statistics, pvalue: self.pvalues}


def read_contrasts(given: Any, fit: Fit, like: Array) -> Float[Array, "contrasts k"]:
    """Turn the contrasts that were `given` into a matrix, in the namespace and the dtype of `like`."""
    names = fit.all_names
    several = isinstance(given, list | tuple) and len(given) and not np.issubdtype(type(given[0]), np.number)

    def rows_of(contrast: Any) -> Array:
        if isinstance(contrast, str):
            if contrast not in names and len(term := _term_contrasts(contrast, fit)):
                return term
            contrast = {contrast: 1}
        if (labelled := _by_label(contrast, names)) is None:
            return to_array("contrasts", contrast)
        if unknown := [name for name in labelled if name not in names]:
            raise ValueError(f"no coefficient is called {unknown[0]!r}; they are {list(names)}")
        if repeated := [name for name in labelled if names.count(name) > 1]:
            raise ValueError(f"several coefficients are called {repeated[0]!r}; rename a column of X")
        zero = np.zeros(np.shape(next(iter(labelled.values()), 0)))
        return to_array("contrasts", [labelled.get(name, zero) for name in names]).T

    xp = namespace(like)
    rows = [xp.atleast_2d(xp.asarray(rows_of(each), like.dtype)) for each in (given if several else [given])]
    if any(each.shape[1:] != (len(names),) for each in rows):
        raise ValueError(f"a contrast needs a multiplier for each of the {len(names)} coefficients, intercept first")
    return xp.concatenate(rows)


def read_values(given: Any, contrasts: Any, fit: Fit, matrix: Array) -> Array:
    """Read what the `contrasts` are tested against. A dict or a series is matched to them by name."""
    names = tuple(map(str, range(len(matrix))))
    if nw.dependencies.is_pandas_dataframe(contrasts):
        names = tuple(map(str, contrasts.index))
    elif _by_label(given, names, "value") is not None and not is_traced(contrasts):
        rows = read_contrasts(contrasts, fit, np.zeros(0))
        if not ((rows == 1).sum(1) * (rows != 0).sum(1) == 1).all():
            raise ValueError("value can have names only if each contrast is one coefficient; pass a list")
        names = tuple(fit.all_names[place] for place in rows.argmax(1))
    xp = namespace(matrix)
    if (labelled := _by_label(given, names, "value")) is not None:
        if set(labelled) != set(names):
            raise ValueError(f"value names {list(labelled)}, but the contrasts are {list(names)}")
        given = xp.stack(xp.broadcast_arrays(*(xp.asarray(labelled[name]) for name in names)), -1)
    values = xp.asarray(to_array("value", given), matrix.dtype)
    if values.shape[-1:] not in ((), (1,), (len(matrix),)):
        raise ValueError(f"value must be a number, or one for each of the {len(matrix)} contrasts; got {values.shape}")
    return values


def _by_label(contrast: Any, names: tuple[str, ...], what: str = "a contrast") -> dict[str, Any] | None:
    """Return the multipliers of a dict, a series or a dataframe by name. pandas' default labels are no names."""
    if (labels := column_names(contrast)) is not None:
        values = list(np.asarray(to_array("contrasts", contrast)).T)
    elif isinstance(contrast, Mapping) or nw.dependencies.is_pandas_series(contrast):
        labels, values = tuple(str(label) for label, _ in contrast.items()), [own for _, own in contrast.items()]
    else:
        return None
    if len(set(labels)) < len(labels):
        raise ValueError(f"{what} must name each coefficient once, but it names {list(labels)}")
    numbered = not isinstance(contrast, Mapping) and labels == tuple(map(str, range(len(names))))
    return None if numbered and set(labels) != set(names) else dict(zip(labels, values, strict=True))


def _term_contrasts(term: str, fit: Fit) -> np.ndarray:
    """Return a contrast for each column of a term, or none if there is no such term.

    A multinomial's term has no effect if its coefficients are the same in every class, so those are compared with the
    first. With a class's label, as in `setosa: region`, the term stands for that class's coefficients.
    """
    classes, places = np.ones((1, 1)), fit.schema.places_of(term)
    if (count := fit.family.n_predictors) > 1:
        classes = np.eye(count)[1:] - np.eye(count)[:1]
        for place, label in enumerate(fit.schema.classes or ()):
            if not places and term.startswith(f"{label}: "):
                classes, places = np.eye(count)[[place]], fit.schema.places_of(term.removeprefix(f"{label}: "))
    return np.kron(classes, np.equal.outer(places, np.arange(len(fit.names))))
