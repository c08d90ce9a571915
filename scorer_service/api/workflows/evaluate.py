"""Measures answers against labels. See docs/evaluating.md."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from scorer_service.api.answer_columns import near_misses
from scorer_service.api.asking import Asking, Questions
from scorer_service.api.progress import progress_bar
from scorer_service.api.rows.classifiers import classifier_questions, question_behind
from scorer_service.api.rows.labelled import LabelledRow, labelled_in_frame
from scorer_service.api.scanning import Scanning
from scorer_service.api.session import Session
from scorer_service.errors import ScorerError, SetupError
from scorer_service.judging.answers import Answer
from scorer_service.judging.ordering import outline, places_in
from scorer_service.judging.questions import Kind
from scorer_service.quality.comparison import compare
from scorer_service.quality.examples import Example, report_groups
from scorer_service.quality.metrics import Metrics, measure
from scorer_service.quality.progress import Progress
from scorer_service.quality.report import Report, Rival, figures, findings
from scorer_service.quality.thresholds import YES, Aim, Outcome
from scorer_service.rpc.responses import read_answer
from scorer_service.v1 import scorer_pb2 as pb

SEEN = "used to make the fits, or nearly copy rows that were"


class Run(NamedTuple):
    model_id: str
    classifiers: list[str]
    notes: set[str]
    outcomes: list[Outcome | None]  # For each example in turn; None if a fit has seen its row.
    flags: dict[int, bool]  # By an example's identity: whether its classifier asked for review.


class QuestionReport(Metrics):
    """One question's figures. It prints as `scorer eval` says them."""

    def __repr__(self) -> str:
        return "\n".join([*(f"{k:<24} {v}" for k, v in figures(self).items()), *findings(self)])

    __str__ = __repr__


class Evaluation(dict[str, QuestionReport]):
    """By question id. `report` is all that `scorer eval --json` prints."""

    def __init__(self, report: Report) -> None:
        super().__init__({id_: QuestionReport(**dict(m)) for id_, m in report.questions.items()})
        self.report, self.notes = report, report.notes

    def __repr__(self) -> str:
        return "\n\n".join([*(f"{id_}\n{found}" for id_, found in self.items()), *self.notes])


def evaluate_frame(
    session: Session,
    frame: Any,
    questions: Questions,
    column: str | None,
    aim: Aim,
    first_level: int | None,
    corrected: bool,
    progress: bool,
    scanning: Scanning,
    stop: threading.Event | None = None,
) -> Evaluation:
    named: dict[str, str] = {}
    if not isinstance(questions, Mapping):
        names = list(dict.fromkeys(q.classifier for q in Asking(questions).questions))
        questions = classifier_questions(session, names)
        named = dict(zip(questions, names, strict=True))
    rows, notes = labelled_in_frame(frame, questions, column, first_level, corrected)
    aim.require_use([example for row in rows for example in row.examples])
    run = answer_rows(session, rows, named, progress_bar(progress), scanning, stop)
    return Evaluation(report_on([run], aim, "the frame", notes))


def answer_rows(
    session: Session,
    rows: Sequence[LabelledRow],
    named: Mapping[str, str],
    progress: Progress,
    scanning: Scanning,
    stop: threading.Event | None = None,
) -> Run:
    """A question whose id is in `named` goes to that classifier. Once `stop` is set, none goes."""

    def request(row: LabelledRow) -> pb.EvaluateRequest:
        sent = (
            pb.Question(id=q.id, classifier=named[q.id]) if q.id in named else q for q in row.sent
        )
        return pb.EvaluateRequest(state=row.state, questions=sent, **vars(scanning))

    work = itertools.takewhile(
        lambda _: not (stop and stop.is_set()), enumerate(map(request, rows))
    )
    model_id, classifiers, outcomes, flags = "", set(), {}, {}
    notes = {f"{name} was asked in the words that it was made with." for name in named.values()}
    with progress(len(rows)) as advance:
        for index, result in session.as_they_come(work):
            examples = rows[index].examples
            if isinstance(result, ScorerError):
                raise SetupError(f"{examples[0].place}: {result}")
            outcomes[index] = [
                None if answer.seen_in_fit else Outcome(example, _in_order(answer, example))
                for example, answer in zip(examples, result.answers, strict=True)
            ]
            for example, answer in zip(examples, result.answers, strict=True):
                if answer.HasField("verdict"):
                    classifiers.add(f"{answer.verdict.classifier}@{answer.verdict.version}")
                    flags[id(example)] = answer.verdict.needs_review
            model_id = result.model
            notes |= near_misses(result)
            advance(1)
    in_order = [outcome for index in sorted(outcomes) for outcome in outcomes[index]]
    return Run(model_id, sorted(classifiers), notes, in_order, flags)


def report_on(
    runs: Sequence[Run],
    aim: Aim,
    data: str,
    notes: Sequence[str],
    rival: str = "",
) -> Report:
    """The first run's figures and, for a `rival`, the second's, on rows that no fit has seen."""
    notes = [*notes, *sorted({note for run in runs for note in run.notes})]
    every = list(zip(*(run.outcomes for run in runs), strict=True))
    kept = [list(filter(None, outcomes)) for outcomes in every if all(outcomes)]
    if not kept:
        raise SetupError(f"all the rows of {data} were {SEEN}; evaluate on other rows")
    if left_out := len(every) - len(kept):
        notes.append(f"Left out {left_out} answers whose rows were {SEEN}.")
    # By identity, as two files can each have the same example on the same line.
    by_example = {id(outcomes[0].example): outcomes for outcomes in kept}
    groups = report_groups([outcomes[0].example for outcomes in kept])
    ours, *theirs = (
        {title: [by_example[id(e)][run] for e in group] for title, group in groups.items()}
        for run in range(len(runs))
    )
    notes += [
        _about_flags(title, outcomes, runs[0].flags, aim)
        for title, outcomes in ours.items()
        if all(id(example) in runs[0].flags for example, _ in outcomes)
    ]
    return Report(
        model=runs[0].model_id,
        data=data,
        classifiers=runs[0].classifiers,
        questions={title: measure(outcomes, aim) for title, outcomes in ours.items()},
        against=_rival(rival, ours, theirs[0], aim) if theirs else None,
        left_out_as_training_rows=left_out,
        notes=notes,
    )


def _about_flags(title: str, outcomes: list[Outcome], flags: dict[int, bool], aim: Aim) -> str:
    """The figures' thresholds are those that these rows would prove, not the classifier's own."""
    passed = [outcome for outcome in outcomes if not flags[id(outcome.example)]]
    wrong = [example for example, answer in passed if not aim.accepts(answer.best, example)]
    note = (
        f"{title}: the classifier keeps its own threshold. It flagged "
        f"{len(outcomes) - len(passed)} of {len(outcomes)} answers, and let {len(wrong)} wrong "
        "ones pass."
    )
    if outcomes[0].example.question.kind is Kind.YES_NO:
        missed = sum(example.label == YES for example in wrong)
        yeses = sum(example.label == YES for example, _ in outcomes)
        note += f" It missed {missed} of {yeses} true yeses without a flag."
    return note


def _rival(
    name: str, ours: dict[str, list[Outcome]], theirs: dict[str, list[Outcome]], aim: Aim
) -> Rival:
    return Rival(
        name=name,
        questions={title: measure(outcomes, aim) for title, outcomes in theirs.items()},
        comparisons={
            title: compare([o.correct for o in ours[title]], [o.correct for o in theirs[title]])
            for title in ours
        },
    )


def _in_order(message: pb.Answer, example: Example) -> Answer:
    """A classifier that is asked for by name lists the options in its own order."""
    answer, listed, question = read_answer(message), question_behind(message), example.question
    if outline(listed) != outline(question):
        raise SetupError(f"the classifier has other options than the question {example.name!r}")
    return Answer(
        tuple(answer.probabilities[p] for p in places_in(listed, question)), answer.label_mass
    )
