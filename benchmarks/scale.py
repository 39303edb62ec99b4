"""The time and the peak memory of large logistic bootstraps, each in its own process."""

import argparse
import time

from benchmarks import data
from benchmarks.race import peak_memory, process

CASES = {  # rows, columns, refits
    "usual": (5000, 20, 2000),
    "tenfold-rows": (50_000, 20, 2000),
    "tenfold-refits": (5000, 20, 20_000),
    "many": (100, 3, 1_000_000),
    "long": (100_000, 50, 10_000),
    "wide": (5000, 1000, 200),
}
REPEATED_BELOW = 20  # seconds. A longer call is timed once, compiling included


def measure(name: str) -> str:
    import jax

    import jaxreg

    n, p, size = CASES[name]
    job = data.simulated("binomial", "bootstrap", n, p, size, 0.0)
    X, y = job.X, job.y if p < 100 else data.simulated("binomial", "single", n, 1, 1, 0.0).y  # or they would separate
    before, seconds = peak_memory(), []
    while len(seconds) < 4 and sum(seconds) < REPEATED_BELOW:
        began, fits = time.perf_counter(), None
        fits = jaxreg.bootstrap(jaxreg.Model(jaxreg.Binomial()), X, y, n_resamples=size).fits
        seconds.append(time.perf_counter() - began)
    extra = peak_memory() - before - sum(leaf.nbytes for leaf in jax.tree.leaves(fits))
    return f"| {size:,} of {n:,} x {p:,} | {min(seconds):.3g} | {extra / 1e6:.0f} MB | {fits.ok.mean():.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), metavar="name", help=", ".join(CASES))
    print("| Refits | Seconds | Memory | OK |\n" + "| --- " * 4 + "|")
    for name in parser.parse_args().names:
        with process(single_threaded=False) as own:
            print(own.submit(measure, name).result(), flush=True)


if __name__ == "__main__":
    main()
