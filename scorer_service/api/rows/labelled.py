"""Reads the labelled files and frames that `evaluate` and `fit` take."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scorer_service.api.answer_columns import answer_column
from scorer_service.api.rows.entries import (
    LABEL_COLUMN,
    REQUEST_FIELDS,
    STATE_FORMAT,
    UNLABELLED_FIELDS,
    Asked,
    Entry,
    request_entries,
    table_entries,
)
from scorer_service.api.rows.questions import check_questions, check_state, load_questions
from scorer_service.errors import SetupError
from scorer_service.quality.examples import Example
from scorer_service.quality.labels import Label, read_labels, sole_label
from scorer_service.tables.reader import open_table
from scorer_service.tables.table import (
    JSON_LINES,
    ClassName,
    ReadOptions,
    Table,
    is_blank,
)
from scorer_service.v1 import scorer_pb2 as pb


class LabelledRow(NamedTuple):
    state: pb.Content
    sent: list[pb.Question]  # Only those that have a label. Rows share them.
    examples: list[Example]

    @property
    def request(self) -> pb.EvaluateRequest:
        return pb.EvaluateRequest(state=self.state, questions=self.sent)


class Source(NamedTuple):
    table: Table
    entries: Callable[[list[str]], Iterator[Entry]]  # Reads it anew, and adds to these notes.
    flat: bool  # Not JSON Lines of requests.


def read_labelled(
    path: Path,
    questions: Path | Asked | None,
    column: str | None,
    options: ReadOptions,
    first_level: int | None = None,
    corrected: bool = False,
    whole_row: bool = False,
) -> tuple[list[LabelledRow], list[str]]:
    """Return the rows, and notes on what was skipped."""
    source = file_source(path, questions, column, options, corrected, whole_row)
    return labelled_rows(source, first_level)


def file_source(
    path: Path,
    questions: Path | Asked | None,
    column: str | None,
    options: ReadOptions,
    corrected: bool,
    whole_row: bool,
    teaching: bool = False,
) -> Source:
    """JSON Lines of requests, as `recordings export` prints them, have their own questions."""
    if not questions and (path.suffix.lower() not in JSON_LINES or column):
        raise SetupError(f"{path} is read as a table, so it needs --questions FILE")
    asked = check_questions(load_questions(questions)) if isinstance(questions, Path) else questions
    asked = asked or {}
    names = [name for id_, question in asked.items() for name in (id_, *question.columns)]
    known = [*names, *[LABEL_COLUMN] * (len(asked) == 1), *([column] if column else [])]
    table = open_table(path, options, [*known, *map(answer_column, names), STATE_FORMAT])
    fields = UNLABELLED_FIELDS if teaching else REQUEST_FIELDS
    has_requests = path.suffix.lower() in JSON_LINES and table.titles.keys() >= fields
    if not asked or (has_requests and not any(map(table.find, names))):
        return Source(table, lambda _: request_entries(table, asked, teaching), False)
    entries = functools.partial(table_entries, table, asked, column, corrected, whole_row)
    return Source(table, functools.partial(entries, teaching=teaching), True)


def labelled_in_frame(
    frame: Any,
    questions: Mapping[str, Any],
    column: str | None = None,
    first_level: int | None = None,
    corrected: bool = False,
) -> tuple[list[LabelledRow], list[str]]:
    """As `read_labelled`, for a pandas or polars frame and a System One `questions` map."""
    from scorer_service.api.rows.frames import naming_keywords, with_keywords  # Slow to import.

    with naming_keywords():
        rows, notes = labelled_rows(frame_source(frame, questions, column, corrected), first_level)
    return rows, list(map(with_keywords, notes))


def frame_source(
    frame: Any,
    questions: Mapping[str, Any],
    column: str | None,
    corrected: bool,
    teaching: bool = False,
) -> Source:
    from scorer_service.api.rows.frames import frame_table  # Slow to import.

    if not isinstance(questions, Mapping):
        raise SetupError("questions must be a dict from each question's id to the question")
    table, asked = frame_table(frame), check_questions(dict(questions))
    text = None if column is None else str(column)
    entries = functools.partial(table_entries, table, asked, text, corrected, True)
    return Source(table, functools.partial(entries, teaching=teaching), True)


def labelled_rows(
    source: Source, first_level: int | None, teaching: bool = False
) -> tuple[list[LabelledRow], list[str]]:
    """In `teaching` there may be none, and those without a label are read later."""
    if first_level not in (None, 0, 1):
        raise SetupError("first_level is 0 or 1")
    table, notes = source.table, list[str]()
    found: list[tuple[pb.Content, list[pb.Question], str, list[Label]]] = []
    unlabelled, blank, path, unit = 0, 0, table.path, table.unit
    unreadable: list[str] = []
    for line, state, asked, expected, problem in source.entries(notes):
        if problem:
            unreadable.append(f"{unit} {line}: {problem}")
            continue
        if state is None:
            blank += 1
            continue
        where = f"{path}: {unit} {line}"
        if unknown := expected.keys() - asked.keys():
            raise SetupError(f"{where}: expected has {min(unknown)!r}, which is not a question")
        kept, labels = [], []
        for id_, (sent, question, _) in asked.items():
            if is_blank(value := sole_label(expected.get(id_))):
                unlabelled += 1
                continue
            kept.append(sent)
            classes = value.names if isinstance(value, ClassName) else ()
            labels.append(Label(line, sent.id, question, value, source.flat, classes, unit))
        if labels or not teaching:
            content, text = check_state(state, where)
        if labels:
            found.append((content, kept, text, labels))
    faults = [
        f"Skipped {len(unreadable)} rows that cannot be read. The first is on {first}."
        for first in unreadable[:1]
    ]
    if not found and not teaching:
        raise SetupError(". ".join([f"{path} has no labelled row", *faults]))
    try:
        indices, on_scales = read_labels([x for *_, labels in found for x in labels], first_level)
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None
    notes += [*on_scales, *faults]
    index = iter(indices)

    def example(text: str, label: Label) -> Example:
        line = label.line
        return Example(line, label.name, text, label.question, next(index), table.place(line))

    rows = [
        LabelledRow(content, kept, [example(text, label) for label in labels])
        for content, kept, text, labels in found
    ]
    skipped = {
        "answers that have no label": 0 if teaching else unlabelled,
        "rows that have no text": blank,
    }
    return rows, notes + [f"Skipped {count} {what}." for what, count in skipped.items() if count]
