"""Optima in extended precision, by textbook methods that share nothing with jaxreg.

A smooth problem is solved by Newton's method with an exact line search and an active set, and a quantile
regression by the simplex method. Both work in the data's own units, in NumPy's long double.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

LONG = np.longdouble


class Optimum(NamedTuple):
    params: np.ndarray  # (classes, k)
    condition: float  # of the Hessian's root there
    unique: bool = True


class Smooth(NamedTuple):
    """The weighted mean of a loss, plus penalties. The penalties' arrays have a value for each of the params."""

    terms: (
        Callable  # from eta (n, classes) to each row's slopes (n, classes) and a root of its curvature (n, r, classes)
    )
    design: np.ndarray
    share: np.ndarray
    ridge: np.ndarray
    up: np.ndarray  # the penalty's slope as a coefficient rises from 0
    down: np.ndarray  # and as it falls, which is infinite at a bound
    groups: tuple = ()  # a group lasso's places, each with the multipliers inside its norm

    def eta(self, params):
        return self.design @ params.reshape(-1, self.design.shape[1]).T

    def gradient(self, params):
        """Of all but the kinks at 0."""
        gradient = ((self.terms(self.eta(params))[0].T * self.share) @ self.design).ravel() + self.ridge * params
        for places, scale in self.groups:
            gradient[places] += scale**2 * params[places] / (norm(scale * params[places]) or 1)
        return gradient

    def root(self, params, least=0.0):
        """A matrix whose Gram matrix is the Hessian, made regular along a multinomial's common shift."""
        roots = self.terms(self.eta(params))[1]
        roots = np.where(abs(roots) < least, 0, roots) * np.sqrt(self.share)[:, None, None]
        rows = (roots[..., None] * self.design[:, None, None]).reshape(-1, len(params))
        blocks = [rows, np.diag(np.sqrt(self.ridge))]
        if (n_classes := roots.shape[2]) > 1:
            free = (self.ridge + self.up + self.down == 0) * norm(rows).reshape(n_classes, -1).max(0)[None].repeat(
                n_classes, 0
            ).ravel()
            blocks.append(np.tile(np.eye(self.design.shape[1]), n_classes) * free)
        for places, scale in self.groups:
            if length := norm(scale * params[places]):
                outward = scale * params[places] / length
                blocks.append(np.zeros((len(places), len(params)), LONG))
                blocks[-1][:, places] = (np.eye(len(places)) - np.outer(outward, outward)) * scale / np.sqrt(length)
        return np.vstack(blocks)


def norm(values):
    return np.sqrt(np.square(values).sum(0))


def orthogonalise(matrix):
    """Q and the inverse of R, by Gram-Schmidt done twice."""
    basis, inverse = np.array(matrix, LONG), np.eye(matrix.shape[1], dtype=LONG)
    for j in range(matrix.shape[1]):
        for _ in range(2):
            overlap = basis[:, j] @ basis[:, :j]
            basis[:, j] -= basis[:, :j] @ overlap
            inverse[:, j] -= inverse[:, :j] @ overlap
        length = norm(basis[:, j])
        basis[:, j] /= length
        inverse[:, j] /= length
    return basis, inverse


def condition(matrix):
    """With each column scaled by its size before centring, as its rounding is."""
    return float(np.nan_to_num(norm(orthogonalise(matrix / norm(matrix))[1].ravel()), nan=np.inf))


def newton(problem, start, unit, max_steps=80):
    """The optimum, or None if the steps do not settle, as on separated data. A row's eta has a scale of `unit`."""
    params, last = np.array(start, LONG).ravel(), np.inf
    kinked = problem.up + problem.down > 0
    for count in range(max_steps):
        gradient, root = problem.gradient(params), problem.root(params)
        signs = np.where(params != 0, np.sign(params), 1.0 * (-gradient > problem.up) - (gradient > problem.down))
        kinks = np.where(signs > 0, problem.up, np.where(signs < 0, -problem.down, 0))
        active = ~kinked | (signs != 0)
        for places, scale in problem.groups:
            active[places] = params[places].any() or norm(gradient[places] / scale) > 1
        while True:  # a coefficient may leave 0 only downhill
            inverse, step = orthogonalise(root[:, active])[1], np.zeros_like(params)
            step[active] = -inverse @ ((gradient + kinks)[active] @ inverse)
            if not (uphill := kinked & (params == 0) & (step * signs < 0)).any():
                break
            active[np.argmax(uphill)] = False
        size = (abs(problem.eta(step)) / (unit + abs(problem.eta(params)))).max()
        if not np.isfinite(size):
            return None
        room = np.where(kinked & (step * params < 0), -params / np.where(step == 0, 1, step), np.inf)
        stalled = last / 1.1 < size < (1e-10 if count < max_steps / 2 else 1e-4)
        if room.min() > 1 and (size < 1e-13 or stalled):
            # Rows that have run off so far down a tail hold nothing.
            held = problem.root(params, least=1e-11 * (unit == 1))[:, active]
            return Optimum((params + step).reshape(-1, problem.design.shape[1]), condition(held))
        length = line_search(lambda t: (problem.gradient(params + t * step) + kinks) @ step, room.min())  # noqa: B023
        params, last = np.where(room <= length, 0, params + length * step), size
    return None


def line_search(slope, longest):
    """About where an increasing `slope` passes 0. It is NaN where the loss is undefined."""
    first, low, high = slope(0), 0, np.inf
    length = min(1, longest)
    for _ in range(200):
        value = slope(length)
        if abs(value) <= 1e-3 * abs(first) or (value < 0 and length >= min(longest, 1e3)) or high < 1.0001 * low:
            break
        low, high = (length, high) if value < 0 else (low, length)
        length = min(2 * length, longest) if high == np.inf else (low + high) / 2
    return length if np.isfinite(value) else low


def simplex(design, y, above, below, start):
    """Minimise the residuals times `above` where they are positive, and times `-below` where they are negative."""
    columns, to_params = orthogonalise(design)
    nearest, held = np.argsort(abs(y - design @ start) / norm(columns.T)), []
    for row in nearest:
        if (
            len(held) < design.shape[1]
            and abs(orthogonalise(columns[[*held, row]].T)[1]).max() * norm(columns[row]) < 1e13
        ):
            held.append(row)
    if len(held) < design.shape[1]:
        return None
    for _ in range(2000):
        basis, inverse = orthogonalise(columns[held])
        edges = inverse @ basis.T  # each lifts the fit off one held row
        point = edges @ y[held]
        residuals, moves = y - columns @ point, columns @ edges
        loads = np.where(residuals > 0, -above, below)
        loads[held] = 0
        slopes = np.stack([loads @ moves + below[held], above[held] - loads @ moves])
        relative = slopes / (above + below)[held]
        noise = 1e-17 * (abs(loads) @ (abs(columns) @ abs(edges))) / (above + below)[held]
        way, edge = np.unravel_index((relative + noise).argmin(), slopes.shape)
        if relative[way, edge] + noise[edge] >= 0:
            return Optimum(
                (to_params @ point)[None], condition(design[held]), unique=bool((relative > 1e-6 + 100 * noise).all())
            )
        move = moves[:, edge] * (1 - 2 * way)
        lengths = np.where((loads != 0) & (np.where(residuals > 0, move, -move) > 0), residuals / move, np.inf)
        order = np.argsort(lengths)
        held[edge] = order[np.argmax(slopes[way, edge] + np.cumsum(((above + below) * abs(move))[order]) >= 0)]
    return None
