"""What the models give for the rows of one question. A row runs when it is first needed."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from scorer_service.engine.contract import Lesson, TunedWeights
from scorer_service.errors import SetupError
from scorer_service.fits.fit import TUNED
from scorer_service.judging.encoder import Encoder
from scorer_service.judging.features.encoder_vector import EncoderVector
from scorer_service.judging.questions import Kind, Question
from scorer_service.judging.reading import FeatureSource, Floats
from scorer_service.judging.readouts.names import option_text
from scorer_service.quality import observing
from scorer_service.quality.examples import Example
from scorer_service.quality.learners import Labels
from scorer_service.quality.observing import plan_for
from scorer_service.quality.progress import Advance, Progress
from scorer_service.quality.rows import SCORES, Rows
from scorer_service.quality.training_rows import TrainingRows
from scorer_service.service.evaluator import Evaluator

SOURCES = ("encoder", "state_taps", "question_taps")


class Observer:
    def __init__(self, evaluator: Evaluator, training: TrainingRows, readout: str) -> None:
        """Refuses a row that is too long now, and not after minutes of scoring."""
        self._evaluator, self.training, self.examples = evaluator, training, training.examples
        self.name, self.question = self.examples[0].name, self.examples[0].question
        self.encoder = evaluator.readouts.encoder
        self.readout = _concrete_readout(evaluator, self.examples, readout)
        self.label_masses: dict[int, float] = {}
        self._described = [
            self.examples[0]._replace(state=text, label=place)
            for place, text in enumerate(descriptions(self.question))
            if text
        ]
        longest = max(self.examples + self._described, key=lambda example: len(example.state))
        self._sources = {
            name: source
            for name, source in evaluator.readouts.sources.items()
            if name in SOURCES and observing.fits_the_context(evaluator, longest, source)
        }
        self._found = defaultdict[str, dict[int, Floats]](dict)  # Descriptions follow the rows.
        sure = np.eye(len(self.question.options))
        self._all = Rows(
            np.array([example.label for example in self.examples]),
            {},
            evaluator.temperatures.for_kind(self.question.kind),
            groups=training.copies.groups,
            ordered=self.question.kind is Kind.SCORE,
            soft=np.array([example.taught or sure[example.label] for example in self.examples]),
        )

    @property
    def inputs(self) -> set[str]:
        return {SCORES, *self._sources}

    async def rows(
        self, inputs: Collection[str], progress: Progress, index: Labels | None = None
    ) -> Rows:
        """With these inputs, of all rows or of those in `index`."""
        wanted = list(range(len(self.examples))) if index is None else index.tolist()
        described = [len(self.examples) + at for at in range(len(self._described))]
        needed = {name: wanted + described * (name != SCORES) for name in inputs}
        missing = {n: [r for r in rows if r not in self._found[n]] for n, rows in needed.items()}
        if total := sum(map(len, missing.values())):
            with progress(total, title=f"Scoring {self.name}") as advance:
                for name, rows in missing.items():
                    await self._observe(name, rows, advance)
        values = {n: np.array([self._found[n][row] for row in rows]) for n, rows in needed.items()}
        return self._with(values, np.array(wanted))

    async def tuned_rows(self, tuned: TunedWeights) -> Rows:
        """All rows, with their vectors from that encoder as the one input."""
        source = EncoderVector(self._encoder(), tuned)
        vectors = await self._features(source, self.examples + self._described, lambda _: None)
        return self._with({TUNED: vectors}, np.arange(len(self.examples)))

    def lesson(self, index: Labels) -> Lesson:
        encoder, options = self._encoder(), self.question.options
        texts = encoder.windows_of_each([self.examples[row].state for row in index])
        names = [
            text or o.name for text, o in zip(descriptions(self.question), options, strict=True)
        ]
        shown = [windows[0] for windows in encoder.windows_of_each(names)]
        return Lesson(texts, shown, self._all.targets[index])

    def _encoder(self) -> Encoder:
        assert self.encoder
        return self.encoder

    async def _observe(self, name: str, rows: list[int], advance: Advance) -> None:
        everything = self.examples + self._described
        examples = [everything[row] for row in rows]
        if name == SCORES:
            found, masses = await observing.scores(self._evaluator, examples, self.readout, advance)
            self.label_masses.update(zip(rows, masses, strict=True))
        else:
            found = await self._features(self._sources[name], examples, advance)
        self._found[name].update(zip(rows, found, strict=True))

    async def _features(
        self, source: FeatureSource, examples: Sequence[Example], advance: Advance
    ) -> Floats:
        return await observing.features(self._evaluator, examples, source, advance)

    def _with(self, values: dict[str, Floats], index: Labels) -> Rows:
        """Each of `values` has the rows of `index`, and then any descriptions."""
        labels = np.array([example.label for example in self._described], int)
        of_descriptions = {name: found[len(index) :] for name, found in values.items()}
        return self._all.take(index)._replace(
            inputs={name: found[: len(index)] for name, found in values.items()},
            described=Rows(labels, of_descriptions, self._all.temperature),
        )


def descriptions(question: Question) -> list[str]:
    """Each option as a text. "Yes" is no example of a yes."""
    is_sides = question.kind is Kind.YES_NO
    return [option.description if is_sides else option_text(option) for option in question.options]


def _concrete_readout(evaluator: Evaluator, examples: Sequence[Example], readout: str) -> str:
    """What `auto` picks for the middle row by length, as its rules may change under a fit."""
    by_length = sorted(examples, key=lambda example: len(example.state))
    for_longest = plan_for(evaluator, by_length[-1], readout).questions[0].reading.name
    name = plan_for(evaluator, by_length[len(examples) // 2], readout).questions[0].reading.name
    try:
        plan_for(evaluator, by_length[-1], name)
    except SetupError:  # The longest row has room only in the readout that it gets itself.
        return for_longest
    return name
