"""`names`, and what `auto` means in a stored fit. Fits depend on every line, so it never changes.

Both add the encoder's similarity between the state and each option to a choice's scores. The
encoder cannot read instructions, so rules of thumb keep it out where those are likely to decide.
"""

import itertools
import re
from typing import NamedTuple

import numpy as np

from scorer_service.judging.encoder import Encoder, passes_of, vector_of
from scorer_service.judging.ordering import as_people_sort
from scorer_service.judging.questions import Kind, Question
from scorer_service.judging.reading import Floats, Reading, Readout, Results, State
from scorer_service.judging.readouts.names import option_text, spoken
from scorer_service.judging.readouts.plain import Plain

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
# An encoder with a vocabulary this small knows one language, and spells out words of any other.
ONE_LANGUAGE_TOKENS = 60_000
MOST_PIECES_FOR_A_WORD, MOST_UNKNOWN_SHARE = 1.6, 0.1
# In parameters: a model reads few options by letter from the first size, and all from the second.
READS_LETTERS_FROM, ONLY_LETTERS_FROM = 10**9, 3.7e9
LETTERS = 26
SHORT_STATE_TOKENS, SHORT_BESIDE_FEW_OPTIONS = 128, 48


class Auto(NamedTuple):
    plain: Plain
    balanced: Readout
    names: Readout
    encoder: Encoder | None
    parameters: int | None
    context_tokens: int

    def arrange(self, question: Question) -> Question:
        return as_people_sort(question)

    def read(self, question: Question, state: State) -> Reading:
        if self._suits_letters(question, state):
            return self.balanced.read(question, state)
        few = len(question.options) <= FEW_OPTIONS
        state_tokens = len(state.once(self.plain.through_state)) - len(self.plain.opening)
        if state_tokens <= (SHORT_BESIDE_FEW_OPTIONS if few else SHORT_STATE_TOKENS):
            reading = blended(self.names, self.encoder).read(question, state)
            prompt = reading.views[0].prompt
            if prompt.length + max(map(len, prompt.labels)) <= self.context_tokens:
                return reading
        return blended(self.balanced, self.encoder).read(question, state)

    def _suits_letters(self, question: Question, state: State) -> bool:
        if reads_only_letters(self.parameters):
            return True
        count, reads_letters = len(question.options), (self.parameters or 0) >= READS_LETTERS_FROM
        if question.kind is Kind.YES_NO:  # Only descriptions make worked examples of yes and no.
            return reads_letters or not all(option.description for option in question.options)
        if not reads_letters or count > LETTERS:
            return False
        if question.kind is Kind.SCORE or count <= FEW_OPTIONS:
            return True
        return _has_numbers_for_options(question) or _mentions(question, state) > 1


def reads_only_letters(parameters: int | None) -> bool:
    return not parameters or parameters >= ONLY_LETTERS_FROM


def blended(readout: Readout, encoder: Encoder | None) -> Readout:
    return _Blended(readout, encoder) if encoder else readout


class _Blended:
    def __init__(self, inner: Readout, encoder: Encoder) -> None:
        self._inner, self._encoder = inner, encoder

    def arrange(self, question: Question) -> Question:
        return self._inner.arrange(question)

    def read(self, question: Question, state: State) -> Reading:
        reading, encoder = self._inner.read(question, state), self._encoder
        if not (_is_about_likeness(question, state) and state.once(self._knows_language)):
            return reading
        text = state.once(encoder.windows)
        options = encoder.windows_of_each(list(map(option_text, question.options)))
        many_names = reading.passes[0].question_first and len(options) > FEW_OPTIONS
        weight = MODEL_WEIGHT_ON_MANY_NAMES if many_names else MODEL_WEIGHT

        def scores(results: Results) -> Floats:
            vectors = np.array([vector_of(windows, results) for windows in options])
            similarity = vectors @ vector_of(text, results) / (1 - encoder.unrelated)
            return np.asarray(weight * reading.values(results) + SIMILARITY_WEIGHT * similarity)

        encoded = passes_of(itertools.chain(text, *options))
        return reading._replace(values=scores, passes=[*reading.passes, *encoded])

    def _knows_language(self, text: str) -> bool:
        tokenizer = self._encoder.tokenizer
        if tokenizer.get_vocab_size(False) > ONE_LANGUAGE_TOKENS:
            return True
        sample = tokenizer.encode(text[:1000], add_special_tokens=False)
        # One rare word, such as a name, can take this many pieces by itself.
        spelled_out = len(sample) - 4 > MOST_PIECES_FOR_A_WORD * len(set(sample.word_ids))
        unknown = sample.tokens.count(getattr(tokenizer.model, "unk_token", None) or "")
        return not spelled_out and unknown <= MOST_UNKNOWN_SHARE * len(sample)


def _mentions(question: Question, state: State) -> int:
    """How many options the state names outright. Then the question is which one to pick out."""
    words = state.once(_words)
    names = (WORD.findall(spoken(option.name).casefold()) for option in question.options)
    # A name such as "A" or "P1" is a code, which a text can hold by chance.
    return sum(len("".join(name)) > 2 and f" {' '.join(name)} " in words for name in names)


def _has_numbers_for_options(question: Question) -> bool:
    numeric = (any(map(str.isdigit, o.name)) and not o.description for o in question.options)
    return 2 * sum(numeric) > len(question.options)


def _is_about_likeness(question: Question, state: State) -> bool:
    return (
        question.kind is Kind.CHOICE
        and len(question.options) > 1
        and not REVERSING.search(question.instructions)
        and not _has_numbers_for_options(question)
        and not _mentions(question, state)
    )


def _words(text: str) -> str:
    return f" {' '.join(WORD.findall(spoken(text).casefold()))} "
