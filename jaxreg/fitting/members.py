"""What every result of a batch does with its members: count them, mask them, find them and name them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg.arrays import Array, is_traced
from jaxreg.inputs.keys import Labels
from jaxreg.solvers.problem import Status


def tally(statuses: Array) -> str:
    """Count the statuses, as in `1,990 OK, 10 SEPARATED`."""
    counts = np.bincount(np.asarray(statuses).ravel(), minlength=len(Status))
    return ", ".join(f"{counts[status]:,} {status.name}" for status in Status if counts[status])


def check_member(members: Any, size: int) -> None:
    if isinstance(members, str):
        raise TypeError(f"an index is a position; for a label, use member({members!r})")
    if isinstance(members, int | np.integer) and not -size <= members < size:  # JAX would clamp it
        raise IndexError(f"member {members} is outside a batch of {size}")


def labels_of(labels: Labels | None, members: Any, status: Array) -> Labels | None:
    """Return the labels of the chosen `members`, which have this `status`, if they are still a batch."""
    return None if labels is None or status.ndim != 1 or is_traced(members) else labels[members]


def place_of(labels: Labels | None, label: Any) -> int:
    if labels is None:
        raise ValueError("only groups and a dataframe's columns have labels; take a member by its position")
    return labels.place(label)


def by_member(columns: Mapping[str, Any], status: Array, labels: Labels | None) -> dict[str, Any]:
    """Put a batch's `columns` (B, ...) between the members' places and labels, and their statuses."""
    if not status.ndim:
        return dict(columns)
    status = np.asarray(status).reshape(-1, 1)
    ours = {"member": np.arange(len(status))[:, None], **columns, "status": np.array([s.name for s in Status])[status]}
    if labels is None or len(labels.columns[0]) != len(status):
        return ours
    titles = (title + "_" * (title in ours) for title in labels.titles)
    return {title: column[:, None] for title, column in zip(titles, labels.columns, strict=True)} | ours
