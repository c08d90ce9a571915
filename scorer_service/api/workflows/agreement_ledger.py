"""What a run with a student knows so far: each question's probabilities for each row. No texts."""

import json
import sqlite3
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from scorer_service.api.workflows.agreement_report import AgreementReport


class Entry(NamedTuple):
    probabilities: Sequence[float]
    by_student: bool


class Ledger:
    def __init__(self, database: sqlite3.Connection, resumed: bool) -> None:
        """The connection commits each statement by itself."""
        self._database = database
        if not resumed:
            database.executescript(
                "DROP TABLE IF EXISTS probabilities; DROP TABLE IF EXISTS settled"
            )
        database.executescript("""
            CREATE TABLE IF NOT EXISTS probabilities (
                line INT, question INT, shares BLOB, by_student INT, PRIMARY KEY (line, question)
            ) WITHOUT ROWID;
            CREATE TABLE IF NOT EXISTS settled (report TEXT);
        """)

    def add(self, line: int, question: int, shares: Iterable[float], by_student: bool) -> None:
        values = line, question, array("d", shares).tobytes(), by_student
        self._database.execute("REPLACE INTO probabilities VALUES (?, ?, ?, ?)", values)

    def of(self, line: int) -> dict[int, Entry]:
        query = "SELECT question, shares, by_student FROM probabilities WHERE line = ?"
        found = self._database.execute(query, [line])
        return {number: Entry(array("d", shares), bool(by)) for number, shares, by in found}

    def settle(
        self, students: Iterator[tuple[int, int, Iterable[float]]], report: AgreementReport
    ) -> None:
        """All or nothing, so that a crash never leaves the answers of two students."""
        self._database.execute("BEGIN")
        with self._database:
            for line, question, shares in students:
                self.add(line, question, shares, by_student=True)
            self._database.execute("INSERT INTO settled VALUES (?)", [json.dumps(report.plain())])

    def report(self) -> AgreementReport | None:
        """None until it is settled which rows the students answer."""
        row = self._database.execute("SELECT report FROM settled").fetchone()
        return AgreementReport.from_plain(json.loads(row[0])) if row else None
