"""The confidence above which answers may go unchecked. It must hold on new rows."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scorer_service.errors import SetupError
from scorer_service.judging.answers import Answer
from scorer_service.judging.questions import Kind
from scorer_service.quality.bounds import Counts, proves, proving_cuts
from scorer_service.quality.examples import Example

YES, NO = 0, 1  # Their places among a question's options.
# That any of a question's promises fails on new rows. No one promise takes over half of it, as
# the rows that set a threshold may also have chosen the method.
RISK = 0.1
# A precision that rests on fewer answers than this says little about more rows.
MIN_COVERED_ROWS = 10
GROWTHS = [1.1**step for step in range(1, 50)]


class Outcome(NamedTuple):
    example: Example
    answer: Answer

    @property
    def correct(self) -> bool:
        return self.answer.best == self.example.label


@dataclass(frozen=True)
class Aim:
    """What the answers that need no review must reach."""

    precision: float = 0.9  # For yes or no, on each side.
    recall: float | None = None  # For yes or no: the share of true yeses to catch or flag.
    within: int = 0  # For a scale: how many levels from its label an answer is still right.

    def __post_init__(self) -> None:
        if not 0 <= self.precision <= 1 or not 0 <= (self.recall or 0) <= 1:
            raise SetupError("precision and recall are shares from 0 to 1, such as 0.9")
        if not isinstance(self.within, int) or self.within < 0:
            raise SetupError("within is a whole number of levels, such as 1")

    def require_use(self, examples: Sequence[Example]) -> None:
        """So that nobody relies on a promise that no question got."""
        kinds = {example.question.kind for example in examples}
        if self.recall is not None and Kind.YES_NO not in kinds:
            raise SetupError("recall is for yes-or-no questions, and these rows have none")
        if self.within and Kind.SCORE not in kinds:
            raise SetupError("within is for scales, and these rows have none")

    def accepts(self, answered: int, example: Example) -> bool:
        levels = self.within if example.question.kind is Kind.SCORE else 0
        return abs(answered - example.label) <= levels


class Cuts(NamedTuple):
    """From the surest answers down: acting on those whose confidence is at least a threshold."""

    thresholds: NDArray[np.float64]  # With three decimals, so that they print exactly.
    rows: Counts
    errors: Counts


def cuts_of(outcomes: Sequence[Outcome], aim: Aim) -> Cuts:
    sureness = np.floor([answer.confidence * 1000 for _, answer in outcomes])
    wrong = [not aim.accepts(answer.best, example) for example, answer in outcomes]
    values, places = np.unique(-sureness, return_inverse=True)
    errors = np.bincount(places, wrong).astype(int)
    return Cuts(np.abs(values) / 1000, np.bincount(places).cumsum(), errors.cumsum())


class _Promise(NamedTuple):
    cuts: Cuts
    risk: float
    true_yeses: int | None = None  # If recall limits these answers, which are then noes.

    def threshold(self, aim: Aim, growth: float = 1) -> float | None:
        """With a `growth`, as if there were that many times the rows."""
        rows, errors, allowed = self.cuts.rows, self.cuts.errors, 1 - aim.precision
        passed = proving_cuts(*_grown(errors, rows, allowed, growth), allowed, self.risk)
        if self.true_yeses is not None and aim.recall is not None:
            yeses, missable = np.full_like(rows, self.true_yeses), 1 - aim.recall
            passed &= proves(*_grown(errors, yeses, missable, growth), missable, self.risk)
        if growth > 1:
            passed &= rows >= min(MIN_COVERED_ROWS, rows.max(initial=0))
        return float(self.cuts.thresholds[passed][-1]) if passed.any() else None


def _grown(errors: Counts, rows: Counts, allowed: float, growth: float) -> tuple[Counts, Counts]:
    """A few rows with no error do not promise none, so the rate is drawn to half the allowed."""
    rate = (errors + MIN_COVERED_ROWS * allowed / 2) / (rows + MIN_COVERED_ROWS)
    more = np.rint(rows * (growth - 1)).astype(int)
    return errors + np.rint(more * rate).astype(int), rows + more


def thresholds_for(outcomes: Sequence[Outcome], aim: Aim) -> list[float | None]:
    """The lowest that is proven, or None. Yes and no each get their own."""
    return [promise.threshold(aim) for promise in _promises(outcomes, aim)]


def growth_needed(outcomes: Sequence[Outcome], aim: Aim) -> float | None:
    """How many times these rows would prove every threshold, if the rest were answered as well."""
    promises = _promises(outcomes, aim)

    def suffices(growth: float) -> bool:
        return all(promise.threshold(aim, growth) is not None for promise in promises)

    place = bisect.bisect_left(GROWTHS, True, key=suffices)
    return GROWTHS[place] if place < len(GROWTHS) else None


def _promises(outcomes: Sequence[Outcome], aim: Aim) -> list[_Promise]:
    if outcomes[0].example.question.kind is not Kind.YES_NO:
        return [_Promise(cuts_of(outcomes, aim), RISK / 2)]
    yeses, noes = ([o for o in outcomes if o.answer.best == side] for side in (YES, NO))
    risk = RISK / (2 if aim.recall is None else 3)
    true_yeses = sum(example.label == YES for example, _ in outcomes)
    return [_Promise(cuts_of(yeses, aim), risk), _Promise(cuts_of(noes, aim), risk, true_yeses)]
