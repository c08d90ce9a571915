"""A request as prompts, with what it will cost."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from scorer_service.engine.contract import Prompt, Trace, label_branches
from scorer_service.fits.fit import Fit
from scorer_service.judging.answers import Answer
from scorer_service.judging.questions import Question
from scorer_service.judging.reading import Model, Pass, Reading


class QuestionPlan(NamedTuple):
    question: Question
    reading: Reading
    places: list[int]  # For each option as it was sent, its place in the reading.
    fit: Fit | None = None
    seen_in_fit: bool = False
    scope: Reading | None = None  # The state's vector, if the fit can tell what is out of scope.
    illegible: bool = False  # To the encoder that gives that vector.
    too_long: bool = False  # For the fit.
    near_miss: Fit | None = None

    @property
    def classifier(self) -> Fit | None:
        """The fit, unless that is for a whole type."""
        return self.fit if self.fit and self.fit.question else None


class Plan(NamedTuple):
    questions: list[QuestionPlan]
    passes: list[Pass]
    temperature: float
    input_tokens: int
    distinct_tokens: int  # What the engine must compute for a state that is new to it.
    # And, once for all requests that ask it, each question that comes first: by a hash, its tokens.
    question_tokens: dict[int, int]
    # A scan's work, in place of `passes`. Its last argument is called as it advances.
    scan: Callable[[str, Trace, Callable[[], None]], Awaitable[list[Answer]]] | None = None


def plan_of(questions: list[QuestionPlan], temperature: float) -> Plan:
    readings = [item.reading for item in questions]
    scopes = [item.scope for item in questions if item.scope]
    passes = list({id(one.prompt): one for r in readings + scopes for one in r.passes}.values())
    usage = sum(p.length + _label_tokens(p) for r in readings for p in r.counted_prompts)
    # Beside the language model's, the encoder's work is too little to count.
    costly = [one for one in passes if one.model is Model.LANGUAGE] or passes
    states, asked = {}, {}
    for prompt, _, question_first in costly:
        if question_first:
            asked[hash(prompt.shared)] = len(prompt.shared) - prompt.public
        else:
            states[id(prompt.shared)] = len(prompt.shared) - prompt.public
    own = sum(len(one.prompt.own) + _label_tokens(one.prompt) for one in costly)
    own += sum(reading.follow_up_tokens for reading in readings)
    return Plan(questions, passes, temperature, usage, own + sum(states.values()), asked)


def _label_tokens(prompt: Prompt) -> int:
    return len(label_branches(prompt.labels)) - 1
