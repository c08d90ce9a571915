"""scorer sample"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from scorer_service.api.answer_columns import answer_column
from scorer_service.api.rows.output import check_out
from scorer_service.api.rows.questions import load_questions
from scorer_service.api.workflows.sample import Sampling
from scorer_service.cli import options
from scorer_service.cli.common import ModelOption
from scorer_service.cli.terminal import print_lines, progress
from scorer_service.settings import load_settings
from scorer_service.tables.reader import open_table
from scorer_service.tables.table import ReadOptions


@options.reads_files
def sample(
    source: Annotated[Path, typer.Argument(metavar="ROWS", exists=True, help=options.ROWS_HELP)],
    questions: Annotated[
        Path, typer.Option(exists=True, dir_okay=False, help=options.QUESTIONS_HELP)
    ],
    out: Annotated[Path, typer.Option(help=options.OUT_HELP)],
    rows: Annotated[int, typer.Option(min=1, metavar="N", help="How many to pick.")] = 100,
    column: options.ColumnOption = None,
    model: ModelOption = None,
    *,
    reading: ReadOptions,
) -> None:
    """Pick the rows that are most worth labelling, each with a suggested answer to correct.

    It picks varied rows or, once SCORER_FITS has a classifier for the question, doubtful ones.
    """
    check_out(out, source)
    settings, asked = load_settings(model=model), load_questions(questions)
    table = open_table(source, reading, [column] if column else [])
    sampling = Sampling(settings, table, asked, rows, column, progress)
    sampling.write(out)
    fitting = ["scorer", "fit", "--corrected", *(["--column", column] if column else [])]
    print_lines(
        [
            *sampling.notes,
            f"Wrote {len(sampling.picked)} {sampling.kind} rows to {out}.",
            f"Correct {', '.join(map(answer_column, asked))}; then use {shlex.join(fitting)}",
        ]
    )
