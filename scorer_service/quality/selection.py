"""Tries methods on rows that they never saw, and picks one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax
from threadpoolctl import threadpool_limits

from scorer_service.fits.fit import TUNED, Correction, Method
from scorer_service.judging.reading import Floats
from scorer_service.quality import learners
from scorer_service.quality.learners import Labels
from scorer_service.quality.rows import FOLDS, SCORES, Fold, Rows, folds_of


class Candidate(NamedTuple):
    method: Method | None  # None leaves the answers as they are.
    inputs: tuple[str, ...]
    cost: int  # A rank.


FEATURE_COSTS = {
    ("encoder",): 0,
    (TUNED,): 1,
    ("state_taps",): 2,
    ("state_taps", "encoder"): 2,
    ("question_taps",): 2,
    ("question_taps", "encoder"): 2,
}
CANDIDATES = [
    *(Candidate(Method.HEAD, *pair) for pair in FEATURE_COSTS.items()),
    *(Candidate(Method.ORDINAL, *pair) for pair in FEATURE_COSTS.items()),
    Candidate(Method.ORDINAL, (SCORES,), 3),
    Candidate(None, (SCORES,), 3),
    Candidate(Method.TEMPERATURE, (SCORES,), 3),
    Candidate(Method.TEMPERATURE_AND_BIAS, (SCORES,), 3),
]


class Gap(NamedTuple):
    mean: float
    error: float  # Its paired standard error.


class Trial(NamedTuple):
    """A candidate's answers for some rows, each from the same method learned without that row."""

    candidate: Candidate
    tested: Labels  # Those rows.
    log_probs: Floats
    losses: Floats
    temperature: float = 1  # What the method needs on top of its own, once it has seen all rows.
    parts: tuple["Trial", ...] = ()  # If it is the mean of these.

    def behind(self, other: "Trial") -> Gap:
        """How much greater its loss is, on the rows that both have."""
        _, ours, theirs = np.intersect1d(self.tested, other.tested, return_indices=True)
        gaps = self.losses[ours] - other.losses[theirs]
        return Gap(gaps.mean(), gaps.std(ddof=1) / np.sqrt(len(gaps))) if len(gaps) > 1 else NO_GAP


NO_GAP = Gap(0, np.inf)


def try_each(rows: Rows, candidates: Sequence[Candidate], index: Labels) -> list[Trial]:
    """`index` says which of all rows these are."""
    folds, trials = folds_of(rows), []
    for candidate in candidates:
        log_probs = np.empty(rows.targets.shape)
        for fold in folds:
            log_probs[fold[1]] = predict(rows, candidate, fold)
        if candidate.method is Method.HEAD:
            trials.append(calibrated(candidate, rows, log_probs, index))
        else:
            trials.append(Trial(candidate, index, log_probs, rows.losses(log_probs)))
    return trials


def predict(rows: Rows, candidate: Candidate, fold: Fold) -> Floats:
    with threadpool_limits(1, "blas"):  # On small matrices, numpy's and scipy's only collide.
        correction = _learn(candidate, rows.take(fold[0]))
    return rows.take(fold[1]).log_probs(correction, candidate.inputs)


def calibrated(candidate: Candidate, rows: Rows, log_probs: Floats, index: Labels) -> Trial:
    """A head can memorise its own rows, so only those that it never saw say how sure it may be."""
    found, parts = np.empty_like(log_probs), np.arange(len(index)) % FOLDS
    for part in (parts == number for number in range(FOLDS)):
        temperature = learners.best_temperature([(log_probs[~part], rows.labels[~part])])
        found[part] = log_softmax(log_probs[part] / temperature, axis=1)
    temperature = learners.best_temperature([(log_probs, rows.labels)])
    return Trial(candidate, index, found, rows.losses(found), temperature)


def blends(rows: Rows, trials: Sequence[Trial]) -> list[Trial]:
    """The mean of the best heads on the language model and on a tuned encoder. They err apart."""
    found = []
    for method in (Method.HEAD, Method.ORDINAL):
        own = [trial for trial in trials if trial.candidate.method is method]
        of_model = [trial for trial in own if trial.candidate.inputs[0].endswith("_taps")]
        for tuned in (t for t in own if t.candidate.inputs == (TUNED,) and of_model):
            other, index = best(of_model), tuned.tested  # That one has all rows, in order.
            candidate = other.candidate._replace(inputs=(*other.candidate.inputs, TUNED))
            mean = (other.log_probs[index] + tuned.log_probs) / 2
            trial = calibrated(candidate, rows.take(index), mean, index)
            found.append(trial._replace(parts=(other, tuned)))
    return found


def best(trials: Sequence[Trial]) -> Trial:
    fewest = min(trials, key=lambda trial: len(trial.tested))
    return min(trials, key=lambda trial: trial.behind(fewest).mean)


def pick(trials: Sequence[Trial]) -> Trial:
    """The lowest loss, or a cheaper candidate within one paired standard error of it."""
    lowest = best(trials)
    close = [trial for trial in trials if (gap := trial.behind(lowest)).mean <= gap.error]
    # On a scale, any other method can give two peaks, so it must win clearly.
    close = [trial for trial in close if trial.candidate.method is Method.ORDINAL] or close
    cheapest = min(trial.candidate.cost for trial in close)
    return best([trial for trial in close if trial.candidate.cost == cheapest])


def learn(trial: Trial, rows: Rows) -> Correction | None:
    """The trial's method, on all of these rows."""
    parts = [part for part in (learn(part, rows) for part in trial.parts) if part]
    if not (correction := _mean_of(parts) if parts else _learn(trial.candidate, rows)):
        return None
    return replace(correction, temperature=correction.temperature * trial.temperature)


def _mean_of(heads: Sequence[Correction]) -> Correction:
    """One head on their inputs side by side."""
    shares = [(1 / len(heads) / head.temperature, head) for head in heads]
    weights = np.concatenate([share * np.asarray(head.weights) for share, head in shares], 1)
    bias = np.sum([share * np.asarray(head.bias) for share, head in shares], 0)
    return Correction(heads[0].method, 1, bias, weights.astype(np.float32))


def _learn(candidate: Candidate, rows: Rows) -> Correction | None:
    options = rows.targets.shape[1]
    if candidate.method is Method.TEMPERATURE:
        return learners.learn_temperature(rows.scores, rows.labels, options)
    if candidate.method is Method.TEMPERATURE_AND_BIAS:
        return learners.learn_bias(rows.scores, rows.labels, options)
    if candidate.method is None:
        return None
    if candidate.method is Method.ORDINAL:
        return learners.learn_ordinal([rows.inputs[n] for n in candidate.inputs], rows.targets)
    parts = [rows, *filter(None, [rows.described])]
    labels = np.concatenate([part.labels for part in parts])
    sources = [np.concatenate([part.inputs[name] for part in parts]) for name in candidate.inputs]
    targets = np.r_[rows.targets, np.eye(options)[labels[len(rows.labels) :]]]
    # An option with no label has only its description, which counts as much as the others' rows.
    weights = np.where(np.isin(labels, rows.labels), 1, len(rows.labels) / len(set(rows.labels)))
    return learners.learn_head(sources, targets, weights)
