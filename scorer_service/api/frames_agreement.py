"""Labels a frame with a student in front of the model."""

import contextlib
import sqlite3
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from scorer_service.api.asking import Asking
from scorer_service.api.frames import Labelling
from scorer_service.api.session import Session
from scorer_service.api.workflows.agreement_ledger import Ledger
from scorer_service.api.workflows.agreement_report import AgreementReport, check_agreement
from scorer_service.client.retries import Outcome
from scorer_service.errors import Reason, ScorerError
from scorer_service.settings import Settings
from scorer_service.v1 import scorer_pb2 as pb

OnReport = Callable[[AgreementReport], object]


def labelling_for(
    frame: Any,
    asking: Asking,
    column: str | None,
    progress: bool,
    settings: Settings,
    agreement: float | None,
    on_report: OnReport | None,
) -> Labelling:
    check_agreement(agreement)
    if agreement is None:
        return Labelling(frame, asking, column, progress)
    return StudentLabelling(frame, asking, column, progress, settings, agreement, on_report)


class StudentLabelling(Labelling):
    def __init__(
        self,
        frame: Any,
        asking: Asking,
        column: str | None,
        progress: bool,
        settings: Settings,
        agreement: float,
        on_report: OnReport | None,
    ) -> None:
        super().__init__(frame, asking, column, progress, by=True)
        self._settings, self._agreement = settings, agreement
        self._on_report = on_report or (_show if progress else None)
        self._done = bytearray(len(self._rows))

    def result(self) -> Any:
        if self._on_report:
            self._on_report(self._report)
        return super().result()

    def all_requests(self) -> Iterator[tuple[int, pb.EvaluateRequest]]:
        for row, request in enumerate(self._requests()):
            if isinstance(request, ScorerError):
                self.save(row, request)
            else:
                yield row, request

    def is_done(self, row: int) -> bool:
        return bool(self._done[row])

    def ask_model(
        self,
        requests: Iterable[tuple[int, pb.EvaluateRequest]],
        save: Callable[[int, Outcome], None],
    ) -> None:
        under_way = deque[int]()

        def sent() -> Iterator[pb.EvaluateRequest]:
            for row, request in requests:
                if self._fatal or self._stop.done():
                    return
                under_way.append(row)
                yield request

        self._check_stop()
        for outcome in self._session.in_order(sent(), self._stop):
            save(under_way.popleft(), self._outcome(outcome))
        self._check_stop()

    def save(self, row: int, outcome: Outcome, by_student: Collection[str] | None = None) -> None:
        self._done[row] = True
        super().save(row, outcome, by_student)

    def _run(self, session: Session) -> None:
        from scorer_service.api.workflows.agreement import AgreementRun  # Slow to import.

        self._session = session
        # With no name, SQLite makes a temporary file.
        with contextlib.closing(sqlite3.connect("", isolation_level=None)) as database:
            given = self._agreement, self._asking.questions, session, self._settings
            ledger = Ledger(database, resumed=False)
            self._report = AgreementRun(*given, ledger, self, check_stop=self._check_stop).answer()

    def _check_stop(self) -> None:
        if self._fatal or self._stop.done():
            raise self._fatal or ScorerError(Reason.UNAVAILABLE, "interrupted")


def _show(report: AgreementReport) -> None:
    print(report, file=sys.stderr)
