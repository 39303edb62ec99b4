"""The density of each response at its fitted quantile, on which a quantile regression's errors depend.

It is Powell's kernel estimate, with a bandwidth for each row. That is a multiple of the standard error of the row's own
fitted value, as in Brown and Wang's induced smoothing, and so it follows the spread wherever the design can.
"""

import numpy as np

from jaxreg.arrays import Array, Bool, Float, is_traced, namespace, special
from jaxreg.linalg.products import dot, einsum
from jaxreg.linalg.roots import held, root
from jaxreg.linalg.segments import each_matrix
from jaxreg.solvers.normal_equations import orthonormal
from jaxreg.solvers.weighted_design import WeightedDesign

N_ROUNDS, MAX_CHANGE = 4, 3  # of the bandwidths; and the factor by which one may change in a round
KERNEL_SPREAD = 0.6  # in units of Hall and Sheather's reach; a uniform kernel's is 0.58
TAIL_SHARE = 0.42  # of the probability beyond the quantile, which the kernel's spread stays within


def density(tau: Array, sample: WeightedDesign, eta: Float[Array, "*B n"], apart: Bool[Array, "*B n"]) -> Array:
    """Estimate each row's density. The fit passes through the rows that are not `apart`, so they say nothing of it."""
    xp, eps, weights = namespace(eta), float(np.finfo(eta.dtype).eps), sample.weights
    residuals = sample.y - eta
    design = dot(sample.columns, orthonormal(sample.columns, weights, sample.magnitude)[0])
    identity = xp.eye(design.shape[-1], dtype=eta.dtype)[(None,) * (design.ndim - 2)]
    dropped = identity * ~design.any(-2, keepdims=True)

    def gram(values: Array) -> Array:
        return dot(design.mT * values[..., None, :], design)

    middle = gram(tau * (1 - tau) * weights**2 / xp.where(sample.counts > 0, sample.counts, 1))

    def errors(cov: Array) -> Array:
        variances = einsum("...i,...i->...", dot(design, cov), design)
        return root(xp.maximum(variances, eps * variances.max(-1, keepdims=True)))

    noise = errors(middle)  # of the share of responses below the fit, about each row
    reach = xp.minimum(
        xp.maximum(KERNEL_SPREAD * _hall_sheather(tau, sample.size[..., None]), noise),
        TAIL_SHARE * xp.minimum(tau, 1 - tau),
    )
    unit = _mean(xp.abs(residuals), weights)
    step, width = _step(held(sample), held(residuals / unit)), unit + 0 * residuals
    # On few rows, leaving out those on the fit would leave a hole at the kernel's centre.
    credit = 4 * tau * (1 - tau) * xp.minimum(5 * design.any(-2).sum(-1, dtype=eta.dtype) / sample.size, 0.7)[..., None]
    for _ in range(N_ROUNDS):
        width = xp.maximum(width, step / 2)
        kernel = xp.where(apart, 1, xp.clip(4 * step / width, credit, 1)) * xp.exp(-((residuals / width) ** 2) / 2)
        heights = (kernel + eps**0.5) / (width * (2 * np.pi) ** 0.5)
        bread = each_matrix(xp.linalg.inv, gram(weights * heights * unit) + dropped + eps * identity)
        se = unit * errors(dot(dot(bread, middle), bread))
        width = xp.clip(se * reach / noise, width / MAX_CHANGE, width * MAX_CHANGE)
    if not (is_traced(step) or step.any()):
        return heights

    # A discrete response's quantile moves by whole steps, which is likely where tau is near the end of a run of ties.
    def share(side: Array) -> Array:
        return dot(design, dot((weights * (apart & side))[..., None, :], design).mT)[..., 0]

    margin = xp.maximum(xp.minimum(tau - share(residuals < 0), 1 - tau - share(residuals > 0)), 0) / noise
    # A fit that lies on no ties, and slopes across many steps, averages them out.
    tied = (sample.counts * ~apart).sum(-1, keepdims=True) > 2 * design.shape[-1]
    slope = _mean(xp.square(eta - _mean(eta, weights)), weights) / xp.where(step > 0, step, 1) ** 2
    chance = xp.exp(-(margin**2) / 4 - xp.where(tied, 0, 2 * slope)) / 4
    return heights / xp.sqrt(1 + chance * (step / se) ** 2)


def _hall_sheather(tau: Array, n: Array) -> Array:
    """Return Hall and Sheather's bandwidth for a test at 5%, as a probability."""
    xp = namespace(tau, n)
    squared = special(xp).ndtri(tau) ** 2
    return xp.cbrt(1.959964**2 / n * 1.5 * xp.exp(-squared) / (2 * np.pi) / (2 * squared + 1))


def _step(sample: WeightedDesign, distances: Array) -> Array:
    """Return the mean gap from a response near the fit to the next distinct one. One without a tie counts as 0."""
    xp, weights = namespace(distances), sample.weights
    y = xp.where(weights > 0, sample.y, np.inf) + xp.zeros_like(distances)
    order = xp.argsort(y, axis=-1)
    rows = (y, weights * xp.exp(-2 * distances**2), xp.broadcast_to(sample.counts, y.shape))
    y, near, counts = (xp.take_along_axis(each, order, -1) for each in rows)
    end = xp.full_like(y[..., :1], np.inf)
    before, after = xp.concatenate([-end, y[..., :-1]], -1), xp.concatenate([y[..., 1:], end], -1)
    lower = xp.maximum.accumulate(xp.where(before < y, before, -np.inf), axis=-1)
    upper = xp.minimum.accumulate(xp.where(after > y, after, np.inf)[..., ::-1], axis=-1)[..., ::-1]
    gaps, tied = xp.minimum(y - lower, upper - y), (before == y) | (after == y) | (counts > 1)
    return _mean(xp.where(tied & (gaps < np.inf), gaps, 0), near)


def _mean(values: Array, weights: Array) -> Array:
    return (values * weights).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)
