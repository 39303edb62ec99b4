"""The survey's cases: every model, verb and interface, on small, large and awkward data."""

from pathlib import Path
from typing import NamedTuple

from benchmarks import data
from benchmarks.jobs import Job, Kind
from benchmarks.workloads import ALPHAS, LOGISTIC_CV_PEERS, PATH_PEERS

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"
GLM_PEERS = ("scikit-learn", "scikit-learn L-BFGS", "rustystats", "statsmodels")
MODELS = {  # with their peers
    "gaussian": ("scikit-learn", "statsmodels"),
    "binomial": GLM_PEERS,
    "poisson": GLM_PEERS,
    "ridge": ("scikit-learn",),
    "lasso": ("scikit-learn", "skglm"),
    "elastic-net": ("scikit-learn",),
    "ridge-logistic": GLM_PEERS[:2],
    "lasso-logistic": ("skglm",),
    "group-lasso": ("skglm",),
    "nnls": ("SciPy", "scikit-learn"),
    "firth": ("firthmodels",),
    **dict.fromkeys(("gamma", "inverse-gaussian", "tweedie", "multinomial"), ("scikit-learn", "rustystats")),
    "negative-binomial": ("rustystats", "statsmodels"),
    "quantile": ("pyqreg", "statsmodels"),
    "huber": ("scikit-learn",),
}


class Case(NamedTuple):
    kind: Kind
    model: str
    rows: int = 0  # or none, for a reference case
    columns: int = 0
    size: int = 1
    trait: str = ""  # of simulated data, or the name of a reference case
    interface: str = "NumPy"

    @property
    def name(self) -> str:
        return ", ".join(
            filter(None, (self.kind, self.model, self.trait, self.interface * (self.interface != "NumPy")))
        )

    @property
    def peers(self) -> tuple[str, ...]:
        if self.interface == "sklearn":
            return GLM_PEERS[: 2 if self.model in ("binomial", "ridge-logistic", "poisson") else 1]
        if self.kind == "cv":
            return ("LassoCV", "LassoCV, 2 jobs") if self.model == "lasso" else LOGISTIC_CV_PEERS
        if self.kind in ("responses", "datasets") and self.model in ("binomial", "poisson") and self.size >= 1000:
            return (*MODELS[self.model], "glmax")
        return {
            "path": PATH_PEERS,
            "sweep": ("scikit-learn pipeline",),
            **dict.fromkeys(("infer", "diagnose"), ("statsmodels results",)),
            **dict.fromkeys(("groups", "scan"), ("statsmodels loop",)),
        }.get(self.kind) or MODELS[self.model]

    def job(self) -> Job:
        alpha = ALPHAS.get(self.model, 0.0)
        if not self.rows:
            return data.from_reference(REFERENCE / f"{self.trait}.json", self.model, self.kind, self.size, alpha)
        return data.simulated(self.model, self.kind, self.rows, self.columns, self.size, alpha, self.trait)


COMMON = ("gaussian", "binomial", "poisson", "lasso")
REAL = {
    "nist_longley": "gaussian",
    "birthwt_logit": "binomial",
    "biochemists_poisson_ridge": "poisson",
    "cpus_gamma_log": "gamma",
    "trees_inverse_gaussian_log": "inverse-gaussian",
    "fringe_tweedie": "tweedie",
    "quine_negative_binomial": "negative-binomial",
    "engel_quantile_90": "quantile",
    "stackloss_huber": "huber",
    "hitters_lasso": "lasso",
    "brca_logit_ridge_raw": "ridge-logistic",
}
AWKWARD = [(model, trait) for trait in ("collinear", "dummies") for model in (*COMMON, "quantile")]
AWKWARD += [(model, "1% positive") for model in ("binomial", "ridge-logistic")]

SURVEY = {
    "small": [Case("single", model, 30, 2) for model in MODELS],
    "medium": [Case("single", model, 3300, 37) for model in MODELS],
    "long": [Case("single", model, 1_000_000, 12) for model in MODELS],
    "wide": [Case("single", model, 6000, 500) for model in (*COMMON, "ridge", "ridge-logistic", "nnls", "huber")]
    + [
        Case("single", model, 200, 500)
        for model in ("ridge", "lasso", "elastic-net", "ridge-logistic", "lasso-logistic")
    ],
    "awkward": [
        Case(kind, model, 7000, 14, size, trait)
        for kind, size in (("single", 1), ("bootstrap", 700))
        for model, trait in AWKWARD
    ],
    "real": [
        Case(kind, model, size=size, trait=name)
        for kind, size in (("single", 1), ("bootstrap", 1000))
        for name, model in REAL.items()
    ]
    + [Case(kind, "lasso", size=100, trait="hitters_lasso") for kind in ("path", "cv")],
    "batches": [Case("bootstrap", model, 700, 7, 700) for model in MODELS]
    + [
        Case(kind, model, *shape)
        for model in ("gaussian", "poisson")
        for kind in ("bootstrap", "responses", "datasets")
        for shape in ((30, 2, 10), (30, 2, 100_000))
    ]
    + [
        Case("bootstrap", model, *shape)
        for model in ("gaussian", "binomial", "lasso")
        for shape in ((1_000_000, 12, 10), (6000, 500, 10))
    ]
    + [Case("jackknife", model, 900, 7, 900) for model in ("gaussian", "binomial")],
    "verbs": [
        Case(kind, model, *shape)
        for kind in ("infer", "diagnose")
        for model in ("gaussian", "poisson")
        for shape in ((30, 2), (6000, 500))
    ]
    + [
        Case(kind, "lasso", *shape, 100)
        for kind in ("path", "cv")
        for shape in ((30, 2), (300, 40), (200, 500), (300_000, 12))
    ]
    + [Case("path", "lasso", 2000, 100, 100, "collinear"), Case("cv", "lasso", 2000, 100, 100, "collinear")]
    + [Case("cv", "binomial", *shape, 10) for shape in ((30, 2), (1300, 23), (100_000, 12))]
    + [Case("scan", model, *shape) for model in ("gaussian", "binomial") for shape in ((30, 2, 10), (1300, 4, 23_000))]
    + [Case("groups", model, 40, 2, 700) for model in ("gaussian", "poisson")]
    + [Case("sweep", "gaussian", 73, 1, size) for size in (300, 24_000)],
    "interfaces": [
        Case(kind, model, *shape, interface=interface)
        for interface in ("JAX", "jit", "pandas", "polars")
        for kind, model, *shape in (
            ("single", "gaussian", 30, 2, 1),
            ("single", "binomial", 3300, 37, 1),
            ("single", "poisson", 1_000_000, 12, 1),
            ("bootstrap", "binomial", 700, 7, 700),
        )
    ]
    + [
        Case(kind, "poisson", 130, 5, size, interface="vmap")
        for kind in ("responses", "datasets")
        for size in (10, 7000)
    ]
    + [
        Case("single", model, *shape, interface="sklearn")
        for model in ("gaussian", "ridge", "lasso", "ridge-logistic", "poisson", "huber")
        for shape in ((30, 2), (3300, 37))
    ],
}
