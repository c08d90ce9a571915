"""Reads the texts of a table that has no labels, for `sample` and `fit --equally-common`."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scorer_service.api.answer_columns import added_columns
from scorer_service.api.rows.entries import own_label_column
from scorer_service.api.rows.questions import check_questions, check_state
from scorer_service.errors import SetupError
from scorer_service.fits.fit import state_digest
from scorer_service.quality.examples import Example
from scorer_service.tables.reader import open_table
from scorer_service.tables.table import ReadOptions, Row, Table, state_of


class UnlabelledRow(NamedTuple):
    row: Row
    examples: list[Example]  # One for each question. Their labels mean nothing.


def read_unlabelled(
    path: Path, questions: Mapping[str, Any], column: str | None, options: ReadOptions, most: int
) -> tuple[list[UnlabelledRow], list[str]]:
    table = open_table(path, options, [column] if column else [])
    return unlabelled_rows(table, questions, column, most)


def unlabelled_rows(
    table: Table, questions: Mapping[str, Any], column: str | None, most: int
) -> tuple[list[UnlabelledRow], list[str]]:
    """A seeded random sample of up to `most` rows, without blank or repeated texts; and notes."""
    asked = check_questions(dict(questions))
    text = table.column(column) if column else None
    labels = {own_label_column(table, [id_], len(questions) == 1) for id_ in questions}
    not_text = (added_columns(table.titles) | labels) - {text}
    notes = table.notes([] if text else [key for key in table.titles if key not in not_text])
    rng, kept = random.Random(0), list[tuple[Row, object]]()
    states = (
        (row, state_of({k: cell for k, cell in row.cells.items() if k not in not_text}, text))
        for row in table.rows()
    )
    for count, pair in enumerate(pair for pair in states if pair[1] is not None):
        if count < most:
            kept.append(_to_keep(*pair))
        elif (place := rng.randint(0, count)) < most:
            kept[place] = _to_keep(*pair)
    if not kept:
        raise SetupError(f"{table.path} has no row with a text")

    rows: dict[str, UnlabelledRow] = {}
    for row, state in sorted(kept, key=lambda pair: pair[0].line):
        shown = check_state(state, where := table.place(row.line))[1]
        examples = [Example(row.line, id_, shown, q.question, 0, where) for id_, q in asked.items()]
        rows.setdefault(state_digest(shown), UnlabelledRow(row, examples))
    return list(rows.values()), notes


def _to_keep(row: Row, state: object) -> tuple[Row, object]:
    if row.as_arrow is None:
        return row, state
    from scorer_service.tables.parquet import detached  # Slow to import.

    return detached(row), state
