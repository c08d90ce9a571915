"""What a fitted head can read. Each gives a vector, not scores. Fits depend on these words."""

from collections.abc import Callable

import numpy as np

from scorer_service.engine.contract import Prompt, Tap
from scorer_service.judging import wording
from scorer_service.judging.chat_tokenizer import ChatTokenizer
from scorer_service.judging.encoder import Encoder, vector_of
from scorer_service.judging.questions import Question
from scorer_service.judging.readouts.base import Floats, Reading, Results, State, View
from scorer_service.judging.readouts.names import Names


class _Features:
    def arrange(self, question: Question) -> Question:
        return question


class EncoderVector(_Features):
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def read(self, question: Question, state: State) -> Reading:
        windows = state.once(self._encoder.windows)
        return Reading("encoder", [], lambda r: vector_of(windows, r), False, encoded=windows)


class StateTaps(_Features):
    """The prompt holds no question, so all of a request's heads on it share one pass."""

    def __init__(self, tokenizer: ChatTokenizer, layers: int) -> None:
        self._tokenizer, self._layers = tokenizer, layers
        asked = tokenizer.opening((), "Say in one word what each text means")
        self._opening = asked + tokenizer.closing(".", "Text")

    def read(self, question: Question, state: State) -> Reading:
        prompt = state.once(self._prompt)
        return Reading("head", [View(prompt, ())], _pooled(prompt), False)

    def _prompt(self, state: str) -> Prompt:
        [own] = self._tokenizer.parts([f': "{wording.quote(state)}"\nIn one word: "'])
        return Prompt(self._opening, own, (), _taps(self._layers, len(own)), len(self._opening))


class QuestionTaps(_Features):
    """On the prompt of the `names` readout."""

    def __init__(self, names: Names, layers: int) -> None:
        self._names, self._layers = names, layers

    def read(self, question: Question, state: State) -> Reading:
        full = self._names.prompt(question, state)
        prompt = Prompt(full.shared, full.own, (), _taps(self._layers, len(full.own)), full.public)
        return Reading("head", [View(prompt, ())], _pooled(prompt), False, question_first=True)


def _taps(layers: int, tokens: int) -> tuple[Tap, ...]:
    """The last quarter of the layers adds nothing for a head, so the pass stops before it."""
    middle, late = max(layers // 2, 1), max(layers * 3 // 4, 1)
    return Tap(middle, 0, tokens), Tap(late, 0, tokens), Tap(late, tokens - 1, tokens)


def _pooled(prompt: Prompt) -> Callable[[Results], Floats]:
    return lambda results: np.concatenate(results[prompt].pooled)
