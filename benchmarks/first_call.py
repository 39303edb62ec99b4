"""Time to answer: the first call of a new process, after its imports, against a peer's whole job.

Run `python -m benchmarks.first_call [names]`; the jobs are in `first_jobs.py`. Each timed process imports this module
again, so whatever needs SciPy is imported where it is used.
"""

import argparse
import dataclasses
import functools
import os
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.first_jobs import JOBS, SAMPLE, Answer
from benchmarks.jobs import Weights

TOLERANCES = [10.0**-digits for digits in range(2, 13)]


def timed(call: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - began, result


def in_a_new_process(call: Callable[..., Any], *arguments: Any, single_threaded: bool = False) -> Any:
    from benchmarks.race import process

    with process(single_threaded=single_threaded) as own:
        return own.submit(call, *arguments).result()


def time_ours(name: str, scale: float, steady: bool) -> tuple[float, float, Answer, Weights]:
    """Time the first call and one in the steady state, and return the first's answer with any resamples too."""
    import pandas  # noqa: F401

    import jaxreg

    job = JOBS[name]
    data = job.data(scale)
    first, result = timed(job.ours, data)
    with jaxreg.engine("xla"):  # as enough repeats would choose
        second = min(timed(job.ours, data)[0] for _ in range(3)) if steady else np.nan
    if isinstance(result, jaxreg.Bootstrap):
        return first, second, result.fits.params[:SAMPLE], result.resample_weights(np.arange(SAMPLE))
    return first, second, result, None


def time_peer(name: str, scale: float, weights: Weights, tol: float, solver: str) -> float:
    """A sample of a loop is extrapolated at its warm pace, and credited with all the cores."""
    job = JOBS[name]
    run = job.peer(job.data(scale), weights, tol, solver)
    warnings.simplefilter("ignore")
    first, _ = timed(run)
    return (first + (job.fits / SAMPLE - 1) * timed(run)[0]) / (os.cpu_count() or 1) if job.fits else first


def expect(name: str, scale: float, weights: Weights) -> Answer:
    """Tight answers, with NaN for a refit that is separated."""
    from benchmarks.references import reference

    job = JOBS[name]
    data = job.data(scale)
    if job.library == "statsmodels":
        return job.peer(data, None, TOLERANCES[-1], job.solvers[0])()
    if weights is None:
        return reference(data, None)
    dummies = [column == 1 for column in data.X.T if np.isin(column, (0, 1)).all()]
    exists = np.array([all(np.ptp(data.y[rows & (w > 0)]) for rows in dummies) for w in weights])
    expected = np.full((len(weights), 1 + data.X.shape[1]), np.nan)
    expected[exists] = reference(dataclasses.replace(data, size=exists.sum()), weights[exists])
    return expected


def error(answer: Answer, expected: Answer, *, must_refuse: bool = True) -> float:
    """The worst vector's. Where no estimate exists jaxreg must give none, but a peer may stop anywhere."""
    errors = [
        np.abs(got - right).max() / np.abs(right).max()
        if np.isfinite(right).all()
        else (np.inf if must_refuse and np.isfinite(got).any() else 0)
        for got, right in zip(answer, expected, strict=True)
    ]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def tune(name: str, scale: float, weights: Weights, expected: Answer) -> tuple[float, str, float]:
    """The tolerance, the solver and the error of the peer at its fastest among its accurate settings."""
    from benchmarks.accuracy import ACCURACY, loosest

    job = JOBS[name]
    data = job.data(scale)

    @functools.cache
    def attempt(solver: str, tol: float) -> tuple[float, float]:
        run = job.peer(data, weights, tol, solver)
        warnings.simplefilter("ignore")
        seconds, answer = timed(run)
        return error(answer, expected, must_refuse=False), seconds

    settings = [(solver, loosest(TOLERANCES, lambda tol, s=solver: attempt(s, tol)[0])) for solver in job.solvers]
    solver, tol = min(settings, key=lambda pair: (attempt(*pair)[0] > ACCURACY, attempt(*pair)[1]))
    return tol, solver, attempt(solver, tol)[0]


def row(name: str, scale: float, repeats: int, *, only_ours: bool) -> str:
    job = JOBS[name]
    lanes = [] if only_ours else [True] if job.fits else [False, True]  # whether the peer has one thread
    ours, theirs = [], {lane: [] for lane in lanes}
    for repeat in range(repeats):
        ours.append(in_a_new_process(time_ours, name, scale, not repeat))
        if not repeat:
            weights = ours[0][-1]
            expected = in_a_new_process(expect, name, scale, weights)
            if lanes:
                tol, solver, miss = in_a_new_process(tune, name, scale, weights, expected, single_threaded=lanes[0])
        for lane, times in theirs.items():
            times.append(in_a_new_process(time_peer, name, scale, weights, tol, solver, single_threaded=lane))
    firsts, seconds, answers, _ = zip(*ours, strict=True)
    first, worst = statistics.median(firsts), max(error(answer, expected) for answer in answers)
    peer = ratio = ""
    if lanes:
        best = min(map(statistics.median, theirs.values()))
        peer, ratio = f"{job.library} {best:.2f} ({solver}, error {miss:.0e})", f"{best / first:.2f}"
    cells = job.title, peer, f"{first:.2f}", ratio, job.target, f"{worst:.0e}", f"{seconds[0]:.2f}"
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(JOBS)}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows")
    parser.add_argument("--only-ours", action="store_true", help="skip the peers")
    options = parser.parse_args()
    if unknown := set(options.names) - set(JOBS):
        parser.error(f"no job is named {', '.join(sorted(unknown))}")
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    if options.scale != 1:
        print(f"With {options.scale:g} times the rows.\n")
    print("| Job | Peer, seconds | jaxreg | Ratio | Target | Worst error | Steady state |\n" + "| --- " * 7 + "|")
    for name in options.names or JOBS:
        print(row(name, options.scale, options.repeats, only_ours=options.only_ours), flush=True)


if __name__ == "__main__":
    main()
