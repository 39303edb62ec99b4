"""The inference of a batch that has been fitted, a tile at a time."""

from jaxreg.arrays import Array
from jaxreg.fitting.layouts import Layout
from jaxreg.fitting.result import Fit
from jaxreg.inputs.values import is_weighted
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.sample import Sample
from jaxreg.statistics.inference import Inference
from jaxreg.statistics.likelihood import null_intercepts
from jaxreg.statistics.linearised import Linearised
from jaxreg.statistics.uncertainty import Figures, Method


def tabulate(fit: Fit, problem: Problem, layout: Layout, method: Method, *, null: bool = True) -> Inference:
    """Without `null`, no null model is fitted, and its deviance is NaN."""
    xp, clusters = layout.route.xp, method.covariance.codes(problem.weights)
    intercepts = xp.full((layout.size, fit.family.n_predictors), xp.nan, problem.dtype)
    intercepts = null_intercepts(problem, fit, layout.solve, padded=layout.route.on_host) if null else intercepts

    def measure(tile: Problem, members: Array) -> Figures:
        near = Linearised.at(fit[members], Sample.of(tile, repeats=method.repeats, tile=True))
        codes = None if clusters is None else layout.rows_of(clusters, members, tile.n_rows)
        return method.measure(near, None if intercepts is None else intercepts[members], codes)

    return method.report(fit, layout.map(measure, problem), weighted=is_weighted(problem.weights))
