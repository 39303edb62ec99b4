"""Arithmetic on a formula's integers and booleans that neither wraps round nor loses digits."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.inputs.levels import MAX_EXACT

OPERATORS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Pow": operator.pow,
    "USub": operator.neg,
}
_LOGICAL = (np.invert, np.bitwise_and, np.bitwise_or, np.bitwise_xor)


def exactly(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call a function on 64-bit integers, which keep every digit of an id, and on floats, which show any overflow.

    In arithmetic a boolean counts as 0 or 1, so that a sum of booleans is a count.
    """
    arithmetic = function in OPERATORS.values() or (isinstance(function, np.ufunc) and function not in _LOGICAL)
    whole = [_kind(argument) in ("iub" if arithmetic else "iu") for argument in arguments]
    if not any(whole):
        return function(*arguments, **options)

    def call(dtype: Any) -> Any:
        cast = (
            own.astype(dtype) if is_whole and (dtype is float or own.dtype not in (np.uint64, object)) else own
            for own, is_whole in zip(arguments, whole, strict=True)
        )
        return function(*cast, **options)

    try:
        rounded = call(float)
    except Exception:  # The function needs integers, as an index does.
        return call(np.int64)
    try:
        exact = call(np.int64)
    except (ArithmeticError, TypeError, ValueError):  # NumPy refuses a negative power of an integer, for one.
        return rounded
    if _kind(rounded) not in "fb" or _kind(exact) not in "iufb":
        return exact
    own, wide = np.asarray(exact, float), np.asarray(rounded, float)
    if _kind(exact) in "iu" and (own == wide).all():
        return exact
    if any(is_whole and (abs(each) > MAX_EXACT).any() for each, is_whole in zip(arguments, whole, strict=True)):
        return rounded if (abs(own - wide) > 2.0**62).any() else exact  # Wrapping round moves a value by 2**64.
    return exact if _kind(exact) in "iu" and np.allclose(own, wide, rtol=1e-12, atol=0) else rounded


def method(name: str) -> Callable[..., Any]:
    """Make a method a function, so that `exactly` sees its object among the arguments."""
    return lambda owner, /, *arguments, **options: getattr(owner, name)(*arguments, **options)


def _kind(value: Any) -> str:
    is_array = isinstance(value, pd.Series | np.ndarray) and isinstance(value.dtype, np.dtype)
    if is_array and value.dtype == object and value.ndim == 1:  # Integers beyond 64 bits are held as Python's.
        return "i" if pd.api.types.infer_dtype(value, skipna=False) == "integer" else "O"
    return value.dtype.kind if is_array else "O"
