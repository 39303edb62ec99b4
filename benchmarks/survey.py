"""Time jaxreg beside its peers on cases that it was not tuned to, and print a Markdown table.

Unlike in a race, processes serve many cases, and a peer is accurate once it agrees with jaxreg.
"""

import argparse
import contextlib
import functools
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from benchmarks.accuracy import ACCURACY, Expected
from benchmarks.cases import SURVEY, Case
from benchmarks.contenders import CONTENDERS, ours
from benchmarks.jobs import WHOLE, Run, Weights
from benchmarks.race import SHORTEST_TIMING, process, seconds_a_call

FLOAT32_ACCURACY = 1e-4
PATIENCE = 2.0  # seconds a call, beyond which no tighter tolerance is tried
HEADINGS = ("Case", "Fits", "First call, s", "jaxreg, ms", "Fastest peer, ms", "Ratio", "Agreement")

job_of = functools.lru_cache(1)(Case.job)


class Timing(NamedTuple):
    seconds: float  # for the whole job
    who: str
    error: float = 0.0


def time_ours(case: Case) -> tuple[Timing, float, str, Weights, Expected]:
    """With what the first call adds, the job's shape, and what a peer needs."""
    import jax

    job = job_of(case)
    weights, run = ours.resamples(job), ours.through(case.interface, job)
    jax.clear_caches()
    coef, cold = _once(run)
    seconds = _typical(run)
    coef = coef if job.kind in (*WHOLE, "sweep") else coef[: job.checked]
    return Timing(seconds, "jaxreg"), cold - seconds, job.shape, weights, Expected.near(job, coef)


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


def row(case: Case, worker: Callable[[str, bool], Executor]) -> list[str]:
    own, first_call, shape, weights, expected = worker("jaxreg", False).submit(time_ours, case).result()
    best = Timing(np.inf, "none")
    for who in case.peers:
        looped = CONTENDERS[who].looped
        for lone in (True, False) if looped and case.kind in WHOLE else (looped,):
            cores = (os.cpu_count() or 1) if lone and case.kind not in WHOLE else 1
            peers = worker(who if who in ("glmax", "adelie") else "", lone)
            best = min(best, peers.submit(time_peer, case, who, cores, weights, expected, best.seconds).result())
    times = (f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}" for seconds, *_ in (own, best))
    ratio = f"{best.seconds / own.seconds:.1f}"
    return [
        case.name,
        shape,
        f"{max(first_call, 0):.1f}",
        next(times),
        f"{best.who} {next(times)}",
        ratio,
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
    options = parser.parse_args()
    if unknown := set(options.groups) - SURVEY.keys():
        parser.error(f"unknown groups: {', '.join(sorted(unknown))}")

    print(f"| {' | '.join(HEADINGS)} |\n{'| --- ' * len(HEADINGS)}|")
    with contextlib.ExitStack() as stack:

        @functools.cache
        def worker(who: str, lone: bool) -> Executor:
            return stack.enter_context(process(single_threaded=lone, who=who))

        for case in (case for group in options.groups for case in SURVEY[group] if re.search(options.only, case.name)):
            print(f"| {' | '.join(row(case, worker))} |", flush=True)


if __name__ == "__main__":
    main()
