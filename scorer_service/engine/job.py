"""One request inside an engine: the positions to look up, and the values found so far."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from scorer_service.engine.contract import (
    Prompt,
    PromptResult,
    Tap,
    TokenIds,
    Trace,
    Vector,
    label_branches,
)


@dataclass(eq=False)
class Lookup:
    """The next-token distribution after a prompt and a label prefix."""

    next_tokens: list[int]
    taps: list[Tap]  # Their spans count from the start of the prompt.
    log_probs: dict[int, float] = field(default_factory=dict)
    pooled: dict[Tap, Vector] = field(default_factory=dict)  # Summed over the chunks so far.


class Job:
    def __init__(
        self, prompts: Sequence[Prompt], namespace: str, trace: Trace | None = None
    ) -> None:
        self.prompts = prompts
        self.namespace = namespace
        self.trace = trace or Trace()
        self.lookups = [_lookups_for(prompt) for prompt in prompts]
        self.waiting_since = time.monotonic()  # Its arrival, or its last chunk.

    def results(self) -> list[PromptResult]:
        return [
            PromptResult(
                tuple(_joint(label, lookups) for label in prompt.labels),
                tuple(lookups[()].pooled[tap] for tap in lookups[()].taps),
            )
            for prompt, lookups in zip(self.prompts, self.lookups, strict=True)
        ]


def _lookups_for(prompt: Prompt) -> dict[TokenIds, Lookup]:
    shared = len(prompt.shared)
    taps = [Tap(layer, shared + start, shared + stop) for layer, start, stop in prompt.taps]
    return {
        prefix: Lookup(next_tokens, [] if prefix else taps)
        for prefix, next_tokens in label_branches(prompt.labels).items()
    }


def _joint(label: TokenIds, lookups: dict[TokenIds, Lookup]) -> float:
    return sum(lookups[label[:length]].log_probs[token] for length, token in enumerate(label))
