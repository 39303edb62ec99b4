"""The bias-variance decomposition, in a simulated world whose truth is known."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, is_traced, pytree
from jaxreg.fitting import eager
from jaxreg.fitting.drawn import solve_drawn
from jaxreg.fitting.errors import FitError
from jaxreg.fitting.result import Fit, tally
from jaxreg.inputs.assembly import about_the_middle, build_problem
from jaxreg.inputs.data import read_data, read_rows
from jaxreg.inputs.route import Route
from jaxreg.inputs.values import check_values
from jaxreg.models.families.multinomial import Multinomial
from jaxreg.models.features import Polynomial
from jaxreg.models.model import Model
from jaxreg.resampling.draws import check_count, key_words
from jaxreg.resampling.summaries import mean_and_spread
from jaxreg.resampling.worlds import Sample, World
from jaxreg.solvers.problem import Problem, Solution, Status
from jaxreg.text import table

COLUMN_STEP = 4
PREDICTION_CELLS = 2**22


@pytree
class BiasVariance:
    """The expected squared error of a prediction, in three parts. Each array has one value for each test row.

    Attributes:
        bias2: The squared bias. The share that is due to averaging finitely many replicates has been removed,
            so where there is no bias it may be slightly negative.
        variance: Of the prediction, from one training set to the next.
        noise: The variance of a new response about its true mean.
        mean_prediction: Over the replicates.
        n_undetermined: How many replicates' data do not determine this prediction. Those count with the
            prediction of their minimum-norm fit.
        fits: The batch of replicates. Those that failed are left out of the above.
    """

    bias2: Array
    variance: Array
    noise: Array
    mean_prediction: Array
    n_undetermined: Array
    fits: Fit

    @property
    def error(self) -> Array:
        return self.bias2 + self.variance + self.noise

    @property
    def n_failed(self) -> Array:
        return (~self.fits.ok).sum(-1)

    def __repr__(self) -> str:
        if is_traced(self):
            return f"BiasVariance({self.fits!r})"
        parts = {"bias^2": self.bias2, "variance": self.variance, "noise": self.noise, "error": self.error}
        means = table([f"mean of {len(self.bias2):,} rows"], {name: [part.mean()] for name, part in parts.items()})
        most = int(self.n_undetermined.max())
        note = f"\nUp to {most:,} replicates do not determine a prediction; their minimum-norm fits count." * (most > 0)
        return f"Bias and variance of {self.fits.family.label}: {tally(self.fits.status)}\n{means}{note}"


def bias_variance(
    model: Model,
    sample: Sample,
    X_test: Any,
    mean_test: Any,
    *,
    noise: Any = 0.0,
    n_replicates: int = 1000,
    key: Any = 0,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    offset_test: Any = None,
    exposure_test: Any = None,
) -> BiasVariance:
    """Fit `model` to many simulated training sets, and split its squared error at `X_test`.

    Args:
        model: What to fit.
        sample: A JAX function from a key to one training set, `(X, y)`. Replicate `i` gets
            `jax.random.fold_in(key, i)`. An X that does not depend on the key is shared, which is faster.
        X_test: (m, p). As with `fit`, NumPy gives float64 and NumPy results.
        mean_test: (m,), the true mean response at those rows; (m, classes) of probabilities for a multinomial.
        noise: The variance of a response about that mean: a number, or (m,).
        n_replicates: The number of training sets.
        key: An int or a JAX key.
        weights, offset, exposure: (n,), for every training set.
        offset_test, exposure_test: (m,), for the test rows.

    Raises:
        FitError: If every replicate fails.
    """
    size, words = check_count("n_replicates", n_replicates), key_words(key)
    if size < 2 or mean_test is None or noise is None:
        raise ValueError("bias_variance needs at least 2 replicates, mean_test, and a number for noise")
    if isinstance(model, Model) and isinstance(model.family, Multinomial) and model.family.n_classes is None:
        raise ValueError("the classes of a simulated y cannot be counted; use Multinomial(n_classes)")
    world = World(sample, words)
    data, schema = read_data(model, world.blank_X, world.blank_y, weights, offset, exposure, batch=False)
    schema = dataclasses.replace(schema, columns=world.columns)
    if schema.has_offset and offset_test is None and exposure_test is None:
        raise ValueError("the training sets have an offset or exposure, so pass offset_test or exposure_test too")
    X_test = schema.read(X_test)
    if X_test.ndim != 2 or len(X_test) == 0:
        raise ValueError(f"X_test must have shape (m, p), but has shape {X_test.shape}")
    given = {"mean_test": mean_test, "noise": noise, "offset": offset_test, "exposure": exposure_test}
    width = model.family.n_predictors if model.family.n_predictors > 1 else None
    rows: dict[str, Array] = {
        name: read_rows(name, value, len(X_test), batch=False, width=width)
        for name, value in given.items()
        if value is not None
    }
    route = Route.of([X_test], (model, key, data, rows, world.constants))
    if not route.traced:
        _check_test_rows(X_test, rows)
        check_values(model.family, data._replace(y=data.y + model.family.typical_mean), schema)

    with route.entered():
        X_test, rows = route.cast(X_test), {name: route.cast(value)[0] for name, value in rows.items()}
        truth, noise = rows.pop("mean_test"), rows.pop("noise")
        problem = build_problem(model, data, schema, None, route, batch=False)
        if world.fixed_design:
            problem = problem.replace(X=route.cast(world.design()))
        typical = problem.X if world.fixed_design else X_test[None]
        problem = about_the_middle(problem, typical, route.xp.ones(typical.shape[:2]), route)
        fits = Fit.from_solution(_fit_replicates(problem, world, size, route), problem, schema)
        if not route.traced and not fits.ok.any():
            raise FitError(f"every replicate failed: {tally(fits.status)}", Status(int(fits.status[0])))

        blocks, step, used = [], max(PREDICTION_CELLS // size, 1), fits.ok.reshape(-1, *(1,) * truth.ndim)
        for block in (slice(begin, begin + step) for begin in range(0, len(X_test), step)):
            predictions = fits.predict(X_test[block], **{name: value[block] for name, value in rows.items()})
            undetermined = (fits.ok[:, None] & ~fits.estimable(X_test[block])).sum(0)
            blocks.append((*mean_and_spread(predictions, used), undetermined))
        mean, spread, count, undetermined = (route.xp.concatenate(parts) for parts in zip(*blocks, strict=True))
        variance = spread * spread
        return BiasVariance(route.xp.square(mean - truth) - variance / count, variance, noise, mean, undetermined, fits)


def _fit_replicates(problem: Problem, world: World, size: int, route: Route) -> Solution:
    k, features, draw = problem.n_coef, problem.features, world.draw
    plain = problem.bounds is None and problem.groups is None and problem.family.n_predictors == 1
    if features is not None and plain and not (world.fixed_design or route.traced) and k < problem.n_rows - COLUMN_STEP:
        # Columns of zeros change no fit. With them, a loop over degrees compiles once for every four.
        spare, origin = -k % COLUMN_STEP, problem.origin

        def widen(array: Array | None) -> Array | None:
            return None if array is None else route.xp.pad(array, ((0, 0), (0, spare)), mode="edge")

        def draw(replicates: Array) -> dict[str, Array]:
            drawn = world.draw(replicates)
            return {**drawn, "X": _expand(drawn["X"], origin, features, spare, route.dtype)}

        problem = problem.replace(
            features=None, origin=None, start=widen(problem.start), l1=widen(problem.l1), l2=widen(problem.l2)
        )

    if route.traced:
        return solve_drawn(problem, size, draw, own_design=not world.fixed_design)
    solution = eager.Batch(problem, size, draw, own_design=not world.fixed_design).solve()
    return solution._replace(coef=solution.coef[:, :k], null_vector=solution.null_vector[:, :k])


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _expand(X: Array, origin: Array | None, features: Polynomial, spare: int, dtype: Any) -> Array:
    X = X.astype(dtype) - (0 if origin is None else origin[:, None])
    return jnp.pad(features.expand(X), ((0, 0), (0, 0), (0, spare)))


def _check_test_rows(X_test: Array, rows: dict[str, Array]) -> None:
    for name, values in {"X_test": X_test, **{name: values[0] for name, values in rows.items()}}.items():
        if not (finite := np.isfinite(values)).all():
            label = f"{name}_test" if name in ("offset", "exposure") else name
            raise ValueError(f"{label} must be finite, but row {np.argwhere(~finite)[0, 0]} is not")
    if (rows["noise"] < 0).any():
        raise ValueError("noise is a variance, and cannot be negative")
