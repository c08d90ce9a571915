"""The state's vector from the sentence encoder. It ignores the question."""

from dataclasses import replace

from scorer_service.engine.contract import TunedWeights
from scorer_service.judging.encoder import Encoder, passes_of, vector_of
from scorer_service.judging.questions import Question
from scorer_service.judging.reading import Reading, State


class EncoderVector:
    def __init__(self, encoder: Encoder, tuned: TunedWeights | None = None) -> None:
        self._encoder, self._tuned = encoder, tuned

    def features(self, question: Question, state: State) -> Reading:
        windows = state.once(self._encoder.windows)
        if self._tuned:
            windows = [replace(window, tuned=self._tuned) for window in windows]
        return Reading("encoder", passes_of(windows), lambda results: vector_of(windows, results))
