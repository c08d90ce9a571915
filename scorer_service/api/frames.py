"""Labels a pandas or polars frame."""

import contextlib
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import narwhals as nw
from tqdm import tqdm

from scorer_service.api.answer_columns import (
    ERROR,
    ROW_FAULTS,
    cells_for,
    columns_for,
    near_misses,
    spans_in_row,
)
from scorer_service.api.asking import Asking, warn
from scorer_service.api.rows.frames import BLOCK_ROWS, plain_cells
from scorer_service.api.session import Session
from scorer_service.client.retries import Outcome
from scorer_service.errors import Reason, ScorerError, SetupError
from scorer_service.tables.table import problem_of, state_of
from scorer_service.v1 import scorer_pb2 as pb

TYPES: dict[type, Any] = {str: nw.String, float: nw.Float64, int: nw.Int64, bool: nw.Boolean}
PANDAS_NULLABLE = {int: "Int64", bool: "boolean"}  # Its usual types for these cannot be empty.


class Labelling:
    """Runs on a thread of its own, where Ctrl-C cannot strike between an answer and its row."""

    def __init__(
        self, frame: Any, asking: Asking, column: str | None, progress: bool, by: bool = False
    ) -> None:
        if by:
            asking.scanning.refuse_agreement()
        try:
            self._rows = rows = nw.from_native(frame, eager_only=True)
        except nw.exceptions.DuplicateError:
            raise SetupError("each of the frame's columns needs a name of its own") from None
        except TypeError:
            kind = type(frame).__name__
            raise SetupError(f"label takes a pandas or polars DataFrame, not a {kind}") from None
        self._added = columns_for(asking.questions, by=by, spans=asking.scanning.scan) | {
            ERROR: str
        }
        if column is not None and column not in rows.columns:
            raise SetupError(f"the frame has no column {column!r}; it has {rows.columns}")
        if taken := self._added.keys() & set(rows.columns):
            name = min(taken)
            raise SetupError(f"the frame has a column {name!r}, which labelling adds; rename it")
        self._asking, self._read = asking, rows.columns if column is None else [column]
        self._found: dict[str, list[object]] = {
            name: ["not sent" if name == ERROR else None] * len(rows) for name in self._added
        }
        self._stop = Future[None]()
        self._has_answer = False
        self._near_misses = set[str]()
        self._fatal: ScorerError | None = None
        self._bar = tqdm(total=len(rows), disable=not progress)

    @contextlib.contextmanager
    def running(self, session: Session) -> Iterator[Future[None]]:
        """Whatever is raised in the block carries the answers that were paid for."""
        thread = ThreadPoolExecutor(1, "label")
        try:
            yield thread.submit(self._run, session)
        except BaseException as error:
            self.stop()
            error.labelled = self._frame()  # type: ignore[attr-defined]
            error.add_note("This exception's `labelled` is the frame with the answers so far.")
            raise
        finally:
            thread.shutdown(wait=False)
            self._bar.close()

    def stop(self) -> None:
        """Send no more. The work ends when answers stop coming."""
        if not self._stop.done():
            self._stop.set_result(None)

    def result(self) -> Any:
        warn(self._near_misses)
        return self._frame()

    def _run(self, session: Session) -> None:
        for row, outcome in enumerate(session.in_order(self._requests(), self._stop)):
            self.save(row, self._outcome(outcome))
        if self._fatal:
            raise self._fatal

    def _requests(self) -> Iterator[pb.EvaluateRequest | ScorerError]:
        for start in range(0, len(self._rows), BLOCK_ROWS):
            for cells in self._cells(start, start + BLOCK_ROWS):
                if self._fatal or self._stop.done():
                    return
                yield self._request(cells)

    def _cells(self, start: int, stop: int) -> Iterator[dict[str, object]]:
        block = (plain_cells(self._rows.get_column(name)[start:stop]) for name in self._read)
        for cells in zip(*block, strict=True):
            yield dict(zip(map(str, self._read), cells, strict=True))

    def _request(self, cells: dict[str, object]) -> pb.EvaluateRequest | ScorerError:
        try:
            state = state_of(cells, None)
        except ValueError as error:  # Such as an integer with too many digits to print.
            return ScorerError(Reason.INVALID_REQUEST, f"a cell cannot be read: {error}")
        if state is None:
            problem = problem_of(cells, None) or "the text is blank"
            return ScorerError(Reason.INVALID_REQUEST, problem)
        return self._asking.request_or_error(state)

    def _outcome(self, future: Future[Outcome]) -> Outcome:
        """Notes a fault of the whole run."""
        try:
            outcome = future.result()
        except ScorerError as error:  # The whole stream's.
            outcome, self._fatal = error, self._fatal or error
            if self._stop.done():
                outcome = ScorerError(Reason.UNAVAILABLE, "interrupted")
        else:
            if isinstance(outcome, ScorerError):
                self._fatal = self._fatal or (None if self._costs_one_row(outcome) else outcome)
        self._has_answer |= not isinstance(outcome, ScorerError)
        return outcome

    def save(self, row: int, outcome: Outcome, by_student: Collection[str] | None = None) -> None:
        if isinstance(outcome, ScorerError):
            cells: dict[str, object] = {ERROR: str(self._asking.located(outcome))}
        else:
            cells = cells_for(outcome, by_student=by_student)
            if self._asking.scanning.scan:
                [read] = self._cells(row, row + 1)
                cells |= spans_in_row(cells, self._asking.questions, read, None)
            self._near_misses |= near_misses(outcome)
        for name, values in self._found.items():
            values[row] = cells.get(name)
        self._bar.update()

    def _frame(self) -> Any:
        return self._rows.with_columns(*map(self._series, self._added)).to_native()

    def _costs_one_row(self, error: ScorerError) -> bool:
        in_questions = error.problems[0].path[:1] == ("questions",)
        malformed = error.reason == Reason.INVALID_REQUEST and in_questions and not self._has_answer
        return error.reason in ROW_FAULTS and not malformed

    def _series(self, name: str) -> Any:
        backend, kind, values = self._rows.implementation, self._added[name], self._found[name]
        if backend.is_pandas_like() and kind in PANDAS_NULLABLE:
            pandas = backend.to_native_namespace()
            series = pandas.Series(values, dtype=PANDAS_NULLABLE[kind], name=name)
            return nw.from_native(series, series_only=True)
        return nw.new_series(name, values, TYPES[kind], backend=backend)
