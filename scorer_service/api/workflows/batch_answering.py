"""Gets a result for each row of a batch that has none yet, and saves it as it comes."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator

from scorer_service.api.answer_columns import ERROR, ROW_FAULTS, cells_for, near_misses
from scorer_service.api.session import Session
from scorer_service.api.workflows.batch_progress import SavedProgress
from scorer_service.api.workflows.batch_rows import BatchRows
from scorer_service.client.retries import Outcome
from scorer_service.errors import ScorerError
from scorer_service.quality.progress import Advance
from scorer_service.tables.table import Row
from scorer_service.v1 import scorer_pb2 as pb

NumberedRequests = Iterable[tuple[int, pb.EvaluateRequest]]
Save = Callable[[int, Outcome], None]


class PendingRows:
    """The rows of a file, the model that answers them, and the progress that keeps the results."""

    def __init__(
        self,
        session: Session,
        rows: BatchRows,
        saved: SavedProgress,
        probabilities: bool,
        advance: Advance,
    ) -> None:
        self._session = session
        self._rows = rows
        self._saved = saved
        self._probabilities = probabilities
        self._advance = advance
        self.notes = set[str]()

    def answer_with_model(self) -> None:
        rows = (row for row in self._rows.table.rows() if not self.is_done(row.line))
        self.ask_model(self._requests(rows), self.save)

    def all_requests(self) -> NumberedRequests:
        return self._requests(self._rows.table.rows())

    def is_done(self, line: int) -> bool:
        return self._saved.get(line) is not None

    def ask_model(self, requests: NumberedRequests, save: Save) -> None:
        """Saves one outcome for each request, in any order, or raises a fault of the whole run."""
        fatal = list[ScorerError]()
        # After a fault of the whole run nothing more is sent. What is under way is paid for.
        sent = itertools.takewhile(lambda _: not fatal, requests)
        for line, outcome in self._session.as_they_come(sent):
            if isinstance(outcome, ScorerError) and outcome.reason not in ROW_FAULTS:
                fatal.append(outcome)
            else:
                save(line, outcome)
        if fatal:
            raise fatal[0]

    def save(self, line: int, outcome: Outcome, by_student: Collection[str] | None = None) -> None:
        if isinstance(outcome, ScorerError):
            self._saved.add(line, {ERROR: str(outcome)}, ROW_FAULTS[outcome.reason])
        else:
            self._saved.add(line, cells_for(outcome, self._probabilities, by_student), final=True)
            self.notes |= near_misses(outcome)
        self._advance(1)

    def _requests(self, rows: Iterable[Row]) -> Iterator[tuple[int, pb.EvaluateRequest]]:
        """A row that cannot be asked about is left out, and gets the reason as its result."""
        for row in rows:
            if not isinstance(request := self._rows.request(row), str):
                yield row.line, request
            elif not self.is_done(row.line):
                self._saved.add(row.line, {ERROR: request}, final=True)
                self._advance(1)
