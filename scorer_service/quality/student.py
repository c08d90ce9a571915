"""A student: kernel ridge regression from the encoder's vectors to the model's log-probabilities.

It has a closed form, so each taught row's answer as if it had been left out costs nothing more.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scorer_service.judging.reading import Floats

Rows = NDArray[np.int64]

RIDGE = 0.05
# Added to probabilities, so that little is spent on how unlikely the unlikely options are.
FLOOR = 1e-4
# With fewer taught rows than this, an option is rare.
FEW_ROWS = 20
# So many of the taught rows are farther from all others than a row that the student may answer.
STRANGE_SHARE = 0.02
LEFT_TO_MODEL = -np.inf


class Guesses(NamedTuple):
    options: NDArray[np.int16]
    sureness: NDArray[np.float32]

    def of(self, rows: Rows) -> "Guesses":
        return Guesses(self.options[rows], self.sureness[rows])


class Student:
    def __init__(self, vectors: Floats, probabilities: Floats) -> None:
        """Vectors have unit length, or are zero where the encoder cannot read the text."""
        self._vectors = vectors.astype(np.float32)
        targets = np.log(probabilities + FLOOR)
        self._mean = targets.mean(0)
        cosines = self._vectors @ self._vectors.T
        kernel = _kernel(cosines)
        kernel[np.diag_indices(len(kernel))] += RIDGE
        inverse = np.linalg.inv(kernel)
        self._weights = (inverse @ (targets - self._mean).astype(np.float32)).astype(np.float32)
        self.left_out = _guesses(targets - self._weights / inverse.diagonal()[:, None])
        self.left_out.sureness[~vectors.any(1)] = LEFT_TO_MODEL
        np.fill_diagonal(cosines, -1)
        # Copies would make every other row look strange.
        nearest = np.where(cosines < 0.99, cosines, -1).max(1)[vectors.any(1)]
        self._least_cosine = max(np.quantile(nearest, STRANGE_SHARE), 1e-6) if len(nearest) else 1
        answers = probabilities.argmax(1)
        self._is_rare = np.bincount(answers)[answers] < FEW_ROWS

    def guess(self, vectors: Floats) -> Guesses:
        """It leaves the rows that are unlike all taught ones, or nearest to a rare option's."""
        cosines = vectors @ self._vectors.T
        guesses = _guesses(self._scores(cosines))
        unsafe = (cosines.max(1) < self._least_cosine) | self._is_rare[cosines.argmax(1)]
        guesses.sureness[unsafe] = LEFT_TO_MODEL
        return guesses

    def probabilities(self, vectors: Floats, options: NDArray[np.int16]) -> Floats:
        """`options` are its guesses. Rounding differs by block, and must not overturn one."""
        scores, rows = self._scores(vectors @ self._vectors.T), np.arange(len(vectors))
        scores[rows, options] = scores.max(1) + 1e-5
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return np.asarray(weights / weights.sum(1, keepdims=True))

    def _scores(self, cosines: Floats) -> Floats:
        return np.asarray(_kernel(cosines) @ self._weights + self._mean)


def _kernel(cosines: Floats) -> Floats:
    return np.asarray(np.exp(cosines - 1))


def _guesses(scores: Floats) -> Guesses:
    lead = np.ptp(np.sort(scores, axis=1)[:, -2:], axis=1)
    return Guesses(scores.argmax(1).astype(np.int16), lead.astype(np.float32))
