"""Gets a result for each row of a batch that has none yet, and saves it as it comes."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from scorer_service.api.answer_columns import ERROR, ROW_FAULTS, cells_for, near_misses
from scorer_service.api.progress import Advance
from scorer_service.api.session import Session
from scorer_service.api.workflows.batch_progress import SavedProgress
from scorer_service.api.workflows.batch_rows import BatchRows
from scorer_service.client.retries import Outcome
from scorer_service.errors import ScorerError
from scorer_service.v1 import scorer_pb2 as pb

NumberedRequests = Iterable[tuple[int, pb.EvaluateRequest]]
Save = Callable[[int, Outcome], None]
# Saves one outcome for each request, in any order, or raises a fault of the whole run.
AnswerRows = Callable[[Session, NumberedRequests, Save], None]


def answer_with_model(session: Session, requests: NumberedRequests, save: Save) -> None:
    fatal = list[ScorerError]()
    # After a fault of the whole run nothing more is sent. What is under way is paid for.
    for line, outcome in session.as_they_come(itertools.takewhile(lambda _: not fatal, requests)):
        if isinstance(outcome, ScorerError) and outcome.reason not in ROW_FAULTS:
            fatal.append(outcome)
        else:
            save(line, outcome)
    if fatal:
        raise fatal[0]


class PendingRows:
    """The rows without a saved result. Each iteration reads the file again."""

    def __init__(
        self,
        rows: BatchRows,
        saved: SavedProgress,
        probabilities: bool,
        advance: Advance,
    ) -> None:
        self._rows = rows
        self._saved = saved
        self._probabilities = probabilities
        self._advance = advance
        self.notes = set[str]()

    def __iter__(self) -> Iterator[tuple[int, pb.EvaluateRequest]]:
        """A row that cannot be asked about is left out, and gets the reason as its result."""
        for row in self._rows.table.rows():
            if self._saved.get(row.line) is None:
                if isinstance(request := self._rows.request(row), str):
                    self._saved.add(row.line, {ERROR: request}, final=True)
                    self._advance(1)
                else:
                    yield row.line, request

    def save(self, line: int, outcome: Outcome) -> None:
        if isinstance(outcome, ScorerError):
            self._saved.add(line, {ERROR: str(outcome)}, ROW_FAULTS[outcome.reason])
        else:
            self._saved.add(line, cells_for(outcome, self._probabilities), final=True)
            self.notes |= near_misses(outcome)
        self._advance(1)
