"""The result of a fit, or of a batch of them."""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np

from jaxreg.arrays import Array, is_traced, namespace, pytree, replaced, static
from jaxreg.fitting.members import by_member, check_member, labels_of, masked, place_of, tally
from jaxreg.fitting.prediction import cheapest, features_from, linear, mean_loss, with_rank
from jaxreg.inputs.convert import to_array
from jaxreg.inputs.data import Data, effective_rows, read_new
from jaxreg.inputs.frames import response_of
from jaxreg.inputs.labels import decode
from jaxreg.inputs.route import Route
from jaxreg.inputs.schema import Schema
from jaxreg.inputs.values import check_values
from jaxreg.models.families.base import Family
from jaxreg.models.families.negative_binomial import NegativeBinomial
from jaxreg.models.families.robust import Huber
from jaxreg.solvers.problem import Problem, Solution, Status
from jaxreg.text import frame, table


class Centred(NamedTuple):
    """A polynomial about an origin near its data, where its terms do not cancel as they do about 0."""

    origin: Array
    params: Array
    null_vector: Array
    direction: Array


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

    coef: Array
    intercept: Array
    objective: Array
    status: Array
    n_steps: Array
    last: Array
    direction: Array
    null_vector: Array
    family: Family
    centred: Centred | None
    schema: Schema = static()

    @classmethod
    def from_solution(
        cls, solution: Solution, problem: Problem, schema: Schema, member: int | slice = slice(None)
    ) -> Self:
        """The batch, or one `member` of it."""
        xp, size, family = namespace(solution.coef), len(solution.status), problem.family

        def own(array: Array) -> Array:
            return (array if len(array) == size else xp.broadcast_to(array, (size, *array.shape[1:])))[member]

        solution = Solution(*(None if part is None else part[member] for part in solution))
        shape = (*solution.status.shape, *(family.n_predictors,) * (family.n_predictors > 1), -1)
        parts = [part.reshape(shape) for part in (solution.coef, solution.null_vector, solution.direction)]
        ok, separated = solution.status == Status.OK.value, solution.status == Status.SEPARATED.value
        centred = None
        if problem.origin is not None and schema.features is not None:
            centred = Centred(origin := own(problem.origin), masked(ok | separated, parts[0]), *parts[1:])
            origin = origin if origin.ndim == parts[0].ndim else origin[..., None, :]
            parts = schema.features.shift(xp.stack([xp.nan_to_num(part) for part in parts]), origin[None])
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
        return self.status == Status.OK.value

    @property
    def params(self) -> Array:
        """All coefficients, intercept first: the order of `identified`, `names` and a bootstrap's statistics."""
        if not self.schema.intercept:
            return self.coef
        return namespace(self.coef).concatenate([self.intercept[..., None], self.coef], axis=-1)

    @property
    def limit(self) -> Array:
        """`params`, but for a separated fit the values that they tend to, which are infinite where they diverge."""
        xp = namespace(self.last)
        return xp.where(self.direction == 0, self.last, xp.copysign(xp.full_like(self.last, np.inf), self.direction))

    @property
    def identified(self) -> Array:
        """Whether the data determine each of `params`. If not, the value given is the one of minimum norm."""
        return masked(self.ok, self.null_vector == 0, False)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of `params`."""
        return self.schema.names

    @property
    def all_names(self) -> tuple[str, ...]:
        """The names of `params.ravel()`, which for a multinomial are like `setosa: width`."""
        if self.family.n_predictors == 1:
            return self.names
        return tuple(f"{label}: {name}" for label in self.schema.classes or () for name in self.names)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The names of `coef`."""
        return self.schema.feature_names

    @property
    def classes(self) -> np.ndarray | None:
        """A classifier's labels, sorted. A binomial's probabilities are those of the second."""
        return None if self.schema.classes is None else np.array(self.schema.classes)

    @property
    def members(self) -> np.ndarray | None:
        """The labels of a batch's groups, or the names of its responses."""
        return None if self.schema.members is None else self.schema.members.values

    @property
    def theta(self) -> Array:
        """Of a negative binomial: as given, or as estimated. It is infinite where the fit is Poisson's."""
        if not isinstance(self.family, NegativeBinomial):
            raise AttributeError(f"only a NegativeBinomial fit has theta, and this one is {self.family.label}")
        if self.family.nuisance is None:
            return self.family.theta
        xp, ordinary = namespace(self.family.nuisance), (self.family.nuisance > 0) & self.ok
        return xp.where(
            ordinary,
            1 / xp.where(ordinary, self.family.nuisance, 1),
            masked(self.ok, xp.full_like(self.objective, np.inf)),
        )[()]

    @property
    def scale(self) -> Array:
        """Of the residuals, as estimated by `Huber()`."""
        if not isinstance(self.family, Huber) or self.family.nuisance is None:
            raise AttributeError("only a Huber fit with delta=None estimates a scale")
        return self.family.nuisance[()]

    def filled(self, value: float) -> Self:
        """This fit with `value` in place of a failed member's NaN, for arithmetic that must keep a finite gradient."""
        ok, centred, nuisance = self.ok, self.centred, self.family.nuisance
        return dataclasses.replace(
            self,
            coef=masked(ok, self.coef, value),
            intercept=masked(ok, self.intercept, value if self.schema.intercept else 0),
            objective=masked(ok, self.objective, value),
            family=self.family.given(None if nuisance is None else masked(ok, nuisance, value)),
            centred=centred and centred._replace(params=masked(ok, centred.params, value)),
        )

    def predict(
        self, X: Any, *, offset: Any = None, exposure: Any = None, scale: Literal["mean", "link"] = "mean"
    ) -> Array:
        """The mean response (m,), or the linear predictor with `scale="link"`; (B, m) for a batch.

        A multinomial gives (m, classes). X is (m, p), or (B, m, p) to give each member its own rows. A fit that
        was made with an offset or an exposure needs one here too.
        """
        return self._predict(*self._read(X, None, None, offset, exposure), scale)

    def predict_labels(self, X: Any, *, threshold: Any = None, costs: Any = None, offset: Any = None) -> Array:
        """A classifier's label for each row: by default the most probable. A failed member gives NaN, or None for text.

        Args:
            threshold: For two classes, the probability above which to choose the second.
            costs: A matrix `costs[true, predicted]`, to choose the label of least expected cost. For two classes,
                also the pair `(false_positive, false_negative)`.
        """
        return self._labels(self.predict(X, offset=offset), threshold, costs)

    def score(self, X: Any, y: Any = None, *, weights: Any = None, offset: Any = None, exposure: Any = None) -> Array:
        """The weighted mean loss on these rows, without the penalty: lower is better. (B,) for a batch.

        If the response was a column of the fit's dataframe, y defaults to that.
        """
        y = response_of(X, dict(self.schema.sources).get("y")) if y is None else y
        return self._score(*self._checked(*self._read(X, y, weights, offset, exposure)))

    def estimable(self, X: Any) -> Array:
        """Whether the data determine the prediction for each new row: (m,), or (B, m) for a batch."""
        return self._estimable(self.schema.read(X))

    def member(self, label: Any) -> Self:
        """The fit to the group, or the response, that has this label."""
        return self[place_of(self.schema.members, label)]

    def to_frame(self, backend: Any = "pandas") -> Any:
        """A "pandas" or "polars" dataframe, with a row for each coefficient of each member."""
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
        return replaced(chosen, schema=replaced(self.schema, members=labels))

    def __repr__(self) -> str:
        if is_traced(self) or not hasattr(self.status, "shape"):
            return f"Fit({self.family}, coef={self.coef})"
        if self.status.ndim:
            sizes = f"{self.status.size:,} fits of {self.family.label}, {len(self.all_names)} coefficients each"
            return f"{sizes}: {tally(self.status)}"
        headings = ["coef"] if self.family.n_predictors == 1 else [str(label) for label in self.schema.classes or ()]
        columns = dict(zip(headings, np.atleast_2d(self.params), strict=True))
        if self.ok and not self.identified.all():
            columns[" "] = np.where(np.atleast_2d(self.identified).all(0), "", "not identified")
        numbers = {"objective": self.objective, **{name: getattr(self.family, name) for name in self.family.rules}}
        numbers |= {name: getattr(self, name, None) for name in ("theta", "scale")}
        listed = ", ".join(f"{name} {value:.6g}" for name, value in numbers.items() if value is not None)
        heading = f"Fit of {self.family.label}: {Status(int(self.status)).name}, {listed}"
        return f"{heading}\n{table(self.names, columns)}"

    def _read(self, X: Any, y: Any, weights: Any, offset: Any, exposure: Any) -> tuple[Data, Route]:
        data = read_new(self.schema, self.family, X, y, weights, offset, exposure, self.status.shape)
        return data, Route.of([*data, self.coef])

    def _checked(self, data: Data, route: Route) -> tuple[Data, Route]:
        if data.y is None or data.y.size == 0:
            raise ValueError("score needs y, and at least one row")
        if not route.traced and data.X.ndim == 2 and all(part is None or len(part) == 1 for part in data[1:]):
            family = jax.tree.map(lambda leaf: leaf.min(), self.family)
            check_values(family, data._replace(X=data.X[None]), self.schema)
        return data, route

    def _predict(self, data: Data, route: Route, scale: str) -> Array:
        if scale not in ("mean", "link"):
            raise ValueError(f"scale must be 'mean' or 'link', got {scale!r}")
        with route.entered(), np.errstate(divide="ignore"):  # where a failed member's zeros meet the inverse link
            eta, _ = self._eta(data, route)
            result = eta if scale == "link" else route.xp.asarray(self._family(route).mean(eta))
            result = route.xp.moveaxis(result, 0, -1) if self.family.n_predictors > 1 else result
            return result if route.on_host and self.ok.all() and result.flags.writeable else masked(self.ok, result)

    def _labels(self, chances: Array, threshold: Any, costs: Any) -> Array:
        if self.schema.classes is None:
            raise ValueError(f"only Binomial and Multinomial fits have labels, and this one is {self.family.label}")
        xp = namespace(chances)
        chances = chances if self.family.n_predictors > 1 else xp.stack([1 - chances, chances], axis=-1)
        return decode(cheapest(chances, threshold, costs), self.schema.classes, ~xp.isnan(chances[..., 0]))

    def _score(self, data: Data, route: Route) -> Array:
        with route.entered():
            xp = route.xp
            finite = xp.isfinite(data.X)  # a NaN in a row that does not count would reach the gradient
            clean = route.on_host and finite.all()
            eta, weights = self._eta(data if clean else data._replace(X=xp.where(finite, data.X, 0)), route)
            eta = eta if clean else xp.where(with_rank(finite.all(-1), eta.ndim), eta, xp.nan)
            rows = (self._per_member(route.cast(part)) for part in (data.y, weights))
            return masked(self.ok, xp.asarray(mean_loss(self._family(route), eta, *rows)))[()]

    def _estimable(self, X: Array) -> Array:
        route = Route.of([X, self.coef])
        features = self._features(X, route)
        null_vector = self._classes_first(route.cast((self.centred or self).null_vector))
        change = linear(null_vector, features, self.schema.intercept)
        magnitude = linear(abs(null_vector), abs(features), self.schema.intercept)
        determined = abs(change) <= float(np.finfo(route.dtype).eps) ** 0.5 * magnitude
        return masked(self.ok, determined.all(0) if self.family.n_predictors > 1 else determined, False)

    def _eta(self, data: Data, route: Route) -> tuple[Array, Array]:
        """The linear predictor, from zeros for a failed member; and the rows' weights."""
        weights, offset = effective_rows(self.family, data, route)
        filled = self.filled(0.0)
        params = self._classes_first(route.cast((filled.centred or filled).params))
        eta = linear(params, self._features(data.X, route), self.schema.intercept)
        if data.offset is None and data.exposure is None:
            return eta, weights
        offset = self._per_member(route.cast(offset))
        return eta + (route.xp.moveaxis(offset, -1, 0) if self.family.n_predictors > 1 else offset), weights

    def _features(self, X: Array, route: Route) -> Array:
        return features_from(self.schema, route.cast(X), self.centred and route.cast(self.centred.origin))

    def _family(self, route: Route) -> Family:
        """Ready for values of eta that have the rows on their last axis."""
        return jax.tree.map(route.cast, self.filled(0.0).family).along(self.status.ndim)

    def _classes_first(self, params: Array) -> Array:
        return namespace(params).moveaxis(params, -2, 0) if self.family.n_predictors > 1 else params

    def _per_member(self, rows: Array) -> Array:
        """From (B, m, ...) or (1, m, ...) to an array with as many batch axes as the fit has."""
        if len(rows) > 1 and len(rows) != self.status.shape[-1]:
            raise ValueError(f"got values for {len(rows)} members, but the batch has {self.status.shape[-1]}")
        return with_rank(rows, rows.ndim + self.status.ndim - 1) if self.status.ndim else rows[0]


def read_start(start: Any) -> Array | None:
    return start.params if isinstance(start, Fit) else to_array("start", start)
