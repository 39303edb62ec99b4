"""The bias-variance decomposition, in a simulated world whose truth is known."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, is_traced, pytree
from jaxreg.fitting import eager
from jaxreg.fitting.drawn import solve_drawn
from jaxreg.fitting.errors import FitError
from jaxreg.fitting.result import Fit, tally
from jaxreg.inputs.convert import to_array
from jaxreg.inputs.data import build_problem, read_data, read_rows
from jaxreg.inputs.route import Route
from jaxreg.models.model import Model
from jaxreg.resampling.draws import check_count, key_words
from jaxreg.resampling.summaries import mean_and_variance
from jaxreg.solvers.problem import Status
from jaxreg.text import table

Sample = Callable[[jax.Array], tuple[Any, Any]]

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
        fits: The batch of replicates. Those that failed are left out of the above.
    """

    bias2: Array
    variance: Array
    noise: Array
    mean_prediction: Array
    fits: Fit

    @property
    def error(self) -> Array:
        return self.bias2 + self.variance + self.noise

    @property
    def n_failed(self) -> Array:
        return (~self.fits.ok).sum()

    def __repr__(self) -> str:
        if is_traced(self):
            return f"BiasVariance({self.fits!r})"
        parts = {"bias^2": self.bias2, "variance": self.variance, "noise": self.noise, "error": self.error}
        means = table([f"mean of {self.bias2.size:,} rows"], {name: [part.mean()] for name, part in parts.items()})
        return f"Bias and variance of {self.fits.family}: {tally(self.fits.status)}\n{means}"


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
        mean_test: (m,), the true mean response at those rows.
        noise: The variance of a response about that mean: a number, or (m,).
        n_replicates: The number of training sets.
        key: An int or a JAX key.
        weights, offset, exposure: (n,), for every training set.
        offset_test, exposure_test: (m,), for the test rows.

    Raises:
        FitError: If every replicate fails.
    """
    size, words = check_count("n_replicates", n_replicates), key_words(key)
    world = _World(sample)
    data, schema = read_data(model, *world.blank, weights, offset, exposure, batch=False)
    if schema.has_offset and offset_test is None and exposure_test is None:
        raise ValueError("the training sets have an offset or exposure, so pass offset_test or exposure_test too")
    X_test = schema.read(X_test)
    if X_test.ndim != 2:
        raise ValueError(f"X_test must have shape (m, p), but has shape {X_test.shape}")
    given = {"mean_test": mean_test, "noise": noise, "offset": offset_test, "exposure": exposure_test}
    rows = {name: read_rows(name, value, len(X_test), batch=False) for name, value in given.items() if value is not None}
    route = Route.of([X_test], (model, key, data, rows, world.constants))
    _check_truth(X_test, rows["mean_test"], rows["noise"])

    with route.entered():
        X_test, rows = route.cast(X_test), {name: route.cast(value)[0] for name, value in rows.items()}
        truth, noise = rows.pop("mean_test"), rows.pop("noise")
        problem = build_problem(model, data._replace(exposure=data.exposure), None, route, batch=False)
        draw = functools.partial(world.draw, route.xp.array(words))
        if world.fixed_design:
            problem = problem.replace(X=route.cast(draw(np.zeros(1, np.int32), with_design=True)["X"]))
        if route.traced:
            solution = solve_drawn(problem, size, draw, own_design=not world.fixed_design)
        else:
            solution = eager.Batch(problem, size, draw, own_design=not world.fixed_design).solve()
        fits = Fit.from_solution(solution, model.family, schema)
        if not route.traced and not fits.ok.any():
            raise FitError(f"every replicate failed: {tally(fits.status)}", Status(int(fits.status[0])))

        blocks, step = [], max(PREDICTION_CELLS // size, 1)
        for block in (slice(begin, begin + step) for begin in range(0, len(X_test), step)):
            predictions = fits.predict(X_test[block], **{name: value[block] for name, value in rows.items()})
            blocks.append(mean_and_variance(predictions, fits.ok[:, None]))
        mean, variance, count = (route.xp.concatenate(parts) for parts in zip(*blocks, strict=True))
        return BiasVariance(route.xp.square(mean - truth) - variance / count, variance, noise, mean, fits)


class _World:
    """A user's `sample`, which runs under the user's own x64 setting whatever the fit's."""

    def __init__(self, sample: Sample) -> None:
        self.sample, self.x64 = sample, jax.config.jax_enable_x64  # type: ignore[attr-defined]
        keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0, impl="threefry2x32")))
        try:
            program, shapes = jax.make_jaxpr(jax.vmap(_pair(sample)), return_shape=True)(keys)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError("sample must be a JAX function of its key: use jax.random and jax.numpy in it") from error
        self.constants = program.consts
        self.blank = [np.broadcast_to(0.0, shape.shape[1:]) for shape in shapes]
        try:
            jax.eval_shape(jax.vmap(_pair(sample), out_axes=(None, 0)), keys)
            self.fixed_design = True
        except ValueError:
            self.fixed_design = False
        self._sample_many = jax.jit(self._sample_each, static_argnums=2)

    def draw(self, words: Array, replicates: Array, with_design: bool = False) -> dict[str, Array]:
        with jax.enable_x64(self.x64):
            return self._sample_many(words[...], replicates, with_design or not self.fixed_design)

    def _sample_each(self, words: Array, replicates: Array, with_design: bool) -> dict[str, Array]:
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        X, y = jax.vmap(lambda i: _pair(self.sample)(jax.random.fold_in(key, i)))(replicates)
        y = y.reshape(len(replicates), -1)
        return {"X": X.reshape(*y.shape, -1), "y": y} if with_design else {"y": y}


def _pair(sample: Sample) -> Sample:
    def checked(key: jax.Array) -> tuple[Array, Array]:
        drawn = sample(key)
        if not isinstance(drawn, tuple | list) or len(drawn) != 2:
            raise ValueError(f"sample must return (X, y), got {type(drawn).__name__}")
        return jnp.asarray(to_array("X", drawn[0])), jnp.asarray(to_array("y", drawn[1]))

    return checked


def _check_truth(X_test: Array, mean_test: Array, noise: Array) -> None:
    if len(X_test) == 0:
        raise ValueError("X_test has no rows")
    for name, values in (("X_test", X_test), ("mean_test", mean_test[0]), ("noise", noise[0])):
        if isinstance(values, np.ndarray) and not np.isfinite(values).all():
            raise ValueError(f"{name} must be finite, but row {np.argwhere(~np.isfinite(values))[0, 0]} is not")
    if isinstance(noise, np.ndarray) and (noise < 0).any():
        raise ValueError("noise is a variance, and cannot be negative")
