"""A shared design beside one column that each member has for itself, as in a scan."""

from typing import NamedTuple

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float
from jaxreg.design.dense import SharedDesign
from jaxreg.linalg.blocks import Block
from jaxreg.linalg.products import total


class ExtendedDesign(NamedTuple):
    """A shared design, and a last column that is each member's own. Values for the rows are (n, B)."""

    shared: SharedDesign
    own: Float[Array, "n B"]

    def block(self, block: Block) -> "ExtendedDesign":
        return ExtendedDesign(self.shared.block(block), block.of(self.own, 0))

    @property
    def row_axis(self) -> int:
        return 0

    @property
    def n_columns(self) -> int:
        return self.shared.n_columns + 1

    def matvec(self, coef: Array) -> Array:
        return self.shared.matvec(coef[:-1]) + self.own * coef[-1:]

    def rmatvec(self, values: Array) -> Array:
        values = xp.broadcast_to(values, self.own.shape)
        return xp.concatenate([self.shared.rmatvec(values), total(self.own * values, 0)[None]])

    def moments(self, weights: Array, values: Array) -> Array:
        return self.rmatvec(weights * values)

    def quad_diag(self, matrix: Array) -> Array:
        cross = 2 * self.matvec(matrix[-1]) - self.own * matrix[-1, -1:]
        return self.shared.quad_diag(matrix[:-1, :-1]) + self.own * cross

    def gram(self, weights: Array) -> Array:
        edge = self.rmatvec(weights * self.own)
        corner = self.shared.gram(weights)
        corner = xp.broadcast_to(corner, (*corner.shape[:2], edge.shape[1]))
        return xp.concatenate([xp.concatenate([corner, edge[:-1, None]], axis=1), edge[None]])
