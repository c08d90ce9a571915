"""What a workbook's XML says and calamine does not report: formulas, number formats and size."""

import posixpath
import zipfile
from dataclasses import dataclass, field
from xml.etree import ElementTree
from xml.parsers import expat

from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.cell import column_index_from_string

from scorer_service.tables.table import SHEET_DIGITS

Place = tuple[int, int]  # Row and column, from 1.


@dataclass
class Markup:
    rows: int = 0  # How far its content reaches. A cell that has only a style is no content.
    columns: int = 0
    uncalculated: dict[Place, str] = field(default_factory=dict)  # Each one's formula.
    formats: dict[Place, str] = field(default_factory=dict)
    whole_numbers: dict[Place, str] = field(default_factory=dict)  # Long ones, and such as 2.0.


def read_markup(archive: zipfile.ZipFile, sheet_name: str) -> Markup:
    book_part = _related(archive, "")["officeDocument"]
    book, parts = ElementTree.fromstring(archive.read(book_part)), _related(archive, book_part)
    sheet = {sheet.get("name"): sheet for sheet in book.iterfind("{*}sheets/{*}sheet")}[sheet_name]
    [link] = (value for name, value in sheet.items() if name.endswith("}id"))
    scan = _Scan(_number_formats(archive, parts.get("styles")))
    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler, parser.EndElementHandler = scan.start, scan.end
    parser.CharacterDataHandler = scan.text
    with archive.open(parts[link]) as part:
        parser.ParseFile(part)
    # Some programs store 0 for every formula, and ask the spreadsheet to calculate on opening.
    asks = any(c.get("fullCalcOnLoad") in ("1", "true") for c in book.iterfind("{*}calcPr"))
    if asks and not scan.calculated:
        scan.markup.uncalculated |= scan.zeros
    return scan.markup


def _related(archive: zipfile.ZipFile, part: str) -> dict[str, str]:
    """The parts that one links to, by the link's id and by its type."""
    folder, name = posixpath.split(part)
    stored = {member.lower().replace("\\", "/"): member for member in archive.namelist()}
    links = archive.read(stored[posixpath.join(folder, "_rels", f"{name}.rels").lower()])
    parts = {}
    for link in ElementTree.fromstring(links):
        target = posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/")
        if member := stored.get(target.lower()):
            parts[link.attrib["Id"]] = parts[posixpath.basename(link.attrib["Type"])] = member
    return parts


def _number_formats(archive: zipfile.ZipFile, part: str | None) -> dict[str, str]:
    """By a cell's style number."""
    if part is None:
        return {}
    styles = ElementTree.fromstring(archive.read(part))
    codes = {str(number): code for number, code in BUILTIN_FORMATS.items() if number}
    for custom in styles.iterfind("{*}numFmts/{*}numFmt"):
        codes[custom.get("numFmtId", "")] = custom.get("formatCode", "")
    used = enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
    return {str(index): codes.get(style.get("numFmtId", ""), "") for index, style in used}


class _Scan:
    def __init__(self, formats: dict[str, str]) -> None:
        self.markup = Markup()
        self.zeros: dict[Place, str] = {}  # Formulas that store 0.
        self.calculated = False  # Whether any formula stores something else.
        self._formats = formats
        self._row = self._column = 0
        self._cell: dict[str, str] | None = None  # The open cell's attributes,
        self._children: dict[str, str] = {}  # and its elements' texts.
        self._open = ""

    def start(self, name: str, attributes: dict[str, str]) -> None:
        self._open = tag = name.rpartition(" ")[2]
        if self._cell is not None:
            self._children[tag] = ""
        elif tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 1)), 0
        elif tag == "c":
            self._cell, self._children = attributes, {}
            self._column += 1
            if letters := attributes.get("r", "").rstrip("0123456789"):
                self._column = column_index_from_string(letters)
                self._row = int(attributes["r"][len(letters) :])

    def text(self, text: str) -> None:
        if self._cell is not None and self._open in ("f", "v"):
            self._children[self._open] += text

    def end(self, name: str) -> None:
        self._open = ""
        if self._cell is not None and name.rpartition(" ")[2] == "c":
            if self._children:
                self._add(self._cell.get("t", "n"), self._cell.get("s", "0"))
            self._cell = None

    def _add(self, kind: str, style: str) -> None:
        markup, place, value = self.markup, (self._row, self._column), self._children.get("v")
        markup.rows, markup.columns = max(markup.rows, place[0]), max(markup.columns, place[1])
        if (formula := self._children.get("f")) is not None:
            if value == "0":
                self.zeros[place] = formula
            elif value or "is" in self._children or (value == "" and kind == "str"):
                self.calculated = True
            else:
                markup.uncalculated[place] = formula
        if value and kind in ("n", "d"):
            if number_format := self._formats.get(style):
                markup.formats[place] = number_format
            if value.endswith(".0") or (len(value) > SHEET_DIGITS and value.lstrip("-").isdigit()):
                markup.whole_numbers[place] = value
