"""What the solvers ask of a family."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
from jax.typing import DTypeLike

from jaxreg.array_api import xp
from jaxreg.arrays import Array, namespace, replaced
from jaxreg.models.links import LINKS, Function, Link
from jaxreg.models.numbers import Rule, check_number

ANY = (-math.inf, math.inf)
POSITIVE = (0, math.inf)
LINEAR_CURVATURE = 1e-6  # This fraction of the secant curvature stands in where a loss has next to none of its own.

Average = Callable[[Callable[[Array, Array], Array]], Array]
"""This maps a function of eta and y to its weighted mean over the rows, with their axis kept."""


class Box(NamedTuple):
    """A loss that is the greatest `d * r - softness * d**2 / 2` for `d` between two limits, at the residual `r`."""

    low: Array
    high: Array
    softness: Array | None


class Family(abc.ABC):
    """A loss on the link scale. Methods work elementwise on `eta` and `y` of one shape, and the family's numbers
    broadcast against those.

    Where a link can take the mean out of its range, a convex loss continues past that edge wherever its formula
    does. The solver minimises that extension; if it ends outside, the true optimum is on the edge.
    """

    link: str
    links: ClassVar[dict[str, tuple[float, float]]]
    """The links on offer, the default first, each with the range of `eta` that gives a valid mean."""
    support: ClassVar[str] = "finite"
    """This is `in_support` in words, for error messages."""
    typical_mean: ClassVar[float] = 1.0
    """A valid mean and response, to stand in where a row's own are not."""
    rules: ClassVar[dict[str, Rule]] = {}
    """These check each of the family's numbers, which may differ from member to member of a batch."""
    nuisance: Array | None = None
    """The current value of a number that the family `estimates` along with the coefficients."""

    def __post_init__(self) -> None:
        if not isinstance(self.link, str) or self.link not in self.links:
            raise ValueError(f"{type(self).__name__}: link must be one of {list(self.links)}, got {self.link!r}")
        for name, rule in self.rules.items():
            if getattr(self, name) is not None:
                check_number(self, name, rule)

    @abc.abstractmethod
    def loss(self, eta: Array, y: Array) -> Array:
        """Return the loss of `y` at `eta`. For a GLM, that is half the unit deviance."""

    def score(self, eta: Array, y: Array) -> Array:
        """Return the loss in a form by which fits can be compared even if they estimate a number of the family's."""
        return self.loss(eta, y)

    def in_support(self, y: Array) -> Array:
        """Tell whether each response `y` is one that the family can produce. NaN is not."""
        return namespace(y).abs(y) < math.inf

    def mean(self, eta: Array) -> Array:
        """Return the prediction for the linear predictor `eta`."""
        return self.functions.mean(eta)

    def eta_of(self, mean: Array) -> Array:
        """Return the linear predictor that gives this `mean`."""
        return self.functions.eta_of(mean)

    def slope(self, eta: Array, y: Array) -> Array:
        """Return the slope of the loss in `eta`."""
        return xp.derivative(lambda eta: self.loss(eta, y), eta)

    def curvature(self, eta: Array, y: Array) -> Array:
        """Return the IRLS weights of a Newton step: the second derivative, or a positive stand-in for it."""
        curvature = self.second_derivative(eta, y)
        if self.eta_range == ANY or self.indefinite:
            return curvature
        # The loss is linear on rows whose response lies on the edge, and these alone may hold up a column.
        return xp.maximum(curvature, LINEAR_CURVATURE * self.secant_curvature(eta, y))

    def second_derivative(self, eta: Array, y: Array) -> Array:
        return xp.derivative(lambda eta: self.slope(eta, y), eta)

    def secant_curvature(self, eta: Array, y: Array) -> Array:
        """Return about the curvature with which one step would take a linear stretch of the loss to zero."""
        return xp.square(self.slope(eta, y)) / (1 + xp.abs(self.loss(eta, y)))

    def null_curvature(self, eta: Array) -> tuple[Array, Array]:
        """Return the curvature where y is the mean, and its derivative along that curve."""

        def curvature(eta: Array) -> Array:
            return self.curvature(eta, self.mean(eta))

        return curvature(eta), xp.derivative(curvature, eta)

    def outward(self, y: Array) -> Array | None:
        """Return each row's way (-1, 1 or 0) in which eta can grow for ever as the loss falls, or None if none can."""
        low, high = self.functions.asymptotes
        return (y >= high).astype(y.dtype) - (y <= low).astype(y.dtype) if math.isfinite(low) else None

    def first_guess(self, y: Array) -> Array | None:
        """Return values of eta to start from by least squares, where the mean may lead to a poor local minimum."""
        return None

    def typical_eta(self, dtype: DTypeLike) -> Array:
        return self.functions.eta(xp.asarray(self.typical_mean, dtype))

    @property
    def portable(self) -> bool:
        """Tell whether its methods are written against `xp`, as jaxreg's own are, and so run on NumPy too."""
        return type(self).__module__.startswith("jaxreg.")

    # A solver may rely on what follows. The defaults are safe for any smooth convex loss.

    @property
    def quadratic(self) -> bool:
        """Tell whether this is least squares."""
        return False

    @property
    def steady(self) -> bool:
        """Tell whether moving eta by `d` changes the curvature by a factor of at most `exp(d)`."""
        return False

    @property
    def indefinite(self) -> bool:
        """Tell whether the curvature can be negative. It is positive where y is the mean."""
        return False

    @property
    def tame(self) -> bool:
        """Tell whether the slope alone, in float32, can lead a fit nearly to its end."""
        return self.eta_range == ANY

    @property
    def robust(self) -> bool:
        """Tell whether the loss depends on the residual alone, and grows only linearly in it."""
        return self.box is not None

    @property
    def box(self) -> Box | None:
        """This describes a loss that is piecewise linear or quadratic in the residual, and is None for any other."""
        return None

    def sharpened(self) -> "Family | None":
        """Return the family with a `box` of which this one is a smoothing."""
        return None

    @property
    def n_predictors(self) -> int:
        """Count the values of eta that a row has. If more than one, they lie along a leading axis."""
        return 1

    @property
    def class_shape(self) -> tuple[int, ...]:
        return (self.n_predictors,) if self.n_predictors > 1 else ()

    @property
    def regular(self) -> bool:
        """Tell whether this is a GLM of one mean and known numbers, whose loss is convex for every eta."""
        convex = self.eta_range == ANY and not self.indefinite
        return isinstance(self, GLM) and convex and not self.estimates and self.n_predictors == 1

    # A family that estimates a number has these three, and a `nuisance` field.

    @property
    def estimates(self) -> bool:
        return False

    def estimate(self, average: Average) -> Array:
        """Find the best `nuisance`, starting from the current one."""
        raise NotImplementedError

    def nuisance_slope(self, eta: Array, y: Array) -> Array:
        """Return each row's term in the estimating equation, which averages to zero at a positive estimate."""
        raise NotImplementedError

    def coupling(self, eta: Array, y: Array) -> Array:
        """Differentiate `slope` in the nuisance."""
        return xp.derivative(lambda nuisance: self.given(nuisance).slope(eta, y), self.nuisance)

    def nuisance_curvature(self, eta: Array, y: Array) -> Array:
        return xp.derivative(lambda nuisance: self.given(nuisance).nuisance_slope(eta, y), self.nuisance)

    def given(self, nuisance: Array | None) -> Self:
        return replaced(self, nuisance=nuisance) if self.estimates else self

    def along(self, axis: int) -> Self:
        """Add an axis to every number, so that they broadcast along rows there."""
        kind: Any  # JAX declares no type for it.
        numbers, kind = jax.tree_util.tree_flatten(self)
        return kind.unflatten([namespace(leaf).expand_dims(leaf, axis) for leaf in numbers]) if numbers else self

    def has_valid_numbers(self) -> Array | bool:
        """Check each member's numbers. Traced ones could not be checked when the family was made."""
        valid: Array | bool = True
        for name, rule in self.rules.items():
            valid = valid & (getattr(self, name) is None or rule.holds(getattr(self, name)))
        return valid

    @property
    def functions(self) -> Link:
        return LINKS[self.link]

    @property
    def eta_range(self) -> tuple[float, float]:
        return self.links[self.link]

    @property
    def edges(self) -> tuple[float, ...]:
        """Near these values of eta, the ends of its range or a pole, the curvature may grow without limit."""
        return (0.0,) if self.link == "inverse" else tuple(filter(math.isfinite, self.eta_range))

    @property
    def label(self) -> str:
        return type(self).__name__ + f" ({self.link} link)" * (len(self.links) > 1)


class GLM(Family):
    """A family that is a distribution, of variance `dispersion * unit_variance(mean) / weight`."""

    dispersed: ClassVar[bool] = False
    """Whether the dispersion is free. If not, it is 1."""

    @abc.abstractmethod
    def unit_variance(self, mean: Array) -> Array:
        """Return the variance at this `mean`, for dispersion 1 and weight 1."""

    @abc.abstractmethod
    def draw(self, key: Array, mean: Array, precision: Array) -> Array:
        """Draw responses with this `mean` from a JAX `key`, where the weight over the dispersion is `precision`."""

    @property
    def natural(self) -> tuple[Function, Function]:
        """These map a mean to the natural parameter, in any units, and back. Only a deviance's split needs them."""
        raise ValueError(f"{type(self).__name__} does not say what its natural parameter is; define `natural`")

    def information(self, eta: Array) -> Array:
        """Return the Fisher information at `eta` of a row of weight 1, at dispersion 1."""
        stretch = xp.derivative(self.mean, eta)
        variance = self.unit_variance(self.mean(eta))
        return xp.where(variance > 0, stretch * (stretch / xp.where(variance > 0, variance, 1)), 0)

    def saturated(self, y: Array, precision: Array) -> Array:
        """Return the log-density of y at the mean y, or NaN if unknown. At another it is `precision * loss` less."""
        return math.nan * y

    def check_drawable(self, weights: Array) -> None:
        """Raise if no distribution has these concrete weights and the family's numbers."""
