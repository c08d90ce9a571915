"""Answers a request in two steps: plan it, which fixes its cost, then score it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from scorer_service.engine.contract import Engine, Prompt, PromptResult, Trace, label_branches
from scorer_service.errors import Reason, ScorerError
from scorer_service.fits.fit import Fit, Fits, row_hash, state_digest
from scorer_service.judging.answers import Answer, softmax
from scorer_service.judging.budget import Budget, TokenLimits
from scorer_service.judging.ordering import canonical, places_in
from scorer_service.judging.questions import Kind, Question, Request
from scorer_service.judging.readouts.base import Reading, Results, State
from scorer_service.judging.readouts.catalogue import Readouts
from scorer_service.judging.wording import question_part


@dataclass(frozen=True)
class Temperatures:
    server: float = 1.0
    by_kind: Mapping[Kind, float] = field(default_factory=dict)

    def for_kind(self, kind: Kind) -> float:
        return self.by_kind.get(kind, self.server)


class QuestionPlan(NamedTuple):
    question: Question
    reading: Reading
    places: list[int]  # For each option as it was sent, its place in the reading.
    fit: Fit | None
    seen_in_fit: bool


class Plan(NamedTuple):
    questions: list[QuestionPlan]
    prompts: list[Prompt]
    encoded: list[Prompt]
    temperature: float
    input_tokens: int
    distinct_tokens: int  # What the engine must compute for a state that is new to it.
    # And, once for all requests that ask it, each question that comes first: by a hash, its tokens.
    question_tokens: dict[int, int]


@dataclass(frozen=True)
class Evaluator:
    readouts: Readouts
    engine: Engine
    limits: TokenLimits
    readout: str = "plain"  # Of a question with no fit.
    temperatures: Temperatures = field(default_factory=Temperatures)
    fits: Fits = field(default_factory=Fits)

    @property
    def unfitted_readout(self) -> str:
        """A server with a fit for a whole type answers as it did when that was made."""
        return "balanced" if self.readout == "auto" and self.fits.by_kind else self.readout

    def plan(self, request: Request) -> Plan:
        """Tokenises, so call it off the event loop."""
        budget, state, plain = (
            Budget(self.limits, request),
            State(request.state),
            self.readouts.plain,
        )
        budget.check_distinct(sum(map(plain.fewest_tokens, request.questions)))
        if plain.tokenizer.far_exceeds(state.text, self.limits.sequence):
            raise budget.too_long("state")

        questions = []
        for index, question in enumerate(request.questions):
            if plain.tokenizer.far_exceeds(question_part(question), self.limits.sequence):
                raise budget.too_long(f"questions[{index}]")
            item = self._plan_question(question, state, request.readout)
            for prompt, _ in item.reading.views:
                budget.check_length(index, prompt, lambda: len(state.once(plain.through_state)))
            budget.add(item.reading.views[0].prompt)
            questions.append(item)
        budget.check_total()

        return _plan_of(questions, request.temperature)

    def identity(self) -> list[object]:
        """All that decides an answer, apart from the engine."""
        return [
            self.readouts.identity(),
            [self.readout, [float(self.temperatures.for_kind(kind)) for kind in Kind]],
            sorted(self.fits.by_kind.keys() - self.temperatures.by_kind.keys()),
            sorted(str(fit.identity()) for fit in self.fits),
        ]

    async def run(self, plan: Plan, namespace: str, trace: Trace | None = None) -> Results:
        """The encoder goes first: it is quick, and its results are often cached."""
        pairs: list[tuple[Prompt, PromptResult]] = []
        if plan.encoded and (encoder := self.readouts.encoder):
            encoded = await encoder.engine.score(plan.encoded, namespace, trace)
            pairs += zip(plan.encoded, encoded, strict=True)
        if plan.prompts:
            results = await self.engine.score(plan.prompts, namespace, trace)
            if not all(math.isfinite(value) for result in results for value in result.log_probs):
                raise ScorerError(
                    Reason.ENGINE_FAILURE, "the model gave a score that is not finite"
                )
            pairs += zip(plan.prompts, results, strict=True)
        return Results(pairs)

    async def aclose(self) -> None:
        await self.engine.aclose()
        if self.readouts.encoder:
            await self.readouts.encoder.engine.aclose()

    async def score(self, plan: Plan, namespace: str, trace: Trace | None = None) -> list[Answer]:
        results = await self.run(plan, namespace, trace)
        return [self._answer(item, results, plan.temperature) for item in plan.questions]

    def _plan_question(self, question: Question, state: State, asked: str | None) -> QuestionPlan:
        fit = None if asked else self._fit_for(question)
        readout = self.readouts[fit.readout if fit else asked or self.unfitted_readout]
        # A fit holds only for the order that it was fitted in.
        shown = (fit and fit.question) or readout.arrange(question)
        seen = fit is not None and row_hash(state.once(state_digest), question) in fit.row_hashes
        reading = readout.read(shown, state)
        return QuestionPlan(question, reading, places_in(shown, question), fit, seen)

    def _fit_for(self, question: Question) -> Fit | None:
        """The most specific temperature wins, and one set for a type beats one fitted for it."""
        if self.fits.by_question and (fit := self.fits.by_question.get(canonical(question))):
            return fit
        if question.kind in self.temperatures.by_kind:
            return None
        return self.fits.by_kind.get(question.kind)

    def _answer(self, item: QuestionPlan, results: Results, temperature: float) -> Answer:
        scores = item.reading.values(results).astype(float)
        own_temperature = self.temperatures.for_kind(item.question.kind)
        if item.fit:
            correction = item.fit.correction
            scores, own_temperature = correction.scores(scores), correction.temperature
        probabilities = softmax(scores[item.places].tolist(), own_temperature, temperature)
        return Answer(probabilities, item.reading.label_mass(results))


def _plan_of(questions: list[QuestionPlan], temperature: float) -> Plan:
    readings = [item.reading for item in questions]
    prompts = list({id(v.prompt): v.prompt for r in readings for v in r.views}.values())
    encoded = list({id(prompt): prompt for r in readings for prompt in r.encoded}.values())
    usage = sum(
        r.views[0].prompt.length + _label_tokens(r.views[0].prompt)
        if r.views
        else sum(prompt.length for prompt in r.encoded)
        for r in readings
    )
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
