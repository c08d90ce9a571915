"""Reads one sheet of a workbook into memory, with its cells as they were typed."""

import datetime
import itertools
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from xml.parsers.expat import ExpatError

from openpyxl.utils.cell import get_column_letter
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from scorer_service.errors import SetupError
from scorer_service.spelling import folded
from scorer_service.tables.header import titles_found
from scorer_service.tables.records import Record, top_records, trimmed
from scorer_service.tables.sheet_markup import Markup, Place, read_markup
from scorer_service.tables.table import (
    SHEET_DIGITS,
    Percentage,
    Unreadable,
    WholeFloat,
)

MAX_XML_BYTES = 256 * 2**20
MAX_CELLS = 10_000_000  # Rows times columns: calamine keeps the empty cells between others too.
RECALCULATE = "Open the workbook in a spreadsheet program and save it"
DAMAGE = (
    *(CalamineError, zipfile.BadZipFile, zlib.error, ExpatError, SyntaxError),
    *(EOFError, LookupError, ValueError, OverflowError, RuntimeError),
)


class Sheet:
    def __init__(self, values: CalamineSheet, markup: Markup) -> None:
        self._values = values
        self._markup = markup
        self.has_others = False  # Whether it was chosen from several by its columns.
        self._formulas: dict[int, dict[int, Unreadable]] = defaultdict(dict)
        for place, formula in markup.uncalculated.items():
            problem = f"{_name(place)} is a formula with no stored value. {RECALCULATE}"
            self._formulas[place[0]][place[1] - 1] = Unreadable(f"={formula}", problem)

    def notes(self) -> list[str]:
        chosen = f"Read the sheet {self._values.name!r}, as no other has the columns."
        notes = [chosen] if self.has_others else []
        if not (places := sorted(self._markup.uncalculated)):
            return notes
        more = f" and {len(places) - 10} more" if len(places) > 10 else ""
        named = ", ".join(map(_name, places[:10]))
        return [
            *notes,
            f"Formulas with no stored value: {named}{more}. {RECALCULATE} to get their values.",
        ]

    def records(self) -> Iterator[Record]:
        merges = defaultdict(list)
        for (top, left), (bottom, _) in self._values.merged_cell_ranges:
            merges[top + 1].append((left, bottom + 1))
        running: list[tuple[int, int, int, object]] = []  # Column, first and last line, value.
        for line, cells in self._rows():
            running = [merge for merge in running if merge[2] >= line]
            merged = {column: (first, value) for column, first, _, value in running}
            running += [
                (column, line, last, cells[column])
                for column, last in merges.get(line, ())
                if column < len(cells)
            ]
            yield trimmed(line, cells)._replace(merged=merged)

    def _rows(self) -> Iterator[tuple[int, list[object]]]:
        start = self._values.start  # calamine leaves out empty columns on the left.
        rows = self._values.iter_rows(preserve_errors=True, empty_as_none=True) if start else ()
        padded = itertools.chain(rows, itertools.repeat([]))
        for line, row in zip(range(1, self._markup.rows + 1), padded, strict=False):
            cells: list[object] = [None] * self._markup.columns
            for index, value in enumerate(row, start[1] if start else 0):
                if value is not None:
                    cells[index] = self._as_typed(value, (line, index + 1))
            for index, formula in self._formulas.get(line, {}).items():
                cells[index] = formula
            yield line, cells

    def _as_typed(self, value: object, place: Place) -> object:
        number_format = self._markup.formats.get(place, "")
        if isinstance(value, CellError):
            return value.value
        if type(value) is datetime.date and "h" in number_format.lower():
            return datetime.datetime.combine(value, datetime.time())
        if not isinstance(value, int | float) or isinstance(value, bool):
            return value
        if number_format.endswith("%"):
            return Percentage(value, number_format)
        if stored := self._markup.whole_numbers.get(place):
            whole = WholeFloat(stored[:-2]) if stored.endswith(".0") else int(stored)
        elif abs(value) < 10**SHEET_DIGITS and value == int(value):
            whole = int(value)
        else:
            return value
        # A format of zeros means that it was typed with leading ones.
        padded = f"{whole:0{len(number_format)}}" if set(number_format) == {"0"} else str(whole)
        return whole if padded == str(whole) else padded


def read_sheet(path: Path, name: str | None, wanted: Collection[str] = ()) -> Sheet:
    """The sheet of that name, or else the only visible one with content or the wanted columns."""
    try:
        with zipfile.ZipFile(path) as archive, path.open("rb") as file:
            parts = (part for part in archive.infolist() if part.filename.endswith(".xml"))
            if sum(part.file_size for part in parts) > MAX_XML_BYTES:
                raise _too_large(path, f"it unpacks to over {MAX_XML_BYTES >> 20} MiB")
            return _chosen(path, archive, CalamineWorkbook.from_filelike(file), name, wanted)
    except BaseException as error:
        # A panic in calamine is no Exception, and its class cannot be imported.
        if isinstance(error, DAMAGE) or type(error).__name__ == "PanicException":
            problem = "is not an xlsx workbook, or is damaged or has a password"
            raise SetupError(f"{path} {problem}") from None
        raise


def _chosen(
    path: Path,
    archive: zipfile.ZipFile,
    workbook: CalamineWorkbook,
    name: str | None,
    wanted: Collection[str],
) -> Sheet:
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if name:
        titles = [sheet.name for sheet in sheets if folded(sheet.name) == folded(name)]
    else:
        titles = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    best, matches = None, list[int]()
    for title in titles:
        sheet = _load(path, archive, workbook, title)
        if top := top_records(sheet.records):
            # With a text and a label a sheet could be the one, whatever more another has.
            matches.append(min(2, max(titles_found(record, wanted) for record in top)))
            best = sheet if matches[-1] == max(matches) else best
    if not titles or (matches and matches.count(max(matches)) > 1):
        raise SetupError(f"{path} has the sheets {workbook.sheet_names}; choose with --sheet")
    if not best:
        raise SetupError(f"{path} is empty")
    for _ in best.records():  # A damaged cell shows now, where it is caught.
        pass
    best.has_others = len(matches) > 1
    return best


def _load(path: Path, archive: zipfile.ZipFile, workbook: CalamineWorkbook, title: str) -> Sheet:
    markup = read_markup(archive, title)
    if markup.rows * markup.columns > MAX_CELLS:
        corner = _name((markup.rows, markup.columns))
        raise _too_large(path, f"the sheet {title!r} spans A1:{corner}, over {MAX_CELLS:,} cells")
    return Sheet(workbook.get_sheet_by_name(title, load_merged_cells=True), markup)


def _too_large(path: Path, why: str) -> SetupError:
    return SetupError(f"{path} is too large to hold in memory: {why}. Save the sheet as CSV")


def _name(place: Place) -> str:
    return f"{get_column_letter(place[1])}{place[0]}"
