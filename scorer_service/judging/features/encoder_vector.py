"""The state's vector from the sentence encoder. It ignores the question."""

from scorer_service.judging.encoder import Encoder, passes_of, vector_of
from scorer_service.judging.questions import Question
from scorer_service.judging.reading import Reading, State


class EncoderVector:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def features(self, question: Question, state: State) -> Reading:
        windows = state.once(self._encoder.windows)
        return Reading("encoder", passes_of(windows), lambda results: vector_of(windows, results))
