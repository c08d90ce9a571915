import math

import pytest
from scipy.stats import binomtest

from scorer_service.judging.answers import Answer
from scorer_service.judging.questions import Kind, Option, Question
from scorer_service.quality.examples import Example, report_groups
from scorer_service.quality.metrics import _interval, measure
from scorer_service.quality.report import Report, findings, to_html
from scorer_service.quality.thresholds import Aim, Outcome


def question(kind, *options, instructions=""):
    named = [Option("", text) if kind is Kind.SCORE else Option(text, "") for text in options]
    return Question(kind, instructions, tuple(named))


PET = question(Kind.CHOICE, "cat", "<b>dog</b>")
SIZE = question(Kind.SCORE, "Small", "Large")
YES_NO = question(Kind.YES_NO, "Yes", "No")


def outcomes(asked, *rows):
    return [Outcome(Example(1, "q", "", asked, label), Answer(p, 0.5)) for p, label in rows]


def test_figures_worked_out_by_hand():
    sure, unsure = ((0.95, 0.05), 0), ((0.35, 0.65), 1)
    metrics = measure(outcomes(PET, *[sure] * 12, *[unsure] * 4, *[(unsure[0], 0)] * 4), Aim())
    assert (metrics.accuracy, metrics.majority_rate, metrics.label_mass) == (0.8, 0.8, 0.5)
    assert metrics.accuracy_interval == pytest.approx((0.584, 0.919), abs=1e-3)
    logs = 12 * math.log(0.95) + 4 * math.log(0.65) + 4 * math.log(0.35)
    assert metrics.nll == pytest.approx(-logs / 20)
    assert metrics.brier == pytest.approx((12 * 0.005 + 4 * 0.245 + 4 * 0.845) / 20)
    assert metrics.calibration_error == pytest.approx((12 * 0.05 + 8 * 0.15) / 20)
    assert [(c.expected, c.rows) for c in metrics.confusions] == [("cat", 4)]
    assert [(cut.coverage, cut.precision) for cut in metrics.coverage] == [(0.6, 1), (1, 0.8)]


def test_the_threshold_is_the_lowest_that_reaches_the_precision():
    sure = [((0.875, 0.125), 0), ((0.125, 0.875), 1)] * 24
    unsure = [((0.625, 0.375), 0), ((0.625, 0.375), 1)] * 16
    routing = measure(outcomes(PET, *sure, *unsure), Aim()).routing
    assert (routing.threshold, routing.coverage, routing.precision) == (0.75, 0.6, 1)


def test_a_guesser_gets_no_threshold_although_a_common_label_reaches_the_precision():
    metrics = measure(outcomes(PET, *[((0.9, 0.1), 0)] * 95, *[((0.9, 0.1), 1)] * 5), Aim())
    assert (metrics.accuracy, metrics.routing) == (0.95, None)
    assert findings(metrics)[0].endswith("the commonest label, so no threshold is recommended.")
    assert "precision" not in " ".join(findings(metrics))


def test_a_good_model_is_not_called_a_guesser_and_a_score_has_an_error():
    metrics = measure(outcomes(SIZE, *[((0.75, 0.25), 0), ((0.25, 0.75), 1)] * 10), Aim())
    assert (metrics.better_than_guessing, metrics.score_mae) == (True, 0.25)


def test_a_threshold_for_yes_or_no_is_also_given_as_probabilities():
    metrics = measure(outcomes(YES_NO, *[((0.75, 0.25), 0), ((0.25, 0.75), 1)] * 30), Aim())
    assert "0.500 (yes is at least 0.7500)" in findings(metrics)[0]
    assert "0.500 (yes is at most 0.2500)" in findings(metrics)[1]


def test_a_few_lucky_rows_give_no_threshold():
    rows = outcomes(PET, *[((0.99, 0.01), 0)] * 3, *[((0.4, 0.6), 1), ((0.6, 0.4), 0)] * 30)
    metrics = measure(rows + outcomes(PET, *[((0.6, 0.4), 1)] * 20), Aim())
    assert (metrics.better_than_guessing, metrics.routing) == (True, None)


def test_the_html_report_keeps_names_as_text_and_loads_nothing():
    measured = {"<script>": measure(outcomes(PET, ((0.9, 0.1), 1)), Aim())}
    html = to_html(Report(model="m", questions=measured, left_out_as_training_rows=0, notes=[]))
    assert html.count("<svg") == 2
    assert "&lt;b&gt;dog" in html
    assert not any(text in html for text in ("<script", "<b>", "http", "src="))


def test_frequent_questions_are_reported_apart_and_one_offs_together():
    asked = [PET, SIZE] * 10 + [question(Kind.YES_NO, "Yes", "No", instructions=t) for t in "abc"]
    groups = report_groups([Example(line, "q", "", q, 0) for line, q in enumerate(asked)])
    assert list(map(len, groups.values())) == [10, 10, 3]


@pytest.mark.parametrize(("right", "rows"), [(0, 1), (0, 20), (7, 20), (20, 20), (913, 1000)])
def test_the_interval_is_scipys(right, rows):
    expected = binomtest(right, rows).proportion_ci(method="wilson")
    assert _interval(right, rows) == pytest.approx(tuple(expected), abs=1e-12)


@pytest.mark.parametrize(
    ("cats", "dogs", "wrong", "words"),
    [
        (2, 2, 1, "got 4 of 5 right. These are too few rows to tell whether it beats guessing"),
        (4, 0, 1, "got 4 of 5 right. These are too few rows to tell whether it beats guessing"),
        (3, 10, 7, "got 13 of 20 right. These are too few rows to tell whether it beats"),
        (4, 4, 0, "got 8 of 8 right. These are too few rows to recommend a threshold"),
        (0, 20, 20, "no better than guessing"),
    ],
)
def test_too_few_rows_are_told_from_a_guesser(cats, dogs, wrong, words):
    rows = [((0.9, 0.1), 0)] * cats + [((0.1, 0.9), 1)] * dogs + [((0.1, 0.9), 0)] * wrong
    assert words in findings(measure(outcomes(PET, *rows), Aim()))[0]


def test_near_answers_are_not_called_right():
    scale = question(Kind.SCORE, "low", "middle", "high")
    near = Outcome(Example(1, "q", "text", scale, 0), Answer((0.1, 0.8, 0.1), 1))
    assert "got 1 of 1 within 1 of the label." in findings(measure([near], Aim(within=1)))[0]
