"""The result of a fit, or of a batch of them."""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np

from jaxreg.arrays import Array, Float, Int, is_traced, masked, namespace, pytree, replaced, static
from jaxreg.fitting import evaluation
from jaxreg.fitting.members import by_member, check_member, labels_of, place_of, tally
from jaxreg.guards import unguarded_methods
from jaxreg.inputs.data import Missing
from jaxreg.inputs.labels import as_array, describe
from jaxreg.inputs.schema import Schema
from jaxreg.models.families.base import Family
from jaxreg.models.families.negative_binomial import NegativeBinomial
from jaxreg.models.families.robust import Huber
from jaxreg.solvers.problem import Problem, Solution, Status
from jaxreg.text import frame, table


class Centred(NamedTuple):
    """A polynomial about an origin near its data, where its terms do not cancel as they do about 0."""

    origin: Float[Array, "*B p"]
    params: Float[Array, "... k"]
    null_vector: Float[Array, "... k"]
    direction: Float[Array, "... k"]


@unguarded_methods
@pytree
class Fit:
    """A fitted model. For a batch every array has a leading axis, and `fits[i]` is one member.

    A multinomial has coefficients for each class, so its `coef` is (classes, p) and its `intercept` (classes,).

    Attributes:
        coef: (p,), in the data's own units. NaN if the fit failed.
        intercept: 0 if the model has none.
        objective: The weighted mean loss plus the penalty.
        status: The value of a `Status`.
        n_steps: How many passes over the data the final attempt made.
        last: `params`, but for a separated fit those at which it was found to be so.
        direction: In which a separated fit's `params` run off from there; otherwise zero.
        null_vector: A change in all coefficients that would change no fitted value; zero at full rank.
        family: With this fit's own numbers, such as its `tau`.
    """

    coef: Float[Array, "... p"]
    intercept: Float[Array, "..."]
    objective: Float[Array, " *B"]
    status: Int[Array, " *B"]
    n_steps: Int[Array, " *B"]
    last: Float[Array, "... k"]
    direction: Float[Array, "... k"]
    null_vector: Float[Array, "... k"]
    family: Family
    centred: Centred | None
    schema: Schema = static()
    is_filled: bool = static(default=False)

    @classmethod
    def from_solution(
        cls, solution: Solution, problem: Problem, schema: Schema, member: int | slice = slice(None)
    ) -> Self:
        """Wrap a solution as a batch, or as one `member` of it."""
        xp, size, family = namespace(solution.coef), len(solution.status), problem.family

        def own(array: Array) -> Array:
            return (array if len(array) == size else xp.broadcast_to(array, (size, *array.shape[1:])))[member]

        solution = Solution._make([None if part is None else part[member] for part in solution])
        shape = (*solution.status.shape, *family.class_shape, -1)
        parts = [part.reshape(shape) for part in (solution.coef, solution.null_vector, solution.direction)]
        ok = solution.status == Status.OK.value
        separated = solution.status == Status.SEPARATED.value
        centred = None
        if problem.origin is not None and schema.features is not None:
            centred = Centred(origin := own(problem.origin), masked(ok | separated, parts[0]), *parts[1:])
            origin = origin if origin.ndim == parts[0].ndim else origin[..., None, :]
            parts = list(schema.features.shift(xp.stack([xp.nan_to_num(part) for part in parts]), origin[None]))
        last, null_vector, direction = parts
        params = masked(ok, last)
        nuisance = None if solution.nuisance is None else masked(ok | separated, solution.nuisance)
        return cls(
            coef=params[..., schema.intercept :],
            intercept=(params[..., 0] if schema.intercept else masked(ok, xp.zeros_like(params[..., 0])))[()],
            objective=masked(ok, solution.objective)[()],
            status=solution.status,
            n_steps=solution.n_steps,
            last=masked(ok | separated, last),
            direction=masked(separated, direction, 0),
            null_vector=null_vector,
            family=jax.tree.map(own, family).given(nuisance),
            centred=centred,
            schema=schema,
        )

    @property
    def ok(self) -> Array:
        """Tell whether this is an estimate."""
        return self.status == Status.OK.value

    @property
    def params(self) -> Array:
        """Return all coefficients, intercept first, in the order of `names` and of a bootstrap's statistics."""
        if not self.schema.intercept:
            return self.coef
        return namespace(self.coef).concatenate([self.intercept[..., None], self.coef], axis=-1)

    @property
    def limit(self) -> Array:
        """Return `params`, or for a separated fit the values that they tend to, which may be infinite."""
        xp = namespace(self.last)
        return xp.where(self.direction == 0, self.last, xp.copysign(xp.full_like(self.last, np.inf), self.direction))

    @property
    def identified(self) -> Array:
        """Tell whether the data determine each of `params`. If not, the value given is that of minimum norm."""
        return masked(self.ok, self.null_vector == 0, False)

    @property
    def names(self) -> tuple[str, ...]:
        """Return the names of `params`."""
        return self.schema.names

    @property
    def all_names(self) -> tuple[str, ...]:
        """Return the names of `params.ravel()`, which for a multinomial are like `setosa: width`."""
        if self.family.n_predictors == 1:
            return self.names
        return tuple(f"{label}: {name}" for label in self.schema.classes or () for name in self.names)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """Return the names of `coef`."""
        return self.schema.feature_names

    @property
    def classes(self) -> np.ndarray | None:
        """Return a classifier's labels: in the order of a categorical or an enum, and otherwise sorted.

        A binomial's probabilities are those of the second.
        """
        return None if self.schema.classes is None else as_array(self.schema.classes)

    @property
    def label(self) -> str:
        """Return the family and, for a classifier, the class that is modelled, as printed results show them."""
        response: Any = dict(self.schema.sources).get("y")
        counts = response.names[::-1] if getattr(response, "is_trials", False) else None
        return describe(self.family, counts or self.schema.classes)

    @property
    def members(self) -> np.ndarray | None:
        """Return the labels of a batch's groups, or the names of its responses."""
        return None if self.schema.members is None else self.schema.members.values

    @property
    def theta(self) -> Array:
        """Return a negative binomial's theta, as given or as estimated. It is infinite if the fit is Poisson's."""
        if not isinstance(self.family, NegativeBinomial):
            raise AttributeError(f"only a NegativeBinomial fit has theta, and this one is {self.family.label}")
        if self.family.nuisance is None:
            assert self.family.theta is not None
            return self.family.theta
        xp = namespace(self.family.nuisance)
        ordinary = (self.family.nuisance > 0) & self.ok
        otherwise = masked(self.ok, xp.full_like(self.objective, np.inf))
        return xp.where(ordinary, 1 / xp.where(ordinary, self.family.nuisance, 1), otherwise)[()]

    @property
    def scale(self) -> Array:
        """Return the scale of the residuals, as estimated by `Huber()`."""
        if not isinstance(self.family, Huber) or self.family.nuisance is None:
            raise AttributeError("only a Huber fit with delta=None estimates a scale")
        return self.family.nuisance[()]

    def filled(self, value: float) -> Self:
        """Put `value` in place of a failed member's NaN, for arithmetic that must keep a finite gradient.

        Such a member keeps its status, but predicts and scores as a fit with these coefficients would. Where they
        give a mean that the family cannot have, as 0 does under an inverse link, a valid mean stands in.
        """
        ok, centred, nuisance = self.ok, self.centred, self.family.nuisance
        return dataclasses.replace(
            self,
            coef=masked(ok, self.coef, value),
            intercept=masked(ok, self.intercept, value if self.schema.intercept else 0),
            objective=masked(ok, self.objective, value),
            family=self.family.given(None if nuisance is None else masked(ok, nuisance, value)),
            centred=centred and centred._replace(params=masked(ok, centred.params, value)),
            is_filled=True,
        )

    def predict(
        self, X: Any, *, offset: Any = None, exposure: Any = None, scale: Literal["mean", "link"] = "mean"
    ) -> Array:
        """Return the mean response (m,), or the linear predictor with `scale="link"`; (B, m) for a batch.

        A multinomial gives (m, classes). X is (m, p), or (B, m, p) to give each member its own rows. A fit that
        was made with an offset or an exposure needs one here too.
        """
        return evaluation.predict(self, evaluation.read(self, X, None, None, offset, exposure), scale)

    def predict_labels(self, X: Any, *, threshold: Any = None, costs: Any = None, offset: Any = None) -> Array:
        """Predict each row's label, by default the most probable. A failed member gives NaN, or None for text.

        Args:
            threshold: For two classes, the probability above which to choose the second.
            costs: A matrix `costs[true, predicted]`, to choose the label of least expected cost. For two classes,
                also the pair `(false_positive, false_negative)`.
        """
        return evaluation.labels(self, self.predict(X, offset=offset), threshold, costs)

    def score(
        self,
        X: Any,
        y: Any = None,
        *,
        weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        missing: Missing = "raise",
    ) -> Array:
        """Return the weighted mean loss on these rows, without the penalty: lower is better. (B,) for a batch.

        If the response was a column of the fit's dataframe, y defaults to that.
        """
        return evaluation.score(self, evaluation.read_scored(self, X, y, weights, offset, exposure, missing))

    def estimable(self, X: Any) -> Array:
        """Tell whether the data determine the prediction for each new row: (m,), or (B, m) for a batch."""
        return evaluation.estimable(self, self.schema.read(X))

    def member(self, label: Any) -> Self:
        """Return the fit to the group, or the response, that has this label."""
        return self[place_of(self.schema.members, label)]

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Return a "pandas" or "polars" dataframe, with a row for each coefficient of each member."""
        columns = {"term": self.all_names, "coef": self.params.reshape(self.status.size, -1)}
        columns["identified"] = self.identified.reshape(self.status.size, -1)
        return frame(by_member(columns, self.status, self.schema.members), backend)

    def __len__(self) -> int:
        if self.status.ndim == 0:
            raise TypeError("this is one fit, not a batch")
        return len(self.status)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, members: Any) -> Self:
        check_member(members, len(self))
        chosen = jax.tree.map(lambda leaf: leaf[members], self)
        labels = labels_of(self.schema.members, members, chosen.status)
        return replaced(chosen, schema=replaced(self.schema, members=labels, sources=self.schema.responses_of(members)))

    def __repr__(self) -> str:
        if is_traced(self) or not hasattr(self.status, "shape"):
            return f"Fit({self.family}, coef={self.coef})"
        if self.status.ndim:
            sizes = f"{self.status.size:,} fits of {self.label}, {len(self.all_names)} coefficients each"
            return f"{sizes}: {tally(self.status)}"
        headings = ["coef"] if self.family.n_predictors == 1 else [str(label) for label in self.schema.classes or ()]
        columns = dict(zip(headings, np.atleast_2d(self.params), strict=True))
        if self.ok and not self.identified.all():
            columns[" "] = np.where(np.atleast_2d(self.identified).all(0), "", "not identified")
        numbers = {"objective": self.objective, **{name: getattr(self.family, name) for name in self.family.rules}}
        numbers |= {name: getattr(self, name, None) for name in ("theta", "scale")}
        listed = ", ".join(f"{name} {value:.6g}" for name, value in numbers.items() if value is not None)
        heading = f"Fit of {self.label}: {Status(int(self.status)).name}, {listed}"
        return f"{heading}\n{table(self.names, columns)}"
