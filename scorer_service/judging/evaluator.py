"""Answers a request in two steps: plan it, which fixes its cost, then score it."""

import hashlib
import itertools
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from scorer_service.engine.contract import Engine, Prompt, Reading, Trace, label_branches
from scorer_service.errors import Reason, ScorerError
from scorer_service.judging.answers import Answer, label_mass, softmax
from scorer_service.judging.budget import Budget, TokenLimits
from scorer_service.judging.fits import Fit, Fits, row_hash, state_digest
from scorer_service.judging.prompts import Drafter, PromptBuilder
from scorer_service.judging.questions import Kind, Question, Request
from scorer_service.judging.readouts import (
    Readout,
    View,
    canonical,
    mean_scores,
    view_of,
    views_for,
)
from scorer_service.judging.wording import PROMPT_FORMAT_VERSION, question_part, quoted


@dataclass(frozen=True)
class Temperatures:
    server: float = 1.0
    by_kind: Mapping[Kind, float] = field(default_factory=dict)

    def for_kind(self, kind: Kind) -> float:
        return self.by_kind.get(kind, self.server)


@dataclass(frozen=True)
class QuestionPlan:
    question: Question
    readout: Readout
    fit: Fit | None
    views: list[View]
    prompts: list[Prompt]  # One for each view. The first is the one that usage counts.
    seen_in_fit: bool

    def label_mass(self, readings: Sequence[Reading]) -> float:
        # Two names can start with the same token, which must count once.
        return statistics.fmean(
            label_mass(list(dict(zip(prompt.labels, reading.log_probs, strict=True)).values()))
            for prompt, reading in zip(self.prompts, readings, strict=True)
        )


@dataclass(frozen=True)
class Plan:
    questions: list[QuestionPlan]
    temperature: float
    input_tokens: int
    distinct_tokens: int  # About what the engine must compute for a state that is new to it.

    @property
    def prompts(self) -> list[Prompt]:
        return [prompt for question in self.questions for prompt in question.prompts]


@dataclass(frozen=True)
class Evaluator:
    builder: PromptBuilder
    engine: Engine
    limits: TokenLimits
    readout: Readout = Readout.PLAIN
    temperatures: Temperatures = field(default_factory=Temperatures)
    fits: Fits = field(default_factory=Fits)

    def plan(self, request: Request, readout: Readout | None = None) -> Plan:
        """Tokenises, so call it off the event loop. Naming a readout sets the fits aside."""
        budget, drafter = Budget(self.limits, request), self.builder.drafter(request.state)
        budget.check_distinct(sum(map(self.builder.fewest_tokens, request.questions)))
        if self.builder.tokenizer.far_exceeds(request.state, self.limits.sequence):
            raise budget.too_long("state")
        digest = state_digest(request.state) if any(self.fits) else ""

        questions = []
        for index, question in enumerate(request.questions):
            if self.builder.tokenizer.far_exceeds(question_part(question), self.limits.sequence):
                raise budget.too_long(f"questions[{index}]")
            item = self._plan_question(question, readout, drafter, digest)
            for prompt in item.prompts:
                budget.check_length(index, prompt, len(self.builder.opening) + drafter.state_tokens)
            budget.add(item.prompts[0])
            questions.append(item)
        budget.check_total()

        firsts = [item.prompts[0] for item in questions]
        usage = sum(prompt.length + len(label_branches(prompt.labels)) - 1 for prompt in firsts)
        distinct = sum(len(prompt.own) for item in questions for prompt in item.prompts)
        if any(item.readout is not Readout.HEAD for item in questions):
            distinct += drafter.state_tokens
        return Plan(questions, request.temperature, usage, distinct)

    def digest(self) -> str:
        """Of all that decides an answer, apart from the engine."""
        builder = self.builder
        identity = [
            [PROMPT_FORMAT_VERSION, builder.opening, builder.closings, builder.head_opening],
            [builder.tokenizer.template_digest, builder.tokenizer.vocabulary_digest],
            [self.readout, [float(self.temperatures.for_kind(kind)) for kind in Kind]],
            sorted(self.fits.by_kind.keys() - self.temperatures.by_kind.keys()),
            sorted(json.dumps(fit.identity()) for fit in self.fits),
        ]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()

    async def read(
        self, plan: Plan, namespace: str, trace: Trace | None = None
    ) -> list[list[Reading]]:
        """For each question, the reading of each of its prompts."""
        readings = await self.engine.score(plan.prompts, namespace, trace)
        if not all(math.isfinite(value) for reading in readings for value in reading.log_probs):
            raise ScorerError(Reason.ENGINE_FAILURE, "the model gave a score that is not finite")
        stream = iter(readings)
        return [list(itertools.islice(stream, len(item.prompts))) for item in plan.questions]

    async def score(self, plan: Plan, namespace: str, trace: Trace | None = None) -> list[Answer]:
        pairs = zip(plan.questions, await self.read(plan, namespace, trace), strict=True)
        return [self._answer(item, readings, plan.temperature) for item, readings in pairs]

    def _plan_question(
        self, question: Question, readout: Readout | None, drafter: Drafter, digest: str
    ) -> QuestionPlan:
        fit = None if readout else self._fit_for(question)
        is_head = fit is not None and fit.correction.weights is not None
        way = Readout.HEAD if is_head else readout or self.readout
        views = views_for(question, way, fit.question if fit else None)
        draft = drafter.question_first if way is Readout.HEAD else drafter.state_first
        prompts = [draft(v.shown if fit and fit.verbatim else quoted(v.shown)) for v in views]
        seen = fit is not None and row_hash(digest, question) in fit.row_hashes
        return QuestionPlan(question, way, fit, views, prompts, seen)

    def _fit_for(self, question: Question) -> Fit | None:
        """The most specific temperature wins, and one set for a type beats one fitted for it."""
        if self.fits.by_question and (fit := self.fits.by_question.get(canonical(question))):
            return fit
        if question.kind in self.temperatures.by_kind:
            return None
        return self.fits.by_kind.get(question.kind)

    def _answer(self, item: QuestionPlan, readings: list[Reading], temperature: float) -> Answer:
        scores = mean_scores(item.views, readings)
        own_temperature = self.temperatures.for_kind(item.question.kind)
        if item.fit:
            correction = item.fit.correction
            own_temperature = correction.temperature
            places = list(view_of(item.question, item.fit.question or item.question).places)
            if readings[0].hidden is not None:
                scores = correction.scores(readings[0].hidden.astype(float))[places].tolist()
            elif correction.bias is not None:
                scores = (np.array(scores) + correction.bias[places]).tolist()
        return Answer(softmax(scores, own_temperature, temperature), item.label_mass(readings))
