"""Plain-text tables, for results that print."""

from collections.abc import Mapping, Sequence
from typing import Any

MAX_ROWS = 60


def table(labels: Sequence[str], columns: Mapping[str, Any]) -> str:
    """One row for each label, with numbers right-aligned under their headings."""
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


def _cell(value: Any) -> str:
    return value if isinstance(value, str) else f"{value + 0:.5g}"
