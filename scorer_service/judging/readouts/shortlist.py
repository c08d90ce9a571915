"""For very many options: a first pass narrows them down, and the model picks among those left.

The encoder only nominates. The model's own favourites are always on the list, so a question that
the encoder cannot read still gets the model's answer. Fits depend on these numbers.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, logsumexp

from scorer_service.judging.encoder import Encoder, passes_of, vector_of
from scorer_service.judging.ordering import as_people_sort
from scorer_service.judging.questions import Question
from scorer_service.judging.reading import Floats, Pass, Reading, Readout, Results, State
from scorer_service.judging.readouts.names import option_text
from scorer_service.judging.readouts.plain import Plain
from scorer_service.judging.readouts.question_first import QuestionFirst

LENGTH, FAVOURITES = 10, 2
FIRST_WEIGHT, SECOND_WEIGHT = 0.4, 2 / 3
# The most that the options off the list share. Under 1 / (LENGTH + 1), none of them can win.
MOST_LEFT_OUT = 0.08


class Shortlist(NamedTuple):
    question_first: QuestionFirst
    state_first: Readout
    plain: Plain
    encoder: Encoder | None

    def arrange(self, question: Question) -> Question:
        return as_people_sort(question)

    def read(self, question: Question, state: State) -> Reading:
        first = self.question_first.read_if_short(question, state)
        first = first or self.state_first.read(question, state)
        if len(question.options) <= LENGTH:
            return first
        texts = []  # The state, then each option.
        if encoder := self.encoder:
            described = encoder.windows_of_each(list(map(option_text, question.options)))
            texts = [state.once(encoder.windows), *described]
        listed: list[int] = []
        second: Reading

        def ask_again(results: Results) -> list[Pass]:
            nonlocal second
            ranked = np.argsort(-first.values(results), kind="stable").tolist()
            if texts:
                vectors = np.array([vector_of(windows, results) for windows in texts])
                alike = np.argsort(-vectors[1:] @ vectors[0], kind="stable").tolist()
                ranked = list(dict.fromkeys(ranked[:FAVOURITES] + alike))
            listed[:] = sorted(ranked[:LENGTH])
            options = tuple(question.options[place] for place in listed)
            second = self.plain.read(replace(question, options=options), state)
            return list(second.passes)

        def scores(results: Results) -> Floats:
            return _merged(log_softmax(first.values(results)), listed, second.values(results))

        passes = [*first.passes, *passes_of(itertools.chain(*texts))]
        some = self.plain.prompt(replace(question, options=question.options[:LENGTH]), state)
        later_tokens = (
            some.length - some.public if first.passes[0].question_first else len(some.own)
        )
        return Reading("shortlist", passes, scores, first.views, ask_again, later_tokens)


def _merged(first: Floats, listed: list[int], second: Floats) -> Floats:
    """Log-probabilities. Off the list, the options keep the order of the first pass."""
    left_out = logsumexp(np.delete(first, listed))
    allowed = min(left_out, np.log(MOST_LEFT_OUT))
    merged: Floats = first + allowed - left_out
    among_listed = log_softmax(FIRST_WEIGHT * first[listed] + SECOND_WEIGHT * second)
    merged[listed] = among_listed + np.log1p(-np.exp(allowed))
    return merged
