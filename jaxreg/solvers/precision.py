"""What each dtype can promise, and the solvers' safety factors. `exponents` has the powers of epsilon."""

from jax.typing import DTypeLike

from jaxreg.array_api import xp
from jaxreg.arrays import Array

WORST_ERROR = 1e-4  # No fit is OK if rounding could leave a greater relative error in its coefficients.
ROW_SLACK = 300  # A row's eta may be out by so many tolerances, so that on ordinary data the coefficients decide.
GRAM_SAFETY = 100  # The tolerance must exceed a Gram matrix's rounding by this, since its condition is only estimated.
GRAM_SCHMIDT_SAFETY = 16  # The same holds for Gram-Schmidt, whose amplification is known but whose errors add up.
REFINEMENT_SAFETY = 1e4  # Refining least squares is cheap, so it goes on until the error is this far inside.
FLOAT32_SAFETY = 4  # Float32 passes aim this far inside, since one more costs far less than a second in float64.
RATE_SAFETY = 3.0  # A kept Hessian's rate of convergence is seen along one step, and may be so much worse on the next.
PROXIMAL_SAFETY = 3.0  # A proximal step is inexact, so the error that is left may be so many times its estimate.


def default_tol(dtype: DTypeLike, *, batch: bool) -> float:
    if dtype == xp.float64:
        return 1e-6 if batch else 1e-8
    return WORST_ERROR / 4  # the rest is left for rounding


def is_resolved(amplification: Array | float, condition: Array) -> Array:
    """Tell whether rounding leaves the coefficients meaningful, given the basis's and the Hessian's conditioning."""
    return 2 * xp.finfo(condition.dtype).eps * amplification * condition**0.5 <= WORST_ERROR
