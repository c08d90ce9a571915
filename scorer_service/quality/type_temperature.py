"""One temperature for all questions of a type."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.stats import t as student_t
from sklearn.model_selection import KFold

from scorer_service.fits.fit import Correction, Method
from scorer_service.quality import learners
from scorer_service.quality.rows import FOLDS, Rows

MIN_QUESTIONS_FOR_A_TYPE = 5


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
