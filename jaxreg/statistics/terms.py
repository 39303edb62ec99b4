"""What a family says of each row, at a fit."""

from typing import NamedTuple

import numpy as np

from jaxreg.array_api import following, xp
from jaxreg.arrays import Array, Float, namespace
from jaxreg.models.families.base import GLM, Family
from jaxreg.models.families.evaluation import evaluate


class Terms(NamedTuple):
    """Each row's loss and its derivatives, at weight 1. For a multinomial, all but the loss lead with the classes."""

    loss: Float[Array, "... n"]
    slope: Float[Array, "... n"]
    information: Float[Array, "... #n"]  # Fisher's for a distribution, and otherwise the curvature
    mean: Float[Array, "... n"]

    @property
    def residuals(self) -> Array:
        """The working residuals, which are 0 on a row that holds no information."""
        return -self.slope / namespace(self.slope).where(self.information > 0, self.information, np.inf)


def terms_at(family: Family, eta: Array, y: Array) -> Terms:
    """Evaluate a family at `eta`. For a tile, y is (B, n) or (1, n), and the family's numbers are (B,)."""
    with following(eta, y):
        if family.quadratic:
            slope, ones = eta - y, xp.ones((1,) * eta.ndim, eta.dtype)
            return Terms(slope * slope / 2, slope, ones, eta)
        loss = losses_at(family, eta, y)
        family = family.along(1) if y.ndim > 1 else family
        slope = evaluate(family, "slope", eta, y := xp.broadcast_to(y, loss.shape))
        information = mean = evaluate(family, "mean", eta)
        if not isinstance(family, GLM):
            information = evaluate(family, "second_derivative", eta, y)
        elif family.n_predictors == 1:
            information = evaluate(family, "information", eta)
        return Terms(loss, slope, xp.maximum(information, 0), mean)


def losses_at(family: Family, eta: Array, y: Array) -> Array:
    with following(eta, y):
        return evaluate(
            family.along(1) if y.ndim > 1 else family, "loss", eta, xp.broadcast_to(y, eta.shape[-y.ndim :])
        )
