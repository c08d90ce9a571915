"""A request as prompts, with what it will cost."""

from collections.abc import Sequence
from typing import NamedTuple

from scorer_service.engine.contract import Prompt, label_branches
from scorer_service.fits.fit import Fit
from scorer_service.judging.questions import Question
from scorer_service.judging.readouts.base import Reading


class QuestionPlan(NamedTuple):
    question: Question
    reading: Reading
    places: list[int]  # For each option as it was sent, its place in the reading.
    fit: Fit | None = None
    seen_in_fit: bool = False
    scope: Reading | None = None  # The state's vector, if the fit can tell what is out of scope.
    near_miss: Fit | None = None

    @property
    def classifier(self) -> Fit | None:
        """The fit, unless that is for a whole type."""
        return self.fit if self.fit and self.fit.question else None

    @property
    def counted_prompts(self) -> Sequence[Prompt]:
        """What usage and the limits on tokens count."""
        views = self.reading.views
        return [views[0].prompt] if views else self.reading.encoded


class Plan(NamedTuple):
    questions: list[QuestionPlan]
    prompts: list[Prompt]
    encoded: list[Prompt]
    temperature: float
    input_tokens: int
    distinct_tokens: int  # What the engine must compute for a state that is new to it.
    # And, once for all requests that ask it, each question that comes first: by a hash, its tokens.
    question_tokens: dict[int, int]


def plan_of(questions: list[QuestionPlan], temperature: float) -> Plan:
    readings = [item.reading for item in questions]
    prompts = list({id(v.prompt): v.prompt for r in readings for v in r.views}.values())
    scopes = [item.scope for item in questions if item.scope]
    encoded = list({id(prompt): prompt for r in readings + scopes for prompt in r.encoded}.values())
    usage = sum(p.length + _label_tokens(p) for item in questions for p in item.counted_prompts)
    states, asked = {}, {}
    for reading in readings:
        for prompt, _ in reading.views:
            if reading.question_first:
                asked[hash(prompt.shared)] = len(prompt.shared) - prompt.public
            else:
                states[id(prompt.shared)] = len(prompt.shared) - prompt.public
    # Beside the model's, the encoder's work is too little to count.
    own = sum(len(prompt.own) + _label_tokens(prompt) for prompt in prompts or encoded)
    return Plan(questions, prompts, encoded, temperature, usage, own + sum(states.values()), asked)


def _label_tokens(prompt: Prompt) -> int:
    return len(label_branches(prompt.labels)) - 1
