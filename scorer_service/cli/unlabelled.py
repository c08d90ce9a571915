"""Reads the texts of a file that has no labels, for `sample` and `fit --equally-common`."""

import json
import random
from pathlib import Path
from typing import NamedTuple

from scorer_service.api.answer_columns import added_columns
from scorer_service.cli.files import checked_request
from scorer_service.cli.labelled import own_label_column
from scorer_service.cli.terminal import print_lines
from scorer_service.errors import SetupError
from scorer_service.fits.fit import state_digest
from scorer_service.formats.json_bodies import Json
from scorer_service.judging.questions import JsonText, Question
from scorer_service.quality.examples import Example
from scorer_service.tables.reader import open_table
from scorer_service.tables.table import ReadOptions, Row, Table, state_of


class UnlabelledRow(NamedTuple):
    row: Row
    examples: list[Example]  # One for each question. Their labels mean nothing.


def read_unlabelled(
    path: Path, questions: Json, column: str | None, options: ReadOptions, most: int
) -> tuple[Table, list[UnlabelledRow]]:
    """A seeded random sample of up to `most` rows, without blank or repeated texts."""
    table = open_table(path, options, [column] if column else [])
    text = table.column(column) if column else None
    labels = {own_label_column(table, id_, len(questions) == 1) for id_ in questions}
    not_text = (added_columns(table.titles) | labels) - {text}
    print_lines(table.notes([] if text else [key for key in table.titles if key not in not_text]))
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
        raise SetupError(f"{path} has no row with a text")

    asked = [q for q in checked_request("", questions, "")[1].questions if isinstance(q, Question)]
    rows: dict[str, UnlabelledRow] = {}
    for row, state in sorted(kept, key=lambda pair: pair[0].line):
        shown = state if isinstance(state, str) else JsonText(json.dumps(state, ensure_ascii=False))
        examples = [
            Example(row.line, id_, shown, q, 0) for id_, q in zip(questions, asked, strict=True)
        ]
        rows.setdefault(state_digest(shown), UnlabelledRow(row, examples))
    return table, list(rows.values())


def _to_keep(row: Row, state: object) -> tuple[Row, object]:
    if row.as_arrow is None:
        return row, state
    from scorer_service.tables.parquet import detached  # Slow to import.

    return detached(row), state
