"""scorer sample"""

import asyncio
import random
import shlex
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from scorer_service.api.answer_columns import PARTS, answer_column
from scorer_service.api.rows.output import check_added, check_out
from scorer_service.api.rows.questions import load_questions
from scorer_service.api.rows.unlabelled import UnlabelledRow, read_unlabelled
from scorer_service.atomic_file import replacing
from scorer_service.cli import options
from scorer_service.cli.common import ModelOption
from scorer_service.cli.terminal import print_lines, progress
from scorer_service.errors import SetupError
from scorer_service.fits.fit import row_hash, state_digest
from scorer_service.judging.answers import Answer
from scorer_service.judging.questions import Kind
from scorer_service.judging.reading import Floats
from scorer_service.quality import observing, sampling
from scorer_service.quality.examples import Example, option_names
from scorer_service.service.evaluator import Evaluator
from scorer_service.service.needs import Needs
from scorer_service.service.served_model import load_model
from scorer_service.settings import load_settings
from scorer_service.tables import writer
from scorer_service.tables.table import ReadOptions

# A random part of a larger file is enough to choose from.
POOL_FOR_EACH, SMALLEST_POOL = 20, 5000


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
    most = max(rows * POOL_FOR_EACH, SMALLEST_POOL)
    table, pool = read_unlabelled(source, asked, column, reading, most)
    added = {f"{id_}_{part}": PARTS[part] for id_ in asked for part in ("answer", "confidence")}
    check_added(table, added, out)
    needed = Needs(settings).language_model(example.question for example in pool[0].examples)
    served = load_model(settings, needed)

    async def run() -> tuple[str, list[tuple[UnlabelledRow, list[Answer]]]]:
        async with served.running():
            kind, picked = await _pick(served.evaluator, pool, rows)
            return kind, list(zip(picked, await _answers(served.evaluator, picked), strict=True))

    kind, picked = asyncio.run(run())
    for number, (row, _) in enumerate(picked, 1):
        writer.check_row(out, number, row.row)
    cells = (
        (row.row, dict(zip(added, _cells(row.examples, answers), strict=True)))
        for row, answers in picked
    )
    with replacing(out) as draft:
        writer.write_table(draft, cells, table, added)
        check_out(out, source)
    fitting = shlex.join(
        ["scorer", "fit", "--corrected", *(["--column", column] if column else [])]
    )
    print_lines(
        [
            f"Wrote {len(picked)} {kind} rows to {out}.",
            f"Correct {', '.join(map(answer_column, asked))}; then use {fitting}",
        ]
    )


async def _pick(
    evaluator: Evaluator, pool: list[UnlabelledRow], count: int
) -> tuple[str, list[UnlabelledRow]]:
    fits = [evaluator.fits.matching(example.question) for example in pool[0].examples]
    known = [(fit.question, fit.row_hashes) for fit in fits if fit and fit.question and fit.figures]

    def is_wanted(row: UnlabelledRow) -> bool:
        digest = state_digest(row.examples[0].state)
        if len(known) == len(fits) and all(row_hash(digest, q) in hashes for q, hashes in known):
            return False
        return all(_fits_the_context(evaluator, example) for example in row.examples)

    if not (pool := list(filter(is_wanted, pool))):
        raise SetupError("every row has been fitted already, or is too long for the model")
    if known:
        pool = random.Random(0).sample(pool, min(len(pool), count * sampling.SCORED_FOR_EACH))
        answers = await _answers(evaluator, pool)
        places = sampling.doubtful(answers, await _vectors(evaluator, pool), count)
    else:
        places = sampling.varied(await _vectors(evaluator, pool), count)
    return "doubtful" if known else "varied", [pool[place] for place in places]


def _fits_the_context(evaluator: Evaluator, example: Example) -> bool:
    if len(example.state.encode()) > evaluator.limits.sequence // 4:  # Else there is no doubt.
        try:
            observing.plan_for(evaluator, example)
        except SetupError:
            return False
    return True


async def _vectors(evaluator: Evaluator, rows: list[UnlabelledRow]) -> Floats:
    """With no encoder they are random, and so is the pick."""
    if "encoder" not in evaluator.readouts.sources:
        return np.random.default_rng(0).normal(size=(len(rows), 8))
    with progress(len(rows)) as advance:
        examples = [row.examples[0] for row in rows]
        return await observing.features(evaluator, examples, "encoder", advance)


async def _answers(evaluator: Evaluator, rows: list[UnlabelledRow]) -> list[list[Answer]]:
    examples = [example for row in rows for example in row.examples]
    with progress(len(examples)) as advance:
        found = iter(await observing.answer(evaluator, examples, advance))
    return [[next(found) for _ in row.examples] for row in rows]


def _cells(examples: list[Example], answers: list[Answer]) -> list[object]:
    cells: list[object] = []
    for (_, _, _, question, *_), answer in zip(examples, answers, strict=True):
        level, name = question.options[answer.best].description, option_names(question)[answer.best]
        cells += [level if question.kind is Kind.SCORE else name, round(answer.confidence, 4)]
    return cells
