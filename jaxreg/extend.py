"""What a family or a penalty of your own is made from."""

from jaxreg.arrays import namespace, pytree, static
from jaxreg.linalg import variates
from jaxreg.models.families.base import ANY, GLM, POSITIVE, Family
from jaxreg.models.numbers import NON_NEGATIVE_NUMBER, POSITIVE_NUMBER, Rule
from jaxreg.models.penalties import Penalty

__all__ = [
    "ANY",
    "GLM",
    "NON_NEGATIVE_NUMBER",
    "POSITIVE",
    "POSITIVE_NUMBER",
    "Family",
    "Penalty",
    "Rule",
    "namespace",
    "pytree",
    "static",
    "variates",
]
