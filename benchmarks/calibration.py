"""How often each table's tests reject a true null at 5%; and on few samples, their power beside PyDESeq2's."""

import warnings

import numpy as np

import jaxreg
from benchmarks import data
from benchmarks.contenders.tables import deseq2_table
from jaxreg import Model
from jaxreg.tails import false_discovery_rates

GENES, CHANGED, FOLDS = 10_000, 1000, (2, 4)


def rate(pvalues: np.ndarray) -> str:
    return f"{(pvalues < 0.05).sum() / np.isfinite(pvalues).sum():.1%}"


def levels() -> None:
    print("| Job | Below 0.05 |\n| --- | --- |")
    for name, family in (("gaussian", jaxreg.Gaussian()), ("poisson", jaxreg.Poisson())):
        job = data.groups(name, 100, 5, 10_000)
        tables = jaxreg.infer_groups(Model(family), job.X, job.y, groups=job.extra)
        print(f"| groups, {name} | {rate(tables.pvalues[:, -1])} |")
    for n in (10, 20, 100):
        job = data.genes(n, 3, 20_000)
        tables = jaxreg.infer_many(Model(jaxreg.NegativeBinomial()), job.X, job.y, exposure=job.extra)
        print(f"| genes, {n} samples | {rate(tables.pvalues[:, -1])} |")
    for name, family in (("gaussian", jaxreg.Gaussian()), ("binomial", jaxreg.Binomial())):
        job = data.scan(name, 5000, 10, 20_000)
        for test in ("wald", "lr", "score")[: 1 if name == "gaussian" else 3]:
            hits = jaxreg.scan(Model(family), job.X, job.y, job.extra, test=test)
            print(f"| scan, {name}, {test} | {rate(hits.pvalues)} |")


def three_against_three() -> None:
    headings = "Null: below 0.05 | Discoveries" + "".join(f" | {by}-fold: power | True, false" for by in FOLDS)
    print(f"\n| Test | {headings} |\n" + "| --- " * 7 + "|")
    cells: dict[str, list[str]] = {}
    for by in (1, *FOLDS):
        job, found = data.genes(6, 1, GENES, CHANGED, by), {}
        for label, moderate in (("jaxreg", True), ("moderate=False", False)):
            options = {"exposure": job.extra, "reduced": [], "moderate": moderate}
            tables = jaxreg.infer_many(Model(jaxreg.NegativeBinomial()), job.X, job.y, **options)
            found |= {f"{label}, Wald": tables.pvalues[:, -1], f"{label}, likelihood ratio": tables.lr.pvalue}
        with warnings.catch_warnings(action="ignore"):
            found["PyDESeq2"] = deseq2_table(job.X, job.y).pvalue.to_numpy()
        for label, pvalues in found.items():
            true, false = (part.sum() for part in np.split(false_discovery_rates(pvalues) < 0.05, [CHANGED]))
            own = [rate(pvalues), f"{true + false}"] if by == 1 else [rate(pvalues[:CHANGED]), f"{true}, {false}"]
            cells.setdefault(label, []).extend(own)
    for label, own in cells.items():
        print(f"| {label} | {' | '.join(own)} |")


if __name__ == "__main__":
    levels()
    three_against_three()
