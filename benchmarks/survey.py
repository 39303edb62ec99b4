"""Time jaxreg beside its peers on cases that it was not tuned to, and print a Markdown table.

Each first call has a new process. Unlike in a race, the other processes serve many cases, and a peer is accurate once
it agrees with jaxreg.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks.accuracy import ACCURACY, Expected
from benchmarks.cases import SURVEY, Case
from benchmarks.contenders import CONTENDERS, ours
from benchmarks.jobs import WHOLE, Run, Weights
from benchmarks.race import SHORTEST_TIMING, process, seconds_a_call, settled

FLOAT32_ACCURACY = 1e-4
PATIENCE = 2.0  # seconds a call, beyond which no tighter tolerance is tried
MAX_BEHIND = (
    0.15  # seconds, that a first call may take more than the peer. It must take half of a peer's over a second.
)
HEADINGS = (
    "Case",
    "Fits",
    "First call, ms",
    "Steady, ms",
    "Fastest peer, ms",
    "First call's rule",
    "Steady ratio",
    "Agreement",
)

job_of = functools.lru_cache(1)(Case.job)


class Timing(NamedTuple):
    seconds: float  # for the whole job
    who: str
    error: float = 0.0


def first_call(case: Case) -> tuple[float, np.ndarray]:
    coef, seconds = _once(ours.through(case.interface, job_of(case)))
    return seconds, coef


def describe(case: Case, coef: np.ndarray) -> tuple[str, Weights, Expected]:
    """Return the job's shape, and what a peer needs."""
    job = job_of(case)
    coef = coef if job.kind in (*WHOLE, "sweep") else coef[: job.checked]
    return job.shape, ours.resamples(job), Expected.near(job, coef)


def steady(case: Case) -> float:
    run = settled(ours.through(case.interface, job_of(case)))
    run()
    return _typical(run)


def time_peer(case: Case, who: str, cores: int, weights: Weights, expected: Expected, best: float) -> Timing:
    """At the loosest tolerance that agrees, and credited with so many `cores`. It gives up once behind the `best`."""
    warnings.simplefilter("ignore")
    job = job_of(case)
    goal = FLOAT32_ACCURACY if case.interface in ("JAX", "jit", "vmap") else ACCURACY
    tried, compiles = [], who in ("skglm", "glmax", "firthmodels")
    for tol in CONTENDERS[who].tolerances[::2]:
        try:
            run = CONTENDERS[who].build(job, weights, tol)
            coef, seconds = _once(run)
        except (ValueError, np.linalg.LinAlgError):  # as on a separated resample
            continue
        scale = (1 if job.kind in WHOLE else job.size / len(coef)) / cores
        tried.append((expected.error(coef), seconds, scale, run))
        if (len(tried) > 1 or not compiles) and seconds > SHORTEST_TIMING and seconds * scale > 3 * best:
            return Timing(np.inf, who)
        if tried[-1][0] <= goal or (len(tried) > 1 and seconds > PATIENCE):
            break
    if not tried:
        return Timing(np.inf, who)
    near_enough = max(goal, 2 * min(error for error, *_ in tried))
    error, _, scale, run = next(each for each in tried if each[0] <= near_enough)
    return Timing(scale * _typical(run), who, error)


def row(case: Case, worker: Callable[[str, bool], Executor], *, first_only: bool) -> list[str]:
    # A fork of a server that has only imported the libraries is a new process, without the wait for those imports.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as new:
        first, coef = new.submit(first_call, case).result()
    shape, weights, expected = worker("jaxreg", False).submit(describe, case, coef).result()
    warm = np.nan if first_only else worker("jaxreg", False).submit(steady, case).result()
    best = Timing(np.inf, "none")
    for who in case.peers:
        looped = CONTENDERS[who].looped
        for lone in (True, False) if looped and case.kind in WHOLE else (looped,):
            cores = (os.cpu_count() or 1) if lone and case.kind not in WHOLE else 1
            peers = worker(who if who in ("glmax", "adelie") else "", lone)
            best = min(best, peers.submit(time_peer, case, who, cores, weights, expected, best.seconds).result())
    own, later, theirs = (
        f"{1e3 * each:,.0f}" if each >= 0.1 else f"{1e3 * each:.3g}" for each in (first, warm, best.seconds)
    )
    rule = "met" if first <= (best.seconds / 2 if best.seconds > 1 else best.seconds + MAX_BEHIND) else "missed"
    return [
        case.name,
        shape,
        own,
        later,
        f"{best.who} {theirs}",
        rule,
        f"{best.seconds / warm:.1f}",
        f"{best.error:.0e}",
    ]


def _once(run: Run) -> tuple[np.ndarray, float]:
    began = time.perf_counter()
    return run(), time.perf_counter() - began


def _typical(run: Run) -> float:
    time.sleep(0.05)  # for the last contender's threads to stop spinning
    first = seconds_a_call(run)
    return (
        first if first > 10 * SHORTEST_TIMING else statistics.median([first, seconds_a_call(run), seconds_a_call(run)])
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.survey", description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(SURVEY), help=f"any of {', '.join(SURVEY)}; default: all")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose names match")
    parser.add_argument("--first-only", action="store_true", help="skip the steady state, and so most compiling")
    options = parser.parse_args()
    if unknown := set(options.groups) - SURVEY.keys():
        parser.error(f"unknown groups: {', '.join(sorted(unknown))}")

    multiprocessing.set_forkserver_preload(["jaxreg", "pandas"])
    print(f"| {' | '.join(HEADINGS)} |\n{'| --- ' * len(HEADINGS)}|")
    with contextlib.ExitStack() as stack:

        @functools.cache
        def worker(who: str, lone: bool) -> Executor:
            return stack.enter_context(process(single_threaded=lone, who=who))

        for case in (case for group in options.groups for case in SURVEY[group] if re.search(options.only, case.name)):
            print(f"| {' | '.join(row(case, worker, first_only=options.first_only))} |", flush=True)


if __name__ == "__main__":
    main()
