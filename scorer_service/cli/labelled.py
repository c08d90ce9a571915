"""Reads the labelled files that `eval` and `fit` take."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from scorer_service.api.answer_columns import added_columns, answer_column
from scorer_service.cli.files import QUESTIONS_HELP, checked_request, load_questions
from scorer_service.errors import SetupError
from scorer_service.quality.examples import Example
from scorer_service.quality.labels import Label, read_labels, sole_label
from scorer_service.spelling import folded
from scorer_service.tables.reader import open_table
from scorer_service.tables.table import (
    JSON_LINES,
    ClassName,
    ReadOptions,
    Table,
    cell_text,
    is_blank,
    problem_of,
    state_of,
)
from scorer_service.v1 import scorer_pb2 as pb

DATA_HELP = "JSON Lines of state, questions and expected; or a table, with --questions."
QuestionsOption = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        help=f"{QUESTIONS_HELP} A question's labels are in the column with its id.",
    ),
]
PrecisionOption = Annotated[
    float, typer.Option(min=0, max=1, help="The precision to find a confidence threshold for.")
]
FirstLevelOption = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=1,
        metavar="0|1",
        help="The number that labels give a scale's lowest level.",
        show_default="as the labels show",
    ),
]

CorrectedOption = Annotated[
    bool,
    typer.Option(
        "--corrected",
        help="The ID_answer columns from batch or sample have been checked: take them for labels.",
    ),
]
WholeRowOption = Annotated[
    bool,
    typer.Option(
        "--whole-row", help="With --corrected: all the other columns together are the text."
    ),
]

# With one question, its column may also have this name.
LABEL_COLUMN = "label"


class LabelledRow(NamedTuple):
    request: pb.EvaluateRequest  # Asks only the questions that have a label.
    examples: list[Example]


class _Entry(NamedTuple):
    line: int
    state: object
    questions: object
    expected: dict[str, object]
    problem: str | None = None  # Why its text or a label cannot be read.


def read_labelled(
    path: Path,
    questions: Path | None,
    column: str | None,
    options: ReadOptions,
    first_level: int | None = None,
    corrected: bool = False,
    whole_row: bool = False,
) -> tuple[list[LabelledRow], list[str]]:
    """Return the rows, and notes on what was skipped."""
    notes: list[str] = []
    if questions:
        entries = _table_entries(path, questions, column, options, corrected, whole_row, notes)
    elif path.suffix.lower() in JSON_LINES and not column:
        entries = _json_entries(path, options)
    else:
        raise SetupError(f"{path} is read as a table, so it needs --questions FILE")

    requests: list[tuple[pb.EvaluateRequest, str, list[Label]]] = []
    unlabelled, blank = 0, 0
    unreadable: list[str] = []
    for line, state, asked, expected, problem in entries:
        if problem:
            unreadable.append(f"line {line}: {problem}")
            continue
        if state is None:
            blank += 1
            continue
        where = f"{path}: line {line}"
        message, request = checked_request(state, asked, where)
        if unknown := expected.keys() - {question.id for question in message.questions}:
            raise SetupError(f"{where}: expected has {min(unknown)!r}, which is not a question")
        kept, labels = pb.EvaluateRequest(state=message.state), []
        for sent, question in zip(message.questions, request.questions, strict=True):
            if is_blank(value := sole_label(expected.get(sent.id))):
                unlabelled += 1
                continue
            assert not isinstance(question, str)
            kept.questions.append(sent)
            classes = value.names if isinstance(value, ClassName) else ()
            labels.append(Label(line, sent.id, question, value, questions is not None, classes))
        if labels:
            requests.append((kept, request.state, labels))
    faults = [
        f"Skipped {len(unreadable)} rows that cannot be read. The first is on {first}."
        for first in unreadable[:1]
    ]
    if not requests:
        raise SetupError(". ".join([f"{path} has no labelled row", *faults]))
    try:
        indices, on_scales = read_labels(
            [x for *_, labels in requests for x in labels], first_level
        )
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None
    notes += [*on_scales, *faults]
    index = iter(indices)
    rows = [
        LabelledRow(kept, [Example(x.line, x.name, text, x.question, next(index)) for x in labels])
        for kept, text, labels in requests
    ]
    skipped = {"answers that have no label": unlabelled, "rows that have no text": blank}
    return rows, notes + [f"Skipped {count} {what}." for what, count in skipped.items() if count]


def _json_entries(path: Path, options: ReadOptions) -> Iterator[_Entry]:
    for line, cells, *_ in open_table(path, options).rows():
        if problem := problem_of(cells, "state", "questions", "expected"):
            yield _Entry(line, None, None, {}, problem)
            continue
        expected = cells.get("expected")
        if not {"state", "questions"} <= cells.keys() or not isinstance(expected, dict):
            raise SetupError(
                f"{path}: line {line} needs state, questions and an object named expected. "
                "For flat rows, pass --questions FILE"
            )
        yield _Entry(line, cells["state"], cells["questions"], expected)


def _table_entries(
    path: Path,
    questions_path: Path,
    column: str | None,
    options: ReadOptions,
    corrected: bool,
    whole_row: bool,
    notes: list[str],
) -> Iterator[_Entry]:
    questions = load_questions(questions_path)
    single = len(questions) == 1
    known = [*questions, *([LABEL_COLUMN] if single else []), *([column] if column else [])]
    table = open_table(path, options, [*known, *map(answer_column, questions)])
    text = table.column(column) if column else None
    if options.no_header and not all(map(table.find, questions)):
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
            f"{path} has several columns that could be the text: {listed}. "
            "Pass the --column that batch or sample was given, or --whole-row if it had none"
        )
    notes += table.notes(read)
    for line, cells, *_ in table.rows():
        rest = {key: cell for key, cell in cells.items() if key not in not_text}
        where = f"{path}: line {line}"
        expected = {id_: _label(cells, keys, where) for id_, keys in labels.items()}
        problem = problem_of(rest, text) or problem_of(expected, None)
        yield _Entry(line, state_of(rest, text), questions, expected, problem)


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
