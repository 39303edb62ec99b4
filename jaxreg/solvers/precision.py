"""What each dtype can promise."""

from jax.typing import DTypeLike

from jaxreg.array_api import xp
from jaxreg.arrays import Array

WORST_ERROR = 1e-4
# A row's eta may be out by so many tolerances. On ordinary data, the coefficients' test is the stricter.
ROW_SLACK = 300


def default_tol(dtype: DTypeLike, *, batch: bool) -> float:
    if dtype == xp.float64:
        return 1e-6 if batch else 1e-8
    return WORST_ERROR / 4  # the rest is left for rounding


def is_resolved(amplification: Array | float, condition: Array) -> Array:
    """Whether rounding leaves the coefficients meaningful, given the conditioning of the basis and of the Hessian."""
    return 2 * xp.finfo(condition.dtype).eps * amplification * condition**0.5 <= WORST_ERROR
