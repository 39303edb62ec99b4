"""One workload, timed for every contender in turn, each in its own process."""

import contextlib
import functools
import multiprocessing
import os
import resource
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from benchmarks.accuracy import Expected, loosest
from benchmarks.contenders import CONTENDERS, by_hand, ours, studies, tables
from benchmarks.jobs import WHOLE, Run, Weights
from benchmarks.workloads import WORKLOADS, Workload

SHORTEST_TIMING = 0.05  # seconds
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS")

_worker: dict[str, Any] = {}


class Lane(NamedTuple):
    who: str
    single_threaded: bool
    speed_up: int = 1  # credited, not measured


class Trial(NamedTuple):
    fits: int
    error: float
    seconds: float


class Result(NamedTuple):
    per_fit: float  # seconds
    error: float
    first_call: float  # seconds
    memory: float  # bytes at the peak, beyond the inputs


def race(name: str, variant: str, repeats: int) -> tuple[str, dict[str, Result]]:
    """The job's shape, and each contender's result in its faster lane."""
    with process(single_threaded=False) as own:
        shape, weights, expected = own.submit(_expect, name, variant).result()
    with contextlib.ExitStack() as stack:
        processes, trials = {}, {}
        for lane in _lanes(WORKLOADS[name]):
            processes[lane] = stack.enter_context(process(single_threaded=lane.single_threaded, who=lane.who))
            trials[lane] = processes[lane].submit(_enter, name, variant, lane.who, weights, expected).result()
        times: dict[Lane, list[float]] = {lane: [] for lane in processes}
        for _ in range(repeats):
            for lane, own in processes.items():
                time.sleep(0.1)  # for the last contender's threads to stop spinning
                times[lane].append(own.submit(_time).result())
        results: dict[str, Result] = {}
        for lane, (fits, error, first) in trials.items():
            warm = statistics.median(times[lane])
            memory = processes[lane].submit(_growth).result()
            result = Result(warm / fits / lane.speed_up, error, first, memory)
            results[lane.who] = min(result, results.get(lane.who, result))
    return shape, results


def _lanes(workload: Workload) -> list[Lane]:
    """A loop could use a process a core. A single fit cannot, so it tries all the threads, and one."""
    lanes = []
    for who in [
        "jaxreg",
        *workload.peers,
        *(
            ["NumPy loop"]
            if workload.model in by_hand.MODELS and workload.kind not in (*studies.KINDS, *tables.KINDS)
            else []
        ),
    ]:
        if not CONTENDERS[who].looped:
            lanes += [Lane(who, single_threaded=False)]
        elif workload.kind in WHOLE:
            lanes += [Lane(who, single_threaded=False), Lane(who, single_threaded=True)]
        else:
            lanes += [Lane(who, single_threaded=True, speed_up=os.cpu_count() or 1)]
    return lanes


def process(*, single_threaded: bool, who: str = "") -> ProcessPoolExecutor:
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", *THREAD_VARIABLES):
        os.environ.pop(variable, None)
    if single_threaded:
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    # adelie needs NumPy 1, which must be found before anything imports the other.
    setup = f"import sys; sys.path.insert(0, {os.environ['ADELIE_PATH']!r})" if who == "adelie" else ""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exec, (setup,))


def _expect(name: str, variant: str) -> tuple[str, Weights, Expected]:
    job = WORKLOADS[name].job(variant)
    weights = ours.resamples(job)
    return job.shape, weights, Expected.of(job, weights)


def _enter(name: str, variant: str, who: str, weights: Weights, expected: Expected) -> Trial:
    """Warm up, and leave the process ready to time the loosest accurate tolerance."""
    job = WORKLOADS[name].job(variant)

    def fits(who: str, returned: int) -> int:
        return 1 if job.kind in WHOLE else job.size if job.kind == "sweep" and who == "jaxreg" else returned

    @functools.cache
    def attempt(tol: float) -> tuple[Run, Trial]:
        run = CONTENDERS[who].build(job, weights, tol)
        if who != "jaxreg":  # peers grumble at extreme tolerances, and their answers are checked anyway
            warnings.simplefilter("ignore")
        _worker.setdefault("before", peak_memory())
        began = time.perf_counter()
        coef = run()
        seconds = time.perf_counter() - began
        return run, Trial(fits(who, len(coef)), expected.error(coef), seconds)

    _worker["run"], trial = attempt(loosest(CONTENDERS[who].tolerances, lambda tol: attempt(tol)[1].error))
    if who == "jaxreg":
        _worker["run"] = settled(_worker["run"])
        trial = trial._replace(error=max(trial.error, expected.error(_worker["run"]())))
    return trial


def settled(run: Run) -> Run:
    """Pin the executor that enough repeats of a call would end with."""
    import jaxreg

    return jaxreg.engine("xla")(run)


def _time() -> float:
    return seconds_a_call(_worker["run"])


def seconds_a_call(run: Run) -> float:
    """A short call is repeated, so that neither the clock nor a cold cache decides."""
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < SHORTEST_TIMING or not calls:
        run()
        calls += 1
    return elapsed / calls


def peak_memory() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _growth() -> int:
    return peak_memory() - _worker["before"]
