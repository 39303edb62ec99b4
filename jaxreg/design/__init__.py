"""Design matrices."""

from jaxreg.design.dense import *
