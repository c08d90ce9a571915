"""The two contracts: a readout scores a question's options, and a source feeds a fitted head."""

import enum
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from scorer_service.engine.contract import Prompt, PromptResult
from scorer_service.judging.answers import label_mass
from scorer_service.judging.questions import JsonText, Question
from scorer_service.judging.state_text import with_keys_in

T = TypeVar("T")
Floats = NDArray[np.floating[Any]]


class Model(enum.Enum):
    LANGUAGE = enum.auto()
    ENCODER = enum.auto()


class Pass(NamedTuple):
    """A prompt, and the model that runs it."""

    prompt: Prompt
    model: Model = Model.LANGUAGE
    question_first: bool = False  # Whether the shared tokens are the question's, not the state's.


class Results:
    """Each prompt's result. Prompts are found by identity, as comparing states is slow."""

    def __init__(self, pairs: Iterable[tuple[Prompt, PromptResult]] = ()) -> None:
        self._by_id: dict[int, tuple[Prompt, PromptResult]] = {}  # Held, so that no id is reused.
        self.add(pairs)

    def add(self, pairs: Iterable[tuple[Prompt, PromptResult]]) -> None:
        self._by_id |= {id(pair[0]): pair for pair in pairs}

    def __getitem__(self, prompt: Prompt) -> PromptResult:
        return self._by_id[id(prompt)][1]


class View(NamedTuple):
    """One prompt that shows the state and the question."""

    prompt: Prompt
    places: Sequence[int]  # For each option, the place of its label.


class Reading(NamedTuple):
    """One question about one state: the passes to run, and what to make of their results."""

    name: str  # As answers report it.
    passes: Sequence[Pass]
    values: Callable[[Results], Floats]
    views: Sequence[View] = ()
    # More passes, which depend on the results of the first. It is called once, and tokenises.
    follow_up: Callable[[Results], Sequence[Pass]] | None = None
    follow_up_tokens: int = 0  # About how many, for admission to the queue.

    @property
    def counted_prompts(self) -> list[Prompt]:
        """What usage and the limits on tokens count: the first view, or else every pass."""
        return [self.views[0].prompt] if self.views else [one.prompt for one in self.passes]

    @property
    def uses_encoder(self) -> bool:
        return any(one.model is Model.ENCODER for one in self.passes)

    def label_mass(self, results: Results) -> float:
        """1 where no label is read."""
        # Two options can have the same label, which must count once.
        masses = [
            label_mass([*dict(zip(prompt.labels, results[prompt].log_probs, strict=True)).values()])
            for prompt, _ in self.views
            if prompt.labels
        ]
        return statistics.fmean(masses) if masses else 1.0


def label_reading(name: str, views: Sequence[View], question_first: bool = False) -> Reading:
    """An option's score is its label's log-probability, averaged over the views."""

    def scores(results: Results) -> Floats:
        by_view = [np.take(results[prompt].log_probs, places) for prompt, places in views]
        return np.asarray(np.mean(by_view, axis=0))

    passes = [Pass(view.prompt, question_first=question_first) for view in views]
    return Reading(name, passes, scores, views)


def joined(readings: Sequence[Reading]) -> Reading:
    """Sources' values side by side, under the name of the first."""
    if len(readings) == 1:
        return readings[0]
    return Reading(
        readings[0].name,
        [one for reading in readings for one in reading.passes],
        lambda results: np.concatenate([reading.values(results) for reading in readings]),
        [view for reading in readings for view in reading.views],
    )


class State:
    """A request's state, with what is made of it once for all of its questions."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._made: dict[Hashable, Any] = {}

    def once(self, make: Callable[[str], T]) -> T:
        if make not in self._made:
            self._made[make] = make(self.text)
        made: T = self._made[make]
        return made

    def with_keys_in(self, order: tuple[str, ...]) -> "State":
        """Itself if that changes nothing, so that its questions still share their work."""
        if not isinstance(self.text, JsonText):
            return self
        if order not in self._made:
            text = with_keys_in(order, self.text)
            self._made[order] = None if text == self.text else State(text)
        return self._made[order] or self


class Readout(Protocol):
    """Safe to use from many threads."""

    def arrange(self, question: Question) -> Question:
        """The question with its options in the order that this readout wants them in."""

    def read(self, question: Question, state: State) -> Reading:
        """Its values are the options' scores, in the order given. Call it off the event loop."""


class FeatureSource(Protocol):
    """Safe to use from many threads."""

    def features(self, question: Question, state: State) -> Reading:
        """Its values are a vector. Call it off the event loop."""
