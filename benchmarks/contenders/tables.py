"""A table with a row for each model: of groups, of genes, and of a scan. Each row is an effect and its error."""

import contextlib
import os
from typing import Any

import numpy as np

from benchmarks.jobs import Job, Run, Weights, with_ones

KINDS = ("groups", "genes", "scan")
PROJECTED = 128  # candidates at a time, which is the fastest for NumPy


def with_jaxreg(job: Job) -> Run:
    import jaxreg

    families = {"gaussian": jaxreg.Gaussian, "binomial": jaxreg.Binomial, "poisson": jaxreg.Poisson}
    model = jaxreg.Model(families.get(job.model, jaxreg.NegativeBinomial)())
    last = f"x{job.X.shape[-1] - 1}"
    frame = _frame(job) if job.kind == "groups" else None

    def run() -> np.ndarray:
        if job.kind == "scan":
            effects = jaxreg.scan(model, job.X, job.y, job.extra)
        elif job.kind == "genes":
            effects = jaxreg.infer_many(model, job.X, job.y, exposure=job.extra).contrast(last)
        else:
            tables = jaxreg.infer_groups(model, frame, "y", groups="group")
            return _rows(tables.fit.coef[:, -1], tables.se[:, -1], tables.pvalues)
        return _rows(effects.coef, effects.se, effects.pvalues)

    return run


def reference(job: Job) -> np.ndarray:
    """By statsmodels; for genes, at jaxreg's thetas and dispersions, and without its outliers."""
    import statsmodels.api as sm

    if job.kind == "scan":
        return statsmodels(job, None, 1e-12)()
    if job.kind == "groups":
        return np.array(
            [_fit(job, job.design[job.extra == i], job.y[job.extra == i], 1e-12) for i in range(job.checked)]
        )
    import jaxreg

    tables = jaxreg.infer_many(jaxreg.Model(jaxreg.NegativeBinomial()), job.X, job.y, exposure=job.extra)

    def fit(i: int) -> tuple[float, float]:
        family = sm.families.NegativeBinomial(alpha=1 / tables.fit.theta[i])
        kept = ~tables.outliers[i]
        peer = sm.GLM(job.y[i, kept], job.design[kept], family, exposure=job.extra[kept])
        result = peer.fit(tol=1e-12, scale=tables.dispersion[i])
        return result.params[-1], result.bse[-1]

    return np.array([fit(i) for i in range(job.checked)])


def statsmodels(job: Job, weights: Weights, tol: float, *, arrays: bool = True) -> Run:
    """A groupby hands it each group's frame, as people do; or `arrays`, which it takes far faster."""
    if job.kind == "scan":
        columns = job.extra[:, : job.checked].T
        return lambda: np.array([_fit(job, np.column_stack([job.design, own]), job.y, tol) for own in columns])
    frame = _frame(job).assign(one=1.0).set_index("group")
    frame = frame[["y", "one", *frame.columns[: job.X.shape[1]]]]

    def each(rows: Any) -> tuple[float, float]:
        values = rows.to_numpy() if arrays else rows.iloc
        with contextlib.suppress(ValueError):  # on some separated groups
            if len(rows) > rows.shape[1]:
                return _fit(job, values[:, 1:], values[:, 0], tol)
        return np.nan, np.nan

    return lambda: np.array([each(rows) for _, rows in frame.groupby("group")])


def projection(job: Job, weights: Weights, tol: float) -> Run:
    from scipy.special import stdtr

    def run() -> np.ndarray:
        basis, df = np.linalg.qr(with_ones(job.X))[0], len(job.y) - job.X.shape[1] - 2
        residuals = job.y - basis @ (job.y @ basis)
        both, found = np.vstack([basis.T, residuals]), []
        for begin in range(0, min(job.size, 100 * PROJECTED), PROJECTED):
            own = job.extra[:, begin : begin + PROJECTED].astype(float)
            products = both @ own
            left = np.einsum("nb,nb->b", own, own) - np.square(products[:-1]).sum(0)
            coef = products[-1] / left
            se = np.sqrt((residuals @ residuals - coef * products[-1]) / df / left)
            found.append(_rows(coef, se, stdtr(df, -abs(coef / se))))
        return np.vstack(found)

    return run


def polars_ols(job: Job, weights: Weights, tol: float) -> Run:
    """It is spared the groups that are too small to have errors."""
    import polars as pl
    import polars_ols  # noqa: F401

    frame = pl.from_dict(_frame(job).to_dict("list")).filter(pl.len().over("group") > job.X.shape[1] + 1)
    fit = pl.col("y").least_squares.ols(*frame.columns[:-2], add_intercept=True, mode="statistics", solve_method="chol")

    def run() -> np.ndarray:
        table = frame.group_by("group").agg(fit).sort("group").unnest("statistics")
        return table.select(pl.col("coefficients", "standard_errors").list.get(-2)).to_numpy()

    return run


def pydeseq2(job: Job, weights: Weights, tol: float) -> Run:
    return lambda: np.log(2) * deseq2_table(job.X, job.y)[["log2FoldChange", "lfcSE"]].to_numpy()


def deseq2_table(X: np.ndarray, counts: np.ndarray) -> Any:
    """For the last column, without the optional refits and filters."""
    import pandas as pd
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    design = pd.DataFrame(with_ones(X)).add_prefix("x")
    options = {"n_cpus": os.cpu_count(), "quiet": True}
    design.index = design.index.astype(str)
    counts = pd.DataFrame(counts.T, design.index).add_prefix("g")
    data = DeseqDataSet(counts=counts, metadata=design, design=design, refit_cooks=False, **options)
    data.deseq2()
    tests = DeseqStats(data, np.eye(design.shape[1])[-1], cooks_filter=False, independent_filter=False, **options)
    tests.summary()
    return tests.results_df


def _frame(job: Job) -> Any:
    import pandas as pd

    return pd.DataFrame(job.X).add_prefix("x").assign(y=job.y, group=job.extra)


def _fit(job: Job, design: np.ndarray, y: np.ndarray, tol: float) -> tuple[float, float]:
    import statsmodels.api as sm

    if job.model == "gaussian":
        fit = sm.OLS(y, design).fit(method="qr" if job.kind == "scan" else "pinv")
    elif job.model == "binomial":
        fit = sm.Logit(y, design).fit(disp=0, tol=tol)
    else:
        fit = sm.GLM(y, design, sm.families.Poisson()).fit(tol=tol)
    return _rows(np.asarray(fit.params)[-1:], np.asarray(fit.bse)[-1:], fit.pvalues)[0]


def _rows(coef: np.ndarray, se: np.ndarray, pvalues: np.ndarray) -> np.ndarray:
    """Everyone is asked for p-values too, since some compute them only on demand."""
    return np.column_stack([coef, se])
