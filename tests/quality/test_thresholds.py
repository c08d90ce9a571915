"""A threshold's promise, on simulated answers whose true precision is known."""

import numpy as np
import pytest

from scorer_service.errors import SetupError
from scorer_service.judging.questions import Kind
from scorer_service.quality.bounds import proving_cuts
from scorer_service.quality.metrics import measure
from scorer_service.quality.report import findings
from scorer_service.quality.thresholds import Aim, thresholds_for
from tests.quality.test_metrics import PET, YES_NO, outcomes, question

SPLITS = 100


def draw(rng, rows, share, separation):
    """Calibrated probabilities of the first option, and whether it is the label."""
    first = rng.random(rows) < share
    evidence = rng.normal(np.where(first, separation, -separation))
    return 1 / (1 + (1 - share) / share * np.exp(-2 * separation * evidence)), first


def as_outcomes(asked, chances, first):
    return outcomes(asked, *(((p, 1 - p), int(not f)) for p, f in zip(chances, first, strict=True)))


@pytest.mark.parametrize("rows", [100, 400])
def test_a_threshold_holds_on_new_rows_in_nine_splits_of_ten(rows):
    rng = np.random.default_rng(0)
    chances, first = draw(rng, 100_000, 0.5, 1)
    sureness, right = np.abs(2 * chances - 1), (chances > 0.5) == first
    found = [
        thresholds_for(as_outcomes(PET, *draw(rng, rows, 0.5, 1)), Aim())[0] for _ in range(SPLITS)
    ]
    precisions = [right[sureness >= least].mean() for least in found if least is not None]
    assert len(precisions) > SPLITS / 3  # It keeps its promise by more than never making one.
    assert sum(precision < 0.9 for precision in precisions) <= len(precisions) / 10


def test_each_side_and_the_recall_hold_where_yes_is_rare():
    rng, broken, made = np.random.default_rng(0), 0, 0
    chances, yes = draw(rng, 200_000, 0.15, 1.6)
    lead = 2 * chances - 1
    for _ in range(SPLITS):
        found = as_outcomes(YES_NO, *draw(rng, 500, 0.15, 1.6))
        for_yes, for_no = (2 if t is None else t for t in thresholds_for(found, Aim(recall=0.9)))
        yeses, noes = yes[lead >= for_yes], yes[-lead >= for_no]
        made += len(yeses) > 0 and len(noes) > 0
        wrong = (~yeses).sum() > 0.1 * len(yeses) or noes.sum() > 0.1 * len(noes)
        broken += wrong or noes.sum() > 0.1 * yes.sum()
    assert (made > SPLITS / 3, broken <= SPLITS / 10) == (True, True)


def test_trying_many_cuts_gives_luck_no_more_chances():
    rng, rows = np.random.default_rng(1), np.arange(1, 301)
    runs = (np.cumsum(rng.random(300) < 0.101) for _ in range(300))
    assert sum(proving_cuts(errors, rows, 0.1, 0.05).any() for errors in runs) <= 300 * 0.075


def test_accurate_noes_do_not_vouch_for_the_yeses():
    rows = [((0.05, 0.95), 1)] * 150 + [((0.95, 0.05), 0)] * 40 + [((0.95, 0.05), 1)] * 10
    metrics = measure(outcomes(YES_NO, *rows), Aim())
    assert (metrics.accuracy, metrics.routing) == (0.95, None)
    assert [side.threshold for side in metrics.sides] == [None, 0.899]
    assert "Every yes needs review" in findings(metrics)[0]


def test_recall_flags_the_noes_that_hide_true_cases():
    rows = [((0.0, 1.0), 1)] * 300 + [((0.25, 0.75), 1)] * 90 + [((0.25, 0.75), 0)] * 10
    rows = outcomes(YES_NO, *rows, *[((1.0, 0.0), 0)] * 40)
    plain, careful = measure(rows, Aim()), measure(rows, Aim(recall=0.9))
    assert (plain.sides[1].threshold, plain.caught_or_flagged) == (0.5, 0.8)
    assert (careful.sides[1].threshold, careful.caught_or_flagged) == (1, 1)


def test_too_few_labels_are_told_how_many_would_do():
    def measured(rows):
        return measure(outcomes(PET, *[((0.9, 0.1), 0), ((0.1, 0.9), 1)] * (rows // 2)), Aim())

    few = measured(20)
    assert (few.routing, 29 <= few.rows_needed <= 60) == (None, True)
    assert f"About {few.rows_needed} labels" in " ".join(findings(few))
    assert measured(few.rows_needed).routing.coverage == 1


def test_within_counts_a_neighbouring_level_as_right():
    scale = question(Kind.SCORE, *"abcde")
    peaks = np.eye(5) * 0.5 + 0.1
    rows = [(tuple(peaks[abs(level - miss)]), level) for level in range(5) for miss in (0, 1)] * 10
    exact, near = (measure(outcomes(scale, *rows), Aim(within=n)) for n in (0, 1))
    assert (exact.routing, near.routing.coverage, near.accuracy) == (None, 1, 0.5)
    assert near.rank_correlation > 0.85


@pytest.mark.parametrize("aim", [{"recall": 0.9}, {"within": 1}, {"precision": 90}])
def test_an_aim_that_no_question_can_use_is_refused(aim):
    with pytest.raises(SetupError, match=next(iter(aim))):
        Aim(**aim).require_use([outcomes(PET, ((1, 0), 0))[0].example])
