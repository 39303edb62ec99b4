"""The result of a fit, or of a batch of them."""

import dataclasses
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, is_traced, namespace, pytree, static
from jaxreg.inputs.convert import check_same_index, to_array
from jaxreg.inputs.data import Data, effective_rows, read_rows
from jaxreg.inputs.route import Route
from jaxreg.inputs.schema import Schema, log_exposure
from jaxreg.inputs.values import check_values
from jaxreg.linalg.products import matmul
from jaxreg.models.families import Family
from jaxreg.solvers.problem import Solution, Status
from jaxreg.text import table


@pytree
class Fit:
    """A fitted model. For a batch every array has a leading axis, and `fits[i]` is one member.

    Attributes:
        coef: (p,), in the data's own units. NaN if the fit failed.
        intercept: 0 if the model has none.
        objective: The weighted mean loss plus the penalty.
        status: The value of a `Status`.
        n_steps: How many passes over the data the final attempt made.
        limit: All coefficients, intercept first. Where a fit is separated, these are the values they tend to,
            infinite for those that diverge.
        null_vector: A change in all coefficients that would change no fitted value; zero at full rank.
    """

    coef: Array
    intercept: Array
    objective: Array
    status: Array
    n_steps: Array
    limit: Array
    null_vector: Array
    family: Family
    schema: Schema = static()

    @classmethod
    def from_solution(cls, solution: Solution, family: Family, schema: Schema) -> "Fit":
        xp, ok = namespace(solution.coef), solution.status == Status.OK.value
        coef = xp.where(ok[:, None], solution.coef, xp.nan)
        has_limit = ok | (solution.status == Status.SEPARATED.value)
        return cls(
            coef=coef[:, schema.intercept :],
            intercept=coef[:, 0] if schema.intercept else xp.where(ok, xp.zeros_like(solution.objective), xp.nan),
            objective=xp.where(ok, solution.objective, xp.nan),
            status=solution.status,
            n_steps=solution.n_steps,
            limit=xp.where(has_limit[:, None], solution.coef, xp.nan),
            null_vector=solution.null_vector,
            family=family,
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
    def identified(self) -> Array:
        """Whether the data determine each of `params`. If not, the value given is the one of minimum norm."""
        return (self.null_vector == 0) & self.ok[..., None]

    @property
    def names(self) -> tuple[str, ...]:
        """The names of `params`."""
        return self.schema.names

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The names of `coef`."""
        return self.schema.feature_names

    def filled(self, value: float) -> Self:
        """This fit with `value` in place of a failed member's NaN, for arithmetic that must keep a finite gradient."""
        xp, ok = namespace(self.coef), self.ok
        return dataclasses.replace(
            self,
            coef=xp.where(ok[..., None], self.coef, value),
            intercept=xp.where(ok, self.intercept, value if self.schema.intercept else 0),
            objective=xp.where(ok, self.objective, value),
        )

    def predict(
        self, X: Any, *, offset: Any = None, exposure: Any = None, scale: Literal["mean", "link"] = "mean"
    ) -> Array:
        """The mean response (m,), or the linear predictor with `scale="link"`; (B, m) for a batch.

        X is (m, p), or (B, m, p) to give each member its own rows. A fit that was made with an offset or an
        exposure needs one here too.
        """
        if scale not in ("mean", "link"):
            raise ValueError(f"scale must be 'mean' or 'link', got {scale!r}")
        data, route = self._read(X, None, None, offset, exposure)
        shift = 0 if data.offset is None else route.cast(data.offset)
        if data.exposure is not None:
            shift = shift + log_exposure(route.cast(data.exposure), self.family.link)
        eta = self._linear(self.filled(0.0).params, route.cast(data.X), route)
        eta = eta + (shift if np.ndim(shift) == 0 else self._per_member(shift, eta.ndim))
        with np.errstate(divide="ignore"):  # only where a failed member's zeros meet the inverse link
            result = eta if scale == "link" else self.family.functions.mean(eta)
        return route.xp.where(self.ok[..., None], result, route.xp.nan)

    def score(self, X: Any, y: Any, *, weights: Any = None, offset: Any = None, exposure: Any = None) -> Array:
        """The weighted mean loss on these rows, without the penalty: lower is better. (B,) for a batch."""
        data, route = self._read(X, y, weights, offset, exposure)
        if data.y is None or data.y.size == 0:
            raise ValueError("score needs y, and at least one row")
        if not route.traced and data.X.ndim == 2 and all(part is None or len(part) == 1 for part in data[1:]):
            check_values(self.family, data._replace(X=data.X[None]), self.schema)
        with route.entered():
            xp = route.xp
            weights, offset = effective_rows(self.family.link, data, route)
            X = route.cast(data.X)
            finite = xp.isfinite(X)  # a NaN in a row that does not count would reach the gradient
            eta = self._linear(self.filled(0.0).params, xp.where(finite, X, 0), route)
            eta = xp.where(finite.all(-1).reshape((1,) * (eta.ndim - X.ndim + 1) + X.shape[:-1]), eta, xp.nan)
            rows = (self._per_member(route.cast(part), eta.ndim) for part in (data.y, weights, offset))
            return xp.where(self.ok, xp.asarray(_mean_loss(self.family, eta, *rows)), xp.nan)[()]

    def estimable(self, X: Any) -> Array:
        """Whether the data determine the prediction for each new row: (m,), or (B, m) for a batch."""
        X = self.schema.read(X)
        route = Route.of([X, self.coef])
        X = route.cast(X)
        change = self._linear(self.null_vector, X, route)
        magnitude = self._linear(abs(self.null_vector), abs(X), route)
        return (abs(change) <= float(np.finfo(route.dtype).eps) ** 0.5 * magnitude) & self.ok[..., None]

    def __len__(self) -> int:
        if self.status.ndim == 0:
            raise TypeError("this is one fit, not a batch")
        return len(self.status)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, members: Any) -> Self:
        if isinstance(members, int | np.integer) and not -len(self) <= members < len(self):  # JAX would clamp it
            raise IndexError(f"member {members} is outside a batch of {len(self)}")
        return jax.tree.map(lambda leaf: leaf[members], self)

    def __repr__(self) -> str:
        if is_traced(self) or not hasattr(self.status, "shape"):
            return f"Fit({self.family}, coef={self.coef})"
        if self.status.ndim:
            return (
                f"{self.status.size:,} fits of {self.family}, {len(self.names)} coefficients each: {tally(self.status)}"
            )
        columns = {"coef": np.asarray(self.params)}
        if self.ok and not self.identified.all():
            columns[" "] = np.where(self.identified, "", "not identified")
        heading = f"Fit of {self.family}: {Status(int(self.status)).name}, objective {self.objective:.6g}"
        return f"{heading}\n{table(self.names, columns)}"

    def _read(self, X: Any, y: Any, weights: Any, offset: Any, exposure: Any) -> tuple[Data, Route]:
        if self.schema.has_offset and offset is None and exposure is None:
            raise ValueError(
                "this model was fitted with an offset or exposure, so it needs one for new rows too; "
                "pass exposure=1.0 or offset=0.0 for rates"
            )
        vectors = {"y": y, "weights": weights, "offset": offset, "exposure": exposure}
        check_same_index({"X": X, **vectors})
        X, batch = self.schema.read(X), self.status.ndim > 0
        if X.ndim > 2 and X.shape[:-2] != self.status.shape:
            raise ValueError(f"X has shape {X.shape}, but the fit has batch shape {self.status.shape}")
        data = Data(X, *(read_rows(name, value, X.shape[-2], batch=batch) for name, value in vectors.items()))
        return data, Route.of([*data, self.coef])

    def _linear(self, params: Array, X: Array, route: Route) -> Array:
        params, features = route.cast(params), self.schema.expand(X)
        product, coef = (np.matmul if route.on_host else matmul), params[..., self.schema.intercept :]
        eta = product(coef, features.T) if X.ndim == 2 else product(features, coef[..., None])[..., 0]
        return eta + params[..., :1] if self.schema.intercept else eta

    def _per_member(self, rows: Array, ndim: int) -> Array:
        """From (B, m) or (1, m) to an array of rank `ndim`."""
        if len(rows) > 1 and len(rows) != self.status.shape[-1]:
            raise ValueError(f"got values for {len(rows)} members, but the batch has {self.status.shape[-1]}")
        return rows[0] if ndim == 1 else rows.reshape((1,) * (ndim - 2) + rows.shape)


def read_start(start: Any) -> Array | None:
    return start.params if isinstance(start, Fit) else to_array("start", start)


def tally(statuses: Array) -> str:
    """Such as `1,990 OK, 10 SEPARATED`."""
    counts = np.bincount(np.asarray(statuses).ravel(), minlength=len(Status))
    return ", ".join(f"{counts[status]:,} {status.name}" for status in Status if counts[status])


@jax.jit
def _mean_loss(family: Family, eta: Array, y: Array, weights: Array, offset: Array) -> Array:
    typical = family.typical_eta(eta.dtype)
    eta, y = jnp.broadcast_arrays(eta + offset, y)
    ignored = (weights == 0) & ~jnp.isfinite(jax.lax.stop_gradient(family.loss(eta, y)))
    loss = family.loss(jnp.where(ignored, typical, eta), jnp.where(ignored, family.typical_mean, y))
    loss = jnp.where((family.in_support(y) | ignored | (weights == 0)) & (weights >= 0), loss, jnp.nan)
    return (weights * loss).sum(-1) / weights.sum(-1)
