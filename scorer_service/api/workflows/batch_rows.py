"""A batch's input: a request for each row, and a digest by which a resumed run knows them."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from scorer_service.api.scanning import Scanning
from scorer_service.errors import SetupError
from scorer_service.formats.json_bodies import to_content
from scorer_service.intake.limits import MAX_REQUEST_BYTES
from scorer_service.tables import writer
from scorer_service.tables.table import (
    PARQUET,
    Row,
    Table,
    Unreadable,
    WholeFloat,
    is_blank,
    problem_of,
    state_of,
)
from scorer_service.v1 import scorer_pb2 as pb


class Survey(NamedTuple):
    rows: int
    digest: str


@dataclass(frozen=True)
class BatchRows:
    table: Table
    column: str | None
    questions: Sequence[pb.Question]
    out: Path
    scanning: Scanning

    def survey(self) -> Survey:
        """Read the whole file, and refuse it if the output cannot hold one of its rows."""
        return self._survey(self.table.rows())

    def had_digest(self, digest: str) -> bool:
        """Whether version 0.2.0, which spelled some Parquet cells otherwise, gave this digest."""
        if self.table.path.is_file() and self.table.path.suffix.lower() in PARQUET:
            from scorer_service.tables.parquet import rows_as_stored  # Slow to import.

            with contextlib.suppress(SetupError):  # That version could not read it.
                return self._survey(rows_as_stored(self.table)).digest == digest
        return False

    def request(self, row: Row) -> pb.EvaluateRequest | str:
        """Or why the row cannot be asked about."""
        if (state := state_of(row.cells, self.column)) is None:
            blank = "the text is blank, or a spreadsheet's error value"
            return problem_of(row.cells, self.column) or blank
        request = pb.EvaluateRequest(
            state=to_content(state), questions=self.questions, **vars(self.scanning)
        )
        if request.ByteSize() > MAX_REQUEST_BYTES:
            return f"the text is over {MAX_REQUEST_BYTES} bytes"
        return request

    def _survey(self, rows: Iterable[Row]) -> Survey:
        count, digest = 0, hashlib.sha256()
        for count, row in enumerate(rows, 1):
            writer.check_row(self.out, count, row)
            cells = {key: _as_digested(cell) for key, cell in row.cells.items()}
            if not all(map(is_blank, cells.values())):
                digest.update(json.dumps([row.line, state_of(cells, self.column)]).encode())
        if not count:
            raise SetupError(f"{self.table.path} has no rows below its header")
        return Survey(count, digest.hexdigest())


def _as_digested(cell: object) -> object:
    """Progress files hold the digest, so how a cell enters it must never change."""
    if isinstance(cell, Unreadable):
        return None
    return float(cell) if isinstance(cell, WholeFloat) else cell
