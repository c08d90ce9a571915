"""One question's answer for a whole state, from its answers for the parts."""

import math
from dataclasses import replace

import numpy as np

from scorer_service.judging.answers import Answer, softmax
from scorer_service.judging.questions import Kind

YES, NO = 0, 1
SMALLEST = 1e-300
# Each part is one more chance of a false alarm. The highest of n harmless log-odds grows as
# sqrt(ln n), so that much times a penalty is taken off. A fit's log-odds spread twice as widely.
UNFITTED_PENALTY, FITTED_PENALTY = 0.5, 1.0


class Combination:
    """It keeps one part for each option, however many there are."""

    def __init__(self, kind: Kind, fitted: bool) -> None:
        self._penalty = FITTED_PENALTY if fitted else UNFITTED_PENALTY
        self._kind, self.parts = kind, 0
        self._likeliest: dict[int, tuple[float, Answer]] = {}  # For each option, with its log-odds.
        self._sum = np.zeros(1)
        self._summed_odds = -math.inf  # Of a yes, as a logarithm.
        self._label_mass, self._outside = 0.0, 0

    def add(self, answer: Answer) -> None:
        self.parts += 1
        self._label_mass += answer.label_mass
        self._outside += answer.out_of_scope
        # A part that has nothing to do with a choice is unsure of it, and must count little.
        weight = answer.confidence**2 + 1e-9 if self._kind is Kind.CHOICE else 1
        self._sum = self._sum + weight * np.array(answer.probabilities)
        logs = np.log(np.maximum(answer.probabilities, SMALLEST))
        if self._kind is Kind.YES_NO:  # Probabilities near 1 are equal where their odds are not.
            logs -= logs[::-1].copy()
            self._summed_odds = np.logaddexp(self._summed_odds, logs[YES])
        for option, value in enumerate(logs.tolist()):
            if option not in self._likeliest or value > self._likeliest[option][0]:
                self._likeliest[option] = value, answer

    @property
    def overrules_a_yes(self) -> bool:
        """Whether a part alone is a yes, but too faint a one among so many."""
        return self._kind is Kind.YES_NO and self._likeliest[YES][0] >= 0 > self._scores()[YES]

    def result(self, temperature: float = 1) -> Answer:
        """With the span of the part that speaks most for it: for yes or no, always for a yes."""
        scores = self._scores()
        part = self._likeliest[YES if self._kind is Kind.YES_NO else int(np.argmax(scores))][1]
        if self.parts == 1 and temperature == 1:
            return part
        # In any long text a few parts are out of scope, which matters if the answer rests on one.
        rests_on_part = self._kind is not Kind.YES_NO or scores[YES] >= 0
        return replace(
            part,
            probabilities=softmax(scores, temperature),
            label_mass=min(self._label_mass / self.parts, 1),
            out_of_scope=2 * self._outside > self.parts or (rests_on_part and part.out_of_scope),
        )

    def _scores(self) -> list[float]:
        if self._kind is not Kind.YES_NO:
            return [math.log(max(share, SMALLEST)) for share in self._sum / np.sum(self._sum)]
        # Where many parts are a yes, the mean of the odds is the higher.
        corrected = self._likeliest[YES][0] - self._penalty * math.sqrt(math.log(self.parts))
        return [max(corrected, float(self._summed_odds) - math.log(self.parts)), 0]
