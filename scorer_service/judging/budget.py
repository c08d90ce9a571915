"""Counts a request's tokens while its prompts are built, and refuses it as early as possible."""

from collections.abc import Callable
from typing import NamedTuple

from scorer_service.engine.contract import Prompt
from scorer_service.errors import Reason, ScorerError
from scorer_service.intake.limits import MAX_DISTINCT_TOKENS
from scorer_service.judging.questions import Request

SCAN_ADVICE = "To read a longer state in parts, use scan (gRPC, /v1/classify, Scorer or batch)"


class TokenLimits(NamedTuple):
    sequence: int
    request: int


class Budget:
    def __init__(self, limits: TokenLimits, request: Request) -> None:
        self._sequence_limit = limits.sequence
        self._total_limit = min(limits.request, request.max_tokens or limits.request)
        if request.returns_prompts:  # The response holds the state once for each question.
            self._total_limit = min(self._total_limit, MAX_DISTINCT_TOKENS)
        self._advice = "Use a smaller part_tokens" if request.scan else SCAN_ADVICE
        self._total = self._distinct = 0
        self._counted: set[int] = set()  # By identity, as comparing states is slow.

    def too_long(self, field: str, at_least: int) -> ScorerError:
        problem = f"the limit for this model's context is {self._sequence_limit}"
        problem += f". {self._advice}" if field == "state" else ""
        return ScorerError(
            Reason.TOO_MANY_TOKENS, f"the text has at least {at_least} tokens; {problem}", field
        )

    def check_length(self, index: int, prompt: Prompt, state_alone: Callable[[], int]) -> None:
        """`state_alone` gives the length of a prompt with the state and no question."""
        tokens = prompt.length + max(map(len, prompt.labels), default=1) - 1
        if tokens > self._sequence_limit:
            of_state = state_alone() > self._sequence_limit
            advice = f". {self._advice}" if 2 * state_alone() > self._sequence_limit else ""
            raise ScorerError(
                Reason.TOO_MANY_TOKENS,
                f"the prompt for the question and the state has {tokens} tokens; "
                f"the limit for this model's context is {self._sequence_limit}{advice}",
                "state" if of_state else f"questions[{index}]",
            )

    def add(self, prompt: Prompt) -> None:
        self._total += prompt.length
        for part in (prompt.shared, prompt.own):
            self._distinct += 0 if id(part) in self._counted else len(part)
            self._counted.add(id(part))
        self.check_distinct(self._distinct)

    def check_distinct(self, at_least: int) -> None:
        if at_least > MAX_DISTINCT_TOKENS:
            raise ScorerError(
                Reason.TOO_MANY_TOKENS,
                f"the prompts have at least {at_least} tokens in all, the state counted once; "
                f"the limit is {MAX_DISTINCT_TOKENS}",
                "questions",
            )

    def check_total(self) -> None:
        if self._total > self._total_limit:
            raise ScorerError(
                Reason.TOO_MANY_TOKENS,
                f"the prompts have {self._total} tokens in all, the state counted once for each "
                f"question; the limit is {self._total_limit}",
                "questions",
            )
