"""The families and penalties that the property tests pair."""

import numpy as np
from oracle import CASES
from support import EXHAUSTIVE

from jaxreg import L1, L2, ElasticNet, GroupLasso

N, FACTOR = 128, np.array([1, 0, 2, 0.5])
PENALTIES = {
    "none": {},
    "ridge": {"penalty": L2(0.05, factor=FACTOR)},
    "elastic-net": {"penalty": ElasticNet(0.03, 0.8, factor=FACTOR)},
    "group": {"penalty": GroupLasso(0.03, ["a", "b", "a", "c"])},
    "bounds": {"penalty": L1(0.005), "bounds": ([0, -np.inf, 0.001, -0.002], [np.inf, 0.1, np.inf, 0.002])},
}
# The further links share all their code with a family that gets every penalty.
LINK_VARIANTS = (
    "probit",
    "gamma-identity",
    "negative-binomial-sqrt",
    "huber-fixed",
    "exponential-family",
    "smooth-quantile",
)
ROBUST = ("quantile", "huber", "huber-fixed")
ALL_MODELS = [
    (name, kind)
    for name in CASES
    for kind in PENALTIES
    if not (name in ROBUST and kind in ("group", "bounds"))
    and (name not in LINK_VARIANTS or kind in ("none", "elastic-net"))
]
# A traced pair takes seconds to compile. By default every family and every penalty is met, but not every pairing.
USUAL = {
    "ridge": ("gaussian", "poisson", "huber"),
    "elastic-net": ("negative-binomial", "negative-binomial-sqrt", "quantile"),
    "group": ("gamma-inverse", "tweedie", "multinomial"),
    "bounds": ("binomial", "gamma", "inverse-gaussian", "custom"),
}
MODELS = [(name, kind) for name, kind in ALL_MODELS if EXHAUSTIVE or kind == "none" or name in USUAL[kind]]
