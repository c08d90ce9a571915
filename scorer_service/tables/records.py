"""The rows of a delimited file, before any is taken for the header."""

import contextlib
import csv
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from scorer_service.errors import SetupError
from scorer_service.tables.table import ReadOptions, is_blank

DELIMITERS = ",;\t|"
# How many rows that are not empty decide the layout.
TOP_ROWS = 20
# Excel reads a first line such as sep=; as the delimiter.
SEPARATOR_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\s]*', re.IGNORECASE)


class Record(NamedTuple):
    line: int
    cells: list[object]  # Without the empty ones that spreadsheets leave at the end.
    width: int  # With them.
    # By column, the merged cells that reach down to here: their first line, and their value.
    merged: Mapping[int, tuple[int, object]] = {}


Records = Callable[[], Iterator[Record]]


class BadQuoting(SetupError):
    pass


@contextlib.contextmanager
def opened(path: Path, encoding: str) -> Iterator[TextIO]:
    try:
        with path.open(encoding=encoding, newline="") as file:
            yield file
    except UnicodeError:
        raise SetupError(
            f"{path} is not {encoding} text. Pass its encoding, such as --encoding utf-16 for "
            "Excel's Unicode Text or --encoding cp1252 for its CSV, or save it as UTF-8"
        ) from None


def lines(path: Path, encoding: str) -> Iterator[str]:
    with opened(path, encoding) as file:
        yield file.readline().removeprefix("\ufeff")
        yield from file


def text_readings(path: Path, options: ReadOptions) -> dict[str | None, Records]:
    """The file's records by each delimiter that it may have."""
    declared = SEPARATOR_LINE.fullmatch(next(lines(path, options.encoding)))
    suffix = path.suffix.lower()
    # In a list of texts, commas are only text.
    tabs = suffix == ".tsv" or (suffix == ".txt" and options.no_header)
    readings: dict[str | None, Records] = {}
    may_escape = options.quotes is not False and any(
        '\\"' in line for line in lines(path, options.encoding)
    )
    for mark in options.delimiter or (declared[1] if declared else "\t" if tabs else DELIMITERS):
        records = partial(_text_records, path, options, mark, skip=int(bool(declared)))
        padded = options.quotes is not False and _is_padded(top_records(records))
        plain = partial(records, padded=padded)
        escaped = partial(plain, backslashes=True)
        readings[mark] = min(plain, escaped, key=_unevenness) if may_escape else plain
    return readings


def top_records(records: Records, first_line: int = 1) -> list[Record]:
    top: list[Record] = []
    with contextlib.suppress(BadQuoting):  # With the right delimiter, reading the rows says so.
        filled = (record for record in records() if record.cells and record.line >= first_line)
        top.extend(itertools.islice(filled, TOP_ROWS))
    return top


def _unevenness(records: Records) -> float:
    """The wrong way of reading quotes breaks a file, or gives its rows more different widths."""
    try:
        return len({record.width for record in records() if record.cells})
    except BadQuoting:
        return math.inf


def _with_doubled_quotes(source: Iterator[str], delimiter: str) -> Iterator[str]:
    """Spark escapes a quote or backslash with a backslash, but only within a quoted cell."""
    start = rf"(?<![^{re.escape(delimiter)}])"
    quoted = re.compile(rf'{start} *"(?:[^"\\]+|\\.|"")*+(?P<end>")?', re.DOTALL)
    is_open = False

    def doubled(cell: re.Match[str]) -> str:
        nonlocal is_open
        is_open = not cell["end"]
        return re.sub(r'\\(["\\])', lambda mark: '""' if mark[1] == '"' else "\\", cell[0])

    for line in source:
        reopening = '"' if is_open else ""
        yield quoted.sub(doubled, reopening + line).removeprefix(reopening)


def _is_padded(top: list[Record]) -> bool:
    """Whether a space after the delimiter belongs to it, so that a quote may follow."""
    later = [str(cell) for record in top for cell in record.cells[1:] if cell]
    quoted = any(re.fullmatch(r' +"([^"]|"")*"?', cell) for cell in later)
    return quoted or (bool(later) and all(cell.startswith(" ") for cell in later))


def _text_records(
    path: Path,
    options: ReadOptions,
    delimiter: str,
    skip: int,
    padded: bool = False,
    backslashes: bool = False,
) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # A text that is too long is the scorer's to refuse.
    quoting: Any = csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL
    source = itertools.islice(lines(path, options.encoding), skip, None)
    reader = csv.reader(
        _with_doubled_quotes(source, delimiter) if backslashes else source,
        delimiter=delimiter,
        quoting=quoting,
        skipinitialspace=padded,
        strict=True,
    )
    line = skip + 1
    # Many programs write tabs with no quoting, so that a quote is only text.
    doubtful = delimiter == "\t" and options.quotes is None
    try:
        for cells in reader:
            if doubtful and any("\t" in cell and "\n" in cell for cell in cells):
                raise BadQuoting(
                    f"{path}: a quote on line {line} takes in what looks like more rows. "
                    "Pass --no-quotes if quotes are only text in this file, or else --quotes"
                )
            yield trimmed(line, list(cells))
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise BadQuoting(
            f"{path}: the quoting from line {line} on is broken: {error}. "
            'In a quoted cell, write a quote as "". If no cell is quoted, pass --no-quotes'
        ) from None


def trimmed(line: int, cells: list[object]) -> Record:
    width = len(cells)
    while cells and is_blank(cells[-1]):
        cells.pop()
    return Record(line, cells, width)
