"""How good a set of answers is."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean, mean
from typing import NamedTuple

from pydantic import BaseModel

from scorer_service.judging.answers import Answer
from scorer_service.judging.questions import Kind
from scorer_service.quality.examples import Example, option_names

CALIBRATION_BINS = 10
# A precision that rests on fewer answers than this is luck.
MIN_COVERED_ROWS = 10
SMALLEST_PROBABILITY = 1e-12
LISTED_CONFUSIONS = 5
SHOWN_CHARS = 200


class Outcome(NamedTuple):
    example: Example
    answer: Answer

    @property
    def correct(self) -> bool:
        return self.answer.best == self.example.label


class Bin(BaseModel):
    rows: int
    probability: float
    accuracy: float


class Cut(BaseModel):
    """Acting on the answers whose confidence is at least the threshold."""

    threshold: float
    rows: int
    coverage: float
    precision: float


class Routing(Cut):
    precision_interval: tuple[float, float]
    probability: float | None  # The threshold as a highest probability, if that is one number.


class Confusion(BaseModel):
    expected: str
    answered: str
    rows: int


class OptionFigures(BaseModel):
    option: str
    rows: int  # With this label.
    precision: float | None  # None if it was never answered.
    recall: float | None


class WrongRow(BaseModel):
    line: int
    expected: str
    answered: str
    confidence: float
    text: str  # Its beginning.


class Metrics(BaseModel):
    type: Kind
    instructions: str  # Of the first row, where they differ.
    rows: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    majority_rate: float
    better_than_guessing: bool
    too_few_rows: bool  # To tell whether it is better than guessing, or to set a threshold.
    nll: float
    brier: float
    calibration_error: float
    score_mae: float | None
    label_mass: float
    confusions: list[Confusion]
    options: list[OptionFigures]
    wrong_rows: list[WrongRow]  # The surest first.
    wanted_precision: float
    routing: Routing | None
    reliability: list[Bin]
    coverage: list[Cut]


def measure(outcomes: Sequence[Outcome], wanted_precision: float) -> Metrics:
    kind, rows = outcomes[0].example.question.kind, len(outcomes)
    right = sum(outcome.correct for outcome in outcomes)
    pairs = Counter(_names(outcome) for outcome in outcomes)
    majority = Counter(expected for expected, _ in pairs.elements()).most_common(1)[0][1] / rows
    # A few rows of one label say little about the share of the commonest, but not less than this.
    chance = mean(1 / len(example.question.options) for example, _ in outcomes)
    interval, bins, cuts = _interval(right, rows), _reliability(outcomes), _cuts(outcomes)
    wrong = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]]
    guessing = max(majority, chance)
    better = interval[0] > guessing
    option_counts = {len(example.question.options) for example, _ in outcomes}
    return Metrics(
        type=kind,
        instructions=outcomes[0].example.question.instructions,
        rows=rows,
        accuracy=right / rows,
        accuracy_interval=interval,
        majority_rate=majority,
        better_than_guessing=better,
        too_few_rows=rows < MIN_COVERED_ROWS or interval[0] <= guessing < right / rows,
        nll=fmean(
            -math.log(max(answer.probabilities[example.label], SMALLEST_PROBABILITY))
            for example, answer in outcomes
        ),
        brier=fmean(
            sum((p - (index == example.label)) ** 2 for index, p in enumerate(answer.probabilities))
            for example, answer in outcomes
        ),
        calibration_error=sum(b.rows * abs(b.probability - b.accuracy) for b in bins) / rows,
        score_mae=fmean(abs(answer.score - example.label) for example, answer in outcomes)
        if kind is Kind.SCORE
        else None,
        label_mass=fmean(answer.label_mass for _, answer in outcomes),
        confusions=[
            Confusion(expected=expected, answered=answered, rows=count)
            for (expected, answered), count in wrong[:LISTED_CONFUSIONS]
        ],
        options=_by_option(outcomes, pairs),
        wrong_rows=_wrong_rows(outcomes),
        wanted_precision=wanted_precision,
        # A guesser can reach any precision, on a common label or on a lucky run of rows.
        routing=_routing(cuts, wanted_precision, option_counts) if better else None,
        reliability=bins,
        coverage=cuts[:: -math.ceil(len(cuts) / 100)][::-1],
    )


def _names(outcome: Outcome) -> tuple[str, str]:
    names = option_names(outcome.example.question)
    return names[outcome.example.label], names[outcome.answer.best]


def _by_option(outcomes: Sequence[Outcome], pairs: Counter[tuple[str, str]]) -> list[OptionFigures]:
    expected, answered = (Counter(names) for names in zip(*pairs.elements(), strict=True))
    listed = dict.fromkeys([*option_names(outcomes[0].example.question), *expected, *answered])
    return [
        OptionFigures(
            option=name,
            rows=expected[name],
            precision=pairs[name, name] / answered[name] if answered[name] else None,
            recall=pairs[name, name] / expected[name] if expected[name] else None,
        )
        for name in listed
    ]


def _wrong_rows(outcomes: Sequence[Outcome]) -> list[WrongRow]:
    return [
        WrongRow(
            line=outcome.example.line,
            expected=(names := _names(outcome))[0],
            answered=names[1],
            confidence=outcome.answer.confidence,
            text=outcome.example.state[:SHOWN_CHARS],
        )
        for outcome in sorted(outcomes, key=lambda outcome: -outcome.answer.confidence)
        if not outcome.correct
    ]


def _interval(right: int, rows: int) -> tuple[float, float]:
    """Wilson's, at 95%."""
    z = NormalDist().inv_cdf(0.975)  # scipy.stats has this, but takes a second to import.
    middle, half = right + z**2 / 2, z * math.sqrt(right * (rows - right) / rows + z**2 / 4)
    return max((middle - half) / (rows + z**2), 0), min((middle + half) / (rows + z**2), 1)


def _reliability(outcomes: Sequence[Outcome]) -> list[Bin]:
    """Equal-width bins of the highest probability."""
    points = sorted((max(outcome.answer.probabilities), outcome.correct) for outcome in outcomes)
    bins = []
    for _, members in itertools.groupby(
        points, key=lambda point: min(int(point[0] * CALIBRATION_BINS), CALIBRATION_BINS - 1)
    ):
        tops, hits = zip(*members, strict=True)
        bins.append(Bin(rows=len(tops), probability=fmean(tops), accuracy=fmean(hits)))
    return bins


def _cuts(outcomes: Sequence[Outcome]) -> list[Cut]:
    """From the surest answers down. Thresholds have three decimals, so they print exactly."""
    points = sorted(
        ((math.floor(o.answer.confidence * 1000) / 1000, o.correct) for o in outcomes), reverse=True
    )
    cuts, rows, right = [], 0, 0
    for threshold, members in itertools.groupby(points, key=lambda point: point[0]):
        hits = [correct for _, correct in members]
        rows, right = rows + len(hits), right + sum(hits)
        coverage = rows / len(outcomes)
        cuts.append(Cut(threshold=threshold, rows=rows, coverage=coverage, precision=right / rows))
    return cuts


def _routing(cuts: list[Cut], wanted: float, option_counts: set[int]) -> Routing | None:
    for cut in reversed(cuts):
        if cut.precision >= wanted and cut.rows >= MIN_COVERED_ROWS:
            interval = _interval(round(cut.precision * cut.rows), cut.rows)
            count, *others = option_counts
            highest = None if others else (1 + (count - 1) * cut.threshold) / count
            return Routing(**cut.model_dump(), precision_interval=interval, probability=highest)
    return None
