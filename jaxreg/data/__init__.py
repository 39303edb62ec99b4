"""Real data for the demo, the notebooks and the benchmarks."""

import gzip
from importlib import resources

import numpy as np


def rand_health() -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Load doctor visits in 20,190 person-years of the RAND Health Insurance Experiment: X, y and X's names.

    The data were collected by the RAND Corporation and are in the public domain. This is the extract used by
    Cameron and Trivedi, *Microeconometrics: Methods and Applications* (2005), as distributed with statsmodels.

    The columns are: `lncoins`, log(coinsurance percentage + 1); `idp`, 1 on an individual deductible plan; `lpi`,
    log of the payment for taking part; `fmde`, log of the spending at which the out-of-pocket cap is reached;
    `physlm`, physical limitation; `disea`, chronic diseases; and `hlthg`, `hlthf` and `hlthp`, self-rated health
    of good, fair or poor, against excellent.
    """
    packed = resources.files(__package__).joinpath("randhie.csv.gz").read_bytes()
    header, *lines = gzip.decompress(packed).decode().splitlines()
    values = np.loadtxt(lines, delimiter=",")
    return values[:, 1:], values[:, 0], tuple(header.split(",")[1:])
