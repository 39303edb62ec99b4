"""`bias_variance`."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh

from jaxreg.arrays import Array
from jaxreg.backend import check_room
from jaxreg.execution.blas import lone_blas
from jaxreg.execution.tiles import result_numbers
from jaxreg.fitting.mesh import takes_a_mesh
from jaxreg.inputs.convert import to_array
from jaxreg.inputs.frames import Features, read_features
from jaxreg.inputs.mode import Mode, in_jax
from jaxreg.inputs.prepare import prepare
from jaxreg.inputs.streams import check_count, key_words
from jaxreg.inputs.values import check_values
from jaxreg.models.families.base import GLM
from jaxreg.models.families.multinomial import Multinomial
from jaxreg.models.features import Formula
from jaxreg.models.model import Model
from jaxreg.models.penalties import Penalty
from jaxreg.progress import progress
from jaxreg.resampling.degrees import of_degrees
from jaxreg.resampling.simulation import learners
from jaxreg.resampling.simulation.refits import NeedsFloat64, fit_replicates
from jaxreg.resampling.simulation.result import BiasVariance, Sweep
from jaxreg.resampling.simulation.sampler import Sample, Sampler
from jaxreg.resampling.simulation.truth import Truth
from jaxreg.worlds import World


@takes_a_mesh
def bias_variance(
    model: Any,
    sample: Sample,
    X_test: Any = None,
    mean_test: Any = None,
    *,
    noise: Any = None,
    n_replicates: int = 1000,
    key: Any = 0,
    loss: Literal["squared", "deviance"] = "squared",
    degrees: Any = None,
    alphas: Any = None,
    sizes: Any = None,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    offset_test: Any = None,
    exposure_test: Any = None,
    mesh: Mesh | None = None,
) -> Any:
    """Fit `model` to many simulated training sets, and split its error at `X_test`.

    Args:
        model: A `Model`; a JAX function `f(X, y, X_test)` that fits and predicts; or a scikit-learn estimator.
        sample: A `World`, which has defaults for the next three; or a JAX function from a key to one training set,
            `(X, y)`. Replicate `i` gets `jax.random.fold_in(key, i)`. An X that does not depend on the key is shared.
        X_test: (m, p). As with `fit`, NumPy gives float64 and NumPy results. A float32 study that is not traced is
            solved in float64 if some replicates need that.
        mean_test: (m,), the true mean response at those rows; (m, classes) of probabilities for a multinomial.
        noise: The expected loss of that mean, as a number or (m,): for squared error, a response's variance.
        n_replicates: The number of training sets.
        key: An int or a JAX key.
        loss: "deviance" is that of the model's family or, for anything but a `Model`, of the world's.
        degrees, alphas, sizes: One of these makes a sweep: over the degree of a `Polynomial`, the strength of the
            penalty, or how many of each training set's rows are used, chosen at random.
        weights, offset, exposure: (n,), for every training set.
        offset_test, exposure_test: (m,), for the test rows.
        mesh: As for `fit_many`.

    Returns:
        A `BiasVariance`, or a `Sweep` of them.

    Raises:
        FitError: If every replicate fails.

    Example:
        >>> world = jaxreg.World(jnp.sin, jaxreg.worlds.uniform(40, -3, 3), noise=0.1)
        >>> jaxreg.bias_variance(jaxreg.Model(), world, degrees=range(1, 8)).best
    """
    size = check_count("n_replicates", n_replicates)
    words = key_words(key)
    is_model = isinstance(model, Model)
    if size < 2:
        raise ValueError("bias_variance needs at least 2 replicates")
    check_room(size, result_numbers(2), on_host=True)  # at the least
    if not (is_model or callable(model) or learners.is_estimator(model)) or isinstance(model, type):
        raise ValueError(f"model must be a Model, a function f(X, y, X_test) or an estimator, got {model!r}")
    if not is_model and any(part is not None for part in (weights, offset, exposure, offset_test, exposure_test)):
        raise ValueError("weights, offsets and exposures need a Model")
    if is_model and isinstance(model.family, Multinomial) and model.family.n_classes is None:
        raise ValueError("the classes of a simulated y cannot be counted; use Multinomial(n_classes)")
    world = sample if isinstance(sample, World) else None
    columns = terms = None
    if world and (offset is not None or exposure is not None or (weights is not None and world.family)):
        raise ValueError("a World draws no offsets, exposures or trials; for those, write sample yourself")
    if is_model and isinstance(model.features, Formula):
        sample, (_, columns, terms, _) = _with_formula(model, sample)
        if degrees is not None:
            raise ValueError("degrees are those of a Polynomial, and cannot be swept with a Formula")
        model = dataclasses.replace(model, features=None, intercept=terms.intercept)
    sampler = Sampler(sample, words)
    family = _family(loss, model, world)
    over, values, cases = _cases(model, len(sampler.blank_y), degree=degrees, alpha=alphas, size=sizes)

    reader = model if is_model else Model()
    inputs = prepare(reader, sampler.blank_X, sampler.blank_y, weights, offset, exposure)
    data, schema = inputs.data, dataclasses.replace(inputs.schema, columns=columns or sampler.columns, terms=terms)
    truth = Truth(X_test, mean_test, noise, offset_test, exposure_test)
    truth = (truth.from_world(world, schema, sampler, family, size) if world else truth).read(model, schema, family)
    numbers = [own for own, _ in cases] if is_model else learners.closed_over(model, sampler, truth.X_test)
    mode = Mode.of([truth.X_test], (numbers, key, data, truth, sampler.constants))
    if not mode.traced:
        truth.check(family)
        check_values(reader.family, data._replace(y=data.y + reader.family.typical_mean), schema)

    def study(mode: Mode) -> list[BiasVariance]:
        with mode.entered(), lone_blas(), progress(0 if mode.traced else size * len(cases)):
            judge = truth.judge(reader.family, family, mode)
            X, shape = judge.rows.X, judge.rows.y.shape
            if is_model:
                return [judge.of_fits(fits) for fits in fit_replicates(cases, data, schema, sampler, X, size, mode)]
            each = (learners.predict_replicates(model, sampler, X, shape, size, n_rows, mode) for _, n_rows in cases)
            return [judge.of_predictions(predictions) for predictions in each]

    try:
        splits = study(mode)
    except NeedsFloat64:  # which NumPy's route has; the same training sets are drawn again
        splits = in_jax(study(Mode.of([None])), np.float32, truth.X_test)
    return splits[0] if over is None or values is None else Sweep(values, tuple(splits), over)


def _with_formula(model: Model, sample: Sample) -> tuple[Sample, Features]:
    """Put the formula's columns in place of the sample's fixed design."""
    found: list[Features] = []

    def read() -> None:
        X = sample(jax.random.key(0))[0]
        found.append(read_features(X, model.features, {}, intercept=model.intercept, drop=False))

    jax.eval_shape(read)
    return lambda key: (found[0].X, sample(key)[1]), found[0]


def _family(loss: str, model: Any, world: World | None) -> GLM | None:
    if loss not in ("squared", "deviance"):
        raise ValueError(f"loss must be 'squared' or 'deviance', got {loss!r}")
    if loss == "squared":
        return None
    family = model.family if isinstance(model, Model) else world and world.family
    if isinstance(family, GLM) and family.estimates:  # all replicates must be judged by one deviance
        if not (world and type(world.family) is type(family)):
            raise ValueError("loss='deviance' needs one theta: fix it in the model, or in the world's family")
        family = dataclasses.replace(world.family, link=family.link)  # type: ignore[type-var]
    if not isinstance(family, GLM):
        raise ValueError("loss='deviance' needs a family that is a distribution: the model's, or else a World's")
    return family


def _cases(model: Any, n: int, **sweeps: Any) -> tuple[str | None, Array | None, list[tuple[Any, int | None]]]:
    """Return what the sweep is over, its values, and for each a model and a number of rows."""
    given = {name: values for name, values in sweeps.items() if values is not None}
    if not given:
        return None, None, [(model, None)]
    if len(given) > 1:
        raise ValueError("a sweep is over one of degrees, alphas and sizes")
    ((over, values),) = given.items()
    if (values := to_array(f"{over}s", values)) is None or values.ndim != 1 or len(values) == 0:
        raise ValueError(f"{over}s must be a list of numbers, got {given[over]!r}")
    if over == "size":
        if max(sizes := [check_count("a size", size) for size in np.asarray(values).tolist()]) > n:
            raise ValueError(f"sizes must be at most the {n:,} rows that sample gives, but one is {max(sizes):,}")
        return over, values, [(model, size) for size in sizes]
    if not isinstance(model, Model) or (over == "alpha" and not isinstance(model.penalty, Penalty)):
        raise ValueError(f"a sweep over {over}s needs a Model" + " with a penalty, such as L2(1.0)" * (over == "alpha"))
    if over == "degree":
        return over, values, [(own, None) for own in of_degrees(model, values)]
    penalties = [dataclasses.replace(model.penalty, alpha=alpha) for alpha in values]  # type: ignore[type-var]
    return over, values, [(dataclasses.replace(model, penalty=penalty), None) for penalty in penalties]
