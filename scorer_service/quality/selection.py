"""Chooses a correction by cross-validation, and gives its answers for rows it never saw."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax
from scipy.stats import t as student_t
from sklearn.model_selection import KFold, PredefinedSplit

from scorer_service.fits.fit import Correction, Method
from scorer_service.judging.readouts.base import Floats
from scorer_service.quality import learners
from scorer_service.quality.learners import Labels

FOLDS = 5
LEARNERS: dict[Method, learners.Learner] = {
    Method.TEMPERATURE: learners.learn_temperature,
    Method.TEMPERATURE_AND_BIAS: learners.learn_bias,
    Method.HEAD: learners.learn_head,
}
MIN_QUESTIONS_FOR_A_TYPE = 5


class Rows(NamedTuple):
    """What the model gave for the examples of one question."""

    labels: Labels
    scores: Floats  # [rows, options], from the server's readout
    hidden: Floats  # [rows, hidden], from the question-first prompt
    temperature: float  # That of the unfitted answer.

    def take(self, index: Labels) -> "Rows":
        return Rows(self.labels[index], self.scores[index], self.hidden[index], self.temperature)

    def inputs(self, method: Method) -> Floats:
        return self.hidden if method is Method.HEAD else self.scores

    def log_probs(self, correction: Correction | None) -> Floats:
        scores = correction.scores(self.inputs(correction.method)) if correction else self.scores
        return np.asarray(log_softmax(scores / (correction or self).temperature, axis=1))

    def loss(self, correction: Correction | None) -> float:
        return self.loss_of(self.log_probs(correction))

    def loss_of(self, log_probs: Floats) -> float:
        return -float(log_probs[np.arange(len(self.labels)), self.labels].sum())


def choose(rows: Rows, methods: Sequence[Method]) -> Correction | None:
    """The method with the lowest held-out NLL, learned on all rows; None if none beats no fit."""
    losses = {method: rows.loss_of(held_out(rows, method)) for method in methods}
    best = min(losses, key=losses.__getitem__)
    return _learn(best, rows) if losses[best] < rows.loss(None) else None


def held_out(rows: Rows, method: Method) -> Floats:
    """Each row's log-probabilities, from that method learned without the row."""
    log_probs = np.empty_like(rows.scores)
    for train, test in _folds(rows.labels):
        log_probs[test] = rows.take(test).log_probs(_learn(method, rows.take(train)))
    return log_probs


def choose_for_type(questions: Sequence[Rows]) -> Correction | None:
    """A temperature, if it clearly helps questions that it was not fitted on."""
    if len(questions) < MIN_QUESTIONS_FOR_A_TYPE:
        return None
    gains = [
        (rows.loss(None) - rows.loss(correction)) / len(rows.labels)
        for rows, correction in zip(questions, held_out_for_type(questions), strict=True)
    ]
    margin = student_t.ppf(0.975, len(gains) - 1) * np.std(gains, ddof=1) / np.sqrt(len(gains))
    return _type_temperature(questions) if np.mean(gains) > margin else None


def held_out_for_type(questions: Sequence[Rows]) -> list[Correction]:
    """For each question, a temperature that was fitted without it."""
    corrections: dict[int, Correction] = {}
    for train, test in KFold(FOLDS, shuffle=True, random_state=0).split(questions):
        corrections |= dict.fromkeys(test, _type_temperature([questions[i] for i in train]))
    return [corrections[index] for index in range(len(questions))]


def _type_temperature(questions: Sequence[Rows]) -> Correction:
    by_width = defaultdict(list)
    for rows in questions:
        by_width[rows.scores.shape[1]].append(rows)
    groups = [
        (np.concatenate([r.scores for r in same]), np.concatenate([r.labels for r in same]))
        for same in by_width.values()
    ]
    return Correction(Method.TYPE_TEMPERATURE, learners.best_temperature(groups))


def _learn(method: Method, rows: Rows) -> Correction:
    return LEARNERS[method](rows.inputs(method), rows.labels, rows.scores.shape[1])


def _folds(labels: Labels) -> Iterator[tuple[Labels, Labels]]:
    """Stratified by dealing rows out in label order, which also works for very rare labels."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    fold = np.empty(len(labels), int)
    fold[shuffled[np.argsort(labels[shuffled], kind="stable")]] = np.arange(len(labels)) % FOLDS
    yield from PredefinedSplit(fold).split()
