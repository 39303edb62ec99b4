"""Nine everyday jobs, whose first calls are timed. To run one: `job = JOBS["huber"]; job.ours(job.data(1))`.

Only NumPy is imported at the top, so that a timed call pays for whatever it imports late.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.data import simulated
from benchmarks.jobs import Job, Weights, with_ones

Answer = Sequence[np.ndarray]  # vectors, each judged against its own largest element
Run = Callable[[], Answer]

SAMPLE = 64  # of the fits of a peer's loop, which are also the ones that are checked
FORMULAS = [
    "y ~ x0",
    "y ~ x0 + x1",
    "y ~ x0 + x1 + x2",
    "y ~ x0 * x1 + x2",
    "y ~ x0 + x1 + C(region)",
    "y ~ x0 + I(x0 ** 2) + x1 + x2 + x3 + np.log(income)",
    "y ~ x0 + x1 + x2 + x3 + x4 + C(region)",
    "y ~ x0 * C(region) + x1 + x2",
    "y ~ (x0 + x1 + x2 + x3) ** 2 + x4",
    "y ~ x0 * C(region) + x1 * x2 + x3 + x4 + np.log(income)",
]


class Everyday(NamedTuple):
    title: str
    target: int  # for the peer's time over jaxreg's
    data: Callable[[float], Any]  # from a multiplier of the rows
    ours: Callable[[Any], Any]  # gives an `Answer`, or a bootstrap
    peer: Callable[[Any, Weights, float, str], Run]  # imports and prepares, given a tolerance and a solver
    library: str
    solvers: tuple[str, ...]
    fits: int = 0  # if the peer runs only a sample of them


def survey(scale: float) -> Any:
    import formulaic  # noqa: F401
    import pandas as pd

    job, rng = simulated("binomial", "single", n := round(1500 * scale), 5, 1, 0), np.random.default_rng(1)
    others = {"region": rng.choice(["east", "north", "south", "west"], n), "income": rng.lognormal(1, 0.5, n)}
    return pd.DataFrame(job.X).add_prefix("x").assign(y=job.y, **others)


def rare_dummies(scale: float) -> Job:
    """Each of two dummies has three rows of class 0, and a twentieth of the resamples miss all three."""
    job = simulated("binomial", "bootstrap", round(400 * scale), 8, 2000, 0)
    job.X[:, -2:] = 0
    job.X[:15, -2] = job.X[15:30, -1] = 1
    job.y[:30] = np.arange(30) % 15 >= 3
    return job


def unequal_groups(scale: float) -> Job:
    rng = np.random.default_rng(1)
    sizes = 20 + np.round(scale * rng.lognormal(3.5, 1, 4000)).astype(int)
    job = simulated("poisson", "single", sizes.sum(), 4, len(sizes), 0)
    return dataclasses.replace(job, extra=rng.permutation(np.repeat(np.arange(len(sizes)), sizes)))


def drawn(model: str, kind: Any, n: int, p: int, size: int = 1) -> Callable[[float], Job]:
    return lambda scale: simulated(model, kind, round(n * scale), p, size, 0)


def model_of(job: Job) -> Any:
    import jaxreg

    return jaxreg.Model(getattr(jaxreg, job.model.title())())


def formulas(frame: Any) -> Answer:
    import jaxreg

    models = [jaxreg.Model(jaxreg.Binomial(), features=jaxreg.Formula(text)) for text in FORMULAS]
    tables = [jaxreg.infer(model, frame) for model in models]
    return [np.sort(part) for table in tables for part in (table.fit.params, table.se)]  # parsers order terms apart


def infer(job: Job) -> Answer:
    import jaxreg

    table = jaxreg.infer(model_of(job), job.X, job.y)
    return table.fit.params, table.se


def bootstrap(job: Job) -> Any:
    import jaxreg

    return jaxreg.bootstrap(model_of(job), job.X, job.y, n_resamples=job.size)


def infer_groups(job: Job) -> Answer:
    import jaxreg

    tables = jaxreg.infer_groups(model_of(job), job.X, job.y, groups=job.extra)
    return [part for pair in zip(tables.fit.params[:SAMPLE], tables.se, strict=False) for part in pair]


def cross_validate(job: Job) -> Answer:
    import jaxreg

    model = jaxreg.Model(jaxreg.Binomial(), jaxreg.L2(1.0), standardize=False)  # the peer scales no fold
    folds = np.arange(len(job.y)) % 5
    alphas = 1 / (np.logspace(-4, 4, job.size) * (folds > 0).sum())
    return jaxreg.cross_validate(model, job.X, job.y, folds=folds, alphas=alphas).fold_scores


def fit_each(job: Job) -> Answer:
    import jaxreg

    model = model_of(job)
    return [jaxreg.fit(model, X, y).params for X, y in datasets(job)]


def datasets(job: Job) -> Any:
    return zip(job.X, job.y, strict=True) if job.X.ndim == 3 else [(job.X, job.y)]


def statsmodels_formulas(frame: Any, weights: Weights, tol: float, solver: str) -> Run:
    import statsmodels.formula.api as smf

    def run() -> Answer:
        results = [smf.logit(text, frame).fit(method=solver, tol=tol, disp=False) for text in FORMULAS]
        return [np.sort(part) for result in results for part in (result.params, result.bse)]

    return run


def statsmodels(job: Job, weights: Weights, tol: float, solver: str) -> Run:
    """It is not charged for the column of ones, nor for splitting the groups."""
    import statsmodels.api as sm

    errors = job.kind != "datasets"
    members = datasets(job)
    if job.extra is not None:
        members = [(job.X[job.extra == i], job.y[job.extra == i]) for i in range(SAMPLE)]
    members = [(with_ones(X), y) for X, y in members]

    def fit(X: np.ndarray, y: np.ndarray) -> Answer:
        if job.model == "gamma":
            model = sm.GLM(y, X, sm.families.Gamma(sm.families.links.Log()))
            result = model.fit(method=solver, tol=tol, tol_criterion="params")
        else:
            result = sm.Poisson(y, X, check_rank=False).fit(method=solver, tol=tol, disp=False, skip_hessian=not errors)
        return (result.params, result.bse) if errors else (result.params,)

    return lambda: [part for X, y in members for part in fit(X, y)]


def scikit_learn(job: Job, weights: Weights, tol: float, solver: str) -> Run:
    from benchmarks.contenders import general, studies

    if weights is not None:
        job = dataclasses.replace(job, size=len(weights))
    return (studies.logistic_cv if job.kind == "cv" else general.scikit_learn)(job, weights, tol, solver)


NEWTON = ("statsmodels", ("newton",))
LOGISTIC = (scikit_learn, "scikit-learn", ("newton-cholesky", "lbfgs"))
# fmt: off
JOBS = {
    "formulas": Everyday("Ten logistic formulas in turn, with errors, 1,500 rows", 1,
        survey, formulas, statsmodels_formulas, *NEWTON),
    "gamma": Everyday("One gamma fit with errors, 60,000 x 25", 2,
        drawn("gamma", "single", 60_000, 25), infer, statsmodels, "statsmodels", ("IRLS",)),
    "logistic": Everyday("2,000 logistic refits of 5,000 x 20", 5,
        drawn("binomial", "bootstrap", 5000, 20, 2000), bootstrap, *LOGISTIC, 2000),
    "separated": Everyday("2,000 logistic refits of 400 rows, a tenth of them separated", 2,
        rare_dummies, bootstrap, *LOGISTIC, 2000),
    "huber": Everyday("2,000 Huber refits of 2,000 x 10", 5,
        drawn("huber", "bootstrap", 2000, 10, 2000), bootstrap, scikit_learn, "scikit-learn", ("lbfgs",), 2000),
    "groups": Everyday("Poisson fits with errors in 4,000 unequal groups", 4,
        unequal_groups, infer_groups, statsmodels, *NEWTON, 4000),
    "cv": Everyday("Ridge-logistic cross-validation, 5,000 x 100", 2,
        drawn("ridge-logistic", "cv", 5000, 100, 10), cross_validate, *LOGISTIC),
    "large": Everyday("One logistic fit, 1,000,000 x 50", 2,
        drawn("binomial", "single", 1_000_000, 50), fit_each, *LOGISTIC),
    "loop": Everyday("A Python loop of 3,000 Poisson fits of 200 rows", 2,
        drawn("poisson", "datasets", 200, 5, 3000), fit_each, statsmodels, *NEWTON),
}
# fmt: on
