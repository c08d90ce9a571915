"""The question first, so that only the state is new work. Fits depend on these numbers."""

import numpy as np
from scipy.special import softmax

from scorer_service.engine.contract import Prompt
from scorer_service.judging.ordering import as_people_sort
from scorer_service.judging.questions import Kind, Question
from scorer_service.judging.reading import (
    Floats,
    Pass,
    Reading,
    Results,
    State,
    View,
    label_reading,
)
from scorer_service.judging.readouts.names import Names
from scorer_service.judging.readouts.plain import Plain
from scorer_service.judging.readouts.worked_checks import WorkedChecks

NAME = "question_first"
# The state is computed once for each question, so a longer one is better put first.
SHORT_STATE_TOKENS = 128
# A model likes some names whatever the text, and a blank text shows which. Taking all of that
# liking away overshoots.
BLANK_WEIGHT = 1 / 3
# A model that was tuned to chat is too sure of a choice, and more so of a level.
CHOICE_TEMPERATURE, SPREAD_TEMPERATURE = 2, 4
LEAST_VARIANCE = 0.05  # In levels squared. It keeps the scores finite.


class QuestionFirst:
    def __init__(self, plain: Plain, names: Names, context_tokens: int) -> None:
        self._plain, self._names, self._checks = plain, names, WorkedChecks(plain)
        self._context_tokens = context_tokens

    def arrange(self, question: Question) -> Question:
        return as_people_sort(question)

    def read(self, question: Question, state: State) -> Reading:
        writer = self._checks if question.kind is Kind.YES_NO else self._names
        view = View(writer.prompt(question, state), range(len(question.options)))
        reading = label_reading(NAME, [view], question_first=True)
        if question.kind is Kind.YES_NO:
            return reading
        if question.kind is Kind.SCORE:
            return reading._replace(values=lambda results: one_peak(reading.values(results)))
        # It holds no state, so all of it is cached.
        ids = view.prompt.shared + self._names.after_question(question, "")
        blank = Prompt(ids, (), view.prompt.labels, public=view.prompt.public)

        def scores(results: Results) -> Floats:
            liking = BLANK_WEIGHT * np.array(results[blank].log_probs)
            return np.asarray((reading.values(results) - liking) / CHOICE_TEMPERATURE)

        passes = [*reading.passes, Pass(blank, question_first=True)]
        return reading._replace(passes=passes, values=scores)

    def read_if_short(self, question: Question, state: State) -> Reading | None:
        opening = len(self._plain.opening)
        if len(state.once(self._plain.through_state)) - opening > SHORT_STATE_TOKENS:
            return None
        reading = self.read(question, state)
        prompt = reading.views[0].prompt
        # With room for the lettered prompt's opening, which a shortlist's second pass has.
        needed = prompt.length + max(map(len, prompt.labels)) + opening
        return reading if needed <= self._context_tokens else None


def one_peak(scores: Floats) -> Floats:
    """A bell curve around the mean level, as a model ranks texts well but shuns some levels."""
    levels = np.arange(len(scores))
    squares = (levels - softmax(scores) @ levels) ** 2
    variance = softmax(scores / SPREAD_TEMPERATURE) @ squares
    return np.asarray(-squares / (2 * max(variance, LEAST_VARIANCE)))
