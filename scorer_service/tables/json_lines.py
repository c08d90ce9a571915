"""The rows of a JSON Lines file, or of one JSON array. A bad value spoils only its cell."""

import itertools
import json
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

import jiter

from scorer_service.errors import SetupError
from scorer_service.tables.records import lines, opened
from scorer_service.tables.table import (
    ReadOptions,
    Row,
    Table,
    Unreadable,
    cell_text,
    is_blank,
    unreadable_in,
)

CHUNK_CHARS = 2**16
LONGEST_INTEGER = sys.int_info.default_max_str_digits
SPACE = re.compile(r"[\s\ufeff]*")
LINE_BREAK = re.compile(r"[\r\n]\s*")  # No JSON string holds one.


def open_json(path: Path, options: ReadOptions) -> Table:
    with opened(path, options.encoding) as file:
        is_array = _Cursor(file).takes("[")
    rows = partial(_rows, path, options.encoding, is_array)
    if not (titles := {key: key for row in rows() for key in row.cells}):
        raise SetupError(f"{path} is empty")
    if path.suffix.lower() == ".json" and not is_array:
        _refuse_a_table_in_one_object(path, list(itertools.islice(rows(), 2)))
    notes = ["In a JSON array, line N means its Nth row."] if is_array else []
    return Table(path, options, titles, rows, warnings=notes)


def _refuse_a_table_in_one_object(path: Path, top: list[Row]) -> None:
    """By default pandas writes {column: {row number: cell}}, which would pass for one row."""
    cells = top[0].cells.values()
    if len(top) == 1 and all(isinstance(c, dict) and all(map(str.isdigit, c)) for c in cells):
        raise SetupError(
            f"{path} holds its columns in one object. Save an array of rows, as pandas does with "
            'orient="records"'
        )


def _rows(path: Path, encoding: str, is_array: bool) -> Iterator[Row]:
    for line, text in enumerate((_items if is_array else lines)(path, encoding), 1):
        if not (text := text.strip().removeprefix("\ufeff")):  # Joined files keep their marks.
            continue
        if not text.startswith("{"):
            raise SetupError(f"{path}: line {line} is not a JSON object; put one on each line")
        try:
            cells = _strict(text)
        except ValueError as error:
            try:
                cells = _cell_by_cell(text)
            except (ValueError, RecursionError):
                problem = str(error).replace("at line 1 column", "at column")
                raise SetupError(
                    f"{path}: line {line} is not one whole JSON object: {problem}. "
                    "Put one on each line, or save an array of them"
                ) from None
        # As in a table, the blank row of a lone column is a row.
        if len(cells) == 1 or not all(map(is_blank, cells.values())):
            yield Row(line, cells, text)


def _items(path: Path, encoding: str) -> Iterator[str]:
    """An array's objects as typed, each on one line."""
    with opened(path, encoding) as file:
        cursor, count = _Cursor(file), 0
        cursor.takes("[")
        while not cursor.takes("]"):
            count += 1
            where = f"{path}: row {count} of the array"
            if count > 1 and not cursor.takes(","):
                raise SetupError(f"{where} has no comma before it, or the closing ] is missing")
            if cursor.peek() == "]":
                raise SetupError(f"{path}: remove the comma after the array's last row")
            if cursor.peek() != "{":
                raise SetupError(f'{where} is not a JSON object, such as {{"text": "Hello"}}')
            try:
                yield LINE_BREAK.sub("", cursor.value())
            except (ValueError, RecursionError) as error:
                problem = getattr(error, "msg", error)
                raise SetupError(f"{where} is not one whole JSON object: {problem}") from None
        if cursor.peek():
            raise SetupError(
                f"{path} goes on after its array; save one array, or a row on each line"
            )


class _Cursor:
    """Walks through JSON text, and holds little more than the value at hand."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._place = file, "", 0
        self._decoder = json.JSONDecoder(parse_int=str)

    def peek(self) -> str:
        """The next character that is no space. Empty at the end."""
        while True:
            if space := SPACE.match(self._text, self._place):
                self._place = space.end()
            if self._place < len(self._text) or not self._read_more():
                return self._text[self._place : self._place + 1]

    def takes(self, mark: str) -> bool:
        found = self.peek() == mark
        self._place += found
        return found

    def value(self) -> str:
        while True:
            try:
                start, self._place = (
                    self._place,
                    self._decoder.raw_decode(self._text, self._place)[1],
                )
                return self._text[start : self._place]
            except json.JSONDecodeError:
                if not self._read_more():
                    raise

    def _read_more(self) -> bool:
        rest = self._text[self._place :]
        more = self._file.read(max(CHUNK_CHARS, len(rest)))
        self._text, self._place = rest + more, 0
        return bool(more)


def _strict(text: str) -> dict[str, object]:
    return dict(jiter.from_json(text.encode(), allow_inf_nan=False, catch_duplicate_keys=True))


def _cell_by_cell(text: str) -> dict[str, object]:
    """Python writes NaN for a missing value, and a text cut short can end in half an emoji."""
    cells: dict[str, object] = json.loads(
        text,
        parse_constant=lambda word: None if word == "NaN" else word,
        parse_int=lambda digits: int(digits) if len(digits) < LONGEST_INTEGER else digits,
        object_pairs_hook=_without_doubts,
    )
    return cells


def _without_doubts(pairs: list[tuple[str, object]]) -> dict[str, object]:
    cells: dict[str, object] = {}
    for typed_key, value in pairs:
        key, text = _encodable(typed_key), cell_text(value)
        if key in cells:
            value = Unreadable(_encodable(text), f"{key!r} is a duplicate key")
        elif (shown := _encodable(text)) != text:
            value = Unreadable(shown, f"{key!r} holds half of a character")
        elif inner := unreadable_in(value):
            value = Unreadable(text, inner.problem)
        cells[key] = value
    return cells


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
