"""A pandas or polars frame as a table, so that files and frames are read by the same rules."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import narwhals as nw

from scorer_service.errors import SetupError
from scorer_service.tables.table import ReadOptions, Row, Table, Unreadable, plain_cell

BLOCK_ROWS = 256
KEYWORDS = {
    r"--corrected": "corrected=True",
    r"--first-level (\d)": r"first_level=\1",
    r"--first-level": "first_level",
    r"--column ?": "column=",
    r"Pass --name (\S+)": r'Pass name="\1"',
    r"--name": "name",
    r"--teach": "teach",
}


def frame_table(frame: Any) -> Table:
    """A row's `line` is its position, from 0."""
    try:
        rows = nw.from_native(frame, eager_only=True)
    except nw.exceptions.DuplicateError:
        raise SetupError("each of the frame's columns needs a name of its own") from None
    except TypeError:
        kind = type(frame).__name__
        raise SetupError(f"pass a pandas or polars DataFrame, not a {kind}") from None
    titles = {str(name): str(name) for name in rows.columns}
    if len(titles) < len(rows.columns):
        raise SetupError("each of the frame's columns needs a name of its own")

    def read() -> Iterator[Row]:
        columns = list(rows.iter_columns())
        for start in range(0, len(rows), BLOCK_ROWS):
            block = (plain_cells(column[start : start + BLOCK_ROWS]) for column in columns)
            for position, cells in enumerate(zip(*block, strict=True), start):
                yield Row(position, dict(zip(titles, cells, strict=True)))

    return Table(Path("the frame"), ReadOptions(), titles, read, unit="row")


def rows_with_cells(
    frame: Any, rows: Sequence[tuple[Row, Mapping[str, object]]], added: Iterable[str]
) -> Any:
    """Those rows of the frame, with their index and the added cells."""
    found = nw.from_native(frame, eager_only=True)[[row.line for row, _ in rows], :]
    columns = (
        nw.new_series(name, [cells[name] for _, cells in rows], backend=found.implementation)
        for name in added
    )
    return found.with_columns(*columns).to_native()


def plain_cells(column: Any) -> list[object]:
    """A frame can hold values that Python cannot, such as a date in the year 10183."""
    try:
        values = zip(column, column.is_null(), strict=True)
        return [None if is_null else plain_cell(value) for value, is_null in values]
    except BaseException as error:  # A panic in polars is no Exception.
        if half := len(column) // 2:
            return plain_cells(column[:half]) + plain_cells(column[half:])
        cause = f"{type(error).__name__}: {str(error)[:100]}"
        return [Unreadable("", f"the cell in {column.name!r} cannot be read: {cause}")]


@contextlib.contextmanager
def naming_keywords() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(with_keywords(str(error))) from None


def with_keywords(message: str) -> str:
    """The readers name the commands' options. In Python those are keywords."""
    message = message.replace("Pass --column for", "Pass column=NAME for")
    for option, keyword in KEYWORDS.items():
        message = re.sub(option, keyword, message)
    return message
