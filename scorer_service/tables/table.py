"""A file of rows, whatever its format."""

import json
import math
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from scorer_service.errors import SetupError
from scorer_service.spelling import folded

JSON_LINES = (".jsonl", ".ndjson", ".json")
WORKBOOKS = (".xlsx", ".xlsm")
DELIMITED = (".csv", ".tsv", ".txt")
PARQUET = (".parquet",)
ERROR_CODES = ("#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#N/A")
SHEET_DIGITS = 15  # A spreadsheet rounds longer numbers.


class ReadOptions(NamedTuple):
    encoding: str = "utf-8"
    delimiter: str | None = None
    sheet: str | None = None
    header_line: int | None = None
    quotes: bool | None = None  # Whether they enclose cells. None: yes, unless that looks wrong.
    no_header: bool = False
    skip_rows: int = 0

    def checked(self) -> "ReadOptions":
        """From options as a user typed them."""
        delimiter = "\t" if self.delimiter in ("\\t", "tab") else self.delimiter
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise SetupError("--delimiter takes one character, or the word tab")
        if self.no_header and self.header_line:
            raise SetupError("pass --no-header or --header-line, not both")
        try:
            "a".encode(self.encoding)
        except (LookupError, UnicodeError):
            raise SetupError(f"--encoding {self.encoding} is not a known encoding") from None
        return self._replace(delimiter=delimiter)


class Percentage(float):
    """A workbook's 0.15, which was typed as 15%."""

    number_format: str

    def __new__(cls, value: float, number_format: str) -> "Percentage":
        self = super().__new__(cls, value)
        self.number_format = number_format
        return self

    def __str__(self) -> str:
        return f"{self * 100:.12g}%"


class WholeFloat(int):
    """A workbook's 2, which its program stored as 2.0."""


class ClassName(str):
    """The name that a file's metadata gives to the number in a cell."""

    names: Sequence[str]

    def __new__(cls, names: Sequence[str], number: int) -> "ClassName":
        self = super().__new__(cls, names[number])
        self.names = names
        return self


class Unreadable(str):
    """A cell whose value is unknown. It is copied as typed, and never given to the model."""

    problem: str

    def __new__(cls, typed: str, problem: str) -> "Unreadable":
        self = super().__new__(cls, typed.strip() or "?")
        self.problem = problem
        return self


class Row(NamedTuple):
    line: int  # Where it starts, as an editor counts. In Parquet or a JSON array, its number.
    cells: dict[str, object]
    as_json: str | None = None  # In JSON Lines, the line itself.
    as_arrow: Any = None  # In Parquet, the row itself, as a batch of one.
    index_cells: Mapping[str, object] = {}  # Under the table's `index_titles`.


@dataclass(frozen=True)
class Table:
    path: Path
    options: ReadOptions
    titles: Mapping[str, str]  # From a column's key in `cells` to its title as typed.
    rows: Callable[
        [], Iterator[Row]
    ]  # Reads the file anew. Of several columns, no row is all blank.
    delimiter: str | None = None
    header_line: int = 1
    warnings: Sequence[str] = ()
    # A pandas index with no column or no name. It is copied, but is no part of the text.
    index_titles: Mapping[str, str] = field(default_factory=dict)
    unit: str = "line"  # What a row's `line` counts: for a frame, "row".

    @property
    def copied_titles(self) -> dict[str, str]:
        return {**self.titles, **self.index_titles}

    def place(self, line: int) -> str:
        return f"line {line} of {self.path.name}" if self.unit == "line" else f"row {line}"

    def notes(self, text_columns: Collection[str]) -> list[str]:
        """What was assumed in reading it, for the user to check."""
        notes = list(self.warnings)
        if self.header_line > 1:
            notes.append(f"Line {self.header_line} is the header; what is above it was skipped.")
        if skipped := self.options.skip_rows:
            notes.append(f"Skipped the first {skipped} rows.")
        if len(text_columns) > 1:
            listed = ", ".join(map(repr, text_columns))[:300]
            notes.append(f"The text is the columns {listed} as JSON. Pass --column for only one.")
        return notes

    def find(self, name: str) -> str | None:
        """The column of that name, in any letter case; or of that number, if it has no name."""
        if name in self.titles:
            return name
        names = folded(name), folded(unnamed(name))
        matches = [
            key
            for key, title in self.titles.items()
            if folded(key) in names or folded(title) == names[0]
        ]
        if len(matches) > 1:
            raise SetupError(f"{self.path}: {name!r} could be any of the columns {matches}")
        return matches[0] if matches else None

    def column(self, name: str) -> str:
        if (key := self.find(name)) is None:
            listed = ", ".join(map(repr, self.titles))[:300]
            hint = ""
            if self.options.no_header:
                hint = ". With --no-header a column is named by its number"
            elif self.path.suffix.lower() in DELIMITED + WORKBOOKS:
                hint = ". If it has no header, pass --no-header"
            raise SetupError(f"{self.path} has no column {name!r}; it has {listed}{hint}")
        return key


def is_parquet(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in PARQUET


def unnamed(number: object) -> str:
    return f"column {number}"


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def plain_cell(value: Any) -> object:
    """A value of Arrow, numpy or a data frame, as the types that JSON has."""
    if hasattr(value, "tolist") or hasattr(value, "to_list"):
        value = value.tolist() if hasattr(value, "tolist") else value.to_list()
    if isinstance(value, dict):
        return {str(key): plain_cell(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain_cell, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if value is None or isinstance(value, str | int) else str(value)


def cell_text(cell: object) -> str:
    if isinstance(cell, bool | dict | list):
        return json.dumps(cell, ensure_ascii=False)
    return "" if cell is None else str(cell)


def unreadable_in(value: object) -> Unreadable | None:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(unreadable_in, items)), None)
    return value if isinstance(value, Unreadable) else None


def problem_of(cells: Mapping[str, object], *columns: str | None) -> str | None:
    """Why those columns or, for None, the whole row cannot be read."""
    read = (cell for key, cell in cells.items() if key in columns or None in columns)
    return next((cell.problem for cell in read if isinstance(cell, Unreadable)), None)


def state_of(
    cells: Mapping[str, object], column: str | None
) -> str | dict[str, Any] | list[Any] | None:
    """One column's content or, with none named, the whole row. None where there is no text."""
    if problem_of(cells, column):
        return None
    if column is None and len(cells) == 1:
        [column] = cells
    if column is not None:
        cell = cells.get(column)
        if is_blank(cell) or cell in ({}, [], *ERROR_CODES):
            return None
        return cell if isinstance(cell, dict | list) else _plain_text(cell)
    if all(map(is_blank, cells.values())):
        return None
    return {key: c if isinstance(c, dict | list) else _plain_text(c) for key, c in cells.items()}


def _plain_text(cell: object) -> str:
    """The model reads the same text whichever program saved the file."""
    return respelled(cell_text(cell)).strip()


def respelled(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\xa0", " ")
