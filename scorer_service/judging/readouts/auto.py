"""The default: picks a readout from the question and the state alone. No fit depends on it."""

from typing import NamedTuple

from scorer_service.judging.ordering import as_people_sort
from scorer_service.judging.questions import Kind, Question
from scorer_service.judging.reading import Reading, Readout, State
from scorer_service.judging.readouts.question_first import QuestionFirst

# So few options are cheap to list after the state, where a model reads them best.
FEW_OPTIONS = 5
# From more than there are letters, a model alone seldom picks the right one.
MANY_OPTIONS = 26
# Raise it when any answer changes, as a server's fingerprint must then change too.
VERSION = 2


class Auto(NamedTuple):
    state_first: Readout
    question_first: QuestionFirst
    shortlist: Readout

    def arrange(self, question: Question) -> Question:
        return as_people_sort(question)

    def read(self, question: Question, state: State) -> Reading:
        if len(question.options) > MANY_OPTIONS:
            return self.shortlist.read(question, state)
        has_few = question.kind is Kind.CHOICE and len(question.options) <= FEW_OPTIONS
        first = None if has_few else self.question_first.read_if_short(question, state)
        return first or self.state_first.read(question, state)
