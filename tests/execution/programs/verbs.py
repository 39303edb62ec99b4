"""Every batch verb, as a function from its options to some of its results."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from jaxreg import Model

RNG = np.random.default_rng(0)
X, GROUPS = RNG.normal(size=(40, 2)), np.arange(40) // 14
COUNTS = 1.0 * RNG.poisson(3, (11, 40))  # 11 members do not divide among the devices
COUNTS[4], COUNTS[7, 0] = 0, np.nan
POISSON, RIDGE = Model(jaxreg.Poisson()), Model(jaxreg.Poisson(), jaxreg.L2(1.0))


def world(key):
    x, noise = jax.random.normal(key, (2, 20), jnp.float32)
    return x, x * x + noise


VERBS = {
    "fit_many": lambda X, **how: jaxreg.fit_many(POISSON, X, COUNTS, **how).params,
    "infer_many": lambda X, **how: jaxreg.infer_many(POISSON, X, COUNTS, **how).se,
    "bootstrap": lambda X, **how: jaxreg.bootstrap(Model(), X, COUNTS[0], n_resamples=301, **how).fits.params,
    "jackknife": lambda X, **how: jaxreg.jackknife(Model(), X, COUNTS[0], **how).se,
    "fit_groups": lambda X, **how: (
        jaxreg.fit_groups(Model(penalty=jaxreg.L2(0.1)), X, COUNTS[0], groups=GROUPS, **how).params
    ),
    "infer_groups": lambda X, **how: jaxreg.infer_groups(Model(), X, COUNTS[0], groups=GROUPS, **how).se,
    "scan": lambda X, **how: jaxreg.scan(POISSON, X, COUNTS[0], COUNTS[1:].T, **how).statistics,
    "path": lambda X, **how: jaxreg.path(RIDGE, X, COUNTS[0], n_alphas=5, **how).fits.params,
    "cross_validate": lambda X, **how: jaxreg.cross_validate(RIDGE, X, COUNTS[0], n_alphas=5, folds=3, **how).scores,
    "bias_variance": lambda X, **how: (
        jaxreg.bias_variance(
            Model(features=jaxreg.Polynomial(2)), world, X[:, 0], X[:, 0] ** 2, noise=1.0, n_replicates=37, **how
        ).fits.params
    ),
}
