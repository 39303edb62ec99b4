"""Exactly collinear columns in a shared design, such as a full set of dummies beside the intercept.

Left in, they would send every member to the fallback. Instead the batched route fits without the redundant
columns, and then moves each member to its own solution of least norm.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.arrays import Array, Bool, Float
from jaxreg.design import SharedDesign
from jaxreg.linalg.inverse import invert
from jaxreg.linalg.products import apply
from jaxreg.solvers.geometry.rank import NullSpace
from jaxreg.solvers.problem import Problem


class Aliases(NamedTuple):
    basis: Float[Array, "k d"]  # standard null directions, each 1 in one dropped column and 0 in the others
    dropped: Bool[Array, "k 1"]
    null_vector: Float[Array, "k 1"]  # in the user's units

    def without_dropped(self) -> Float[Array, "k k"]:
        """Map standard coefficients to those that fit alike and are 0 in the dropped columns."""
        identity = np.eye(len(self.basis))
        return identity - self.basis @ identity[self.dropped[:, 0]]

    def shortest(self, standard: Float[Array, "k B"], unit: Array) -> Float[Array, "k B"]:
        """Return the equivalent of `standard` that makes `unit * standard` shortest."""
        directions = SharedDesign.for_many(self.basis, pairs=True)
        weights = unit * unit
        inverse = invert(directions.gram(weights))
        return standard - directions.matvec(apply(inverse, directions.rmatvec(weights * standard)))


def find_aliases(problem: Problem, norm_weights: Float[np.ndarray, "n 1"]) -> Aliases | None:
    """Find the aliases among the rows of positive weight. The data must be NumPy's, as their number sets a shape."""
    from scipy import linalg  # slow to import, and seldom needed

    design = np.where(norm_weights > 0, problem.design()[0].T, 0)
    space = NullSpace.of(design, norm_weights, np.full((design.shape[1], 1), True), problem.intercept)
    row_space, constant, null_vector = space.whitening.row_space, space.scaling.constant, space.generic_direction()
    # Constant columns are dropped in any case.
    basis = linalg.null_space(np.vstack([row_space.T, np.diag(constant[:, 0])]), rcond=1e-3)
    if not basis.size:
        return None
    chosen = np.sort(linalg.qr(basis.T, mode="r", pivoting=True)[1][: basis.shape[1]])
    dropped = np.isin(np.arange(len(basis)), chosen)[:, None]
    return Aliases(basis @ np.linalg.inv(basis[chosen]), dropped, null_vector)
