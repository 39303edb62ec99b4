"""The datafit with one linear predictor for each class. Coefficients are stacked class by class, as (K k, B).

The Hessian of a softmax is a sum over pairs of classes: `p_c * p_d` times the square of the change in their
difference. Summed so, it needs one Gram matrix a pair, and never computes `1 - p`.
"""

import dataclasses

import numpy as np

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Bool, Float, Int
from jaxreg.design import SharedDesign
from jaxreg.linalg.inverse import diagonal, identity_like
from jaxreg.linalg.products import einsum, fold, matmul
from jaxreg.models.families.base import LINEAR_CURVATURE
from jaxreg.models.families.multinomial import indicators
from jaxreg.solvers.objective.datafit import Datafit


@dataclasses.dataclass(frozen=True)
class MultinomialDatafit(Datafit):
    """Its `curvatures` are the weighted probabilities, with the classes on a leading axis."""

    centred: Bool[Array, "#k #B"]
    """These columns' coefficients sum to zero over the classes, since nothing else decides that sum."""

    def each(self, method: str, eta: Array) -> Array:
        return getattr(self.family, method)(eta, self.y)

    def per_row(self, curvatures: Array) -> Array:
        return fold("add", curvatures * (1 - curvatures * _reciprocal(fold("add", curvatures))))[0]

    def gram_matvec(self, curvatures: Array, vector: Array) -> Array:
        weighted = curvatures * self._matvec(vector)
        product = self._rmatvec(weighted - curvatures * fold("add", weighted) * _reciprocal(fold("add", curvatures)))
        return product + self._anchor(curvatures)[None] * (vector - self.normalised(vector))

    def gram_block(self, curvatures: Array, columns: Array) -> Array:
        assert isinstance(self.design, SharedDesign)
        classes, columns = xp.divmod(columns, self.design.n_columns)
        rows = self.design.rows[:, columns]
        weighted = rows * curvatures[classes, :, 0].T
        own = xp.where(classes[:, None] == classes[None], matmul(weighted.T, rows), 0)
        anchored = xp.where((columns[:, None] == columns[None]) & self.centred[columns], self._anchor(curvatures)[0], 0)
        return own - matmul((weighted * _reciprocal(curvatures.sum(0))).T, weighted) + anchored / len(curvatures)

    def normalised(self, coef: Array) -> Array:
        by_class = self._by_class(coef)
        return (by_class - xp.where(self.centred[None], by_class.mean(0, keepdims=True), 0)).reshape(len(coef), -1)

    def _contrasts(self, eta: Array, move: Array) -> tuple[Array, Array]:
        likeliest = eta.argmax(0)[None]
        return eta - xp.take_along_axis(eta, likeliest, 0), move - xp.take_along_axis(move, likeliest, 0)

    def _curvatures(self, eta: Array, clipped: Array | None) -> Array:
        chances = self.family.mean(eta)
        if self.floored:
            floor = LINEAR_CURVATURE / (1 + self.each("loss", eta))
            chances = xp.where(indicators(self.y, len(eta)), xp.fmax(chances, floor[None]), chances)
        return self._weighted(chances)

    def _gram(self, curvatures: Array) -> Array:
        pairs, incidence = self.pairs
        k, n_classes = self.design.n_columns, len(curvatures)
        scale = _reciprocal(fold("add", curvatures))[0]
        grams = xp.map(lambda pair: self.design.gram(curvatures[pair[0]] * scale * curvatures[pair[1]]), pairs)
        slot = np.zeros((n_classes, n_classes), np.int32)
        slot[tuple(pairs.T)] = slot[tuple(pairs.T[::-1])] = np.arange(len(pairs))
        own = einsum("pc,pijb->cijb", abs(incidence), grams)
        blocks = xp.where(np.eye(n_classes, dtype=bool)[..., None, None, None], own[None], -grams[slot])
        # No step is asked for along a centred column's sum, so any curvature there serves to make the matrix regular.
        level = diagonal(own.mean(0)).max(0)
        centred = self.centred if len(level) > 1 else self.centred.all(1, keepdims=True)  # a tile may pool its Hessian
        anchor = xp.where(centred, level[None] / n_classes, 0)
        blocks = blocks + (xp.eye(k, dtype=blocks.dtype)[..., None] * anchor[None])[None, None]
        matrix = blocks.transpose(0, 2, 1, 3, 4).reshape(n_classes * k, n_classes * k, -1)
        # Where some margins have run off, rounding could leave no step by which to prove separation.
        return matrix + identity_like(matrix) * (8 * xp.finfo(level.dtype).eps * level)[None, None]

    def _anchor(self, curvatures: Array) -> Array:
        return self.per_row(curvatures).sum(self.design.row_axis) / len(curvatures)

    @property
    def pairs(self) -> tuple[Int[np.ndarray, "P 2"], Float[np.ndarray, "P K"]]:
        """These are the pairs of classes, and their differences as a matrix."""
        identity = np.eye(self.family.n_predictors, dtype=self.y.dtype)
        pairs = np.column_stack(np.triu_indices(len(identity), 1)).astype(np.int32)
        return pairs, identity[pairs[:, 0]] - identity[pairs[:, 1]]

    def _by_class(self, coef: Array) -> Array:
        return coef.reshape(self.family.n_predictors, -1, coef.shape[1])

    def _matvec(self, coef: Array) -> Array:
        return xp.map(self.design.matvec, self._by_class(coef))

    def _rmatvec(self, values: Array) -> Array:
        products = xp.map(self.design.rmatvec, values)
        return products.reshape(-1, products.shape[-1])


def _reciprocal(values: Array) -> Array:
    return xp.where(values == 0, 0, 1 / values)
