"""What every engine takes and returns."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

TokenIds = tuple[int, ...]
Vector = NDArray[np.float32]


class Tap(NamedTuple):
    """The mean hidden state over a span of a prompt's own tokens."""

    layer: int  # From 1. The last layer's output has passed the model's final norm.
    start: int
    stop: int


@dataclass(frozen=True)
class TunedWeights:
    """What fine-tuning changed in an encoder."""

    digest: str
    read: Callable[[], bytes] = field(compare=False, repr=False)  # As a safetensors file.


@dataclass(frozen=True)
class Prompt:
    # The leading tokens that other prompts may repeat. Only these are cached. A request's prompts
    # hold one tuple between them, so that a long state is neither copied nor compared for each.
    shared: TokenIds
    own: TokenIds
    labels: tuple[TokenIds, ...]  # With none, the pass stops at the deepest tap.
    taps: tuple[Tap, ...] = ()
    public: int = 0  # So many of the shared tokens hold no user's text, and serve every namespace.
    tuned: TunedWeights | None = field(default=None, repr=False)  # For an encoder to run it with.

    @property
    def token_ids(self) -> TokenIds:
        return self.shared + self.own

    @property
    def length(self) -> int:
        return len(self.shared) + len(self.own)


@dataclass(frozen=True)
class PromptResult:
    # For each label, the joint log-probability of its tokens over the whole vocabulary.
    log_probs: tuple[float, ...]
    pooled: tuple[Vector, ...] = ()  # One for each tap.


class Batch(NamedTuple):
    tokens: int
    requests: int


@dataclass
class Trace:
    """What a request cost. The engine fills it in as it goes, so it holds after a failure too."""

    request_id: str = "-"
    bulk: bool = False  # Set by the caller: it yields to requests that are not.
    queue_s: float = 0
    compute_s: float = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    cache_hit: bool = False  # All shared tokens of the first prompt were cached.
    # Each forward pass stands in the trace of just one of its requests.
    batches_led: list[Batch] = field(default_factory=list)


class Engine(Protocol):
    layers: int  # How many can be tapped. None can where the hidden states are out of reach.

    async def score(
        self, prompts: Sequence[Prompt], namespace: str, trace: Trace | None = None
    ) -> list[PromptResult]:
        """Return a result for each prompt, or raise ScorerError.

        Work is shared and cached only within a namespace. Cancelling the call stops its work.
        """

    async def aclose(self) -> None: ...


class Lesson(NamedTuple):
    """What an encoder is fine-tuned on."""

    texts: Sequence[Sequence[Prompt]]  # Each text's windows.
    options: Sequence[Prompt]
    targets: NDArray[np.floating[Any]]  # [texts, options]: probabilities.


class Tuner(Protocol):
    def steps(self, lesson: Lesson) -> int: ...

    async def tune(self, lesson: Lesson, advance: Callable[[int], None]) -> TunedWeights:
        """Seeded. It raises MemoryError if the device is full, and stops if it is cancelled."""


@functools.lru_cache(256)
def label_branches(labels: tuple[TokenIds, ...]) -> Mapping[TokenIds, list[int]]:
    """Map each distinct label prefix, shorter ones first, to the tokens that can follow it."""
    branches: dict[TokenIds, list[int]] = {(): []}
    for label in labels:
        for length, token in enumerate(label):
            following = branches.setdefault(label[:length], [])
            if token not in following:
                following.append(token)
    return branches


def common_length(left: Sequence[object], right: Sequence[object]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, left, right))
    return next(differences, min(len(left), len(right)))
