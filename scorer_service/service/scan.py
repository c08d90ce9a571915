"""Answers a request part by part. It holds the prompts of only a few parts at a time."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from scorer_service.engine.contract import Trace
from scorer_service.errors import Reason, ScorerError
from scorer_service.fits.fit import Fit
from scorer_service.intake.turns import Steps
from scorer_service.judging.answers import Answer, Span
from scorer_service.judging.combining import Combination
from scorer_service.judging.parts import PartSize, parts_of
from scorer_service.judging.questions import Request
from scorer_service.judging.state_text import values_text
from scorer_service.service.evaluator import Evaluator
from scorer_service.service.plan import Plan, QuestionPlan

PART_TOKENS = 96
# So much work is planned and sent to the engine at once.
WAVE_TOKENS, WAVE_PROMPTS = 2048, 256

# A part's place, the indices of the questions that it is for, and their plan.
Planned = tuple[Span, list[int], Plan]


class Scan:
    def __init__(self, evaluator: Evaluator, request: Request) -> None:
        self._evaluator = replace(evaluator)  # It keeps these fits, whatever goes live meanwhile.
        self._request = request
        self._blank: Plan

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
        found = [Combination(item.question.kind) for item in self._blank.questions]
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
        """Questions with the same size of part are planned together, and so share their work.

        None is a step that is not yet a part.
        """
        request, groups = self._request, defaultdict[tuple[PartSize, bool], list[int]](list)
        for index, item in enumerate(self._blank.questions):
            fit = item.classifier
            groups[self._size(fit), bool(fit and fit.lengths and fit.lengths.plain)].append(index)
        for (size, as_text), asked in groups.items():
            questions = tuple(request.questions[index] for index in asked)
            ids = tuple(request.ids[index] for index in asked) if request.ids else ()
            for state, span in parts_of(request.state, size):
                # A classifier that was made from texts is shown a chat's words, and not its JSON.
                state = values_text(state) if as_text and state is not request.state else state
                part = replace(request, state=state, questions=questions, ids=ids, temperature=1)
                with _numbered_as_sent(asked):
                    plan = yield from self._evaluator.plan_in_steps(part)
                yield span, asked, plan

    def _size(self, fit: Fit | None) -> PartSize:
        tokens = self._request.part_tokens
        if fit and fit.lengths and not tokens:
            return PartSize(len, fit.lengths.median, fit.lengths.long)
        count = self._model_tokens if not fit or fit.reads_language_model else self._encoder_tokens
        return PartSize(count, tokens or PART_TOKENS, tokens or PART_TOKENS)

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


@contextlib.contextmanager
def _numbered_as_sent(asked: list[int]) -> Iterator[None]:
    try:
        yield
    except ScorerError as error:
        error.problems = [
            problem._replace(path=("questions", asked[int(path[1])], *path[2:]))
            if (path := problem.path)[:1] == ("questions",) and path[1:]
            else problem
            for problem in error.problems
        ]
        raise
