"""What every readout takes and returns."""

import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from scorer_service.engine.contract import Prompt, PromptResult
from scorer_service.judging.answers import label_mass
from scorer_service.judging.questions import Question

T = TypeVar("T")
Floats = NDArray[np.floating[Any]]


class Results:
    """Each prompt's result. Prompts are found by identity, as comparing states is slow."""

    def __init__(self, pairs: Iterable[tuple[Prompt, PromptResult]]) -> None:
        self._by_id = {id(prompt): result for prompt, result in pairs}

    def __getitem__(self, prompt: Prompt) -> PromptResult:
        return self._by_id[id(prompt)]


class View(NamedTuple):
    """One prompt that shows a question."""

    prompt: Prompt
    places: Sequence[int]  # For each option, the place of its label.


class Reading(NamedTuple):
    """One question about one state: the prompts to run, and what to make of their results."""

    readout: str
    views: Sequence[View]  # The first is the one that usage counts.
    # A score for each option or, if not `from_labels`, the inputs of a fitted head.
    values: Callable[[Results], Floats]
    from_labels: bool = True
    question_first: bool = False  # Whether the shared tokens are the question's, not the state's.
    encoded: Sequence[Prompt] = ()  # The encoder's prompts.

    def label_mass(self, results: Results) -> float:
        """1 where no label is read."""
        # Two options can have the same label, which must count once.
        masses = [
            label_mass([*dict(zip(prompt.labels, results[prompt].log_probs, strict=True)).values()])
            for prompt, _ in self.views
            if prompt.labels
        ]
        return statistics.fmean(masses) if masses else 1.0


def label_reading(readout: str, views: Sequence[View]) -> Reading:
    """An option's score is its label's log-probability, averaged over the views."""

    def scores(results: Results) -> Floats:
        by_view = [np.take(results[prompt].log_probs, places) for prompt, places in views]
        return np.asarray(np.mean(by_view, axis=0))

    return Reading(readout, views, scores)


def joined(readings: Sequence[Reading]) -> Reading:
    """Their values side by side, under the name of the first."""
    if len(readings) == 1:
        return readings[0]
    return readings[0]._replace(
        views=[view for reading in readings for view in reading.views],
        values=lambda results: np.concatenate([reading.values(results) for reading in readings]),
        encoded=[prompt for reading in readings for prompt in reading.encoded],
    )


class State:
    """A request's state, with what readouts make of it once for all of its questions."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._made: dict[Hashable, Any] = {}

    def once(self, make: Callable[[str], T]) -> T:
        if make not in self._made:
            self._made[make] = make(self.text)
        made: T = self._made[make]
        return made


class Readout(Protocol):
    """Safe to use from many threads."""

    def arrange(self, question: Question) -> Question:
        """The question with its options in the order that this readout wants them in."""

    def read(self, question: Question, state: State) -> Reading:
        """Shows the options in the order given. It tokenises, so call it off the event loop."""
