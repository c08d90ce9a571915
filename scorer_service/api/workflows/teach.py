"""The model labels texts, for a student on the encoder to learn from."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from scorer_service.errors import ScorerError
from scorer_service.fits.lookup import Fits
from scorer_service.judging.questions import Request
from scorer_service.quality import observing
from scorer_service.quality.examples import Example, by_question, option_names
from scorer_service.quality.progress import Progress
from scorer_service.service.evaluator import Evaluator


class Teacher:
    """The model with no fits applied, so that a student never learns from an earlier student."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = replace(evaluator, fits=Fits())
        self.notes: list[str] = []

    async def drafts(self, texts: Sequence[Example]) -> list[Example]:
        """Those that it can answer, marked as taught but with even odds. No model runs."""
        drafts, refused = [], []
        for text in texts:
            request, count = Request(text.state, (text.question,)), len(text.question.options)
            try:
                await asyncio.to_thread(self._evaluator.plan, request)
            except ScorerError as error:
                refused.append(f"{text.place}: {error}")
            else:
                drafts.append(text._replace(taught=(1 / count,) * count))
        self.notes += [
            f"Skipped {len(refused)} texts that are too long for the model, or that it cannot be "
            f"asked about. The first is {first}."
            for first in refused[:1]
        ]
        return drafts

    async def label(self, drafts: Sequence[Example], progress: Progress) -> list[Example]:
        with progress(len(drafts), title="Labelling") as advance:
            answers = await observing.answer(self._evaluator, drafts, advance)
        taught = [
            draft._replace(label=answer.best, taught=answer.probabilities)
            for draft, answer in zip(drafts, answers, strict=True)
        ]
        for group in by_question(taught):
            given = {option_names(example.question)[example.label] for example in group}
            if never := [name for name in option_names(group[0].question) if name not in given]:
                self.notes.append(
                    f"{group[0].name}: the model never answered {', '.join(never)[:300]} in "
                    f"{len(group)} rows, so its student may not either. If there are such texts, "
                    "label some yourself, or describe the option better."
                )
        return taught
