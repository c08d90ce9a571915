from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax

from scorer_service.fits.fit import Method
from scorer_service.quality.learners import learn_bias, learn_temperature
from scorer_service.quality.rows import SCORES, Rows
from scorer_service.quality.selection import CANDIDATES, learn, pick, try_each
from scorer_service.quality.type_temperature import choose_for_type


def choose(rows, candidates):
    trial = pick(try_each(rows, candidates, np.arange(len(rows.labels))))
    found = {"candidate": trial.candidate, "held_out": trial.log_probs}
    return SimpleNamespace(correction=learn(trial, rows), **found)


def chosen(labels, described=None, **inputs):
    rows = Rows(labels, inputs, 1, described)
    unordered = [c for c in CANDIDATES if c.method is not Method.ORDINAL]
    return choose(rows, [c for c in unordered if inputs.keys() >= set(c.inputs)])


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
    head = chosen(labels[:200], scores=np.zeros((200, 3)), state_taps=hidden[:200]).correction
    probabilities = softmax(head.scores(hidden[200:]) / head.temperature, axis=1)
    accuracy = (probabilities.argmax(1) == labels[200:]).mean()
    assert 0.6 < accuracy < 0.95
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.08)


def test_the_method_that_holds_the_signal_wins():
    rng = np.random.default_rng(0)
    scores, labels = calibrated(rng, 150)
    noise = rng.normal(size=(150, 30))
    telling = noise + np.eye(30)[labels] * 6
    assert chosen(labels, scores=scores, encoder=telling).candidate.method is Method.HEAD
    skewed = chosen(labels, scores=scores + np.array([5, 0, 0]), encoder=noise)
    assert skewed.candidate.method is Method.TEMPERATURE_AND_BIAS
    found = chosen(labels, scores=scores, encoder=noise, state_taps=noise, question_taps=telling)
    assert found.candidate.inputs[0] == "question_taps"


def test_a_cheaper_source_wins_unless_it_is_clearly_worse():
    def cheaper_wins(seed, noise):
        rng = np.random.default_rng(seed)
        labels = rng.integers(3, size=150)
        telling = rng.normal(size=(150, 30)) + np.eye(30)[labels] * 2
        worse = telling + rng.normal(size=(150, 30)) * noise
        found = chosen(labels, scores=np.zeros((150, 3)), encoder=worse, state_taps=telling)
        return found.candidate.inputs == ("encoder",)

    assert sum(cheaper_wins(seed, 0.05) for seed in range(20)) >= 14  # By NLL alone, about 10.
    assert not any(cheaper_wins(seed, 2) for seed in range(5))


def test_an_option_with_no_label_is_answered_from_its_description():
    rng = np.random.default_rng(0)
    labels, centres = np.arange(60) % 2, np.eye(30)[:3] * 6
    described = Rows(np.arange(3), {"encoder": centres}, 1)
    features = rng.normal(size=(60, 30)) + centres[labels]
    head = chosen(labels, described, scores=np.zeros((60, 3)), encoder=features).correction
    assert (head.scores(rng.normal(size=(50, 30)) + centres[2]).argmax(1) == 2).mean() > 0.8


def test_held_out_figures_on_noise_stay_at_chance():
    rng = np.random.default_rng(0)
    labels = np.arange(120) % 2
    found = chosen(labels, scores=rng.normal(size=(120, 2)), encoder=rng.normal(size=(120, 500)))
    assert (found.held_out.argmax(1) == labels).mean() < 0.62


@pytest.mark.parametrize(
    ("scales", "kept"), [([4] * 8, True), ([4] * 4, False), ([4] + [1] * 7, False)]
)
def test_a_type_temperature_must_win_on_other_questions(scales, kept):
    rng = np.random.default_rng(0)
    questions = []
    for index, scale in enumerate(scales):
        scores, labels = calibrated(rng, 400 if index == 0 else 60, options=2 + index % 2)
        questions.append(Rows(labels, {SCORES: scores * scale}, 1))
    assert (choose_for_type(questions) is not None) is kept


def test_a_scale_gets_one_peak_and_lands_nearer_than_a_head():
    rng = np.random.default_rng(0)
    level = rng.uniform(-0.5, 4.5, 1120)
    labels = np.clip(np.rint(level + rng.normal(size=1120) * 0.5), 0, 4).astype(int)
    features = rng.normal(size=(1120, 60)) + np.outer(level, rng.normal(size=60)) * 0.2
    inputs = {SCORES: np.zeros((120, 5)), "encoder": features[:120]}
    rows = Rows(labels[:120], inputs, 1, ordered=True)

    def on_new_rows(*methods):
        offered = [c for c in CANDIDATES if c.inputs == ("encoder",) and c.method in methods]
        fit = choose(rows, offered).correction
        chances = softmax(fit.scores(features[120:]) / fit.temperature, axis=1)
        return fit.method, chances, np.abs(chances @ np.arange(5) - labels[120:]).mean()

    method, chances, distance = on_new_rows(Method.HEAD, Method.ORDINAL)
    assert (method, distance < on_new_rows(Method.HEAD)[2]) == (Method.ORDINAL, True)
    assert (np.diff(np.sign(np.diff(chances))) <= 0).all()
