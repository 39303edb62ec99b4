"""Forward-mode differentiation of elementwise NumPy code, so that a family needs no derivatives written by hand."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Rules = Sequence[Callable[..., Any] | None]
"""For each argument, `rule(tangent, value, *arguments)` gives its term in the value's tangent."""

_RULES: dict[Any, Rules] = {
    np.add: (lambda t, *_: t, lambda t, *_: t),
    np.subtract: (lambda t, *_: t, lambda t, *_: -t),
    np.multiply: (lambda t, _, a, b: t * b, lambda t, _, a, b: t * a),
    np.divide: (lambda t, _, a, b: t / b, lambda t, value, a, b: -t * value / b),
    np.power: (lambda t, _, a, b: t * b * a ** (b - 1), None),
    np.minimum: (lambda t, _, a, b: np.where(a < b, t, 0), lambda t, _, a, b: np.where(a < b, 0, t)),
    np.maximum: (lambda t, _, a, b: np.where(a > b, t, 0), lambda t, _, a, b: np.where(a > b, 0, t)),
    np.where: (None, lambda t, _, mask, *__: np.where(mask, t, 0), lambda t, _, mask, *__: np.where(mask, 0, t)),
    np.negative: (lambda t, *_: -t,),
    np.absolute: (lambda t, _, x: t * np.sign(x),),
    np.square: (lambda t, _, x: 2 * t * x,),
    np.sqrt: (lambda t, value, _: t / (2 * value),),
    np.exp: (lambda t, value, _: t * value,),
    np.expm1: (lambda t, value, _: t * (value + 1),),
    np.log: (lambda t, _, x: t / x,),
    np.log1p: (lambda t, _, x: t / (1 + x),),
    np.tanh: (lambda t, value, _: t * (1 - value * value),),
}
_levels = itertools.count()


class Dual(np.lib.mixins.NDArrayOperatorsMixin):
    """A value and its tangent. Either may be a `Dual` of a lower level, which gives higher derivatives."""

    def __init__(self, value: Any, tangent: Any, level: int) -> None:
        self.value, self.tangent, self.level = value, tangent, level
        self.shape, self.ndim, self.dtype = value.shape, value.ndim, value.dtype

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any) -> Any:
        if ufunc in _RULES:
            return apply(ufunc, _RULES[ufunc], arguments)
        result = ufunc(*map(stop_gradient, arguments))
        return result if result.dtype == bool or ufunc is np.sign else NotImplemented

    def __array_function__(self, function: Any, types: Any, arguments: Sequence[Any], options: Any) -> Any:
        return apply(function, _RULES[function], arguments)


def apply(function: Callable[..., Any], rules: Rules, arguments: Sequence[Any]) -> Any:
    """Call a function of plain arrays with arguments that may be dual."""
    levels = [argument.level for argument in arguments if type(argument) is Dual]
    if not levels:
        return function(*arguments)
    level = max(levels)
    moving = [type(argument) is Dual and argument.level == level for argument in arguments]
    values = [argument.value if moves else argument for argument, moves in zip(arguments, moving, strict=True)]
    value = apply(function, rules, values)
    first, *others = (
        rule(argument.tangent, value, *values)
        for rule, argument, moves in zip(rules, arguments, moving, strict=True)
        if moves and rule
    )
    return Dual(value, sum(others, first), level)


def derivative(function: Callable[[Any], Any], x: Any) -> Any:
    """Differentiate an elementwise function, which may return a tuple."""
    level = next(_levels)

    def tangent(result: Any) -> Any:
        if type(result) is not Dual or result.level != level:
            return np.zeros(result.shape, result.dtype)
        return result.tangent if result.tangent.shape == result.shape else result.tangent + tangent(result.value)

    results = function(Dual(x, np.ones((), x.dtype), level))
    return tuple(map(tangent, results)) if isinstance(results, tuple) else tangent(results)


def stop_gradient(x: Any) -> Any:
    return stop_gradient(x.value) if type(x) is Dual else x
