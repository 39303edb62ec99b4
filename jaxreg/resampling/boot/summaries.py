"""Summaries over refits, some of which may have failed."""

from jaxreg.arrays import Array, namespace


def mean_and_spread(values: Array, used: Array) -> tuple[Array, Array, Array]:
    """Return the mean, standard deviation and number of the `used` values on the first axis; NaN if too few."""
    xp = namespace(values)
    count = xp.broadcast_to(used, values.shape).sum(0).astype(values.dtype)
    mean = xp.where(used, values, 0).sum(0) / xp.maximum(count, 1)
    deviations = xp.where(used, values, mean[None]) - mean[None]
    reach = xp.abs(deviations).max(0)  # in units of which no square overflows
    squares = xp.square(deviations / xp.where(reach == 0, 1, reach)[None]).sum(0) / xp.maximum(count - 1, 1)
    spread = reach * xp.sqrt(xp.where(reach == 0, 1, squares))
    return xp.where(count > 0, mean, xp.nan), xp.where(count > 1, spread, xp.nan), count


def quantile(values: Array, used: Array, level: Array | float, *, upper: bool) -> Array:
    """Return NumPy's quantile of the `used` values on the first axis. A NaN is beyond the `upper` or lower end."""
    xp = namespace(values)
    values = xp.where(xp.isnan(values), xp.inf if upper else -xp.inf, values)
    ordered = xp.sort(xp.where(used, values, xp.inf), axis=0)
    count = used.sum(0)
    position = level * xp.maximum(count - 1, 0).astype(values.dtype)
    below, above = (
        xp.take_along_axis(ordered, index.astype(int)[None], axis=0)[0]
        for index in (xp.floor(position), xp.ceil(position))
    )
    finite = xp.isfinite(below) & xp.isfinite(above)
    between = xp.where(finite, below, 0) + position % 1 * (xp.where(finite, above, 0) - xp.where(finite, below, 0))
    return xp.where(count > 0, xp.where(finite, between, above if upper else below), xp.nan)


def sparsity(residuals: Array, counted: Array, tau: Array) -> Array:
    """Return one over the density of the `counted` residuals at their `tau` quantile."""
    xp, n = namespace(residuals), counted.sum().astype(residuals.dtype)
    reach = xp.minimum(2 * xp.sqrt(tau * (1 - tau)) / xp.cbrt(n), xp.minimum(tau, 1 - tau))
    low, high = (quantile(residuals, counted, tau + way * reach, upper=way > 0) for way in (-1, 1))
    return (high - low) / (2 * reach)
