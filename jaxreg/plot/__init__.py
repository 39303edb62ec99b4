"""Pictures of results, by matplotlib. Each function draws on `ax`, or on new axes, and returns them."""

from jaxreg.plot.curves import band, quantile_fan, refits
from jaxreg.plot.estimates import distribution, intervals
from jaxreg.plot.rows import leverage, qq, residuals, scale_location
from jaxreg.plot.tuning import bias_variance, cross_validation, path

__all__ = [
    "band",
    "bias_variance",
    "cross_validation",
    "distribution",
    "intervals",
    "leverage",
    "path",
    "qq",
    "quantile_fan",
    "refits",
    "residuals",
    "scale_location",
]
