"""What a family or a penalty of your own is made from."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import namespace, pytree, static
from jaxreg.linalg import variates
from jaxreg.models.families.base import ANY, GLM, POSITIVE, Family
from jaxreg.models.numbers import NON_NEGATIVE_NUMBER, POSITIVE_NUMBER, Rule
from jaxreg.models.penalties import Penalty

__all__ = [
    "ANY",
    "GLM",
    "NON_NEGATIVE_NUMBER",
    "POSITIVE",
    "POSITIVE_NUMBER",
    "Family",
    "Penalty",
    "Rule",
    "check_distribution",
    "namespace",
    "pytree",
    "static",
    "variates",
]


def check_distribution(family: GLM) -> None:
    """Raise if the loss, the variance and the draws disagree. Fits would be right even so, but not their deviances."""
    with jax.enable_x64(True):
        mean = jnp.array([0.3, 0.6, 0.9]) * family.typical_mean
        eta, variance = family.eta_of(mean), family.unit_variance(mean)
        drawn = family.draw(jax.random.key(0), mean[:, None].repeat(2**16, 1), jnp.ones((3, 2**16)))
        laws = {
            "the loss must be half the unit deviance, and so 0 where y is the mean": jnp.abs(family.loss(eta, mean))
            < 1e-9,
            "the loss's curvature must be that which unit_variance implies; is it off by a factor?": jnp.isclose(
                family.second_derivative(eta, mean), family.information(eta)
            ),
            "draw must have the mean that it is given": abs(drawn.mean(1) - mean) < 0.03 * jnp.sqrt(variance),
            "draw must have the variance of unit_variance": abs(drawn.var(1) / variance - 1) < 0.15,
        }
        for law, holds in laws.items():
            if not np.all(holds):
                raise ValueError(f"{type(family).__name__}: {law}")
