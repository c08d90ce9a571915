"""`scorer eval`: labelled files, answered one way and perhaps also by a rival."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from scorer_service.api.rows.classifiers import classifier_questions
from scorer_service.api.rows.entries import Asked
from scorer_service.api.rows.labelled import LabelledRow
from scorer_service.api.rows.questions import check_questions, load_questions
from scorer_service.api.scanning import Scanning
from scorer_service.api.sessions import connected
from scorer_service.api.workflows.evaluate import answer_rows, report_on
from scorer_service.errors import SetupError
from scorer_service.judging.ordering import outline, places_in
from scorer_service.judging.questions import Question
from scorer_service.quality.examples import Example
from scorer_service.quality.progress import Progress
from scorer_service.quality.report import HTML_MARK, Report
from scorer_service.quality.thresholds import Aim
from scorer_service.settings import Settings, load_settings

# Settings that describe the first model, and must not reach its rival.
OF_ONE_MODEL = ("fits", "adapter", "prompt", "revision", "chat_template", "model_id")

Reader = Callable[[Path, Path | Asked | None], tuple[list[LabelledRow], list[str]]]


class Against(NamedTuple):
    classifier: str | None = None
    model: str | None = None
    questions: Path | None = None


def evaluate_files(
    settings: Settings,
    paths: Sequence[Path],
    read: Reader,
    questions: Path | None,
    classifier: str | None,
    against: Against,
    aim: Aim,
    progress: Progress,
    scanning: Scanning,
) -> Report:
    if against.classifier and (against.questions or against.model):
        raise SetupError(
            "a classifier has its own question and model; pass --against-classifier alone"
        )
    reworded = check_questions(load_questions(against.questions)) if against.questions else {}
    needed: set[Question | str] = set(filter(None, [classifier, against.classifier]))
    needed |= set() if against.model else {checked.question for checked in reworded.values()}
    data, rival = ", ".join(p.name for p in paths), " with ".join(map(str, filter(None, against)))
    with contextlib.ExitStack() as stack:
        session, asked = None, None
        if classifier and not questions:  # Otherwise the files are checked before a model loads.
            session = stack.enter_context(connected(settings, needed))
            asked = classifier_questions(session, [classifier])
        found = [read(path, questions or asked) for path in paths]
        rows = [row for some, _ in found for row in some]
        aim.require_use(examples := [example for row in rows for example in row.examples])
        ids = {example.name for example in examples}
        if (classifier or against.classifier) and len(ids) > 1:
            raise SetupError(f"{data} has several questions, and a classifier answers one")
        others = _reworded(rows, reworded, against.questions) if against.questions else rows
        if against.model and any(q.classifier for row in others for q in row.sent):
            raise SetupError(f"{classifier} is not live, so --against-model needs --questions FILE")
        needed |= set() if classifier else {example.question for example in examples}
        session = session or stack.enter_context(connected(settings, needed))
        runs = [answer_rows(session, rows, _named(ids, classifier), progress, scanning)]
        if against.model:
            stack.close()  # One model at a time.
            other = load_settings(model=against.model)
            other = other.model_copy(update=dict.fromkeys(OF_ONE_MODEL))
            session = stack.enter_context(connected(other, []))
        if rival:
            named = _named(ids, against.classifier)
            runs.append(answer_rows(session, others, named, progress, scanning))
    return report_on(runs, aim, data, [note for _, notes in found for note in notes], rival)


def check_html(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
        raise SetupError("--html takes a name that ends in .html, in a folder that exists")
    if path.exists() and HTML_MARK.encode() not in path.read_bytes():
        raise SetupError(f"{path} exists and is not an earlier report; choose another name")


def _named(ids: Iterable[str], classifier: str | None) -> dict[str, str]:
    return dict.fromkeys(ids, classifier) if classifier else {}


def _reworded(rows: list[LabelledRow], asked: Asked, path: Path) -> list[LabelledRow]:
    def reworded(example: Example) -> Example:
        question = asked[example.name].question if example.name in asked else None
        if not question or outline(question) != outline(example.question):
            raise SetupError(
                f"{path} needs a question {example.name!r} with the same options' names"
            )
        label = places_in(question, example.question)[example.label]
        return example._replace(question=question, label=label)

    found = ((row.state, list(map(reworded, row.examples))) for row in rows)
    return [LabelledRow(state, [asked[e.name].sent for e in new], new) for state, new in found]
