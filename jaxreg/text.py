"""Results as tables: in plain text, and as dataframes."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

MAX_ROWS = 60


def table(labels: Sequence[str], columns: Mapping[str, Any]) -> str:
    """Lay out one row for each label, with numbers right-aligned under their headings."""
    shown = range(min(len(labels), MAX_ROWS))
    cells = [["", *columns], *([labels[i], *(_cell(column[i]) for column in columns.values())] for i in shown)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(
            [row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True))]
        )
        for row in cells
    ]
    if len(labels) > MAX_ROWS:
        lines.append(f"... and {len(labels) - MAX_ROWS:,} more")
    return "\n".join(line.rstrip() for line in lines)


def listed(values: Sequence[Any], most: int = 5) -> str:
    """Show the first few values, for a heading or a message."""
    return ", ".join(map(repr, values[:most])) + ", ..." * (len(values) > most)


def frame(columns: Mapping[str, Any], backend: Any) -> Any:
    """Return a dataframe of the library `backend`. The columns are broadcast together, and then flattened."""
    arrays = np.broadcast_arrays(*map(np.asarray, columns.values()))
    return nw.from_dict(dict(zip(columns, map(np.ravel, arrays), strict=True)), backend=backend).to_native()


def _cell(value: Any) -> str:
    return value if isinstance(value, str) else f"{value + 0:.5g}"
