import numpy as np
import pytest
from scipy.special import softmax

from scorer_service.fits.fit import Method
from scorer_service.quality.learners import learn_bias, learn_head, learn_temperature
from scorer_service.quality.selection import LEARNERS, Rows, choose, choose_for_type, held_out

METHODS = list(LEARNERS)


def calibrated(rng, rows, options=3):
    scores = rng.normal(size=(rows, options)) * 2
    return scores, np.array([rng.choice(options, p=p) for p in softmax(scores, axis=1)])


def test_a_known_temperature_and_bias_are_recovered():
    scores, labels = calibrated(np.random.default_rng(0), 4000)
    assert learn_temperature(scores * 3, labels, 3).temperature == pytest.approx(3, rel=0.1)
    skewed = scores * 3 + [6, 0, -3]
    fit = learn_bias(skewed, labels, 3)
    recovered = softmax(fit.scores(skewed) / fit.temperature, axis=1)
    assert np.abs(recovered - softmax(scores, axis=1)).max() < 0.06


def test_a_head_is_calibrated_on_new_rows_although_it_can_memorise_its_own():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=3200)
    hidden = (rng.normal(size=(3200, 400)) + rng.normal(size=(3, 400))[labels] * 0.12) * 50 + 7
    head = learn_head(hidden[:200], labels[:200], 3)
    probabilities = softmax(head.scores(hidden[200:]) / head.temperature, axis=1)
    accuracy = (probabilities.argmax(1) == labels[200:]).mean()
    assert 0.6 < accuracy < 0.95
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.08)


def test_the_method_that_holds_the_signal_wins():
    rng = np.random.default_rng(0)
    scores, labels = calibrated(rng, 150)
    noise = rng.normal(size=(150, 30))
    telling = noise + np.eye(30)[labels] * 6
    assert choose(Rows(labels, scores, telling, 1), METHODS).method is Method.HEAD
    skewed = Rows(labels, scores + np.array([5, 0, 0]), noise, 1)
    assert choose(skewed, METHODS).method is Method.TEMPERATURE_AND_BIAS
    assert choose(Rows(labels, scores, noise, 1), [Method.HEAD]) is None


def test_held_out_figures_on_noise_stay_at_chance():
    rng = np.random.default_rng(0)
    labels = np.arange(120) % 2
    noise = Rows(labels, rng.normal(size=(120, 2)), rng.normal(size=(120, 500)), 1)
    log_probs = held_out(noise, Method.HEAD)
    assert (log_probs.argmax(1) == labels).mean() < 0.62


@pytest.mark.parametrize(
    ("scales", "kept"), [([4] * 8, True), ([4] * 4, False), ([4] + [1] * 7, False)]
)
def test_a_type_temperature_must_win_on_other_questions(scales, kept):
    rng = np.random.default_rng(0)
    questions = []
    for index, scale in enumerate(scales):
        scores, labels = calibrated(rng, 400 if index == 0 else 60, options=2 + index % 2)
        questions.append(Rows(labels, scores * scale, np.empty(0), 1))
    assert (choose_for_type(questions) is not None) is kept
