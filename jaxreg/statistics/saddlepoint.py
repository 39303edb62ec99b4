"""The tail of a score statistic that is far from normal, as the normal deviate that has the same tail.

A score is a sum over the rows. If a few rows or a few events carry it, the central limit theorem says little about
its far tail, but its cumulant generating function still says all. Arrays lead with a tile's members.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxreg.array_api import iterate
from jaxreg.arrays import Array, Float, namespace, special
from jaxreg.linalg.products import dot
from jaxreg.linalg.roots import held

MAX_STEPS = 50
MAX_JARQUE_BERA = 13.8  # which normal residuals pass 999 times in 1,000
ATOMS = 96  # values that stand for all the residuals
SIDE = 16  # The inversion integral has the square of this many nodes.
SMOOTHING = 0.6  # of the nodes' resolution, which damps the last of them by exp(-7)
LARGE_SHARE = 0.7  # of the largest multiplier, so that a dose of 2 is set apart from doses of 1


def count_deviate(score: Array, jumps: Array, mean: Array, weights: Array, dispersion: Array) -> Array:
    """Compare `score` (B,) with the sum of `jumps * (count - mean)` over rows (B, n), by Barndorff-Nielsen's r*.

    A row adds up `weights` counts, each of variance `mean + dispersion * mean**2`. So `dispersion` (B, 1) is -1 for
    a binomial, 0 for Poisson's law and `1 / theta` for a negative binomial.

    A uniform variate as wide as a typical jump is added to the sum. On a lattice that gives the mid-p-value, and it
    keeps the saddlepoint finite where the score is the greatest possible, as in a separated fit.
    """
    xp = namespace(score)
    variance = weights * mean * (1 + dispersion * mean)
    squares = variance * jumps * jumps
    span = (squares * xp.abs(jumps)).sum(1) / squares.sum(1)
    sign = xp.where(score < 0, -1, 1).astype(score.dtype)
    jumps, target = jumps * (sign / span)[:, None], xp.abs(score) / span
    parts = (jumps, mean, weights, xp.where(dispersion == 0, 1e-12, dispersion))
    fixed, aim = held((parts, target))

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        tilt, low, high, _, count = state
        slope, curvature = _count_cumulants(tilt, *fixed, valued=False)[1:]
        below = slope < aim  # NaN lies beyond a negative binomial's pole
        low, high = xp.where(below, tilt, low), xp.where(below, high, tilt)
        aimed = xp.minimum(tilt + (aim - slope) / curvature, 2 * tilt + 1)
        new = xp.where((aimed >= low) & (aimed <= high), aimed, (low + high) / 2)
        return new, low, high, xp.abs(new - tilt) > 1e-3 * tilt, count + 1

    start = xp.log1p(aim / held(squares.sum(1) / span**2 + 1 / 12))  # which would be exact for Poisson counts
    state: tuple[Array, ...] = (start, 0 * start, start + np.inf, start == start, xp.zeros((), np.int32))
    tilt = iterate(lambda state: state[3].any() & (state[4] < MAX_STEPS), advance, state)[0]
    if xp is not np:  # one more step carries the derivatives
        slope, curvature = _count_cumulants(tilt, *parts, valued=False)[1:]
        tilt += (target - slope) / curvature
    value, _, curvature = _count_cumulants(tilt, *parts, valued=True)
    root = xp.sqrt(xp.maximum(2 * (tilt * target - value), 1e-6))
    adjusted = root + xp.log(xp.maximum(tilt * xp.sqrt(curvature), 1e-6) / root) / root
    return sign * xp.where(root > 0.1, xp.maximum(adjusted, 0), root)


def _count_cumulants(
    tilt: Array, jumps: Array, mean: Array, weights: Array, dispersion: Array, *, valued: bool
) -> tuple[Array, Array, Array]:
    """Return the cumulant generating function, if it is to be `valued`, and its first two derivatives."""
    xp = namespace(tilt)
    exponent = xp.minimum(tilt[:, None] * jumps, float(np.log(np.finfo(jumps.dtype).max)) / 2)
    growth = xp.expm1(exponent)
    shortfall = growth * (dispersion * mean)
    tilted = mean * (1 + growth) / xp.where(shortfall < 1, 1 - shortfall, np.nan)
    weighted = weights * jumps
    slope = (weighted * (tilted - mean)).sum(1)
    curvature = (weighted * jumps * tilted * (1 + dispersion * tilted)).sum(1)
    value = -(weights * (xp.log1p(-shortfall) / dispersion + mean * exponent)).sum(1) if valued else 0

    small = tilt < 0.1  # where the uniform variate's closed forms cancel
    wide = xp.where(small, 1, tilt)
    rest = -xp.expm1(-wide)
    return (
        value + xp.where(small, tilt * tilt / 24, wide / 2 + xp.log(rest / wide)),
        slope + xp.where(small, tilt / 12, 1 / rest - 0.5 - 1 / wide),
        curvature + xp.where(small, 1 / 12, 1 / wide**2 - (1 - rest) / rest**2),
    )


class Residuals(NamedTuple):
    """The distribution of some residuals, at mean 0 and variance 1. The extreme ones are kept one by one."""

    values: Float[Array, "*B atoms"]
    chances: Float[Array, "*B atoms"]

    @classmethod
    def of(cls, residuals: Array, counts: Array) -> "Residuals":
        xp = namespace(residuals)
        order = xp.argsort(residuals)
        ranks, sums = (xp.pad(xp.cumsum(part[order]), (1, 0)) for part in (counts, counts * residuals))
        logits = xp.log(4 * ranks[-1]) * xp.linspace(-1, 1, ATOMS + 1, dtype=residuals.dtype)
        edges = held(xp.round(ranks[-1] / (1 + xp.exp(-logits))))
        sizes = xp.diff(edges)
        values, chances = xp.diff(xp.interp(edges, ranks, sums)) / xp.maximum(sizes, 1), sizes / ranks[-1]
        values = xp.where(sizes > 0, values - (chances * values).sum(), 0)
        return cls(values / xp.sqrt((chances * values * values).sum()), chances)

    @classmethod
    def of_each(cls, residuals: Array, counts: Array) -> "Residuals":
        """Take a distribution from each member's residuals (B, n)."""
        counts = namespace(residuals).broadcast_to(counts, residuals.shape)
        if namespace(residuals) is not np:
            return jax.vmap(cls.of)(residuals, counts)
        return cls(*map(np.stack, zip(*map(cls.of, residuals, counts), strict=True)))

    def cumulants(self) -> tuple[Array, Array]:
        """Return the skewness and the excess kurtosis."""
        return (self.chances * self.values**3).sum(), (self.chances * self.values**4).sum() - 3


def are_normal(size: Array, skewness: Array, kurtosis: Array) -> Array:
    """Tell whether so many residuals pass Jarque and Bera's test, given their excess `kurtosis`."""
    return size * (skewness**2 / 6 + kurtosis**2 / 24) < MAX_JARQUE_BERA


def resampled_deviate(score: Array, multipliers: Array, counts: Array, residuals: Residuals) -> Array:
    """Compare `score` (B,) in size with the sum of `multipliers` (B, n) times residuals that are drawn at random.

    A row has `counts` terms, and the sum has variance 1. A few wild residuals give it several modes, which defeat
    any saddlepoint formula, so the inversion integral through the saddlepoint is summed instead. The members may
    share their `residuals`, or each have their own.
    """
    xp = namespace(score)
    top, bottom = multipliers.max(1, keepdims=True), multipliers.min(1, keepdims=True)
    multipliers = xp.where(top > -bottom, multipliers, -multipliers)
    large = multipliers > LARGE_SHARE * xp.maximum(top, -bottom)

    # Each of three sets of multipliers is replaced by equal ones that have the same sums of second and fourth powers.
    squares = multipliers * multipliers
    sets = [xp.where(own, counts * squares, 0) for own in (large, ~large & (multipliers > 0), multipliers < 0)]
    second, fourth = (xp.stack([(own * power).sum(1) for own in sets], 1) for power in (1, squares))
    sizes = held(xp.maximum(xp.round(second**2 / xp.where(fourth > 0, fourth, 1)), 1))
    units = xp.sqrt(xp.maximum(second, 1e-20) / sizes) * xp.asarray([[1, 1, -1]], score.dtype)
    values, chances = (part.reshape(-1, 1, ATOMS) for part in residuals)
    terms = units[..., None] * values

    greatest = xp.maximum((sizes * terms.max(2)).sum(1), -(sizes * terms.min(2)).sum(1))
    target = xp.minimum(abs(score), greatest)
    tails = (_log_tail(target, own, chances, sizes) for own in (terms, -terms))
    return xp.sign(score) * normal_deviate(xp.minimum(xp.logaddexp(*tails), 0))


def _log_tail(target: Array, terms: Array, chances: Array, sizes: Array) -> Array:
    """Take the log of the chance that `sizes` (B, 3) draws from each set of `terms` add up to at least `target`."""
    xp = namespace(target)
    period = held(2 * target + 12 + 2 * xp.abs(terms).max((1, 2)))  # so long that no mass wraps round
    blur = SMOOTHING * period / SIDE**2
    target = target - 1.5 * blur  # a tie with the score counts, though it is blurred

    def tilted(tilt: Array, terms: Array) -> tuple[Array, Array]:
        exponents = tilt[:, None, None] * terms
        peak = held(exponents.max(2, keepdims=True))
        weights = chances * xp.exp(exponents - peak)
        total = weights.sum(2, keepdims=True)
        return weights / total, (sizes * (peak + xp.log(total))[..., 0]).sum(1)

    fixed, aim = held((terms, target))

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        tilt, step = state
        slope = (sizes * (tilted(tilt, fixed)[0] * fixed).sum(2)).sum(1) + blur * blur * tilt
        return tilt * xp.exp(xp.where(slope < aim, step, -step)), step / 2

    # Any positive tilt gives the same integral, and one near the saddlepoint keeps it from cancelling.
    tilt = iterate(lambda state: state[1] > 1e-3, halve, (8 + 0 * aim, xp.asarray(4, aim.dtype)))[0]
    tilt = xp.maximum(tilt, 12 / period)
    weights, value = tilted(tilt, terms)

    # The nodes are evenly spaced, so their phases are products of two short tables of powers.
    spacing = 2 * np.pi / period
    turn = xp.exp(1j * spacing[:, None, None] * terms)
    fine = _powers(turn)
    characteristic = dot(_powers(fine[..., -1, :] * turn) * weights[..., None, :], fine.mT).reshape(*sizes.shape, -1)
    nodes = spacing[:, None] * xp.arange(SIDE**2, dtype=target.dtype)[None]
    points = tilt[:, None] + 1j * nodes
    phases = (sizes[..., None] * xp.log(characteristic + 1e-30)).sum(1) - 1j * nodes * target[:, None]
    phases += (blur * blur / 2)[:, None] * (points * points - (tilt * tilt)[:, None])
    integral = ((xp.exp(phases) / points).real.sum(1) - 0.5 / tilt) * spacing / np.pi
    chernoff = value + xp.square(blur * tilt) / 2 - tilt * target
    return chernoff + xp.log(xp.clip(integral, 1e-4, 1))


def _powers(base: Array) -> Array:
    """Stack the powers from 0 to `SIDE - 1` on a new axis before the last."""
    xp = namespace(base)
    powers = xp.ones_like(base)[..., None, :]
    while powers.shape[-2] < SIDE:
        powers = xp.concatenate([powers, powers * (powers[..., -1, :] * base)[..., None, :]], axis=-2)
    return powers


def normal_deviate(log_pvalue: Array) -> Array:
    """Find the positive z that has this two-sided p-value, by Newton's method, since JAX has no such function."""
    xp = namespace(log_pvalue)
    deviate = xp.sqrt(1e-12 - 2 * log_pvalue)
    for _ in range(5):
        log_tail = special(xp).log_ndtr(-deviate)
        mills = xp.exp(log_tail + deviate * deviate / 2) * (2 * np.pi) ** 0.5
        deviate += (log_tail + float(np.log(2)) - log_pvalue) * mills
    return deviate
