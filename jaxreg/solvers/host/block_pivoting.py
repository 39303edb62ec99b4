"""Block principal pivoting, which exactly minimises a quadratic under a lasso term, bounds on signs, or both."""

import math
from typing import NamedTuple

import numpy as np

from jaxreg.arrays import Array, Float, Int

MAX_PIVOTS = 60
PATIENCE = 2


class SubgradientBounds(NamedTuple):
    """What it costs to move each coefficient up from 0, and down. A forbidden side costs infinity."""

    up: Float[Array, " k"]
    down: Float[Array, " k"]

    def slopes(self, signs: np.ndarray) -> np.ndarray:
        return np.where(signs > 0, self.up, -self.down)

    def excess(self, gradient: Array) -> np.ndarray:
        """Return how far the gradient violates the KKT conditions of a coefficient at 0."""
        return np.maximum(-gradient - self.up, gradient - self.down)


class ActiveSet(NamedTuple):
    coef: Float[np.ndarray, " k"]
    gradient: Float[Array, " k"]  # the quadratic's gradient there
    active: Int[np.ndarray, " m"]  # the places of the coefficients that are not held at 0
    factor: Float[np.ndarray, "m m"]  # Cholesky's lower one, of their Hessian


def pivot(
    hessian: Array,
    linear: Array,
    subgradients: SubgradientBounds,
    start: Array,
    signs: np.ndarray,
    room: int,
    slack: float,
    last: ActiveSet | None = None,
) -> ActiveSet | None:
    """Minimise `coef @ (linear + hessian @ coef / 2)` plus the penalty, with at most `room` active coefficients.

    The method (Júdice and Pires, 1994) starts from a guess at the `signs`. It changes all wrong signs
    at once. If that stops helping, it begins again from `start` and changes one at a time, never going uphill.
    The `last` active set on this Hessian lends its factor.
    """
    from scipy.linalg import lapack  # slow to import

    free, point, gradient = subgradients.up + subgradients.down == 0, start, None
    fewest, patience = math.inf, 0
    for _ in range(MAX_PIVOTS + 2 * len(start)):
        (active,) = np.logical_or(signs, free).nonzero()
        if len(active) > room and patience >= 0:
            excess = subgradients.excess(linear + hessian @ start if gradient is None else gradient)
            signs[active[np.argsort(-np.where(free | (start != 0), np.inf, excess)[active])[room:]]] = 0
            (active,) = np.logical_or(signs, free).nonzero()
        coef, factor = np.zeros(len(start)), np.ones((0, 0))
        forces = -(linear + subgradients.slopes(signs))[active]
        if len(active) and last and np.array_equal(active, last.active):
            factor, coef[active] = last.factor, lapack.dpotrs(last.factor, forces, 1)[0]
        elif len(active):
            block = hessian[active].take(active, 1).T
            factor, coef[active], failed = lapack.dposv(block, forces, 1, overwrite_a=True)
            if failed:
                return None
        gradient = linear + hessian @ coef
        excess = subgradients.excess(gradient)
        wrong = np.where(signs, coef * signs < 0, excess > slack) > free
        if (n_wrong := int(np.count_nonzero(wrong))) == 0:
            return ActiveSet(coef, gradient, active, factor)
        leaving = wrong & (signs != 0)
        if patience >= 0:
            fewest, patience = min(fewest, n_wrong), PATIENCE if n_wrong < fewest else patience - 1
            signs = np.where(wrong, -np.sign(gradient) * ~leaving, signs) if patience >= 0 else np.sign(start)
        elif leaving.any():
            lengths = np.where(leaving, point / (point - coef), np.inf)
            signs[lengths.argmin()] = 0
            point = point + lengths.min() * (coef - point)
        else:
            point, steepest = coef, np.where(wrong, excess, 0).argmax()
            signs[steepest] = -np.sign(gradient[steepest])
    return None
