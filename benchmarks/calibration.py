"""How often each table's tests reject a true null, and how often a false one.

The genes are compared with edgeR, which needs `Rscript` and Debian's r-bioc-edger. Name some of `levels`, `rare`,
`genes` and `low` to run only those.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxreg
from benchmarks import data
from jaxreg import Model
from jaxreg.distributions import false_discovery_rates

GENES, CHANGED = 10_000, 1000
PEOPLE, CASES, VARIANTS, CAUSAL = 5050, 60, 10_000, 500
EDGER = """
suppressMessages(library(edgeR))
counts <- as.matrix(read.table("counts")); samples <- as.matrix(read.table("samples"))
design <- cbind(1, samples[, -1])
genes <- estimateDisp(DGEList(counts, lib.size = samples[, 1] * mean(colSums(counts))), design)
cat(glmQLFTest(glmQLFit(genes, design, robust = TRUE))$table$PValue)
"""


def rate(pvalues: np.ndarray, level: float = 0.05) -> str:
    return f"{(pvalues < level).sum() / np.isfinite(pvalues).sum():.{1 if level > 0.01 else 2}%}"


def heading(*titles: str) -> None:
    print(f"\n| {' | '.join(titles)} |\n" + "| --- " * len(titles) + "|")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def levels() -> None:
    heading("Job", "Below 0.05")
    for name, family in (("gaussian", jaxreg.Gaussian()), ("poisson", jaxreg.Poisson())):
        job = data.groups(name, 100, 5, 10_000)
        row(f"groups, {name}", rate(jaxreg.infer_groups(Model(family), job.X, job.y, groups=job.extra).pvalues[:, -1]))
    for n in (10, 100):
        job = data.genes(n, 3, 20_000)
        tables = jaxreg.infer_many(Model(jaxreg.NegativeBinomial()), job.X, job.y, exposure=job.extra)
        row(f"genes, {n} samples", rate(tables.pvalues[:, -1]))
    for name, family in (("gaussian", jaxreg.Gaussian()), ("binomial", jaxreg.Binomial())):
        job = data.scan(name, 5000, 10, 20_000)
        for test in ("saddlepoint", "score")[: 1 if name == "gaussian" else 2]:
            row(f"scan, {name}, {test}", rate(jaxreg.scan(Model(family), job.X, job.y, job.extra, test=test).pvalues))


def variants(rng: np.random.Generator, carriers: int, size: int, odds: np.ndarray) -> np.ndarray:
    """Draw about so many carriers for each variant, in proportion to each person's `odds`."""
    counts = np.maximum(rng.poisson(carriers, size), 1) if carriers > 1 else np.ones(size, int)
    doses = np.zeros((PEOPLE, size), np.int8)
    np.add.at(doses, (rng.choice(PEOPLE, counts.sum(), p=odds / odds.sum()), np.arange(size).repeat(counts)), 1)
    return doses


def rare() -> None:
    """Causal variants are twenty times as common among the cases, or among the top 2% of a continuous response."""
    rng = np.random.default_rng(0)
    X, ill = rng.normal(size=(PEOPLE, 2)), 1.0 * (np.arange(PEOPLE) < CASES)
    logistic, counts, linear = Model(jaxreg.Binomial()), Model(jaxreg.Poisson()), Model()
    firth = Model(jaxreg.Binomial(), jaxreg.Firth())
    designs = {
        "60 cases, 10 carriers": (logistic, ill, 10),
        "60 cases, 100 carriers": (logistic, ill, 100),
        "10% cases, 1 carrier": (logistic, 1.0 * (rng.logistic(size=PEOPLE) < X[:, 0] - 2.5), 1),
        "Poisson of mean 0.02, 10 carriers": (counts, rng.poisson(0.02 * np.exp(X[:, 0] / 2)), 10),
        "Lognormal errors, 10 carriers": (linear, X[:, 0] + rng.lognormal(size=PEOPLE), 10),
        "Student's errors on 3 df, 10 carriers": (linear, rng.standard_t(3, PEOPLE), 10),
    }
    heading("Design", "Test", "No p-value", "Below 0.05", "Below 0.001", "Discoveries", "Power at 0.001")
    for place, (name, (model, y, carriers)) in enumerate(designs.items()):
        odds = np.where(y > (np.quantile(y, 0.98) if model is linear else 0), 20.0, 1.0)
        doses = np.hstack([variants(rng, carriers, VARIANTS, np.ones(PEOPLE)), variants(rng, carriers, CAUSAL, odds)])
        tests = {"default": (model, None), "wald": (model, "wald")}
        for label, (own, test) in (
            tests | ({} if place else {"score": (model, "score"), "Firth": (firth, None)})
        ).items():
            hits = jaxreg.scan(own, X, y, doses, test=test)
            null, found = hits[:VARIANTS], np.nan_to_num(hits.pvalues[VARIANTS:], nan=1)
            pvalues = np.nan_to_num(null.pvalues, nan=1)
            figures = np.isnan(null.pvalues).sum(), rate(pvalues), rate(pvalues, 0.001), (null.qvalues < 0.05).sum()
            row(name, label, *figures, f"{(found < 0.001).mean():.0%}")


def edger(X: np.ndarray, counts: np.ndarray, depth: np.ndarray) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(Path(folder, "counts"), counts, "%d")
        np.savetxt(Path(folder, "samples"), np.column_stack([depth, X]))
        done = subprocess.run(["Rscript", "-e", EDGER], cwd=folder, capture_output=True, text=True, check=True)
    return np.array(done.stdout.split(), float)


def genes() -> None:
    """In 5% of the null genes, one count is multiplied by `wild`."""
    heading("Samples", "Change", "Wild counts", "Null: below 0.05", "`qvalues`", "`lr.qvalue`", "edgeR")
    for size, cases in (
        (3, ((2, 1), (3, 1), (4, 1), (4, 100), (4, 10), (4, 0))),
        (10, ((2, 1), (2, 100), (2, 10), (4, 100))),
    ):
        for fold, wild in cases:
            job, rng = data.genes(2 * size, 1, GENES, CHANGED, fold), np.random.default_rng(1)
            hit = CHANGED + np.flatnonzero(rng.random(GENES - CHANGED) < 0.05)
            job.y[hit, rng.integers(2 * size, size=len(hit))] *= wild
            tables = jaxreg.infer_many(Model(jaxreg.NegativeBinomial()), job.X, job.y, exposure=job.extra, reduced=[])
            rates = tables.qvalues[:, -1], tables.lr.qvalue, false_discovery_rates(edger(job.X, job.y, job.extra))
            found = (f"{(own[:CHANGED] < 0.05).sum()}, {(own[CHANGED:] < 0.05).sum()}" for own in rates)
            kind = "none" if wild == 1 else f"times {wild}"
            row(f"{size} against {size}", f"{fold}-fold", kind, rate(tables.pvalues[CHANGED:, -1]), *found)


def low() -> None:
    """Sum the discoveries of eight studies of 3 against 3, whose median mean is 12."""
    names = "jaxreg", "jaxreg's p-values, unweighted", "edgeR", "edgeR's p-values, with jaxreg's weights"
    found, tails = np.zeros((len(names), GENES), int), []
    for seed in range(8):
        job = data.genes(6, 1, GENES, CHANGED, 4, level=2.5, seed=seed)
        tables = jaxreg.infer_many(Model(jaxreg.NegativeBinomial()), job.X, job.y, exposure=job.extra)
        ours, theirs, weights = tables.pvalues[:, -1], edger(job.X, job.y, job.extra), tables.q_weights
        others = map(false_discovery_rates, (ours, theirs, theirs * weights.mean() / weights))
        found += np.array([tables.qvalues[:, -1], *others]) < 0.05
        tails.append(np.array([ours, ours, theirs, theirs])[:, CHANGED:][:, job.y[CHANGED:].mean(1) >= 10])
    heading("Library", "True", "False", "Nulls of mean 10 or more: below 0.002")
    for name, own, nulls in zip(names, found, np.hstack(tails), strict=True):
        row(name, own[:CHANGED].sum(), own[CHANGED:].sum(), rate(nulls, 0.002))


if __name__ == "__main__":
    for study in (levels, rare, genes, low):
        if study.__name__ in sys.argv[1:] or not sys.argv[1:]:
            study()
