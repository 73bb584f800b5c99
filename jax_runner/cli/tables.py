"""Plain-text tables."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first column is aligned left, and the others right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)
