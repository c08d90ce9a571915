"""scorer fit"""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from scorer_service.api.rows.labelled import read_labelled
from scorer_service.api.rows.questions import load_questions
from scorer_service.api.rows.unlabelled import read_unlabelled
from scorer_service.api.workflows.fit import FitOptions, fit_examples
from scorer_service.api.workflows.fit_results import FitResult, FitResults
from scorer_service.cli import options
from scorer_service.cli.common import ModelOption
from scorer_service.cli.terminal import print_lines, print_table, progress
from scorer_service.errors import SetupError
from scorer_service.quality.examples import Example
from scorer_service.quality.report import figures, findings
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
    if equally_common and (not questions or type_temperature):
        raise SetupError("--equally-common needs --questions FILE, and no --type-temperature")
    examples: list[Example] = []
    notes: list[str] = []
    for path in data:
        if equally_common and questions:
            asked = load_questions(questions)
            texts, said = read_unlabelled(path, asked, column, reading, MOST_UNLABELLED_ROWS)
            notes += said
            examples += [example for row in texts for example in row.examples]
        else:
            read = read_labelled(
                path, questions, column, reading, first_level, corrected, whole_row
            )
            examples += [example for row in read[0] for example in row.examples]
            notes += read[1]
    chosen = FitOptions(
        name, Aim(precision, recall, within), not not_live, equally_common, type_temperature
    )
    chosen.check(settings, examples)
    served = load_model(settings, fitting=True)

    async def run() -> FitResults:
        async with served.running():
            return await fit_examples(served, out, examples, chosen, progress, notes)

    results = asyncio.run(run())
    for result in results.values():
        _print_figures(result)
    print_lines([*results.all_notes, f"Serve with SCORER_FITS={out}"])


def _print_figures(result: FitResult) -> None:
    if result.before and result.after:
        old, new = figures(result.before), figures(result.after)
        header = [result.title, "before", f"after: {result.method}"]
        print_table(header, ([key, old[key], new[key]] for key in old))
        print_lines(["These figures are from held-out rows.", *findings(result.after), ""])
    else:
        print_lines(
            [f"{result.title} has no figures and no threshold, as it was made without labels."]
        )
