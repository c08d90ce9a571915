"""Picks a readout from the model, the question and the state alone. Fits depend on these rules."""

from typing import NamedTuple

from scorer_service.judging.ordering import as_people_sort
from scorer_service.judging.questions import Kind, Question
from scorer_service.judging.readouts.base import Reading, Readout, State
from scorer_service.judging.readouts.blended import FEW_OPTIONS, has_numbers_for_options, mentions
from scorer_service.judging.readouts.plain import Plain

# From this size on, a model reads a short lettered list better than it reads names.
READS_LETTERS_FROM = 10**9
LETTERS = 26
# With the question first, a state is computed once for each question. So it must be short.
SHORT_STATE_TOKENS, SHORT_BESIDE_FEW_OPTIONS = 128, 48


class Auto(NamedTuple):
    plain: Plain
    balanced: Readout
    blended_balanced: Readout
    blended_names: Readout
    reads_letters: bool
    context_tokens: int

    def arrange(self, question: Question) -> Question:
        return as_people_sort(question)

    def read(self, question: Question, state: State) -> Reading:
        if self._suits_letters(question, state):
            return self.balanced.read(question, state)
        few = len(question.options) <= FEW_OPTIONS
        state_tokens = len(state.once(self.plain.through_state)) - len(self.plain.opening)
        if state_tokens <= (SHORT_BESIDE_FEW_OPTIONS if few else SHORT_STATE_TOKENS):
            reading = self.blended_names.read(question, state)
            prompt = reading.views[0].prompt
            if prompt.length + max(map(len, prompt.labels)) <= self.context_tokens:
                return reading
        return self.blended_balanced.read(question, state)

    def _suits_letters(self, question: Question, state: State) -> bool:
        count = len(question.options)
        if question.kind is Kind.YES_NO:  # Only descriptions make worked examples of yes and no.
            return self.reads_letters or not all(option.description for option in question.options)
        if not self.reads_letters or count > LETTERS:
            return False
        if question.kind is Kind.SCORE or count <= FEW_OPTIONS:
            return True
        return has_numbers_for_options(question) or mentions(question, state) > 1
