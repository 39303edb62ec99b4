"""Seeded counts of genes, clean or with wild ones, and what edgeR finds in them."""

from typing import NamedTuple

import numpy as np

GENES, CHANGED = 10_000, 1000


class Study(NamedTuple):
    """Two arms of `size` samples. The first `CHANGED` genes go up or down by `fold`.

    One count is multiplied by `wild` in 5% of the null genes or, if `everywhere`, in 20% of all the genes.
    """

    size: int
    fold: int
    wild: float = 1
    everywhere: bool = False
    covariates: int = 0
    seed: int = 0
    level: float = 4.5  # of the log mean
    spread: float = 0.5  # of the log dispersion about its trend
    floor: float = 0.08  # of that trend

    def draw(self):
        """The design, whose last column is the arm; the counts; and the sizes of the libraries."""
        rng, n = np.random.default_rng(self.seed), 2 * self.size
        X = np.column_stack([rng.standard_normal((n, self.covariates)), np.arange(n) % 2])
        depth, means = rng.lognormal(0, 0.25, n), rng.lognormal(self.level, 1.8, (GENES, 1))
        theta = 1 / ((self.floor + 2 / means) * rng.lognormal(0, self.spread, (GENES, 1)))
        changed = np.arange(GENES) < CHANGED
        effects = [
            rng.normal(0, 0.2, (GENES, self.covariates)),
            np.log(self.fold) * rng.choice([-1, 1], GENES) * changed,
        ]
        counts = rng.poisson(rng.gamma(theta, means * depth * np.exp(np.column_stack(effects) @ X.T) / theta))
        hit = np.flatnonzero(rng.random(GENES) < (0.2 if self.everywhere else 0.05 * ~changed))
        counts[hit, rng.integers(n, size=len(hit))] *= self.wild
        return X, counts, depth
