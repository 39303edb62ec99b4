"""From the folds' scores to the best candidate and the simplest good one, refitted to all the rows."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.arrays import Array, Float, is_traced, masked, namespace
from jaxreg.fitting.result import Fit
from jaxreg.resampling.degrees import Padding
from jaxreg.resampling.selection.results import Choice
from jaxreg.resampling.selection.searches import Search
from jaxreg.solvers.problem import Solution, Status

Places = tuple[Array, Array, Array]
"""Along the degrees, the mixes and the strengths; each (B, 2), for the best and then the simplest."""


class Axes(NamedTuple):
    """What is searched, among the four axes that scores have inside: responses, degrees, mixes and strengths."""

    responses: bool
    degrees: Any
    l1_ratios: Any
    alphas: bool

    def kept(self, values: Array) -> Array:
        searched = (self.responses, self.degrees is not None, self.l1_ratios is not None, self.alphas)
        return values[tuple(slice(None) if each else 0 for each in searched)]


def choose(
    searches: Sequence[Search],
    axes: Axes,
    scores: Float[Array, "B D R L"],
    se: Float[Array, "B D R L"],
    flipped: Array | bool,
) -> list[Choice]:
    """Choose the best candidate and the simplest. Lower scores are better, unless they are `flipped`."""
    xp = namespace(scores)
    degrees = np.array([0] if axes.degrees is None else axes.degrees, np.int32)
    places = _places(xp.where(flipped, -scores, scores), se, degrees)
    at = (np.arange(len(scores))[:, None], *places)
    alphas = xp.stack([search.alphas for search in searches], axis=1)[at]
    known = ~xp.isnan(scores[at])
    picked = (
        alphas if axes.alphas else None,
        None if axes.l1_ratios is None else xp.asarray(axes.l1_ratios)[places[1]],
        None if axes.degrees is None else xp.asarray(degrees)[places[0]],
        scores[at],
    )
    if is_traced(known) or not known.all():
        picked = jax.tree.map(lambda values: xp.where(known, values.astype(scores.dtype), np.nan), picked)
    fits = _refit(searches, places, alphas, known[:, 0])
    columns = [jax.tree.map(lambda values, i=i: values[:, i], picked) for i in (0, 1)]
    choices = [Choice(alpha, mix, degree, score, fits[i]) for i, (alpha, mix, degree, score) in enumerate(columns)]
    return choices if axes.responses else jax.tree.map(lambda leaf: leaf[0], choices)


def mean_and_error(fold_scores: Array, weights: Array) -> tuple[Array, Array]:
    xp, count = namespace(fold_scores), fold_scores.shape[-1]
    share = xp.broadcast_to(weights / weights.sum(), fold_scores.shape) if count > 1 else xp.ones_like(fold_scores)
    mean = (share * fold_scores).sum(-1)
    with np.errstate(invalid="ignore"):
        variance = (share * xp.square(fold_scores - mean[..., None])).sum(-1)
    return mean, xp.sqrt(variance / (count - 1)) if count > 1 else xp.full_like(mean, np.nan)


def _places(losses: Float[Array, "B D R L"], se: Array, degrees: np.ndarray) -> Places:
    """Locate the best and the simplest among the losses, where lower is better."""
    xp = namespace(losses)
    size, *shape = losses.shape
    losses = xp.where(xp.isnan(losses), np.inf, losses).reshape(size, -1)
    se = xp.nan_to_num(se).reshape(size, -1)
    best = losses.argmin(1, keepdims=True)
    degree, mix, strength = (place.ravel()[None] for place in np.indices(shape, np.int32))
    near = (losses <= xp.take_along_axis(losses + se, best, 1)) & (mix == xp.asarray(mix[0])[best])
    simplest = xp.where(near, degrees[degree] * shape[2] + strength, np.iinfo(np.int32).max).argmin(1, keepdims=True)
    return tuple(xp.asarray(place[0])[xp.hstack([best, simplest])] for place in (degree, mix, strength))


def _refit(searches: Sequence[Search], places: Places, alphas: Float[Array, "B 2"], known: Array) -> list[Fit]:
    """Refit two batches at these alphas. Responses of unlike degree get the highest, with zeros to spare."""
    degree, mix, _ = places
    xp = namespace(alphas)
    size, n_mixes, _ = searches[0].alphas.shape
    # The short cuts want descending strengths.
    order = xp.argsort(-alphas, axis=1)
    both = xp.broadcast_to(xp.take_along_axis(alphas, order, 1)[:, None], (size, n_mixes, 2))
    members = (np.arange(size, dtype=np.int32)[:, None] * n_mixes + mix) * 2 + order
    solutions = {}
    for i in range(len(searches)) if is_traced(degree) else np.unique(np.asarray(degree)).tolist():
        solutions[i] = searches[i].padding.trim(searches[i].on_all_rows(both, tight=True))

    def chosen(which: int) -> Fit:
        used = [i for i in solutions if is_traced(degree) or (degree[:, which] == i).any()]
        widest = max((searches[i] for i in used), key=lambda search: search.padding.own.n_columns)
        result: Solution | None = None
        for i in used:
            own = jax.tree.map(lambda part: part[members[:, which]], solutions[i])
            own = Padding(searches[i].padding.own, widest.padding.own).untrim(own)
            result = (
                own if result is None else jax.tree.map(functools.partial(masked, degree[:, which] == i), own, result)
            )
        assert result is not None
        status = xp.where(known | (result.status != 0), result.status, Status.NOT_CONVERGED.value)
        return Fit.from_solution(result._replace(status=status), widest.padding.own, widest.schema)

    return [chosen(0), chosen(1)]
