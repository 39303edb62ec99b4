"""The check that every part of a model runs on its numbers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, is_traced
from jaxreg.models.named import Named


class Rule(NamedTuple):
    """What a number must be: in words, and as an elementwise test."""

    wanted: str
    holds: Callable[[Array], Array]


POSITIVE_NUMBER = Rule("finite and positive", lambda value: (value > 0) & (value < math.inf))
NON_NEGATIVE_NUMBER = Rule("finite and non-negative", lambda value: (value >= 0) & (value < math.inf))


def check_number(owner: object, name: str, rule: Rule) -> None:
    """Refuse a concrete value of `owner.name` that breaks the rule, and store a list as one array."""
    object.__setattr__(owner, name, checked(f"{type(owner).__name__}: {name}", getattr(owner, name), rule))


def checked(label: str, value: Array, rule: Rule) -> Array:
    if isinstance(value, Named):
        return Named(checked(label, value.values, rule), value.names)
    if is_traced(value):
        return jnp.asarray(value) if isinstance(value, list | tuple) else value
    numbers = np.asarray(value)
    if numbers.dtype.kind in "OSUcMm" or np.ma.is_masked(value) or not np.all(rule.holds(numbers)):
        raise ValueError(f"{label} must be {rule.wanted}, got {value!r}")
    return numbers if isinstance(value, list | tuple | range) or hasattr(value, "to_numpy") else value
