"""Which rows each fold of a cross-validation trains on, and which it holds out."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from jaxreg.arrays import Array, Float, Int, is_traced, namespace, pytree, static
from jaxreg.inputs.keys import read_codes
from jaxreg.inputs.streams import threefry
from jaxreg.linalg.products import sum_by


@pytree
class Folds:
    """A sequence of `(train, test)` indices of rows."""

    labels: Int[Array, " n"] | None  # the fold that holds each row out; -1 for a row that is only trained on
    pairs: tuple[tuple[Array, Array], ...] | None  # as they were given
    n_rows: int = static()
    count: int = static()
    kind: str = static()

    def masks(self, folds: Iterable[int]) -> tuple[Array, Array]:
        """Tell how often each of these folds trains on each row, and how often it holds it out: (F, n) each."""
        if self.pairs is not None:
            counts = [[np.bincount(rows, minlength=self.n_rows) for rows in self.pairs[fold]] for fold in folds]
            return tuple(np.array(counts).swapaxes(0, 1))
        assert self.labels is not None
        labels, own = self.labels[None], np.array(list(folds), np.int32)[:, None]
        return labels < own if self.kind == "time-ordered" else labels != own, labels == own

    def held_weights(self, weights: Array) -> Float[Array, " F"]:
        """Return the total weight that each fold holds out."""
        if self.kind == "leave-one-out":
            return weights[np.asarray(self.labels) >= 0]
        held = (self.masks([fold])[1][0].astype(weights.dtype) for fold in range(self.count))
        return namespace(weights).stack([(own * weights).sum() for own in held])

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, fold: int | slice) -> Any:
        if isinstance(fold, slice):
            return [self[each] for each in range(self.count)[fold]]
        train, test = (
            np.arange(self.n_rows).repeat(np.asarray(mask[0], int)) for mask in self.masks([range(self.count)[fold]])
        )
        return train, test


def read_folds(folds: Any, counted: Array, words: Array, *, strata: Any, groups: Any, ordered: bool) -> Folds:
    """Rows that do not count are dealt to no fold, so that they change no other row's."""
    n = len(counted)
    if isinstance(folds, Integral):
        if strata is not None and (groups is not None or ordered):
            raise ValueError("strata cannot be combined with groups, or with ordered folds")
        return _deal(int(folds), counted, words, strata, groups, ordered)
    if strata is not None or groups is not None or ordered:
        raise ValueError("strata, groups and ordered say how to make folds, so folds must be a number")
    if isinstance(folds, str):
        if folds != "loo" or is_traced(counted):
            raise ValueError(
                f"folds must be a number, labels, (train, test) pairs or, if not traced, 'loo'; got {folds!r}"
            )
        labels, kind = np.where(counted, np.cumsum(counted) - 1, -1), "leave-one-out"
    elif hasattr(folds, "shape") or (
        isinstance(folds, list | tuple) and not any(isinstance(f, list | tuple) for f in folds)
    ):
        if is_traced(folds):
            raise ValueError("the labels of folds cannot be traced, since they decide how many there are")
        known = np.ones(n, bool) if is_traced(counted) else np.asarray(counted)
        known = known & (np.asarray(folds).reshape(-1) != -1) if np.size(folds) == n else known
        codes = read_codes("folds", folds, known)[0]
        labels = np.full(n, -1)
        kind = "given"
        labels[known] = np.unique(codes[known], return_inverse=True)[1]
    else:
        pairs = _read_pairs(folds, counted)
        return Folds(None, pairs, n, len(pairs), "given")
    if labels.max() < 0 or (labels.max() == 0 and (is_traced(counted) or (labels == 0)[np.asarray(counted)].all())):
        raise ValueError("there must be at least 2 folds")
    return Folds(labels.astype(np.int32), None, n, int(labels.max()) + 1, kind)


def _deal(count: int, counted: Array, words: Array, strata: Any, groups: Any, ordered: bool) -> Folds:
    """Shuffle the units, sort them by stratum or by size, and deal them out; or if `ordered`, cut them up."""
    n = len(counted)
    kind = "time-ordered" if ordered else "grouped" if groups is not None else "random"
    unit, n_units = (np.arange(n), n) if groups is None else read_codes("groups", groups, counted)
    strata = None if strata is None else read_codes("strata", strata, counted)[0]
    traced = is_traced((counted, words, unit, strata))
    xp = namespace(counted, words, unit, strata) if traced else np
    counted, words = xp.asarray(counted), xp.asarray(words)
    sizes = sum_by(unit, counted.astype(np.int32), n_units)
    rank, total = xp.cumsum(sizes > 0) - 1, (sizes > 0).sum()
    if count < 2 or (not traced and count + ordered > total):
        units = "rows" if groups is None else "groups"
        raise ValueError(f"folds must be at least 2, and no more than the {units} allow, but is {count}")
    if ordered:
        labels = xp.maximum(count - 1 - (total - 1 - rank) // (total // (count + 1)), -1)
    else:
        shuffle, _ = threefry(words, rank.astype(np.uint32), rank.astype(np.uint32))
        order = xp.lexsort((shuffle, -sizes if strata is None else strata, sizes == 0))
        turn, place = xp.divmod(xp.argsort(order), count)
        labels = place if groups is None else xp.where(turn % 2 == 0, place, count - 1 - place)  # back and forth
    labels = xp.where(counted, labels[unit], -1).astype(np.int32)
    return Folds(labels, None, n, count, "stratified" if strata is not None else kind)


def _read_pairs(folds: Any, counted: Array) -> tuple[tuple[Array, Array], ...]:
    def rows(given: Any) -> np.ndarray:
        chosen = np.arange(len(counted))[np.asarray(given)] if len(given) else np.zeros(0, int)
        if chosen.ndim != 1 or not (len(chosen) if is_traced(counted) else np.asarray(counted)[chosen].any()):
            raise ValueError("each fold needs rows of positive weight both to train on and to hold out")
        return chosen

    try:
        pairs = tuple((rows(train), rows(test)) for train, test in folds)
    except (TypeError, IndexError) as error:
        raise ValueError(f"folds must be a number, labels, 'loo' or (train, test) pairs of indices: {error}") from None
    if not pairs:
        raise ValueError("folds is empty")
    return pairs
