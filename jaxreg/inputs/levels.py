"""Finding a label among known levels, after a file or another library may have changed its type."""

import collections
import contextlib
import datetime
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

MAX_EXACT = 2**53  # A float holds every integer up to this.
# pandas reads a float back from a CSV file to about this relative accuracy.
ROUNDING = 1e-12


def find_levels(labels: Sequence[Any], levels: Sequence[Any]) -> np.ndarray:
    """Return each label's place among the levels, or -1.

    A label may have changed its type in a file, as "01" becomes 1 and a date becomes text. It then takes the one level
    that it could have been.
    """
    coarse = [label for label in labels if isinstance(label, float) and MAX_EXACT < abs(label) < math.inf]
    if coarse and any(isinstance(level, int) for level in levels):
        raise ValueError(f"{coarse[0]!r} is a float, too coarse to tell such large integers apart; read it as integers")
    places = {level: place for place, level in enumerate(levels)}
    found = np.array([places.get(label, -1) for label in labels], int)
    if (found >= 0).all():
        return found

    dates = any(isinstance(own, datetime.date) for own in (*labels, *levels))
    by_meaning = collections.defaultdict(list)
    for place, level in enumerate(levels):
        by_meaning[_meaning(level, dates=dates)].append(place)
    floats = np.array([level if isinstance(level, float) else np.nan for level in levels])
    with np.errstate(over="ignore", invalid="ignore"):  # A dose of 0.1 may come as float32, but an id must be exact.
        singles = np.where(floats % 1 == 0, floats, floats.astype(np.float32))
    for index in np.flatnonzero(found < 0).tolist():
        label = labels[index]
        candidates = by_meaning[_meaning(label, dates=dates)]
        if isinstance(label, str):  # Two different texts are always two levels.
            candidates = [place for place in candidates if not isinstance(levels[place], str)]
        elif isinstance(label, float) and math.isfinite(label) and not candidates:
            candidates = np.flatnonzero((abs(floats - label) <= ROUNDING * abs(label)) | (singles == label)).tolist()
        if len(candidates) > 1:
            raise ValueError(f"{label!r} could be any of {[levels[place] for place in candidates]}")
        found[index] = candidates[0] if candidates else -1
    return found


def _meaning(label: Any, *, dates: bool) -> Any:
    """Return what a label would be after it was written to a file and read back."""
    if isinstance(label, bool) or str(label).lower() in ("true", "false"):
        return str(label).lower()
    if isinstance(label, int | float):
        return label
    for parse in (int, float, datetime.datetime.fromisoformat) if dates else (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            return parse(str(label))
    return str(label)


def as_number(text: str) -> Any:
    """Return the number that a text spells, with a boolean as 0 or 1; or else the text itself."""
    meaning = _meaning(text, dates=False)
    return {"false": 0, "true": 1}.get(meaning, meaning)
