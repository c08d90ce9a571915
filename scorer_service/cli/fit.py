"""scorer fit"""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from scorer_service.api.rows.labelled import file_source
from scorer_service.api.rows.questions import load_questions
from scorer_service.api.rows.training import Training, read_training
from scorer_service.api.rows.unlabelled import read_unlabelled
from scorer_service.api.workflows.fit import FitOptions, fit_examples
from scorer_service.api.workflows.fit_results import FitResult, FitResults
from scorer_service.cli import options
from scorer_service.cli.common import ModelOption
from scorer_service.cli.terminal import print_lines, print_table, progress
from scorer_service.errors import SetupError
from scorer_service.quality.report import figures
from scorer_service.quality.thresholds import Aim
from scorer_service.service.served_model import load_model
from scorer_service.settings import load_settings
from scorer_service.tables.table import ReadOptions

MOST_UNLABELLED_ROWS = 1000


@options.reads_files
def fit(
    data: Annotated[list[Path], typer.Argument(exists=True, help=options.DATA_HELP)],
    out: Annotated[
        Path, typer.Option(metavar="DIR", file_okay=False, help="The folder of classifiers.")
    ],
    questions: options.QuestionsOption = None,
    name: Annotated[
        str | None, typer.Option(help="The classifier's name.", show_default="the question's id")
    ] = None,
    teach: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The model labels N of the texts that have no label, and a classifier on the "
            "encoder learns from those and from your labels, if you have any.",
        ),
    ] = None,
    column: options.ColumnOption = None,
    corrected: options.CorrectedOption = False,
    whole_row: options.WholeRowOption = False,
    first_level: options.FirstLevelOption = None,
    precision: options.PrecisionOption = 0.9,
    recall: options.RecallOption = None,
    within: options.WithinOption = 0,
    not_live: Annotated[
        bool, typer.Option("--not-live", help="Save the version, but do not make it live.")
    ] = False,
    equally_common: Annotated[
        bool,
        typer.Option(
            "--equally-common",
            help="The rows have no labels, and the options are about equally common among them. "
            "Removes the model's lean towards some options.",
        ),
    ] = False,
    type_temperature: Annotated[
        bool,
        typer.Option(
            "--type-temperature",
            help="Also fit a temperature for each type. It moves every question of that type "
            "that has no fit of its own, whether or not it is in the data.",
        ),
    ] = False,
    model: ModelOption = None,
    *,
    reading: ReadOptions,
) -> None:
    """Learn from your labels, and add a version of a classifier. Serve it with SCORER_FITS=DIR."""
    settings = load_settings(model=model).model_copy(update={"fits": out})
    aim = Aim(precision, recall, within)
    chosen = FitOptions(name, aim, not not_live, equally_common, type_temperature, teach)
    chosen.check(settings)
    if not equally_common:
        how = questions, column, reading, corrected, whole_row, bool(teach)
        training = read_training([file_source(path, *how) for path in data], first_level, teach)
    elif questions and not type_temperature:
        training = _unlabelled(data, questions, column, reading)
    else:
        raise SetupError("--equally-common needs --questions FILE, and no --type-temperature")
    aim.require_use([*training.examples, *training.to_teach])
    served = load_model(settings, fitting=True)

    async def run() -> FitResults:
        async with served.running():
            return await fit_examples(served, out, training, chosen, progress)

    results = asyncio.run(run())
    for result in results.values():
        _print_figures(result)
    print_lines([*results.all_notes, f"Serve with SCORER_FITS={out}"])


def _unlabelled(
    data: list[Path], questions: Path, column: str | None, reading: ReadOptions
) -> Training:
    training, asked = Training([], []), load_questions(questions)
    for path in data:
        rows, notes = read_unlabelled(path, asked, column, reading, MOST_UNLABELLED_ROWS)
        training.examples.extend(example for row in rows for example in row.examples)
        training.notes.extend(notes)
    return training


def _print_figures(result: FitResult) -> None:
    if not (new := result.figures):
        print_lines(
            [f"{result.title} has no figures and no threshold, as it was made without labels."]
        )
        return
    if result.before:
        columns = {"before": figures(result.before), f"after: {result.method}": new}
    else:
        columns = {result.method: new}
    rows = ([key, *(column[key] for column in columns.values())] for key in new)
    print_table([result.title, *columns], rows)
    print_lines(["These figures are from held-out rows.", *result.findings, ""])
