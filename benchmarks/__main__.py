"""Time workloads beside their peers, check every answer, and print a Markdown table."""

import argparse
import importlib.metadata
import os
import platform

from benchmarks.race import ACCURACY, Result, race
from benchmarks.workloads import VARIANTS, WORKLOADS

HEADINGS = ("Workload", "Fits", "jaxreg", "Fastest peer", "Ratio", "Target", "Error", "First call", "Memory", "Others")


def row(name: str, variant: str, shape: str, results: dict[str, Result]) -> list[str]:
    def entry(who: str) -> str:
        result = results[who]
        return f"{who} {1e3 * result.per_fit:.3g}" + (
            "" if result.error <= ACCURACY else f" (error {result.error:.0e})"
        )

    ours, workload = results["jaxreg"], WORKLOADS[name]
    fastest = min(workload.peers, key=lambda who: results[who].per_fit)
    return [
        name if variant == "standard" else f"{name}, {variant}",
        shape,
        f"{1e3 * ours.per_fit:.3g}",
        entry(fastest),
        f"{results[fastest].per_fit / ours.per_fit:.1f}x" if ours.error <= ACCURACY else "inaccurate",
        f"{workload.target}x" if variant == "standard" else "",
        f"{ours.error:.0e}",
        f"+{ours.first_call:.1f} s",
        f"{ours.memory / 1e6:.0f} MB",
        ", ".join(entry(who) for who in results if who not in ("jaxreg", fastest)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="workload", help=f"any of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--variants", nargs="+", choices=[*VARIANTS, "all"], default=["standard"])
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")

    versions = f"Python {platform.python_version()}, JAX {importlib.metadata.version('jax')}"
    print(f"Milliseconds a fit; {os.cpu_count()} cores, {versions}\n")
    print(f"| {' | '.join(HEADINGS)} |\n{'| --- ' * len(HEADINGS)}|")
    for name in options.workloads or WORKLOADS:
        for variant in VARIANTS if "all" in options.variants else options.variants:
            print(f"| {' | '.join(row(name, variant, *race(name, variant, options.repeats)))} |", flush=True)


if __name__ == "__main__":
    main()
