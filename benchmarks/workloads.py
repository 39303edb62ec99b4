"""The workloads, their peers and targets, and their variants."""

import dataclasses
import os

from benchmarks import data
from benchmarks.jobs import WHOLE, Job, Kind

LARGEST_DATA = 4e9  # bytes
ALPHAS = dict.fromkeys(("lasso", "group-lasso", "elastic-net", "ridge"), 0.05) | dict.fromkeys(
    ("ridge-logistic", "lasso-logistic"), 0.01
)
VARIANTS = {
    "standard": "as listed",
    "tenth": "a tenth of the fits, or of the rows for a single fit",
    "tenfold": "ten times the fits, or the rows for a single fit",
    "short": "a batch with fewer rows",
    "long": "a batch with ten times the rows and a quarter of the fits",
    "real": "the RAND health data",
}


@dataclasses.dataclass(frozen=True)
class Workload:
    model: str
    kind: Kind
    rows: int
    columns: int
    size: int
    peers: tuple[str, ...]
    target: float | None = None

    @property
    def alpha(self) -> float:
        return ALPHAS.get(self.model, 0.0)

    def has(self, variant: str) -> bool:
        if self.kind == "gradient" and variant in ("real", "tenfold"):
            return False
        if self.kind in ("sweep", "path", "groups", "genes", "scan") and variant == "real":
            return False
        if self.kind in WHOLE and variant in ("short", "long"):  # they would repeat tenth and tenfold
            return False
        n, size = self._scaled(variant)
        numbers = n * (self.columns * (size if self.kind == "datasets" else 1) + 1)
        return 8 * numbers + n * size * (self.kind == "scan") <= LARGEST_DATA

    def job(self, variant: str) -> Job:
        if variant == "real":
            return data.real(self.model, self.kind, self.size, self.alpha)
        n, size = self._scaled(variant)
        return data.simulated(self.model, self.kind, n, self.columns, size, self.alpha)

    def _scaled(self, variant: str) -> tuple[int, int]:
        """The variant's rows and fits."""
        factors = {
            "tenth": (1, 0.1),
            "tenfold": (1, 10),
            "short": (0.1 if self.rows >= 2000 else 0.3, 1),
            "long": (10, 0.25),
        }
        rows, size = factors.get(variant, (1, 1))
        if self.kind in WHOLE:
            return round(self.rows * size), self.size
        return round(self.rows * rows), round(self.size * size)


GLM_PEERS = ("scikit-learn", "glmax", "rustystats")
LARGE_PEERS = ("scikit-learn", "scikit-learn L-BFGS")
SMALL_PEERS = ("rustystats", "rustystats API", "statsmodels", "scikit-learn")
PATH_PEERS = ("lasso_path", *(["adelie"] if "ADELIE_PATH" in os.environ else []))
LOGISTIC_CV_PEERS = ("LogisticRegressionCV", "LogisticRegressionCV, 2 jobs", "LogisticRegressionCV L-BFGS")

TARGETS = {
    "boot-logistic": Workload("binomial", "bootstrap", 5000, 20, 2000, GLM_PEERS, target=30),
    "many-responses": Workload("poisson", "responses", 500, 10, 20_000, GLM_PEERS, target=20),
    "many-datasets": Workload("poisson", "datasets", 200, 8, 20_000, GLM_PEERS, target=4),
    "boot-ols": Workload("gaussian", "bootstrap", 2000, 10, 10_000, ("scikit-learn", "statsmodels"), target=40),
    "boot-lasso": Workload("lasso", "bootstrap", 1000, 100, 1000, ("scikit-learn",), target=6),
    "boot-quantile": Workload("quantile", "bootstrap", 2000, 10, 500, ("pyqreg", "statsmodels"), target=5),
    "boot-huber": Workload("huber", "bootstrap", 2000, 10, 2000, ("scikit-learn",), target=30),
    "bias-variance": Workload("gaussian", "sweep", 40, 1, 120_000, ("scikit-learn pipeline",), target=100),
    "wide-path": Workload("lasso", "path", 500, 5000, 100, PATH_PEERS, target=2),
    "cv-lasso": Workload("lasso", "cv", 5000, 100, 100, ("LassoCV", "LassoCV, 2 jobs"), target=5),
    "cv-logistic": Workload("binomial", "cv", 5000, 100, 10, LOGISTIC_CV_PEERS, target=5),
    "gradient": Workload("ridge-logistic", "gradient", 5000, 20, 512, ("jaxopt", "optimistix"), target=10),
    "one-large": Workload("binomial", "single", 1_000_000, 50, 1, LARGE_PEERS, target=2.5),
    "one-small": Workload("poisson", "single", 200, 8, 1, SMALL_PEERS, target=2),
}
TABLES = {
    "groups-ols": Workload("gaussian", "groups", 100, 5, 10_000, ("statsmodels groupby",), target=20),
    "groups-ols-arrays": Workload("gaussian", "groups", 100, 5, 10_000, ("statsmodels loop",), target=20),
    "groups-ols-polars": Workload("gaussian", "groups", 100, 5, 10_000, ("polars-ols",), target=1),
    "groups-poisson": Workload("poisson", "groups", 100, 5, 10_000, ("statsmodels groupby",), target=20),
    "groups-poisson-arrays": Workload("poisson", "groups", 100, 5, 10_000, ("statsmodels loop",), target=20),
    "genes": Workload("negative-binomial", "genes", 100, 3, 20_000, ("PyDESeq2",), target=20),
    "scan-ols": Workload("gaussian", "scan", 5000, 10, 100_000, ("statsmodels loop",), target=100),
    "scan-ols-numpy": Workload("gaussian", "scan", 5000, 10, 100_000, ("NumPy projection",), target=2),
    "scan-logistic": Workload("binomial", "scan", 5000, 10, 100_000, ("statsmodels loop",), target=30),
}
WORKLOADS = TARGETS | TABLES
GROUPS = {"targets": TARGETS, "tables": TABLES}
