"""Answers a request in two steps: plan it, which fixes its cost, then score it."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from scorer_service.engine.contract import Engine, Prompt, Trace
from scorer_service.errors import Reason, ScorerError
from scorer_service.fits.fit import Fit
from scorer_service.fits.lookup import Fits
from scorer_service.intake.turns import Steps
from scorer_service.judging.answers import Answer, softmax
from scorer_service.judging.budget import Budget, TokenLimits
from scorer_service.judging.catalogue import ENCODER_READOUTS, Readouts
from scorer_service.judging.ordering import places_in
from scorer_service.judging.questions import Kind, Question, Request
from scorer_service.judging.reading import Model, Pass, Reading, Results, State
from scorer_service.judging.sandbox import SANDBOX
from scorer_service.judging.wording import question_part
from scorer_service.service.plan import Plan, QuestionPlan, plan_of


@dataclass(frozen=True)
class Temperatures:
    server: float = 1.0
    by_kind: Mapping[Kind, float] = field(default_factory=dict)

    def for_kind(self, kind: Kind) -> float:
        return self.by_kind.get(kind, self.server)


@dataclass
class Evaluator:
    readouts: Readouts
    engine: Engine
    limits: TokenLimits
    readout: str = "plain"  # Of a question with no fit.
    temperatures: Temperatures = field(default_factory=Temperatures)
    fits: Fits = field(default_factory=Fits)  # Replaced as its folder changes.

    @property
    def unfitted_readout(self) -> str:
        """A server with a fit for a whole type answers as it did when that was made."""
        return "balanced" if self.readout == "auto" and self.fits.by_kind else self.readout

    @property
    def answerable_fits(self) -> list[Fit]:
        """The live ones, less those that read a language model where there is none."""
        return [fit for fit in self.fits if fit.answerable(self.readouts)]

    def plan(self, request: Request) -> Plan:
        steps = self.plan_in_steps(request)
        try:
            while True:
                next(steps)
        except StopIteration as end:
            return cast(Plan, end.value)

    def plan_in_steps(self, request: Request) -> Steps[Plan]:
        """A step for each question. It tokenises, so run it off the event loop."""
        budget, state, fits = Budget(self.limits, request), State(request.state), self.fits
        own = self.readouts.own
        if own and request.readout and request.readout not in self.readouts:
            problem = "this model is asked only with the prompt that it was trained on"
            raise ScorerError(Reason.INVALID_REQUEST, problem, "readout")
        written = [question for question in request.questions if isinstance(question, Question)]
        budget.check_distinct(sum(map(own.fewest_tokens, written)) if own else 0)
        if tokens := self.readouts.far_past(state.text, self.limits.sequence):
            raise budget.too_long("state", tokens)

        def state_alone() -> int:
            return len(own.tokenizer.parts([f": {state.text}"])[0]) if own else 0

        questions = []
        for index, question in enumerate(request.questions):
            if isinstance(question, Question) and (
                tokens := self.readouts.far_past(question_part(question), self.limits.sequence)
            ):
                raise budget.too_long(f"questions[{index}]", tokens)
            try:
                item = self._plan_one(request, index, state, fits)
            except ScorerError as error:
                error.problems = [
                    p._replace(path=("questions", index, *p.path)) for p in error.problems
                ]
                raise
            for prompt, _ in item.reading.views:
                budget.check_length(index, prompt, state_alone)
            for prompt in item.reading.counted_prompts:
                budget.add(prompt)
            questions.append(item)
            yield
        budget.check_total()
        return plan_of(questions, request.temperature)

    def identity(self) -> list[object]:
        """All that decides an answer, apart from the engine."""
        if not self.readouts.own:
            return [self.readouts.identity(""), sorted(fit.digest for fit in self.answerable_fits)]
        # An encoder that is loaded only for `fit` to use decides nothing.
        used = self.readout in ENCODER_READOUTS or any(fit.basis.encoder for fit in self.fits)
        readouts = self.readouts if used else self.readouts.with_encoder(None)
        return [
            readouts.identity(self.unfitted_readout),
            [self.readout, [float(self.temperatures.for_kind(kind)) for kind in Kind]],
            sorted(self.fits.by_kind.keys() - self.temperatures.by_kind.keys()),
            sorted(fit.digest for fit in self.fits),
        ]

    async def run(
        self,
        passes: Sequence[Pass],
        namespace: str,
        trace: Trace | None = None,
        readings: Iterable[Reading] = (),
    ) -> Results:
        """Run the passes, and then the readings' follow-ups."""
        results = Results()

        async def run_on(engine: Engine, prompts: list[Prompt]) -> None:
            found = await engine.score(prompts, namespace, trace)
            if not all(math.isfinite(value) for result in found for value in result.log_probs):
                problem = "the model gave a score that is not finite"
                raise ScorerError(Reason.ENGINE_FAILURE, problem)
            results.add(zip(prompts, found, strict=True))

        async def run_all(passes: Sequence[Pass]) -> None:
            by_model = defaultdict[Model, list[Prompt]](list)
            for one in passes:
                by_model[one.model].append(one.prompt)
            if len(by_model) < 2:  # Tasks would cost more than the rest of a short row's work.
                for model, prompts in by_model.items():
                    await run_on(self._engine_of(model), prompts)
                return
            try:
                async with asyncio.TaskGroup() as group:  # If one fails, the other stops.
                    for model, prompts in by_model.items():
                        group.create_task(run_on(self._engine_of(model), prompts))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

        await run_all(passes)
        later: list[Pass] = []
        for follow_up in filter(None, (reading.follow_up for reading in readings)):
            later += await asyncio.to_thread(follow_up, results)
        await run_all(later)
        return results

    async def aclose(self) -> None:
        await self.engine.aclose()
        await asyncio.to_thread(SANDBOX.close)
        if self.readouts.encoder:
            await self.readouts.encoder.engine.aclose()

    async def score(self, plan: Plan, namespace: str, trace: Trace | None = None) -> list[Answer]:
        return (await self.score_together([plan], namespace, trace))[0]

    async def score_together(
        self, plans: Sequence[Plan], namespace: str, trace: Trace | None = None
    ) -> list[list[Answer]]:
        passes = [one for plan in plans for one in plan.passes]
        readings = (item.reading for plan in plans for item in plan.questions)
        results = await self.run(passes, namespace, trace, readings)
        return [[self._answer(q, results, p.temperature) for q in p.questions] for p in plans]

    def _engine_of(self, model: Model) -> Engine:
        encoder = self.readouts.encoder
        return encoder.engine if encoder and model is Model.ENCODER else self.engine

    def _plan_one(self, request: Request, index: int, state: State, fits: Fits) -> QuestionPlan:
        if isinstance(question := request.questions[index], str):
            return self._plan_classifier(question, state, fits)
        if request.readout:
            return self._plan_unfitted(question, state, request.readout)
        item = self._plan_question(question, state, fits)
        if item.classifier or not request.ids:
            return item
        return item._replace(near_miss=fits.nearly_matching(question, request.ids[index]))

    def _plan_classifier(self, name: str, state: State, fits: Fits) -> QuestionPlan:
        if not (fit := fits.named(name)) or not fit.question:
            served = ", ".join(map(str, fits.live.values()))[:300] or "none"
            problem = f"no classifier {name[:60]!r} is served here; the live ones are: {served}"
            raise ScorerError(Reason.UNKNOWN_CLASSIFIER, problem, "classifier")
        return self._plan_fitted(fit.question, state, fit)

    def _plan_question(self, question: Question, state: State, fits: Fits) -> QuestionPlan:
        """The most specific temperature wins, and one set for a type beats one fitted for it."""
        is_set = question.kind in self.temperatures.by_kind
        if fit := fits.matching(question) or (None if is_set else fits.by_kind.get(question.kind)):
            return self._plan_fitted(question, state, fit)
        return self._plan_unfitted(question, state, self.unfitted_readout)

    def _plan_unfitted(self, question: Question, state: State, name: str) -> QuestionPlan:
        if not self.readouts.own:
            raise self._no_language_model("a question that matches no classifier")
        shown = self.readouts[name].arrange(question)
        reading = self.readouts[name].read(shown, state)
        return QuestionPlan(question, reading, places_in(shown, question))

    def _plan_fitted(self, question: Question, state: State, fit: Fit) -> QuestionPlan:
        if not fit.answerable(self.readouts):
            raise self._no_language_model(f"the classifier {fit}" if fit.question else "it")
        # A fit holds only for the words and the order that it was made with.
        shown = fit.question or self.readouts[fit.inputs[0]].arrange(question)
        seen, state = fit.was_made_from(state, shown), fit.as_trained(state)
        scope = fit.read_scope(self.readouts, shown, state)
        reading = fit.read(self.readouts, shown, state)
        encoder, places = self.readouts.encoder, places_in(shown, question)
        too_long = fit.is_too_long(state.text)
        illegible = bool(scope and encoder and not state.once(encoder.can_read))
        return QuestionPlan(question, reading, places, fit, seen, scope, illegible, too_long)

    def _no_language_model(self, what: str) -> ScorerError:
        served = ", ".join(map(str, self.answerable_fits))[:300] or "none"
        problem = (
            f"{what} needs a language model, and this scorer runs without one "
            f"(SCORER_MODEL=none); the classifiers that it serves are: {served}"
        )
        return ScorerError(Reason.UNKNOWN_MODEL, problem)

    def _answer(self, item: QuestionPlan, results: Results, temperature: float) -> Answer:
        scores = item.reading.values(results)
        own_temperature = self.temperatures.for_kind(item.question.kind)
        if item.fit:
            correction = item.fit.correction
            scores, own_temperature = correction.scores(scores), correction.temperature
        ordered = scores[item.places].tolist()
        probabilities = softmax(ordered, own_temperature, temperature)
        answer = Answer(probabilities, item.reading.label_mass(results))
        if not (fit := item.classifier):
            return answer
        outside = item.illegible or bool(
            fit.scope and item.scope and not fit.scope.holds(item.scope.values(results))
        )
        # The threshold was set at the fit's own temperature, whatever the request asks for.
        unsure = item.too_long or fit.is_unsure(Answer(softmax(ordered, own_temperature), 1))
        return replace(answer, needs_review=unsure or outside, out_of_scope=outside)
