"""Answers a request part by part. It holds the prompts of only a few parts at a time."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from scorer_service.engine.contract import Trace
from scorer_service.errors import Reason, ScorerError
from scorer_service.fits.fit import Fit
from scorer_service.intake.limits import MIN_PART_TOKENS
from scorer_service.intake.turns import Steps
from scorer_service.judging.answers import Answer, Span
from scorer_service.judging.combining import Combination
from scorer_service.judging.parts import Count, PartSize, parts_of
from scorer_service.judging.questions import JsonText, Kind, Request
from scorer_service.judging.state_text import values_text, with_keys_in
from scorer_service.service.evaluator import Evaluator
from scorer_service.service.plan import Plan, QuestionPlan

PART_TOKENS = 96
# One harmless sentence beside a yes can turn it into a no. So for yes or no, only very short
# sentences are joined, and only a short line stays whole.
YES_NO_JOINED_TOKENS, YES_NO_PART_TOKENS = 16, 48
# So much work is planned and sent to the engine at once.
WAVE_TOKENS, WAVE_PROMPTS = 2048, 256

# A part's place, the indices of the questions that it is for, and their plan.
Planned = tuple[Span, list[int], Plan]


class _Cutting(NamedTuple):
    """Questions that agree on this are planned together, and so share their work."""

    size: PartSize
    key_order: tuple[str, ...] | None = None
    as_text: bool = False  # A classifier that was made from texts sees words, and no JSON.


class Scan:
    def __init__(self, evaluator: Evaluator, request: Request) -> None:
        self._evaluator = replace(evaluator)  # It keeps these fits, whatever goes live meanwhile.
        self._request = request
        self._blank: Plan
        self._sizes: dict[Count, PartSize] = {}

    def plan_in_steps(self) -> Steps[Plan]:
        """Each part is planned now for its cost, and again when its turn comes."""
        evaluator, request = self._evaluator, self._request
        self._blank = yield from evaluator.plan_in_steps(replace(request, state=""))
        limit = min(evaluator.limits.request, request.max_tokens or evaluator.limits.request)
        firsts, usage, work, largest = dict[int, QuestionPlan](), 0, 0, 0
        for planned in self._planned():
            if planned:
                _, asked, plan = planned
                firsts = dict(zip(asked, plan.questions, strict=True)) | firsts
                usage, work = usage + plan.input_tokens, work + plan.distinct_tokens
                largest = max(largest, plan.distinct_tokens)
            if usage > limit:
                problem = (
                    f"the parts' prompts have over {usage} tokens in all; the limit is {limit}. "
                    "Use fewer questions, or a larger part_tokens"
                )
                raise ScorerError(Reason.TOO_MANY_TOKENS, problem, "state")
            yield
        questions, at_once = [firsts[i] for i in sorted(firsts)], min(work, WAVE_TOKENS + largest)
        return Plan(questions, [], 1, usage, at_once, self._blank.question_tokens, self._score)

    async def _score(
        self, namespace: str, trace: Trace, advanced: Callable[[], None]
    ) -> list[Answer]:
        found = [Combination(q.question.kind, bool(q.classifier)) for q in self._blank.questions]
        misread = [False] * len(found)  # Whether a classifier could not take in some part.
        planned, was_bulk = self._planned(), trace.bulk
        while wave := await asyncio.to_thread(_next_wave, planned):
            # With more than one part, it yields to other requests as a stream's work does.
            trace.bulk = was_bulk or len(wave) > 1 or found[0].parts > 0
            plans = [plan for *_, plan in wave]
            answered = await self._evaluator.score_together(plans, namespace, trace)
            for (span, asked, plan), answers in zip(wave, answered, strict=True):
                for index, item, answer in zip(asked, plan.questions, answers, strict=True):
                    found[index].add(replace(answer, span=span))
                    misread[index] |= item.illegible or item.too_long
            advanced()
        return list(map(self._answer, self._blank.questions, found, misread))

    def _answer(self, item: QuestionPlan, found: Combination, misread: bool) -> Answer:
        answer = found.result(self._request.temperature)
        if not item.classifier or found.parts == 1:
            return answer
        unsure = item.classifier.is_unsure(found.result()) or found.overrules_a_yes
        return replace(answer, needs_review=unsure or misread or answer.out_of_scope)

    def _planned(self) -> Iterator[Planned | None]:
        """None is a step that is not yet a part."""
        request, groups = self._request, defaultdict[_Cutting, list[int]](list)
        for index, item in enumerate(self._blank.questions):
            groups[self._cutting(item)].append(index)
        for (size, key_order, as_text), asked in groups.items():
            questions = tuple(request.questions[index] for index in asked)
            ids = tuple(request.ids[index] for index in asked) if request.ids else ()
            whole = request.state if key_order is None else with_keys_in(key_order, request.state)
            for state, span in parts_of(whole, size):
                state = values_text(state) if as_text and state is not whole else state
                part = replace(request, state=state, questions=questions, ids=ids, temperature=1)
                try:
                    plan = yield from self._evaluator.plan_in_steps(part)
                except ScorerError as error:
                    error.renumber_questions(asked)
                    raise
                yield span, asked, plan

    def _cutting(self, item: QuestionPlan) -> _Cutting:
        size = self._size(fit := item.classifier, item.question.kind)
        if not fit or not isinstance(self._request.state, JsonText):
            return _Cutting(size)
        return _Cutting(size, fit.key_order, bool(fit.lengths and fit.lengths.plain))

    def _size(self, fit: Fit | None, kind: Kind) -> PartSize:
        if fit and fit.lengths and not self._request.part_tokens:
            return PartSize(len, fit.lengths.median, fit.lengths.long)
        count = self._model_tokens if not fit or fit.reads_language_model else self._encoder_tokens
        if count not in self._sizes:
            self._sizes[count] = self._size_in_context(count)
        if kind is not Kind.YES_NO or self._request.part_tokens:
            return self._sizes[count]
        most = min(self._sizes[count].most, YES_NO_PART_TOKENS)
        return PartSize(count, min(most, YES_NO_JOINED_TOKENS), most)

    def _size_in_context(self, count: Count) -> PartSize:
        prompts = (view.prompt for item in self._blank.questions for view in item.reading.views)
        taken = max((p.length + max(map(len, p.labels), default=1) for p in prompts), default=0)
        room = max(self._evaluator.limits.sequence - taken, MIN_PART_TOKENS)
        asked = self._request.part_tokens
        most = min(asked or PART_TOKENS, room)
        if most != asked and PartSize(count, most, most).of(self._request.state) > most:
            # JSON's punctuation and short fields can make a part several times as long.
            most = min(most, max(room // 4, MIN_PART_TOKENS))
        return PartSize(count, most, most)

    def _model_tokens(self, text: str) -> int:
        own = self._evaluator.readouts.own
        assert own
        return len(own.tokenizer.whole_texts([text])[0])

    def _encoder_tokens(self, text: str) -> int:
        encoder = self._evaluator.readouts.encoder
        assert encoder
        return len(encoder.tokenizer.encode(text, add_special_tokens=False))


def _next_wave(planned: Iterator[Planned | None]) -> list[Planned]:
    wave, tokens, prompts = [], 0, 0
    for one in filter(None, planned):
        wave.append(one)
        tokens, prompts = tokens + one[2].distinct_tokens, prompts + len(one[2].passes)
        if tokens >= WAVE_TOKENS or prompts >= WAVE_PROMPTS:
            break
    return wave
