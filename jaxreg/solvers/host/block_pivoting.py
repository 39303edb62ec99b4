"""The exact minimum of a quadratic plus a kink at 0 in each coefficient: a lasso term, a bound on its sign, or both."""

import math
from typing import NamedTuple

import numpy as np

MAX_PIVOTS = 60
PATIENCE = 2


class SubgradientBounds(NamedTuple):
    """What it costs to move each coefficient up from 0, and down. A forbidden side costs infinity."""

    up: np.ndarray
    down: np.ndarray

    def slopes(self, signs: np.ndarray) -> np.ndarray:
        return np.where(signs > 0, self.up, -self.down)

    def excess(self, pull: np.ndarray) -> np.ndarray:
        """By how much a gradient outweighs the kink."""
        return np.maximum(-pull - self.up, pull - self.down)


class ActiveSet(NamedTuple):
    coef: np.ndarray
    pull: np.ndarray  # the quadratic's gradient there
    active: np.ndarray  # the places of the coefficients that are not held at 0
    factor: np.ndarray  # Cholesky's lower one, of their Hessian


def pivot(
    hessian: np.ndarray,
    linear: np.ndarray,
    kinks: SubgradientBounds,
    start: np.ndarray,
    signs: np.ndarray,
    room: int,
    slack: float,
    last: ActiveSet | None = None,
) -> ActiveSet | None:
    """Minimise `coef @ (linear + hessian @ coef / 2)` and the kinks, with at most `room` coefficients other than 0.

    This is block principal pivoting (Júdice and Pires, 1994) from a guess at the `signs`. It changes all wrong signs
    at once. If that stops helping, it begins again from `start` and changes one at a time, never going uphill.
    The `last` face on this Hessian lends its factor.
    """
    from scipy.linalg import lapack  # slow to import

    free, point, pull = kinks.up + kinks.down == 0, start, None
    fewest, patience = math.inf, 0
    for _ in range(MAX_PIVOTS + 2 * len(start)):
        (active,) = np.logical_or(signs, free).nonzero()
        if len(active) > room and patience >= 0:
            excess = kinks.excess(linear + hessian @ start if pull is None else pull)
            signs[active[np.argsort(-np.where(free | (start != 0), np.inf, excess)[active])[room:]]] = 0
            (active,) = np.logical_or(signs, free).nonzero()
        coef, factor = np.zeros(len(start)), np.ones((0, 0))
        forces = -(linear + kinks.slopes(signs))[active]
        if len(active) and last and np.array_equal(active, last.active):
            factor, coef[active] = last.factor, lapack.dpotrs(last.factor, forces, 1)[0]
        elif len(active):
            face = hessian[active].take(active, 1).T
            factor, coef[active], failed = lapack.dposv(face, forces, 1, overwrite_a=True)
            if failed:
                return None
        pull = linear + hessian @ coef
        excess = kinks.excess(pull)
        wrong = np.where(signs, coef * signs < 0, excess > slack) > free
        if (n_wrong := int(np.count_nonzero(wrong))) == 0:
            return ActiveSet(coef, pull, active, factor)
        leaving = wrong & (signs != 0)
        if patience >= 0:
            fewest, patience = min(fewest, n_wrong), PATIENCE if n_wrong < fewest else patience - 1
            signs = np.where(wrong, -np.sign(pull) * ~leaving, signs) if patience >= 0 else np.sign(start)
        elif leaving.any():
            lengths = np.where(leaving, point / (point - coef), np.inf)
            signs[lengths.argmin()] = 0
            point = point + lengths.min() * (coef - point)
        else:
            point, steepest = coef, np.where(wrong, excess, 0).argmax()
            signs[steepest] = -np.sign(pull[steepest])
    return None
