"""The promise of `batch --agreement`, by simulation on made-up vectors."""

import numpy as np
import pytest
from scipy.special import softmax

from scorer_service.quality import teaching
from scorer_service.quality.agreement import OPEN, RISK, Promise, is_taken
from scorer_service.quality.student import LEFT_TO_MODEL, Guesses, Student
from scorer_service.quality.teaching import Course, teach


class KnownTeacher:
    def __init__(self, vectors, *scores):
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        self._vectors = (vectors / np.maximum(lengths, 1e-9)).astype(np.float32)
        self.truth = [softmax(one, axis=1) for one in scores]
        self.answers = {n: np.full(len(vectors), OPEN, np.int16) for n in range(len(scores))}
        self.readings = np.zeros(len(vectors), int)

    def ask(self, wanted):
        new = [rows[self.answers[question][rows] == OPEN] for question, rows in wanted.items()]
        self.readings[np.concatenate([np.arange(0), *new])] += 1
        for question, rows in wanted.items():
            self.answers[question][rows] = self.truth[question][rows].argmax(1)

    def probabilities(self, question, rows):
        assert (self.answers[question][rows] >= 0).all()
        return self.truth[question][rows]

    def vectors(self, rows):
        return self._vectors[rows]


def outcome(teacher, by_side=False, sample=None):
    """For the first question: the model's answers, the run's, and the student's rows."""
    truth = teacher.truth[0].argmax(1)
    if sample is None:
        sample = np.random.default_rng(0).permutation(len(truth))[:300]
    teacher.ask(dict.fromkeys(teacher.answers, sample))
    promises = [Promise(0.95, shares.shape[1], by_side) for shares in teacher.truth]
    courses = [Course(teacher, n, promise, sample) for n, promise in enumerate(promises)]
    given, verdict = truth.copy(), teach(teacher, courses).get(courses[0])
    for row, probabilities in courses[0].answers(verdict.rows) if verdict else ():
        assert teacher.answers[0][row] == OPEN
        given[row] = probabilities.argmax()
    return truth, given, verdict.rows if verdict else np.arange(0)


def topics(seed, rows=3000, options=4, noise=1.0):
    random = np.random.default_rng(seed)
    vectors = random.normal(size=(rows, 12))
    return vectors, 3 * vectors[:, :options] + noise * random.normal(size=(rows, options))


@pytest.fixture(autouse=True)
def _small_students(monkeypatch):
    monkeypatch.setattr(teaching, "MOST_TAUGHT", 600)


def failures_and_share(promise, truth, guesses, runs=300):
    """Over many checks of one student."""
    random, failures, shares = np.random.default_rng(0), 0, []
    for _ in range(runs):
        check = random.permutation(len(truth))[:900]
        cuts = promise.proven_cuts(guesses.of(check), truth[check], truth[:0], len(truth), RISK)
        taken = is_taken(guesses, cuts)
        taken[check] = False
        agrees = ~taken | (guesses.options == truth)
        groups = [truth == 0, truth == 1] if promise.by_side else [truth >= 0]
        failures += any(agrees[group].mean() < promise.agreement for group in groups)
        shares.append(taken.mean())
    return failures / runs, np.mean(shares)


@pytest.mark.parametrize(("by_side", "copies"), [(False, 1), (False, 40), (True, 1), (True, 40)])
def test_the_check_breaks_the_promise_in_at_most_one_run_of_twenty(by_side, copies):
    random, rows = np.random.default_rng(1), 6000 // copies
    lead = random.normal(-2 * by_side, 2, rows)
    truth = (lead + random.logistic(size=rows) * 0.8 < 0).astype(np.int16).repeat(copies)
    guesses = Guesses((lead < 0).astype(np.int16).repeat(copies), abs(lead).repeat(copies))
    failures, share = failures_and_share(Promise(0.95, 2, by_side), truth, guesses, 200)
    assert failures <= RISK
    assert share > 0.2


@pytest.mark.parametrize("seed", range(3))
def test_a_sorted_file_keeps_the_promise_and_the_budget_is_used(seed):
    vectors, scores = topics(seed, rows=6000)
    order = np.argsort(scores.argmax(1))
    truth, given, rows = outcome(KnownTeacher(vectors[order], scores[order]))
    assert (truth == given).mean() >= 0.95
    assert len(rows) > 0.4 * len(truth)
    assert (truth == given).mean() < 0.98


@pytest.mark.parametrize("learnable", [True, False])
def test_always_saying_no_to_a_rare_yes_does_not_pass(learnable):
    vectors, scores = topics(0, rows=6000, options=2)
    lead = (scores[:, 0] if learnable else np.random.default_rng(5).permutation(scores[:, 0])) - 6
    truth, given, rows = outcome(KnownTeacher(vectors, np.c_[lead, 0 * lead]), by_side=True)
    assert 0.02 < (truth == 0).mean() < 0.04
    assert min((given[truth == side] == side).mean() for side in (0, 1)) >= 0.95
    assert (len(rows) > 0.25 * len(truth)) == learnable


@pytest.mark.parametrize("seed", range(3))
def test_an_option_that_the_sample_never_saw_does_not_vanish(seed):
    vectors, scores = topics(seed)
    vectors, scores = np.c_[vectors, np.zeros(3000)], np.c_[scores, np.full(3000, -9)]
    vectors[:15, -1], scores[:15, -1] = 6, 20
    truth, given, rows = outcome(KnownTeacher(vectors, scores), sample=np.arange(15, 315))
    assert (given[truth == 4] == 4).mean() >= 2 / 3
    assert len(rows) > 0.3 * len(truth)


def test_a_teacher_that_is_noise_answers_everything_while_a_sibling_gets_a_student():
    vectors, scores = topics(0)
    noise = np.random.default_rng(9).normal(size=(3000, 2))
    assert len(outcome(KnownTeacher(vectors, noise, scores))[2]) == 0
    assert len(outcome(KnownTeacher(vectors, scores, noise))[2]) > 1000


def test_texts_that_the_encoder_cannot_read_go_to_the_model():
    vectors, scores = topics(0)
    vectors[::5] = 0
    rows = outcome(KnownTeacher(vectors, scores))[2]
    assert len(rows) > 1000
    assert (rows % 5).all()


def test_unreadable_texts_do_not_hide_that_a_row_is_strange():
    vectors = np.c_[topics(0, rows=300)[0], np.zeros(300)]
    vectors[::10] = 0
    student = Student(KnownTeacher(vectors).vectors(np.arange(300)), np.tile([0.9, 0.1], (300, 1)))
    strange = KnownTeacher(np.r_[1, np.zeros(11), 5][None]).vectors([0])
    assert student.guess(strange).sureness[0] == LEFT_TO_MODEL


def test_where_no_student_can_help_the_model_reads_each_text_once():
    noise = np.random.default_rng(9).normal(size=(2, 3000, 4))
    outcome(teacher := KnownTeacher(topics(0)[0], *noise))
    assert teacher.readings.sum() > 300
    teacher.ask(dict.fromkeys(teacher.answers, np.arange(3000)))
    assert (teacher.readings == 1).all()
