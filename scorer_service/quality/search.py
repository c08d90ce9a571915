"""Finds the best method for one question, and spends time only on those that can still win."""

import asyncio
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scorer_service.engine.contract import TunedWeights, Tuner
from scorer_service.fits.fit import TUNED, Correction
from scorer_service.quality import selection
from scorer_service.quality.learners import Labels
from scorer_service.quality.observer import Observer
from scorer_service.quality.progress import Progress
from scorer_service.quality.rows import SCORES, Folds, Rows, folds_of
from scorer_service.quality.selection import Candidate, Trial

# With fewer, the held-out rows could not show that tuning is worth its time and memory.
FEWEST_ROWS_TO_TUNE = 100
# Each fold costs a whole fine-tuning, so no more are tried once so many texts were held out.
ENOUGH_HELD_OUT_ROWS = 400
# The language model first reads so many rows, unless there are under twice as many.
SAMPLE_ROWS = 300
NO_MEMORY_TO_TUNE = "The device has too little free memory to fine-tune."


class Found(NamedTuple):
    trial: Trial
    correction: Correction | None  # Learned on all rows.
    tuned: TunedWeights | None
    unfitted: Rows | None  # With the readout's scores, for the rows in `sample`.
    sample: Labels


class Search:
    def __init__(
        self, observer: Observer, candidates: Sequence[Candidate], progress: Progress
    ) -> None:
        self._observer, self._progress = observer, progress
        self._tuner = observer.encoder.tuner if observer.encoder else None
        self._frozen = [c for c in candidates if c.inputs == ("encoder",)]
        self._tuned = [c for c in candidates if c.inputs == (TUNED,)]
        self._of_model = [c for c in candidates if c not in self._frozen + self._tuned]
        self.notes: list[str] = []

    async def run(self) -> Found:
        everyone = np.arange(count := len(self._observer.examples))
        folds = folds_of(rows := await self._observer.rows((), self._progress))
        cheap = await self._try(self._frozen, everyone)
        # The rows that a tuned encoder is tested on come first, so that the two can be compared.
        rng = np.random.default_rng(0)
        order = np.concatenate([rng.permutation(test) for _, test in folds])
        # Near copies come last, as a sample of one text's copies could not be split into folds.
        is_distinct = np.isin(everyone, self._observer.training.copies.distinct)
        order = order[np.argsort(~is_distinct[order], kind="stable")]
        sample = order[:SAMPLE_ROWS] if cheap and count > 2 * SAMPLE_ROWS else everyone
        costly = await self._try(self._of_model, sample)
        unfitted = await self._observer.rows([SCORES], self._progress, sample) if costly else None
        if self._tuner and cheap and is_distinct.sum() >= FEWEST_ROWS_TO_TUNE:
            held_out = np.cumsum([is_distinct[test].sum() for _, test in folds])
            enough = folds[: np.searchsorted(held_out, ENOUGH_HELD_OUT_ROWS * 0.95) + 1]
            cheap += await self._try_tuning(self._tuner, rows, enough, cheap + costly)
        if len(sample) < count:
            costly = await self._race(costly, order, selection.best(cheap))
        trials = cheap + costly + selection.blends(rows, cheap + costly)
        chosen = selection.pick(trials)
        try:
            learned = await self._learn(chosen, everyone)
        except MemoryError:
            if TUNED not in chosen.candidate.inputs:
                raise
            self.notes.append(NO_MEMORY_TO_TUNE)
            chosen = selection.pick([t for t in trials if TUNED not in t.candidate.inputs])
            learned = await self._learn(chosen, everyone)
        return Found(chosen, *learned, unfitted, sample)

    async def _try(self, candidates: Sequence[Candidate], index: Labels) -> list[Trial]:
        inputs = sorted({name for candidate in candidates for name in candidate.inputs})
        rows = await self._observer.rows(inputs, self._progress, index)
        return await asyncio.to_thread(selection.try_each, rows, candidates, index)

    async def _race(self, trials: list[Trial], order: Labels, rival: Trial) -> list[Trial]:
        """Double the rows of the likeliest winner, for as long as it is on course to win."""
        while trials and (read := len(trials[0].tested)) < len(order):
            halves = await self._try([trial.candidate for trial in trials], order[: read // 2])
            # Loss falls about as 1 / sqrt(rows), so the last doubling foretells the next ones.
            to_come = (1 - math.sqrt(read / len(order))) / (math.sqrt(2) - 1)
            projected = [
                trial.behind(rival).mean - to_come * max(half.behind(trial).mean, 0)
                for trial, half in zip(trials, halves, strict=True)
            ]
            if min(projected) >= 0:
                self.notes.append(
                    f"{self._observer.name}: the language model read only {read} rows, as those "
                    "showed that the encoder does at least as well."
                )
                return []
            more = order[: 2 * read] if 3 * read < len(order) else np.sort(order)
            trials = await self._try([trials[np.argmin(projected)].candidate], more)
        return trials

    async def _try_tuning(
        self, tuner: Tuner, rows: Rows, folds: Folds, rivals: Sequence[Trial]
    ) -> list[Trial]:
        lessons = [self._observer.lesson(train) for train, _ in folds]
        log_probs = {candidate: np.empty(rows.targets.shape) for candidate in self._tuned}
        tested, trials = np.array([], int), list[Trial]()
        title = f"Trying a fine-tuned encoder for {self._observer.name}"
        with self._progress(sum(map(tuner.steps, lessons)), title=title) as advance:
            for fold, lesson in zip(folds, lessons, strict=True):
                try:
                    seen = await self._observer.tuned_rows(await tuner.tune(lesson, advance))
                except MemoryError:
                    self.notes.append(NO_MEMORY_TO_TUNE)
                    return []
                for candidate, found in log_probs.items():
                    found[fold[1]] = await asyncio.to_thread(
                        selection.predict, seen, candidate, fold
                    )
                tested = np.r_[tested, fold[1]]
                trials = [
                    selection.calibrated(candidate, rows.take(tested), found[tested], tested)
                    for candidate, found in log_probs.items()
                ]
                gaps = (selection.best(trials).behind(rival) for rival in rivals)
                if any(gap.mean > 2.5 * gap.error for gap in gaps):
                    return []
        return trials

    async def _learn(
        self, trial: Trial, everyone: Labels
    ) -> tuple[Correction | None, TunedWeights | None]:
        inputs, tuned = trial.candidate.inputs, None
        rows = await self._observer.rows([n for n in inputs if n != TUNED], self._progress)
        if self._tuner and TUNED in inputs:
            lesson, title = self._observer.lesson(everyone), "Fine-tuning on all rows"
            with self._progress(self._tuner.steps(lesson), title=title) as advance:
                tuned = await self._tuner.tune(lesson, advance)
            rows = rows.beside(await self._observer.tuned_rows(tuned))
        return await asyncio.to_thread(selection.learn, trial, rows), tuned
