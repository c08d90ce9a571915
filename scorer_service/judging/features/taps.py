"""Means of the language model's hidden states over the state."""

import numpy as np

from scorer_service.engine.contract import Prompt, Tap
from scorer_service.judging import wording
from scorer_service.judging.chat_tokenizer import ChatTokenizer
from scorer_service.judging.questions import Question
from scorer_service.judging.reading import Floats, Pass, Reading, Results, State, View
from scorer_service.judging.readouts.names import Names


class StateTaps:
    """The prompt holds no question, so all of a request's heads on it share one pass."""

    def __init__(self, tokenizer: ChatTokenizer, layers: int) -> None:
        self._tokenizer, self._layers = tokenizer, layers
        asked = tokenizer.opening((), "Say in one word what each text means")
        self._opening = asked + tokenizer.closing(".", "Text")

    def features(self, question: Question, state: State) -> Reading:
        return _pooled(Pass(state.once(self._prompt)))

    def _prompt(self, state: str) -> Prompt:
        [own] = self._tokenizer.parts([f': "{wording.quote(state)}"\nIn one word: "'])
        return Prompt(self._opening, own, (), _taps(self._layers, len(own)), len(self._opening))


class QuestionTaps:
    """On the prompt of the `names` readout."""

    def __init__(self, names: Names, layers: int) -> None:
        self._names, self._layers = names, layers

    def features(self, question: Question, state: State) -> Reading:
        full = self._names.prompt(question, state)
        prompt = Prompt(full.shared, full.own, (), _taps(self._layers, len(full.own)), full.public)
        return _pooled(Pass(prompt, question_first=True))


def _taps(layers: int, tokens: int) -> tuple[Tap, ...]:
    """The last quarter of the layers adds nothing for a head, so the pass stops before it."""
    middle, late = max(layers // 2, 1), max(layers * 3 // 4, 1)
    return Tap(middle, 0, tokens), Tap(late, 0, tokens), Tap(late, tokens - 1, tokens)


def _pooled(tapped: Pass) -> Reading:
    def values(results: Results) -> Floats:
        return np.concatenate(results[tapped.prompt].pooled)

    return Reading("head", [tapped], values, [View(tapped.prompt, ())])
