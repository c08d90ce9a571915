"""From label scores to probabilities, and the figures derived from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Span(NamedTuple):
    """Characters of a text, or items of a list."""

    start: int
    stop: int
    field: str | None = None  # For an object: the value that it counts in, such as "post.body".


@dataclass(frozen=True)
class Answer:
    probabilities: tuple[float, ...]  # In the order of the question's options.
    label_mass: float
    # Only a classifier says these.
    needs_review: bool = False
    out_of_scope: bool = False
    span: Span | None = None  # Only a scan says this.

    @property
    def best(self) -> int:
        """The first of the likeliest options."""
        return self.probabilities.index(max(self.probabilities))

    @property
    def confidence(self) -> float:
        count = len(self.probabilities)
        if count == 1:
            return 1.0
        return _clamp((count * max(self.probabilities) - 1) / (count - 1), 1.0)

    @property
    def score(self) -> float:
        mean = math.fsum(index * p for index, p in enumerate(self.probabilities))
        return _clamp(mean, len(self.probabilities) - 1.0)


def softmax(scores: Sequence[float], *temperatures: float) -> tuple[float, ...]:
    peak = max(scores)
    gaps = [score - peak for score in scores]
    for temperature in temperatures:  # One by one, as their product could round to zero.
        gaps = [gap / temperature for gap in gaps]
    weights = [math.exp(gap) for gap in gaps]
    total = math.fsum(weights)
    return tuple(weight / total for weight in weights)


def label_mass(log_probs: Sequence[float]) -> float:
    return _clamp(math.fsum(math.exp(min(value, 0.0)) for value in log_probs), 1.0)


def _clamp(value: float, highest: float) -> float:
    """Rounding can step just outside a range that clients check with no tolerance."""
    return min(max(value, 0.0), highest)
