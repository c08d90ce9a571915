"""scorer eval"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from scorer_service.api.answer_columns import near_misses
from scorer_service.api.rows.labelled import LabelledRow, read_labelled
from scorer_service.api.rows.questions import load_questions
from scorer_service.api.session import Session
from scorer_service.atomic_file import replacing
from scorer_service.cli import options
from scorer_service.cli.common import ModelOption, connected
from scorer_service.cli.terminal import print_lines, print_table, progress
from scorer_service.errors import ScorerError, SetupError
from scorer_service.judging.answers import Answer
from scorer_service.judging.ordering import outline, places_in
from scorer_service.judging.questions import Kind, Option, Question
from scorer_service.quality import report as reports
from scorer_service.quality.comparison import compare
from scorer_service.quality.examples import Example, report_groups
from scorer_service.quality.metrics import measure
from scorer_service.quality.report import Report, Rival
from scorer_service.quality.thresholds import Aim, Outcome
from scorer_service.rpc.responses import read_answer
from scorer_service.settings import Settings, load_settings
from scorer_service.tables.table import ReadOptions
from scorer_service.v1 import scorer_pb2 as pb

LISTED_WRONG_ROWS = 10
Place = tuple[int, str]  # A line, and a question's id.

# Settings that describe the first model, and must not reach its rival.
OF_ONE_MODEL = ("fits", "adapter", "prompt", "revision", "chat_template", "model_id")


class _Run(NamedTuple):
    model_id: str
    classifiers: list[str]
    notes: set[str]
    unseen: dict[Place, Outcome]  # Without the rows that its fits were made from.


@options.reads_files
def evaluate(
    data: Annotated[Path, typer.Argument(exists=True, help=options.DATA_HELP)],
    questions: options.QuestionsOption = None,
    column: options.ColumnOption = None,
    corrected: options.CorrectedOption = False,
    whole_row: options.WholeRowOption = False,
    first_level: options.FirstLevelOption = None,
    precision: options.PrecisionOption = 0.9,
    classifier: Annotated[
        str | None, typer.Option(metavar="NAME[@VERSION]", help="Have this classifier answer.")
    ] = None,
    against_classifier: Annotated[
        str | None, typer.Option(metavar="NAME[@VERSION]", help="Compare with this classifier.")
    ] = None,
    against_questions: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="Compare with this wording of the questions."
        ),
    ] = None,
    against_model: Annotated[
        str | None, typer.Option(metavar="ID_OR_DIR", help="Compare with this model, unfitted.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
    html: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write a report with plots here.")
    ] = None,
    model: ModelOption = None,
    *,
    reading: ReadOptions,
) -> None:
    """Measure answers against your labels, find a threshold, or compare two ways of asking.

    Asks the server at SCORER_TARGET if that is set and --model is not; else loads the model.
    """
    if html and (html.suffix.lower() not in (".html", ".htm") or not html.parent.is_dir()):
        raise SetupError("--html takes a name that ends in .html, in a folder that exists")
    if html and html.exists() and reports.HTML_MARK.encode() not in html.read_bytes():
        raise SetupError(f"{html} exists and is not an earlier report; choose another name")
    if against_classifier and (against_questions or against_model):
        raise SetupError(
            "a classifier has its own question and model; pass --against-classifier alone"
        )
    rows, notes = read_labelled(data, questions, column, reading, first_level, corrected, whole_row)
    other_rows = _reworded(rows, against_questions) if against_questions else rows
    rival = " with ".join(
        map(str, filter(None, [against_classifier, against_model, against_questions]))
    )

    settings, asked = load_settings(model=model), [(rows, classifier)]
    if against_model:
        other = load_settings(model=against_model).model_copy(update=dict.fromkeys(OF_ONE_MODEL))
        runs = _ask(settings, data, asked) + _ask(other, data, [(other_rows, None)])
    else:
        runs = _ask(settings, data, asked + [(other_rows, against_classifier)] * bool(rival))

    notes += sorted({note for run in runs for note in run.notes})
    examples = [example for row in rows for example in row.examples]
    kept = [e for e in examples if all((e.line, e.name) in run.unseen for run in runs)]
    if not kept:
        raise SetupError(f"every row of {data} was used to make the fits; evaluate on other rows")
    if left_out := len(examples) - len(kept):
        notes.append(f"Left out {left_out} answers whose rows were used to make the fits.")
    groups = report_groups(kept)
    ours, *theirs = (
        {title: [run.unseen[e.line, e.name] for e in group] for title, group in groups.items()}
        for run in runs
    )
    report = Report(
        model=runs[0].model_id,
        data=data.name,
        classifiers=runs[0].classifiers,
        questions={title: measure(outcomes, Aim(precision)) for title, outcomes in ours.items()},
        against=_rival(rival, ours, theirs[0], precision) if theirs else None,
        left_out_as_training_rows=left_out,
        notes=notes,
    )
    if as_json:
        typer.echo(report.model_dump_json(indent=2).encode())
    else:
        _print(report)
    if html:
        with replacing(html) as draft:
            draft.write_text(reports.to_html(report), "utf-8")


def _rival(
    name: str, ours: dict[str, list[Outcome]], theirs: dict[str, list[Outcome]], precision: float
) -> Rival:
    return Rival(
        name=name,
        questions={title: measure(outcomes, Aim(precision)) for title, outcomes in theirs.items()},
        comparisons={
            title: compare([o.correct for o in ours[title]], [o.correct for o in theirs[title]])
            for title in ours
        },
    )


def _reworded(rows: list[LabelledRow], path: Path) -> list[LabelledRow]:
    message, request = files.checked_request("", load_questions(path), str(path))
    by_id = {
        sent.id: (sent, q) for sent, q in zip(message.questions, request.questions, strict=True)
    }

    def reworded(example: Example) -> Example:
        question = by_id[example.name][1] if example.name in by_id else None
        if not isinstance(question, Question) or outline(question) != outline(example.question):
            raise SetupError(
                f"{path} needs a question {example.name!r} with the same options' names"
            )
        label = places_in(question, example.question)[example.label]
        return example._replace(question=question, label=label)

    found = []
    for row in rows:
        examples = list(map(reworded, row.examples))
        sent = [by_id[example.name][0] for example in examples]
        found.append(
            LabelledRow(pb.EvaluateRequest(state=row.request.state, questions=sent), examples)
        )
    return found


def _ask(
    settings: Settings, data: Path, asked: list[tuple[list[LabelledRow], str | None]]
) -> list[_Run]:
    """Each set of rows, as they are or through the classifier that is named beside them."""
    for rows, classifier in asked:
        if classifier and len({e.name for row in rows for e in row.examples}) > 1:
            raise SetupError(f"{data} has several questions, and a classifier answers one")
    questions = {name or e.question for rows, name in asked for row in rows for e in row.examples}
    with connected(settings, questions) as session:
        return [_one_run(session, data, *each) for each in asked]


def _one_run(session: Session, data: Path, rows: list[LabelledRow], classifier: str | None) -> _Run:
    named = [pb.Question(classifier=classifier)] if classifier else []
    requests = (
        pb.EvaluateRequest(state=row.request.state, questions=named or row.request.questions)
        for row in rows
    )
    model_id, classifiers, notes, unseen = "", set(), set(), {}
    with progress(len(rows)) as advance:
        for row, result in session.as_they_come(zip(rows, requests, strict=True)):
            if isinstance(result, ScorerError):
                raise SetupError(f"{data}: line {row.examples[0].line}: {result}")
            for example, answer in zip(row.examples, result.answers, strict=True):
                if answer.HasField("verdict"):
                    classifiers.add(f"{answer.verdict.classifier}@{answer.verdict.version}")
                if not answer.seen_in_fit:
                    unseen[example.line, example.name] = Outcome(
                        example, _in_order(answer, example)
                    )
            model_id = result.model
            notes |= near_misses(result)
            advance(1)
    if classifier:
        notes.add(f"{classifier} was asked in the words that it was made with.")
    return _Run(model_id, sorted(classifiers), notes, unseen)


def _in_order(message: pb.Answer, example: Example) -> Answer:
    """A classifier that is asked for by name lists the options in its own order."""
    answer, question = read_answer(message), example.question
    names = [option.name for option in message.choice.probabilities]
    own: Sequence[Option] = [Option(name, "") for name in names] or question.options
    listed = Question(Kind(str(message.WhichOneof("kind"))), "", tuple(own))
    if outline(listed) != outline(question) or len(answer.probabilities) != len(own):
        raise SetupError(f"the classifier has other options than the question {example.name!r}")
    return Answer(
        tuple(answer.probabilities[p] for p in places_in(listed, question)), answer.label_mass
    )


def _print(report: Report) -> None:
    for title, metrics in report.questions.items():
        columns = {", ".join(report.classifiers) or report.model: reports.figures(metrics)}
        lines = reports.findings(metrics)
        if rival := report.against:
            columns[f"against {rival.name}"] = reports.figures(rival.questions[title])
            lines.insert(0, reports.verdict(rival.comparisons[title], rival.name))
        names = reports.figures(metrics)
        print_table(
            [title, *columns], ([name, *(c[name] for c in columns.values())] for name in names)
        )
        print_table(["option", "rows", "precision", "recall"], reports.option_rows(metrics))
        if wrong := metrics.wrong_rows:
            print_table(
                ["line", "label", "wrong answer", "text"],
                ([str(w.line), w.expected, w.answered, w.text] for w in wrong[:LISTED_WRONG_ROWS]),
            )
        if len(wrong) > LISTED_WRONG_ROWS:
            lines.append(f"--html and --json list all {len(wrong)} wrong rows.")
        print_lines([*lines, ""])
    print_lines(report.notes)
