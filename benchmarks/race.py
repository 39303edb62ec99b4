"""One workload, timed for every contender in turn, each in its own process."""

import contextlib
import multiprocessing
import os
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from benchmarks import contenders
from benchmarks.contenders import CONTENDERS, LOOPED_MEMBERS, Weights
from benchmarks.workloads import WORKLOADS, Job

ACCURACY = 1e-6
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")

_worker: dict[str, Any] = {}


class Result(NamedTuple):
    per_fit: float  # seconds
    error: float
    first_call: float  # seconds more than a warm call
    memory: float  # bytes at the peak, beyond the inputs


def race(name: str, variant: str, repeats: int) -> tuple[str, dict[str, Result]]:
    """The job's shape, and each contender's result."""
    with _process(single_threaded=False) as process:
        shape, weights, expected = process.submit(_expect, name, variant).result()
    names = ["jaxreg", *WORKLOADS[name].peers, *([] if WORKLOADS[name].alpha else ["NumPy loop"])]
    with contextlib.ExitStack() as stack:
        processes, entries = {}, {}
        for who in names:
            processes[who] = stack.enter_context(_process(single_threaded=CONTENDERS[who].looped))
            entries[who] = processes[who].submit(_enter, name, variant, who, weights, expected).result()
        times: dict[str, list[float]] = {who: [] for who in names}
        for _ in range(repeats):
            for who in names:
                time.sleep(0.1)  # for the last contender's threads to stop spinning
                times[who].append(processes[who].submit(_time).result())
        results = {}
        for who, (count, error, first) in entries.items():
            warm, cores = statistics.median(times[who]), os.cpu_count() if CONTENDERS[who].looped else 1
            results[who] = Result(warm / count / cores, error, first - warm, processes[who].submit(_growth).result())
    return shape, results


def _process(*, single_threaded: bool) -> ProcessPoolExecutor:
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", *THREAD_VARIABLES):
        os.environ.pop(variable, None)
    if single_threaded:
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _expect(name: str, variant: str) -> tuple[str, Weights, np.ndarray]:
    """The resamples that jaxreg will draw, so that all are checked on the same ones, and tight answers."""
    import jaxreg

    job, weights = WORKLOADS[name].job(variant), None
    if job.is_bootstrap:
        boot = jaxreg.bootstrap(jaxreg.Model(), job.X[:, :0], job.y, n_resamples=LOOPED_MEMBERS, key=0)
        weights = boot.resample_weights(np.arange(LOOPED_MEMBERS))
    return job.shape, weights, contenders.reference(job, weights)


def _enter(name: str, variant: str, who: str, weights: Weights, expected: np.ndarray) -> tuple[int, float, float]:
    """Warm up at the loosest accurate tolerance. Returns the number of fits, their error and the first call's time."""
    job = WORKLOADS[name].job(variant)
    for tol in CONTENDERS[who].tolerances:
        _worker.update(run=CONTENDERS[who].build(job, weights, tol), before=_peak_memory())
        began = time.perf_counter()
        coef = _worker["run"]()
        first, error = time.perf_counter() - began, _error(job, coef, expected)
        if error <= ACCURACY:
            break
    return len(coef), error, first


def _error(job: Job, coef: np.ndarray, expected: np.ndarray) -> float:
    """The worst member's, relative to its largest standardised slope. A member that failed makes it NaN."""
    X = job.X[: len(expected)] if job.X.ndim == 3 else job.X[None]
    gap = coef[: len(expected)] - expected
    gap = np.column_stack([(gap * contenders.with_ones(X.mean(1))).sum(1), gap[:, 1:] * X.std(1)])
    error = (np.abs(gap).max(1) / np.abs(expected[:, 1:] * X.std(1)).max(1)).max()
    return float(error) if np.isfinite(coef).all() else np.nan


def _time() -> float:
    began = time.perf_counter()
    _worker["run"]()
    return time.perf_counter() - began


def _peak_memory() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _growth() -> int:
    return _peak_memory() - _worker["before"]
