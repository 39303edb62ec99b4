"""The verbs `infer` and `diagnose`, which fit one model and report on it."""

from typing import Any

from jaxreg.execution import single
from jaxreg.fitting import implicit
from jaxreg.inputs.data import Missing, WeightKind
from jaxreg.inputs.keys import Labels
from jaxreg.inputs.mode import in_numpy_on_a_cpu
from jaxreg.inputs.prepare import prepare
from jaxreg.inputs.values import is_weighted
from jaxreg.models.families.base import GLM
from jaxreg.models.families.multinomial import Multinomial
from jaxreg.models.model import Model
from jaxreg.statistics.covariance import Kind
from jaxreg.statistics.diagnostics import Diagnostics
from jaxreg.statistics.inference import Inference
from jaxreg.statistics.likelihood import null_intercepts
from jaxreg.statistics.linearised import Linearised
from jaxreg.statistics.retesting import retested
from jaxreg.statistics.uncertainty import Dispersion, Method, refuse_penalties


@in_numpy_on_a_cpu
def infer(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    cov: Kind | None = None,
    clusters: Any = None,
    lags: int | None = None,
    dispersion: Dispersion = None,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
    weight_kind: WeightKind = "prior",
) -> Inference:
    """Fit `model`, with standard errors, tests and measures of fit. The data arguments and errors are those of `fit`.

    The only penalty allowed is `Firth()`, under which the tests are penalised likelihood ratios.

    Args:
        cov: "classical", "robust", "CR2", "newey-west", "HC0" to "HC3", or "cluster". None is classical for a
            distribution and robust for any other loss, unless one of the next two is given.
        clusters: (n,) labels of the rows that may depend on each other, or a list of such for several ways. Alone,
            they give CR2 errors.
        lags: How far apart rows may do so, for Newey and West's errors. None follows the data, and the tests then
            allow for a short or persistent series.
        dispersion: "pearson" estimates it, which makes a Poisson or binomial model a quasi one. A number fixes it.
        weight_kind: "frequency" if a weight is a number of repeats.

    Example:
        >>> table = jaxreg.infer(jaxreg.Model(jaxreg.Poisson()), X, y, clusters=schools)
        >>> table.pvalues, table.interval(0.9)
    """
    inputs = prepare(model, X, y, weights, offset, exposure, missing, clusters=clusters)
    refuse_penalties("infer", model, firth=True)
    method = Method.of(model, inputs.data, dispersion, weight_kind, cov, inputs.labels["clusters"], lags)
    with inputs.entered(method.covariance.arrays, blas_cells=inputs.data.X.size) as mode:
        problem = inputs.problem(mode)
        near = Linearised.of(problem, inputs.data, inputs.schema, mode, repeats=method.repeats)
        solve = implicit.solve if mode.traced else single.solve_one
        intercepts = null_intercepts(problem, near.fit, solve)
        figures = method.measure(near, intercepts, method.covariance.codes(problem.weights))
        corrected = None if problem.firth else retested(near, figures, method, "single")
        return method.report(near.fit, figures, corrected, weighted=is_weighted(problem.weights))


@in_numpy_on_a_cpu
def diagnose(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
) -> Diagnostics:
    """Fit a GLM, and check its rows, its columns and its assumptions. The arguments and errors are those of `fit`.

    Example:
        >>> report = jaxreg.diagnose(jaxreg.Model(), X, y)
        >>> report.cooks_distance.argmax(), report.checks["linearity"].pvalue
    """
    inputs = prepare(model, X, y, weights, offset, exposure, missing)
    refuse_penalties("diagnose", model)
    if not isinstance(model.family, GLM) or isinstance(model.family, Multinomial):
        raise ValueError(f"diagnose checks a distribution with one mean, which {model.family.label} is not")
    with inputs.entered(blas_cells=inputs.data.X.size) as mode:
        problem = inputs.problem(mode)
        near = Linearised.of(problem, inputs.data, inputs.schema, mode)
        return Diagnostics.of(near, problem.n_rows, Labels.of_rows(X))
