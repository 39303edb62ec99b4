"""Time workloads beside their peers, check every answer, and print a Markdown table."""

import argparse
import importlib.metadata
import os
import platform
import textwrap

from benchmarks.accuracy import ACCURACY
from benchmarks.race import Result, race
from benchmarks.workloads import GROUPS, LARGEST_DATA, VARIANTS, WORKLOADS

HEADINGS = ("Workload", "Fits", "jaxreg", "Fastest peer", "Ratio", "Target", "Error", "Compiling", "Memory", "Others")


def milliseconds(result: Result) -> str:
    return f"{1e3 * result.per_fit:,.0f}" if result.per_fit >= 0.1 else f"{1e3 * result.per_fit:.3g}"


def row(name: str, variant: str, shape: str, results: dict[str, Result]) -> list[str]:
    def entry(who: str) -> str:
        result = results[who]
        return f"{who} {milliseconds(result)}" + ("" if result.error <= ACCURACY else f" (error {result.error:.0e})")

    ours, workload = results["jaxreg"], WORKLOADS[name]
    fastest = min(workload.peers, key=lambda who: results[who].per_fit)
    return [
        name if variant == "standard" else f"{name}, {variant}",
        shape,
        milliseconds(ours),
        entry(fastest),
        f"{results[fastest].per_fit / ours.per_fit:.1f}x" if ours.error <= ACCURACY else "inaccurate",
        f"{workload.target}x" if workload.target and variant == "standard" else "",
        f"{ours.error:.0e}",
        f"{ours.first_call:.2f} s",
        f"{ours.memory / 1e6:.0f} MB",
        ", ".join(entry(who) for who in results if who not in ("jaxreg", fastest)),
    ]


def guide() -> str:
    def listing(entries: dict[str, str]) -> str:
        return "\n".join(
            textwrap.fill(text, 80, initial_indent=f"  {name:10}", subsequent_indent=" " * 12, break_on_hyphens=False)
            for name, text in entries.items()
        )

    groups = {group: ", ".join(names) for group, names in GROUPS.items()}
    return (
        f"groups (boot-* is a bootstrap, many-* a batch, one-* a single fit):\n{listing(groups)}\n\n"
        f"variants (skipped if they do not apply, or pass {LARGEST_DATA / 1e9:.0f} GB):\n{listing(VARIANTS)}\n\n"
        "examples:\n"
        "  python -m benchmarks tables --repeats 3\n"
        "  python -m benchmarks boot-quantile one-small --variants standard real"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=guide(), formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "names", nargs="*", default=["targets"], metavar="name", help="workloads or groups; default: targets"
    )
    parser.add_argument(
        "--variants", nargs="+", choices=[*VARIANTS, "all"], default=["standard"], help="default: standard"
    )
    parser.add_argument("--repeats", type=int, default=9, help="timings to take the median of; default: 9")
    options = parser.parse_args()
    names = dict.fromkeys(name for given in options.names for name in GROUPS.get(given, [given]))
    if unknown := names.keys() - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    versions = f"Python {platform.python_version()}, JAX {importlib.metadata.version('jax')}"
    print(f"Milliseconds a fit; {os.cpu_count()} cores, {versions}\n")
    print(f"| {' | '.join(HEADINGS)} |\n{'| --- ' * len(HEADINGS)}|")
    for name in names:
        for variant in filter(WORKLOADS[name].has, VARIANTS if "all" in options.variants else options.variants):
            print(f"| {' | '.join(row(name, variant, *race(name, variant, options.repeats)))} |", flush=True)


if __name__ == "__main__":
    main()
