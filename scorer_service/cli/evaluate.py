"""scorer eval"""

from pathlib import Path
from typing import Annotated

import typer

from scorer_service.api.rows.labelled import read_labelled
from scorer_service.api.scanning import Scanning
from scorer_service.api.workflows.evaluate_files import Against, check_html, evaluate_files
from scorer_service.atomic_file import replacing
from scorer_service.cli import options
from scorer_service.cli.common import ModelOption
from scorer_service.cli.terminal import print_lines, print_table, progress
from scorer_service.quality import report as reports
from scorer_service.quality.report import Report
from scorer_service.quality.thresholds import Aim
from scorer_service.settings import load_settings
from scorer_service.tables.table import ReadOptions

LISTED_WRONG_ROWS = 10


@options.reads_files
def evaluate(
    data: Annotated[list[Path], typer.Argument(exists=True, help=options.DATA_HELP)],
    questions: options.QuestionsOption = None,
    column: options.ColumnOption = None,
    corrected: options.CorrectedOption = False,
    whole_row: options.WholeRowOption = False,
    first_level: options.FirstLevelOption = None,
    precision: options.PrecisionOption = 0.9,
    recall: options.RecallOption = None,
    within: options.WithinOption = 0,
    scan: options.ScanOption = False,
    part_tokens: options.PartTokensOption = None,
    classifier: Annotated[
        str | None,
        typer.Option(metavar="NAME[@VERSION]", help="Ask this; it needs no --questions."),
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
    if html:
        check_html(html)
    report = evaluate_files(
        load_settings(model=model),
        data,
        lambda path, asked: read_labelled(
            path, asked, column, reading, first_level, corrected, whole_row
        ),
        questions,
        classifier,
        Against(against_classifier, against_model, against_questions),
        Aim(precision, recall, within),
        progress,
        Scanning(scan, part_tokens),
    )
    if as_json:
        typer.echo(report.model_dump_json(indent=2).encode())
    else:
        _print(report)
    if html:
        with replacing(html) as draft:
            draft.write_text(reports.to_html(report), "utf-8")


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
                ["where", "label", "wrong answer", "text"],
                ([w.place, w.expected, w.answered, w.text] for w in wrong[:LISTED_WRONG_ROWS]),
            )
        if len(wrong) > LISTED_WRONG_ROWS:
            lines.append(f"--html and --json list all {len(wrong)} wrong rows.")
        print_lines([*lines, ""])
    print_lines(report.notes)
