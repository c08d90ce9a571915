"""The results of a batch so far, kept beside its output so that a new run can resume.

It is an SQLite file, which survives a crash, takes rows in any order and locks out a second run.
"""

import json
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scorer_service.api.workflows.agreement_ledger import Ledger
from scorer_service.errors import SetupError

APPLICATION_ID = 0x53434231  # "SCB1": a new layout needs a new id.


class SavedProgress:
    def __init__(self, out: Path) -> None:
        self.path = out.with_name(f"{out.name}.progress")
        try:
            self._database = sqlite3.connect(self.path, timeout=0, isolation_level=None)
            self._prepare()
        except sqlite3.Error as error:
            busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            problem = "another run is using it" if busy else error
            raise SetupError(f"cannot keep progress in {self.path}: {problem}") from None

    def require_same(self, what: str, identity: str) -> None:
        """Results made with anything else must not be mixed with new ones."""
        verb = "IGNORE" if self.count() else "REPLACE"
        self._run(f"INSERT OR {verb} INTO job VALUES (?, ?)", what, identity)
        if self.identity(what) != identity:
            raise SetupError(
                f"{self.path} holds an unfinished run with {what} that differ from these. "
                "Restore them to resume, or delete that file to start again"
            )

    def identity(self, what: str) -> str | None:
        row = self._run("SELECT identity FROM job WHERE what = ?", what).fetchone()
        return str(row[0]) if row else None

    def replace(self, what: str, identity: str) -> None:
        self._run("REPLACE INTO job VALUES (?, ?)", what, identity)

    def forget(self, what: str) -> None:
        self._run("DELETE FROM job WHERE what = ?", what)

    def add(self, line: int, cells: Mapping[str, object], final: bool) -> None:
        self._run("INSERT INTO results VALUES (?, ?, ?)", line, json.dumps(cells), final)

    def get(self, line: int) -> dict[str, Any] | None:
        row = self._run("SELECT cells FROM results WHERE line = ?", line).fetchone()
        return dict(json.loads(row[0])) if row else None

    def first(self, name: str) -> tuple[int, str] | None:
        """The first line that has such a cell, and the cell."""
        query = "SELECT line, json_extract(cells, ?) AS cell FROM results WHERE cell NOT NULL"
        row = self._run(f"{query} ORDER BY line", f"$.{name}").fetchone()
        return (row[0], row[1]) if row else None

    def names(self) -> list[str]:
        """Of all rows' cells."""
        query = "SELECT DISTINCT key FROM results, json_each(cells)"
        return [name for [name] in self._run(query)]

    def count(self, worth_retrying: bool = False) -> int:
        only = "WHERE NOT final" if worth_retrying else ""
        return int(self._run(f"SELECT count(*) FROM results {only}").fetchone()[0])

    def ledger(self) -> Ledger:
        """Only a run with `agreement` has one."""
        return Ledger(self._database, resumed=self.count() > 0)

    def close(self, keep: bool) -> None:
        self._database.close()
        if not keep:
            self.path.unlink()

    def _prepare(self) -> None:
        self._run("PRAGMA locking_mode = EXCLUSIVE")
        [[owner]], [[pages]] = self._run("PRAGMA application_id"), self._run("PRAGMA page_count")
        if pages and owner != APPLICATION_ID:
            raise sqlite3.DatabaseError("it is some other file")
        self._database.executescript(f"""
            PRAGMA application_id = {APPLICATION_ID};
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            CREATE TABLE IF NOT EXISTS job (what TEXT PRIMARY KEY, identity TEXT);
            CREATE TABLE IF NOT EXISTS results (line INTEGER PRIMARY KEY, cells TEXT, final INT);
            DELETE FROM results WHERE NOT final;
        """)

    def _run(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._database.execute(statement, values)
