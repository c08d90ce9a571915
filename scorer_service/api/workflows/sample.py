"""Picks the rows that are most worth labelling, and suggests their answers."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from scorer_service.api.answer_columns import PARTS
from scorer_service.api.asking import warn
from scorer_service.api.progress import progress_bar
from scorer_service.api.rows.output import check_added, check_out
from scorer_service.api.rows.unlabelled import UnlabelledRow, unlabelled_rows
from scorer_service.api.sessions import session_for
from scorer_service.atomic_file import replacing
from scorer_service.errors import SetupError
from scorer_service.fits.fit import row_hash, state_digest
from scorer_service.judging.answers import Answer
from scorer_service.judging.features.encoder_vector import EncoderVector
from scorer_service.judging.questions import Kind
from scorer_service.judging.reading import Floats
from scorer_service.quality import observing, sampling
from scorer_service.quality.examples import Example, option_names
from scorer_service.quality.fitting import MULTILINGUAL_ENCODER
from scorer_service.quality.progress import Progress
from scorer_service.service import served_model
from scorer_service.service.evaluator import Evaluator
from scorer_service.settings import Settings
from scorer_service.tables import writer
from scorer_service.tables.table import Row, Table

# A random part of a larger table is enough to choose from.
POOL_FOR_EACH, SMALLEST_POOL = 20, 5000


class Sampling:
    """Making one reads and checks the table. `pick` then sets `kind` and `picked`."""

    def __init__(
        self,
        settings: Settings,
        table: Table,
        questions: Mapping[str, Any],
        count: int,
        column: str | None,
        progress: Progress,
    ) -> None:
        if not isinstance(count, int) or count < 1:
            raise SetupError("rows is a whole number, at least 1")
        if not isinstance(questions, Mapping):
            raise SetupError("sample takes the questions themselves, not classifiers' names")
        self._settings, self._table, self._count, self._progress = settings, table, count, progress
        most = max(count * POOL_FOR_EACH, SMALLEST_POOL)
        self._pool, self.notes = unlabelled_rows(table, questions, column, most)
        self.questions = [example.question for example in self._pool[0].examples]
        parts = "answer", "confidence"
        self.added = {f"{id_}_{part}": PARTS[part] for id_ in questions for part in parts}
        check_added(table, self.added)
        self.kind = ""  # Varied, doubtful or random.
        self.picked: list[tuple[Row, dict[str, object]]] = []

    async def pick(self, served: served_model.ServedModel) -> None:
        evaluator, count = served.evaluator, self._count
        fits = list(map(evaluator.fits.matching, self.questions))
        known = [(f.question, f.row_hashes) for f in fits if f and f.question and f.figures]

        def is_wanted(row: UnlabelledRow) -> bool:
            digest = state_digest(row.examples[0].state)
            if len(known) == len(fits) and all(row_hash(digest, q) in seen for q, seen in known):
                return False
            return all(_fits_the_context(evaluator, example) for example in row.examples)

        if not (pool := list(filter(is_wanted, self._pool))):
            raise SetupError("every row has been fitted already, or is too long for the model")
        if known:
            pool = random.Random(0).sample(pool, min(len(pool), count * sampling.SCORED_FOR_EACH))
        vectors = await self._vectors(evaluator, pool)
        self.kind = "doubtful" if known else "random" if vectors is None else "varied"
        if vectors is None:
            vectors = np.random.default_rng(0).normal(size=(len(pool), 8))
        if known:
            places = sampling.doubtful(await self._answers(evaluator, pool), vectors, count)
        else:
            places = sampling.varied(vectors, count)
        rows = [pool[place] for place in places]
        self.picked = [
            (row.row, dict(zip(self.added, _cells(row.examples, answers), strict=True)))
            for row, answers in zip(rows, await self._answers(evaluator, rows), strict=True)
        ]

    def write(self, out: Path) -> None:
        """Load the model, whatever SCORER_TARGET says, pick, and write the rows."""
        check_added(self._table, self.added, out)
        local = self._settings.model_copy(update={"target": None})
        with contextlib.closing(session_for(local, self.questions)) as session:
            session.run(self.pick)
        for number, (row, _) in enumerate(self.picked, 1):
            writer.check_row(out, number, row)
        with replacing(out) as draft:
            writer.write_table(draft, self.picked, self._table, self.added)
            check_out(out, self._table.path)

    def picked_from(self, frame: Any) -> Any:
        """The rows of the frame that the table was made from, with the suggestions."""
        from scorer_service.api.rows.frames import rows_with_cells, with_keywords

        warn(map(with_keywords, self.notes))
        return rows_with_cells(frame, self.picked, self.added)

    async def _vectors(self, served: Evaluator, rows: list[UnlabelledRow]) -> Floats | None:
        examples, name = [row.examples[0] for row in rows], self._settings.encoder
        async with self._with_encoder(served) as evaluator:
            if not (encoder := evaluator.readouts.encoder):
                self.notes.append("With SCORER_ENCODER=none, the choice among rows is random.")
                return None
            lost = [example for example in examples if not encoder.can_read(example.state)]
            if len(lost) > len(examples) / 2:
                other = MULTILINGUAL_ENCODER if name != MULTILINGUAL_ENCODER else "none"
                raise SetupError(
                    f"the encoder {name} cannot read {len(lost)} of these {len(examples)} texts, "
                    f"such as {lost[0].place}, so it could not tell them apart. "
                    f"Sample, fit and serve with SCORER_ENCODER={other}"
                )
            with self._progress(len(examples)) as advance:
                return await observing.features(
                    evaluator, examples, EncoderVector(encoder), advance
                )

    @contextlib.asynccontextmanager
    async def _with_encoder(self, served: Evaluator) -> AsyncIterator[Evaluator]:
        """A model whose readout has no use for the encoder was loaded without it."""
        if served.readouts.encoder or self._settings.encoder.lower() == "none":
            yield served
            return
        settings = self._settings.model_copy(update={"model": "none", "fits": None})
        alone = await asyncio.to_thread(served_model.load_model, settings, False)
        async with alone.running():
            yield alone.evaluator

    async def _answers(self, evaluator: Evaluator, rows: list[UnlabelledRow]) -> list[list[Answer]]:
        examples = [example for row in rows for example in row.examples]
        with self._progress(len(examples)) as advance:
            found = iter(await observing.answer(evaluator, examples, advance))
        return [[next(found) for _ in row.examples] for row in rows]


def frame_sampling(
    settings: Settings,
    frame: Any,
    questions: Mapping[str, Any],
    count: int,
    column: str | None,
    progress: bool,
) -> Sampling:
    from scorer_service.api.rows.frames import frame_table  # Slow to import.

    text = None if column is None else str(column)
    return Sampling(settings, frame_table(frame), questions, count, text, progress_bar(progress))


def _fits_the_context(evaluator: Evaluator, example: Example) -> bool:
    if len(example.state.encode()) > evaluator.limits.sequence // 4:  # Else there is no doubt.
        try:
            observing.plan_for(evaluator, example)
        except SetupError:
            return False
    return True


def _cells(examples: list[Example], answers: list[Answer]) -> list[object]:
    cells: list[object] = []
    for (_, _, _, question, *_), answer in zip(examples, answers, strict=True):
        level, name = question.options[answer.best].description, option_names(question)[answer.best]
        cells += [level if question.kind is Kind.SCORE else name, round(answer.confidence, 4)]
    return cells
