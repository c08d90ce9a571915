"""Chooses a correction by cross-validation, and gives its answers for rows it never saw."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax
from scipy.stats import t as student_t
from sklearn.model_selection import KFold, StratifiedGroupKFold
from threadpoolctl import threadpool_limits

from scorer_service.fits.fit import Correction, Method
from scorer_service.judging.reading import Floats
from scorer_service.quality import learners
from scorer_service.quality.learners import Labels

FOLDS = 5
MIN_QUESTIONS_FOR_A_TYPE = 5
SCORES = "scores"

Folds = list[tuple[Labels, Labels]]  # The rows to learn from, and those to hold out.


class Candidate(NamedTuple):
    method: Method | None  # None leaves the answers as they are.
    inputs: tuple[str, ...]
    cost: int  # A rank.


FEATURE_COSTS = {
    ("encoder",): 0,
    ("state_taps",): 1,
    ("state_taps", "encoder"): 1,
    ("question_taps",): 1,
    ("question_taps", "encoder"): 1,
}
CANDIDATES = [
    *(Candidate(Method.HEAD, *pair) for pair in FEATURE_COSTS.items()),
    *(Candidate(Method.ORDINAL, *pair) for pair in FEATURE_COSTS.items()),
    Candidate(Method.ORDINAL, (SCORES,), 2),
    Candidate(None, (SCORES,), 2),
    Candidate(Method.TEMPERATURE, (SCORES,), 2),
    Candidate(Method.TEMPERATURE_AND_BIAS, (SCORES,), 2),
]


class Rows(NamedTuple):
    """What the models gave for the examples of one question."""

    labels: Labels
    inputs: Mapping[str, Floats]  # Each is [rows, size]. SCORES is from the server's readout.
    temperature: float  # That of the unfitted answer.
    described: "Rows | None" = None  # The options' own descriptions, as more rows for a head.
    groups: Labels | None = None  # Near copies share a number, and so a fold.
    ordered: bool = False  # Whether the options are the levels of a scale.

    @property
    def scores(self) -> Floats:
        return self.inputs[SCORES]

    def take(self, index: Labels) -> "Rows":
        inputs = {name: values[index] for name, values in self.inputs.items()}
        return self._replace(labels=self.labels[index], inputs=inputs)

    def log_probs(self, correction: Correction | None, inputs: Sequence[str] = (SCORES,)) -> Floats:
        values = np.concatenate([self.inputs[name] for name in inputs], 1)
        scores = correction.scores(values) if correction else values
        return np.asarray(log_softmax(scores / (correction or self).temperature, axis=1))

    def losses(self, log_probs: Floats) -> Floats:
        """NLL. For a scale it is the ranked probability score, to which a far miss is worse."""
        if not self.ordered:
            return self._nll(log_probs)
        reached = np.arange(log_probs.shape[1]) >= self.labels[:, None]
        return np.asarray(((np.exp(log_probs).cumsum(1) - reached) ** 2).sum(1))

    def loss(self, correction: Correction | None) -> float:
        return float(self._nll(self.log_probs(correction)).sum())

    def _nll(self, log_probs: Floats) -> Floats:
        return np.asarray(-log_probs[np.arange(len(self.labels)), self.labels])


class Choice(NamedTuple):
    candidate: Candidate
    correction: Correction | None  # Learned on all rows.
    held_out: Floats  # Each row's log-probabilities, from the same method learned without it.


def choose(rows: Rows, candidates: Sequence[Candidate]) -> Choice:
    """The lowest held-out loss, or a cheaper candidate within one paired standard error of it."""
    folds = _folds(rows)
    with threadpool_limits(1, "blas"):  # On small matrices, numpy's and scipy's only collide.
        tried = {candidate: held_out(rows, candidate, folds) for candidate in candidates}
    losses = {candidate: rows.losses(log_probs) for candidate, (log_probs, _) in tried.items()}
    best = min(losses.values(), key=np.mean)
    close = [
        candidate
        for candidate, own in losses.items()
        if np.mean(own - best) <= np.std(own - best, ddof=1) / np.sqrt(len(own))
    ]
    # On a scale, any other method can give two peaks, so it must win clearly.
    close = [candidate for candidate in close if candidate.method is Method.ORDINAL] or close
    chosen = min(close, key=lambda candidate: (candidate.cost, losses[candidate].mean()))
    log_probs, temperature = tried[chosen]
    if correction := _learn(chosen, rows):
        correction = replace(correction, temperature=correction.temperature * temperature)
    return Choice(chosen, correction, log_probs)


def held_out(rows: Rows, candidate: Candidate, folds: Folds) -> tuple[Floats, float]:
    """Each row's log-probabilities, and the further temperature that a head on all rows needs."""
    log_probs = np.empty(rows.scores.shape)
    for train, test in folds:
        correction = _learn(candidate, rows.take(train))
        log_probs[test] = rows.take(test).log_probs(correction, candidate.inputs)
    if candidate.method is not Method.HEAD:
        return log_probs, 1
    # A head can memorise its own rows, so only those that it never saw say how sure it may be.
    calibrated = np.empty_like(log_probs)
    for train, test in folds:
        temperature = learners.best_temperature([(log_probs[train], rows.labels[train])])
        calibrated[test] = log_softmax(log_probs[test] / temperature, axis=1)
    return calibrated, learners.best_temperature([(log_probs, rows.labels)])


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


def _learn(candidate: Candidate, rows: Rows) -> Correction | None:
    options = rows.scores.shape[1]
    if candidate.method is Method.TEMPERATURE:
        return learners.learn_temperature(rows.scores, rows.labels, options)
    if candidate.method is Method.TEMPERATURE_AND_BIAS:
        return learners.learn_bias(rows.scores, rows.labels, options)
    if candidate.method is None:
        return None
    if candidate.method is Method.ORDINAL:
        sources = [rows.inputs[name] for name in candidate.inputs]
        return learners.learn_ordinal(sources, rows.labels, options)
    parts = [rows, *filter(None, [rows.described])]
    labels = np.concatenate([part.labels for part in parts])
    sources = [np.concatenate([part.inputs[name] for part in parts]) for name in candidate.inputs]
    # An option with no label has only its description, which counts as much as the others' rows.
    labelled = np.isin(labels, rows.labels)
    weights = np.where(labelled, 1, len(rows.labels) / len(set(rows.labels)))
    return learners.learn_head(sources, labels, options, weights)


def _folds(rows: Rows) -> Folds:
    groups = np.arange(len(rows.labels)) if rows.groups is None else rows.groups
    # The splitter wants some label to have a row in each fold.
    count = min(FOLDS, int(np.bincount(rows.labels).max()))
    strata = rows.labels if count > 1 else np.zeros_like(rows.labels)
    # It deals out the groups in the order of their numbers, which must say nothing of the rows.
    groups = np.random.default_rng(0).permutation(groups.max() + 1)[groups]
    splitter = StratifiedGroupKFold(count if count > 1 else FOLDS)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of rare labels.
        return [fold for fold in splitter.split(strata, strata, groups) if len(fold[1])]
