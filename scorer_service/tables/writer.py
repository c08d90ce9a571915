"""Writes rows in the format that a file's name asks for. No text becomes a formula."""

import codecs
import csv
import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from scorer_service.errors import SetupError
from scorer_service.tables.table import (
    DELIMITED,
    PARQUET,
    SHEET_DIGITS,
    WORKBOOKS,
    Percentage,
    Row,
    Table,
    cell_text,
)

Cells = Mapping[str, object]

SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl")
FORMULA = re.compile(r"\s*[=+\-@].|[\t\r]", re.DOTALL)
PLAIN_NUMBER = re.compile(r"\s*[+-](\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?%?\s*")
NOT_XML = r"\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff"
# A workbook spells those as _x0001_, and so too an underscore that would start such a spelling.
SPELLED_OUT = re.compile(rf"[{NOT_XML}]|_(?=x[0-9A-Fa-f]{{4}}[_{NOT_XML}])")
SHEET_ROWS, SHEET_COLUMNS, SHEET_CELL_CHARS = 1_048_575, 16_384, 32_767


def check_width(path: Path, columns: int) -> None:
    if path.suffix.lower() in WORKBOOKS and columns > SHEET_COLUMNS:
        raise SetupError(f"a workbook holds {SHEET_COLUMNS} columns; write .csv or .jsonl")


def check_row(path: Path, number: int, row: Row) -> None:
    """Refuse now what the format would cut short at the end."""
    if path.suffix.lower() not in WORKBOOKS:
        return
    if number > SHEET_ROWS or any(
        len(_sheet_text(c)) > SHEET_CELL_CHARS for c in row.cells.values()
    ):
        raise SetupError(
            f"line {row.line} does not fit a workbook, which holds {SHEET_ROWS} rows and "
            f"{SHEET_CELL_CHARS} characters in a cell; write .csv or .jsonl"
        )


def offset_as_written(path: Path, text: str, offset: int) -> int:
    """Where a place in a cell's text is, once this format has written it."""
    if path.suffix.lower() in WORKBOOKS:
        return offset - text.count("\r\n", 0, offset)
    return offset + (len(_inert(text)) - len(text) if path.suffix.lower() in DELIMITED else 0)


def write_table(
    path: Path, rows: Iterable[tuple[Row, Cells]], like: Table, added_types: Mapping[str, type]
) -> None:
    """Write each row of `like` with its added cells."""
    suffix, titles = path.suffix.lower(), like.copied_titles | {name: name for name in added_types}
    if suffix in PARQUET:
        from scorer_service.tables.parquet import write_parquet

        write_parquet(path, rows, like, added_types)
        return
    if suffix == ".jsonl":
        with path.open("w", encoding="utf-8") as file:
            for row, added in rows:  # A line stays as typed: parsed, 1.10 would become 1.1.
                own = row.as_json or _json({**row.cells, **row.index_cells})
                print(f"{own[:-1]}, {_json(added)[1:]}", file=file)
        return
    records = (
        list(map({**row.cells, **row.index_cells, **added}.get, titles)) for row, added in rows
    )
    if suffix in WORKBOOKS:
        _write_sheet(path, list(titles.values()), records)
        return
    delimiter = "\t" if suffix == ".tsv" else (like.delimiter or ",").replace("\t", ",")
    encoding = "utf-8-sig" if _is_for_excel(like) else "utf-8"
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_inert, titles.values()))
        writer.writerows(map(_inert, record) for record in records)


def _json(cells: Cells) -> str:
    return json.dumps(cells, ensure_ascii=False, default=str)


def _is_for_excel(source: Table) -> bool:
    """Excel needs a byte order mark to read UTF-8, and other programs may trip over one."""
    if source.path.is_dir():
        return False
    with source.path.open("rb") as file:
        marked = file.read(3) == codecs.BOM_UTF8
    legacy = codecs.lookup(source.options.encoding).name != "utf-8"
    return marked or legacy or source.path.suffix.lower() in WORKBOOKS


def _inert(cell: object) -> str:
    text = cell_text(cell)
    return f"'{text}" if FORMULA.match(text) and not PLAIN_NUMBER.fullmatch(text) else text


def _write_sheet(path: Path, header: list[str], records: Iterable[list[object]]) -> None:
    from openpyxl import Workbook  # Slow to import, like pyarrow.
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def stored(value: object) -> object:
        if isinstance(value, Percentage):
            cell = WriteOnlyCell(sheet, float(value))
            cell.number_format = value.number_format
            return cell
        too_long = isinstance(value, int | float) and not _fits_a_sheet(value)
        if not isinstance(value, str | dict | list) and not too_long:
            return value
        cell = WriteOnlyCell(sheet, _sheet_text(value))
        cell.data_type = "s"  # openpyxl takes a leading = for a formula.
        return cell

    sheet.append(list(map(stored, header)))
    for record in records:
        sheet.append(list(map(stored, record)))
    workbook.save(path)


def _fits_a_sheet(number: float) -> bool:
    return abs(number) < 10**SHEET_DIGITS if isinstance(number, int) else math.isfinite(number)


def _sheet_text(cell: object) -> str:
    text = cell_text(cell).replace("\r\n", "\n")  # Else XML does so, but only without lxml.
    return SPELLED_OUT.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
