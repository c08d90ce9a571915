"""scorer fit"""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from scorer_service.api.rows.labelled import read_labelled
from scorer_service.api.rows.questions import load_questions
from scorer_service.api.rows.unlabelled import read_unlabelled
from scorer_service.cli import options
from scorer_service.cli.common import ModelOption
from scorer_service.cli.terminal import print_lines, print_table, progress
from scorer_service.errors import SetupError
from scorer_service.fits.folder import Folder
from scorer_service.fits.lookup import Fits
from scorer_service.quality import promotion
from scorer_service.quality.examples import Example
from scorer_service.quality.fitting import MIN_ROWS, Fitted, Fitter
from scorer_service.quality.report import figures, findings
from scorer_service.quality.result_cache import CachedEngine
from scorer_service.quality.thresholds import Aim
from scorer_service.service.served_model import ServedModel, load_model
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
    if not settings.has_language_model:
        raise SetupError("fit needs a language model; set SCORER_MODEL or --model to one")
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
    out.mkdir(parents=True, exist_ok=True)

    served = _with_cache(load_model(settings), out)  # It refuses a folder of another model's fits.
    stored = served.evaluator.fits
    fitter = Fitter(served.evaluator, served.basis, examples, Aim(precision), type_temperature)
    firsts = [group[0] for group in fitter.groups if len(group) >= MIN_ROWS]
    names = promotion.names_for(firsts, stored, name)

    async def run() -> list[tuple[Fitted, str | None]]:
        async with served.running():
            with progress(fitter.passes(labelled=not equally_common)) as advance:
                found = await (fitter.fit_leans if equally_common else fitter.fit)(advance)
            return [await judge(new) for new in found]

    async def judge(new: Fitted) -> tuple[Fitted, str | None]:
        if not new.fit.question:
            return new, None
        new = new._replace(fit=replace(new.fit, name=names[new.fit.question]))
        live = stored.live.get(new.fit.name)
        return new, await promotion.why_held_back(served.evaluator, new, live) if live else None

    if not (judged := asyncio.run(run())):
        print_lines([*notes, *fitter.notes])
        raise SetupError(f"nothing was fitted, and the fits in {out} are unchanged")
    with Folder.editing(out) as folder:
        saved = [folder.add(new.fit, live=not held_back) for new, held_back in judged]
    live = Fits(folder.live_fits())
    for (new, held_back), version in zip(judged, saved, strict=True):
        _print_figures(new, str(version) if version.question else f"any {version.kind}")
        if held_back:
            notes.append(
                f"{version} is saved but not live, because {held_back}. "
                f"To serve it anyway: scorer fits use {version}"
            )
        elif version.question:
            notes.append(f"{version} is live.")
            if (other := live.matching(version.question)) and other.name != version.name:
                notes.append(f"Ask it by name: {other} answers those who send its question.")
    notes += [
        f"{out} keeps its earlier temperature for every {kind} question with no fit of its own."
        for kind in sorted(stored.by_kind.keys() - {v.kind for v in saved if not v.question})
    ]
    print_lines([*fitter.notes, *notes, f"Serve with SCORER_FITS={out}"])


def _with_cache(served: ServedModel, folder: Path) -> ServedModel:
    evaluator = served.evaluator
    evaluator.engine = CachedEngine(evaluator.engine, served.engine_digest, folder)
    if encoder := evaluator.readouts.encoder:
        encoder.engine = CachedEngine(encoder.engine, encoder.digest, folder)
    return served


def _print_figures(fitted: Fitted, title: str) -> None:
    if fitted.before and fitted.after:
        old, new = figures(fitted.before), figures(fitted.after)
        header = [title, "before", f"after: {fitted.chosen}"]
        print_table(header, ([key, old[key], new[key]] for key in old))
        print_lines(["These figures are from held-out rows.", *findings(fitted.after), ""])
    else:
        print_lines([f"{title} has no figures and no threshold, as it was made without labels."])
