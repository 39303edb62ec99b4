"""The description of what is fitted."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxreg.arrays import is_traced, pytree, static
from jaxreg.models.families.base import Family
from jaxreg.models.families.classical import Binomial, Gaussian
from jaxreg.models.families.robust import Huber, Quantile
from jaxreg.models.features import Formula, Polynomial
from jaxreg.models.named import Named, as_named
from jaxreg.models.numbers import Rule, checked
from jaxreg.models.options import InteriorPoint, Optax, ProximalGradient, Solver
from jaxreg.models.penalties import Firth, GroupLasso, Penalty

_LOWER = Rule("None, a number below infinity, or one for each column", lambda low: (low < math.inf) & (low.ndim <= 1))
_UPPER = Rule("None, a number above -infinity, or one for each column", lambda up: (up > -math.inf) & (up.ndim <= 1))


@pytree
class Model:
    """A regression model, which minimises `sum(w * loss) / sum(w) + penalty`.

    A model is an immutable pytree whose leaves are its numbers, so a new `alpha` compiles nothing.

    Attributes:
        family: The distribution of the response, with its link.
        penalty: `L1`, `L2`, `ElasticNet`, `GroupLasso`, `Firth` or None.
        features: A `Polynomial`, a `Formula`, or None for the columns as they are.
        intercept: Whether to fit an intercept.
        standardize: Whether the penalty sees each coefficient times its column's weighted standard deviation.
            Coefficients are reported in the data's own units either way.
        bounds: `(lower, upper)` on `coef`, each None, a number, or one for each column: in order, or by name in a
            dict or a pandas series. `(0, None)` makes them non-negative.
        solver: `Newton`, `ProximalGradient`, `InteriorPoint`, `Optax`, or None to let the model and data choose.
    """

    family: Family = dataclasses.field(default_factory=Gaussian)
    penalty: Penalty | Firth | None = None
    _: dataclasses.KW_ONLY
    features: Polynomial | Formula | None = static(default=None)
    intercept: bool = static(default=True)
    standardize: bool = static(default=True)
    bounds: tuple[Any, Any] | None = None
    solver: Solver | None = None

    def __post_init__(self) -> None:
        for name, kind, example in (
            ("family", Family, "jaxreg.Poisson()"),
            ("penalty", Penalty | Firth | None, "jaxreg.L2(0.1) or None"),
            ("features", Polynomial | Formula | None, "jaxreg.Polynomial(2), jaxreg.Formula('a + b') or None"),
            ("intercept", bool | np.bool_, "True or False"),
            ("standardize", bool | np.bool_, "True or False"),
            ("solver", Solver | None, "jaxreg.Newton() or None"),
        ):
            if not isinstance(getattr(self, name), kind):
                raise ValueError(f"Model: {name} must be like {example}, got {getattr(self, name)!r}")
        for leaf in jax.tree.leaves((self.family, self.penalty)):
            if isinstance(leaf, Family | Penalty):
                raise ValueError(f"Model: the class {type(leaf).__name__} needs the decorator @jaxreg.extend.pytree")
        if self.bounds is not None:
            object.__setattr__(self, "bounds", _read_bounds(self.bounds))
        if reason := self._conflict():
            raise ValueError(f"Model: {reason}")

    @property
    def polynomial(self) -> Polynomial | None:
        """These features are computed inside a fit. A formula's are computed before it."""
        return self.features if isinstance(self.features, Polynomial) else None

    def _conflict(self) -> str | None:
        family, penalty, solver, bounded = self.family, self.penalty, self.solver, self.bounds is not None
        name, robust = type(family).__name__, isinstance(family, Quantile | Huber)
        if isinstance(penalty, Firth) and not (isinstance(family, Binomial) and family.link == "logit"):
            return f"Firth needs the Binomial family with the logit link, not {family.label}"
        if isinstance(penalty, Firth) and isinstance(solver, ProximalGradient | Optax):
            return "Firth needs the Newton solver"
        if isinstance(penalty, GroupLasso) and isinstance(solver, Optax):
            return "GroupLasso needs the Newton or the ProximalGradient solver"
        if bounded and isinstance(penalty, Firth | GroupLasso):
            return f"bounds cannot be combined with {type(penalty).__name__}"
        if robust and (bounded or isinstance(penalty, GroupLasso)):
            return f"{'bounds need' if bounded else 'GroupLasso needs'} a smooth family, and {name} is not one"
        if isinstance(solver, InteriorPoint) and not robust:
            return f"InteriorPoint solves the Quantile and Huber families, not {name}"
        if isinstance(family, Quantile) and not isinstance(solver, InteriorPoint | None):
            return f"Quantile needs the InteriorPoint solver, not {type(solver).__name__}"
        return None


def _read_bounds(bounds: Any) -> tuple[Any, Any]:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"Model: bounds must be a pair (lower, upper), such as (0, None), got {bounds!r}")

    def read(name: str, bound: Any, absent: float, rule: Rule) -> Any:
        if isinstance(bound := as_named(bound), Named):
            return Named(read(name, bound.values, absent, rule), bound.names)
        if isinstance(bound, list | tuple):
            bound = [absent if entry is None else entry for entry in bound]
        return checked(f"Model: the {name} bound", absent if bound is None else bound, rule)

    lower = read("lower", bounds[0], -math.inf, _LOWER)
    upper = read("upper", bounds[1], math.inf, _UPPER)
    if not isinstance(lower, Named) and not isinstance(upper, Named):  # Names are matched once there are data.
        check_bounds(lower, upper)
    return lower, upper


def check_bounds(lower: Any, upper: Any) -> None:
    """Refuse concrete bounds that cross."""
    comparable = not is_traced((lower, upper)) and (
        np.size(lower) == np.size(upper) or np.ndim(lower) != np.ndim(upper)
    )
    if comparable and np.any(np.asarray(lower) > np.asarray(upper)):
        raise ValueError(f"Model: a lower bound is above its upper bound in {(lower, upper)!r}")
