"""Asks the model some questions about some rows, and saves each row once it has all its answers."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from scorer_service.api.workflows.agreement_ledger import Ledger
from scorer_service.api.workflows.agreement_texts import Texts
from scorer_service.api.workflows.batch_answering import NumberedRequests, Save
from scorer_service.client.retries import Outcome
from scorer_service.errors import ScorerError
from scorer_service.judging.answers import Answer
from scorer_service.judging.reading import Floats
from scorer_service.quality.agreement import FAILED, OPEN
from scorer_service.rpc.responses import read_answer, write_answer
from scorer_service.v1 import scorer_pb2 as pb

if TYPE_CHECKING:
    from scorer_service.quality.student import Rows


class Destination(Protocol):
    """A file's progress, or a frame."""

    def all_requests(self) -> NumberedRequests:
        """Of the finished rows too."""

    def is_done(self, line: int, /) -> bool: ...

    def ask_model(self, requests: NumberedRequests, save: Save) -> None:
        """Gives `save` an outcome for each, or raises a fault of the whole run."""

    def save(
        self, line: int, outcome: Outcome, /, by_student: Collection[str] | None = None
    ) -> None: ...


class ModelTeacher:
    def __init__(
        self, questions: Sequence[pb.Question], texts: Texts, ledger: Ledger, out: Destination
    ) -> None:
        self._questions, self._texts, self._ledger, self._out = questions, texts, ledger, out
        self.answers = {
            number: np.full(len(texts), OPEN, np.int16)
            for number, question in enumerate(questions)
            if not question.HasField("classifier")
        }
        # Their answers have flags that the ledger does not keep, so they come with a row's last.
        self._classifiers = set(range(len(questions))) - self.answers.keys()
        self._has_answer = False

    def recall(self) -> None:
        """The answers of an earlier try."""
        for row, line in enumerate(self._texts.lines):
            entries, unknown = self._ledger.of(line), FAILED if self._out.is_done(line) else OPEN
            for number, answers in self.answers.items():
                entry = entries.get(number)
                answers[row] = np.argmax(entry.probabilities) if entry else unknown

    def ask(self, wanted: Mapping[int, "Rows"]) -> None:
        masks = {number: np.zeros(len(self._texts), bool) for number in wanted}
        for number, rows in wanted.items():
            masks[number][rows] = True
        asked = map(int, np.flatnonzero(np.any(list(masks.values()), axis=0)))
        self._ask((row, {n for n, mask in masks.items() if mask[row]}) for row in asked)

    def finish(self) -> None:
        """Ask all that no student has answered."""
        self._ask((row, set(self.answers)) for row in range(len(self._texts)))

    def probabilities(self, question: int, rows: "Rows") -> Floats:
        lines = (self._texts.lines[row] for row in rows)
        return np.array([self._ledger.of(line)[question].probabilities for line in lines])

    def _ask(self, wanted: Iterable[tuple[int, set[int]]]) -> None:
        under_way = dict[int, list[int]]()  # For each row, the questions that were sent.

        def requests() -> Iterator[tuple[int, pb.EvaluateRequest]]:
            for row, numbers in wanted:
                if self._out.is_done(line := self._texts.lines[row]):
                    continue
                missing = self.answers.keys() - self._ledger.of(line).keys()
                asked = missing | self._classifiers if missing <= numbers else missing & numbers
                if asked:
                    under_way[row] = sorted(asked)
                    questions = [self._questions[number] for number in under_way[row]]
                    yield row, pb.EvaluateRequest(state=self._texts.state(row), questions=questions)
                elif not missing:
                    self._save(row, pb.EvaluateResponse())

        def save(row: int, outcome: Outcome) -> None:
            asked = under_way.pop(row)
            if isinstance(outcome, ScorerError):
                outcome.renumber_questions(asked)
            self._save(row, outcome)

        self._out.ask_model(requests(), save)

    def _find_classifiers(self, ids: Collection[str]) -> None:
        """One also answers those who send its question's words, as the first response shows."""
        for number, question in enumerate(self._questions):
            if question.id in ids:
                self.answers.pop(number, None)
                self._classifiers.add(number)

    def _save(self, row: int, outcome: Outcome) -> None:
        line = self._texts.lines[row]
        if isinstance(outcome, ScorerError):
            for answers in self.answers.values():
                answers[row] = FAILED
            self._out.save(line, outcome)
            return
        given = {answer.id: answer for answer in outcome.answers}
        if given and not self._has_answer:
            self._has_answer = True
            self._find_classifiers({id_ for id_, one in given.items() if one.HasField("verdict")})
        known = self._ledger.of(line).items()
        entries = {n: entry for n, entry in known if self._questions[n].id not in given}
        for number, answers in self.answers.items():
            if message := given.get(self._questions[number].id):
                answer = read_answer(message)
                answers[row] = answer.best
                self._ledger.add(line, number, answer.probabilities, by_student=False)
        if len(given) + len(entries) == len(self._questions):
            for number, entry in entries.items():
                question, answer = self._questions[number], Answer(tuple(entry.probabilities), 1)
                write_answer(outcome.answers.add(id=question.id), question, answer)
            by_student = [self._questions[n].id for n, e in entries.items() if e.by_student]
            self._out.save(line, outcome, by_student)
