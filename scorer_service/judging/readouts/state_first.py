"""The prompts of `balanced`, with the scores tempered as `question_first` tempers its own."""

from typing import NamedTuple

from scorer_service.judging.questions import Kind, Question
from scorer_service.judging.reading import Floats, Reading, Readout, Results, State
from scorer_service.judging.readouts.question_first import CHOICE_TEMPERATURE, one_peak


class StateFirst(NamedTuple):
    balanced: Readout

    def arrange(self, question: Question) -> Question:
        return self.balanced.arrange(question)

    def read(self, question: Question, state: State) -> Reading:
        reading = self.balanced.read(question, state)

        def scores(results: Results) -> Floats:
            found = reading.values(results)
            if question.kind is Kind.SCORE:
                return one_peak(found)
            return found / CHOICE_TEMPERATURE if question.kind is Kind.CHOICE else found

        return reading._replace(name="state_first", values=scores)
