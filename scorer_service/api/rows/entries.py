"""Finds each row's state and labels in a table."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from scorer_service.api.answer_columns import added_columns, answer_column
from scorer_service.api.rows.questions import Checked
from scorer_service.errors import SetupError
from scorer_service.quality.labels import sole_label
from scorer_service.spelling import folded
from scorer_service.tables.table import Table, cell_text, is_blank, problem_of, state_of

# With one question, its column may also have this name.
LABEL_COLUMN = "label"


class Entry(NamedTuple):
    line: int
    state: object
    questions: Mapping[str, Checked]
    expected: dict[str, object]
    problem: str | None = None  # Why its text or a label cannot be read.


def table_entries(
    table: Table,
    questions: Mapping[str, Checked],
    column: str | None,
    corrected: bool,
    whole_row: bool,
    notes: list[str],
) -> Iterator[Entry]:
    single = len(questions) == 1
    text = table.column(column) if column else None
    if table.options.no_header and not all(map(table.find, questions)):
        labels = {id_: [key] for id_, key in _labels_by_place(table, questions, text).items()}
    else:
        labels = {id_: _label_columns(table, id_, single, corrected) for id_ in questions}
    not_text = {key for keys in labels.values() for key in keys} | added_columns(table.titles)
    if text in not_text:
        raise SetupError(f"--column {column} holds labels; name the column with the text")
    read = [text] if text else [key for key in table.titles if key not in not_text]
    if corrected and len(read) > 1 and not whole_row:
        listed = ", ".join(map(repr, read))[:300]
        raise SetupError(
            f"{table.path} has several columns that could be the text: {listed}. "
            "Pass the --column that batch or sample was given, or --whole-row if it had none"
        )
    notes += table.notes(read)
    for line, cells, *_ in table.rows():
        rest = {key: cell for key, cell in cells.items() if key not in not_text}
        where = f"{table.path}: {table.unit} {line}"
        expected = {id_: _label(cells, keys, where) for id_, keys in labels.items()}
        problem = problem_of(rest, text) or problem_of(expected, None)
        yield Entry(line, state_of(rest, text), questions, expected, problem)


def _label(cells: Mapping[str, object], keys: list[str], where: str) -> object:
    filled = {key: label for key in keys if not is_blank(label := sole_label(cells.get(key)))}
    if len({folded(cell_text(cell)) for cell in filled.values()}) > 1:
        raise SetupError(
            f"{where}: {' and '.join(map(repr, filled))} disagree. "
            "Keep the column with the right labels, and remove the other"
        )
    return next(iter(filled.values()), None)


def own_label_column(table: Table, id_: str, single: bool) -> str | None:
    return table.find(id_) or (table.find(LABEL_COLUMN) if single else None)


def _label_columns(table: Table, id_: str, single: bool, corrected: bool) -> list[str]:
    own = own_label_column(table, id_, single)
    answers = table.find(answer_column(id_))
    if answers and not own and not corrected:
        raise SetupError(
            f"{table.path} has no column {id_!r}, and {answers!r} holds the model's own answers. "
            "Once you have checked and corrected them, pass --corrected"
        )
    return list(filter(None, [own, answers if corrected else None])) or [table.column(id_)]


def _labels_by_place(table: Table, ids: Collection[str], text: str | None) -> dict[str, str]:
    """With no header, the text is `text` or else comes first; the rest follow the questions."""
    columns = [key for key in table.titles if key != text] if text else list(table.titles)[1:]
    if len(columns) != len(ids):
        raise SetupError(
            f"with --no-header, {table.path} needs {len(ids) + 1} columns, the text and a label "
            f"for each question, but it has {len(table.titles)}. Add a header"
        )
    return dict(zip(ids, columns, strict=True))
