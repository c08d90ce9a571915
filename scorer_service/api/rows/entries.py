"""Finds each row's state, questions and labels: in a table, or in JSON Lines of requests."""

import copy
import functools
import json
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from scorer_service.api.answer_columns import added_columns, answer_column
from scorer_service.api.rows.questions import Checked, check_questions
from scorer_service.errors import SetupError
from scorer_service.intake import strict_json
from scorer_service.judging.ordering import canonical
from scorer_service.quality.labels import sole_label
from scorer_service.spelling import folded
from scorer_service.tables.table import Table, cell_text, is_blank, problem_of, state_of

# With one question, its column may also have this name.
LABEL_COLUMN = "label"
UNLABELLED_FIELDS = {"state", "questions"}
REQUEST_FIELDS = UNLABELLED_FIELDS | {"expected"}
# What `recordings export` writes: two columns of its table, and a field of its JSON Lines.
STATE, STATE_FORMAT, VERDICTS = "state", "state_format", "verdicts"

Asked = Mapping[str, Checked]


class Entry(NamedTuple):
    line: int
    state: object
    questions: Asked
    expected: dict[str, object]
    problem: str | None = None  # Why its text or a label cannot be read.


def request_entries(table: Table, given: Asked, teaching: bool = False) -> Iterator[Entry]:
    """Each line has its own questions. One `given` stands for the classifier so named.

    In `teaching`, a line needs no labels. If any are `given`, only those stay without one.
    """
    wanted = {canonical(question.question) for question in given.values()}
    # Most files repeat the same questions on every line.
    checked = functools.cache(lambda written: check_questions(json.loads(written), where))
    for line, cells, *_ in table.rows():
        if problem := problem_of(cells, *REQUEST_FIELDS):
            yield Entry(line, None, {}, {}, problem)
            continue
        expected, where = cells.get("expected"), f"{table.path}: line {line}"
        expected = {} if teaching and expected is None else expected
        if not cells.keys() >= UNLABELLED_FIELDS or not isinstance(expected, dict):
            raise SetupError(
                f"{where} needs state, questions and an object named expected. "
                "For flat rows, pass --questions FILE"
            )
        asked = {} if cells["state"] is None else dict(checked(json.dumps(cells["questions"])))
        for key, name in _classifiers(cells.get(VERDICTS)).items():
            if key in asked and (teaching or not is_blank(sole_label(expected.get(key)))):
                question = _for_classifier(name, key, asked[key], given)
                if (id_ := question.sent.id) == key or is_blank(expected.get(id_)):
                    del asked[key]
                    asked[id_], expected[id_] = question, expected.pop(key, None)
        for key in list(asked) if teaching and given else ():
            has_label = not is_blank(sole_label(expected.get(key)))
            if not has_label and canonical(asked[key].question) not in wanted:
                del asked[key]
                expected.pop(key, None)
        yield Entry(line, cells["state"], asked, expected)


def _classifiers(verdicts: object) -> dict[str, str]:
    """By question id, the name of the classifier that answered."""
    found = verdicts.items() if isinstance(verdicts, dict) else ()
    return {
        key: str(verdict.get("classifier")) for key, verdict in found if isinstance(verdict, dict)
    }


def _for_classifier(name: str, key: str, recorded: Checked, given: Asked) -> Checked:
    """So that labels for `team@1`, for `team@2` and from other files are those of one question."""
    for id_, question in given.items():
        if name in (id_, *question.columns) or question.question == recorded.question:
            return question
    if key == name or without_version(key) != name:
        return recorded
    sent = copy.copy(recorded.sent)
    sent.id = name
    return recorded._replace(sent=sent)


def without_version(classifier: str) -> str:
    name, _, version = classifier.rpartition("@")
    return name if name and version.isdecimal() else classifier


def table_entries(
    table: Table,
    questions: Asked,
    column: str | None,
    corrected: bool,
    whole_row: bool,
    notes: list[str],
    teaching: bool = False,
) -> Iterator[Entry]:
    """In `teaching`, a question needs no column of labels."""
    single, added = len(questions) == 1, added_columns(table.titles)
    state_format = table.find(STATE_FORMAT) if added else None
    text = table.column(name) if (name := STATE if state_format else column) else None
    names = {id_: [id_, *question.columns] for id_, question in questions.items()}
    own, answered = names[min(names)], _answered(table)
    if state_format and single and len(answered) == 1 and answered[0] not in map(str.casefold, own):
        # By `fit --name`, a classifier can have another name than its question.
        notes.append(f"{table.path}: the answers of {answered[0]!r} were read as {own[0]!r}.")
        own += answered
    text_alone = teaching and len(table.titles) == 1
    if table.options.no_header and not text_alone and not all(map(table.find, questions)):
        labels = {id_: [key] for id_, key in _labels_by_place(table, questions, text).items()}
    else:
        labels = {id_: _label_columns(table, names[id_], single, corrected) for id_ in questions}
    for id_ in (id_ for id_, keys in labels.items() if not keys):
        notes.append(_note_on_no_labels(table, names[id_], teaching))
    if teaching:  # These would give the answer away, even where they are not read as labels.
        suggested = (answer_column(name) for id_ in questions for name in names[id_])
        added |= set(filter(None, map(table.find, [LABEL_COLUMN, *suggested]))) - {text}
    not_text = {key for keys in labels.values() for key in keys} | added
    if text in not_text:
        raise SetupError(f"--column {column} holds labels; name the column with the text")
    read = [text] if text else [key for key in table.titles if key not in not_text]
    if corrected and _answered(table) and len(read) > 1 and not whole_row:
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
        state: object = state_of(rest, text)
        if state_format and text and state and cells.get(state_format) == "json":
            try:
                state = strict_json.parse(cell_text(cells[text]).encode())
            except strict_json.BadJson as error:
                problem = f"{STATE_FORMAT} says json, but the {STATE} is not: {error}"
        yield Entry(line, state, questions, expected, problem)


def _answered(table: Table) -> list[str]:
    """The ids that it has suggested answers for."""
    suffix, titles = answer_column(""), map(str.casefold, table.titles)
    return [title.removesuffix(suffix) for title in titles if title.endswith(suffix)]


def _label(cells: Mapping[str, object], keys: list[str], where: str) -> object:
    filled = {key: label for key in keys if not is_blank(label := sole_label(cells.get(key)))}
    if len({folded(cell_text(cell)) for cell in filled.values()}) > 1:
        raise SetupError(
            f"{where}: {' and '.join(map(repr, filled))} disagree. "
            "Keep the column with the right labels, and remove the other"
        )
    return next(iter(filled.values()), None)


def own_label_column(table: Table, names: list[str], single: bool) -> str | None:
    return next(filter(None, map(table.find, names + [LABEL_COLUMN] * single)), None)


def _suggestion_column(table: Table, names: list[str]) -> str | None:
    return next(filter(None, map(table.find, map(answer_column, names))), None)


def _label_columns(table: Table, names: list[str], single: bool, corrected: bool) -> list[str]:
    answers = _suggestion_column(table, names) if corrected else None
    return list(filter(None, [own_label_column(table, names, single), answers]))


def _note_on_no_labels(table: Table, names: list[str], teaching: bool) -> str:
    """Unless the model is to label the rows, it is an error."""
    lack = f"{table.path} has no column {names[0]!r}"
    if answers := _suggestion_column(table, names):
        lack += f", and {answers!r} holds the model's own answers"
        advice = "Once you have checked and corrected them, pass --corrected"
        if not teaching:
            raise SetupError(f"{lack}. {advice}")
        return f"{lack}, so its rows count as unlabelled. {advice}."
    if not teaching:
        table.column(names[0])  # It raises, and lists the columns.
    return f"{lack}, so its rows count as unlabelled."


def _labels_by_place(table: Table, ids: Collection[str], text: str | None) -> dict[str, str]:
    """With no header, the text is `text` or else comes first; the rest follow the questions."""
    columns = [key for key in table.titles if key != text] if text else list(table.titles)[1:]
    if len(columns) != len(ids):
        raise SetupError(
            f"with --no-header, {table.path} needs {len(ids) + 1} columns, the text and a label "
            f"for each question, but it has {len(table.titles)}. Add a header"
        )
    return dict(zip(ids, columns, strict=True))
