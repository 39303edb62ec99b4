"""From a bootstrap's options to its `Resampler`."""

from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, is_traced, namespace
from jaxreg.inputs.data import WeightKind, are_repeats
from jaxreg.inputs.keys import read_codes
from jaxreg.inputs.streams import MAX_COUNT, check_count
from jaxreg.resampling.boot.draws import Resampler
from jaxreg.solvers.problem import Problem

Scheme = Literal["pairs", "bayesian", "stratified", "cluster", "block", "residual", "wild", "parametric"]

NEW_RESPONSES = ("residual", "wild", "parametric")
ALIKE = ("residual", "parametric")  # which learn the variance of each row from all the others
MAX_SKEWED = 500  # rows, beyond which percentiles hold their level even under lognormal errors
_OPTIONS = {  # the scheme that each implies comes first
    "clusters": ("cluster", "stratified", "bayesian", "wild"),
    "strata": ("stratified", "cluster"),
    "block_length": ("block",),
}


def choose_scheme(scheme: Scheme | None, **options: Any) -> str:
    given = [name for name in _OPTIONS if options.get(name) is not None]
    if scheme is not None and scheme not in get_args(Scheme):
        hint = "; the jackknife is jaxreg.jackknife" * (scheme == "jackknife")
        raise ValueError(f"scheme must be one of {list(get_args(Scheme))}, got {scheme!r}{hint}")
    chosen = scheme or (_OPTIONS[given[0]][0] if given else "pairs")
    for name, schemes in _OPTIONS.items():
        if name in given and chosen not in schemes:
            raise ValueError(f"{name} goes with the schemes {list(schemes)}, and not with {chosen!r}")
        if name not in given and chosen == schemes[0] != "block":
            raise ValueError(f"the {chosen} scheme needs {name}=, a label for each row")
    return chosen


def is_penalised(problem: Problem) -> bool:
    return problem.l1 is not None or problem.l2 is not None


def shrinks_twice(scheme: str, problem: Problem) -> bool:
    """Tell whether responses are drawn about a penalised fit, so that their refits are not centred on it.

    Those of least squares are drawn about the unpenalised fit, which unlike other families' always exists.
    """
    return scheme in NEW_RESPONSES and is_penalised(problem) and not problem.family.quadratic


def feels_skew(scheme: str, problem: Problem) -> bool:
    """Tell whether residuals are so few that skewed errors would tie an estimate to its standard error."""
    return (
        scheme == "residual" and not (problem.family.robust or is_penalised(problem)) and problem.n_rows <= MAX_SKEWED
    )


def make_resampler(
    words: Array,
    weights: Array,
    scheme: str,
    weight_kind: WeightKind = "prior",
    clusters: Any = None,
    strata: Any = None,
    block_length: int | None = None,
) -> Resampler:
    xp, counted = namespace(weights), weights > 0
    unweighted = not is_traced(weights) and bool((weights == 1).all())
    if (repeats := are_repeats(weights, weight_kind)) and scheme in NEW_RESPONSES:
        raise ValueError(f"the {scheme} scheme gives each repeat its own response; repeat the rows, or use pairs")
    if repeats and not is_traced(weights) and weights.sum() > MAX_COUNT:
        raise ValueError(f"frequency weights sum to {weights.sum():,.0f}; the limit is {MAX_COUNT:,}")
    repeats = repeats and not unweighted and clusters is None
    counts = (weights if repeats else counted).astype(np.int32)
    strata = None if strata is None else xp.asarray(read_codes("strata", strata, counted)[0])
    if clusters is not None:
        clusters, size = read_codes("clusters", clusters, counted)
        counts = _greatest(counts, clusters, size)
        if strata is not None:
            strata = _strata_of_clusters(xp.where(counted, strata, -1), clusters, size)
    total = counts.sum(dtype=np.int32)
    if clusters is not None and not is_traced(total) and total < 2:
        raise ValueError("clusters must hold at least 2 different labels")
    if strata is not None and not is_traced((strata, counts)) and (np.bincount(strata, counts) == 1).sum() > total / 10:
        raise ValueError("too many strata have one row, or one cluster, and so cannot vary; merge them")

    order = None
    if strata is not None or not unweighted:
        order = xp.argsort(xp.where(counts > 0, 0 if strata is None else strata, len(weights)), stable=True)
    return Resampler(
        words=xp.array(words),
        weights=xp.array(weights),
        total=xp.asarray(total, np.uint32),
        counts=counts,
        order=None if order is None else order.astype(np.int32),
        clusters=None if clusters is None else xp.asarray(clusters),
        strata=strata,
        block_length=_block_length(block_length, total) if scheme == "block" else None,
        scheme=scheme,
        repeats=repeats,
        whole=unweighted and strata is None and scheme != "bayesian",
    )


def _strata_of_clusters(strata: Array, clusters: Array, size: int) -> Array:
    """Number the strata from 0 again, so that there are no more than clusters. An ignored row's is -1."""
    own = _greatest(strata, clusters, size)
    if not is_traced(own) and (astray := (strata >= 0) & (own[clusters] != strata)).any():
        raise ValueError(f"each cluster must lie in one stratum, but that of row {astray.argmax()} does not")
    return namespace(own).asarray(read_codes("strata", own, np.ones(size, bool))[0])


def _greatest(values: Array, codes: Array, size: int) -> Array:
    """Return the greatest value for each code, and at least 0."""
    if namespace(values, codes) is jnp:
        return jnp.zeros(size, values.dtype).at[codes].max(values)
    greatest = np.zeros(size, values.dtype)
    np.maximum.at(greatest, codes, values)
    return greatest


def _block_length(given: int | None, total: Array) -> Array:
    xp = namespace(total)
    if given is None:
        usual = xp.round(2 * xp.cbrt(total.astype(np.float32)))
        return xp.asarray(xp.maximum(xp.minimum(usual.astype(np.int32), total // 2), 1), np.uint32)
    if check_count("block_length", given) > 1 and not is_traced(total) and given > total // 2:
        raise ValueError(f"block_length must be at most half of the {total:,} rows, got {given}")
    return xp.asarray(given, np.uint32)
