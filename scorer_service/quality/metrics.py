"""How good a set of answers is."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean, mean

from pydantic import BaseModel

from scorer_service.judging.questions import Kind
from scorer_service.quality.copies import find_copies
from scorer_service.quality.examples import option_names
from scorer_service.quality.thresholds import (
    MIN_COVERED_ROWS,
    NO,
    YES,
    Aim,
    Outcome,
    cuts_of,
    growth_needed,
    thresholds_for,
)

CALIBRATION_BINS = 10
SMALLEST_PROBABILITY = 1e-12
LISTED_CONFUSIONS = 5
SHOWN_CHARS = 200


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


class Side(BaseModel):
    """The yeses or the noes that need no review."""

    answer: str
    threshold: float | None  # With none, all of them need review.
    rows: int
    precision: float | None
    recall: float | None  # Their right ones, as a share of the rows with that label.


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
    place: str  # In words, with the file's name.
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
    rank_correlation: float | None  # Spearman's, of a scale's scores with their labels.
    within: int
    accuracy_within: float  # Counting an answer up to `within` levels off as right.
    label_mass: float
    confusions: list[Confusion]
    options: list[OptionFigures]
    wrong_rows: list[WrongRow]  # The surest first.
    wanted_precision: float
    wanted_recall: float | None
    routing: Routing | None  # For yes or no, at the stricter threshold of the two sides.
    sides: list[Side]  # Empty unless it asks yes or no.
    caught_or_flagged: float | None  # The share of true yeses.
    rows_needed: int | None  # About how many labels would give a threshold that is missing.
    reliability: list[Bin]
    coverage: list[Cut]


def measure(outcomes: Sequence[Outcome], aim: Aim) -> Metrics:
    kind, rows = outcomes[0].example.question.kind, len(outcomes)
    right = sum(outcome.correct for outcome in outcomes)
    pairs = Counter(_names(outcome) for outcome in outcomes)
    majority = Counter(expected for expected, _ in pairs.elements()).most_common(1)[0][1] / rows
    bins, cuts = _reliability(outcomes), _cuts(outcomes, aim)
    wrong = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]]
    accepted = sum(aim.accepts(answer.best, example) for example, answer in outcomes)
    guessing = _guessing(outcomes, majority, aim)
    better = _interval(accepted, rows)[0] > guessing
    too_few = rows < MIN_COVERED_ROWS or (not better and guessing < accepted / rows)
    # A bound takes its rows for independent, which near copies are not.
    distinct = [outcomes[row] for row in find_copies([e.state for e, _ in outcomes]).distinct]
    # A guesser can reach any precision, on a common label or on a lucky run of rows.
    thresholds = [found if better else None for found in thresholds_for(distinct, aim)]
    growth = growth_needed(distinct, aim) if None in thresholds and (better or too_few) else None
    is_yes_no = kind is Kind.YES_NO
    return Metrics(
        type=kind,
        instructions=outcomes[0].example.question.instructions,
        rows=rows,
        accuracy=right / rows,
        accuracy_interval=_interval(right, rows),
        majority_rate=majority,
        better_than_guessing=better,
        too_few_rows=too_few,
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
        rank_correlation=_rank_correlation(outcomes) if kind is Kind.SCORE else None,
        within=aim.within if kind is Kind.SCORE else 0,
        accuracy_within=accepted / rows,
        label_mass=fmean(answer.label_mass for _, answer in outcomes),
        confusions=[
            Confusion(expected=expected, answered=answered, rows=count)
            for (expected, answered), count in wrong[:LISTED_CONFUSIONS]
        ],
        options=_by_option(outcomes, pairs),
        wrong_rows=_wrong_rows(outcomes),
        wanted_precision=aim.precision,
        wanted_recall=aim.recall if is_yes_no else None,
        routing=_routing(outcomes, cuts, thresholds),
        sides=[_side(outcomes, *pair) for pair in enumerate(thresholds)] if is_yes_no else [],
        caught_or_flagged=_caught_or_flagged(outcomes, thresholds[NO]) if is_yes_no else None,
        rows_needed=math.ceil(rows * growth / 10) * 10 if growth else None,
        reliability=bins,
        coverage=cuts[:: -math.ceil(len(cuts) / 100)][::-1],
    )


def _guessing(outcomes: Sequence[Outcome], majority: float, aim: Aim) -> float:
    """The share that the best fixed answer gets right."""
    # A few rows of one label say little about the share of the commonest, but not less than this.
    chance = mean(1 / len(example.question.options) for example, _ in outcomes)
    first = outcomes[0].example.question
    levels = range(len(first.options) if first.kind is Kind.SCORE else 0)
    near = [fmean(aim.accepts(level, example) for example, _ in outcomes) for level in levels]
    return max(majority, chance, *near)


def _rank_correlation(outcomes: Sequence[Outcome]) -> float | None:
    from scipy.stats import spearmanr  # It takes a second, which other questions need not wait.

    scores, labels = [a.score for _, a in outcomes], [e.label for e, _ in outcomes]
    varied = len(set(scores)) > 1 and len(set(labels)) > 1
    return float(spearmanr(scores, labels).statistic) if varied else None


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
            place=outcome.example.place,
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


def _cuts(outcomes: Sequence[Outcome], aim: Aim) -> list[Cut]:
    return [
        Cut(threshold=least, rows=rows, coverage=rows / len(outcomes), precision=1 - errors / rows)
        for least, rows, errors in zip(*cuts_of(outcomes, aim), strict=True)
    ]


def _routing(
    outcomes: Sequence[Outcome], cuts: list[Cut], thresholds: list[float | None]
) -> Routing | None:
    if None in thresholds:
        return None
    strictest = max(filter(None, thresholds), default=0)
    cut = next(cut for cut in cuts if cut.threshold == strictest)
    interval = _interval(round(cut.precision * cut.rows), cut.rows)
    count, *others = {len(example.question.options) for example, _ in outcomes}
    highest = None if others else (1 + (count - 1) * cut.threshold) / count
    return Routing(**cut.model_dump(), precision_interval=interval, probability=highest)


def _is_unflagged(outcome: Outcome, side: int, threshold: float | None) -> bool:
    answer = outcome.answer
    return answer.best == side and threshold is not None and answer.confidence >= threshold


def _side(outcomes: Sequence[Outcome], side: int, threshold: float | None) -> Side:
    hits = [outcome.correct for outcome in outcomes if _is_unflagged(outcome, side, threshold)]
    labelled = sum(example.label == side for example, _ in outcomes)
    return Side(
        answer=option_names(outcomes[0].example.question)[side],
        threshold=threshold,
        rows=len(hits),
        precision=fmean(hits) if hits else None,
        recall=sum(hits) / labelled if labelled else None,
    )


def _caught_or_flagged(outcomes: Sequence[Outcome], for_no: float | None) -> float | None:
    kept = [not _is_unflagged(o, NO, for_no) for o in outcomes if o.example.label == YES]
    return fmean(kept) if kept else None
