"""What the models gave for labelled rows, and how those rows are split into folds."""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax
from sklearn.model_selection import StratifiedGroupKFold

from scorer_service.fits.fit import Correction
from scorer_service.judging.reading import Floats
from scorer_service.quality.learners import Labels

FOLDS = 5
SCORES = "scores"

Fold = tuple[Labels, Labels]  # The rows to learn from, and those to hold out.
Folds = list[Fold]


class Rows(NamedTuple):
    """What the models gave for the examples of one question."""

    labels: Labels
    inputs: Mapping[str, Floats]  # Each is [rows, size]. SCORES is from the server's readout.
    temperature: float  # That of the unfitted answer.
    described: "Rows | None" = None  # The options' own descriptions, as more rows for a head.
    groups: Labels | None = None  # Near copies share a number, and so a fold.
    ordered: bool = False  # Whether the options are the levels of a scale.
    soft: Floats | None = None  # [rows, options]: what to learn, if not just the labels.

    @property
    def targets(self) -> Floats:
        return np.eye(self.scores.shape[1])[self.labels] if self.soft is None else self.soft

    @property
    def scores(self) -> Floats:
        return self.inputs[SCORES]

    def take(self, index: Labels) -> "Rows":
        inputs = {name: values[index] for name, values in self.inputs.items()}
        groups = None if self.groups is None else self.groups[index]
        labels, soft = self.labels[index], self.targets[index]
        return self._replace(labels=labels, inputs=inputs, groups=groups, soft=soft)

    def beside(self, other: "Rows") -> "Rows":
        """With the inputs of both."""
        described = self.described and other.described and self.described.beside(other.described)
        return self._replace(inputs={**self.inputs, **other.inputs}, described=described)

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


def folds_of(rows: Rows) -> Folds:
    groups = np.arange(len(rows.labels)) if rows.groups is None else rows.groups
    # The splitter wants some label to have a row in each fold.
    count = min(FOLDS, int(np.bincount(rows.labels).max()))
    strata = rows.labels if count > 1 else np.zeros_like(rows.labels)
    # It deals out the groups in the order of their numbers, which must say nothing of the rows.
    groups = np.random.default_rng(0).permutation(groups.max() + 1)[groups]
    splitter = StratifiedGroupKFold(count if count > 1 else FOLDS)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of rare labels.
        return [fold for fold in splitter.split(strata, strata, groups) if len(fold[1])]
