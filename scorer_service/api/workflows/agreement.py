"""Answers many rows with a student in front of the model. See docs/batch.md."""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scorer_service.api.answer_columns import option_names
from scorer_service.api.session import Session
from scorer_service.api.workflows.agreement_ledger import Ledger
from scorer_service.api.workflows.agreement_report import AgreementReport, QuestionShares
from scorer_service.api.workflows.agreement_teacher import Destination, ModelTeacher
from scorer_service.api.workflows.agreement_texts import Texts, Vectors, has_encoder
from scorer_service.judging.reading import Floats
from scorer_service.quality.agreement import OPEN, Promise
from scorer_service.quality.student import Rows
from scorer_service.quality.teaching import Course, Verdict, teach
from scorer_service.settings import Settings
from scorer_service.v1 import scorer_pb2 as pb

FEWEST_ROWS = 1000
SAMPLE_ROWS = 300
# Of the model's time: so much may go to loading the encoder, and as much to running it, in vain.
WASTED_SHARE = 0.06
LOADING_S = 8.0  # Of PyTorch and the encoder, beside a server.
STARTING_S = 1.5  # Of a first student, in a process that has a model.
TOO_FAST = "it is too fast for a student to save time"
TOO_UNSURE = "a student could not be shown to agree with it on enough rows"


@dataclass
class AgreementRun:
    agreement: float
    questions: Sequence[pb.Question]
    session: Session
    settings: Settings
    ledger: Ledger
    out: Destination
    folder: Path | None = None  # For temporary files.
    show_notes: Callable[[Iterable[str]], None] = lambda _: None
    check_stop: Callable[[], None] = lambda: None  # Raises if the run should end.

    def answer(self) -> AgreementReport:
        with contextlib.ExitStack() as files:
            self._texts = Texts(files, self.folder)
            self._texts.fill(self.out.all_requests())
            self._teacher = ModelTeacher(self.questions, self._texts, self.ledger, self.out)
            self.answers, self.ask = self._teacher.answers, self._teacher.ask
            self.probabilities = self._teacher.probabilities
            report = self.ledger.report() or self._settle()
            self._teacher.finish()
        return report

    def vectors(self, rows: Rows) -> Floats:
        self.check_stop()
        return self._vectors.of(rows)

    def _settle(self) -> AgreementReport:
        """Decide which rows the students answer, and put those answers in the ledger."""
        with contextlib.ExitStack() as files:
            found = self._courses(files)
            courses, why = ([], found) if isinstance(found, str) else (found, TOO_UNSURE)
            verdicts = teach(self, courses) if courses else {}
            named = "it is a classifier, whose flags a student cannot give"
            shares = {
                question.id: QuestionShares(why_no_student=why if n in self.answers else named)
                for n, question in enumerate(self.questions)
            }
            for course, verdict in verdicts.items():
                shares[self.questions[course.question].id] = self._shares(course.question, verdict)
            report = AgreementReport(self.agreement, len(self._texts), shares)
            answers = (
                (self._texts.lines[row], course.question, probabilities)
                for course, verdict in verdicts.items()
                for row, probabilities in course.answers(verdict.rows)
            )
            self.ledger.settle(answers, report)
        return report

    def _courses(self, files: contextlib.ExitStack) -> list[Course] | str:
        """Or why there are none. Each step costs more than the last, and must be worth it."""
        if len(self._texts) < FEWEST_ROWS or not self.answers:
            return f"a student needs at least {FEWEST_ROWS} rows"
        if self.settings.encoder.lower() == "none":
            return "a student needs an encoder, and SCORER_ENCODER is none"
        self._teacher.recall()
        sample, model_s = self._ask_sample()
        if not self.answers:  # Each turned out to be a classifier's question.
            return []
        open_rows = max(int((answers == OPEN).sum()) for answers in self.answers.values())
        if any((answers[sample] >= 0).sum() < SAMPLE_ROWS / 2 for answers in self.answers.values()):
            return "it could not answer most rows of a sample"
        loading_s = LOADING_S if self.settings.target else STARTING_S
        if not has_encoder(self.session, self.settings):
            loading_s = max(loading_s, 2 * STARTING_S)
        if loading_s > WASTED_SHARE * model_s * open_rows:
            return TOO_FAST
        self._vectors = Vectors(files, self.folder, self._texts, self.session, self.settings)
        start = time.perf_counter()
        readable = self.vectors(sample).any(1)
        cost = (time.perf_counter() - start) / len(sample) / model_s
        if readable.mean() < 0.1:
            return "the texts are too long for the encoder, or in a script that it cannot read"
        courses = [Course(self, number, self._promise(number), sample) for number in self.answers]
        likely_saving = sum(course.likely_share() for course in courses) / len(self.questions)
        if cost > WASTED_SHARE and likely_saving < 1.5 * cost:
            return TOO_FAST if likely_saving > 0.5 else TOO_UNSURE
        self.show_notes(["Encoding all rows and teaching a student. The bar pauses at times."])
        return courses

    def _ask_sample(self) -> tuple[Rows, float]:
        """Random rows, and the model's seconds for each. A resumed run adds to its sample."""
        order = np.random.default_rng(0).permutation(len(self._texts))
        is_open = np.any([answers[order] == OPEN for answers in self.answers.values()], axis=0)
        new = np.flatnonzero(is_open)[:SAMPLE_ROWS]
        start = time.perf_counter()
        self.ask(dict.fromkeys(self.answers, order[new]))
        seconds = (time.perf_counter() - start) / max(len(new), 1)
        return order[: new.max(initial=SAMPLE_ROWS - 1) + 1][: 5 * SAMPLE_ROWS].copy(), seconds

    def _promise(self, number: int) -> Promise:
        question = self.questions[number]
        return Promise(self.agreement, len(option_names(question)), question.HasField("yes_no"))

    def _shares(self, number: int, verdict: Verdict) -> QuestionShares:
        names, rows, lost = option_names(self.questions[number]), *verdict[2:]
        return QuestionShares(
            student_rows=len(verdict.rows),
            checked_rows=verdict.checked,
            agreement=float(1 - lost.sum() / len(self._texts)),
            options={name: float(1 - lost[o] / rows[o]) for o, name in enumerate(names) if rows[o]},
            rows_asked_before=int((self.answers[number] != OPEN).sum()),
        )
