"""Teaches a student for each question in rounds, and then checks it once.

The rounds ask the model about rows that the student would leave to it anyway. They prove nothing,
so they may look at any answer: the check alone carries the promise.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from scorer_service.judging.reading import Floats
from scorer_service.quality.agreement import OPEN, RISK, Answers, Promise, is_taken
from scorer_service.quality.student import LEFT_TO_MODEL, Guesses, Rows, Student

MOST_TAUGHT = 3000  # A student's time and memory grow with the square of this, and more.
SMALLEST_ROUND = 100
LEAST_SHARE = 0.1  # A student that answers fewer rows is not worth its disagreements.
BLOCK_ROWS = 1024


class Teacher(Protocol):
    """Rows and questions go by number."""

    @property
    def answers(self) -> Mapping[int, Answers]: ...

    def ask(self, wanted: Mapping[int, Rows]) -> None:
        """Fill in `answers` for these rows of each question."""

    def probabilities(self, question: int, rows: Rows) -> Floats: ...

    def vectors(self, rows: Rows) -> Floats: ...


class Verdict(NamedTuple):
    rows: Rows  # The student's.
    checked: int
    option_rows: Floats  # Estimated: how many rows the model would give to each option,
    lost_rows: Floats  # and how many of those get another answer.


class Course:
    """One question's way from a random sample, which the model has answered, to a verdict."""

    # Set by each lesson: the rows that the model has not answered, and these two for each.
    _open: Rows
    _guesses: Guesses
    _readable: NDArray[np.bool_]

    def __init__(self, teacher: Teacher, question: int, promise: Promise, sample: Rows) -> None:
        self._teacher, self.question, self._promise = teacher, question, promise
        self._answers = teacher.answers[question]
        self._sample = sample[self._answers[sample] >= 0][: MOST_TAUGHT // 2]
        # A resumed run knows more rows, and so never draws the check of an earlier try.
        self._random = np.random.default_rng([question, int((self._answers != OPEN).sum())])
        self._taught = self._sample
        self._learn()

    def likely_share(self) -> float:
        return float(is_taken(self._on_sample, self._likely_cuts).mean())

    def lesson(self) -> Rows:
        """Learn from all answers so far. Returns the rows to ask next, or none at the end."""
        others = np.setdiff1d(np.flatnonzero(self._answers >= 0), self._sample)
        if len(others):
            self._taught = np.r_[self._sample, self._random.permutation(others)][:MOST_TAUGHT]
            self._learn()
        self._guess_open_rows()
        left = np.flatnonzero(~is_taken(self._guesses, self._likely_cuts) & self._readable)
        size = min(len(left) // 2, len(self._taught), MOST_TAUGHT - len(self._taught))
        if size < max(SMALLEST_ROUND, len(self._taught) // 2):  # Too few to learn much from.
            return self._open[:0]
        # Any of the less sure half: in a large file, the least sure alone would be too alike.
        left = self._random.permutation(left)
        sureness = self._guesses.sureness[left]
        rank = np.where(sureness == LEFT_TO_MODEL, 0, 1 + (sureness > np.median(sureness)))
        return self._open[left[np.argsort(rank, kind="stable")[:size]]]

    def draw_check(self) -> Rows:
        """After the last lesson. No rows if the student has too little to offer."""
        self._known = self._answers[self._answers >= 0]
        kept = np.flatnonzero(self._readable & (self._answers[self._open] == OPEN))
        self._guesses, self._open, size = self._guesses.of(kept), self._open[kept], 0
        if is_taken(self._guesses, self._likely_cuts).sum() >= LEAST_SHARE * len(self._answers):
            sample = self._answers[self._sample]
            size = self._promise.check_size(self._known, len(self._open), sample)
        self._check = self._random.permutation(len(self._open))[:size].copy()
        return self._open[self._check]

    def verdict(self, risk: float) -> Verdict | None:
        """Once the model has answered the check."""
        if not len(self._check):
            return None
        promise, rows = self._promise, len(self._open)
        guesses, check = self._guesses.of(self._check), self._answers[self._open[self._check]]
        cuts = promise.proven_cuts(guesses, check, self._known, rows, risk)
        taken = is_taken(self._guesses, cuts) & (self._answers[self._open] == OPEN)
        if taken.sum() < LEAST_SHARE * len(self._answers):
            return None
        wrong = check[is_taken(guesses, cuts) & (guesses.options != check)]
        lost = promise.counts(wrong) * (rows - len(check)) / len(check)
        counts = promise.likely_counts(check, self._known, rows)
        return Verdict(self._open[taken], len(check), counts, lost)

    def answers(self, rows: Rows) -> Iterator[tuple[int, Floats]]:
        """The student's probabilities for the rows of its verdict."""
        for block in _blocks(rows):
            options = self._guesses.options[np.searchsorted(self._open, block)]
            found = self._student.probabilities(self._teacher.vectors(block), options)
            yield from zip(block.tolist(), found, strict=True)

    def _learn(self) -> None:
        probabilities = self._teacher.probabilities(self.question, self._taught)
        self._student = Student(self._teacher.vectors(self._taught), probabilities)
        self._on_sample = self._student.left_out.of(np.arange(len(self._sample)))
        self._likely_cuts = self._promise.likely_cuts(self._on_sample, self._answers[self._sample])

    def _guess_open_rows(self) -> None:
        self._open = np.flatnonzero(self._answers == OPEN)
        count = len(self._open)
        self._guesses = Guesses(np.zeros(count, np.int16), np.zeros(count, np.float32))
        self._readable = np.zeros(count, bool)
        for block in _blocks(np.arange(count)):
            vectors = self._teacher.vectors(self._open[block])
            self._guesses.options[block], self._guesses.sureness[block] = self._student.guess(
                vectors
            )
            self._readable[block] = vectors.any(1)


def teach(teacher: Teacher, courses: Sequence[Course]) -> dict[Course, Verdict]:
    """The students that passed. Questions go in step, so that they share a row's request."""
    learning = list(courses)
    while learning:
        lessons = {course: course.lesson() for course in learning}
        _ask(teacher, lessons, [c for c in courses if c.likely_share() < LEAST_SHARE])
        learning = [course for course, rows in lessons.items() if len(rows)]
    checks = {course: rows for course in courses if len(rows := course.draw_check())}
    _ask(teacher, checks, [course for course in courses if course not in checks])
    return {course: found for course in checks if (found := course.verdict(RISK / len(checks)))}


def _ask(teacher: Teacher, wanted: Mapping[Course, Rows], hopeless: Sequence[Course]) -> None:
    """Questions that the model will answer anyway go along, or it would read those texts twice."""
    if wanted:
        asked = dict.fromkeys(hopeless, np.unique(np.concatenate(list(wanted.values()))))
        teacher.ask({course.question: rows for course, rows in {**wanted, **asked}.items()})


def _blocks(rows: Rows) -> Iterator[Rows]:
    return (rows[start : start + BLOCK_ROWS] for start in range(0, len(rows), BLOCK_ROWS))
