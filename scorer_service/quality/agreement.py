"""How sure a student must be, so that enough of all rows get the model's answer.

The student is fixed first. Then the model answers a random sample of the open rows: the check.
Rows that the model answers agree, so the student may differ on a budget of rows. With its
disagreements sorted by sureness, the cut lies just above the (k + 1)th that the check found. That
overspends only if the check drew at most k of the first budget + k + 1, and this chance is
hypergeometric whatever the texts are, copies and sorted files included.
"""

import bisect
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scorer_service.judging.reading import Floats
from scorer_service.quality.student import Guesses

Answers = NDArray[np.int16]  # The model's option for each row, or one of these:
OPEN, FAILED = -1, -2

RISK = 0.05  # That the promise fails for any of a run's questions.
# Guards, which only ever give more rows to the model, and so cost no risk.
MOST_LOST = 1 / 3  # Of one option's rows.
LEAST_RIGHT = 0.75  # Of the student's own rows. Below that, the budget would pay for guesses.
# A check must expect to draw so many of a budget's rows before it can allow a few.
DRAWN_OF_BUDGET = 10
LARGEST_CHECK = 0.6
CHECK_SCALE = 7  # Found on replayed answers. The best size has a broad optimum.
LIKELY_USE = 0.7  # Of a budget. The rest is the margin that a proof needs.
COUNTING_RISK = 0.2  # The part of a side's risk that goes to counting its rows.


@dataclass(frozen=True)
class Promise:
    agreement: float
    options: int
    by_side: bool  # It holds among the model's yeses and among its noes apart.

    def check_size(self, known: Answers, open_rows: int, sample: Answers) -> int:
        """A larger check takes rows from the student, and a smaller one wastes its budget."""
        slack = 1 - self.agreement
        size = (CHECK_SCALE * open_rows * math.sqrt(slack)) ** (2 / 3)
        rows = float(len(known) + open_rows)
        if self.by_side:
            rows = (self.counts(known) + open_rows * self.counts(sample) / len(sample)).min()
        size = max(size, DRAWN_OF_BUDGET * open_rows / max(slack * rows, 1))
        return math.ceil(min(size, LARGEST_CHECK * open_rows))

    def likely_cuts(self, guesses: Guesses, sample: Answers) -> Floats:
        """What a check may prove, judging by a random sample. For planning only."""
        counts = self.counts(sample)
        rows = counts if self.by_side else counts.sum(keepdims=True)
        budgets = LIKELY_USE * (1 - self.agreement) * rows
        return self._cuts(guesses, sample, list(map(int, budgets)), counts * MOST_LOST + 2)

    def proven_cuts(
        self, guesses: Guesses, check: Answers, known: Answers, open_rows: int, risk: float
    ) -> Floats:
        """For each option, the sureness above which the student may give it.

        `known` are the model's answers from before the check, and `open_rows` includes the check.
        """
        drawn = len(check)
        if self.by_side:
            risk, counting = risk / 2 * (1 - COUNTING_RISK), risk / 2 * COUNTING_RISK
            rows = [
                before + fewest_rows(found, drawn, open_rows, counting)
                for before, found in zip(self.counts(known), self.counts(check), strict=True)
            ]
        else:
            rows = [len(known) + open_rows]
        budgets = [math.floor((1 - self.agreement) * count) for count in rows]
        allowed = [allowed_in_check(budget, drawn, open_rows, risk) for budget in budgets]
        unchecked_for_each = max(open_rows - drawn, 1) / drawn
        losses = MOST_LOST * self.likely_counts(check, known, open_rows) / unchecked_for_each
        return self._cuts(guesses, check, allowed, losses)

    def likely_counts(self, check: Answers, known: Answers, open_rows: int) -> Floats:
        """How many of all rows the model would give to each option."""
        return np.asarray(self.counts(known) + self.counts(check) * open_rows / len(check))

    def counts(self, answers: Answers) -> NDArray[np.int64]:
        return np.bincount(answers[answers >= 0], minlength=self.options)

    def _cuts(
        self, guesses: Guesses, answers: Answers, allowed: list[int], losses: Floats
    ) -> Floats:
        sureness, wrong = guesses.sureness, guesses.options != answers
        if self.by_side:  # A wrong yes is lost to the noes.
            sides = [wrong & (guesses.options == side) for side in (0, 1)]
            cuts = [_cut(sureness[sides[side]], allowed[1 - side]) for side in (0, 1)]
        else:
            lost = (_cut(sureness[wrong & (answers == o)], int(n)) for o, n in enumerate(losses))
            cuts = [max(_cut(sureness[wrong], allowed[0]), *lost)] * self.options
        order = np.argsort(-sureness, kind="stable")
        order = order[is_taken(guesses, np.array(cuts))[order]]
        right = np.cumsum(~wrong[order]) / np.arange(1, len(order) + 1)
        good = np.flatnonzero(right >= min(LEAST_RIGHT, self.agreement))
        if (kept := good[-1] + 1 if len(good) else 0) < len(order):
            return np.asarray(np.maximum(cuts, sureness[order[kept]]), float)
        return np.array(cuts)


def is_taken(guesses: Guesses, cuts: Floats) -> NDArray[np.bool_]:
    """Strictly above, as the copies of a wrong row tie with it."""
    return np.asarray(guesses.sureness > cuts[guesses.options])


def allowed_in_check(budget: int, drawn: int, rows: int, risk: float) -> int:
    """The most disagreements that prove at most `budget` in the rows not drawn. -1 if none do."""
    from scipy.stats import hypergeom  # Slow to import, and a run without a student needs none.

    def is_too_many(found: int) -> bool:
        wrong = budget + found + 1
        return wrong <= rows and bool(hypergeom.cdf(found, rows, wrong, drawn) > risk)

    return next((found for found in range(drawn + 1) if is_too_many(found)), drawn + 1) - 1


def fewest_rows(found: int, drawn: int, rows: int, risk: float) -> int:
    """A lower bound on the rows of a kind, of which a random draw found so many."""
    from scipy.stats import hypergeom

    def is_possible(count: int) -> bool:
        return bool(hypergeom.sf(found - 1, rows, count, drawn) > risk)

    return bisect.bisect_left(range(rows), True, key=is_possible)


def _cut(wrong: NDArray[np.float32], allowed: int) -> float:
    if allowed < 0:
        return math.inf
    return float(np.sort(wrong)[-allowed - 1]) if allowed < len(wrong) else -math.inf
