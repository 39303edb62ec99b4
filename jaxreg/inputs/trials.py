"""A binomial response that was given as successes and failures."""

from typing import NamedTuple

import numpy as np


class Trials(NamedTuple):
    """The proportion of successes in each row, and its number of trials, which multiplies its weight."""

    proportions: np.ndarray
    trials: np.ndarray

    @classmethod
    def of(cls, successes: np.ndarray, failures: np.ndarray) -> "Trials":
        """A row with a gap or a negative count has a missing proportion, and so is refused or dropped as usual."""
        trials = np.where((successes >= 0) & (failures >= 0), successes + failures, np.nan)
        with np.errstate(invalid="ignore"):
            proportions = np.where(trials == 0, 0, successes / trials)
        return cls(proportions, np.where(np.isnan(proportions), 1, trials))
