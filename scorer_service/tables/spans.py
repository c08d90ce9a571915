"""The model reads a cell in a plain spelling. This finds a span of that in the cell as it is."""

from bisect import bisect_right
from collections.abc import Mapping

from scorer_service.tables.table import cell_text, respelled


def spanned_text(cells: Mapping[str, object], column: str | None, field: str | None) -> str | None:
    """The cell that a span of `state_of` counts in. None for JSON, which is sent unchanged."""
    if column is None:
        column = next(iter(cells)) if len(cells) == 1 else field
    cell = None if column is None else cells.get(column)
    return None if cell is None or isinstance(cell, dict | list) else cell_text(cell)


def offset_in(text: str, plain_offset: int) -> int:
    def plain_length(stop: int) -> int:
        return len(respelled(text[:stop]).lstrip())

    if respelled(text).lstrip() == text:
        return plain_offset
    return bisect_right(range(len(text) + 1), plain_offset, key=plain_length) - 1
