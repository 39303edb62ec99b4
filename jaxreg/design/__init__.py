"""Design matrices, as the solvers see them: by their products with a tile of members.

There are `n` rows, `k` columns and `B` members; an axis of length 1 in place of `B` is shared by all. Coefficients are
(k, B). Arrays with a value for each row are (n, B) or (B, n), whichever their design multiplies faster.
"""

from typing import Protocol

from jaxreg.arrays import Array, Float
from jaxreg.design.dense import MAX_PAIRED, SharedDesign
from jaxreg.design.per_member import OwnDesigns
from jaxreg.design.stacked import ExtendedDesign
from jaxreg.design.standardised import StandardisedDesign
from jaxreg.linalg.blocks import Block

__all__ = ["MAX_PAIRED", "Design", "ExtendedDesign", "HeldDesign", "OwnDesigns", "SharedDesign", "StandardisedDesign"]


class Design(Protocol):
    """All that Newton's loop asks of a design. One that has these need never be held as a dense matrix."""

    @property
    def row_axis(self) -> int:
        """This is the axis of the rows, in an array of values for them."""

    @property
    def n_columns(self) -> int: ...

    def block(self, block: Block) -> "Design":
        """Return the design of some consecutive rows."""

    def matvec(self, coef: Float[Array, "k B"]) -> Array:
        """Return `X @ coef`."""

    def rmatvec(self, values: Array) -> Float[Array, "k B"]:
        """Return `X.T @ values`."""

    def moments(self, weights: Array, values: Array) -> Float[Array, "k B"]:
        """Return `X.T @ (weights * values)`."""

    def gram(self, weights: Array) -> Float[Array, "k k B"]:
        """Return `X.T @ diag(weights) @ X`."""

    def quad_diag(self, matrix: Float[Array, "k k B"]) -> Array:
        """Return `diag(X @ matrix @ X.T)` for each member's symmetric `matrix`."""


HeldDesign = SharedDesign | OwnDesigns
"""The designs whose standard columns are held in memory, so that they can also `take_rows`."""
