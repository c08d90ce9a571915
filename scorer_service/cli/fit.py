"""scorer fit"""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from scorer_service.cli import files, labelled
from scorer_service.cli.common import ModelOption
from scorer_service.cli.terminal import print_lines, print_table, progress
from scorer_service.errors import SetupError
from scorer_service.fits.files import add_fits, stored_fits
from scorer_service.fits.fit import Fits
from scorer_service.settings import load_settings


def fit(
    data: labelled.DataArgument,
    out: Annotated[
        Path,
        typer.Option(
            metavar="DIR", file_okay=False, help="The folder of fits. Other questions' fits stay."
        ),
    ],
    questions: labelled.QuestionsOption = None,
    column: files.ColumnOption = None,
    first_level: labelled.FirstLevelOption = None,
    precision: labelled.PrecisionOption = 0.9,
    type_temperature: Annotated[
        bool,
        typer.Option(
            "--type-temperature",
            help="Also fit a temperature for each type. It moves every question of that type "
            "that has no fit of its own, whether or not it is in the data.",
        ),
    ] = False,
    model: ModelOption = None,
    encoding: files.EncodingOption = "utf-8",
    delimiter: files.DelimiterOption = None,
    sheet: files.SheetOption = None,
    header_line: files.HeaderLineOption = None,
    quotes: files.QuotesOption = None,
    no_header: files.NoHeaderOption = False,
    skip_rows: files.SkipRowsOption = 0,
) -> None:
    """Learn better answers from your labels. Serve the result with SCORER_FITS=DIR."""
    settings = load_settings(model=model).model_copy(update={"fits": None})
    options = files.read_options(
        encoding, delimiter, sheet, header_line, quotes, no_header, skip_rows
    )
    rows, notes = labelled.read_labelled(data, questions, column, options, first_level)
    out.mkdir(parents=True, exist_ok=True)

    from scorer_service.quality.fitting import Fitter
    from scorer_service.quality.report import figures, findings
    from scorer_service.service.served_model import load_model

    served = load_model(settings)
    old_fits = stored_fits(out, served.basis)  # Refuses another model's now, not after the work.
    examples = [example for row in rows for example in row.examples]
    fitter = Fitter(
        served.evaluator,
        examples,
        for_types=type_temperature,
        stored_for_types=old_fits.by_kind,
    )

    async def run() -> Fits:
        async with served.running():
            with progress(fitter.row_count) as advance:
                return await fitter.fit(precision, advance)

    fits = asyncio.run(run())
    outdated = old_fits.by_question.keys() & fitter.report.best_unfitted
    notes += [f"{old_fits.by_question[q].name}: its earlier fit is removed." for q in outdated]
    notes += [
        f"{out} keeps its earlier temperature for every {kind} question with no fit of its own."
        for kind in sorted(old_fits.by_kind.keys() - fits.by_kind.keys())
    ]
    if any(fits) or outdated:
        add_fits(out, served.basis, fits, outdated)
    for name, method, before, after in fitter.report.questions:
        chosen = method.replace("_", " ") if method else "no fit wins"
        old, new = figures(before), figures(after)
        print_table(
            [name, "before", f"after: {chosen}"], ([key, old[key], new[key]] for key in old)
        )
        print_lines([*findings(after), ""])
    print_lines([*notes, *fitter.report.notes])
    if not any(fits) and not outdated:
        raise SetupError(f"nothing was fitted, and {out} is unchanged")
    print_lines(["A new fit's figures are from held-out folds.", f"Serve with SCORER_FITS={out}"])
