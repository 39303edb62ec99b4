"""Time every workload on JAX's default device, and check its answers against float64 on the CPU.

"NumPy" is float64 data on the host, transfers included. "JAX" is float32 data that are on the device already.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.accuracy import Expected
from benchmarks.contenders import ours
from benchmarks.jobs import Job
from benchmarks.workloads import TABLES, TARGETS, Workload

HEADLINE = Workload("binomial", "bootstrap", 100_000, 50, 10_000, ())
WORKLOADS = {"boot-large": HEADLINE, **TARGETS, **{name: TABLES[name] for name in TABLES if name.count("-") < 2}}
WORKLOADS["gradient"] = WORKLOADS.pop("gradient")  # last, since it turns x64 on
IN_FLOAT32 = ("bootstrap", "responses", "datasets", "single", "scan")


def timed(run: Callable[[], Any], repeats: int) -> tuple[float, float, np.ndarray]:
    """The seconds of the first call, the median of the others, and the answer."""
    seconds = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        answer = jax.block_until_ready(run())
        seconds.append(time.perf_counter() - began)
    return seconds[0], statistics.median(seconds[1:]), np.asarray(answer, float)


def on_the_device(job: Job) -> Job:
    extra = None if job.extra is None else jnp.asarray(job.extra)
    return dataclasses.replace(job, X=jnp.asarray(job.X, jnp.float32), y=jnp.asarray(job.y, jnp.float32), extra=extra)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), metavar="name", help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="timings to take the median of; default: 3")
    options, began = parser.parse_args(), time.perf_counter()
    if unknown := set(options.names) - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")

    print(f"{jax.local_device_count()} of {jax.devices()[0].device_kind}; JAX {jax.__version__}\n")
    print("| Workload | Fits | Data | Seconds | First call | Error |\n" + "| --- " * 6 + "|")
    for name in options.names:
        job = WORKLOADS[name].job("standard")
        with jax.default_device(jax.devices("cpu")[0]):
            expected = Expected.of(job, ours.resamples(job))
        for data, own in {"NumPy": job, **({"JAX": on_the_device(job)} if job.kind in IN_FLOAT32 else {})}.items():
            first, warm, answer = timed(ours.defaults(own, None, 0), options.repeats)
            cells = (
                name,
                job.shape,
                data,
                f"{warm:.3g}",
                f"+{max(first - warm, 0):.1f} s",
                f"{expected.error(answer):.0e}",
            )
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nIn all, {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    main()
