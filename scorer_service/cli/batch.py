"""scorer batch"""

from pathlib import Path
from typing import Annotated

import typer

from scorer_service.api.rows.questions import load_questions
from scorer_service.api.scanning import Scanning
from scorer_service.api.workflows.batch import BatchJob, label_file
from scorer_service.cli import options
from scorer_service.cli.common import ModelOption
from scorer_service.cli.terminal import print_lines, progress
from scorer_service.errors import SetupError
from scorer_service.settings import load_settings
from scorer_service.tables.table import ReadOptions


@options.reads_files
def batch(
    rows: Annotated[Path, typer.Argument(exists=True, help=options.ROWS_HELP)],
    out: Annotated[Path, typer.Option(help=options.OUT_HELP)],
    questions: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help=options.QUESTIONS_HELP)
    ] = None,
    classifier: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[@VERSION]", help="Ask this in place of --questions. Repeat it for more."
        ),
    ] = None,
    column: options.ColumnOption = None,
    review_below: Annotated[
        float | None, typer.Option(min=0, max=1, help="Flag rows with a confidence under this.")
    ] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column for each option's probability.")
    ] = False,
    agreement: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="Go faster with a student. At least this share of rows get the model's answer.",
        ),
    ] = None,
    scan: options.ScanOption = False,
    part_tokens: options.PartTokensOption = None,
    model: ModelOption = None,
    keep_unverified: Annotated[
        bool,
        typer.Option("--keep-unverified", help="Resume with saved answers of an unknown model."),
    ] = False,
    keep_other_model: Annotated[
        bool,
        typer.Option(
            "--keep-other-model", help="Resume although the model or its settings differ."
        ),
    ] = False,
    *,
    reading: ReadOptions,
) -> None:
    """Answer the questions for every row of a file. Run it again to resume after a stop.

    Asks the server at SCORER_TARGET if that is set and --model is not; else loads the model.
    """
    if bool(questions) == bool(classifier):
        raise SetupError("pass either --questions FILE or --classifier NAME")
    job = BatchJob(
        rows,
        out,
        load_questions(questions) if questions else classifier or [],
        reading,
        column=column,
        review_below=review_below,
        probabilities=probabilities,
        keep_unverified=keep_unverified,
        keep_other_model=keep_other_model,
        agreement=agreement,
        scanning=Scanning(scan, part_tokens),
    )
    try:
        summary = label_file(job, load_settings(model=model), print_lines, progress)
    except BaseException as error:
        for note in getattr(error, "__notes__", ()):
            typer.echo(note, err=True)
        raise
    print_lines(summary.lines())
    if not summary.labelled:
        raise typer.Exit(1)
