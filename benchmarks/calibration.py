"""How often each table's tests reject a true null at 5%; and on few samples, their power beside PyDESeq2's."""

import warnings

import numpy as np

import jaxreg
from benchmarks import data
from benchmarks.contenders.tables import deseq2_table
from jaxreg import Model
from jaxreg.tails import false_discovery_rates

GENES, CHANGED = 10_000, 1000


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
    print("\n| Test | Null: below 0.05 | Null: discoveries | Power at 0.05 | True discoveries | False |")
    print("| --- " * 6 + "|")
    found: dict[str, list[np.ndarray]] = {}
    for changed in (0, CHANGED):
        job = data.genes(6, 1, GENES, changed)
        for label, moderate in (("jaxreg", True), ("moderate=False", False)):
            options = {"exposure": job.extra, "reduced": [], "moderate": moderate}
            tables = jaxreg.infer_many(Model(jaxreg.NegativeBinomial()), job.X, job.y, **options)
            found.setdefault(f"{label}, Wald", []).append(tables.pvalues[:, -1])
            found.setdefault(f"{label}, likelihood ratio", []).append(tables.lr.pvalue)
        with warnings.catch_warnings(action="ignore"):
            found.setdefault("PyDESeq2", []).append(deseq2_table(job.X, job.y).pvalue.to_numpy())
    for label, (null, mixed) in found.items():
        false, (true, others) = (
            (false_discovery_rates(null) < 0.05).sum(),
            np.split(false_discovery_rates(mixed) < 0.05, [CHANGED]),
        )
        power = (mixed[:CHANGED] < 0.05).mean()
        print(f"| {label} | {rate(null)} | {false} | {power:.1%} | {true.sum()} | {others.sum()} |")


if __name__ == "__main__":
    levels()
    three_against_three()
