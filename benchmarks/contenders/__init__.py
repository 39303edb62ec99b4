"""Each library's way of doing a job. Imports are local, since every contender has a process to itself.

A contender is built from the job, the resample weights of its checked members (None unless it is a bootstrap) and
a tolerance. It returns a function that gives coefficients, intercept first, for the members that it fits.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.contenders import by_hand, general, gradients, ours, specialists, studies, tables
from benchmarks.jobs import Job, Run, Weights

TOLERANCES = tuple(10.0**-digits for digits in range(2, 15))


class Contender(NamedTuple):
    build: Callable[[Job, Weights, float], Run]
    looped: bool = True  # fits one member at a time, on as many threads as the environment allows
    tolerances: tuple[float, ...] = TOLERANCES  # the loosest that is accurate enough gets timed


CONTENDERS = {
    "jaxreg": Contender(ours.defaults, looped=False, tolerances=(0.0,)),
    "scikit-learn": Contender(general.scikit_learn),
    "scikit-learn L-BFGS": Contender(functools.partial(general.scikit_learn, solver="lbfgs")),
    "statsmodels": Contender(general.statsmodels),
    "rustystats": Contender(general.rustystats),
    "rustystats API": Contender(general.rustystats_api),
    "glmax": Contender(general.glmax, looped=False),
    "pyqreg": Contender(specialists.pyqreg),
    "firthmodels": Contender(specialists.firthmodels),
    "SciPy": Contender(specialists.scipy_nnls, tolerances=(0.0,)),
    "skglm": Contender(specialists.skglm),
    "jaxopt": Contender(gradients.jaxopt, looped=False, tolerances=TOLERANCES[2:10:2]),
    "optimistix": Contender(gradients.optimistix, looped=False, tolerances=TOLERANCES[2:10:2]),
    "scikit-learn pipeline": Contender(studies.pipeline, tolerances=(0.0,)),
    "statsmodels results": Contender(studies.statsmodels, tolerances=(1e-4, 1e-8, 1e-12)),
    "lasso_path": Contender(studies.lasso_path, tolerances=TOLERANCES[2:10]),
    "adelie": Contender(studies.adelie, tolerances=tuple(10.0**-digits for digits in range(12, 24))),
    "LassoCV": Contender(studies.lasso_cv),
    "LassoCV, 2 jobs": Contender(functools.partial(studies.lasso_cv, n_jobs=2)),
    "LogisticRegressionCV": Contender(studies.logistic_cv),
    "LogisticRegressionCV, 2 jobs": Contender(functools.partial(studies.logistic_cv, n_jobs=2)),
    "LogisticRegressionCV L-BFGS": Contender(functools.partial(studies.logistic_cv, solver="lbfgs")),
    "statsmodels loop": Contender(tables.statsmodels, tolerances=(1e-8,)),
    "statsmodels groupby": Contender(functools.partial(tables.statsmodels, arrays=False), tolerances=(1e-8,)),
    "polars-ols": Contender(tables.polars_ols, looped=False, tolerances=(0.0,)),
    "PyDESeq2": Contender(tables.pydeseq2, looped=False, tolerances=(0.0,)),
    "NumPy projection": Contender(tables.projection, tolerances=(0.0,)),
    "NumPy loop": Contender(by_hand.newton),
}
