"""The check that every part of a model runs on its numbers."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, is_traced
from jaxreg.models.named import Named

Number: TypeAlias = Array | float
"""A model's number as a user gives it. By the time that a solver sees it, it is an array."""


class Rule(NamedTuple):
    """What a number must be: in words, and as an elementwise test."""

    wanted: str
    holds: Callable[[Array], Array | bool]


POSITIVE_NUMBER = Rule("finite and positive", lambda value: (value > 0) & (value < math.inf))
NON_NEGATIVE_NUMBER = Rule("finite and non-negative", lambda value: (value >= 0) & (value < math.inf))


def check_number(owner: object, name: str, rule: Rule) -> None:
    """Refuse a concrete value of `owner.name` that breaks the rule, and store a list as one array."""
    label, value = f"{type(owner).__name__}: {name}", getattr(owner, name)
    named = isinstance(value, Named)
    numbers = checked(label, value.values if named else value, rule)
    object.__setattr__(owner, name, Named(numbers, value.names) if named else numbers)


def checked(label: str, value: Number, rule: Rule) -> Number:
    if is_traced(value):
        return jnp.asarray(value) if isinstance(value, list | tuple) else value
    numbers = np.asarray(value)
    if numbers.dtype.kind in "OSUcMm" or np.ma.is_masked(value) or not np.all(rule.holds(numbers)):
        raise ValueError(f"{label} must be {rule.wanted}, got {value!r}")
    return numbers if isinstance(value, list | tuple | range) or hasattr(value, "to_numpy") else value
