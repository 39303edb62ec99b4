"""The description of what is fitted."""

import dataclasses

import numpy as np

from jaxreg.arrays import pytree, static
from jaxreg.models.families import Family, Gaussian
from jaxreg.models.features import Polynomial
from jaxreg.models.options import Solver
from jaxreg.models.penalties import Penalty


@pytree
class Model:
    """A regression model, which minimises `sum(w * loss) / sum(w) + penalty`.

    A model is an immutable pytree whose leaves are its numbers, so a new `alpha` compiles nothing.

    Attributes:
        family: The distribution of the response, with its link.
        penalty: `L1`, `L2`, `ElasticNet` or None.
        features: A `Polynomial`, or None for the columns as they are.
        intercept: Whether to fit an intercept.
        standardize: Whether the penalty sees each coefficient times its column's weighted standard deviation.
            Coefficients are reported in the data's own units either way.
        solver: `Newton`, `ProximalGradient`, or None to let the shape of the data choose.
    """

    family: Family = dataclasses.field(default_factory=Gaussian)
    penalty: Penalty | None = None
    _: dataclasses.KW_ONLY
    features: Polynomial | None = static(default=None)
    intercept: bool = static(default=True)
    standardize: bool = static(default=True)
    solver: Solver | None = None

    def __post_init__(self) -> None:
        for name, kind, example in (
            ("family", Family, "jaxreg.Poisson()"),
            ("penalty", Penalty | None, "jaxreg.L2(0.1) or None"),
            ("features", Polynomial | None, "jaxreg.Polynomial(2) or None"),
            ("intercept", bool | np.bool_, "True or False"),
            ("standardize", bool | np.bool_, "True or False"),
            ("solver", Solver | None, "jaxreg.Newton() or None"),
        ):
            if not isinstance(getattr(self, name), kind):
                raise ValueError(f"Model: {name} must be like {example}, got {getattr(self, name)!r}")
