"""Tells a header from a first row, where no named column settles it."""

import re
import statistics
from collections.abc import Collection

from scorer_service.spelling import folded
from scorer_service.tables.records import Record
from scorer_service.tables.table import cell_text

# Alone on a first line, these are surely a title.
TEXT_TITLES = ("text", "message", "body", "content")
SENTENCE_WORDS = 3
# A script without spaces has about two characters to a word.
WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")
NUMBER_OR_ADDRESS = re.compile(r"[\W\d]*\d[\W\dTZ]*|\S+@\S+|https?://\S+")


def looks_like_a_row(header: Record, below: list[Record]) -> bool:
    """Whether some title resembles the cells under it, and none stands out from them."""
    alike = False
    for index, cell in enumerate(header.cells):
        title = cell_text(cell).strip()
        texts = (cell_text(row.cells[index]).strip() for row in below if index < len(row.cells))
        if not title or not (column := list(filter(None, texts))):
            continue
        if not re.search(r"[\d@/]", title) and all(map(_is_code, column)):
            return False
        words = statistics.median(len(WORD.findall(text)) for text in column)
        alike |= (
            _shape(title) in map(_shape, column)
            or bool(NUMBER_OR_ADDRESS.fullmatch(title))
            or min(len(WORD.findall(title)), words) >= SENTENCE_WORDS
        )
    return alike


def titles_found(record: Record, wanted: Collection[str]) -> int:
    return len({folded(cell_text(cell)) for cell in record.cells}.intersection(wanted))


def repeats_a_title(header: Record, below: list[Record], wanted: set[str]) -> bool:
    """Whether a wanted name may be only a value, as `spam` is in a column of labels."""
    return any(
        folded(cell_text(title)) in wanted and title == cell
        for row in below
        if row.cells != header.cells
        for title, cell in zip(header.cells, row.cells, strict=False)
    )


def _is_code(text: str) -> bool:
    """A number, date, address or id."""
    return bool(NUMBER_OR_ADDRESS.fullmatch(text) or (" " not in text and re.search(r"\d", text)))


def _shape(text: str) -> str:
    return re.sub(r"\d+", "0", folded(text))
