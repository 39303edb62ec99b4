"""`bootstrap` and `jackknife`."""

from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxreg.arrays import is_traced
from jaxreg.execution import tiles
from jaxreg.fitting.mesh import takes_a_mesh
from jaxreg.inputs.data import Missing, WeightKind
from jaxreg.inputs.labels import is_classifier
from jaxreg.inputs.prepare import prepare
from jaxreg.inputs.streams import check_count, key_words
from jaxreg.models.families.robust import Quantile
from jaxreg.models.model import Model
from jaxreg.resampling.boot.experiment import Experiment
from jaxreg.resampling.boot.jackknife import Jackknife
from jaxreg.resampling.boot.result import Bootstrap
from jaxreg.resampling.boot.schemes import Scheme, choose_scheme, make_resampler


@takes_a_mesh
def bootstrap(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    n_resamples: int = 2000,
    key: Any = 0,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
    start: Any = None,
    scheme: Scheme | None = None,
    clusters: Any = None,
    strata: Any = None,
    block_length: int | None = None,
    weight_kind: WeightKind = "prior",
    mesh: Mesh | None = None,
) -> Bootstrap:
    """Fit `model`, then refit it to resamples of the data. The errors are those of `fit`.

    Args:
        model, X, y, weights, offset, exposure, missing, start: As for `fit`.
        mesh: As for `fit_many`.
        n_resamples: The number of refits.
        key: An int or a JAX key. Two models bootstrapped with one key see the same resamples.
        scheme: "pairs", "bayesian", "stratified", "cluster" or "block", which reweight the rows; or "residual",
            "wild" or "parametric", which draw new responses. None is "pairs", unless the next three say otherwise.
        clusters: (n,) labels. The rows of a cluster are drawn, or multiplied, together.
        strata: (n,) labels. Each stratum keeps its size. A classifier's default is its classes.
        block_length: The length of the runs of consecutive rows that are drawn; by default twice the cube root of n.
        weight_kind: "frequency" if a weight is a number of repeats, each of which is then drawn on its own.

    Example:
        >>> boot = jaxreg.bootstrap(jaxreg.Model(jaxreg.Binomial()), X, y, key=0)
        >>> boot.interval(0.95)
    """
    inputs = prepare(model, X, y, weights, offset, exposure, missing, start=start, clusters=clusters, strata=strata)
    clusters, strata = inputs.labels.values()
    if scheme == "stratified" and strata is None and is_classifier(model.family):
        strata = inputs.data.y[0]
        if not is_traced(strata) and (np.asarray(strata) % 1 > 0).any():
            raise ValueError("y holds proportions, not classes, so the stratified scheme needs strata=")
    options = {"clusters": clusters, "strata": strata, "block_length": block_length}
    chosen = choose_scheme(scheme, **options)
    size = check_count("n_resamples", n_resamples)
    words = key_words(key)
    with inputs.entered(key) as mode:
        problem = inputs.problem(mode, check=True)
        resampler = make_resampler(words, mode.cast(problem.weights[0]), chosen, weight_kind, **options)
        experiment, fit, batch = Experiment.begin(problem, inputs.data, inputs.schema, resampler, mode, size)
        fits = experiment.fits_of(batch.solve(experiment.problem.start)) if batch else experiment.refit(0, size)
        return Bootstrap(fit, fits, experiment)


@takes_a_mesh
def jackknife(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
    clusters: Any = None,
    weight_kind: WeightKind = "prior",
    mesh: Mesh | None = None,
) -> Jackknife:
    """Fit `model`, then refit it without each row, or each cluster, in turn. The arguments are as for `bootstrap`.

    Example:
        >>> jaxreg.jackknife(jaxreg.Model(), X, y, clusters=school).se
    """
    inputs = prepare(model, X, y, weights, offset, exposure, missing, clusters=clusters)
    clusters = inputs.labels["clusters"]
    if isinstance(model.family, Quantile) and clusters is None:
        raise ValueError("the jackknife's errors are wrong for a quantile, however many rows there are; use bootstrap")
    with inputs.entered() as mode:
        problem = inputs.problem(mode, check=True)
        units = make_resampler(key_words(0), mode.cast(problem.weights[0]), "pairs", weight_kind, clusters)
        counts = units.counts
        experiment, fit, _ = Experiment.begin(problem, inputs.data, inputs.schema, units, mode, len(counts))
        # The first unit of each slot, and one that does not exist for an empty slot.
        firsts = mode.xp.where(counts > 0, mode.xp.cumsum(counts) - counts, counts.sum()).astype(np.int32)
        # The differences are small, and are then multiplied by their number.
        fits = experiment.leave_out(firsts, units.total, tiles.with_tolerance(problem, batch=False).tol)
        return Jackknife(fit, fits, mode.cast(counts), experiment)
