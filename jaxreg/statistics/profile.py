"""Firth's penalised likelihood-ratio tests, and the intervals that agree with them (Heinze and Schemper, 2002).

A restricted fit keeps the penalty of the whole design. All is done in the coefficients of orthonormal columns, which
are 0 at the estimate. Several restricted fits are on a leading axis, before any members.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.array_api import iterate
from jaxreg.arrays import Array, Float, masked, namespace
from jaxreg.linalg.products import dot, einsum
from jaxreg.linalg.roots import held, root
from jaxreg.linalg.segments import each_matrix, in_pieces, squares
from jaxreg.statistics.linearised import Linearised
from jaxreg.statistics.satterthwaite import pad_rows

MAX_STEPS, MAX_SEARCHES = 300, 40
LONGEST_STEP = 8.0  # in any row's log-odds


class _Point(NamedTuple):
    coef: Array
    value: Array  # the penalised log-likelihood
    slope: Array
    curvature: Array  # as if each row's leverage were in extra trials, half of them successes


class Profile(NamedTuple):
    design: Float[Array, "*B n r"]
    eta: Float[Array, "*B n"]  # at the estimate
    y: Float[Array, "*B n"]
    weights: Float[Array, "*B n"]

    @classmethod
    def of(cls, near: Linearised, length: int) -> "Profile":
        """Keep a fit's rows, padded to this `length` with rows of weight 0. A failed fit gets harmless numbers."""
        xp, sample = namespace(near.eta), near.sample
        rows = (near.design, *(each[..., None] for each in (near.eta, sample.y, sample.weights)))
        design, eta, y, weights = (pad_rows(xp.where(xp.isfinite(each), each, 0), length) for each in rows)
        return cls(design, eta[..., 0], xp.clip(y[..., 0], 0, 1), xp.abs(weights[..., 0]))

    def ratio(self, directions: Float[Array, "*B q r"], gaps: Float[Array, "*B q"]) -> Float[Array, "*B"]:
        """Test that the contrasts along orthonormal `directions`, or rows of 0, are less than estimated by `gaps`."""
        xp = namespace(gaps)
        start = -(directions * xp.nan_to_num(gaps)[..., None]).sum(-2)
        return self._drop(directions[None], start[None])[0][0] + 0 * gaps.sum(-1)

    def signed_roots(self, directions: Float[Array, "*B m r"], estimates: Float[Array, "*B m"]) -> Array:
        """Return the signed root of the test that each contrast is 0."""
        xp, (units, se) = namespace(directions), _units(directions, estimates)
        z = xp.moveaxis(xp.nan_to_num(estimates / se), -1, 0)

        def test(each: Array) -> Array:
            unit, z = each[..., :-1], each[..., -1:]
            return self._drop(unit[..., None, :], -z * unit)[0]

        chi2 = in_pieces(test, xp.concatenate([units, z[..., None]], -1), 8 * self.design.size)
        return xp.sign(estimates) * root(xp.moveaxis(chi2, 0, -1)) + 0 * (estimates + xp.moveaxis(held(chi2), 0, -1))

    def reaches(self, directions: Array, estimates: Array, critical: float) -> Float[Array, "*B m 2"]:
        """Find how far each contrast can move either way before the root of its test is `critical`."""
        xp, (units, se) = namespace(directions), _units(directions, estimates)
        found = in_pieces(lambda own: self._reach(own, critical), xp.concatenate([-units, units]), 8 * self.design.size)
        below, above = (xp.moveaxis(half, 0, -1) * se for half in xp.split(found, 2))
        return xp.stack([-below, above], -1)

    def _reach(self, units: Array, critical: float) -> Array:
        """Use Newton's method, within a bracket, on the root of the test, which is nearly linear."""
        xp, fixed = namespace(units), held(self)
        tolerance, present = float(np.finfo(units.dtype).eps) ** 0.4, held(units).any(-1)

        def newton(profile: Profile, units: Array, length: Array, coef: Array) -> tuple[Array, Array]:
            start = coef + (length - (coef * units).sum(-1))[..., None] * units
            chi2, point = profile._drop(units[..., None, :], start)
            steepness = held(-(point.slope * units).sum(-1) / xp.where(chi2 > 0, root(chi2), 1))
            step = (critical - root(chi2)) / xp.where(steepness > 0, steepness, tolerance)
            return xp.where(present, step, 0), point.coef

        def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
            length, coef, low, high, _, count = state
            step, coef = newton(fixed, held(units), length, coef)
            low, high = xp.where(step > 0, length, low), xp.where(step > 0, high, length)
            new = xp.minimum(length + step, 3 * length)
            new = xp.where((new >= low) & (new <= high), new, (low + xp.minimum(high, 3 * length)) / 2)
            moving = (xp.abs(new - length) > tolerance * length).any()
            return new, coef * (new / length)[..., None], low, high, moving, count + 1

        first = xp.full(present.shape, critical, units.dtype)
        state: tuple[Array, ...] = (
            first,
            0 * held(units),
            0 * first,
            np.inf * first,
            xp.asarray(True),
            xp.zeros((), np.int32),
        )
        length, coef, *_ = iterate(lambda state: state[4] & (state[5] < MAX_SEARCHES), advance, state)
        if xp is np:
            return length
        step = newton(self, units, length, coef)[0]  # which is 0, and carries the derivatives
        return length + (step - held(step))

    def _drop(self, directions: Array, start: Array) -> tuple[Array, _Point]:
        """Return twice the fall to the best fit that has `start`'s values along `directions`, and that fit."""
        xp = namespace(start)
        free = xp.eye(start.shape[-1], dtype=start.dtype)[(None,) * (start.ndim - 1)] - squares(directions)
        best, done = held(self)._climb(held(free), held(start))
        if xp is not np:  # At an optimum, only the data and the restriction carry derivatives.
            best = self._at(start + _times(free, best.coef - start))
        chi2 = 2 * (self._at(0 * held(start)[:1]).value - best.value)
        return masked(done, xp.maximum(chi2, 0)), best

    def _climb(self, free: Array, start: Array) -> tuple[_Point, Array]:
        xp, eps = namespace(start), float(np.finfo(start.dtype).eps)
        held_still = xp.eye(start.shape[-1], dtype=start.dtype)[(None,) * (start.ndim - 1)] - free

        def step_from(point: _Point) -> tuple[Array, Array]:
            slope = _times(free, point.slope)
            matrix = dot(dot(free, point.curvature), free) + held_still
            step = _times(free, each_matrix(xp.linalg.solve, matrix, slope[..., None])[..., 0])
            return step, (step * slope).sum(-1)

        def better(point: _Point, trial: _Point) -> tuple[_Point, Array]:
            rose = trial.value >= point.value - 8 * eps * xp.abs(point.value)
            return _Point(*(masked(rose, new, old) for new, old in zip(trial, point, strict=True))), rose

        def advance(state: tuple[_Point, Array, Array, Array]) -> tuple[_Point, Array, Array, Array]:
            point, scale, _, count = state
            step, gain = step_from(point)
            longest = xp.abs(self._along(step)).max(-1)
            step = step * (scale * LONGEST_STEP / xp.maximum(scale * longest, LONGEST_STEP))[..., None]
            trial = self._at(point.coef + step)
            # The curvature is only a stand-in, so the secant along this step scales the next.
            before, after = ((step * each.slope).sum(-1) for each in (point, trial))
            secant = xp.clip(before / xp.where(before > after, before - after, np.inf), 0.25, 2)
            point, rose = better(point, trial)
            scale = xp.where(rose, xp.where(before > after, xp.clip(scale * secant, 0.5, 2), 2), scale / 4)
            return point, scale, ~(gain > eps**0.75 * (1 + xp.abs(point.value))), count + 1

        # Far from the estimate, even odds can be a better start than the quadratic approximation's.
        first = self._at(start)
        even = -dot((self.weights * _variance(self.eta) * self.eta)[..., None, :], self.design)[None, ..., 0, :]
        first = better(first, self._at(start + _times(free, even - start)))[0]
        state = (first, xp.ones_like(first.value), xp.zeros(first.value.shape, bool), xp.zeros((), np.int32))
        point, _, done, _ = iterate(lambda state: ~state[2].all() & (state[3] < MAX_STEPS), advance, state)
        return point, done

    def _along(self, coef: Array) -> Array:
        return dot(self.design[None], coef[..., None])[..., 0]

    def _at(self, coef: Array) -> _Point:
        xp, design, y, weights = namespace(coef), self.design[None], self.y[None], self.weights[None]
        eta = self.eta[None] + self._along(coef)
        softplus, variance = xp.logaddexp(eta, 0), _variance(eta)
        mean = xp.exp(eta - softplus)
        # A direction that the data leave open has a column of zeros. The ridge keeps the rest invertible far out.
        ridge = xp.where(design.any(-2), float(np.finfo(eta.dtype).eps) ** 0.9, 1).astype(eta.dtype)
        ridge = ridge[..., None] * xp.eye(coef.shape[-1], dtype=eta.dtype)[(None,) * (coef.ndim - 1)]
        information = dot(design.mT * (weights * variance)[..., None, :], design) + ridge
        leverage = (
            weights * variance * einsum("...i,...i->...", dot(design, each_matrix(xp.linalg.inv, information)), design)
        )
        penalty = each_matrix(lambda own: xp.linalg.slogdet(own)[1], information) / 2
        slope = dot((weights * (y - mean) + leverage * (0.5 - mean))[..., None, :], design)[..., 0, :]
        curvature = information + dot(design.mT * (leverage * variance)[..., None, :], design)
        return _Point(coef, (weights * (y * eta - softplus)).sum(-1) + penalty, slope, curvature)


def _units(directions: Array, estimates: Array) -> tuple[Array, Array]:
    """Return the directions (m, ..., r) at length 1, or 0 where there is no estimate, and their lengths."""
    xp, known = namespace(directions), estimates == estimates
    directions = masked(known, directions, 1)
    reach = xp.abs(held(directions)).max(-1)
    lengths = reach * xp.linalg.norm(directions / reach[..., None], axis=-1)
    return xp.moveaxis(masked(known, xp.nan_to_num(directions / lengths[..., None]), 0), -2, 0), lengths


def _variance(eta: Array) -> Array:
    xp = namespace(eta)
    return xp.exp(eta - 2 * xp.logaddexp(eta, 0))


def _times(matrices: Array, vectors: Array) -> Array:
    return dot(matrices, vectors[..., None])[..., 0]
