"""Adds the encoder's similarity between the state and each option to a choice's scores.

The encoder cannot read instructions, so it stays out wherever they are likely to decide.
"""

import itertools
import re

import numpy as np

from scorer_service.judging.encoder import Encoder, vector_of
from scorer_service.judging.questions import Kind, Option, Question
from scorer_service.judging.readouts.base import Floats, Reading, Readout, Results, State
from scorer_service.judging.readouts.names import spoken

# Chosen for a low NLL on public tasks. A plain sum would be far surer than it is right.
SIMILARITY_WEIGHT = 12.5
MODEL_WEIGHT, MODEL_WEIGHT_ON_MANY_NAMES = 0.6, 0.3
FEW_OPTIONS = 5
WORD = re.compile(r"\w+")
# With these, the option that is most like the text is often the wrong one.
REVERSING = re.compile(
    r"\b(?:not|no|never|neither|nor|cannot|least|except|without|missing|absent|opposite|avoids?"
    r"|first|last|earl(?:ier|iest)|lat(?:er|est)|before|after|next|out|(?:un|ir)re\w+)\b|n['\u2019]t\b",
    re.IGNORECASE,
)


class Blended:
    def __init__(self, inner: Readout, encoder: Encoder) -> None:
        self._inner, self._encoder = inner, encoder

    def arrange(self, question: Question) -> Question:
        return self._inner.arrange(question)

    def read(self, question: Question, state: State) -> Reading:
        reading, encoder = self._inner.read(question, state), self._encoder
        if not (_is_about_likeness(question, state) and state.once(encoder.knows_language)):
            return reading
        text = state.once(encoder.windows)
        options = encoder.windows_of_each(list(map(option_text, question.options)))
        many_names = reading.question_first and len(options) > FEW_OPTIONS
        weight = MODEL_WEIGHT_ON_MANY_NAMES if many_names else MODEL_WEIGHT

        def scores(results: Results) -> Floats:
            vectors = np.array([vector_of(windows, results) for windows in options])
            similarity = vectors @ vector_of(text, results) / (1 - encoder.unrelated)
            return np.asarray(weight * reading.values(results) + SIMILARITY_WEIGHT * similarity)

        return reading._replace(values=scores, encoded=[*text, *itertools.chain(*options)])


def option_text(option: Option) -> str:
    return ": ".join(filter(None, [spoken(option.name), option.description]))


def mentions(question: Question, state: State) -> int:
    """How many options the state names outright. Then the question is which one to pick out."""
    words = state.once(_words)
    names = (WORD.findall(spoken(option.name).casefold()) for option in question.options)
    # A name such as "A" or "P1" is a code, which a text can hold by chance.
    return sum(len("".join(name)) > 2 and f" {' '.join(name)} " in words for name in names)


def has_numbers_for_options(question: Question) -> bool:
    numeric = (any(map(str.isdigit, o.name)) and not o.description for o in question.options)
    return 2 * sum(numeric) > len(question.options)


def _is_about_likeness(question: Question, state: State) -> bool:
    return (
        question.kind is Kind.CHOICE
        and len(question.options) > 1
        and not REVERSING.search(question.instructions)
        and not has_numbers_for_options(question)
        and not mentions(question, state)
    )


def _words(text: str) -> str:
    return f" {' '.join(WORD.findall(spoken(text).casefold()))} "
