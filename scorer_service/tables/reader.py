"""Opens a file of rows as people save it. Where a file is ambiguous, it says why and stops."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from scorer_service.errors import SetupError
from scorer_service.spelling import folded
from scorer_service.tables.header import (
    TEXT_TITLES,
    looks_like_a_row,
    repeats_a_title,
    titles_found,
)
from scorer_service.tables.json_lines import open_json
from scorer_service.tables.records import Record, Records, text_readings, top_records
from scorer_service.tables.table import (
    DELIMITED,
    JSON_LINES,
    WORKBOOKS,
    ReadOptions,
    Row,
    Table,
    cell_text,
    is_blank,
    is_parquet,
    unnamed,
)


class _Layout(NamedTuple):
    """The top of a file, as one delimiter splits it."""

    delimiter: str | None
    records: Records
    above: list[Record]
    header: Record
    below: list[Record]
    known_columns: int


def open_table(path: Path, options: ReadOptions, known: Sequence[str] = ()) -> Table:
    """The header is the first row with the most of the `known` columns."""
    suffix = path.suffix.lower()
    if (suffix in JSON_LINES or is_parquet(path)) and (options.no_header or options.skip_rows):
        raise SetupError(
            f"{path}: --no-header and --skip-rows do not apply to JSON Lines or Parquet"
        )
    if is_parquet(path):
        from scorer_service.tables.parquet import open_parquet

        return open_parquet(path, options)
    if suffix in JSON_LINES:
        return open_json(path, options)
    wanted = set(map(folded, known))
    readings: dict[str | None, Records]
    warnings: list[str] = []
    if suffix in WORKBOOKS:
        from scorer_service.tables.workbook import read_sheet  # Slow to import, like pyarrow.

        sheet = read_sheet(path, options.sheet, () if options.no_header else wanted)
        readings, warnings = {None: sheet.records}, sheet.notes()
    elif suffix in DELIMITED:
        readings = text_readings(path, options)
    else:
        raise SetupError(f"{path}: save it as .csv, .tsv, .xlsx, .parquet, .jsonl or .json")

    layouts = [
        layout
        for delimiter, records in readings.items()
        for layout in _layouts(delimiter, records, wanted, options)
    ]
    if not layouts:
        any(r.cells for r in next(iter(readings.values()))())  # Raises what made it unreadable.
        where = f" on line {options.header_line}" if options.header_line else ""
        raise SetupError(f"{path} is empty{where}")
    layout = _best_layout(path, layouts, options.no_header)
    first = layout.below[0] if options.no_header else layout.header
    if any("\0" in cell_text(cell) for cell in first.cells):
        raise SetupError(
            f"{path}: line {first.line} is not text. Pass its encoding, such as --encoding utf-16, "
            "or utf-16-le if it has no byte order mark"
        )
    if not options.header_line and not options.no_header:
        _refuse_doubtful_header(path, layout, layouts)
        if not wanted or repeats_a_title(layout.header, layout.below, wanted):
            _refuse_missing_header(path, layout, options)
    titles = _titles(layout.header)
    rows = partial(_headed_rows, path, layout, list(titles), options.skip_rows)
    delimiter = layout.delimiter if len(titles) > 1 or len(readings) == 1 else None
    return Table(path, options, titles, rows, delimiter, layout.header.line, warnings)


def _layouts(
    delimiter: str | None, records: Records, wanted: set[str], options: ReadOptions
) -> Iterator[_Layout]:
    if options.no_header:
        if top := top_records(lambda: itertools.islice(records(), options.skip_rows, None)):
            # Where cells are separated, the first row sets their number, as a header would.
            count = top[0].width if delimiter else max(len(record.cells) for record in top)
            header = Record(0, [unnamed(number + 1) for number in range(count)], count)
            yield _Layout(delimiter, records, [], header, top, 0)
        return
    top = top_records(records, options.header_line or 1)
    for index, record in enumerate(top):
        if options.header_line in (None, record.line):
            found = titles_found(record, wanted)
            yield _Layout(delimiter, records, top[:index], record, top[index + 1 :], found)


def _best_layout(path: Path, layouts: list[_Layout], no_header: bool) -> _Layout:
    def rank(layout: _Layout) -> tuple[int, ...]:
        header = layout.header
        ragged = any(record.width != header.width for record in layout.below)
        if no_header:  # The first row says no more than the others do.
            some_unsplit = any(record.width == 1 for record in layout.below)
            return ragged and some_unsplit, header.width == 1, ragged
        return -layout.known_columns, header.line, header.width == 1, ragged

    best, *others = sorted(layouts, key=rank)
    if others and rank(others[0]) == rank(best) and best.header.width > 1:
        marks = f"{best.delimiter!r} or {others[0].delimiter!r}"
        raise SetupError(f"{path}: cells could be separated by {marks}; pass --delimiter")
    return best


def _refuse_doubtful_header(path: Path, layout: _Layout, layouts: list[_Layout]) -> None:
    """A title is narrower than the header, or set apart. Other rows are never skipped unasked."""
    header, above = layout.header, layout.above
    set_apart = above and above[-1].line + 1 < header.line
    if not set_apart and any(len(record.cells) >= len(header.cells) for record in above):
        raise SetupError(
            f"{path}: line {above[0].line} looks like the header, but lacks a wanted column "
            f"that stands on line {header.line}. Check the name, or pass --header-line"
        )
    if len(header.cells) == 1 and not layout.known_columns:
        splits = (other.below[-2:] for other in layouts if not other.above and other.below)
        if any(all(len(record.cells) > 1 for record in rows) for rows in splits):
            raise SetupError(
                f"{path}: line {header.line} has one cell and the rows below have more. "
                "If it is a title, pass --header-line; if it is the header, pass --column; "
                "if there is no header, pass --no-header"
            )


def _refuse_missing_header(path: Path, layout: _Layout, options: ReadOptions) -> None:
    """Nothing else would show that the first text was taken for a title."""
    header = layout.header
    if len(header.cells) == 1:
        if folded(cell_text(header.cells[0])) in TEXT_TITLES:
            return
        raise SetupError(
            f"{path} has one column, and line {header.line} could be its header or a text. "
            "Pass --column with the header's name, or --no-header"
        )
    below = layout.below[options.skip_rows :]
    # In a list of texts, a comma in the first would make it a header of two columns.
    unsplit = 2 * sum(record.width == 1 for record in below) > len(below)
    prose = path.suffix.lower() == ".txt" and layout.delimiter == "," and not options.delimiter
    if unsplit or prose or looks_like_a_row(header, below):
        raise SetupError(
            f"{path}: line {header.line} looks like a row, not a header. Pass --no-header; or, "
            f"if it is the header, --header-line {header.line}"
        )


def _titles(header: Record) -> dict[str, str]:
    typed = [cell_text(cell) for cell in _with_merged(header, below_line=0)]
    names = [title.strip() or unnamed(number) for number, title in enumerate(typed, 1)]
    uses, titles = Counter(names), {}
    for number, (key, title) in enumerate(zip(names, typed, strict=True), 1):
        while uses[key] > 1 or key in titles:
            key = f"{key} ({unnamed(number)})"
        titles[key] = title
    return titles


def _with_merged(record: Record, below_line: int) -> list[object]:
    """A merged cell's value holds for every row that it covers."""
    cells = list(record.cells)
    for index, (first_line, value) in record.merged.items():
        if first_line > below_line and not is_blank(value):
            cells += [None] * (index + 1 - len(cells))
            cells[index] = value
    return cells


def _headed_rows(path: Path, layout: _Layout, keys: list[str], skip_rows: int) -> Iterator[Row]:
    header = layout.header
    # Some programs end every row but the header with a delimiter.
    usual_width = max(header.width, min((record.width for record in layout.below), default=0))
    below = itertools.dropwhile(lambda record: record.line <= header.line, layout.records())
    blanks = 0  # In a lone column an empty line is a row with no text, unless it ends the file.
    for record in itertools.islice(below, skip_rows, None):
        line, width = record.line, record.width
        quoted_blank = layout.delimiter and width == len(keys) == 1
        if not record.cells and not quoted_blank:
            blanks += len(keys) == 1 and not record.merged
            continue
        yield from (Row(blank, {keys[0]: None}) for blank in range(line - blanks, line))
        cells, blanks = _with_merged(record, header.line), 0
        # A delimiter in a text has pushed an empty last cell out.
        shifted = layout.delimiter and len(cells) == len(keys) > 1 and width > usual_width
        if shifted or len(cells) > len(keys):
            model = f"the header on line {header.line}" if header.line else "the first row"
            raise SetupError(
                f"{path}: line {line} has {width if shifted else len(cells)} cells, but {model} "
                f"has {len(keys)}. Name every column and quote text that holds the delimiter; "
                "or pass --delimiter, or --header-line if that is a title"
            )
        yield Row(line, dict(itertools.zip_longest(keys, cells)))
